"""Floats of 8 bits or fewer as f32, by integer arithmetic, where a chip cannot convert them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from rocroller.command.codes import f32_bits
from rocroller.compute.machine import Alu, Element, Elements
from rocroller.dtypes import DType, f32, i32, u32

_EXPONENT_BITS = 8  # of an f32
_SMALLEST_E8M0 = 1 << 22  # 2^-127, which is a denormal


def decoded(alu: Alu, dtype: DType, words: Elements, ends: Sequence[int]) -> list[Element]:
    """The codes that end below these bits of these words. Their fields move to those of an f32."""

    def each(op: str, type_: DType, values: Elements, operand: int) -> list[Element]:
        return alu.compute(op, type_, values, [operand] * len(values))

    at_top = alu.compute("shl", u32, words, [32 - end for end in ends])
    spread = each("shr", i32, at_top, _EXPONENT_BITS - (dtype.bits - 1 - dtype.mantissa))
    moved = each("and", u32, spread, _moved(dtype, 2**dtype.bits - 1))
    values = each("mul", f32, moved, f32_bits(unit_in(f32, dtype)))
    for code, value in enumerate(_values(dtype)):
        if not np.isfinite(value):
            constants = ([x] * len(moved) for x in (_moved(dtype, code), f32_bits(value)))
            values = alu.choose("eq", u32, moved, *constants, values, result=f32)
    return values


def powers_of_two(alu: Alu, codes: Elements) -> list[Element]:
    """From E8M0 codes, each a whole number."""
    count = len(codes)
    exponents = alu.compute("shl", u32, codes, [f32.mantissa] * count)
    powers = alu.compute("maximum", u32, exponents, [_SMALLEST_E8M0] * count)
    return alu.compute("fma", f32, powers, [0] * count, powers)  # the last code is NaN


def unit_in(wide: DType, dtype: DType) -> float:
    """What a code's fields, once moved to those of a wider float, must be multiplied by."""
    smallest = np.array(1 << wide.mantissa - dtype.mantissa, f"u{wide.bits // 8}").view(wide.numpy)
    return float(_values(dtype)[1]) / float(smallest)


def _moved(dtype: DType, code: int) -> int:
    sign, magnitude = divmod(code, 2 ** (dtype.bits - 1))
    return sign << 31 | magnitude << f32.mantissa - dtype.mantissa


@functools.cache
def _values(dtype: DType) -> np.ndarray:
    return np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(float)
