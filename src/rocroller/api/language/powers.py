"""`base ** exponent` while tracing."""

from __future__ import annotations

import math
from typing import Any

from rocroller.api.language import numbers
from rocroller.api.language.operations import apply, made
from rocroller.api.language.promotion import common_type
from rocroller.api.language.terms import Term
from rocroller.command import Node, node
from rocroller.command.expand import call
from rocroller.command.shorthand import add, choose, mul, op
from rocroller.dtypes import DType, f32, i32
from rocroller.errors import Error

_MAX_PRODUCTS = 64  # the error of a power that is made of products grows with its exponent


def power(base: Any, exponent: Any) -> Term:
    if all([numbers.on_host(base), numbers.on_host(exponent)]):
        return numbers.compute("pow", base, exponent)
    if isinstance(exponent, Term) and numbers.is_size(exponent):
        exponent = numbers.fixed(exponent)
    dtype = common_type([base, exponent], i32)
    if dtype.kind != "float":
        return _of_integers(base, exponent, dtype)
    if isinstance(exponent, Term):
        return apply("power", base, exponent)
    if exponent == 0.5:
        return apply("sqrt", base, at_least=f32)
    if exponent == -0.5:
        return made(lambda x, _: _inverse_root(x), "pow", dtype, (base, exponent))
    if exponent in range(-_MAX_PRODUCTS, _MAX_PRODUCTS + 1):
        return _by_products(base, exponent, dtype)
    return apply("power", base, exponent)


def _of_integers(base: Any, exponent: Any, dtype: DType) -> Term:
    if not isinstance(exponent, Term):
        if exponent < 0:
            raise Error(f"an integer has no power of {exponent}, as in NumPy; write {exponent}.0")
        return _by_products(base, exponent, dtype)
    if not isinstance(base, Term) and base == 2:
        return apply("shl", type(base)(1), exponent)
    return made(_by_exponents_bits, "pow", dtype, (base, exponent))


def _by_products(base: Term, exponent: Any, dtype: DType) -> Term:
    if exponent == 1 and dtype.kind == base.dtype.kind:
        return base
    return made(lambda x, _: _raised(x, int(exponent)), "pow", dtype, (base, exponent))


def _raised(x: Node, count: int) -> Node:
    if count < 0:
        return op("div", 1, _raised(x, -count))
    if count == 0:  # x still gives the result its shape
        return choose(op("eq", x, x), node.constant(1, x.dtype), 1)
    if count == 1:
        return x
    square = mul(*[_raised(x, count // 2)] * 2)
    return mul(square, x) if count % 2 else square


def _inverse_root(x: Node) -> Node:
    """Unlike `rsqrt`, a power takes -0 for 0, and -∞ for ∞."""
    return call("rsqrt", choose(op("eq", x, -math.inf), math.inf, add(x, 0)))


def _by_exponents_bits(x: Node, y: Node) -> Node:
    """A negative exponent gives the true power, truncated."""
    result, square = node.constant(1, x.dtype), x
    for bit in range(32):
        is_clear = op("eq", op("and", op("shr", y, bit), 1), 0)
        result, square = node.select(is_clear, result, mul(result, square)), mul(square, square)
    is_fraction = op("and", op("lt", y, 0), op("ne", op("abs", x), 1))
    return choose(is_fraction, 0, result)
