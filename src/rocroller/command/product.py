"""Matrix products, and the quantised formats that their operands may have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rocroller.command.tensor import SCALE_BLOCK, Scalar, Tensor
from rocroller.dtypes import (
    FP8_TYPES,
    DType,
    bf6,
    bf8,
    bf16,
    e5m3,
    e8m0,
    f16,
    f32,
    fp4,
    fp6,
    fp8,
    i4,
    i8,
    u4,
    u8,
    xf32,
)
from rocroller.errors import Error

MX_BLOCK = (1, SCALE_BLOCK)
MX_TYPES = (fp4, fp6, bf6, fp8, bf8)
SCALE_TYPES = (f32, f16, bf16, fp8, e8m0)
ZERO_TYPES = (u8, i8, f16, bf16, f32)
WEIGHT_TYPES = (i4, u4, i8, u8, fp4, fp6, bf6, *FP8_TYPES)
ACTIVATION_TYPES = (f16, bf16)  # that those are dequantised to
_LEAST_DEPTH = 16  # of a block of weights: NVFP4's
_MICRO_BLOCKS = (MX_BLOCK, (1, _LEAST_DEPTH))
_LARGEST_BLOCK = 2**16


@dataclass(frozen=True)
class Operand:
    """One side of a matrix product. An element stands for (its code - its zero) * its scale.

    Each `block` of rows and k has one scale and one zero. A Scalar is one power of two for all.
    """

    tensor: Tensor
    scale: Tensor | Scalar | None = None
    block: tuple[int, int] = MX_BLOCK
    zero: Tensor | None = None

    @property
    def per_block(self) -> tuple[Tensor, ...]:
        """Its tensors that have one element for each block."""
        return tuple(x for x in (self.scale, self.zero) if isinstance(x, Tensor))

    @property
    def arguments(self) -> tuple[Tensor | Scalar, ...]:
        return tuple(x for x in (self.tensor, self.scale, self.zero) if x)

    @property
    def scaling(self) -> Scaling:
        block = self.block if isinstance(self.scale, Tensor) else None
        return Scaling(self.tensor.dtype, self.scale.dtype if self.scale else e8m0, block)


class Scaling(NamedTuple):
    """An operand's types. With no `block`, it has one scale for all, or none."""

    codes: DType
    scale: DType
    block: tuple[int, int] | None

    @property
    def is_micro(self) -> bool:
        """Whether a matrix instruction could take its scales, as one does MX's and NVFP4's."""
        has_format = self.scale is e8m0 or (self.scale in (fp8, e5m3) and self.codes is fp4)
        return self.codes in MX_TYPES and has_format and self.block in (None, *_MICRO_BLOCKS)


class ScaleFormat(NamedTuple):
    """The scales that a matrix instruction takes. The defaults are OCP's MX."""

    depth: int = SCALE_BLOCK
    a: DType = e8m0
    b: DType = e8m0


def scale_format(a: Sequence[Scaling], b: Sequence[Scaling]) -> ScaleFormat | None:
    """The one that suits all of the first operands and all of the second, if one does."""
    depths = {x.block[1] for x in (*a, *b) if x.block} or {SCALE_BLOCK}
    of_a, of_b = ({x.scale for x in side} for side in (a, b))
    are_alike = len(depths) == len(of_a) == len(of_b) == 1 and len((of_a | of_b) - {e8m0}) <= 1
    if are_alike and all(x.is_micro for x in (*a, *b)):
        return ScaleFormat(depths.pop(), of_a.pop(), of_b.pop())
    return None


class ProductTypes(NamedTuple):
    """All that decides which matrix instructions can compute a product.

    `a` and `b` are the types that are multiplied, and so those of weights once dequantised. Any
    scales that are left are either a `scale_format`'s, or hold for `scaled_depth` terms at a time.
    """

    a: DType
    b: DType
    accumulator: DType
    is_scaled: bool  # by scales of the `scale_format`
    scaled_depth: int = 0
    scale_format: ScaleFormat = ScaleFormat()


