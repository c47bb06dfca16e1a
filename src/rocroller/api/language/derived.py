"""Elementwise functions of Values that have only NumPy's and PyTorch's names, and none of ours."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rocroller import dtypes
from rocroller.api.language import functions, operations, powers, product
from rocroller.api.language.functions import where
from rocroller.api.language.terms import Term
from rocroller.api.language.value import Value, lifted
from rocroller.dtypes import bool_, f32


def _binary(operation: str | Callable[..., Term]) -> Callable[[Any, Any], Value]:
    """Not by Python's operator, which a NumPy scalar on its left would hand back to the ufunc."""
    function = partial(operations.apply, operation) if isinstance(operation, str) else operation
    return lambda x, other: lifted(function, x, other)


def _of_floats(op: str) -> Callable[[Value], Value]:
    return lambda x: lifted(partial(operations.apply, op, at_least=f32), x)


def _logical(op: str) -> Callable[[Any, Any], Value]:
    def truth(x: Any) -> Any:
        return x.astype(bool_) if isinstance(x, Value) else bool(x)

    return lambda x, other: _binary(op)(truth(x), truth(other))


add, subtract, multiply, equal = map(_binary, ("add", "sub", "mul", "eq"))
divide, power, matmul = map(_binary, (operations.divide, powers.power, product.matmul))
expm1, log1p, log2 = map(_of_floats, ("expm1", "log1p", "binary_log"))


def as_type(x: Value, dtype: Any) -> Value:
    """Unlike `astype`, this leaves a value of that type as it is, and so as wide as it is."""
    return x if dtype is None or x.dtype is dtypes.dtype(dtype) else x.astype(dtype)


def ceil(x: Value) -> Value:
    return -functions.floor(-x) if x.dtype.kind == "float" else +x


def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), functions.floor(x))


def sign(x: Value) -> Value:
    """NaN for a NaN."""
    if x.dtype.kind in ("uint", "bool"):
        return as_type(x != 0, x.dtype)
    return where(x < 0, -1, where(x > 0, 1, abs(x)))


def nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if x.dtype.kind != "float":
        return +x
    import ml_dtypes

    largest = float(ml_dtypes.finfo(x.dtype.numpy).max)
    stored = x.astype(x.dtype)  # a wider value may be finite, and yet round to an infinity
    result = where(stored == math.inf, largest if posinf is None else posinf, stored)
    result = where(stored == -math.inf, -largest if neginf is None else neginf, result)
    return where(stored == stored, result, 0.0 if nan is None else nan)


def broadcast_like(x: Any, other: Value) -> Value:
    return where(other == other, x, x)


def full_like(x: Value, fill_value: Any, *, dtype: Any = None) -> Value:
    return broadcast_like(fill_value, x).astype(dtype or x.dtype)


FILLED: dict[str, Callable[..., Value]] = {
    "full_like": full_like,
    "zeros_like": lambda x, *, dtype=None: full_like(x, 0, dtype=dtype),
    "ones_like": lambda x, *, dtype=None: full_like(x, 1, dtype=dtype),
}
# What NumPy and PyTorch both have, with one meaning, by a name that both know.
SHARED: dict[str, Callable[..., Value]] = {
    **{name: getattr(functions, name) for name in "exp log sqrt sin cos tanh floor".split()},
    "maximum": lambda x, other: functions.maximum(x, other),
    "minimum": lambda x, other: functions.minimum(x, other),
    "multiply": multiply,
    "matmul": matmul,
    "true_divide": divide,
    "floor_divide": _binary("floor_divide"),
    "remainder": _binary("remainder"),
    "negative": lambda x: -x,
    "positive": lambda x: +x,
    "abs": lambda x: abs(x),
    "square": lambda x: x**2,
    "exp2": lambda x: 2.0**x,
    "expm1": expm1,
    "log1p": log1p,
    "log2": log2,
    "log10": lambda x: log2(x) * math.log10(2),
    "ceil": ceil,
    "trunc": trunc,
    "less": _binary("lt"),
    "less_equal": _binary("le"),
    "greater": lambda x, other: _binary("lt")(other, x),
    "greater_equal": lambda x, other: _binary("le")(other, x),
    "not_equal": _binary("ne"),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "logical_not": lambda x: ~x.astype(bool_),
    **{f"bitwise_{op}": _binary(op) for op in ("and", "or", "xor")},
    "bitwise_not": lambda x: ~x,
    "bitwise_left_shift": _binary("shl"),
    "bitwise_right_shift": _binary("shr"),
}
