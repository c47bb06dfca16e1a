"""The language's functions. They are traced on Values, and just computed on arrays and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from rocroller.api.language import eager, operations, reductions, views
from rocroller.api.language.promotion import number_type
from rocroller.api.language.value import Value, lifted
from rocroller.api.specs import axis_number
from rocroller.dtypes import DType, bool_, f32, i32
from rocroller.errors import Error


def _is_traced(*operands: Any) -> bool:
    return any(isinstance(x, Value) for x in operands)


def _apply(op: str, *operands: Any, at_least: DType = bool_) -> Any:
    if not _is_traced(*operands):
        return eager.compute(op, operands, at_least)
    return lifted(partial(operations.apply, op, at_least=at_least), *operands)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` is true, else `b`."""
    if not _is_traced(condition, a, b):
        return eager.compute("where", (a, b), tests=[condition])
    return lifted(operations.where, condition, a, b)


def maximum(a: Any, b: Any) -> Any:
    """The larger, or NaN if either is."""
    return _apply("maximum", a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller, or NaN if either is."""
    return _apply("minimum", a, b)


def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    """`x`, raised to `low` and then lowered to `high`. Either may be None. NaN stays NaN."""
    if high is None:
        return maximum(x, x if low is None else low)
    if low is None:
        return minimum(x, high)
    if not _is_traced(x, low, high):
        return eager.compute("clip", (x, low, high))
    return minimum(maximum(x, low), high)


def round(x: Any) -> Any:
    """The nearest whole number, and in a tie the even one. The type stays."""
    if getattr(x, "dtype", None) == bool_:  # as in NumPy
        x = as_floats(x)
    return _to_whole("round", x)


def floor(x: Any) -> Any:
    """The largest whole number that is not above `x`. The type stays."""
    return _to_whole("floor", x)


def _to_whole(op: str, x: Any) -> Any:
    return lifted(partial(operations.to_whole, op), x) if _is_traced(x) else eager.compute(op, [x])


def exp(x: Any) -> Any:
    """e to the power of `x`."""
    return _apply("exp", x, at_least=f32)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _apply("log", x, at_least=f32)


def sqrt(x: Any) -> Any:
    """The square root."""
    return _apply("sqrt", x, at_least=f32)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return _apply("rsqrt", x, at_least=f32)


def sin(x: Any) -> Any:
    """The sine of an angle in radians, however large."""
    return _apply("sin", x, at_least=f32)


def cos(x: Any) -> Any:
    """The cosine of an angle in radians, however large."""
    return _apply("cos", x, at_least=f32)


def erf(x: Any) -> Any:
    """The error function."""
    return _apply("erf", x, at_least=f32)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _apply("tanh", x, at_least=f32)


def relu(x: Any) -> Any:
    """0 where `x` is negative, else `x`."""
    return _apply("relu", x, at_least=i32)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """`negative_slope * x` where `x` is negative, else `x`."""
    return _apply("leaky_relu", x, negative_slope, at_least=i32)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return _apply("sigmoid", x, at_least=f32)


def silu(x: Any) -> Any:
    """x * sigmoid(x)."""
    return _apply("silu", x, at_least=f32)


def gelu(x: Any, approximate: str = "none") -> Any:
    """`x` times the normal distribution function of `x`, or with "tanh" the cheaper formula."""
    op = {"none": "gelu", "tanh": "gelu_tanh"}.get(str(approximate).lower())
    if op is None:
        raise Error(f"approximate cannot be {approximate!r:.40}; give 'none' or 'tanh'")
    return _apply(op, x, at_least=f32)


def softmax(x: Any) -> Any:
    """exp(x), scaled so that each row sums to 1. A row is the last axis."""
    if not _is_traced(x):
        return eager.compute("softmax", [_rows(x)])
    powers = exp(less_largest(x))
    return powers * (1 / powers.sum(-1, keepdims=True))


def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-6) -> Any:
    """Each row of `x` over the root of `eps` plus its mean square, times `weight`."""
    x = _rows(x)
    if not _is_traced(x, weight, eps):
        return eager.compute("rms_norm", (x, eps), optional=[weight])
    normed = x * (1 / sqrt((x * x).mean(-1, keepdims=True) + eps))
    return normed if weight is None else normed * weight


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    """`rms_norm` of each row less its mean, plus `bias`."""
    x = _rows(x)
    if not _is_traced(x, weight, bias, eps):
        return eager.compute("layer_norm", (x, eps), optional=[weight, bias])
    normed = rms_norm(x - x.mean(-1, keepdims=True), weight, eps)
    return normed if bias is None else normed + bias


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """The arrays, one after another along an axis."""
    if not isinstance(arrays, list | tuple) or not all(
        getattr(x, "ndim", 0) for x in arrays or [0]
    ):
        raise Error("concatenate takes a list of one or more arrays, each with an axis")
    axis = axis_number(axis)
    if not _is_traced(*arrays):
        return eager.concatenate(arrays, axis)
    for outsider in (x for x in arrays if not _is_traced(x)):
        number_type(outsider)  # refuses it
    return lifted(lambda *terms: views.concatenate(terms, axis), *arrays)


def less_largest(x: Value) -> Value:
    """Each row less its maximum, so that no `exp` of it overflows."""
    x = as_floats(x)
    # A NaN spoils the sum anyway, so the cheaper maximum that ignores it will do.
    return x - lifted(lambda term: reductions.reduce("fmax", term, -1, keepdims=True), x)


def as_floats(x: Any) -> Any:
    """Itself, or an integer as the float that arithmetic with one would make of it."""
    return lifted(operations.as_float, x) if _is_traced(x) else eager.as_floats(x)


def _rows(x: Any) -> Any:
    if not _is_traced(x) and not getattr(x, "ndim", 0):
        raise Error("this takes rows: an array, or an argument of a function passed to rr.compile")
    return as_floats(x)


def random_bits(like: Any, seed: Any) -> Value:
    """32 random bits, as u32, for each element of `like`. Each call gives other bits.

    They depend only on the integer `seed` and the element's position, so a launch is repeatable.
    """
    if not _is_traced(like, seed):
        raise Error(
            "random numbers follow a kernel's layout; draw them in a function for rr.compile"
        )
    return lifted(operations.random_bits, like, seed)


def random(like: Any, seed: Any) -> Value:
    """A uniform f32 in [0, 1) for each element of `like`, made from `rr.random_bits`."""
    return (random_bits(like, seed) >> 8).astype(f32) * 2.0**-24
