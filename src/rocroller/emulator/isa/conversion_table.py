"""What each conversion instruction computes."""

from functools import partial
from typing import Any

import numpy as np

from rocroller.emulator.isa import numerics
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.formulas import Table
from rocroller.emulator.isa.numerics import TYPES, pack, same, to_integer, to_narrow
from rocroller.emulator.isa.registers import SATURATE_NARROW, Array
from rocroller.emulator.isa.scales import E5M3


def _wide_conversions(table: Table) -> None:
    define = table.define
    for real, whole in (("f16", "16"), ("f32", "32"), ("f64", "32")):
        for integer in (f"i{whole}", f"u{whole}"):
            truncate = partial(to_integer, dtype=TYPES[integer])
            define(f"v_cvt_{real}_{integer}", f"{real} = {integer}", same)
            define(f"v_cvt_{integer}_{real}", f"{integer} = {real}", truncate)
    for pair in ("f16_f32", "f32_f16", "f32_f64", "f64_f32", "f32_bf16", "i32_i16", "u32_u16"):
        define(f"v_cvt_{pair}", pair.replace("_", " = "), same)
    for byte in range(4):
        define(f"v_cvt_f32_ubyte{byte}", "f32 = b32", lambda a, shift=8 * byte: a >> shift & 255)
    define(
        "v_cvt_flr_i32_f32 v_cvt_floor_i32_f32",
        "i32 = f32",
        lambda a: to_integer(np.floor(a), np.int32),
    )
    define("v_cvt_off_f32_i4", "f32 = i32", lambda a: (a << 28 >> 28) / 16)
    define("v_cvt_pk_u8_f32", "b32 = f32 u32 b32", _into_byte)
    define("v_pack_b32_f16", "b32 = f16 f16", pack)
    for names, source, convert in (
        ("v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32", "f32", numerics.to_half_toward_zero),
        ("v_cvt_pk_f16_f32", "f32", lambda a: a.astype(np.float16)),
        ("v_cvt_pk_bf16_f32", "f32", lambda a: a.astype(TYPES["bf16"])),
        ("v_cvt_pk_u16_u32", "u32", partial(to_integer, dtype=np.uint16)),
        ("v_cvt_pk_i16_i32", "i32", partial(to_integer, dtype=np.int16)),
    ):
        define(names, f"b32 = {source} {source}", lambda a, b, f=convert: pack(f(a), f(b)))
    define(
        "v_cvt_rpi_i32_f32 v_cvt_nearest_i32_f32",
        "i32 = f32",
        lambda a: to_integer(np.floor(a + np.float64(0.5)), np.int32),
    )
    for t in ("f16", "bf16"):
        stochastic = partial(lambda dtype, a, random: to_narrow(a, dtype, False, random), TYPES[t])
        define(f"v_cvt_sr_{t}_f32", "b16 = f32 u32", stochastic)
    for t in ("u8", "i8"):
        shifted = partial(_shift_and_saturate, TYPES[t])
        define(f"v_ashr_pk_{t}_i32", "b16 = i32 i32 i32", shifted)


def _into_byte(value: Array, byte: Array, word: Array) -> Array:
    shift, code = 8 * (byte & 3), to_integer(np.rint(value), np.uint8).astype(np.uint32)
    return word & ~(255 << shift) | code << shift


def _shift_and_saturate(dtype: Any, a: Array, b: Array, amount: Array) -> Array:
    return pack(*(to_integer(each >> (amount & 31), dtype) for each in (a, b)))


def power_of(scale: Array) -> Array:
    """Only the exponent of a scale counts."""
    exponent = (scale.view(np.int32) >> 23 & 255) - 127
    return np.where(np.isfinite(scale), np.ldexp(1.0, exponent), np.nan)


