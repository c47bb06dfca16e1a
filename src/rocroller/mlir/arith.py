"""The arith dialect on NumPy scalars, for a module's host code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.errors import Error


def _unsigned(x: Any) -> Any:
    return x.view(f"u{x.itemsize}")


def _on_unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(_unsigned, args))


def _quotient(a: Any, b: Any) -> Any:
    if b == 0:
        raise Error("the host code divides by zero")
    return (a - np.fmod(a, b)) // b


def _same(x: Any) -> Any:
    return x


# The result is then converted to the op's type.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f"{name}{kind}": getattr(operator, name) for name in ("add", "sub", "mul") for kind in "if"},
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "negf": operator.neg,
    "divf": operator.truediv,
    "divsi": _quotient,
    "divui": _on_unsigned(_quotient),
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),  # `ceil_div` takes no negative divisor
    "ceildivui": _on_unsigned(lambda a, b: _quotient(a + b - 1, b)),
    "remf": np.fmod,
    "remsi": np.fmod,
    "remui": _on_unsigned(np.fmod),
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "shrui": _on_unsigned(operator.rshift),
    **{f"{name}si": getattr(np, f"{name}imum") for name in ("min", "max")},
    **{f"{name}ui": _on_unsigned(getattr(np, f"{name}imum")) for name in ("min", "max")},
    **{f"{name}imumf": getattr(np, f"{name}imum") for name in ("min", "max")},
    **{f"{name}numf": getattr(np, f"f{name}") for name in ("min", "max")},
    "select": np.where,
    **dict.fromkeys(("index_cast", "trunci", "extf", "truncf", "fptosi", "fptoui"), _same),
    **dict.fromkeys(("extsi", "sitofp"), lambda x: -x.astype(int) if x.dtype == bool else x),
    **dict.fromkeys(("index_castui", "extui", "uitofp"), _unsigned),
}

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_ORDERED = (
    operator.eq,
    operator.gt,
    operator.ge,
    operator.lt,
    operator.le,
    lambda a, b: (a < b) | (a > b),
)


def _or_nan(test: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: test(a, b) | (a != a) | (b != b)


# By the number that MLIR gives each predicate.
COMPARISONS: dict[str, list[Callable[..., Any]]] = {
    "cmpi": [operator.eq, operator.ne, *_ORDERS, *map(_on_unsigned, _ORDERS)],
    "cmpf": [
        lambda a, b: False,
        *_ORDERED,
        lambda a, b: (a == a) & (b == b),
        *map(_or_nan, _ORDERED),
        _or_nan(lambda a, b: False),
        lambda a, b: True,
    ],
}
