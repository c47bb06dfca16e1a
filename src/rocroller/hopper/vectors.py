"""An epilogue's vectors and scalars, loaded before the main loop so that nobody waits for them.

The eight rows of lanes in a warp need the same columns. Each holds an eighth of a vector along the
columns, and shuffles pass it round.
"""

from __future__ import annotations

from rocroller.command import Node
from rocroller.hopper import arithmetic, memory
from rocroller.hopper.elements import Elements
from rocroller.hopper.fragment import Fragment
from rocroller.hopper.memory import Place, Run, moved
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.workgroup import Workgroup

_WARP_COLUMNS = 64  # two for each lane


class Vectors:
    """Starts the loads for the consumer's share at `corner`."""

    def __init__(
        self, ptx: Ptx, plan: HopperPlan, group: Workgroup, elements: Elements, corner: Place
    ) -> None:
        self._ptx, self._plan, self._elements, self._lane = ptx, plan, elements, group.lane
        self._fragment, self._corner = Fragment(ptx, plan, group), corner
        self._held: dict[Node, list[list[list[str]]]] = {}
        axis = plan.column_axis
        for node in plan.early_loads:
            if axis in node.source.axes:
                columns = range(0, plan.warpgroup_tile[axis], _WARP_COLUMNS)
                pairs = [Run(moved(corner, {axis: group.lane * 2 + c}), axis, 2) for c in columns]
                self._held[node] = [self._load(node, pair) for pair in pairs]
            else:
                for chunk in range(plan.chunks):
                    for pair in self._fragment.pairs(moved(corner, plan.chunk_corner(chunk))):
                        elements.load(node, pair)

    def share_out(self, chunk: int) -> None:
        """Give each lane its columns of a chunk."""
        ptx, within = self._ptx, self._plan.chunk_corner(chunk)
        pairs = self._fragment.pairs(moved(self._corner, within))[::2]
        for node, held in self._held.items():
            for i, pair in enumerate(pairs):
                group, column = divmod(within[self._plan.column_axis] + 8 * i, _WARP_COLUMNS)
                holder = self._lane % 4 + column // 2
                for access, words in zip(pair.accesses(node.source), held[group], strict=True):
                    if not self._elements.knows(node, access.start):
                        own = [ptx.op("shfl.sync.idx.b32", word, holder, 31, -1) for word in words]
                        values = arithmetic.unpack(ptx, own, node.dtype, access.length)
                        self._elements.define(node, access, values)

    def _load(self, node: Node, pair: Run) -> list[list[str]]:
        is_read = self._elements.is_read(node)
        return [memory.load(self._ptx, node.source, a, is_read) for a in pair.accesses(node.source)]
