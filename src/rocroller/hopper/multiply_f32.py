"""A consumer's main loop for f32, on the FMA units: the tensor cores would round it to 10 bits.

The sums lie in the threads as wgmma's do, so everything around this loop is shared.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper.fragment import wgmma_layout
from rocroller.hopper.memory import shape
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.ring import Ring
from rocroller.hopper.staging import StagedDot, StagedOperand
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import moved
from rocroller.program.values import Place

_DEPTH = 4  # of one 16-byte read
_TURN_DEPTH = 8  # over which the swizzle repeats, if lines run across k


class F32Multiplier:
    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._ring = ptx, plan, ring
        layout = wgmma_layout(plan.row_axis, plan.column_axis, plan.chunk_columns)
        self._first = moved(group.corner(group.index_in_tile), group.first_place(layout))
        self._places = [
            moved(plan.chunk_corner(chunk), {a: layout.position(a, register=i) for a in plan.axes})
            for chunk in range(plan.chunks)
            for i in range(plan.chunk_columns // 2)
        ]

    def zeros(self) -> list[list[str]]:
        return [[self._ptx.op("mov.b32", 0) for _ in self._places] for _ in self._plan.dots.results]

    def add(
        self,
        sums: Sequence[Sequence[str]],
        steps: Int,
        next_stage: Callable[[], Int],
        before_last_wait: Callable[[], None],
    ) -> None:
        ptx, plan = self._ptx, self._plan
        with ptx.repeat("multiply", steps):
            stage = next_stage()
            with ptx.repeat("depth", plan.tile[plan.k] // _TURN_DEPTH) as turn:
                first = {**self._first, plan.k: turn * _TURN_DEPTH}
                for k, dot in itertools.product(range(0, _TURN_DEPTH, _DEPTH), plan.staged_dots):
                    self._multiply(dot, stage, first, k, sums[dot.accumulator])
            self._ring.release_after_reads(stage)
        before_last_wait()

    def by_chunks(self, sums: Sequence[Sequence[str]]) -> list[str]:
        count = self._plan.chunk_columns // 2
        firsts = range(0, len(self._places), count)
        return [x for first in firsts for result in sums for x in result[first : first + count]]

    def _multiply(
        self, dot: StagedDot, stage: Int, first: Place, k: int, sums: Sequence[str]
    ) -> None:
        m, n = dot.rows.axis, dot.columns.axis
        a, b = (self._read(each, stage, first, k) for each in (dot.rows, dot.columns))
        for i in range(_DEPTH):
            for total, place in zip(sums, self._places, strict=True):
                self._ptx.emit("fma.rn.f32", total, a[place[m]][i], b[place[n]][i], total)

    def _read(
        self, operand: StagedOperand, stage: Int, first: Place, k: int
    ) -> dict[Int, list[str]]:
        """The next elements along k, for each of this thread's lines of an operand."""
        ptx, plan, layout, axis = self._ptx, self._plan, operand.layout, operand.axis
        lines = list(dict.fromkeys(place[axis] for place in self._places))
        held = {line: [ptx.register() for _ in range(_DEPTH)] for line in lines}
        if layout.inner == plan.k:
            reads = [(line, 0, words) for line, words in held.items()]
        else:  # a thread's columns come in pairs
            count = 2 if axis == plan.column_axis else 1
            reads = [
                (line, i, [held[line + j][i] for j in range(count)])
                for line in lines[::count]
                for i in range(_DEPTH)
            ]
        for line, i, words in reads:
            base, offset = expr.split_constant(
                layout.swizzled_from(first, {axis: line, plan.k: k + i})
            )
            address = ptx.at(self._ring.start(stage) + base + (operand.start + offset))
            ptx.emit(f"ld.shared{shape(32 * len(words), words)}", vector(words), address)
        return held
