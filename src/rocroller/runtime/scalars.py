"""Numbers as the bit patterns in which kernels take them."""

from __future__ import annotations

import math
import operator
import struct
from typing import Any

from rocroller.command import Scalar
from rocroller.dtypes import E8M0_BIAS, E8M0_NAN, e8m0, f32, f64
from rocroller.errors import Error

_FLOAT_FORMATS = {f32: struct.Struct("<f"), f64: struct.Struct("<d")}


def scalar_bits(scalar: Scalar, value: Any) -> int:
    """`value` in the scalar's type, as an unsigned number. An e8m0 is given as its value, 2^n."""
    dtype = scalar.dtype
    try:
        if packer := _FLOAT_FORMATS.get(dtype):
            try:
                return int.from_bytes(packer.pack(value), "little")
            except (OverflowError, struct.error):  # too large, or no number at all
                return int.from_bytes(packer.pack(value * math.inf), "little")
        if dtype is e8m0:
            return _exponent(float(value))
        low = -(2 ** (dtype.bits - 1)) if dtype.kind == "int" else 0
        if low <= (whole := operator.index(value)) < low + 2**dtype.bits:
            return whole % 2**dtype.bits
    except (TypeError, ValueError, OverflowError, struct.error):
        pass
    wanted = "a power of two" if dtype is e8m0 else f"a number that fits {dtype}"
    raise Error(f"{scalar.name} cannot be {value!r:.40}; the kernel was compiled for {wanted}")


def _exponent(value: float) -> int:
    fraction, exponent = math.frexp(value)
    if math.isnan(value):
        return E8M0_NAN
    if fraction != 0.5 or abs(exponent - 1) > E8M0_BIAS:
        raise ValueError(value)
    return exponent - 1 + E8M0_BIAS
