"""A thread's elements of a chunk of 64 rows, and their way to and from shared memory.

In each 8 columns, lane l of warp w holds row 16w + l // 4 and the row 8 below it, at column
2 (l % 4) and the next.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocroller.command import Tensor
from rocroller.expr import Int
from rocroller.hopper import memory
from rocroller.hopper.memory import Place, Run, moved
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.workgroup import Workgroup

_ORIGIN = {"m": 0, "n": 0}


class Fragment:
    """16-bit elements move in 8×8 blocks, which ldmatrix and stmatrix can also transpose."""

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup) -> None:
        self._ptx, self._plan, self._warp, self._lane = ptx, plan, group.warp, group.lane

    def pairs(self, corner: Place) -> list[Run]:
        """The elements, in the order of wgmma's registers."""
        rows, columns = self._plan.row_axis, self._plan.column_axis
        first = moved(
            corner, {rows: self._warp * 16 + self._lane // 4, columns: self._lane % 4 * 2}
        )
        return [
            Run(moved(first, {rows: row, columns: column}), columns, 2)
            for column in range(0, self._plan.chunk_columns, 8)
            for row in (0, 8)
        ]

    def runs(self, tensor: Tensor, corner: Place) -> list[Run]:
        """The elements, in the runs that `read` and `write` take."""
        pairs = self.pairs(corner)
        if tensor.dtype.bits == 16:
            return pairs
        return [access for pair in pairs for access in pair.accesses(tensor)]

    def read(self, tensor: Tensor, start: Int) -> list[list[str]]:
        """The words of each run, from the chunk at `start`."""
        runs = self.runs(tensor, _ORIGIN)
        words = [[self._ptx.register() for _ in range(run.words(tensor))] for run in runs]
        for form, registers, address in self._moves(tensor, start, words):
            self._ptx.emit(f"ld{form}", registers, address)
        return words

    def write(self, tensor: Tensor, start: Int, words: Sequence[Sequence[str]]) -> None:
        for form, registers, address in self._moves(tensor, start, words):
            self._ptx.emit(f"st{form}", address, registers)

    def _moves(
        self, tensor: Tensor, start: Int, words: Sequence[Sequence[str]]
    ) -> Iterator[tuple[str, str, str]]:
        """Each instruction's name after "ld" or "st", its registers and its address."""
        plan, lane, layout = self._plan, self._lane, self._plan.chunk_layout(tensor)
        if tensor.dtype.bits != 16:
            for run, held in zip(self.runs(tensor, _ORIGIN), words, strict=True):
                form = ".shared" + memory.shape(run.length * tensor.dtype.bits, held)
                yield form, vector(held), self._ptx.at(start + layout.swizzled(run.start))
            return
        transpose = ".trans" * (layout.inner == plan.row_axis)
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
