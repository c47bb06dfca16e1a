"""NumPy's ufuncs and functions on Values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rocroller.api.language import axes, derived, functions, spelling, statistics
from rocroller.api.language.value import Value
from rocroller.errors import Error


def call(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """`function` is a function, a ufunc, or a ufunc's method such as `np.add.reduce`."""
    owner = getattr(function, "__self__", None)
    name = (
        f"{owner.__name__}.{function.__name__}"
        if isinstance(owner, np.ufunc)
        else function.__name__
    )
    shown = f"np.{name}" if hasattr(np, name.partition(".")[0]) else name
    return spelling.dispatch(shown, function, _FUNCTIONS.get(function), args, options)


def _variance(x: Value, dim: Any = None, *, ddof: Any = 0, keepdim: Any = False) -> Value:
    return statistics.variance(x, dim, keepdim, ddof)


def _deviation(x: Value, dim: Any = None, *, ddof: Any = 0, keepdim: Any = False) -> Value:
    return functions.sqrt(statistics.variance(x, dim, keepdim, ddof))


def _norm(x: Value, ord: Any = None, dim: Any = None, keepdim: Any = False) -> Value:
    return statistics.norm(x, 2 if ord is None else ord, dim, keepdim)


def _reciprocal(x: Value) -> Value:
    if x.dtype.kind != "float":
        raise Error("np.reciprocal of an integer is an integer; write 1 / x or 1 // x")
    return 1 / x


def _squeeze(x: Value, dim: Any = None) -> Value:
    result = axes.squeeze(x, dim)
    if dim is not None and x.ndim - result.ndim != np.size(dim):
        raise Error(f"np.squeeze cannot remove axis {dim} of the shape {x.shape}; it is not 1")
    return result


def _split(x: Value, sizes: Any, dim: Any = 0) -> list[Value]:
    if isinstance(sizes, list | tuple):
        return list(axes.cut(x, dim, sizes))
    count, extent = operator.index(sizes), x.shape[axes.axis_of(dim, x.ndim)]
    if count < 1 or extent % count != 0:
        raise Error(f"{extent} elements do not make {count} equal parts; give the places to cut at")
    return list(axes.cut(x, dim, [extent // count * part for part in range(1, count)]))


def _take(x: Value, indices: Any, dim: Any = None) -> Value:
    if dim is None and x.ndim != 1:
        raise Error("np.take would flatten the array, which a kernel cannot; give axis=0")
    return axes.along(x, dim or 0, indices)


_BY_NAME: dict[str, Callable[..., Any]] = {
    **derived.SHARED,
    **derived.FILLED,
    "add": derived.add,
    "subtract": derived.subtract,
    "power": derived.power,
    "equal": derived.equal,
    "reciprocal": _reciprocal,
    "sign": derived.sign,
    "fabs": lambda x: abs(functions.as_floats(x)),
    "rint": lambda x: functions.round(functions.as_floats(x)),
    **dict.fromkeys(("round", "around"), functions.round),
    "where": functions.where,
    "clip": functions.clip,
    "astype": lambda x, dtype: x.astype(dtype),
    "copy": lambda x: +x,
    "sum": statistics.total,
    "mean": statistics.mean,
    **dict.fromkeys(("max", "amax"), statistics.amax),
    **dict.fromkeys(("min", "amin"), statistics.amin),
    "argmax": statistics.argmax,
    "argmin": statistics.argmin,
    "any": statistics.any_of,
    "all": statistics.all_of,
    "var": _variance,
    "std": _deviation,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "size": lambda x, dim=None: +x.size if dim is None else x.size(dim),
    "swapaxes": lambda x, axis1, axis2: x.swapaxes(axis1, axis2),
    "transpose": lambda x, axes=None: x.T if axes is None else x.permute(axes),
    "matrix_transpose": lambda x: x.mT,
    "expand_dims": axes.unsqueeze,
    "squeeze": _squeeze,
    "concatenate": lambda arrays, dim=0: functions.concatenate(arrays, dim),
    "stack": axes.stack,
    "flip": axes.flip,
    "roll": axes.roll,
    "nan_to_num": lambda x, *, nan=None, posinf=None, neginf=None: derived.nan_to_num(
        x, nan, posinf, neginf
    ),
    "split": _split,
    "take": _take,
    "take_along_axis": axes.take_along,
}
_FUNCTIONS = {getattr(np, name): function for name, function in _BY_NAME.items()}
_FUNCTIONS[np.linalg.norm] = _norm
