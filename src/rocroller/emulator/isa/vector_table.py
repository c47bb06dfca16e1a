"""What each vector ALU instruction computes, as a formula on whole arrays of lanes."""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np

from rocroller.emulator.isa import numerics, two_over_pi
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.conversion_table import conversion_table
from rocroller.emulator.isa.formulas import Table
from rocroller.emulator.isa.numerics import fma, maximum, minimum, pack, same, wide
from rocroller.emulator.isa.registers import Array

Function = Callable[..., Any]

INTEGER_COMPARISONS: dict[str, Function] = {
    "f": lambda a, b: (a == b) & False,
    "lt": operator.lt,
    "eq": operator.eq,
    "le": operator.le,
    "gt": operator.gt,
    "ne": operator.ne,
    "ge": operator.ge,
    "t": lambda a, b: (a == b) | True,
}
FLOAT_COMPARISONS: dict[str, Function] = INTEGER_COMPARISONS | {
    "tru": INTEGER_COMPARISONS["t"],
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
    "nge": lambda a, b: ~(a >= b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "ngt": lambda a, b: ~(a > b),
    "nle": lambda a, b: ~(a <= b),
    "neq": operator.ne,
    "nlt": lambda a, b: ~(a < b),
}
TRANSCENDENTALS: dict[str, Function] = {
    "exp": np.exp2,
    "log": np.log2,
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "rsq": lambda a: 1 / np.sqrt(a),
    "sqrt": np.sqrt,
    "sin": lambda a: np.sin(2 * np.pi * np.fmod(a, 1)),
    "cos": lambda a: np.cos(2 * np.pi * np.fmod(a, 1)),
    "tanh": np.tanh,
}


def shift_left(value: Array, amount: Array) -> Array:
    return value << (amount & 8 * value.itemsize - 1).astype(value.dtype, copy=False)


def shift_right(value: Array, amount: Array) -> Array:
    return value >> (amount & 8 * value.itemsize - 1).astype(value.dtype, copy=False)


def with_carry(total: Array) -> tuple[Array, Array]:
    return total, total >> 32 != 0


def _swapped(function: Function) -> Function:
    return lambda a, b: function(b, a)


def _chained(first: Function, second: Function) -> Function:
    return lambda a, b, c: second(first(a, b), c)


def _median(least: Function, most: Function) -> Function:
    return lambda a, b, c: most(least(a, b), least(most(a, b), c))


def _bounded_sum(pick: Function, a: Array, b: Array, bound: Array) -> Array:
    return pick(numerics.to_integer(wide(a) + b, a.dtype), bound)


def _times24(a: Array, b: Array, sign: str) -> Array:
    return _low24(a, sign) * _low24(b, sign)


def _low24(value: Array, sign: str) -> Array:
    bits = wide(value) & 0xFFFFFF
    return (bits ^ 0x800000) - 0x800000 if sign == "i" else bits


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    source = pack(low, high)
    result: Array = np.zeros((1, 1), np.uint64)
    for shift in (0, 8, 16, 24):
        choice = (selectors >> shift & 255).astype(np.uint64)
        byte = source >> 8 * choice & 255
        if (choice > 7).any():  # a sign bit spread over the byte, or a constant
            sign = source >> 16 * (choice - 8) + 15 & 1
            byte = np.where(choice < 8, byte, 255 * np.where(choice < 12, sign, choice > 12))
        result = result | byte << shift
    return result


def _multiply_add_64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = a.astype(c.dtype) * b
    total = product + c
    if c.dtype.kind == "u":
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def _count_lanes_below(first: int, mask: Array, base: Array, lane: Array) -> Array:
    below = (1 << np.clip(wide(lane) - first, 0, 32)) - 1
    return np.bitwise_count(mask & below) + base


def _dot(first: str, second: str, chip: Chip, a: Array, b: Array, c: Array) -> Array:
    x, y = (
        numerics.decoder(element, chip)(np.array(words)[..., None].view(np.uint8))
        for element, words in ((first, a), (second, b))
    )
    total = (x.astype(np.float64) * y).sum(-1)
    return total.astype(np.int64) + c if c.dtype.kind in "iu" else total + c.astype(np.float64)


def _bits(table: Table) -> None:
    define = table.define
    define("v_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", "b32 = b32", same)
    define("v_permlane64_b32", "b32 = b32@dst b32", lambda old, _: old)  # in wave32
    define("v_swap_b32", "b32 b32 = b32@dst b32@second", lambda a, b: (b.copy(), a.copy()))
    define("v_swap_b16", "b16 b16 = b16@dst b16@second", lambda a, b: (b.copy(), a.copy()))
    for t in ("b16", "b32", "b64"):
        signed = t.replace("b", "i")
        amount = "u16" if t == "b16" else "u32"
        define(f"v_mov_{t}", f"{t} = {t}", same)
        define(f"v_not_{t}", f"{t} = {t}", operator.invert)
        define(f"v_and_{t}", f"{t} = {t} {t}", operator.and_)
        define(f"v_or_{t}", f"{t} = {t} {t}", operator.or_)
        define(f"v_xor_{t}", f"{t} = {t} {t}", operator.xor)
        define(f"v_cndmask_{t}", f"{t} = {t} {t} mask", lambda a, b, on: np.where(on, b, a))
        define(f"v_lshlrev_{t}", f"{t} = {amount} {t}", _swapped(shift_left))
        define(f"v_lshrrev_{t}", f"{t} = {amount} {t}", _swapped(shift_right))
        define(f"v_ashrrev_{signed}", f"{signed} = {amount} {signed}", _swapped(shift_right))
    for names, compute in {
        "v_or3_b32": lambda a, b, c: a | b | c,
        "v_xor3_b32": lambda a, b, c: a ^ b ^ c,
        "v_and_or_b32": lambda a, b, c: a & b | c,
        "v_bfi_b32": lambda a, b, c: a & b | ~a & c,
        "v_lshl_or_b32": _chained(shift_left, operator.or_),
        "v_lshl_add_u32": _chained(shift_left, operator.add),
        "v_add_lshl_u32": _chained(operator.add, shift_left),
        "v_add3_u32": lambda a, b, c: a + b + c,
        "v_xad_u32": lambda a, b, c: (a ^ b) + c,
        "v_sad_u32": lambda a, b, c: abs(wide(a) - b) + c,
        "v_alignbit_b32": lambda a, b, c: pack(b, a) >> (c & 31),
        "v_alignbyte_b32": lambda a, b, c: pack(b, a) >> 8 * (c & 3),
        "v_perm_b32": _permute_bytes,
    }.items():
        define(names, "u32 = u32 u32 u32", compute)
    for t in ("u32", "i32"):
        define(
            f"v_bfe_{t}",
            f"{t} = {t} u32 u32",
            lambda a, b, c: numerics.bit_field(a, b & 31, c & 31),
        )
    define("v_xnor_b32", "b32 = b32 b32", lambda a, b: ~(a ^ b))
    define("v_bfm_b32", "b32 = u32 u32", lambda a, b: ((1 << (a & 31)) - 1) << (b & 31))
    define("v_bfrev_b32", "b32 = b32", numerics.reverse_bits)
    define("v_bcnt_u32_b32", "u32 = b32 u32", lambda a, b: np.bitwise_count(a) + b)
    define("v_ffbh_u32 v_clz_i32_u32", "i32 = u32", numerics.leading_zeros)
    define("v_ffbl_b32 v_ctz_i32_b32", "i32 = u32", numerics.trailing_zeros)
    define("v_ffbh_i32 v_cls_i32", "i32 = i32", numerics.leading_signs)
    define("v_mbcnt_lo_u32_b32", "u32 = b32 u32 u32@lane", partial(_count_lanes_below, 0))
    define("v_mbcnt_hi_u32_b32", "u32 = b32 u32 u32@lane", partial(_count_lanes_below, 32))
    define("v_prng_b32", "b32 = b32", lambda a: a << 1 ^ (a >> 31) * 197)


def _integers(table: Table) -> None:
    define = table.define
    for t in ("u16", "i16", "u32", "i32"):
        two, three = f"{t} = {t} {t}", f"{t} = {t} {t} {t}"
        define(f"v_add_{t} v_add_nc_{t}", two, operator.add)
        define(f"v_sub_{t} v_sub_nc_{t}", two, operator.sub)
        define(f"v_subrev_{t} v_subrev_nc_{t}", two, _swapped(operator.sub))
        define(f"v_mul_lo_{t}", two, operator.mul)
        _extremes(table, t, "min{}_" + t, "max{}_" + t, np.minimum, np.maximum)
        define(f"v_med3_{t}", three, _median(np.minimum, np.maximum))
    for s in "ui":
        t, half = f"{s}32", f"{s}16"
        two, times24 = f"{t} = {t} {t}", partial(_times24, sign=s)
        define(f"v_mul_hi_{t}", two, lambda a, b: wide(a) * b >> 32)
        define(f"v_mul_{t}_{s}24", two, times24)
        define(f"v_mul_hi_{t}_{s}24", two, lambda a, b, f=times24: f(a, b) >> 32)
        define(f"v_mad_{t}_{s}24", f"{two} {t}", _chained(times24, operator.add))
        define(f"v_mad_{t}_{half}", f"{t} = {half} {half} {t}", lambda a, b, c: wide(a) * b + c)
        define(
            f"v_mad_{half} v_mad_legacy_{half}",
            f"{half} = {half} {half} {half}",
            lambda a, b, c: a * b + c,
        )
        define(
            f"v_mad_{s}64_{t} v_mad_co_{s}64_{t}", f"{s}64 mask = {t} {t} {s}64", _multiply_add_64
        )
        multiply_add = f"{s}64 = {t} {t} {s}64"
        define(f"v_mad_nc_{s}64_{t}", multiply_add, lambda a, b, c: a.astype(c.dtype) * b + c)
        for name, pick in (("min", np.minimum), ("max", np.maximum)):
            define(f"v_{name}_{s}64", f"{s}64 = {s}64 {s}64", pick)
            for each in (t, half):
                bounded = partial(_bounded_sum, pick)
                define(f"v_add_{name}_{each}", f"{each} = {each} {each} {each}", bounded)
    for name, operation in (("add_nc", np.add), ("sub_nc", np.subtract), ("mul", np.multiply)):
        define(f"v_{name}_u64", "u64 = u64 u64", operation)
    define("v_mad_u32", "u32 = u32 u32 u32", lambda a, b, c: a * b + c)
    define("v_lshl_add_u64", "u64 = u64 u32 u64", lambda a, b, c: (a << (b & 7)) + c)
    carried = "u32 mask = u32 u32"
    for names, compute in {
        ("add", "addc"): lambda a, b, c=0: with_carry(wide(a) + b + c),
        ("sub", "subb"): lambda a, b, c=0: with_carry(wide(a) - b - c),
        ("subrev", "subbrev"): lambda a, b, c=0: with_carry(wide(b) - a - c),
    }.items():
        define(f"v_{names[0]}_co_u32", carried, compute)
        define(f"v_{names[1]}_co_u32 v_{names[0]}_co_ci_u32", f"{carried} mask", compute)


def _extremes(table: Table, t: str, low: str, high: str, least: Function, most: Function) -> None:
    """The instructions that pick among two or three values. `{}` in a name takes the variant."""
    for name, opposite, first, second in ((low, high, least, most), (high, low, most, least)):
        then = opposite.partition("{")[0]
        table.define("v_" + name.format(""), f"{t} = {t} {t}", first)
        table.define("v_" + name.format("3"), f"{t} = {t} {t} {t}", _chained(first, first))
        table.define("v_" + name.format(then), f"{t} = {t} {t} {t}", _chained(first, second))


def _float_median(a: Array, b: Array, c: Array) -> Array:
    has_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(has_nan, reduce(minimum, (a, b, c)), _median(minimum, maximum)(a, b, c))


def _keeping_nan(pick: Function) -> Function:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, pick(a, b))


