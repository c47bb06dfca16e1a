"""Number formats, and the arithmetic that NumPy lacks or does another way than the GPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.registers import Array

# The types that instruction names use.
TYPES: dict[str, np.dtype[Any]] = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in ("bu", "uu", "ii", "ff")
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {"bf16": np.dtype(ml_dtypes.bfloat16)}

_NARROW = {
    "fp8": ml_dtypes.float8_e4m3fn,
    "bf8": ml_dtypes.float8_e5m2,
    "fp6": ml_dtypes.float6_e2m3fn,
    "bf6": ml_dtypes.float6_e3m2fn,
    "fp4": ml_dtypes.float4_e2m1fn,
}
_FNUZ = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}


def narrow_type(name: str, chip: Chip) -> Any:
    return _FNUZ[name] if chip.fp8_is_fnuz else _NARROW[name]


@cache
def values_of(dtype: Any) -> Array:
    """The value of every code of a float type of up to 16 bits."""
    codes = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=f"u{np.dtype(dtype).itemsize}")
    return codes.view(dtype).astype(np.float32)


def width_of(element: str) -> int:
    """The bits of a type, which ends its name."""
    return int(element.lstrip("bfipux"))


@cache
def decoder(element: str, chip: Chip) -> Callable[[Array], Array]:
    """Turns each lane's bytes into its elements' values. f32 holds them all exactly, but f64."""
    if element in ("f32", "f64"):
        return lambda data: data.view(TYPES[element])
    if element == "xf32":
        return lambda data: (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    bits = width_of(element)
    if element[0] in "iu":
        sign = 1 << bits - 1 if element[0] == "i" else 0
        table = ((np.arange(1 << bits) ^ sign) - sign).astype(np.float32)
    else:
        dtype = TYPES[element] if bits == 16 else narrow_type(element, chip)
        table = values_of(dtype)
        if chip.family == "cdna2":  # its matrix and dot instructions flush denormals
            table = np.where(abs(table) < float(ml_dtypes.finfo(dtype).tiny), np.float32(0), table)
    if bits == 16:
        return lambda data: table.take(data.view(np.uint16))
    return lambda data: table.take(split_fields(data, bits))


def same(value: Array) -> Array:
    return value


def wide(value: Array) -> Array:
    return value.astype(np.int64)


def pack(low: Array, high: Array) -> Array:
    """Two values side by side, in an unsigned integer of twice their width."""
    return unsigned(low) | unsigned(high).astype(f"u{2 * low.itemsize}") << 8 * low.itemsize


def unsigned(values: Array) -> Array:
    """The same bits as unsigned integers."""
    return values.view(f"u{values.itemsize}")


def split_fields(data: Array, bits: int) -> Array:
    """The 4-, 6- or 8-bit fields of the bytes along the last axis, lowest first."""
    if bits == 8:
        return data
    if bits == 4:
        return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)
    a, b, c = data[..., 0::3], data[..., 1::3], data[..., 2::3]
    fields = np.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1) & 63
    return fields.reshape(*data.shape[:-1], -1)


def join_fields(fields: Array, bits: int) -> Array:
    """The inverse of `split_fields`."""
    if bits == 8:
        return fields
    if bits == 4:
        return fields[..., 0::2] | fields[..., 1::2] << 4
    a, b, c, d = (fields[..., index::4] for index in range(4))
    data = np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1)
    return data.reshape(*fields.shape[:-1], -1)


def flush(values: Array) -> Array:
    """Denormals as zeros of the same sign."""
    return np.where(abs(values) < np.finfo(values.dtype).smallest_normal, values * 0, values)


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float64:
        return (a.astype(np.float64) * b + c).astype(a.dtype)
    # Dekker's product and Knuth's sum recover what each rounding lost. The factors are taken
    # without their exponents, so that splitting them cannot overflow.
    product = a * b
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    lost = ((x_high * y_high - x * y) + x_high * y_low + x_low * y_high) + x_low * y_low
    total = product + c
    share = total - product
    lost = np.ldexp(lost, x_exponent + y_exponent) + ((product - (total - share)) + (c - share))
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _halves(values: Array) -> tuple[Array, Array]:
    spread = values * (2.0**27 + 1)
    high = spread - (spread - values)
    return high, values - high


def minimum(a: Array, b: Array) -> Array:
    """The lesser, passing over a NaN, with -0 below +0."""
    return np.where(a == b, (unsigned(a) | unsigned(b)).view(a.dtype), np.fmin(a, b))


def maximum(a: Array, b: Array) -> Array:
    return np.where(a == b, (unsigned(a) & unsigned(b)).view(a.dtype), np.fmax(a, b))


def to_integer(values: Array, dtype: Any) -> Array:
    """Truncate and saturate, with NaN as 0."""
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, limits.max).astype(dtype)


def to_half_toward_zero(values: Array) -> Array:
    nearest = values.astype(np.float16)
    codes = nearest.view(np.uint16)
    return np.where(abs(nearest) > abs(values), codes - 1, codes).view(np.float16)


def to_narrow(values: Array, dtype: Any, saturate: Any, random: Array | None = None) -> Array:
    """Codes of `dtype`, rounded to nearest even, or up with the chance that `random` gives."""
    facts = ml_dtypes.finfo(dtype)
    if random is not None:
        exponent = np.maximum(np.frexp(values)[1] - 1, facts.minexp)
        step = np.ldexp(1.0, exponent - facts.nmant)
        fraction = np.ldexp((random >> (9 + facts.nmant)).astype(np.float64), facts.nmant - 23)
        values = np.copysign(np.floor(abs(values) / step + fraction) * step, values)
    if saturate:
        limit = float(facts.max)
        values = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
    return unsigned(values.astype(dtype))


def float_class(values: Array) -> Array:
    """The bit that `v_cmp_class` tests: two NaNs, then from -infinity up to +infinity."""
    facts, size = np.finfo(values.dtype), abs(values)
    rank = (size > 0).astype(np.uint32) + (size >= facts.smallest_normal) + np.isinf(size)
    is_quiet = unsigned(values) >> (facts.nmant - 1) & 1
    return np.where(np.isnan(values), is_quiet, np.where(np.signbit(values), 5 - rank, 6 + rank))


def leading_zeros(values: Array) -> Array:
    """Zeros above the highest set bit, or -1 if there is none."""
    width, smeared = 8 * values.itemsize, values
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.where(values == 0, -1, width - np.bitwise_count(smeared).astype(np.int32))


def leading_signs(values: Array) -> Array:
    return leading_zeros(unsigned(values ^ values >> 8 * values.itemsize - 1))


def trailing_zeros(values: Array) -> Array:
    return np.where(values == 0, -1, np.bitwise_count(~values & (values - 1)).astype(np.int32))


def reverse_bits(values: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(values)[..., None].view(np.uint8), axis=-1)
    return np.packbits(bits[..., ::-1], axis=-1).view(values.dtype)[..., 0]


def bit_field(values: Array, offset: Array, width: Array) -> Array:
    """`width` bits from `offset` up, sign-extended if `values` is signed."""
    size = 8 * values.itemsize
    spare = (size - np.minimum(width, size)).astype(values.dtype)
    return np.where(width == 0, 0, values >> offset.astype(values.dtype) << spare >> spare)


# Division is a sequence: div_scale moves extreme operands into a safe range, div_fmas undoes
# that, and div_fixup handles zeros, infinities and NaNs. The rules are those that AMD's own
# emulator, rocjitsu, records as checked on hardware.
_DIVISION_GAP_AND_SHIFT = {4: (96, 64), 8: (768, 128)}


def _exponent_field(values: Array) -> Array:
    return (unsigned(abs(values)) >> np.finfo(values.dtype).nmant).astype(np.int32)


def div_scale(value: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    facts, (gap, shift) = np.finfo(value.dtype), _DIVISION_GAP_AND_SHIFT[value.itemsize]
    below, above = _exponent_field(denominator), _exponent_field(numerator)
    is_denominator = value == denominator
    huge, tiny = above - below >= gap, (above - below <= -gap) & (below != 0)
    cases = [huge, below == 0, below >= 2 * facts.maxexp - 3, tiny, above <= facts.nmant + 1]
    signs: list[Array | int] = [
        np.where(is_denominator, 1, 0),
        1,
        np.where(is_denominator | ~tiny, -1, 0),
        np.where(is_denominator, 0, 1),
        1,
    ]
    scaled = np.ldexp(value, (shift * np.select(cases, signs)).astype(np.int32))
    return np.where((denominator == 0) | (numerator == 0), np.nan, scaled), huge | tiny


def div_fmas(a: Array, b: Array, c: Array, was_scaled: Array) -> Array:
    _, shift = _DIVISION_GAP_AND_SHIFT[a.itemsize]
    total = fma(a.astype(np.float64), b.astype(np.float64), c.astype(np.float64))
    return np.ldexp(total, np.where(was_scaled, np.where(abs(c) >= 2, shift, -shift), 0))


def div_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    exact = numerator / denominator
    ordinary = np.isfinite(exact) & (exact != 0)
    return np.where(
        ordinary, np.copysign(np.where(np.isnan(quotient), np.inf, quotient), exact), exact
    )
