"""The warpgroup that fills the ring."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext

from rocroller import expr
from rocroller.command.tensor import size
from rocroller.expr import Int
from rocroller.hopper import memory
from rocroller.hopper.elements import Elements
from rocroller.hopper.memory import Place, Run, moved
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.ring import Ring
from rocroller.hopper.schedule import Schedule
from rocroller.hopper.tma import Boxes
from rocroller.hopper.workgroup import Workgroup, await_earlier_kernels
from rocroller.solution.hopper_plan import WARPGROUP, Plan, Side

_MAX_BOX_LINES = 256
_REGISTERS_IN_FLIGHT = 64  # of a thread that copies


class Producer:
    """One thread drives TMA. All of them work only where an operand needs copying by hand."""

    def __init__(self, ptx: Ptx, plan: Plan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._group, self._ring = ptx, plan, group, ring
        self._boxes = {
            side: Boxes(ptx, side.tensor, side.layout, _box_lines(side))
            for side in plan.sides.values()
            if side.by_tma
        }

    def prefetch_maps(self) -> None:
        for boxes in self._boxes.values():
            boxes.prefetch_map()

    def run(self, schedule: Schedule) -> None:
        ptx, plan = self._ptx, self._plan
        with self._leader(not plan.copies):
            await_earlier_kernels(ptx)
            with schedule.items() as item:
                with ptx.loop("load", item.first_step, item.end_step) as step:
                    self._fill({**item.corner, "k": step * plan.tile["k"]})
                if plan.staged_loads:
                    self._fill_for_epilogue(item.corner)

    def _leader(self, wanted: bool) -> AbstractContextManager[None]:
        return self._group.leader() if wanted else nullcontext()

    def _fill(self, corner: Place) -> None:
        plan, ring = self._plan, self._ring
        stage = ring.next_empty()
        if self._boxes:
            with self._leader(plan.copies):
                ring.expect(stage, sum(side.layout.size for side in self._boxes))
                for side in self._boxes:
                    self._request(side, corner, stage)
        if plan.copies:
            for side in plan.sides.values():
                if not side.by_tma:
                    self._copy(side, corner, ring.start(stage) + side.start)
            ring.filled(stage)

    def _request(self, side: Side, corner: Place, stage: Int) -> None:
        """Load this workgroup's lines of a tile, for all that share it."""
        group, layout, boxes = self._group, side.layout, self._boxes[side]
        across = "n" if side.axis == "m" else "m"
        lines, ranks = layout.lines // side.sharers, None
        if side.sharers > 1:
            pattern = sum(1 << i * group.rank_step[across] for i in range(side.sharers))
            ranks = expr.shift_left(pattern, group.peer(across, 0))
        for panel in range(layout.panels):
            for line in range(0, lines, boxes.lines):
                first_line = group.position[across] * lines + line
                within = {layout.inner: panel * layout.width, layout.outer: first_line}
                address = self._ring.start(stage) + side.start + layout.offset(within)
                boxes.load(moved(corner, within), address, self._ring.full(stage), ranks)

    def _copy(self, side: Side, corner: Place, start: Int) -> None:
        """Move a tile through registers, with adjacent threads at adjacent addresses."""
        ptx, tensor, layout, tile = self._ptx, side.tensor, side.layout, self._plan.tile
        along = str(tensor.unit)
        down = side.axis if along == "k" else "k"
        count = tensor.align // layout.element_bytes if along == layout.inner else 1
        width = math.gcd(tile[along] // count, WARPGROUP)
        thread = self._group.thread
        places = [
            {along: (thread % width + column) * count, down: thread // width + line}
            for line in range(0, tile[down], WARPGROUP // width)
            for column in range(0, tile[along] // count, width)
        ]
        bits = count * tensor.dtype.bits
        batch = _REGISTERS_IN_FLIGHT // max(bits // 32, 1)
        for first in range(0, len(places), batch):
            loaded = [
                (place, memory.load(ptx, tensor, Run(moved(corner, place), along, count)))
                for place in places[first : first + batch]
            ]
            for place, words in loaded:
                address = ptx.at(start + layout.swizzled(place))
                in_tile = expr.less(place[down], tile[down])
                ptx.emit(
                    f"st.shared{memory.shape(bits, words)}", address, vector(words), when=in_tile
                )

    def _fill_for_epilogue(self, corner: Place) -> None:
        ptx, plan, ring = self._ptx, self._plan, self._ring
        elements = Elements(ptx, plan.command)
        for first in range(0, len(plan.chunks), plan.chunks_per_stage):
            chunks = range(first, min(first + plan.chunks_per_stage, len(plan.chunks)))
            stage = ring.next_empty()
            ring.expect(stage, len(chunks) * plan.team * len(plan.staged_loads) * plan.chunk_bytes)
            for load in plan.staged_loads:
                layout = plan.chunk_layout(load.source)
                boxes = Boxes(ptx, load.source, layout, layout.lines)
                tile = dict(corner)
                if load.args:  # a box past the last row is zeros, and reads nothing
                    beyond = expr.maximum(size("m"), 1)
                    tile["m"] = ptx.index("selp.b32", corner["m"], beyond, elements.is_read(load))
                for chunk in chunks:
                    for member in range(plan.team):
                        place = moved(moved(tile, self._group.corner(member)), plan.chunks[chunk])
                        address = ring.start(stage) + plan.staged_offset(load, chunk, member)
                        boxes.load(place, address, ring.full(stage))


def _box_lines(side: Side) -> int:
    lines = side.layout.lines // side.sharers
    return next(n for n in range(_MAX_BOX_LINES, 0, -8) if lines % n == 0)
