"""PTX's types, and rounding to its floats."""

import ml_dtypes
import numpy as np

FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
TYPES = {name: np.dtype(each) for name, each in FLOATS.items()} | {"pred": np.dtype(bool)}
TYPES |= {
    f"{kind}{8 * size}": np.dtype(f"{code}{size}")
    for kind, code in {"b": "u", "u": "u", "s": "i"}.items()
    for size in (1, 2, 4, 8)
}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def rounded(values, name):
    """Doubles rounded once, to nearest even. Any NaN becomes the canonical one, 0x7F...F."""
    dtype = TYPES[name]
    if dtype.itemsize < 4:  # ml_dtypes would round twice, by way of f32
        info = ml_dtypes.finfo(dtype)
        step = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
        values = np.ldexp(np.rint(np.ldexp(values, -step)), step)
    result = values.astype(dtype)
    result.view(UNSIGNED[dtype.itemsize])[np.isnan(values)] = 2 ** (8 * dtype.itemsize - 1) - 1
    return result


def sum_to_odd(a, b):
    """A sum of doubles that can be rounded again, as if from the exact one."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    is_moved = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(is_moved, np.nextafter(total, error * np.inf), total)


def flushed(values):
    """`.ftz`: what is subnormal in f32 becomes a zero of its sign."""
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)
