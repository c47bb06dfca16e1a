"""Functions of Values, for use inside a function that `rr.compile` traces."""

from __future__ import annotations

from functools import partial
from typing import Any

from rocroller.api.language import operations, reductions
from rocroller.api.language.terms import tracer_of
from rocroller.api.language.value import Value, lifted
from rocroller.dtypes import DType, bool_, f32
from rocroller.errors import Error


def _apply(op: str, *operands: Any, at_least: DType = bool_) -> Value:
    return lifted(partial(operations.apply, op, at_least=at_least), *operands)


def where(condition: Any, a: Any, b: Any) -> Value:
    """`a` where `condition` is true, else `b`."""
    return lifted(operations.where, condition, a, b)


def maximum(a: Any, b: Any) -> Value:
    """The larger, or NaN if either is."""
    return _apply("maximum", a, b)


def minimum(a: Any, b: Any) -> Value:
    """The smaller, or NaN if either is."""
    return _apply("minimum", a, b)


def exp(x: Any) -> Value:
    """e to the power of `x`."""
    return _apply("exp", x, at_least=f32)


def sqrt(x: Any) -> Value:
    """The square root."""
    return _apply("sqrt", x, at_least=f32)


def tanh(x: Any) -> Value:
    """The hyperbolic tangent."""
    return _apply("tanh", x, at_least=f32)


def relu(x: Any) -> Value:
    """0 where `x` is negative, else `x`."""
    return _apply("relu", x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Value:
    """`negative_slope * x` where `x` is negative, else `x`."""
    return _apply("leaky_relu", x, negative_slope)


def sigmoid(x: Any) -> Value:
    """1 / (1 + exp(-x))."""
    return _apply("sigmoid", x, at_least=f32)


def silu(x: Any) -> Value:
    """x * sigmoid(x)."""
    return _apply("silu", x, at_least=f32)


def gelu(x: Any, approximate: str = "none") -> Value:
    """`x` times the normal distribution function of `x`, or with "tanh" the cheaper formula."""
    op = {"none": "gelu", "tanh": "gelu_tanh"}.get(str(approximate).lower())
    if op is None:
        raise Error(f"approximate cannot be {approximate!r:.40}; give 'none' or 'tanh'")
    return _apply(op, x, at_least=f32)


def softmax(x: Any) -> Value:
    """exp(x), scaled so that each row sums to 1. A row is the last axis."""
    x = _as_float(x)
    # A NaN spoils the sum anyway, so the cheaper maximum that ignores it will do.
    largest = lifted(lambda term: reductions.reduce("fmax", term, -1, keepdims=True), x)
    powers = exp(x - largest)
    return powers * (1 / powers.sum(-1, keepdims=True))


def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-6) -> Value:
    """Each row of `x` over the root of `eps` plus its mean square, times `weight`."""
    x = _as_float(x)
    normed = x * (1 / sqrt((x * x).mean(-1, keepdims=True) + eps))
    return normed if weight is None else normed * weight


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Value:
    """`rms_norm` of each row less its mean, plus `bias`."""
    x = _as_float(x)
    normed = rms_norm(x - x.mean(-1, keepdims=True), weight, eps)
    return normed if bias is None else normed + bias


def _as_float(x: Any) -> Value:
    def converted(term: Any) -> Any:
        tracer_of([term])  # refuses what is no value of a traced function
        return operations.as_float(term)

    return lifted(converted, x)


def random_bits(like: Any, seed: Any) -> Value:
    """32 random bits, as u32, for each element of `like`. Each call gives other bits.

    They depend only on the integer `seed` and the element's position, so a launch is repeatable.
    """
    return lifted(operations.random_bits, like, seed)


def random(like: Any, seed: Any) -> Value:
    """A uniform f32 in [0, 1) for each element of `like`, made from `rr.random_bits`."""
    return (random_bits(like, seed) >> 8).astype(f32) * 2.0**-24
