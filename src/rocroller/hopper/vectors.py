"""An epilogue's vectors and scalars, loaded before the main loop so that nobody waits for them.

The eight rows of lanes in a warp need the same columns. Each holds an eighth of a vector along the
columns, and shuffles pass it round.
"""

from __future__ import annotations

from rocroller.command import Node
from rocroller.compute.evaluate import Evaluator
from rocroller.hopper import arithmetic, memory
from rocroller.hopper.fragment import Fragment
from rocroller.hopper.memory import GlobalAccess
from rocroller.hopper.plan import WARP_COLUMNS, HopperPlan
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import Run, moved
from rocroller.program.values import Place, gate_of


class Vectors:
    """Starts the loads for the consumer's part of the tile, at `corner`."""

    def __init__(
        self, ptx: Ptx, plan: HopperPlan, group: Workgroup, values: Evaluator, corner: Place
    ) -> None:
        self._ptx, self._plan, self._lane = ptx, plan, group.lane
        self._fragment, self._corner = Fragment(ptx, plan, group), corner
        self._held: dict[Node, list[list[list[str]]]] = {}
        axis, indices = plan.column_axis, values.indices
        for load in plan.early_loads:
            window = load.source
            if axis in window.axes:
                exists = indices.exists(window, gate_of(load))
                reader = GlobalAccess(ptx, window, {axis: 0}, indices.bind, [exists])
                columns = range(0, plan.warpgroup_tile[axis], WARP_COLUMNS)
                pairs = [Run(moved(corner, {axis: group.lane * 2 + c}), axis, 2) for c in columns]
                self._held[load] = [
                    [*map(reader.load_words, memory.accesses(window, pair))] for pair in pairs
                ]
            else:
                for chunk in range(plan.chunks):
                    for pair in self._fragment.pairs(moved(corner, plan.chunk_corner(chunk))):
                        values.load(load, pair)

    def share_out(self, values: Evaluator, chunk: int) -> None:
        """Give each lane its columns of a chunk."""
        ptx, within = self._ptx, self._plan.chunk_corner(chunk)
        pairs = self._fragment.pairs(moved(self._corner, within))[::2]
        for load, held in self._held.items():
            for i, pair in enumerate(pairs):
                group, column = divmod(within[self._plan.column_axis] + 8 * i, WARP_COLUMNS)
                holder, accesses = self._lane % 4 + column // 2, memory.accesses(load.source, pair)
                for access, words in zip(accesses, held[group], strict=True):
                    if not values.holds(load, access.start):
                        own = [ptx.op("shfl.sync.idx.b32", word, holder, 31, -1) for word in words]
                        elements = arithmetic.unpack(own, load.dtype, access.length)
                        values.define(load, access.places(), elements)
