"""Exponentials, logarithms and powers, in primitives.

Near 1 the hardware's log2 has only an absolute error bound. So it gives just the whole part of a
logarithm, and the special values.
"""

from __future__ import annotations

import math

import numpy as np

from rocroller.command.node import Node, bitcast, constant, convert, select
from rocroller.command.shorthand import (
    ROUNDER,
    add,
    choose,
    fma,
    is_below,
    known,
    mul,
    op,
    polynomial,
    reciprocal,
    sub,
)
from rocroller.dtypes import f32, f64, i32, u32

_LOG2_E, _LN_2 = math.log2(math.e), math.log(2)
_LN_2_HEAD, _LN_2_REST = 0.6931471803691238, 1.9082149292705877e-10  # n times the head is exact
_LOG2_E_REST = 1.925963033500011e-08  # log2(e) less its float32
_MAX_SINGLE_EXPONENT = 4  # an exponent multiplies the error of the logarithm


def exp(x: Node) -> Node:
    if x.dtype is f64:
        return _exp_f64(x)
    # Rounding x log2(e) loses up to 7 bits of the result, so the lost part is put back.
    rounded = mul(x, _LOG2_E)
    lost = fma(x, _LOG2_E_REST, fma(x, _LOG2_E, op("neg", rounded)))
    return _exp2_of_sum(rounded, lost, is_below(x, 128))


def quick_exp(x: Node, factor: float) -> Node:
    """exp(factor x), for sums such as 1 + exp(x), which hide its error where that is large."""
    return exp(mul(x, factor)) if x.dtype is f64 else op("exp2", mul(x, factor * _LOG2_E))


def expm1(x: Node) -> Node:
    series = [1 / math.factorial(k + 1) for k in range(8 if x.dtype is f32 else 15)]
    return select(is_below(x, 0.5), mul(x, polynomial(x, series)), sub(exp(x), 1))


def log(x: Node) -> Node:
    whole, near_one = _split(x)
    return fma(whole, _LN_2, _log_near_one(near_one, 1))


def log2(x: Node) -> Node:
    """Exact for a power of 2."""
    whole, near_one = _split(x)
    return add(whole, _log_near_one(near_one, _LOG2_E))


def log1p(x: Node) -> Node:
    rounded = add(x, 1)
    lost = sub(x, sub(rounded, 1))
    correction = choose(op("lt", 0, op("abs", lost)), mul(lost, reciprocal(rounded)), 0)
    return select(op("eq", rounded, 1), x, add(log(rounded), correction))


def power(x: Node, y: Node) -> Node:
    """As C's pow. The usual constants have cheap recipes, and the rest goes through f64."""
    base, exponent = known(x), known(y)
    if x.dtype is f32 and base is not None and 0 < base < math.inf and base != 1:
        return _power_of_constant(base, y)
    if x.dtype is f32 and exponent and abs(exponent) < _MAX_SINGLE_EXPONENT and exponent % 1:
        return _fractional_power(x, exponent)
    return convert(_power_f64(convert(x, f64), convert(y, f64)), x.dtype)


def _exp2_of_sum(large: Node, small: Node, in_range: Node) -> Node:
    return mul(op("exp2", large), choose(in_range, fma(small, _LN_2, 1), 1))


def _exp_f64(x: Node) -> Node:
    """2^n exp(x - n ln 2). Powers of two are made as f32, so 2^n is 2^(n % 16) (2^(n // 16))^16."""
    x = op("minimum", op("maximum", x, -750), 750)
    n = op("floor", fma(x, _LOG2_E, 0.5))
    rest = fma(n, -_LN_2_REST, fma(n, -_LN_2_HEAD, x))
    series = polynomial(rest, [1 / math.factorial(k) for k in range(14)])
    whole = convert(n, i32)
    low, high = (
        convert(bitcast(op("shl", add(exponent, 127), 23), f32), f64)
        for exponent in (op("and", whole, 15), op("shr", whole, 4))
    )
    for _ in range(3):
        high = mul(high, high)
    return mul(mul(mul(series, low), high), high)


def _split(x: Node) -> tuple[Node, Node]:
    """(n, m) with x = 2^n m and m within √2 of 1. Where log x is not finite, n is log x."""
    scaled, offset = x, constant(ROUNDER, f32)
    if x.dtype is f32:  # the instruction takes a subnormal for 0
        is_tiny = op("lt", x, 2.0**-126)
        scaled, offset = select(is_tiny, mul(x, 2.0**24), x), choose(is_tiny, ROUNDER + 24, offset)
    else:  # an f64 has no bits to read, so it is brought into f32's range
        for bits in (512, 256, 128, 64):
            tests = {-bits: op("lt", 2.0**bits, scaled), bits: op("lt", scaled, 2.0**-bits)}
            for shift, test in tests.items():
                scaled = select(test, mul(scaled, 2.0**shift), scaled)
                offset = select(test, add(offset, shift), offset)
    rounded = add(op("log2", convert(scaled, f32)), ROUNDER)
    exponent_bits = op("shl", bitcast(rounded, u32), f32.mantissa)

    def lowered(single: Node) -> Node:
        return bitcast(sub(bitcast(single, u32), exponent_bits), f32)

    if x.dtype is f32:
        return sub(rounded, offset), lowered(scaled)
    return convert(sub(rounded, offset), f64), mul(scaled, convert(lowered(constant(1, f32)), f64))


def _log_near_one(x: Node, factor: float) -> Node:
    """`factor` log x, by the series of 2 atanh((x - 1) / (x + 1)). Never NaN, to keep log ∞."""
    ratio = mul(sub(x, 1), reciprocal(add(x, 1)))
    series = [2 * factor / (2 * k + 1) for k in range(4 if x.dtype is f32 else 11)]
    return op("fmax", mul(ratio, polynomial(mul(ratio, ratio), series)), -abs(factor))


def _power_of_constant(base: float, y: Node) -> Node:
    exact = math.log2(base)
    head = float(np.float32(exact))
    if head == exact == 1:
        return op("exp2", y)
    rounded = mul(y, head)
    lost = fma(y, exact - head, fma(y, head, op("neg", rounded)))
    return _exp2_of_sum(rounded, lost, is_below(rounded, 256))


def _fractional_power(x: Node, exponent: float) -> Node:
    whole, near_one = _split(choose(op("eq", x, -math.inf), math.inf, x))
    fraction = _log_near_one(near_one, _LOG2_E * exponent)
    rounded = fma(whole, exponent, fraction)
    lost = add(fma(whole, exponent, op("neg", rounded)), fraction)
    return _exp2_of_sum(rounded, lost, is_below(rounded, 256))


def _power_f64(x: Node, y: Node) -> Node:
    size, half = op("abs", x), mul(y, 0.5)
    is_one = op("or", op("eq", y, 0), op("eq", size, 1))  # where 0 would meet infinity or NaN
    magnitude = choose(is_one, 1, exp(mul(y, log(size))))
    is_whole = op("eq", op("floor", y), y)
    is_odd = op("and", is_whole, op("ne", op("floor", half), half))
    has_sign = op("lt", bitcast(convert(x, f32), i32), 0)
    signed = select(op("and", is_odd, has_sign), op("neg", magnitude), magnitude)
    is_negative = op("and", op("lt", x, 0), op("lt", -math.inf, x))
    return choose(op("and", is_negative, op("not", is_whole)), math.nan, signed)
