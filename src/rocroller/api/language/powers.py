"""`base ** exponent` while tracing."""

from __future__ import annotations

from typing import Any

from rocroller.api.language import numbers
from rocroller.api.language.operations import apply, made
from rocroller.api.language.promotion import common_type
from rocroller.api.language.terms import Term
from rocroller.command import Node, node
from rocroller.dtypes import f32, i32
from rocroller.errors import Error

_MAX_POWER = 64


def power(base: Any, exponent: Any) -> Term:
    if all([numbers.on_host(base), numbers.on_host(exponent)]):
        return numbers.compute("pow", base, exponent)
    if isinstance(exponent, Term) and numbers.is_size(exponent):
        exponent = numbers.fixed(exponent)
    if isinstance(exponent, Term) or exponent not in (0.5, *range(1, _MAX_POWER + 1)):
        raise Error(f"a power is 0.5, or a whole constant from 1 to {_MAX_POWER}; use rr.exp")
    if exponent == 0.5:
        return apply("sqrt", base, at_least=f32)

    def raised(x: Node, count: int) -> Node:
        if count == 1:
            return x
        square = node.apply("mul", *[raised(x, count // 2)] * 2)
        return node.apply("mul", square, x) if count % 2 else square

    dtype = common_type([base, exponent], i32)
    if exponent == 1 and dtype.kind == base.dtype.kind:
        return base
    return made(lambda x, _: raised(x, int(exponent)), "pow", dtype, (base, exponent))
