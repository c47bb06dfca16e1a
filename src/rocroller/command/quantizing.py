"""Quantisation, as values of a Command. A kernel's codes and scales have the host's bits.

A block's *peak* is its largest magnitude, kept as the bits of an f32. Those order as the numbers
do, with infinity and NaN on top, so one integer maximum also finds a block that is not finite. Such
a block gets a scale of NaN, and codes of 0.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rocroller.command.codes import EXPONENT, MAGNITUDE, f32_bits, largest
from rocroller.command.expand import call
from rocroller.command.node import Node, bitcast, constant, convert, encode
from rocroller.command.shorthand import ROUNDER, add, choose, mul, op, sub
from rocroller.dtypes import E8M0_BIAS, E8M0_NAN, DType, f32, i32, u8, u32

LEAST_PEAK = 2.0**-60  # so that a block of zeros has a scale, and no step of a division underflows


class CodeAndScale(NamedTuple):
    codes: Node
    scale: Node


def magnitude(value: Node) -> Node:
    """Of an f32. The maximum of these is the peak."""
    return op("and", bitcast(value, u32), MAGNITUDE)


def top_exponent(dtype: DType) -> int:
    """Every number of the type is below 2 to this power."""
    return math.frexp(largest(dtype))[1]


def with_float_scale(value: Node, peak: Node, dtype: DType) -> CodeAndScale:
    """The scale is an f32 that takes the peak to the largest code."""
    bounded = bitcast(_if_finite(peak, op("maximum", peak, f32_bits(LEAST_PEAK)), f32_bits(1)), f32)
    scale = call("rounded_div", bounded, constant(largest(dtype), f32))
    ratio = call("rounded_div", _kept(value, peak), scale)
    if dtype.kind == "float":
        codes = encode(ratio, dtype)
    else:
        codes = convert(bitcast(add(ratio, ROUNDER), i32), dtype)
    return CodeAndScale(codes, _if_finite(peak, scale, math.nan))


def with_mx_scale(value: Node, peak: Node, dtype: DType) -> CodeAndScale:
    """The scale is the byte of an E8M0, which takes the peak into the type's top binade."""
    headroom = top_exponent(dtype) - 1
    exponent = sub(op("maximum", op("shr", peak, f32.mantissa), headroom), headroom)
    inverse = bitcast(op("shl", sub(2 * E8M0_BIAS, exponent), f32.mantissa), f32)
    codes = encode(mul(_kept(value, peak), inverse), dtype)
    return CodeAndScale(codes, convert(_if_finite(peak, exponent, E8M0_NAN), u8))


def _if_finite(peak: Node, then: Node, otherwise: float) -> Node:
    return choose(op("lt", peak, EXPONENT), then, otherwise)


def _kept(value: Node, peak: Node) -> Node:
    """0 in a block that is not finite. A mask costs each element less than a choice would."""
    mask = _if_finite(peak, constant(2**32 - 1, u32), 0)
    return bitcast(op("and", bitcast(value, u32), mask), f32)
