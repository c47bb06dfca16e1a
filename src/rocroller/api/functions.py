"""Functions of Values, for use inside a function that `rr.compile` traces."""

from __future__ import annotations

from typing import Any

from rocroller.api.value import Value, apply, as_node, combined, common_type, random_bits
from rocroller.command import node
from rocroller.dtypes import bool_, f32
from rocroller.errors import Error


def where(condition: Any, a: Any, b: Any) -> Value:
    """`a` where `condition` is true, else `b`."""
    common_type([condition])
    dtype = common_type([a, b])
    if dtype is bool_:
        return where(condition, a * 1, b * 1) != 0
    chosen = node.select(as_node(condition, bool_), *(as_node(x, dtype.wide) for x in (a, b)))
    return combined(chosen, dtype, condition, a, b)


def maximum(a: Any, b: Any) -> Value:
    """The larger, or NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Any, b: Any) -> Value:
    """The smaller, or NaN if either is."""
    return apply("minimum", a, b)


def exp(x: Any) -> Value:
    """e to the power of `x`."""
    return apply("exp", x, at_least=f32)


def sqrt(x: Any) -> Value:
    """The square root."""
    return apply("sqrt", x, at_least=f32)


def tanh(x: Any) -> Value:
    """The hyperbolic tangent."""
    return apply("tanh", x, at_least=f32)


def relu(x: Any) -> Value:
    """0 where `x` is negative, else `x`."""
    return where(apply("lt", x, 0), 0, x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Value:
    """`negative_slope * x` where `x` is negative, else `x`."""
    return where(apply("lt", x, 0), apply("mul", x, negative_slope), x)


def sigmoid(x: Any) -> Value:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", x, at_least=f32)


def silu(x: Any) -> Value:
    """x * sigmoid(x)."""
    return apply("silu", x, at_least=f32)


def gelu(x: Any, approximate: str = "none") -> Value:
    """`x` times the normal distribution function of `x`, or with "tanh" the cheaper formula."""
    op = {"none": "gelu", "tanh": "gelu_tanh"}.get(str(approximate).lower())
    if op is None:
        raise Error(f"approximate cannot be {approximate!r:.40}; give 'none' or 'tanh'")
    return apply(op, x, at_least=f32)


def random(like: Any, seed: Any) -> Value:
    """A uniform f32 in [0, 1) for each element of `like`, made from `rr.random_bits`."""
    return (random_bits(like, seed) >> 8).astype(f32) * 2.0**-24
