"""What each scalar ALU instruction computes, as a formula on arrays with one value for a wave."""

import operator
from functools import cache

import numpy as np

from rocroller.emulator.isa import numerics
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.formulas import Table
from rocroller.emulator.isa.numerics import same, wide
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.isa.vector_table import (
    FLOAT_COMPARISONS,
    INTEGER_COMPARISONS,
    Function,
    shift_left,
    shift_right,
    vector_table,
    with_carry,
)

_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn1 and_not0": lambda a, b: ~a & b,
    "andn2 and_not1": lambda a, b: a & ~b,
    "orn1 or_not0": lambda a, b: ~a | b,
    "orn2 or_not1": lambda a, b: a | ~b,
}
# These are the vector instructions of the same names, on one value.
_AS_VECTOR = """
    add_{f} sub_{f} mul_{f} min_{f} max_{f} min_num_{f} max_num_{f} minimum_{f} maximum_{f}
    fmac_{f} fmaak_{f} fmamk_{f} ceil_{f} floor_{f} trunc_{f} rndne_{f}
    cvt_f32_i32 cvt_f32_u32 cvt_i32_f32 cvt_u32_f32 cvt_f16_f32 cvt_f32_f16 cvt_pk_rtz_f16_f32
    mul_hi_u32 mul_hi_i32 bfm_b32
"""


def _nonzero(function: Function) -> Function:
    """`function`, with SCC telling whether its result is not zero."""

    def compute(*sources: Array) -> tuple[Array, Array]:
        result = function(*sources)
        return result, result != 0

    return compute


def _with_overflow(total: Array) -> tuple[Array, Array]:
    return total, total != total.astype(np.int32)


def _short(constant: Array) -> Array:
    """The 16-bit constant of an SOPK instruction, sign-extended."""
    return constant.astype(np.int16).astype(np.int32)


def _bit(value: Array, number: Array) -> Array:
    return shift_left(np.ones_like(value), number)


def _field(value: Array, place: Array) -> Array:
    return numerics.bit_field(value, place & 8 * value.itemsize - 1, place >> 16 & 127)


def _saving_exec(logic: Function) -> Function:
    return lambda a, old: (old.copy(), *_nonzero(logic)(a, old))


def _writing_exec(logic: Function) -> Function:
    return lambda a, old: (logic(a, old), *_nonzero(logic)(a, old))


def _bits(table: Table, size: int) -> None:
    define, t, u, i = table.define, f"b{size}", f"u{size}", f"i{size}"
    for spellings, logic in _LOGIC.items():
        for name in spellings.split():
            define(f"s_{name}_{t}", f"{t} b32@scc = {t} {t}", _nonzero(logic))
            saving = f"{t} {t}@exec b32@scc = {t} {t}@exec"
            define(f"s_{name}_saveexec_{t}", saving, _saving_exec(logic))
            define(f"s_{name}_wrexec_{t}", saving, _writing_exec(logic))
    define(f"s_mov_{t}", f"{t} = {t}", same)
    define(f"s_cmov_{t}", f"{t} = b32@scc {t} {t}@dst", np.where)
    define(f"s_cselect_{t}", f"{t} = b32@scc {t} {t}", np.where)
    define(f"s_not_{t}", f"{t} b32@scc = {t}", _nonzero(operator.invert))
    define(f"s_lshl_{t}", f"{t} b32@scc = {t} u32", _nonzero(shift_left))
    define(f"s_lshr_{t}", f"{t} b32@scc = {t} u32", _nonzero(shift_right))
    define(f"s_ashr_{i}", f"{i} b32@scc = {i} u32", _nonzero(shift_right))
    for each in (u, i):
        define(f"s_bfe_{each}", f"{each} b32@scc = {each} u32", _nonzero(_field))
    define(f"s_brev_{t}", f"{t} = {t}", numerics.reverse_bits)
    define(f"s_bcnt1_i32_{t}", f"i32 b32@scc = {t}", _nonzero(np.bitwise_count))
    define(f"s_bcnt0_i32_{t}", f"i32 b32@scc = {t}", _nonzero(lambda a: np.bitwise_count(~a)))
    define(f"s_ff1_i32_{t} s_ctz_i32_{t}", f"i32 = {t}", numerics.trailing_zeros)
    define(f"s_ff0_i32_{t}", f"i32 = {t}", lambda a: numerics.trailing_zeros(~a))
    define(f"s_flbit_i32_{t} s_clz_i32_{u}", f"i32 = {t}", numerics.leading_zeros)
    define(f"s_bitset0_{t}", f"{t} = {t}@dst u32", lambda a, b: a & ~_bit(a, b))
    define(f"s_bitset1_{t}", f"{t} = {t}@dst u32", lambda a, b: a | _bit(a, b))
    define(f"s_bitcmp0_{t}", f"b32@scc = {t} u32", lambda a, b: a & _bit(a, b) == 0)
    define(f"s_bitcmp1_{t}", f"b32@scc = {t} u32", lambda a, b: a & _bit(a, b) != 0)


