"""The type of an operation's result: ours, and the one that NumPy would give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from rocroller.api.language.terms import Term
from rocroller.api.specs import is_number
from rocroller.dtypes import DType, bf16, bool_, f16, f32, f64, i8, i32, i64, u32
from rocroller.errors import Error

_RANKS = {"bool": 0, "int": 1, "uint": 1, "float": 2}
_NUMPY_FLOATS = (f16, f32, f64)


def common_type(operands: Sequence[Any], at_least: DType = bool_) -> DType:
    """Our type for Terms and numbers. Terms without axes are scalars too."""
    terms = [operand for operand in operands if isinstance(operand, Term)]
    strong = [term.dtype for term in terms if term.extents] or [term.dtype for term in terms]
    weak = [at_least, *(x.dtype if isinstance(x, Term) else number_type(x) for x in operands)]
    return promote(strong, weak)


def numpy_type(operands: Sequence[Any]) -> np.dtype:
    """NumPy's type for Terms and numbers. The floats that it lacks count as f32."""
    return np.result_type(*map(_as_numpy_sees, operands))


def number_type(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return bool_
    if is_number(number):
        return i32 if isinstance(number, Integral) else f32
    kind = type(number).__name__
    way = "an argument" if getattr(number, "ndim", 1) else "an argument, or a Python number"
    raise Error(f"a kernel cannot use a {kind} from outside its function; make it {way}")


def known_to_numpy(dtype: DType) -> np.dtype:
    if dtype.kind != "float" and dtype.bits < 8:
        return np.dtype("i1")
    return np.dtype(dtype.numpy_name if dtype in _NUMPY_FLOATS or dtype.kind != "float" else "f4")


def _as_numpy_sees(operand: Any) -> Any:
    """A type, or a small Python number of the same kind, which adapts to the other operands."""
    if isinstance(operand, Term) and operand.numpy_type is not None:
        return operand.numpy_type
    if isinstance(operand, np.generic):
        return operand.dtype if type(operand).__module__ == "numpy" else np.dtype("f4")
    number = operand.example if isinstance(operand, Term) else operand
    return {bool_: False, i32: 0, f32: 0.0}[number_type(number)]


def promote(strong: Iterable[DType], weak: Iterable[DType] = ()) -> DType:
    """The result's type for operands that are arrays (`strong`) and scalars (`weak`).

    Floats outrank integers, and those bools. A scalar counts only if it outranks every array.
    """
    strong, weak = set(strong), set(weak)
    top = max(_RANKS[dtype.kind] for dtype in strong | weak)
    arrays, scalars = ({t for t in types if _RANKS[t.kind] == top} for types in (strong, weak))
    if strong and not arrays:
        return f32 if top == _RANKS["float"] else u32 if scalars == {u32} else i32
    return _join({_usable(dtype) for dtype in arrays or scalars})


def _usable(dtype: DType) -> DType:
    """Sums and products of the narrowest types need more room than they have."""
    if dtype.kind == "float" and dtype.bits <= 8:
        return bf16
    return i32 if dtype is i8 else dtype


def _join(types: set[DType]) -> DType:
    widest = sorted(types, key=lambda dtype: dtype.bits)[-1]  # torch.compile cannot trace `max`
    if len(types) == 1 or widest is bool_:
        return widest
    if len({dtype.kind for dtype in types}) > 1 and widest is not i64:
        if u32 in types:
            raise Error("u32 and a signed integer have no common type; convert one with .astype")
        return i32
    return f32 if sum(dtype.bits == widest.bits for dtype in types) > 1 else widest
