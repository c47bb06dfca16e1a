"""Element types, and how those narrower than a byte are packed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rocroller.errors import Error


@dataclass(frozen=True, eq=False)
class DType:
    """An element type, such as `rr.bf16`. There is one object per type."""

    name: str
    bits: int
    kind: Literal["float", "int", "uint", "bool"]
    numpy_name: str
    mantissa: int = 0

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return multiplied_type, (self.name,)

    def __eq__(self, other: Any) -> bool:
        """It equals NumPy's and PyTorch's same type, so that a traced function can ask either."""
        if type(other) is DType:
            return self is other
        if isinstance(other, np.dtype):
            return other.name == self.numpy_name
        if isinstance(other, type):
            return other is self.numpy.type
        return type(other).__module__ == "torch" and str(other) == f"torch.{self.numpy_name}"

    __hash__ = object.__hash__

    @property
    def numpy(self) -> np.dtype:
        """NumPy's type for one element. Types under 8 bits take a byte each there."""
        if self.numpy_name not in np.sctypeDict:
            import ml_dtypes  # slow to import, so only for the types that it adds

            return np.dtype(getattr(ml_dtypes, self.numpy_name))
        return np.dtype(self.numpy_name)

    dtype = numpy  # what NumPy looks for, as in `array.astype(rr.bf16)`

    @property
    def wide(self) -> DType:
        """The type in which arithmetic on these elements is done."""
        if self.kind == "bool" or self.bits >= 32:
            return self
        return f32 if self.kind == "float" else i32

    @property
    def group(self) -> int:
        """The fewest packed elements that fill whole bytes."""
        return 8 // math.gcd(8, self.bits)

    def bytes_for(self, elements: Any) -> Any:
        """Bytes that `elements` packed elements touch. Takes an int, an array or an Expr."""
        return (elements * self.bits + 7) // 8 if self.bits % 8 else elements * (self.bits // 8)


f64 = DType("f64", 64, "float", "float64", 52)
f32 = DType("f32", 32, "float", "float32", 23)
f16 = DType("f16", 16, "float", "float16", 10)
bf16 = DType("bf16", 16, "float", "bfloat16", 7)
fp8 = DType("fp8", 8, "float", "float8_e4m3fn", 3)
bf8 = DType("bf8", 8, "float", "float8_e5m2", 2)
fp8_fnuz = DType("fp8_fnuz", 8, "float", "float8_e4m3fnuz", 3)
bf8_fnuz = DType("bf8_fnuz", 8, "float", "float8_e5m2fnuz", 2)
fp6 = DType("fp6", 6, "float", "float6_e2m3fn", 3)
bf6 = DType("bf6", 6, "float", "float6_e3m2fn", 2)
fp4 = DType("fp4", 4, "float", "float4_e2m1fn", 1)
e8m0 = DType("e8m0", 8, "float", "float8_e8m0fnu")
E8M0_BIAS, E8M0_NAN = 127, 255  # the codes of 1 and of NaN
i64 = DType("i64", 64, "int", "int64")  # only read, since PyTorch keeps indices in it
i32 = DType("i32", 32, "int", "int32")
u32 = DType("u32", 32, "uint", "uint32")
i16 = DType("i16", 16, "int", "int16")
u16 = DType("u16", 16, "uint", "uint16")
i8 = DType("i8", 8, "int", "int8")
u8 = DType("u8", 8, "uint", "uint8")
i4 = DType("i4", 4, "int", "int4")
u4 = DType("u4", 4, "uint", "uint4")
bool_ = DType("bool", 8, "bool", "bool")

ALL = tuple(value for value in list(globals().values()) if isinstance(value, DType))
# No array holds this one: it is what a matrix instruction keeps of an f32.
xf32 = DType("xf32", 32, "float", "float32", 10)
# Nor this one, an unsigned scale with a bias of 15, which is kept in bytes. Its last code is NaN.
e5m3 = DType("e5m3", 8, "float", "uint8", 3)
FP8_TYPES = (fp8, bf8, fp8_fnuz, bf8_fnuz)

_BY_NAME = {name: type_ for type_ in ALL for name in (type_.name, type_.numpy_name)}
_BY_NAME |= {"double": f64, "float": f32, "half": f16, "fp64": f64, "fp32": f32, "fp16": f16}


def dtype(spec: Any) -> DType:
    """The DType for a name in any letter case, or for a NumPy or PyTorch type."""
    if isinstance(spec, DType):
        return spec
    name = np.dtype(spec).name if isinstance(spec, type) else str(spec)
    found = _BY_NAME.get(name.strip().lower().removeprefix("torch."))
    if found is None:
        raise Error(f"no element type {name!r:.40}; use one of {', '.join(t.name for t in ALL)}")
    return found


def multiplied_type(name: str) -> DType:
    """The same for a matrix instruction's operand, which may also be xf32, or a scale in e5m3."""
    return {its.name: its for its in (xf32, e5m3)}.get(name) or dtype(name)


def e5m3_values() -> np.ndarray:
    """The value of each code."""
    exponents, fractions = np.divmod(np.arange(255), 8)
    values = np.ldexp((exponents > 0) + fractions / 8, np.maximum(exponents, 1) - 15)
    return np.append(values, np.nan)


def pack(elements: np.ndarray) -> np.ndarray:
    """Bytes for the last axis of a 4- or 6-bit array: a little-endian bit stream, zero-padded."""
    width = dtype(elements.dtype).bits
    bits = np.unpackbits(elements.view(np.uint8)[..., None], -1, width, bitorder="little")
    stream = bits.reshape(*elements.shape[:-1], elements.shape[-1] * width)
    return np.packbits(stream, -1, bitorder="little")


def unpack(packed: np.ndarray, type_: DType, count: int) -> np.ndarray:
    """The first `count` elements along the last axis of bytes that `pack` made."""
    stream = np.unpackbits(packed, -1, count * type_.bits, bitorder="little")
    bits = stream.reshape(*packed.shape[:-1], count, type_.bits)
    return np.packbits(bits, -1, bitorder="little")[..., 0].view(type_.numpy)