def _integers(table: Table) -> None:
    define = table.define
    carried, signed = "u32 b32@scc = u32 u32", "i32 b32@scc = i32 i32"
    define("s_add_u32 s_add_co_u32", carried, lambda a, b: (a + b, a > ~b))
    define("s_sub_u32 s_sub_co_u32", carried, lambda a, b: (a - b, a < b))
    carried_in = f"{carried} b32@scc"
    define("s_addc_u32 s_add_co_ci_u32", carried_in, lambda a, b, c: with_carry(wide(a) + b + c))
    define("s_subb_u32 s_sub_co_ci_u32", carried_in, lambda a, b, c: with_carry(wide(a) - b - c))
    define("s_add_i32 s_add_co_i32", signed, lambda a, b: _with_overflow(wide(a) + b))
    define("s_sub_i32 s_sub_co_i32", signed, lambda a, b: _with_overflow(wide(a) - b))
    define("s_absdiff_i32", signed, _nonzero(lambda a, b: abs(a - b)))
    define("s_abs_i32", "i32 b32@scc = i32", _nonzero(abs))
    define("s_mul_i32", "i32 = i32 i32", operator.mul)
    for name, compute in (
        ("add_nc", operator.add),
        ("sub_nc", operator.sub),
        ("mul", operator.mul),
    ):
        define(f"s_{name}_u64", "u64 = u64 u64", compute)
    for n in range(1, 5):
        define(f"s_lshl{n}_add_u32", carried, lambda a, b, n=n: with_carry((wide(a) << n) + b))
    for t in ("u32", "i32"):
        define(f"s_min_{t}", f"{t} b32@scc = {t} {t}", lambda a, b: (np.minimum(a, b), a < b))
        define(f"s_max_{t}", f"{t} b32@scc = {t} {t}", lambda a, b: (np.maximum(a, b), a > b))
    define("s_movk_i32", "i32 = b32", _short)
    define("s_cmovk_i32", "i32 = b32@scc b32 i32@dst", lambda c, k, d: np.where(c, _short(k), d))
    define("s_mulk_i32", "i32 = i32@dst b32", lambda a, k: a * _short(k))
    define(
        "s_addk_i32 s_addk_co_i32",
        "i32 b32@scc = i32@dst b32",
        lambda a, k: _with_overflow(wide(a) + _short(k)),
    )
    define("s_sext_i32_i8", "i32 = b32", lambda a: a.astype(np.int8))
    define("s_sext_i32_i16", "i32 = b32", _short)
    define("s_flbit_i32 s_cls_i32", "i32 = i32", numerics.leading_signs)
    define("s_flbit_i32_i64 s_cls_i32_i64", "i32 = i64", numerics.leading_signs)
    define("s_bfm_b64", "b64 = u32 u32", lambda a, b: ((1 << wide(a & 63)) - 1) << (b & 63))
    define("s_pack_ll_b32_b16", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b << 16)
    define("s_pack_lh_b32_b16", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
    define("s_pack_hl_b32_b16", "b32 = b32 b32", lambda a, b: a >> 16 | b << 16)
    define("s_pack_hh_b32_b16", "b32 = b32 b32", lambda a, b: a >> 16 | b & 0xFFFF0000)
    define("s_cvt_hi_f32_f16", "f32 = b32", lambda a: (a >> 16).astype(np.uint16).view(np.float16))


def _comparisons(table: Table) -> None:
    for name, test in (INTEGER_COMPARISONS | {"lg": operator.ne}).items():
        for t in ("i32", "u32", "u64"):
            table.define(f"s_cmp_{name}_{t}", f"b32@scc = {t} {t}", test)
        table.define(f"s_cmpk_{name}_u32", "b32@scc = u32 u32", test)
        table.define(
            f"s_cmpk_{name}_i32", "b32@scc = i32 b32", lambda a, k, f=test: f(a, _short(k))
        )
    for name, test in FLOAT_COMPARISONS.items():
        for t in ("f16", "f32"):
            table.define(f"s_cmp_{name}_{t}", f"b32@scc = {t} {t}", test)


@cache
def scalar_table(chip: Chip) -> Table:
    table = Table()
    _bits(table, 32)
    _bits(table, 64)
    _integers(table)
    _comparisons(table)
    for name in (_AS_VECTOR.format(f="f16") + _AS_VECTOR.format(f="f32")).split():
        table[f"s_{name}"] = vector_table(chip)[f"v_{name}"]
    return table
