"""The methods of PyTorch's tensors and NumPy's arrays, on Values. This needs no PyTorch."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rocroller import dtypes
from rocroller.api.language import axes, derived, functions, spelling, statistics
from rocroller.api.language.derived import as_type
from rocroller.api.language.functions import where
from rocroller.api.language.value import Value
from rocroller.dtypes import i64
from rocroller.errors import Error, NotOfferedError


class Extremes(NamedTuple):
    """What PyTorch's `max` and `min` give along an axis."""

    values: Value
    indices: Value


def bound(x: Value, name: str) -> Callable[..., Any]:
    if name not in _METHODS:
        raise NotOfferedError(f"a kernel has no .{name}; {spelling.SPLIT_HERE}")
    return partial(spelling.call, f".{name}", _METHODS[name], x)


def _to(x: Value, dtype: Any = None, non_blocking: bool = False, copy: bool = False) -> Value:
    """Nothing waits in a kernel, so `non_blocking` holds either way."""
    if type(dtype).__name__ == "device" or str(dtype).startswith(("cpu", "cuda")):
        raise Error("a kernel cannot move an array to a device; do that before or after the call")
    dtype = dtypes.dtype(dtype.dtype if isinstance(dtype, Value) else dtype or x.dtype)
    if dtype is i64 and x.dtype is not i64:
        raise Error(
            "a kernel cannot make 64-bit integers; use .int(), which serves as an index too"
        )
    result = x if dtype is i64 else x.astype(dtype)
    is_same_tensor = dtype is x.dtype and not copy
    return Value(result._term, x._memory if is_same_tensor else None)


def _converting(dtype: str) -> Callable[[Value], Value]:
    return lambda x: _to(x, dtypes.dtype(dtype))


def _scaled(other: Any, alpha: Any) -> Any:
    return other if type(alpha) is int and alpha == 1 else other * alpha


def _divide(x: Any, other: Any, *, rounding_mode: Any = None) -> Value:
    if rounding_mode not in (None, "floor"):
        raise Error(f"a kernel has no rounding_mode {rounding_mode!r:.40}; give 'floor' or None")
    return x // other if rounding_mode else derived.divide(x, other)


def _extreme(
    of_two: Callable[..., Value], of_rows: Callable[..., Value], place: Callable[..., Value]
) -> Callable[..., Any]:
    def extreme(x: Value, dim: Any = None, keepdim: Any = False, *, other: Any = None) -> Any:
        if other is not None or (isinstance(dim, Value) and not dim._held.formula):
            return of_two(x, dim if other is None else other)
        values = of_rows(x, dim, keepdim)
        return values if dim is None else Extremes(values, place(x, dim, keepdim))

    return extreme


def _variance(
    x: Value, dim: Any = None, unbiased: Any = None, keepdim: Any = False, *, correction: Any = None
) -> Value:
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    return statistics.variance(x, dim, keepdim, correction)


def _deviation(
    x: Value, dim: Any = None, unbiased: Any = None, keepdim: Any = False, *, correction: Any = None
) -> Value:
    return functions.sqrt(_variance(x, dim, unbiased, keepdim, correction=correction))


def _norm(
    x: Value, p: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None
) -> Value:
    is_default = p is None or (isinstance(p, str) and p == "fro")
    return statistics.norm(as_type(x, dtype), 2 if is_default else p, dim, keepdim)


def _t(x: Value) -> Value:
    if x.ndim > 2:
        raise Error(f".t() takes at most 2 axes, not {x.ndim}; use .mT")
    return x.T


def _permute(x: Value, *order: Any, dims: Any = None) -> Value:
    is_listed = len(order) == 1 and isinstance(order[0], list | tuple)
    return axes.permute(x, dims or (order[0] if is_listed else order))