def _transcendental(function: Function, a: Array) -> Array:
    if a.dtype != np.float32:
        return function(a.astype(np.float64))
    # The f32 forms never keep denormals, whatever the mode.
    return numerics.flush(function(numerics.flush(a).astype(np.float64)).astype(np.float32))


def _fraction(a: Array) -> Array:
    return np.minimum(a - np.floor(a), np.nextafter(a.dtype.type(1), a.dtype.type(0)))


def _floats(table: Table, t: str) -> None:
    define = table.define
    one, two, three = (f"{t} =" + f" {t}" * count for count in (1, 2, 3))
    integer = "i16" if t == "f16" else "i32"
    define(f"v_add_{t}", two, operator.add)
    define(f"v_sub_{t}", two, operator.sub)
    define(f"v_subrev_{t}", two, _swapped(operator.sub))
    define(f"v_mul_{t}", two, operator.mul)
    define(f"v_fma_{t} v_fmaak_{t} v_fmamk_{t}", three, fma)
    define(f"v_fmac_{t}", f"{two} {t}@dst", fma)
    define(f"v_mad_{t} v_madak_{t} v_madmk_{t}", three, lambda a, b, c: numerics.flush(a * b + c))
    define(f"v_mac_{t}", f"{two} {t}@dst", lambda a, b, c: numerics.flush(a * b + c))
    for number in ("", "_num"):
        _extremes(table, t, f"min{{}}{number}_{t}", f"max{{}}{number}_{t}", minimum, maximum)
        define(f"v_med3{number}_{t}", three, _float_median)
    _extremes(
        table, t, "minimum{}_" + t, "maximum{}_" + t, _keeping_nan(minimum), _keeping_nan(maximum)
    )
    for name, rounding in (("floor", np.floor), ("ceil", np.ceil), ("trunc", np.trunc)):
        define(f"v_{name}_{t}", one, rounding)
    define(f"v_rndne_{t}", one, np.rint)
    define(f"v_fract_{t}", one, _fraction)
    for name, function in TRANSCENDENTALS.items():
        define(f"v_{name}_{t} v_s_{name}_{t}", one, partial(_transcendental, function))
    define(f"v_ldexp_{t}", f"{one} {integer}", np.ldexp)
    define(f"v_frexp_mant_{t}", one, lambda a: np.frexp(a)[0])
    define(
        f"v_frexp_exp_{integer}_{t}", f"{integer} = {t}", lambda a: np.frexp(a)[1] * np.isfinite(a)
    )
    define(f"v_div_scale_{t}", f"{t} mask = {t} {t} {t}", numerics.div_scale)
    define(f"v_div_fmas_{t}", f"{three} mask@vcc", numerics.div_fmas)
    define(f"v_div_fixup_{t}", three, numerics.div_fixup)


