"""The main loop's layout: who holds which sums, and how a stage lies in shared memory.

`wgmma` multiplies 64 rows by 8 to 256 columns. Its rows run along m or along n, whichever fits the
tile, so a product with 16 rows of output wastes nothing.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rocroller.dtypes import FP8_TYPES, DType, f32
from rocroller.program.dots import DotLoop
from rocroller.program.ir import Window
from rocroller.solution.solution import Solution
from rocroller.target import Target

WARPGROUP = 128  # threads
ROWS = 64  # of one wgmma
DEPTH_BYTES = 32  # of one wgmma

# Consumer warpgroups -> registers for each of their threads, and for the producer's.
REGISTERS = {1: (255, 0), 2: (232, 40), 3: (160, 32), 4: (112, 32)}
_SPARE_REGISTERS = 24  # for all but the sums
_COPY_REGISTERS = 16  # more of those, where the producer copies an operand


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

    @property
    def size(self) -> int:
        return self.panels * self.lines * self.span

    @property
    def width(self) -> int:
        """Elements in one line."""
        return self.span // self.element_bytes

    def offset(self, place: Any, swizzle: Any = 0) -> Any:
        """An element's byte, before the permutation."""
        panel, within = place[self.inner] // self.width, place[self.inner] % self.width
        line = panel * self.lines + place[self.outer]
        return line * self.span + (within * self.element_bytes ^ swizzle)

    def swizzled(self, place: Any) -> Any:
        return self.offset(place, place[self.outer] % 8 * self.span // 128 * 16)


class StagedOperand(NamedTuple):
    """An operand's part of each stage."""

    window: Window
    axis: str
    layout: Panels
    start: int
    multicast: int  # workgroups of the cluster that need the same tile, and load a part each
    by_tma: bool


class StagedDot(NamedTuple):
    """Adds to the loop's state number `accumulator`."""

    rows: StagedOperand
    columns: StagedOperand
    accumulator: int


@dataclass(frozen=True)
class Tiling:
    """A loop of dots, cut up as a Solution says."""

    dots: DotLoop
    solution: Solution
    target: Target

    @property
    def axes(self) -> tuple[str, str]:
        return self.dots.axes

    @property
    def k(self) -> str:
        return self.dots.depth_axis

    @cached_property
    def dtype(self) -> DType:
        """Of an operand. All have its width."""
        return self.dots.types.a

    @cached_property
    def tile(self) -> dict[str, int]:
        return self.dots.tile

    @cached_property
    def waves(self) -> dict[str, int]:
        return dict(zip(self.axes, self.solution.waves, strict=True))

    @cached_property
    def cluster(self) -> dict[str, int]:
        splits = self.solution.split_k if self.solution.split_in_cluster else 1
        return dict(zip(self.tile, (*self.solution.cluster, splits), strict=True))

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster.values())

    @property
    def cluster_splits(self) -> int:
        """Workgroups of one cluster that share K."""
        return self.cluster[self.k]

    @cached_property
    def warpgroup_tile(self) -> dict[str, int]:
        """One warpgroup's part of the tile."""
        return {axis: self.tile[axis] // self.waves[axis] for axis in self.axes}

    @property
    def tile_warpgroups(self) -> int:
        """Warpgroups that work on one tile."""
        return math.prod(self.solution.waves)

    @property
    def consumers(self) -> int:
        return self.tile_warpgroups * (2 if self.solution.ping_pong else 1)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP

    @property
    def promotes(self) -> bool:
        """Whether sums move to f32 registers as they go: wgmma keeps 14 bits of an fp8 sum."""
        return self.dtype in FP8_TYPES

    @cached_property
    def row_axis(self) -> str:
        """The axis that has the fewer rows, since wide instructions read the least."""
        if given := self.solution.instruction:
            return self.axes[0] if given[0] == ROWS else self.axes[1]
        extents = self.warpgroup_tile
        # An axis counts once for each of its operands, since their columns may be joined.
        operands = {axis: len(self._windows(axis)) for axis in self.axes}
        return min(self.axes, key=lambda a: (extents[a] % ROWS != 0, extents[a] * operands[a]))

    @property
    def column_axis(self) -> str:
        return self.dots.other_axis(self.row_axis)

    @property
    def depth(self) -> int:
        """The k of one wgmma."""
        return DEPTH_BYTES * 8 // self.dtype.bits

    @cached_property
    def columns(self) -> int:
        """The columns that one wgmma gives to one dot."""
        if given := self.solution.instruction:
            return given[self.axes.index(self.column_axis)]
        whole = self.warpgroup_tile[self.column_axis]
        widths = [n for n in range(256, 0, -8) if whole % n == 0 and self.is_width(n)]
        room = self.accumulator_registers - self.accumulators
        roomy = [n for n in widths if self.promotes and n // 2 <= room]
        return (roomy or widths or [whole])[0]

    def is_width(self, columns: int) -> bool:
        transposed = any(self._inner(each) != self.k for each in self._windows(self.column_axis))
        step = 16 if transposed or (self.dtype.kind != "float" and columns > 32) else 8
        # ptxas wants one wgmma to fit the registers that a thread starts with.
        widest = min(2 * (even_registers(self.threads) - _SPARE_REGISTERS - 8), 256)
        return columns <= widest and columns % step == 0

    @cached_property
    def operands(self) -> dict[Window, StagedOperand]:
        """In the order that they lie in a stage."""
        operands, start, element = {}, 0, self.dtype.bits // 8
        one_wgmma = {self.k: self.tile[self.k], self.row_axis: ROWS, self.column_axis: self.columns}
        for axis in self.axes:
            multicast = self.cluster[self.dots.other_axis(axis)]
            for window in self._windows(axis):
                inner = self._inner(window)
                outer = axis if inner == self.k else self.k
                span = math.gcd(one_wgmma[inner] * element, 128)
                panels = self.tile[inner] * element // span
                layout = Panels(inner, outer, element, span, self.tile[outer], panels)
                by_tma = self._by_tma(window)
                operands[window] = StagedOperand(window, axis, layout, start, multicast, by_tma)
                start += aligned(layout.size)
        return operands

    @cached_property
    def opening_operands(self) -> list[StagedOperand]:
        """Those of an opening loop. They take the places of the main loop's in a stage."""
        if not self.dots.opening:
            return []
        return [
            operand._replace(window=window, by_tma=self._by_tma(window))
            for operand, window in zip(self.operands.values(), self._opening_windows, strict=True)
        ]

    @cached_property
    def _opening_windows(self) -> list[Window]:
        opening = self.dots.opening
        return [x.window for side in (0, 1) for x in opening.dots.factors(side)] if opening else []

    @cached_property
    def uses_tma(self) -> bool:
        return any(each.by_tma for each in (*self.operands.values(), *self.opening_operands))

    @cached_property
    def staged_dots(self) -> list[StagedDot]:
        row_side = self.axes.index(self.row_axis)
        return [
            StagedDot(
                self.operands[dot.factors[row_side].window],
                self.operands[dot.factors[1 - row_side].window],
                dot.accumulator,
            )
            for dot in self.dots.dots
        ]

    @cached_property
    def joins_dots(self) -> bool:
        """Whether one wgmma serves all dots, so that it reads their common rows only once.

        Their columns' operands must then follow each other in a stage, as if they were one.
        """
        dots, layout = self.staged_dots, self.staged_dots[0].columns.layout
        follow = all(
            (later.rows, later.columns.layout) == (earlier.rows, layout)
            and later.columns.start == earlier.columns.start + layout.size
            and later.accumulator != earlier.accumulator
            for earlier, later in itertools.pairwise(dots)
        )
        are_whole = (layout.inner, layout.panels, layout.lines) == (self.k, 1, self.columns)
        is_free = not (self.solution.instruction or self.promotes)
        return follow and are_whole and is_free and self.is_width(len(dots) * self.columns)

    @cached_property
    def copies(self) -> bool:
        """Whether the producer's threads must move an operand, because TMA cannot."""
        main = [window for axis in self.axes for window in self._windows(axis)]
        return not all(map(self._by_tma, (*main, *self._opening_windows)))

    @property
    def accumulators(self) -> int:
        """Registers of each consumer thread."""
        return len(self.dots.results) * math.prod(self.warpgroup_tile.values()) // WARPGROUP

    @property
    def registers(self) -> tuple[int, int]:
        """For each consumer thread and each producer thread; 0 for an even share."""
        if self.copies:
            return even_registers(self.threads), 0
        return shared_out_registers(self.consumers, self.accumulators)

    @property
    def loop_registers(self) -> int:
        """The accumulators, and fp8's partial sums or f32's operands."""
        if self.dtype is f32:
            return self.accumulators + self.warpgroup_tile[self.column_axis]
        return self.accumulators + (self.columns // 2 if self.promotes else 0)

    @property
    def accumulator_registers(self) -> int:
        """The most that the loop may take."""
        return self.registers[0] - _SPARE_REGISTERS - (_COPY_REGISTERS if self.copies else 0)

    @cached_property
    def stage_bytes(self) -> int:
        return sum(aligned(operand.layout.size) for operand in self.operands.values())

    def _windows(self, axis: str) -> list[Window]:
        return [factor.window for factor in self.dots.factors(self.axes.index(axis))]

    def _inner(self, window: Window) -> str:
        """wgmma cannot transpose 8-bit operands, so threads turn those as they copy them."""
        return str(window.contiguous) if self.dtype.bits > 8 else self.k

    def _by_tma(self, window: Window) -> bool:
        return has_tensor_map(window) and window.contiguous == self._inner(window)


def has_tensor_map(window: Window) -> bool:
    """Whether TMA can move its tiles. Our maps have two axes of the tile, and one of the batch."""
    is_aligned = window.tensor.align == 16 and window.contiguous is not None
    return is_aligned and len(window.axes) == 2 and len(window.points) <= 1


def even_registers(threads: int) -> int:
    """What each thread of a workgroup starts with."""
    return min(2**16 // threads // 8 * 8, 255)


def shared_out_registers(consumers: int, accumulators: float) -> tuple[int, int]:
    """For each thread of a consumer, and of a producer that only drives TMA."""
    return (240, 24) if consumers == 2 and accumulators > 160 else REGISTERS[consumers]


def room_for_sums(consumers: int, accumulators: float) -> int:
    return shared_out_registers(min(consumers, max(REGISTERS)), accumulators)[0] - _SPARE_REGISTERS


def aligned(size: int) -> int:
    """The swizzle repeats every 1024 bytes, so each tile starts on such a boundary."""
    return size + -size % 1024