def _split(x: Value, sizes: Any, dim: Any = 0) -> tuple[Value, ...]:
    extent = x.shape[axes.axis_of(dim, x.ndim)]
    if isinstance(sizes, list | tuple):
        if sum(sizes) != extent or any(size < 0 for size in sizes):
            raise Error(f"the sizes {list(sizes)} do not sum to {extent}; give each part's size")
        return axes.cut(x, dim, list(itertools.accumulate(sizes[:-1])))
    if sizes < 1:
        raise Error(f"a part cannot have {sizes} elements; give 1 or more")
    count = operator.index((extent + sizes - 1) // sizes)
    return axes.cut(x, dim, [sizes * part for part in range(1, count)])


def _chunk(x: Value, chunks: int, dim: Any = 0) -> tuple[Value, ...]:
    if chunks < 1:
        raise Error(f"there cannot be {chunks} chunks; give 1 or more")
    return _split(x, (x.shape[axes.axis_of(dim, x.ndim)] + chunks - 1) // chunks, dim)


def _gather(x: Value, dim: Any, index: Value) -> Value:
    """Where the shapes differ, PyTorch would crop `x`, and `take_along` broadcast."""
    axis = axes.axis_of(dim, x.ndim)
    others = [(*each.shape[:axis], *each.shape[axis + 1 :]) for each in (x, index)]
    if others[0] != others[1]:
        raise Error(f"gather needs {index.shape} and {x.shape} to differ only in dim; slice first")
    return as_type(axes.take_along(x, index, dim), x.dtype)


def _lerp(x: Value, end: Value, weight: Any) -> Value:
    """From the nearer end, so that both ends are exact."""
    span = end - x
    return where(abs(weight) < 0.5, x + weight * span, end - span * (1 - weight))


def _unbind(x: Value, dim: Any = 0) -> tuple[Value, ...]:
    return tuple(axes.along(x, dim, each) for each in range(x.shape[axes.axis_of(dim, x.ndim)]))


# With PyTorch's meaning. Most are also functions of `torch`.
OF_TENSORS: dict[str, Callable[..., Any]] = {
    **derived.SHARED,
    **{name: getattr(functions, name) for name in "rsqrt erf sigmoid relu round".split()},
    "add": lambda x, other, *, alpha=1: derived.add(x, _scaled(other, alpha)),
    "sub": lambda x, other, *, alpha=1: derived.subtract(x, _scaled(other, alpha)),
    "div": _divide,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1, value) * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1, value) / tensor2,
    "lerp": _lerp,
    "nan_to_num": derived.nan_to_num,
    "pow": lambda x, exponent: derived.power(x, exponent),
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: where(x == x, derived.sign(x), False),
    "eq": derived.equal,
    "clamp": functions.clip,
    "clamp_min": lambda x, low: functions.maximum(x, low),
    "clamp_max": lambda x, high: functions.minimum(x, high),
    "where": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: as_type(where(mask, value, x), x.dtype),
    "to": _to,
    "type_as": lambda x, other: _to(x, other),
    **{name: _converting(name) for name in ("float", "double", "half", "bfloat16", "bool")},
    **{
        name: _converting(f"int{bits}") for name, bits in (("short", 16), ("int", 32), ("long", 64))
    },
    "is_floating_point": lambda x: x.dtype.kind == "float",
    "clone": lambda x: +x,
    **dict.fromkeys(("contiguous", "detach"), lambda x: x),
    "sum": statistics.total,
    "mean": statistics.mean,
    "max": _extreme(functions.maximum, statistics.amax, statistics.argmax),
    "min": _extreme(functions.minimum, statistics.amin, statistics.argmin),
    **{
        name: getattr(statistics, name)
        for name in "amax amin argmax argmin softmax log_softmax logsumexp".split()
    },
    "any": statistics.any_of,
    "all": statistics.all_of,
    "var": _variance,
    "std": _deviation,
    "norm": _norm,
    "dim": lambda x: x.ndim,
    "numel": lambda x: +x.size,
    "t": _t,
    "transpose": lambda x, dim0, dim1: x.swapaxes(dim0, dim1),
    "permute": _permute,
    "unsqueeze": axes.unsqueeze,
    "squeeze": axes.squeeze,
    "expand_as": lambda x, other: as_type(derived.broadcast_like(x, other), x.dtype),
    "split": _split,
    "chunk": _chunk,
    "select": lambda x, dim, index: axes.along(x, dim, index),
    "index_select": lambda x, dim, index: axes.along(x, dim, index),
    "gather": _gather,
    "take_along_dim": lambda x, indices, dim: as_type(axes.take_along(x, indices, dim), x.dtype),
    "unbind": _unbind,
    "flip": lambda x, dims, *more: axes.flip(x, (dims, *more) if more else dims),
    "roll": lambda x, shifts, dims: axes.roll(x, shifts, dims),
}
_SAME_AS = {
    "mul": "multiply",
    "subtract": "sub",
    "divide": "div",
    "neg": "negative",
    "absolute": "abs",
    "clip": "clamp",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
    "mm": "matmul",
    "bmm": "matmul",
    "type": "type_as",
    "swapaxes": "transpose",
    "ndimension": "dim",
}
OF_TENSORS |= {name: OF_TENSORS[same] for name, same in _SAME_AS.items()}


def _of_either_library(name: str) -> Callable[..., Value]:
    """By default, NumPy's `var` and `std` divide by n and PyTorch's by n - 1."""

    def method(x: Value, *args: Any, **options: Any) -> Value:
        if "ddof" in options and len(args) < 2:
            options["correction"] = options.pop("ddof")
        elif not {"dim", "keepdim", "correction", "unbiased"} & set(options):
            raise Error(
                f".{name} divides by n in NumPy and by n - 1 in PyTorch; give ddof= or correction="
            )
        return spelling.call(f".{name}", OF_TENSORS[name], x, *args, **options)

    return method


def _transpose(x: Value, *order: Any, dim0: Any = None, dim1: Any = None) -> Value:
    """NumPy's takes the order of all axes, and PyTorch's two axes to swap."""
    pair = (*order, *(dim for dim in (dim0, dim1) if dim is not None))
    if len(pair) != 2:
        return _permute(x, *order) if order else x.T
    if len(order) == x.ndim == 2 and [axes.axis_of(dim, 2) for dim in order] == [0, 1]:
        raise Error(f".transpose{order} swaps a matrix's axes in PyTorch and not in NumPy; use .T")
    return x.swapaxes(*pair)


def _new_scalar(value: int) -> Callable[..., Value]:
    """FlexAttention's `and_masks` and `or_masks` start from one."""

    def method(x: Value, size: Any, *, dtype: Any = None) -> Value:
        if x.ndim or size not in ((), []):
            raise Error("a kernel makes no new array; use ones_like or zeros_like")
        return derived.full_like(x, value, dtype=dtype)

    return method


_METHODS = OF_TENSORS | {
    "new_zeros": _new_scalar(0),
    "new_ones": _new_scalar(1),
    "var": _of_either_library("var"),
    "std": _of_either_library("std"),
    "transpose": _transpose,
    "copy": OF_TENSORS["clone"],
}
