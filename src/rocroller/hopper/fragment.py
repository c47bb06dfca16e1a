"""A thread's elements of a chunk of 64 rows, and their way to and from shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocroller.expr import Int
from rocroller.hopper import memory
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.workgroup import Workgroup
from rocroller.layout import LANE, REGISTER, WAVE, Digit, Layout
from rocroller.program.runs import Run, moved
from rocroller.program.values import Place, Window


def wgmma_layout(rows: str, columns: str, width: int) -> Layout:
    """In each 8 columns, lane l of warp w holds row 16w + l // 4 and the row 8 below it, at column
    2 (l % 4) and the next."""
    return Layout(
        {
            columns: (Digit(REGISTER, 2), Digit(LANE, 4), Digit(REGISTER, width // 8, 4)),
            rows: (Digit(LANE, 8, 4), Digit(REGISTER, 2, 2), Digit(WAVE, 4)),
        }
    )


class Fragment:
    """16-bit elements move in 8×8 blocks, which ldmatrix and stmatrix can also transpose."""

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup) -> None:
        self._ptx, self._plan, self._warp, self._lane = ptx, plan, group.warp, group.lane
        layout = wgmma_layout(plan.row_axis, plan.column_axis, plan.chunk_columns)
        self._first = group.first_place(layout)
        self._pairs = [
            {axis: layout.position(axis, register=register) for axis in plan.axes}
            for register in range(0, plan.chunk_columns // 2, 2)
        ]
        self._origin = dict.fromkeys(plan.axes, 0)

    def pairs(self, corner: Place) -> list[Run]:
        """The elements, in the order of wgmma's registers."""
        first = moved(corner, self._first)
        return [Run(moved(first, pair), self._plan.column_axis, 2) for pair in self._pairs]

    def runs(self, window: Window, corner: Place) -> list[Run]:
        """The elements, in the runs that `read` and `write` take."""
        pairs = self.pairs(corner)
        if window.tensor.dtype.bits == 16:
            return pairs
        return [access for pair in pairs for access in memory.accesses(window, pair)]

    def read(self, window: Window, start: Int) -> list[list[str]]:
        """The words of each run, from the chunk at `start`."""
        runs, dtype = self.runs(window, self._origin), window.tensor.dtype
        count = memory.word_count(dtype, runs[0].length)
        words = [[self._ptx.register() for _ in range(count)] for _ in runs]
        for form, registers, address in self._moves(window, start, words):
            self._ptx.emit(f"ld{form}", registers, address)
        return words

    def write(self, window: Window, start: Int, words: Sequence[Sequence[str]]) -> None:
        for form, registers, address in self._moves(window, start, words):
            self._ptx.emit(f"st{form}", address, registers)

    def _moves(
        self, window: Window, start: Int, words: Sequence[Sequence[str]]
    ) -> Iterator[tuple[str, str, str]]:
        """Each instruction's name after "ld" or "st", its registers and its address."""
        plan, lane, layout = self._plan, self._lane, self._plan.chunk_layout(window)
        if (bits := window.tensor.dtype.bits) != 16:
            for run, held in zip(self.runs(window, self._origin), words, strict=True):
                form = ".shared" + memory.shape(run.length * bits, held)
                yield form, vector(held), self._ptx.at(start + layout.swizzled(run.start))
            return
        transpose = ".trans" if layout.inner == plan.row_axis else ""
        for first in range(0, len(words), 4):
            count = min(len(words) - first, 4)
            block = {  # lanes 8i to 8i + 7 give the lines of the i-th block
                plan.row_axis: self._warp * 16 + lane // 8 % 2 * 8,
                plan.column_axis: lane % (8 * count) // 16 * 8 + first * 4,
            }
            address = start + layout.swizzled(moved(block, {layout.outer: lane % 8}))
            form = f"matrix.sync.aligned.m8n8.x{count}{transpose}.shared.b16"
            registers = vector(word for (word,) in words[first : first + count])
            yield form, registers, self._ptx.at(address)
