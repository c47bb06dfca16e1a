"""One tensor's way from memory to the matrix instructions: an operand, or its scales or zeros."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rocroller.amd.caching import Caching
from rocroller.amd.fit import moves_elements_singly, path_field
from rocroller.amd.geometry import ACCESS_BYTES, Geometry, WaveSplit, reads_transposed
from rocroller.command import Tensor
from rocroller.expr import ceil_div
from rocroller.layout import largest_power_of_two
from rocroller.program.dots import Factor
from rocroller.program.values import Span, Window
from rocroller.solution import Solution

FP6_READ_BYTES = 12  # a transposing read of 6-bit elements, which must start on 16 bytes
_PADDED_LINES = (64, 128, 256, 512, 1024)  # bytes: a tensor load pads after a power of two


@dataclass(frozen=True)
class OperandTile:
    """A K tile of the tensor is `lines` runs of `line_bytes` adjacent bytes, a stride apart.

    An LDS buffer is a copy of those lines, which the whole workgroup fills, a chunk to a lane.
    """

    name: str
    window: Window
    split: WaveSplit
    geometry: Geometry
    path: str
    factor: Factor
    is_scale: bool  # or zero points
    caching: Caching
    swizzled: bool = False

    @cached_property
    def block(self) -> tuple[int, int]:
        """The rows and the k that one of its elements serves."""
        return self.factor.block if self.is_scale else (1, 1)

    @property
    def scales_sums(self) -> bool:
        """Whether a lane needs those of its results, rather than those of its fragments."""
        return self.is_scale and self.geometry.sum_steps > 0

    @cached_property
    def tensor(self) -> Tensor:
        return self.window.tensor

    @property
    def in_lds(self) -> bool:
        return self.path != "registers"

    @property
    def is_async(self) -> bool:
        return self.path == "direct" and "async_loads" in self.geometry.target.traits

    @cached_property
    def k_in_line(self) -> bool:
        return self.window.contiguous == self.geometry.dots.depth_axis

    @cached_property
    def row_span(self) -> Span:
        return self.window.spans[self.window.dimension(self.split.axis)]

    @cached_property
    def is_read_transposed(self) -> bool:
        target, k = self.geometry.target, self.geometry.dots.depth_axis
        return not self.is_scale and reads_transposed(target, self.factor, k, self.path)

    @property
    def depth(self) -> int:
        """Its elements along k in one K tile."""
        return ceil_div(self.geometry.depth, self.block[1])

    @property
    def extent(self) -> int:
        """And along its rows."""
        return ceil_div(self.split.extent, self.block[0])

    @property
    def lifetime(self) -> int:
        """K tiles that have the same elements."""
        return ceil_div(self.block[1], self.geometry.depth)

    @property
    def widest_access(self) -> int:
        """Bytes. Loads along rows may pass a line's end, which only a later line makes safe."""
        if moves_elements_singly(self.window):
            return self.tensor.dtype.bits // 8
        may_be_last = self.lifetime > 1 and not self.k_in_line and self.tensor.align < 4
        return self.tensor.align if may_be_last else ACCESS_BYTES

    def locate(self, row: Any, k: Any) -> tuple[Any, Any]:
        """An element's line, and its first bit in that line."""
        blocking, bits = self.tensor.blocking, self.tensor.dtype.bits
        if blocking:
            return row // blocking.rows, blocking.offset(row, k) * bits
        return (row, k * bits) if self.k_in_line else (k, row * bits)

    def cover(self, rows: Any, k: Any) -> tuple[Any, Any]:
        """The lines, and the bits of each, that so many rows and elements along k take."""
        blocking, bits = self.tensor.blocking, self.tensor.dtype.bits
        if blocking:
            block_bits = blocking.rows * blocking.k * bits
            return ceil_div(rows, blocking.rows), ceil_div(k, blocking.k) * block_bits
        return self.locate(rows, k)

    @cached_property
    def brings_padding(self) -> bool:
        """Whether an access can hold both elements and what lies past the last of them along k."""
        tensor, dots = self.tensor, self.geometry.dots
        if not tensor.blocking:
            return self.k_in_line and tensor.dtype.bits < 8 and tensor.align == 1
        factors = [x for x in dots.all_factors if not self.is_scale or x.block == self.block]
        alike = [factor.scale if self.is_scale else factor.window for factor in factors]
        promised = math.lcm(*(_promised_multiple(each, dots.depth_axis) for each in alike))
        return promised % tensor.blocking.k != 0

    @property
    def run_bits(self) -> int:
        """The bits of one row that are adjacent in a line."""
        blocking, bits = self.tensor.blocking, self.tensor.dtype.bits
        if not blocking:
            return 8 * self.line_bytes
        axis, weight, radix = blocking.digits[0]
        return bits * radix if (axis, weight) == ("k", 1) else bits

    def bit_in_row(self, bit: Any) -> Any:
        """Where a bit of a line that runs along k would be if its row were not shuffled."""
        blocking, bits = self.tensor.blocking, self.tensor.dtype.bits
        if not blocking:
            return bit
        run_start = bit // self.run_bits * (self.run_bits // bits)
        return blocking.k_at(run_start) * bits + bit % self.run_bits

    @cached_property
    def lines(self) -> int:
        return self.cover(self.extent, self.depth)[0]

    @cached_property
    def line_bytes(self) -> int:
        return self.cover(self.extent, self.depth)[1] // 8

    @property
    def is_padded(self) -> bool:
        return self.is_read_transposed and self.tensor.dtype.bits == 6

    @cached_property
    def chunk(self) -> int:
        """Bytes that a lane moves at once on the way to LDS."""
        if self.is_padded:
            return FP6_READ_BYTES
        share = max(self.lines * self.line_bytes // self.geometry.threads, 4)
        widest = largest_power_of_two(self.line_bytes, min(share, self.widest_access))
        if self.is_async:  # nothing cuts its access short at the tensor's end
            return min(widest, self.tensor.align)
        if self.path == "direct":
            return max(width for width in self.geometry.target.direct_load_bytes if width <= widest)
        return widest

    @property
    def pitch(self) -> int:
        """Bytes that a chunk takes in LDS."""
        return ACCESS_BYTES if self.is_padded else self.chunk

    def to_lds(self, byte: Any) -> Any:
        return byte // self.chunk * self.pitch if self.is_padded else byte

    def from_lds(self, byte: Any) -> Any:
        return byte // self.pitch * self.chunk if self.is_padded else byte

    @property
    def chunks(self) -> int:
        return self.lines * self.line_bytes // self.chunk

    @property
    def pieces(self) -> int:
        """Chunks that each lane moves. Lanes past the last chunk fill padding."""
        return ceil_div(self.chunks, self.geometry.threads)

    @property
    def wave_lines(self) -> int:
        """Those that each wave's tensor load moves."""
        return ceil_div(self.lines, self.geometry.waves)

    @property
    def padding(self) -> int:
        """Bytes after each line in LDS. A tensor load cannot swizzle, but it can skip as many as
        the lanes read of one line at once, so that the next line starts in the next banks."""
        can_pad = self.line_bytes in _PADDED_LINES and self.path == "tensor" and self.swizzled
        return can_pad * ACCESS_BYTES * (2 if self.is_read_transposed else 1)

    @property
    def buffer_bytes(self) -> int:
        if self.path == "tensor":
            return self.wave_lines * self.geometry.waves * (self.line_bytes + self.padding)
        return self.pieces * self.geometry.threads * self.pitch


def _promised_multiple(window: object, axis: str) -> int:
    """What a tensor's alignment says that its extent along an axis is a multiple of."""
    if not isinstance(window, Window) or window.contiguous != axis:
        return 1
    tensor = window.tensor
    if tensor.blocking or tensor.align == 1:
        return 1
    return 8 * tensor.align // math.gcd(8 * tensor.align, tensor.dtype.bits)


def operands(geometry: Geometry, solution: Solution) -> list[OperandTile]:
    """The scales come first: they are small, so they should not queue behind the operands."""
    found = []
    hints = solution.nontemporal_a, solution.nontemporal_b
    of_data: list[Caching] = ["nontemporal" if hint else "plain" for hint in hints]
    for split in (geometry.rows, geometry.columns):
        for factor in geometry.dots.factors(split.side):
            for role, window in factor.windows.items():
                name = name_of(geometry, split, factor, role)
                path, is_scale = getattr(solution, path_field(role, split.side)), role != "data"
                caching = "plain" if is_scale else of_data[split.side]
                how = path, factor, is_scale, caching, solution.swizzle
                found.append(OperandTile(name, window, split, geometry, *how))
    return sorted(found, key=lambda operand: not operand.is_scale)


def name_of(geometry: Geometry, split: WaveSplit, factor: Factor, role: str) -> str:
    """a and b, then a2, b2 and so on for any others along the same axis; scale_a, zero_a."""
    number = geometry.dots.factors(split.side).index(factor) + 1
    name = "ab"[split.side] + (str(number) if number > 1 else "")
    return name if role == "data" else f"{role}_{name}"