@dataclass(frozen=True)
class Product:
    """The sum over k of a[m, k] * b[n, k], accumulated in `dtype`.

    `in_xf32`, each f32 operand keeps only the upper 10 bits of its mantissa.
    """

    a: Operand
    b: Operand
    dtype: DType
    in_xf32: bool = False

    @property
    def is_f32(self) -> bool:
        return self.a.tensor.dtype is self.b.tensor.dtype is self.dtype is f32

    @property
    def depth(self) -> str:
        """The name of the size that it sums over: "k", or a second one such as "k2"."""
        return self.a.tensor.sizes[-1]

    def dequantised(self, operand: Operand) -> DType | None:
        """If it is a narrow weight, the other side's type, to which its values are rounded."""
        other = (self.b if operand is self.a else self.a).tensor.dtype
        is_weight = other in ACTIVATION_TYPES and operand.tensor.dtype in WEIGHT_TYPES
        return other if is_weight else None

    @property
    def types(self) -> ProductTypes:
        if self.in_xf32:
            return ProductTypes(xf32, xf32, self.dtype, is_scaled=False)
        sides = (self.a, self.b)
        a, b = (self.dequantised(side) or side.tensor.dtype for side in sides)
        scaled = [side for side in sides if side.scale and not self.dequantised(side)]
        if not scaled:
            return ProductTypes(a, b, self.dtype, is_scaled=False)
        if self._scale_format:
            return ProductTypes(a, b, self.dtype, True, scale_format=self._scale_format)
        return ProductTypes(a, b, self.dtype, False, math.gcd(*(x.block[1] for x in scaled)))

    @property
    def _scale_format(self) -> ScaleFormat | None:
        return scale_format([self.a.scaling], [self.b.scaling])

    def check(self) -> None:
        if self.in_xf32 and not self.is_f32:
            raise Error("xf32 is for f32 operands that are summed in f32; use those, or no xf32")
        for operand, row in ((self.a, "m"), (self.b, "n")):
            _check_parts(operand, row, self._scale_format is not None)
            if self.dequantised(operand):
                _check_block(operand, _LEAST_DEPTH)
            elif not self._scale_format:
                _check_as_stored(operand)
        if self.types.scaled_depth and self.dtype is not f32:
            raise Error(f"a product with block scales is summed in f32, not {self.dtype}")


def _check_parts(operand: Operand, row: str, is_micro: bool) -> None:
    tensor, scale, zero = operand.tensor, operand.scale, operand.zero
    for part in (tensor, *operand.per_block):
        if part.axes[-2:] != (row, "k") or part.unit is None:
            raise Error(f"{part.name} needs the axes {row} and k, one of them contiguous")
    if scale and tensor.dtype not in WEIGHT_TYPES:
        raise Error(f"{tensor.name} is {tensor.dtype}, which takes no scales; use 8 bits or fewer")
    if scale and scale.dtype is e5m3 and not is_micro:
        raise Error(
            f"the scale {scale.name} is e5m3, which suits only blocks of 16 or 32 in fp4, beside "
            "an operand with the same blocks in e5m3 or e8m0; use those"
        )
    of_arrays = (*SCALE_TYPES, e5m3) if is_micro else SCALE_TYPES
    allowed = of_arrays if isinstance(scale, Tensor) else (e8m0,)
    if scale and scale.dtype not in allowed:
        raise Error(f"the scale {scale.name} must be {_any_of(allowed)}, not {scale.dtype}")
    if zero and (tensor.dtype.kind == "float" or not isinstance(scale, Tensor)):
        raise Error(f"the zero points {zero.name} need integer codes, and an array of scales")
    if zero and zero.dtype not in ZERO_TYPES:
        raise Error(f"the zero points {zero.name} must be {_any_of(ZERO_TYPES)}, not {zero.dtype}")


def _check_as_stored(operand: Operand) -> None:
    """Of an operand whose codes go to the matrix unit as they are."""
    tensor = operand.tensor
    is_wide_enough = tensor.dtype in (*FP8_TYPES, i8) if operand.scale else tensor.dtype.bits >= 8
    if operand.zero or not is_wide_enough:
        codes = f"{tensor.dtype} with zero points" if operand.zero else tensor.dtype
        raise Error(
            f"{tensor.name} ({codes}) is a format for weights alone; "
            "multiply it by f16 or bf16, or make both sides fp8, int8 or MX"
        )
    _check_block(operand, SCALE_BLOCK)


def _check_block(operand: Operand, least_depth: int) -> None:
    rows, depth = operand.block
    rows_fit = rows == 1 or rows % _LEAST_DEPTH == 0
    depth_fits = depth == least_depth or depth % SCALE_BLOCK == 0
    if not (rows_fit and depth_fits and min(rows, depth) > 0):
        shallow = f", or {least_depth}" if least_depth < SCALE_BLOCK else ""
        raise Error(
            f"{operand.tensor.name} cannot have a scale for each {rows}x{depth} block; use 1 row "
            f"or a multiple of {_LEAST_DEPTH}, and along K a multiple of {SCALE_BLOCK}{shallow}"
        )
    if max(rows, depth) > _LARGEST_BLOCK:
        raise Error(f"a block of {operand.tensor.name} is over {_LARGEST_BLOCK}; use a smaller one")


def _any_of(types: tuple[DType, ...]) -> str:
    return " or ".join(filter(None, (", ".join(map(str, types[:-1])), str(types[-1]))))
