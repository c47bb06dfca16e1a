"""Sine and cosine of any f32, in primitives. Those of one angle share all but a few operations."""

from __future__ import annotations

import functools
import itertools
import math

from rocroller.command.node import Node, bitcast, constant, convert, select
from rocroller.command.shorthand import ROUNDER, add, fma, is_below, known, mul, op, polynomial, sub
from rocroller.dtypes import f16, f32, i32, u32

_MODERATE = 2.0**22  # up to here, three f32 hold enough of π/2
_PI_BITS = 256
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(6)]


def sine(x: Node, quarter_turns: int = 0) -> Node:
    """sin(x + quarter_turns π/2)."""
    if not _is_moderate(x):
        x = select(is_below(x, _MODERATE), x, _within_one_turn(x))
    rounded = fma(x, 2 / math.pi, ROUNDER)
    count, rest = sub(rounded, ROUNDER), x
    for part in _half_pi():  # the first step is exact
        rest = fma(count, -part, rest)
    quadrant, square = bitcast(rounded, u32), mul(rest, rest)
    if quarter_turns:
        quadrant = add(quadrant, quarter_turns)
    is_even = op("eq", op("and", quadrant, 1), 0)
    value = select(is_even, mul(rest, polynomial(square, _SINE)), polynomial(square, _COSINE))
    return _with_sign_flipped(value, op("shl", quadrant, 30))


def _is_moderate(x: Node) -> bool:
    """Whether its type or a clip shows that an angle is, which saves half of the work."""
    if x.op == "convert":
        return x.args[0].dtype is f16
    if x.op != "minimum" or x.args[0].op != "maximum":
        return False
    bounds = known(x.args[0].args[1]), known(x.args[1])
    return all(bound is not None and abs(bound) <= _MODERATE for bound in bounds)


def _within_one_turn(x: Node) -> Node:
    """The same angle within ±π, for an x of 2 or more. This is Payne and Hanek's method.

    x is a whole number times 2^e. Of 2^e / 2π only the fraction counts, which is the bits of 1 / 2π
    from the e-th on. The product wraps just as turns do.
    """
    bits = bitcast(x, u32)
    exponent = op("shr", bits, f32.mantissa)
    words = [constant(word, u32) for word in _inverse_turn()]
    for skipped in (2, 1):  # bits 6 and 5 of the exponent count words, and the others bits
        stays = op("eq", op("and", exponent, 32 * skipped), 0)
        words = [select(stays, a, b) for a, b in zip(words, words[skipped:], strict=False)]
    high, low = (
        op("or", op("shl", word, exponent), op("shr", op("shr", after, 1), op("not", exponent)))
        for word, after in itertools.pairwise(words)
    )
    whole = op("or", op("and", bits, 2**f32.mantissa - 1), 2**f32.mantissa)
    carry = mul(mul(convert(whole, f32), 2.0**-32), convert(low, f32))
    turns = add(mul(whole, high), convert(carry, u32))
    not_finite = mul(x, 0)
    angle = fma(convert(bitcast(turns, i32), f32), math.tau / 2**32, not_finite)
    return _with_sign_flipped(angle, bits)


def _with_sign_flipped(x: Node, if_top_bit_of: Node) -> Node:
    return bitcast(op("xor", bitcast(x, u32), op("and", if_top_bit_of, 2**31)), f32)


@functools.cache
def _pi() -> int:
    """π 2^_PI_BITS, by Machin's formula, and right but for the last ten bits."""

    def arccot(n: int) -> int:
        odd = range(1, _PI_BITS, 2)
        return sum((-1) ** (k // 2) * (2**_PI_BITS // (k * n**k)) for k in odd)

    return 16 * arccot(5) - 4 * arccot(239)


def _half_pi() -> list[float]:
    """Three f32 that sum to it. All are positive, so that -0 keeps its sign."""
    rest, parts = _pi() // 2, []
    for _ in range(3):
        dropped = rest.bit_length() - (f32.mantissa + 1)
        parts.append(math.ldexp(rest >> dropped, dropped - _PI_BITS))
        rest %= 2**dropped
    return parts


def _inverse_turn() -> list[int]:
    """Six words of the fraction of 2^-22 / 2π. In an f32 of 2, the last bit is worth 2^-22."""
    fraction = 2 ** (_PI_BITS + 6 * 32 - 22) // (2 * _pi())
    return [fraction >> 32 * word & 2**32 - 1 for word in range(6)][::-1]
