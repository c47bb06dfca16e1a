"""Operators that give each element from the same one of their inputs, or from none."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rocroller.command import Node
from rocroller.dtypes import bool_, f32, i64
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.elements import apply, select
from rocroller.torch.compiler.indexing import Coordinates
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.rules.table import COSTLY, OperatorCall, operand, rule
from rocroller.torch.compiler.sizes import size_of
from rocroller.torch.compiler.values import Compute, LazyTensor, LeftToPyTorch, element_type

_MOST_FACTORS = 8  # of a power that is made of products
UNSET = "empty.memory_format empty_like empty_strided new_empty new_empty_strided"


def _scaled(x: Node, alpha: Any) -> Node:
    return x if isinstance(alpha, int | float) and alpha == 1 else apply("mul", x, alpha)


def _divided(x: Node, y: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return apply("div", x, y)
    if x.dtype is f32 or (rounding_mode == "trunc" and min(*map(elements.bounds, (x, y)))[0] < 0):
        raise LeftToPyTorch("it rounds a quotient")
    return apply("floor_divide", x, y)


def _remainder(x: Node, y: Node) -> Node:
    if x.dtype is f32:
        raise LeftToPyTorch("it takes the remainder of floats")
    return apply("remainder", x, y)


def _power(x: Node, exponent: Any) -> Node:
    if not isinstance(exponent, int | float):
        return apply("power", x, exponent)
    if exponent in range(1, _MOST_FACTORS + 1):
        return elements.combined("mul", [x] * int(exponent))
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    return apply("power", x, exponent)


def _clamped(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    scaled = _scaled(x, beta)
    smooth = apply("div", apply("log1p", apply("exp", scaled)), beta)
    return select(apply("lt", threshold, scaled), x, smooth)


def _gelu(x: Node, approximate: str = "none") -> Node:
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _whole(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: function(x) if x.dtype is f32 else x


def _logical(op: str) -> Callable[..., Node]:
    return lambda *args: apply(op, *(elements.cast(x, bool_) for x in args))


ACTIVATIONS: dict[str, Callable[..., Node]] = {
    "relu": lambda x: apply("maximum", x, 0),
    "leaky_relu": lambda x, slope=0.01: select(apply("lt", 0, x), x, apply("mul", x, slope)),
    **{name: partial(apply, name) for name in ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")},
}
# Names -> how many of the arguments are operands, and the function of them and of the others.
_CHEAP: dict[str, tuple[int, Callable[..., Node]]] = {
    "add.Tensor add.Scalar": (2, lambda x, y, alpha=1: apply("add", x, _scaled(y, alpha))),
    "sub.Tensor sub.Scalar": (2, lambda x, y, alpha=1: apply("sub", x, _scaled(y, alpha))),
    "rsub.Tensor rsub.Scalar": (2, lambda x, y, alpha=1: apply("sub", y, _scaled(x, alpha))),
    "mul.Tensor mul.Scalar": (2, partial(apply, "mul")),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": (2, _divided),
    "floor_divide floor_divide.Scalar": (2, partial(_divided, rounding_mode="floor")),
    "remainder.Tensor remainder.Scalar": (2, _remainder),
    "pow.Tensor_Scalar": (1, _power),
    "reciprocal": (1, partial(apply, "div", 1)),
    "addcmul": (3, lambda x, a, b, value=1: apply("add", x, _scaled(apply("mul", a, b), value))),
    "clamp clamp.Tensor": (3, _clamped),
    "hardtanh": (1, lambda x, low=-1, high=1: apply("minimum", apply("maximum", x, low), high)),
    "maximum clamp_min clamp_min.Tensor": (2, partial(apply, "maximum")),
    "minimum clamp_max clamp_max.Tensor": (2, partial(apply, "minimum")),
    "bitwise_not": (1, partial(apply, "not")),
    **{name: (1, partial(apply, name)) for name in ("neg", "abs", "sqrt", "rsqrt")},
    **{name: (1, ACTIVATIONS[name]) for name in ("relu", "leaky_relu")},
    **{
        f"bitwise_{op}.Tensor bitwise_{op}.Scalar": (2, partial(apply, op))
        for op in ("and", "or", "xor")
    },
}
_COSTLY: dict[str, tuple[int, Callable[..., Node]]] = {
    "gelu": (1, _gelu),
    "log2": (1, partial(apply, "binary_log")),
    "pow.Tensor_Tensor pow.Scalar": (2, partial(apply, "power")),
    "softplus": (1, _softplus),
    **{
        name: (1, partial(apply, name))
        for name in "exp expm1 log log1p sin cos erf tanh sigmoid silu".split()
    },
}
# Those that a last bit can change by much. They take their operands as tensors would hold them.
_ABRUPT: dict[str, tuple[int, Callable[..., Node]]] = {
    **{f"{op}.Tensor {op}.Scalar": (2, partial(apply, op)) for op in ("eq", "ne", "lt", "le")},
    "gt.Tensor gt.Scalar": (2, lambda x, y: apply("lt", y, x)),
    "ge.Tensor ge.Scalar": (2, lambda x, y: apply("le", y, x)),
    "isnan": (1, lambda x: apply("ne", x, x)),
    "isinf": (1, lambda x: apply("eq", apply("abs", elements.cast(x, f32)), math.inf)),
    "floor": (1, _whole(partial(apply, "floor"))),
    "ceil": (1, _whole(lambda x: apply("neg", apply("floor", apply("neg", x))))),
    "round": (1, _whole(partial(apply, "round"))),
    "logical_not": (1, _logical("not")),
    **{f"logical_{op}": (2, _logical(op)) for op in ("and", "or", "xor")},
}


def _by_element(
    count: int,
    function: Callable[..., Node],
    is_exact: bool,
    call: OperatorCall,
    *args: Any,
    **named: Any,
) -> Compute:
    operands, dtype = args[:count], call.dtype
    if is_exact:
        examples = [getattr(x, "example", x) for x in operands]
        common = torch.result_type(*examples) if count > 1 else examples[0].dtype
        dtype = element_type(common)

    def compute(nest: Nest, at: Coordinates) -> Node:
        own = [None if x is None else operand(nest, x, at, dtype, is_exact) for x in operands]
        return function(*own, *args[count:], **named)

    return compute


for _table, _cost in ((_CHEAP, 0), (_COSTLY, COSTLY), (_ABRUPT, 0)):
    for _names, _entry in _table.items():
        rule(_names, cost=_cost)(partial(_by_element, *_entry, _table is _ABRUPT))


@rule("where.self")
def _where(call: OperatorCall, test: LazyTensor, a: Any, b: Any) -> Compute:
    def compute(nest: Nest, at: Coordinates) -> Node:
        choices = (operand(nest, x, at, call.dtype, not isinstance(x, LazyTensor)) for x in (a, b))
        return select(operand(nest, test, at, bool_), *choices)

    return compute


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(call: OperatorCall, x: LazyTensor, mask: LazyTensor, value: Any) -> Compute:
    return _where(call, mask, value, x)


@rule("_to_copy clone lift_fresh_copy prims::convert_element_type")
def converted(call: OperatorCall, x: LazyTensor, *_: Any, **__: Any) -> Compute:
    """A conversion that the model asks for rounds, though other results do not."""
    if x.number is not None:
        return lambda nest, at: operand(nest, x, at, call.dtype, is_exact=True)
    if (x.dtype, x.shape) == (call.result.dtype, call.result.shape):
        call.result.source = x
        return lambda nest, at: nest.element(x, at)
    is_exact = call.dtype.kind != "float"
    return lambda nest, at: elements.rounded(
        operand(nest, x, at, element_type(x.dtype), is_exact), call.dtype
    )


@rule("copy")
def _copy(
    call: OperatorCall, _: LazyTensor, source: LazyTensor, non_blocking: bool = False
) -> Compute:
    return converted(call, source)


@rule("full full_like new_full scalar_tensor fill.Scalar fill.Tensor")
def _filled(call: OperatorCall, *args: Any, **_: Any) -> Compute:
    return lambda nest, at: operand(nest, args[-1], at, call.dtype, is_exact=True)


rule(f"zeros zeros_like new_zeros zero {UNSET}")(lambda call, *_, **__: _filled(call, 0))
rule("ones ones_like new_ones")(lambda call, *_, **__: _filled(call, 1))


@rule("arange arange.start arange.start_step")
def _arange(call: OperatorCall, *bounds: Any, **_: Any) -> Compute:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    dtype = i64 if all(isinstance(x, int | torch.SymInt) for x in (start, step)) else f32
    if dtype is f32 and call.dtype.kind != "float":
        raise LeftToPyTorch("it counts integers by floats")

    def compute(nest: Nest, at: Coordinates) -> Node:
        count = elements.cast(elements.position(at[0], i64), dtype)
        return elements.rounded(apply("add", _scaled(count, step), start), call.dtype)

    return compute


def _triangle(is_upper: bool, call: OperatorCall, x: LazyTensor, diagonal: Any = 0) -> Compute:
    def compute(nest: Nest, at: Coordinates) -> Node:
        edge, column = (elements.position(x, i64) for x in (at[-2] + size_of(diagonal), at[-1]))
        is_kept = apply("le", edge, column) if is_upper else apply("le", column, edge)
        return select(is_kept, nest.element(x, at), 0)

    return compute


rule("triu")(partial(_triangle, True))
rule("tril")(partial(_triangle, False))
