"""Operands whose lines start anywhere, as those of an odd K do. TMA cannot load them.

The producer's threads start asynchronous copies of the aligned pieces that hold a line. Those go
where the line belongs, and the one piece more goes to the stage's *spill*. The consumers, whose
threads have little to do while wgmma runs, then shift each line into place.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper.copying import moves_over
from rocroller.hopper.memory import GlobalAccess
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.ring import Ring
from rocroller.hopper.staging import PIECE, StagedOperand
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.work import WorkgroupItem
from rocroller.hopper.workgroup import Workgroup
from rocroller.layout import power_of_two_from
from rocroller.program.runs import moved
from rocroller.program.values import Place


class MisalignedLines:
    """Those of one operand of an item."""

    def __init__(
        self, ptx: Ptx, plan: HopperPlan, ring: Ring, item: WorkgroupItem, operand: StagedOperand
    ) -> None:
        self._ptx, self._plan, self._ring, self._item = ptx, plan, ring, item
        self._operand, self._layout = operand, operand.layout
        self._piece = PIECE // operand.layout.element_bytes

    def start_copies(self, thread: Int, stage: Int, k: Int) -> None:
        """By the producer."""
        along = self._layout.inner
        limit = self._item.indices.bind(self._operand.window.limit(along))
        left = limit - {**self._item.corner, self._plan.k: k}[along]
        is_near_end = expr.less(left, self._plan.tile[along] + self._piece)
        for value in (False, True):
            with self._ptx.when(expr.equal(is_near_end, int(value))):
                self._start_copies(thread, stage, k, value)

    def _start_copies(self, thread: Int, stage: Int, k: Int, is_near_end: bool) -> None:
        """Adjacent threads take adjacent pieces."""
        layout, pieces = self._layout, self._layout.span // PIECE
        own: Place = {layout.inner: thread % pieces * self._piece, layout.outer: thread // pieces}
        reader = self._reader(k, own)
        steps = {layout.inner: layout.width, layout.outer: WARPGROUP // pieces}
        for place, in_tile in moves_over(self._ptx, self._plan.tile, own, steps):
            reader.start_aligned_copy(
                place, self._in_stage(stage, own, place), in_tile, is_near_end
            )
        own, steps = self._lines_of(thread, WARPGROUP)
        reader = self._reader(k, own)
        for place, in_tile in moves_over(self._ptx, self._plan.tile, own, steps):
            after = moved(place, {layout.inner: layout.width})
            reader.start_aligned_copy(
                after, self._in_spill(stage, own, place), in_tile, is_near_end
            )

    def misalignment(self, thread: Int, threads: int) -> Int:
        """Of a consumer thread's lines. They lie multiples of 16 bytes apart, as K steps do."""
        if not self._operand.is_misaligned:
            return 0
        return self._reader(0, self._lines_of(thread, threads)[0]).misalignment()

    def shift(self, thread: Int, threads: int, stage: Int, distance: Int) -> None:
        ptx, layout, (own, steps) = self._ptx, self._layout, self._lines_of(thread, threads)
        for place, in_tile in moves_over(self._ptx, self._plan.tile, own, steps):
            with nullcontext() if in_tile == 1 else ptx.when(in_tile):
                starts = range(0, layout.width, self._piece)
                pieces = [
                    self._in_stage(stage, own, moved(place, {layout.inner: i})) for i in starts
                ]
                sources = *pieces, self._in_spill(stage, own, place)
                words = self._shifted([x for each in sources for x in self._read(each)], distance)
                for i, address in enumerate(pieces):
                    ptx.emit("st.shared.v4.u32", address, vector(words[4 * i : 4 * i + 4]))

    def _shifted(self, words: Sequence[str], distance: Int) -> Sequence[str]:
        """Down by so many bytes: by 8, by 4 and by the rest, since registers have no index."""
        ptx = self._ptx
        for count in (2, 1):
            test = ptx.predicate(distance // (4 * count) % 2)
            pairs = zip(words[count:], words, strict=False)
            words = [ptx.op("selp.b32", later, word, test) for later, word in pairs]
        if self._layout.element_bytes == 4:
            return words
        bits = distance % 4 * 8
        return [ptx.op("shf.r.wrap.b32", *pair, bits) for pair in itertools.pairwise(words)]

    def _lines_of(self, thread: Int, threads: int) -> tuple[Place, dict[str, int]]:
        """Its first line, and the steps to its others. Adjacent threads have adjacent lines."""
        layout = self._layout
        lines = math.gcd(max(power_of_two_from(layout.lines), PIECE), threads)
        if layout.panels == 1:
            lines = threads
        own = {layout.inner: thread // lines * layout.width, layout.outer: thread % lines}
        return own, {layout.inner: threads // lines * layout.width, layout.outer: lines}

    def _in_stage(self, stage: Int, own: Place, place: Place) -> str:
        base, constant = expr.split_constant(self._layout.swizzled_from(own, place))
        return self._ptx.at(self._ring.start(stage) + base + (self._operand.start + constant))

    def _in_spill(self, stage: Int, own: Place, place: Place) -> str:
        first, more = (self._layout.offset(x) // self._layout.span * PIECE for x in (own, place))
        base, constant = expr.split_constant(self._ring.spill(stage))
        return self._ptx.at(
            base + first + (constant + self._plan.spill_offset(self._operand) + more)
        )

    def _reader(self, k: Int, own: Place) -> GlobalAccess:
        first = moved({**self._item.corner, self._plan.k: k}, own)
        return GlobalAccess(self._ptx, self._operand.window, first, self._item.indices.bind, [])

    def _read(self, address: str) -> list[str]:
        words = [self._ptx.register() for _ in range(4)]
        self._ptx.emit("ld.shared.v4.u32", vector(words), address)
        return words


class Realigner:
    """A consumer's part of the shifting, for the stages of one item."""

    def __init__(
        self, ptx: Ptx, plan: HopperPlan, group: Workgroup, ring: Ring, item: WorkgroupItem
    ) -> None:
        self._ptx, self._group, self._opening_steps = ptx, group, item.opening_steps
        threads = plan.tile_warpgroups * WARPGROUP
        self._threads = group.index_in_tile * WARPGROUP + group.thread, threads
        self._steps = ptx.index("mov.b32", 0)
        self._shifts: list[tuple[MisalignedLines, Int, Int]] = []
        main = [*plan.operands.values()]
        for operands in zip(plan.opening_operands or main, main, strict=True):
            if any(each.is_misaligned for each in operands):
                first, later = (MisalignedLines(ptx, plan, ring, item, x) for x in operands)
                distances = first.misalignment(*self._threads), later.misalignment(*self._threads)
                self._shifts.append((later, *distances))

    def realigned(self, stage: Int) -> Int:
        is_opening = expr.less(self._ptx.index("mov.b32", self._steps), self._opening_steps)
        self._ptx.emit("add.s32", self._steps, self._steps, 1)
        for lines, in_opening, later in self._shifts:
            lines.shift(*self._threads, stage, expr.select(is_opening, in_opening, later))
        self._ptx.emit("fence.proxy.async.shared::cta")
        self._group.sync_tile()
        return stage