def _narrow_conversions(table: Table, name: str, dtype: Any) -> None:
    """To and from FP8, BF8 or FP4. Pairs go in one byte of a register, or in one half."""
    define, bits = table.define, 4 if name == "fp4" else 8
    pair, one = f"b{2 * bits}", np.ones((1, 1), np.float32)

    def widen(codes: Array, scale: Array = one) -> Array:
        return numerics.values_of(dtype)[codes & (1 << bits) - 1] * power_of(scale)

    def widen_two(t: str, codes: Array, scale: Array = one) -> Array:
        return pack(*(widen(each, scale).astype(TYPES[t]) for each in (codes, codes >> bits)))

    def narrow(mode: int, a: Array, random: Array | None = None, scale: Array = one) -> Array:
        scaled = a.astype(np.float32) / power_of(scale)
        return to_narrow(scaled, dtype, mode & SATURATE_NARROW, random)

    def narrow_two(mode: int, a: Array, b: Array, scale: Array = one) -> Array:
        low, high = (narrow(mode, each, None, scale).astype(np.uint16) for each in (a, b))
        return low | high << bits

    def narrow_halves(t: str, mode: int, both: Array, scale: Array = one) -> Array:
        low, high = (each.astype(np.uint16).view(TYPES[t]) for each in (both, both >> 16))
        return narrow_two(mode, low, high, scale)

    define(f"v_cvt_f32_{name}", "f32 = b8", widen)
    define(f"v_cvt_pk_f32_{name}", f"b64 = {pair}", partial(widen_two, "f32"))
    define(f"v_cvt_pk_{name}_f32", f"{pair} = b32@mode f32 f32", narrow_two)
    define(f"v_cvt_sr_{name}_f32", "b8 = b32@mode f32 u32", narrow)
    define(f"v_cvt_f16_{name}", "f16 = b8", widen)
    define(f"v_cvt_pk_f16_{name}", f"b32 = {pair}", partial(widen_two, "f16"))
    define(f"v_cvt_pk_{name}_f16", f"{pair} = b32@mode b32", partial(narrow_halves, "f16"))
    define(f"v_cvt_sr_{name}_f16", "b8 = b32@mode f16 u32", narrow)
    scaled = "v_cvt_scalef32"
    define(f"{scaled}_f32_{name}", "f32 = b8 f32", widen)
    define(f"{scaled}_pk_f32_{name}", f"b64 = {pair} f32", partial(widen_two, "f32"))
    define(f"{scaled}_pk_{name}_f32", f"{pair} = b32@mode f32 f32 f32", narrow_two)
    define(f"{scaled}_sr_{name}_f32", "b8 = b32@mode f32 u32 f32", narrow)
    for t in ("f16", "bf16"):
        define(f"{scaled}_pk_{t}_{name}", f"b32 = {pair} f32", partial(widen_two, t))
        define(f"{scaled}_pk_{name}_{t}", f"{pair} = b32@mode b32 f32", partial(narrow_halves, t))
        define(f"{scaled}_sr_{name}_{t}", f"b8 = b32@mode {t} u32 f32", narrow)


def _to_e5m3(mode: int, a: Array) -> Array:
    """The nearest code to the size of `a`, and the even one of two."""
    size = abs(a.astype(np.float64))
    step = np.ldexp(1.0, np.maximum(np.frexp(size)[1] - 1, -14) - 3)
    codes = np.searchsorted(E5M3[:-1], np.rint(size / step) * step)
    saturates = np.isfinite(size) & bool(mode & SATURATE_NARROW)
    return np.where(saturates, np.minimum(codes, 254), codes).astype(np.uint8)


def conversion_table(chip: Chip) -> Table:
    table = Table()
    _wide_conversions(table)
    for name in ("fp8", "bf8") if chip.fp8_is_fnuz else ("fp8", "bf8", "fp4"):
        _narrow_conversions(table, name, numerics.narrow_type(name, chip))
    # gfx1250 spells these as the FP8 conversions with `clamp`.
    table.define("v_cvt_f32_e5m3", "f32 = b8", lambda codes: E5M3[codes])
    table.define(
        "v_cvt_pk_e5m3_f32",
        "b16 = b32@mode f32 f32",
        lambda mode, a, b: pack(_to_e5m3(mode, a), _to_e5m3(mode, b)),
    )
    return table
