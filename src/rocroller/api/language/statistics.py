"""Functions of a Value's rows that have only NumPy's and PyTorch's names, and none of ours."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.api.language import functions, reductions, views
from rocroller.api.language.derived import as_type
from rocroller.api.language.functions import as_floats, where
from rocroller.api.language.value import Value, lifted
from rocroller.dtypes import bool_
from rocroller.errors import Error


def total(x: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    return as_type(_reduced(reductions.total, as_type(x, dtype), dim, keepdim), dtype)


def mean(x: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    return as_type(_reduced(reductions.mean, as_type(x, dtype), dim, keepdim), dtype)


def amax(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
    return _reduced(lambda *args: reductions.extreme("maximum", *args), x, dim, keepdim)


def amin(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
    return _reduced(lambda *args: reductions.extreme("minimum", *args), x, dim, keepdim)


def argmax(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
    return _first_place(x, amax(x, dim, keepdim=True), keepdim)


def argmin(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
    return _first_place(x, amin(x, dim, keepdim=True), keepdim)


def any_of(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
    return total(x.astype(bool_), dim, keepdim) != 0


def all_of(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
    return total(~x.astype(bool_), dim, keepdim) == 0


def variance(x: Value, dim: Any, keepdim: Any, correction: Any) -> Value:
    x = as_floats(x)
    deviation, freedom = x - mean(x, dim, keepdim=True), x.shape[-1] - correction
    at_least_0 = (freedom + abs(freedom)) / 2  # the host has no maximum
    return total(deviation * deviation, dim, keepdim) / at_least_0


def norm(x: Value, order: Any, dim: Any, keepdim: Any) -> Value:
    if isinstance(order, Value | str):
        raise Error(f"the order of a norm cannot be {order!r:.40}; give a constant, such as 2")
    size = abs(as_floats(x))
    if order in (math.inf, -math.inf):
        return (amax if order > 0 else amin)(size, dim, keepdim)
    if order == 0:
        return total(size != 0, dim, keepdim).astype(size.dtype)
    return total(size**order, dim, keepdim) ** (1 / order)


def softmax(x: Value, dim: Any, dtype: Any = None) -> Value:
    _check_last(x, dim)
    return functions.softmax(as_type(x, dtype))


def log_softmax(x: Value, dim: Any, dtype: Any = None) -> Value:
    _check_last(x, dim)
    lowered = functions.less_largest(as_type(x, dtype))
    return lowered - functions.log(total(functions.exp(lowered), -1, keepdim=True))


def logsumexp(x: Value, dim: Any, keepdim: Any = False) -> Value:
    x = as_floats(x)

    def shift(keepdim: Any) -> Value:
        largest = _reduced(lambda *args: reductions.reduce("fmax", *args), x, dim, keepdim)
        return where(abs(largest) < math.inf, largest, 0)

    return functions.log(total(functions.exp(x - shift(True)), dim, keepdim)) + shift(keepdim)


def _first_place(x: Value, extreme: Value, keepdim: Any) -> Value:
    """A row's first NaN counts as its largest and its smallest."""
    is_it = (x == extreme) | (x != x)
    return amin(where(is_it, lifted(views.positions, x), 2**31 - 1), -1, keepdim)


def _check_last(x: Value, dim: Any) -> None:
    _reduced(reductions.total, x, dim, False)


def _reduced(reduction: Callable[..., Any], x: Value, dim: Any, keepdim: Any) -> Value:
    # By position, the libraries take different options here.
    if isinstance(dim, bool) or not isinstance(keepdim, bool | np.bool_ | int):
        raise Error("a reduction takes an axis, and then keepdim; give any other option by name")
    return Value(reduction(x._term, tuple(dim) if isinstance(dim, list) else dim, bool(keepdim)))