def _brain_floats(table: Table) -> None:
    """gfx1250's arithmetic in bf16. Most of it exists only packed."""

    def in_f32(function: Function) -> Function:
        return lambda *sources: function(*(each.astype(np.float32) for each in sources))

    pairs: dict[str, Function] = {"add": np.add, "mul": np.multiply}
    for name, function in (pairs | {"min_num": minimum, "max_num": maximum}).items():
        table.define(f"v_{name}_bf16", "bf16 = bf16 bf16", in_f32(function))
    table.define("v_fma_bf16", "bf16 = bf16 bf16 bf16", in_f32(fma))
    for name, function in TRANSCENDENTALS.items():
        table.define(f"v_{name}_bf16", "bf16 = bf16", in_f32(partial(_transcendental, function)))


def _dots(table: Table, chip: Chip) -> None:
    for count, element, total in (
        *((2, element, "f32") for element in ("f16", "bf16")),
        *((32 // bits, f"{s}{bits}", f"{s}32") for s in "ui" for bits in (4, 8, 16)),
    ):
        name, dot = f"{total}_{element}", partial(_dot, element, element, chip)
        table.define(f"v_dot{count}_{name}", f"{total} = b32 b32 {total}", dot)
        accumulating = f"v_dot{count}c_{name} v_dot{count}acc_{name}"
        table.define(accumulating, f"{total} = b32 b32 {total}@dst", dot)
    for a, b in product(("fp8", "bf8"), repeat=2):
        table.define(f"v_dot4_f32_{a}_{b}", "f32 = b32 b32 f32", partial(_dot, a, b, chip))
    for t in ("f16", "bf16"):
        table.define(f"v_dot2_{t}_{t}", f"{t} = b32 b32 {t}", partial(_dot, t, t, chip))


def _comparisons(table: Table, chip: Chip) -> None:
    def define(suffix: str, sources: str, test: Function) -> None:
        table.define(f"v_cmp_{suffix}", f"mask = {sources}", test)
        if chip.generation == 9:
            both = f"mask mask@exec = {sources}"
            table.define(f"v_cmpx_{suffix}", both, lambda a, b: (test(a, b),) * 2)
        else:
            table.define(f"v_cmpx_{suffix}", f"mask@exec = {sources}", test)

    for size in (16, 32, 64):
        real = f"f{size}"
        for t in (f"i{size}", f"u{size}", real):
            for name, test in (FLOAT_COMPARISONS if t == real else INTEGER_COMPARISONS).items():
                define(f"{name}_{t}", f"{t} {t}", test)
        classes = "b16" if size == 16 else "b32"
        define(f"class_{real}", f"{real} {classes}", lambda a, b: b >> numerics.float_class(a) & 1)


@cache
def vector_table(chip: Chip) -> Table:
    table = conversion_table(chip)
    _bits(table)
    _integers(table)
    for t in ("f16", "f32", "f64"):
        _floats(table, t)
    table.define("v_trig_preop_f64", "f64 = f64 u32", two_over_pi.piece)
    if chip.is_gfx125x:
        _brain_floats(table)
    _dots(table, chip)
    _comparisons(table, chip)
    return table
