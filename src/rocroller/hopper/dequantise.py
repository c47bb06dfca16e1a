"""Codes as the 16-bit values that wgmma multiplies, two to a register.

Each is `(code - zero) * scale`, rounded to f32 and then to 16 bits. Where every step is exact in
16 bits but the last, two values go through each instruction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rocroller.command.node import constant
from rocroller.compute import minifloats
from rocroller.compute.machine import Element
from rocroller.dtypes import DType, bf8, bf16, e8m0, f16, f32, fp4, fp8, i4, i8, i32, u4, u8
from rocroller.hopper import arithmetic
from rocroller.hopper.arithmetic import Packed, PtxAlu, in_register
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.scales import Loaded, as_f32
from rocroller.program.dots import Factor

_BOTH_HALVES = 0x00010001
_SIGNS = 0x8000 * _BOTH_HALVES
_EXACT_IN = {f16: (f16, fp8, u8, i8), bf16: (bf16, fp8, e8m0, u8, i8)}
_SMALL_ZEROS = {u4: (u8, i8), i4: (i8,)}  # whose difference from a code has at most 8 bits
# lop3's tables for (a & b) ^ c, (a & b) | c, a & b & c, and b ? a : c
_AND_THEN_XOR, _AND_THEN_OR, _AND_ALL, _SELECT = 0x6A, 0xEA, 0x80, 0xE2


class Pair(NamedTuple):
    """Two codes that start at bits `low` and `high` of a register, with their scale and zero point.

    They are either 16 bits apart, or all that a signed load brought.
    """

    word: str
    low: int
    high: int
    scale: Loaded | None
    zero: Loaded | None

    @property
    def is_spread(self) -> bool:
        return self.high - self.low == 16


def values_of(ptx: Ptx, factor: Factor, pair: Pair, has_small_scale: bool = False) -> str:
    """`has_small_scale` may be set where `any_large_scale` has found none."""
    source, dtype, (word, low, high, scale, zero) = factor.window.tensor.dtype, factor.dtype, pair
    are_exact = all(x.dtype in _EXACT_IN[dtype] for x in (scale, zero) if x)
    if source.bits != 4 or not are_exact or (zero and zero.dtype not in _SMALL_ZEROS[source]):
        values = dequantised(ptx, source, [Packed(word, low), Packed(word, high)], scale, zero)
        return arithmetic.pack(ptx, PtxAlu(ptx).narrow(dtype, values), dtype)[0]
    multiply = f"mul.rn.{dtype}x2"
    if source is not fp4:
        unscaled = _integers(ptx, source, dtype, pair)
    elif has_small_scale:
        assert scale
        return ptx.op(multiply, _tiny_floats(ptx, dtype, pair), _with_unit(ptx, scale.element))
    else:
        unit = _constant(ptx, minifloats.unit_in(dtype, fp4), dtype)
        unscaled = ptx.op(multiply, _tiny_floats(ptx, dtype, pair), unit)
    return ptx.op(multiply, unscaled, _twice(ptx, scale, dtype)) if scale else unscaled


def gains_by_small_scales(factor: Factor) -> bool:
    """MXFP4 needs two products, unless its scale is at most 1 and so can take in the other."""
    return (
        factor.is_mx
        and (factor.window.tensor.dtype, factor.dtype) == (fp4, bf16)
        and ("scale" in factor.windows)
    )


def any_large_scale(ptx: Ptx, pairs: Iterable[Pair]) -> str:
    """Whether any lane has an e8m0 over 1 in the registers that hold these pairs' scales."""
    words = tuple(dict.fromkeys(pair.scale.element.word for pair in pairs if pair.scale))

    def vote() -> str:
        either = functools.reduce(functools.partial(ptx.op, "or.b32"), words)
        has_one = ptx.op("setp.ne.u32", ptx.op("and.b32", either, 0x80808080), 0, kind="pred")
        return ptx.op("vote.sync.any.pred", has_one, -1, kind="pred")

    return ptx.once(("any large", words), vote)


def dequantised(
    ptx: Ptx, source: DType, codes: Sequence[Packed], scale: Loaded | None, zero: Loaded | None
) -> list[Element]:
    """As f32, by the recipe that suits every type."""
    alu = PtxAlu(ptx)
    if source.kind != "float":
        values = alu.convert(i32, f32, alu.widen(source, codes))
    elif source in (fp8, bf8):
        values = alu.widen(source, codes)
    else:
        ends = [code.shift + source.bits for code in codes]
        values = minifloats.decoded(alu, source, [code.word for code in codes], ends)
    for op, loaded in (("sub", zero), ("mul", scale)):
        if loaded:
            values = alu.compute(op, f32, values, [as_f32(ptx, loaded)] * len(values))
    return values


