"""The main loop's layout: who holds which sums, and how a stage lies in shared memory.

`wgmma` multiplies 64 rows by 8 to 256 columns. Its rows run along m or along n, whichever fits the
tile, so a product with 16 rows of output wastes nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rocroller.command import Command, Tensor
from rocroller.dtypes import FP8_TYPES, DType, f32
from rocroller.solution.solution import Solution
from rocroller.target import Target

WARPGROUP = 128  # threads
ROWS = 64  # of one wgmma
DEPTH_BYTES = 32  # of one wgmma

# Consumer warpgroups -> registers for each of their threads, and for the producer's.
REGISTERS = {1: (255, 0), 2: (232, 40), 3: (160, 32), 4: (112, 32)}
_SPARE_REGISTERS = 24  # for all but the sums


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

    tensor: Tensor
    axis: str
    layout: Panels
    start: int
    multicast: int  # workgroups of the cluster that need the same tile, and load a part each
    by_tma: bool

    @property
    def multicast_axis(self) -> str:
        """The axis along which its sharers lie."""
        return other_axis(self.axis)


def vector_of(command: Command) -> tuple[str, int]:
    """The axis along which an elementwise kernel's threads lie, and the elements in one access."""
    along = command.outputs[0][0].unit or ("m" if command.axes[-1:] == ("m",) else "n")
    widths = [t.align * 8 // t.dtype.bits for t in command.tensors if t.unit == along]
    widest = max(t.dtype.bits for t in command.tensors)
    return along, min(max(widths, default=1), 128 // widest)


@dataclass(frozen=True)
class Tiling:
    """A Command with a product, cut up as a Solution says."""

    command: Command
    solution: Solution
    target: Target

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        product = self.command.product
        assert product is not None
        return {"m": product.a.tensor, "n": product.b.tensor}

    @property
    def dtype(self) -> DType:
        return self.operands["m"].dtype

    @cached_property
    def tile(self) -> dict[str, int]:
        return dict(zip("mnk", self.solution.tile, strict=True))

    @cached_property
    def waves(self) -> dict[str, int]:
        return dict(zip("mn", self.solution.waves, strict=True))

    @cached_property
    def cluster(self) -> dict[str, int]:
        splits = self.solution.split_k if self.solution.split_in_cluster else 1
        return dict(zip("mnk", (*self.solution.cluster, splits), strict=True))

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster.values())

    @cached_property
    def warpgroup_tile(self) -> dict[str, int]:
        """One warpgroup's part of the tile."""
        return {axis: self.tile[axis] // self.waves[axis] for axis in "mn"}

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
            return "m" if given[0] == ROWS else "n"
        return min(
            "mn",
            key=lambda axis: (self.warpgroup_tile[axis] % ROWS != 0, self.warpgroup_tile[axis]),
        )

    @property
    def column_axis(self) -> str:
        return other_axis(self.row_axis)

    @property
    def depth(self) -> int:
        """The k of one wgmma."""
        return DEPTH_BYTES * 8 // self.dtype.bits

    @cached_property
    def columns(self) -> int:
        """The columns of one wgmma."""
        if given := self.solution.instruction:
            return given["mn".index(self.column_axis)]
        whole = self.warpgroup_tile[self.column_axis]
        widths = [n for n in range(256, 0, -8) if whole % n == 0 and self.is_width(n)]
        roomy = [
            n
            for n in widths
            if self.promotes and self.accumulators + n // 2 <= self.accumulator_registers
        ]
        return (roomy or widths or [whole])[0]

    def is_width(self, columns: int) -> bool:
        transposed = self._inner(self.column_axis) != "k"
        step = 16 if transposed or (self.dtype.kind != "float" and columns > 32) else 8
        # ptxas wants one wgmma to fit the registers that a thread starts with.
        widest = min(2 * (2**16 // self.threads // 8 * 8 - _SPARE_REGISTERS - 8), 256)
        return columns <= widest and columns % step == 0

    def _inner(self, axis: str) -> str:
        """wgmma cannot transpose 8-bit operands, so threads turn those as they copy them."""
        return axis if self.operands[axis].unit == axis and self.dtype.bits > 8 else "k"

    def _by_tma(self, axis: str) -> bool:
        return self.operands[axis].align == 16 and self.operands[axis].unit == self._inner(axis)

    @cached_property
    def sides(self) -> dict[str, StagedOperand]:
        sides, start, element = {}, 0, self.dtype.bits // 8
        for axis, tensor in self.operands.items():
            inner = self._inner(axis)
            outer = axis if inner == "k" else "k"
            whole = {"k": self.tile["k"], self.row_axis: ROWS, self.column_axis: self.columns}
            span = math.gcd(whole[inner] * element, 128)
            panels = self.tile[inner] * element // span
            layout = Panels(inner, outer, element, span, self.tile[outer], panels)
            sides[axis] = StagedOperand(
                tensor, axis, layout, start, self.cluster[other_axis(axis)], self._by_tma(axis)
            )
            start += aligned(layout.size)
        return sides

    @cached_property
    def copies(self) -> bool:
        """Whether the producer's threads must move an operand, because TMA cannot."""
        return not all(map(self._by_tma, "mn"))

    @property
    def accumulators(self) -> int:
        """Accumulators in each consumer thread."""
        return math.prod(self.warpgroup_tile.values()) // WARPGROUP

    @property
    def registers(self) -> tuple[int, int]:
        """For each consumer thread and each producer thread; 0 for an even share."""
        even = min(2**16 // self.threads // 8 * 8, 255)
        if self.copies:
            return even, 0
        return (
            (240, 24)
            if self.consumers == 2 and self.accumulators > 160
            else REGISTERS[self.consumers]
        )

    @property
    def loop_registers(self) -> int:
        """The sums, and fp8's partial sums or f32's operands."""
        operands = self.warpgroup_tile[self.column_axis] if self.dtype is f32 else 0
        return self.accumulators + self.promotes * self.columns // 2 + operands

    @property
    def accumulator_registers(self) -> int:
        return self.registers[0] - _SPARE_REGISTERS - 16 * self.copies

    @cached_property
    def stage_bytes(self) -> int:
        return sum(aligned(side.layout.size) for side in self.sides.values())


def other_axis(axis: str) -> str:
    return "n" if axis == "m" else "m"


def aligned(size: int) -> int:
    """The swizzle repeats every 1024 bytes, so each tile starts on such a boundary."""
    return -(-size // 1024) * 1024
