"""A Command's operations on one element, as PTX.

A wide value is a register. A narrow one stays as it came until it is used, so that neighbours can
be loaded, rounded and stored together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rocroller.command import Node
from rocroller.command.node import COMPARISONS
from rocroller.dtypes import DType, bf8, bf16, bool_, f16, f32, f64, fp8, i32
from rocroller.hopper.ptx import Ptx, vector


class Packed(NamedTuple):
    """A narrow element that starts at bit `shift` of a register."""

    word: str
    shift: int


class Unrounded(NamedTuple):
    """A narrow element that is still held in its wide type."""

    wide: str


Value = str | Packed | Unrounded

FLOAT_NAMES = {f16: "f16", bf16: "bf16", fp8: "e4m3", bf8: "e5m2"}

# Operation -> its instruction on floats, and on integers. {t} is the type; {b} its bits alone.
# Rounding is spelled out, since ptxas would otherwise fuse a product into the next sum.
_INSTRUCTIONS = {
    "add": ("add.rn.{t}", "add.{t}"),
    "sub": ("sub.rn.{t}", "sub.{t}"),
    "mul": ("mul.rn.{t}", "mul.lo.{t}"),
    "fma": ("fma.rn.{t}", ""),
    "div": ("div.rn.{t}", ""),
    "minimum": ("min.NaN.f32", "min.{t}"),
    "maximum": ("max.NaN.f32", "max.{t}"),
    "neg": ("neg.{t}", "neg.s32"),
    "abs": ("abs.{t}", "abs.s32"),
    "floor": ("cvt.rmi.{t}.{t}", ""),
    "rcp": ("rcp.approx.ftz.f32", ""),
    "exp2": ("ex2.approx.ftz.f32", ""),
    "log2": ("lg2.approx.ftz.f32", ""),
    "sqrt": ("sqrt.rn.f32", ""),
    "shl": ("", "shl.b32"),
    "shr": ("", "shr.{t}"),
    "ne": ("setp.neu.{t}", "setp.ne.{t}"),
    **{op: (f"setp.{op}.{{t}}",) * 2 for op in ("lt", "le", "eq")},
    **{op: ("", f"{op}.{{b}}") for op in ("and", "or", "xor", "not")},
}


def kind_of(dtype: DType) -> str:
    """The kind of register that holds a wide value."""
    return "pred" if dtype is bool_ else "b64" if dtype.bits == 64 else "b32"


def type_name(dtype: DType) -> str:
    return FLOAT_NAMES.get(dtype) or dtype.name.replace("i", "s")


def constant(ptx: Ptx, bits: int, dtype: DType) -> Value:
    kind = kind_of(dtype)
    register = ptx.op(f"mov.{kind}", bits, kind=kind)
    return register if dtype is dtype.wide else Packed(register, 0)


def compute(ptx: Ptx, node: Node, values: Sequence[Value]) -> Value:
    """The value of a node that is no leaf, from those of its arguments."""
    op, source, kind = node.op, node.args[-1].dtype, kind_of(node.dtype)
    if op == "convert":
        return _convert(ptx, values[0], source, node.dtype)
    args = [str(value) for value in values]
    if op == "bitcast" or (op == "abs" and source.kind == "uint"):
        return args[0]
    if op == "select":
        return _select(ptx, *args, kind=kind)
    if source is f64 and op in ("minimum", "maximum"):
        return _on_doubles(ptx, op, *args)
    if op in ("shl", "shr"):
        args[1] = ptx.op("and.b32", args[1], 31)
    template = _INSTRUCTIONS[op][source.kind != "float"]
    instruction = template.format(t=type_name(source), b=kind_of(source))
    return ptx.op(instruction, *args, kind="pred" if op in COMPARISONS else kind)


def _select(ptx: Ptx, test: str, a: str, b: str, *, kind: str) -> str:
    if kind != "pred":
        return ptx.op(f"selp.{kind}", a, b, test, kind=kind)
    result = ptx.op("mov.pred", b, kind=kind)
    ptx.emit("mov.pred", result, a, when=test)
    return result


def _on_doubles(ptx: Ptx, op: str, a: str, b: str) -> str:
    result = ptx.op(f"{op[:3]}.f64", a, b, kind="b64")
    ptx.emit("add.f64", result, a, b, when=ptx.op("setp.nan.f64", a, b, kind="pred"))
    return result


def _convert(ptx: Ptx, value: Value, source: DType, target: DType) -> Value:
    if not isinstance(value, str):
        packed = value if isinstance(value, Packed) else Packed(pack(ptx, [value], source)[0], 0)
        return _widen(ptx, packed, source)
    if target is not target.wide:
        return Unrounded(value)
    exact = target is f64
    rounding = ".rzi" if target.kind != "float" else "" if exact and source is f32 else ".rn"
    instruction = f"cvt{rounding}.{type_name(target)}.{type_name(source)}"
    result = ptx.op(instruction, value, kind=kind_of(target))
    if source is f64 and target.kind != "float":  # only from f32 does a NaN give 0 by itself
        ptx.emit("mov.b32", result, 0, when=ptx.op("setp.nan.f64", value, value, kind="pred"))
    return result


def _widen(ptx: Ptx, value: Packed, dtype: DType) -> str:
    word, shift = value
    if dtype.wide is i32:
        return ptx.op(f"bfe.{type_name(dtype)[0]}32", word, shift, dtype.bits)
    if dtype is bf16:
        return ptx.op("and.b32", word, "0xffff0000") if shift else ptx.op("shl.b32", word, 16)
    half = _halves(ptx, word)[shift // 16]
    if dtype is not f16:
        widen = f"cvt.rn.f16x2.{FLOAT_NAMES[dtype]}x2"
        pair = ptx.once((widen, half), lambda: ptx.op(widen, half))
        half = _halves(ptx, pair)[shift // 8 % 2]
    return ptx.op("cvt.f32.f16", half)


def _halves(ptx: Ptx, word: str) -> list[str]:
    def split() -> list[str]:
        halves = [ptx.register("b16"), ptx.register("b16")]
        ptx.emit("mov.b32", vector(halves), word)
        return halves

    return ptx.once(("halves", word), split)


def unpack(ptx: Ptx, words: Sequence[str], dtype: DType, count: int) -> list[Value]:
    """The first `count` elements in registers that hold them as memory does."""
    if dtype.bits >= 32:
        return list(words)
    values = [Packed(words[i * dtype.bits // 32], i * dtype.bits % 32) for i in range(count)]
    if dtype is bool_:
        return [ptx.op("setp.ne.u32", ptx.op("bfe.u32", *v, 8), 0, kind="pred") for v in values]
    return list(values)


def pack(ptx: Ptx, values: Sequence[Value], dtype: DType) -> list[str]:
    """Registers that hold `values` as memory will. Bits after the last are undefined."""
    if dtype.bits >= 32:
        return [str(value) for value in values]
    per_word = 32 // dtype.bits
    return [_word(ptx, values[i : i + per_word], dtype) for i in range(0, len(values), per_word)]


def _word(ptx: Ptx, values: Sequence[Value], dtype: DType) -> str:
    wide = [value.wide for value in values if isinstance(value, Unrounded)]
    if wide and dtype.kind == "float":
        return _round(ptx, wide, dtype)
    fields = [_field(ptx, value) for value in values]
    word = fields[0].word
    if any(field != Packed(word, i * dtype.bits) for i, field in enumerate(fields)):
        for i, field in enumerate(fields):
            bits = ptx.op("shr.u32", *field) if field.shift else field.word
            word = ptx.op("bfi.b32", bits, word, i * dtype.bits, dtype.bits) if i else bits
    return word


def _field(ptx: Ptx, value: Value) -> Packed:
    """An integer or a bool as bits."""
    if isinstance(value, Packed):
        return value
    word = value.wide if isinstance(value, Unrounded) else ptx.op("selp.b32", 1, 0, value)
    return Packed(word, 0)


def _round(ptx: Ptx, wide: Sequence[str], dtype: DType) -> str:
    name, (a, b, c, d) = FLOAT_NAMES[dtype], [*wide, *[wide[0]] * 3][:4]
    if dtype.bits == 16:
        return ptx.op(f"cvt.rn.{name}x2.f32", b, a)
    instruction = f"cvt.rn.satfinite.{name}x2.f32"
    low = ptx.op(instruction, b, a, kind="b16")
    high = ptx.op(instruction, d, c, kind="b16") if len(wide) > 2 else low
    return ptx.op("mov.b32", vector([low, high]))