def _integers(ptx: Ptx, source: DType, dtype: DType, pair: Pair) -> str:
    """Each code becomes the low bits of a float whose last place is 1, and the float that code 0
    gives is then taken off. A signed code is made unsigned on the way."""
    zero, base, subtract = pair.zero, 2**dtype.mantissa, f"sub.rn.{dtype}x2"
    # A negative origin, whose low bits count down, has an exact sum with any unsigned zero point.
    value = base + 8 if source is i4 else -base - 15 if zero and zero.dtype is u8 else base
    origin = _constant(ptx, value, dtype)
    codes = _shifted(ptx, pair.word, -pair.low) if pair.is_spread else _spread(ptx, pair.word, 0)
    floats = ptx.op("lop3.b32", codes, 0xF * _BOTH_HALVES, origin, _AND_THEN_XOR)
    if zero and source is u4:
        points = _twice(ptx, zero, dtype)
        both = ptx.once((origin, points), lambda: ptx.op(f"add.rn.{dtype}x2", origin, points))
        return ptx.op(subtract, floats, both)
    values = ptx.op(subtract, floats, origin)
    return ptx.op(subtract, values, _twice(ptx, zero, dtype)) if zero else values


def _tiny_floats(ptx: Ptx, dtype: DType, pair: Pair) -> str:
    """fp4 codes with their signs in place, and their fields at the exponent's lowest places."""
    word, place = pair.word, dtype.mantissa - fp4.mantissa
    fields = (7 << place) * _BOTH_HALVES
    if dtype is not bf16:
        if pair.is_spread:
            field_bits, sign_bits = (_shifted(ptx, word, to - pair.low) for to in (place, 12))
        else:
            field_bits, sign_bits = (_spread(ptx, word, to) for to in (place, 12))
        signs = ptx.op("and.b32", sign_bits, _SIGNS)
        return ptx.op("lop3.b32", field_bits, fields, signs, _AND_THEN_OR)
    # bf16's sign is a whole byte above the fields, which saves instructions in either case.
    if pair.is_spread:  # a byte's two codes are put in place together, one 4 bits under the other
        upper = pair.low // 8 * 8 + 4
        field_bits, sign_bits = (_shifted(ptx, word, to - upper) for to in (place, 12))
        operands = sign_bits, _SIGNS | _SIGNS >> 4, field_bits, _SELECT
        both = ptx.once(operands, lambda: ptx.op("lop3.b32", *operands))
        return ptx.op("and.b32", _shifted(ptx, both, upper - pair.low), fields | _SIGNS)
    # Each of these has ones where the other counts. The load has put the high code's sign in place.
    all_but_low_sign = _spread(ptx, word, place, ones=0x8000)
    low_sign = ptx.op("mad.lo.u32", word, 1 << 12, 128 << 12 | fields | 1 << 31)
    return ptx.op("lop3.b32", all_but_low_sign, low_sign, fields | _SIGNS, _AND_ALL)


def _shifted(ptx: Ptx, word: str, left: int) -> str:
    operands = "shl.b32" if left > 0 else "shr.u32", word, abs(left)
    return ptx.once(operands, lambda: ptx.op(*operands)) if left else word


def _spread(ptx: Ptx, byte: str, low: int, ones: int = 0) -> str:
    """A signed byte's codes, from bit `low` of each half, among other bits. 128 is added to the
    first copy, so that it does not borrow from the second."""
    return ptx.op("mad.lo.u32", byte, (1 | 1 << 12) << low, 128 << low | ones)


def _constant(ptx: Ptx, value: float, dtype: DType) -> str:
    return in_register(ptx, constant(value, dtype).source * _BOTH_HALVES, f32)


def _twice(ptx: Ptx, loaded: Loaded, dtype: DType) -> str:
    """In both halves of a register."""
    if loaded.dtype is dtype:
        return _duplicated(ptx, loaded.element)
    if loaded.dtype is e8m0:
        return _duplicated(ptx, _as_bf16(ptx, loaded.element))
    value = as_f32(ptx, loaded)
    return ptx.once((loaded, dtype), lambda: ptx.op(f"cvt.rn.{dtype}x2.f32", value, value))


def _duplicated(ptx: Ptx, element: Packed) -> str:
    """ptxas folds this into the instruction that uses it."""
    half = arithmetic.halves(ptx, element.word)[element.shift // 16]
    return ptx.once(("twice", half), lambda: ptx.op("mov.b32", vector([half, half])))


def _with_unit(ptx: Ptx, scale: Packed) -> str:
    """A small e8m0 times what makes a tiny float whole, in both halves of a register."""
    more = int(math.log2(minifloats.unit_in(bf16, fp4)))
    return _duplicated(ptx, _as_exponent(ptx, scale, more))


def _as_bf16(ptx: Ptx, scale: Packed) -> Packed:
    """An e8m0 is bf16's exponent, but the least is a subnormal, and the greatest no infinity."""
    powers, shift = _as_exponent(ptx, scale, 0)

    def mended() -> str:
        nonzero = ptx.op("max.bf16x2", powers, _constant(ptx, 2.0**-127, bf16))
        return ptx.op("fma.rn.bf16x2", nonzero, _constant(ptx, 0, bf16), nonzero)

    return Packed(ptx.once(("mended", powers), mended), shift)


def _as_exponent(ptx: Ptx, byte: Packed, more: int) -> Packed:
    """The bf16 whose exponent field is a byte and so much more. Its neighbour comes with it."""
    half, number = divmod(byte.shift // 8, 2)

    def both() -> str:
        codes = ptx.op("prmt.b32", byte.word, 0, 0x4342 if half else 0x4140)
        one = 1 << bf16.mantissa
        return ptx.op("mad.lo.u32", codes, one, more * one * _BOTH_HALVES)

    return Packed(ptx.once(("exponents", byte.word, half, more), both), 16 * number)
