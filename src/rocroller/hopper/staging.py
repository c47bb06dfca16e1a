"""How an operand lies in a stage, and what can bring it there."""

from __future__ import annotations

from typing import Any, NamedTuple

from rocroller.program.dots import Factor
from rocroller.program.values import Window

PIECE = 16  # bytes that the swizzle moves as one, and that one access can take
LINE_BYTES = 128  # of the widest panel, and of a line of the caches


class Panels(NamedTuple):
    """A tile in shared memory, as TMA and wgmma want it.

    Its contiguous axis is cut in panels `span` bytes wide, each of `lines` lines. The 16-byte
    pieces of a line are permuted by bits 7 and up of their address, against bank conflicts.
    """

    inner: str
    outer: str
    element_bytes: int
    span: int
    lines: int
    panels: int
    packing: int = 1  # elements that share each `element_bytes`

    @property
    def size(self) -> int:
        return self.panels * self.lines * self.span

    @property
    def width(self) -> int:
        """Elements in one line."""
        return self.span // self.element_bytes * self.packing

    def offset(self, place: Any, swizzle: Any = 0) -> Any:
        """An element's byte, before the permutation."""
        panel, within = place[self.inner] // self.width, place[self.inner] % self.width
        line = panel * self.lines + place[self.outer]
        return line * self.span + (within // self.packing * self.element_bytes ^ swizzle)

    def swizzled(self, place: Any) -> Any:
        return self.offset(place, place[self.outer] % 8 * self.span // LINE_BYTES * PIECE)

    def swizzled_from(self, own: Any, steps: Any) -> Any:
        """Of a thread's `own` place, moved by constant steps that carry out of no line and no group
        of 8 lines. The permutation then splits, and few addresses serve all steps."""
        step = self.swizzled(steps)
        piece = step % self.span // PIECE * PIECE
        return (self.swizzled(own) ^ piece) + (step - piece)


class StagedOperand(NamedTuple):
    """An operand's part of each stage."""

    factor: Factor
    axis: str
    layout: Panels
    start: int
    multicast: int  # workgroups of the cluster that need the same tile, and load a part each
    by_tma: bool

    @property
    def window(self) -> Window:
        return self.factor.window

    @property
    def is_misaligned(self) -> bool:
        """Whether its lines are as the stage wants them, but for where they start."""
        is_plain = not self.by_tma and not self.factor.dequantised
        return is_plain and self.window.contiguous == self.layout.inner and not self.factor.rows


class StagedDot(NamedTuple):
    """Adds to the loop's state number `accumulator`."""

    rows: StagedOperand
    columns: StagedOperand
    accumulator: int


def has_tensor_map(window: Window) -> bool:
    """Whether TMA can move its tiles. Our maps have two axes of the tile, and one of the batch."""
    is_aligned = window.tensor.align == 16 and window.contiguous not in (None, window.ragged)
    return is_aligned and len(window.axes) == 2 and len(window.points) <= 1 and not window.gathers


def is_gathered_whole(factor: Factor) -> bool:
    """Whether its rows are gathered, and their aligned pieces can go to a stage as they are."""
    return bool(factor.rows) and factor.window.tensor.align == PIECE and not factor.dequantised


def aligned(size: int) -> int:
    """The swizzle repeats every 1024 bytes, so each tile starts on such a boundary."""
    return size + -size % 1024
