"""Arithmetic and conversions, in the llvm and rocdl dialects."""

from __future__ import annotations

import ml_dtypes

from rocroller.amd.rocdl.function import Function, Words
from rocroller.amd.wave import Field, Value
from rocroller.command.node import constant
from rocroller.dtypes import FP8_TYPES, DType, bf16, f32, i32

_BINARY = "llvm.{op} {{0}}, {{1}} : {{type}}"
_FLOAT = {name: _BINARY.format(op=f"f{name}") for name in ("add", "sub", "mul", "div")}
_FLOAT |= {
    "neg": "llvm.fneg {0} : {type}",
    "rcp": "rocdl.rcp {0} f32 -> f32",
    "abs": "llvm.intr.fabs({0}) : ({type}) -> {type}",
    "fma": "llvm.intr.fma({0}, {1}, {2}) : ({type}, {type}, {type}) -> {type}",
    **{
        op: f"llvm.intr.{op}({{0}}) : ({{type}}) -> {{type}}"
        for op in ("floor", "sqrt", "exp2", "log2")
    },
    **{
        op: f"llvm.intr.{op}({{0}}, {{1}}) : ({{type}}, {{type}}) -> {{type}}"
        for op in ("minimum", "maximum")
    },
}
_IGNORING_NAN = {"fmin": "minnum", "fmax": "maxnum"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def type_name(dtype: DType) -> str:
    return dtype.name if dtype.kind == "float" else f"i{dtype.bits}"


def _sign(signed: bool) -> str:
    return "s" if signed else "u"


class RocdlAlu:
    """Each method handles one element."""

    def __init__(self, function: Function, traits: frozenset[str]) -> None:
        self._f, self._traits = function, traits

    def integer(self, op: str, signed: bool, a: str, b: str) -> str:
        if op in ("min", "max"):
            return self._f.let(f"llvm.intr.{_sign(signed)}{op}({a}, {b}) : (i32, i32) -> i32")
        if op in ("shl", "shr"):  # as the hardware does; LLVM leaves longer shifts undefined
            b = self.integer("and", False, b, self._f.constant(31))
        name = {"shr": "ashr" if signed else "lshr", "div": "udiv", "mod": "urem"}.get(op, op)
        return self._f.let(f"llvm.{name} {a}, {b} : i32")

    def compare(self, test: str, signed: bool, a: str, b: str) -> str:
        name = test if test in ("eq", "ne") else _sign(signed) + test
        return self._f.let(f'llvm.icmp "{name}" {a}, {b} : i32')

    def compute(self, op: str, dtype: DType, *operands: Value) -> Words:
        values = [self._typed(dtype, operand) for operand in operands]
        if op == "copy":
            result = values[0]
        elif op in _IGNORING_NAN:
            result, signature = values[0], f"({dtype}, {dtype}) -> {dtype}"
            for other in values[1:]:
                call = f"llvm.intr.{_IGNORING_NAN[op]}({result}, {other})"
                result = self._f.let(f"{call} : {signature}")
        elif dtype.kind == "float":
            result = self._f.let(_FLOAT[op].format(*values, type=dtype.name))
        elif op == "not":
            result = self.integer("xor", False, values[0], self._f.constant(-1))
        elif op in ("neg", "abs"):
            result = self.integer("sub", False, self._f.constant(0), values[0])
            if op == "abs":
                result = self.integer("max", True, result, values[0]) if dtype is i32 else values[0]
        else:
            result = self.integer(op.removesuffix("imum"), dtype is i32, *values)
        return self._words(dtype, result)

    def choose(self, test: str, dtype: DType, result: DType, *operands: Value) -> Words:
        a, b = (self._typed(dtype, operand) for operand in operands[:2])
        x, y = (self._typed(result, operand) for operand in operands[2:])
        if dtype.kind == "float":
            holds = self._f.let(f'llvm.fcmp "{_FLOAT_TESTS[test]}" {a}, {b} : {dtype.name}')
        else:
            holds = self.compare(test, dtype is i32, a, b)
        chosen = self._f.let(f"llvm.select {holds}, {x}, {y} : i1, {type_name(result)}")
        return self._words(result, chosen)

    def convert(self, source: DType, dtype: DType, value: Value) -> Words:
        typed, names = self._typed(source, value), (type_name(source), type_name(dtype))
        if dtype.kind != "float":
            name = f"fpto{_sign(dtype is i32)}i.sat"
            return Words((self._f.intrinsic(name, "i32", (typed, names[0])),))
        widens = "fpext" if dtype.bits > source.bits else "fptrunc"
        how = widens if source.kind == "float" else f"{_sign(source is i32)}itofp"
        return self._words(dtype, self._f.cast(how, typed, *names))

    def widen(self, dtype: DType, field: Field) -> Words:
        f, word = self._f, self._f.fetch(field.word, "i32")
        if dtype in FP8_TYPES:
            wide = f.let(f"rocdl.cvt.f32.{dtype.name[:3]} {word}[{field.byte}] : f32")
            return self._words(f32, wide)
        narrow = f"i{dtype.bits}"
        shifted = self.integer("shr", False, word, f.constant(8 * field.byte))
        bits = f.cast("trunc", shifted, "i32", narrow)
        if dtype.kind != "float":
            return Words((f.cast("sext" if dtype.kind == "int" else "zext", bits, narrow, "i32"),))
        value = f.cast("bitcast", bits, narrow, dtype.name)
        return self._words(f32, f.cast("fpext", value, dtype.name, "f32"))

    def narrow(self, dtype: DType, value: Value, may_be_nan: bool) -> Field:
        f = self._f
        if dtype in FP8_TYPES:
            largest = float(ml_dtypes.finfo(dtype.numpy).max)
            clamps = ("minimum", "maximum") if may_be_nan else ("fmin", "fmax")
            for op, limit in zip(clamps, (largest, -largest), strict=True):
                value = self.compute(op, f32, value, constant(limit, f32).source)
            x, zero = self._typed(f32, value), f.constant(0)
            word = f.let(f"rocdl.cvt.pk.{dtype.name[:3]}.f32 {x}, {x} -> {zero}[false] : i32")
        elif dtype is bf16 and not may_be_nan and "pack_bf16" not in self._traits:
            return self._to_bf16(f.fetch(value, "i32"))
        elif dtype.kind == "float":
            rounded = f.cast("fptrunc", self._typed(f32, value), "f32", dtype.name)
            word = f.cast("zext", f.cast("bitcast", rounded, dtype.name, "i16"), "i16", "i32")
        else:
            word = f.fetch(value, "i32")
        return Field(Words((word,)), 0)

    def _to_bf16(self, bits: str) -> Field:
        """LLVM's own rounding, less its test for a NaN."""
        constant_ = self._f.constant
        upper = self.integer("shr", False, bits, constant_(16))
        odd = self.integer("and", False, upper, constant_(1))
        half = self.integer("add", False, odd, constant_(0x7FFF))
        return Field(Words((self.integer("add", False, bits, half),)), 2)

    def _typed(self, dtype: DType, value: Value) -> str:
        return self._f.fetch(value, type_name(dtype), dtype.bits // 32)

    def _words(self, dtype: DType, value: str) -> Words:
        return self._f.split(value, type_name(dtype), dtype.bits // 32)
