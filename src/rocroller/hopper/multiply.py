"""A consumer's main loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper import wgmma
from rocroller.hopper.fragment import wgmma_layout
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.ring import Ring
from rocroller.hopper.scales import Loaded, product
from rocroller.hopper.staging import StagedDot, StagedOperand
from rocroller.hopper.step_scales import StepScales
from rocroller.hopper.tiling import ROWS
from rocroller.hopper.weights import Weights
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import moved

# The k over which fp8 products are summed in the tensor core's 14 bits, as cuBLASLt does.
PROMOTION_DEPTH = 128


class _Piece(NamedTuple):
    """What one wgmma adds to: registers, and where they lie in the warpgroup's tile."""

    dot: StagedDot
    corner: dict[str, int]
    registers: list[str]


class Multiplier:
    """Holds a warpgroup's accumulators, and adds each stage's products to them."""

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._group, self._ring = ptx, plan, group, ring
        self._corners = [
            {plan.row_axis: row, plan.column_axis: column}
            for row in range(0, plan.warpgroup_tile[plan.row_axis], ROWS)
            for column in range(0, plan.warpgroup_tile[plan.column_axis], plan.columns)
        ]

    def zeros(self) -> list[list[str]]:
        """The registers of each accumulator."""
        count = len(self._corners) * self._plan.columns // 2
        return [[self._ptx.op("mov.b32", 0) for _ in range(count)] for _ in self._plan.dots.results]

    def add(
        self,
        sums: Sequence[Sequence[str]],
        steps: Int,
        next_stage: Callable[[], Int],
        before_last_wait: Callable[[], None],
    ) -> None:
        """Adds the products of the next `steps` stages."""
        ptx, plan = self._ptx, self._plan
        pieces = self._pieces(sums)
        if plan.promotes:
            with ptx.repeat("multiply", steps):
                self._promoting_step(next_stage(), pieces)
            before_last_wait()
        else:
            self._accumulate(pieces, steps, next_stage, before_last_wait)

    def _pieces(self, sums: Sequence[Sequence[str]]) -> list[_Piece]:
        plan, count = self._plan, self._plan.columns // 2
        groups = [plan.staged_dots] if plan.joins_dots else [[dot] for dot in plan.staged_dots]
        return [
            _Piece(
                dots[0],
                corner,
                [x for dot in dots for x in sums[dot.accumulator][i * count : (i + 1) * count]],
            )
            for dots in groups
            for i, corner in enumerate(self._corners)
        ]

    def _accumulate(
        self,
        pieces: Sequence[_Piece],
        steps: Int,
        next_stage: Callable[[], Int],
        before_last_wait: Callable[[], None],
    ) -> None:
        """One group's products run while the next is issued, so stages go back a group late."""
        ptx, plan, ring = self._ptx, self._plan, self._ring
        groups = range(0, plan.tile[plan.k], plan.group_depth)
        lag, held = min(plan.solution.stages - 1, 1), ptx.index("mov.b32", 0)
        with ptx.repeat("multiply", steps) as step:
            stage = next_stage()
            for k in groups:
                self._issue(stage, pieces, range(k, k + plan.group_depth, plan.depth))
                ptx.emit("wgmma.wait_group.sync.aligned", lag)
                if k == groups[0 if lag else -1]:
                    ring.release(held, expr.at_most(lag, step))
            ptx.emit("mov.b32", held, stage)
        before_last_wait()
        if lag:
            ptx.emit("wgmma.wait_group.sync.aligned", 0)
            ring.release(held)

    def by_chunks(self, sums: Sequence[Sequence[str]]) -> list[str]:
        plan, count = self._plan, self._plan.chunk_columns // 2
        corners = [plan.chunk_corner(chunk) for chunk in range(plan.chunks)]
        width = plan.warpgroup_tile[plan.column_axis]
        firsts = [(c[plan.row_axis] // ROWS * width + c[plan.column_axis]) // 2 for c in corners]
        return [x for first in firsts for result in sums for x in result[first : first + count]]

    def _promoting_step(self, stage: Int, pieces: Sequence[_Piece]) -> None:
        """While this warpgroup adds, the other one has the tensor cores."""
        ptx, depth = self._ptx, self._plan.tile[self._plan.k]
        partial = [ptx.register() for _ in pieces[0].registers]
        for depths in self._partial_sums():
            for piece in pieces:
                self._issue(stage, [piece._replace(registers=partial)], depths, from_zero=True)
                scales = self._block_scales(stage, piece, depths.start)
                ptx.emit("wgmma.wait_group.sync.aligned", 0)
                if piece is pieces[-1] and depths.stop == depth:
                    self._ring.release(stage)
                self._promote(piece, partial, scales)

    def _partial_sums(self) -> Iterator[range]:
        """The k of each one's wgmmas."""
        plan, depth = self._plan, self._plan.group_depth
        for first in range(0, plan.tile[plan.k], depth):
            for k in range(first, first + depth, PROMOTION_DEPTH):
                yield range(k, min(k + PROMOTION_DEPTH, first + depth), plan.depth)

    def _scales(self, stage: Int) -> StepScales:
        return StepScales(self._ptx, self._plan, self._group, self._ring.tables(stage))

    def _block_scales(self, stage: Int, piece: _Piece, k: int) -> list[list[Loaded | None]]:
        """Both factors' scales for each of a piece's registers, if the product has any."""
        plan, scales = self._plan, self._scales(stage)
        if not plan.dots.types.scaled_depth:
            return []
        layout = wgmma_layout(plan.row_axis, plan.column_axis, plan.columns)
        places = (
            moved(piece.corner, {a: layout.position(a, register=i) for a in plan.axes})
            for i in range(len(piece.registers))
        )
        factors = piece.dot.rows.factor, piece.dot.columns.factor
        return [[scales.at(x, {**place, plan.k: k})[0] for x in factors] for place in places]

    def _promote(
        self, piece: _Piece, partial: Sequence[str], scales: Sequence[Sequence[Loaded | None]]
    ) -> None:
        ptx = self._ptx
        for i, (total, part) in enumerate(zip(piece.registers, partial, strict=True)):
            if not scales:
                ptx.emit("add.rn.f32", total, total, part)
                continue
            term = part if self._plan.dtype.kind == "float" else ptx.op("cvt.rn.f32.s32", part)
            ptx.emit("fma.rn.f32", total, term, product(ptx, scales[i]), total)

    def _issue(
        self, stage: Int, pieces: Sequence[_Piece], depths: range, from_zero: bool = False
    ) -> None:
        """One group of wgmma, which adds to the registers' own values or to a zero C."""
        products = [(piece, k) for k in depths for piece in pieces]
        plan, rows = self._plan, [""] * len(products)
        if plan.takes_codes:
            start, scales = self._ring.start(stage), self._scales(stage)
            blocks = [(piece.dot.rows, piece.corner[plan.row_axis], k) for piece, k in products]
            rows = Weights(self._ptx, plan, self._group, start, scales).operands(blocks)
        self._ptx.emit("wgmma.fence.sync.aligned")
        for (piece, k), its in zip(products, rows, strict=True):
            self._wgmma(stage, piece, k, its, keeps=not from_zero or k != depths.start)
        self._ptx.emit("wgmma.commit_group.sync.aligned")

    def _wgmma(self, stage: Int, piece: _Piece, k: int, rows: str, keeps: bool) -> None:
        """`rows` are the first operand's registers, if it is not in the stage."""
        place, first = {**piece.corner, self._plan.k: k}, piece.dot.rows
        a = wgmma.Matrix(rows, first.factor.dtype) if rows else self._matrix(first, stage, place)
        b = self._matrix(piece.dot.columns, stage, place)
        wgmma.multiply(self._ptx, piece.registers, a, b, keeps)

    def _matrix(self, operand: StagedOperand, stage: Int, place: dict[str, int]) -> wgmma.Matrix:
        plan, group, layout = self._plan, self._group, operand.layout
        own = layout.offset({**group.corner(group.index_in_tile), plan.k: 0}) // wgmma.UNIT
        start = wgmma.in_units(group.shared) + own + stage * (plan.stage_bytes // wgmma.UNIT)
        offset = operand.start + layout.offset(place)
        return wgmma.in_shared(self._ptx, operand.factor.dtype, layout, plan.k, start, offset)
