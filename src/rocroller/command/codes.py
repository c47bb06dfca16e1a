"""The bits of a narrow float, in primitives: for chips that have no instruction to round to it."""

from __future__ import annotations

import math

from rocroller.command.node import Node, bitcast, constant, select
from rocroller.command.shorthand import add, fma, op, sub
from rocroller.dtypes import DType, bf8_fnuz, f32, fp8_fnuz, u32

MAGNITUDE, EXPONENT = 0x7FFFFFFF, 0x7F800000  # of an f32's bits
_WITHOUT_NEGATIVE_ZERO = (fp8_fnuz, bf8_fnuz)


def largest(dtype: DType) -> float:
    """The largest finite number of a narrow type."""
    import ml_dtypes

    limits = ml_dtypes.finfo if dtype.kind == "float" else ml_dtypes.iinfo
    return float(limits(dtype.numpy).max)


def f32_bits(number: float) -> int:
    return int(constant(number, f32).source)


def code_of(value: Node, dtype: DType) -> Node:
    """What `encode` gives, as a u32."""
    import ml_dtypes

    dropped, sign_bit = f32.mantissa - dtype.mantissa, 2 ** (dtype.bits - 1)
    least_normal = f32_bits(math.ldexp(1, ml_dtypes.finfo(dtype.numpy).minexp))
    bits = bitcast(value, u32)
    size = op("minimum", op("and", bits, MAGNITUDE), f32_bits(largest(dtype)))
    binade = op("maximum", op("and", size, EXPONENT), least_normal)
    # In this sum the last bit is one step of the narrow type, so the low bits count rounded steps.
    steps = bitcast(fma(bitcast(binade, f32), 2**dropped, bitcast(size, f32)), u32)
    code = op("and", add(steps, op("shr", sub(binade, least_normal), dropped)), sign_bit - 1)
    signed = op("or", code, op("and", op("shr", bits, 32 - dtype.bits), sign_bit))
    return select(op("eq", code, 0), code, signed) if dtype in _WITHOUT_NEGATIVE_ZERO else signed
