"""The type of an operation's result."""

from __future__ import annotations

from collections.abc import Iterable

from rocroller.dtypes import DType, bf16, bool_, f32, i8, i32, u32
from rocroller.errors import Error

_RANKS = {"bool": 0, "int": 1, "uint": 1, "float": 2}


def promote(strong: Iterable[DType], weak: Iterable[DType] = ()) -> DType:
    """The result's type for operands that are arrays (`strong`) and scalars (`weak`).

    Floats outrank integers, and those bools. A scalar counts only if it outranks every array.
    """
    strong, weak = set(strong), set(weak)
    top = max(_RANKS[dtype.kind] for dtype in strong | weak)
    arrays, scalars = ({t for t in types if _RANKS[t.kind] == top} for types in (strong, weak))
    if strong and not arrays:
        return f32 if top == _RANKS["float"] else i32
    return _join({_usable(dtype) for dtype in arrays or scalars})


def _usable(dtype: DType) -> DType:
    """Sums and products of the narrowest types need more room than they have."""
    if dtype.kind == "float" and dtype.bits <= 8:
        return bf16
    return i32 if dtype is i8 else dtype


def _join(types: set[DType]) -> DType:
    widest = max(types, key=lambda dtype: dtype.bits)
    if len(types) == 1 or widest is bool_:
        return widest
    if len({dtype.kind for dtype in types}) > 1:
        if u32 in types:
            raise Error("u32 and a signed integer have no common type; convert one with .astype")
        return i32
    return f32 if sum(dtype.bits == widest.bits for dtype in types) > 1 else widest
