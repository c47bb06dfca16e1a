"""A consumer's main loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper.arithmetic import type_name
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.ring import Ring
from rocroller.hopper.tiling import ROWS, StagedOperand
from rocroller.hopper.workgroup import Workgroup

# The k over which fp8 products are summed in the tensor core's 14 bits, as cuBLASLt does.
PROMOTION_DEPTH = 128
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


class Multiplier:
    """Holds a warpgroup's sums, and adds each stage's products to them."""

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._group, self._ring = ptx, plan, group, ring
        self._row_side, self._column_side = plan.sides[plan.row_axis], plan.sides[plan.column_axis]
        self._pieces = [
            {plan.row_axis: row, plan.column_axis: column}
            for row in range(0, plan.warpgroup_tile[plan.row_axis], ROWS)
            for column in range(0, plan.warpgroup_tile[plan.column_axis], plan.columns)
        ]

    def run(self, steps: Int, before_last_wait: Callable[[], None]) -> list[str]:
        """The sums over the next `steps` stages, chunk after chunk."""
        ptx, plan = self._ptx, self._plan
        sums = [[ptx.op("mov.b32", 0) for _ in range(plan.columns // 2)] for _ in self._pieces]
        if plan.promotes:
            with ptx.repeat("multiply", steps):
                self._promoting_step(sums)
            before_last_wait()
        else:
            self._accumulate(sums, steps, before_last_wait)
        return self._by_chunks(sums)

    def _accumulate(
        self, sums: Sequence[Sequence[str]], steps: Int, before_last_wait: Callable[[], None]
    ) -> None:
        """One step's products run while the next is issued, so stages go back a step late."""
        ptx, plan, ring = self._ptx, self._plan, self._ring
        lag, held = min(plan.solution.stages - 1, 1), ptx.index("mov.b32", 0)
        with ptx.repeat("multiply", steps) as step:
            stage, depths = ring.next_full(), range(0, plan.tile["k"], plan.depth)
            self._issue(stage, list(zip(self._pieces, sums, strict=True)), depths)
            ptx.emit("wgmma.wait_group.sync.aligned", lag)
            ring.release(held, expr.at_most(lag, step))
            ptx.emit("mov.b32", held, stage)
        before_last_wait()
        if lag:
            ptx.emit("wgmma.wait_group.sync.aligned", 0)
            ring.release(held)

    def _by_chunks(self, sums: Sequence[Sequence[str]]) -> list[str]:
        plan, in_order = self._plan, [register for piece in sums for register in piece]
        corners = [plan.chunk_corner(chunk) for chunk in range(plan.chunks)]
        width = plan.warpgroup_tile[plan.column_axis]
        firsts = [(c[plan.row_axis] // ROWS * width + c[plan.column_axis]) // 2 for c in corners]
        return [in_order[first + i] for first in firsts for i in range(plan.chunk_columns // 2)]

    def _promoting_step(self, sums: Sequence[Sequence[str]]) -> None:
        """While this warpgroup adds, the other one has the tensor cores."""
        ptx, plan = self._ptx, self._plan
        stage = self._ring.next_full()
        partial = [ptx.register() for _ in sums[0]]
        for k in range(0, plan.tile["k"], PROMOTION_DEPTH):
            depths = range(k, min(k + PROMOTION_DEPTH, plan.tile["k"]), plan.depth)
            for piece, totals in zip(self._pieces, sums, strict=True):
                self._issue(stage, [(piece, partial)], depths, fresh=True)
                ptx.emit("wgmma.wait_group.sync.aligned", 0)
                if totals is sums[-1] and depths.stop == plan.tile["k"]:
                    self._ring.release(stage)
                for total, part in zip(totals, partial, strict=True):
                    ptx.emit("add.rn.f32", total, total, part)

    def _issue(
        self,
        stage: Int,
        pieces: Sequence[tuple[dict[str, int], Sequence[str]]],
        depths: range,
        fresh: bool = False,
    ) -> None:
        """One group of wgmma. If `fresh`, the registers' old values are dropped."""
        ptx, plan, sides = self._ptx, self._plan, (self._row_side, self._column_side)
        types = ".".join(type_name(t) for t in (plan.dtype.wide, *(s.tensor.dtype for s in sides)))
        instruction = f"wgmma.mma_async.sync.aligned.m{ROWS}n{plan.columns}k{plan.depth}.{types}"
        signs = [1, 1] * (plan.dtype.kind == "float")
        transposes = [int(side.layout.inner != "k") for side in sides if plan.dtype.bits == 16]
        ptx.emit("wgmma.fence.sync.aligned")
        for k in depths:
            for piece, registers in pieces:
                a, b = (self._descriptor(side, stage, {**piece, "k": k}) for side in sides)
                keep = int(not fresh or k != depths.start)
                ptx.emit(instruction, vector(registers), a, b, keep, *signs, *transposes)
        ptx.emit("wgmma.commit_group.sync.aligned")

    def _descriptor(self, side: StagedOperand, stage: Int, place: dict[str, int]) -> str:
        """Where wgmma finds a matrix: its start, the steps between panels and between groups of
        8 lines, all in units of 16 bytes, and the swizzle."""
        ptx, group, layout = self._ptx, self._group, side.layout
        share = layout.offset({**group.corner(group.index_in_tile), "k": 0})
        start = group.shared % 2**18 // 16 + share // 16 + stage * (self._plan.stage_bytes // 16)
        panel_step = 1 if layout.inner == "k" else layout.lines * layout.span // 16
        low = start + (side.start + layout.offset(place)) // 16 + (panel_step << 16)
        high = 8 * layout.span // 16 | _SWIZZLE_CODES[layout.span] << 30
        return ptx.op("mov.b64", vector([ptx.operand(low), str(high)]), kind="b64")
