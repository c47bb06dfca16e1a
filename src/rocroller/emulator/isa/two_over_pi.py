"""v_trig_preop_f64: a piece of 2/π, with which a maths library reduces a large angle."""

import math
from functools import cache

import numpy as np

from rocroller.emulator.isa.registers import Array

_BITS, _GUARD_BITS, _PIECE_BITS = 1201, 64, 53


@cache
def _fraction() -> int:
    """The first `_BITS` bits of 2/π, by Machin's formula."""
    one = 1 << _BITS + _GUARD_BITS

    def arccotangent(x: int) -> int:
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(_BITS // 4))

    return (2 * one << _BITS) // (16 * arccotangent(5) - 4 * arccotangent(239))


def _piece(exponent: int, number: int) -> float:
    shift = number * _PIECE_BITS + max(0, exponent - 1077)
    bits = (_fraction() << shift + _PIECE_BITS >> _BITS) % (1 << _PIECE_BITS)
    return math.ldexp(bits, -_PIECE_BITS - shift + (128 if exponent >= 1968 else 0))


def piece(angle: Array, number: Array) -> Array:
    """The pieces start where the bits before them would only add whole turns to `angle`."""
    exponents = angle.view(np.int64) >> 52 & 2047
    return np.vectorize(_piece, [float])(exponents.astype(object), (number & 31).astype(object))
