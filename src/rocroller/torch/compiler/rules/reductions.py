"""Operators that combine many elements: sums, extremes, softmax and the norms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rocroller.command import Node
from rocroller.dtypes import bool_, f32, i32
from rocroller.expr import INDEX_MAX
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.dominance import Locality
from rocroller.torch.compiler.elements import apply, cast, select
from rocroller.torch.compiler.indexing import Affine, Coordinates, NotLinear, weighted
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.rules.table import COSTLY, OperatorCall, operand, rule
from rocroller.torch.compiler.sizes import Size, dense_strides, is_small, volume
from rocroller.torch.compiler.values import Compute, LazyTensor, LeftToPyTorch, element_type

MOST_UNROLLED = 8  # terms that are written out, so that they need no row of their own
Term = Callable[[Coordinates], Node]
_reduction = partial(rule, locality=Locality.FAR, cost=COSTLY)


def combined(
    nest: Nest, op: str, extents: Sequence[Size], kept: Sequence[Affine], term: Term
) -> Node:
    """The terms at all coordinates within `extents`, for the element at `kept`."""
    if is_small(volume(extents), MOST_UNROLLED):
        points = itertools.product(*map(range, extents))
        return elements.combined(op, (term(tuple(Affine((), x) for x in at)) for at in points))
    if any(each.lookups or any(x.is_reduced for x in each.variables) for each in kept):
        raise NotLinear  # which a kernel, having one row for each result, cannot nest
    return nest.reduced(op, extents, term)


class _Dims:
    """Those of `x` that are reduced."""

    def __init__(self, x: LazyTensor, dims: Any) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
        self.x, self.dims = x, sorted({dim % x.rank for dim in listed} if x.rank else ())
        self.extents = [x.shape[dim] for dim in self.dims]
        self.count = volume(self.extents)
        if self.count == 0:
            raise LeftToPyTorch("it reduces no elements")

    def over(self, nest: Nest, at: Coordinates, op: str, term: Term) -> Node:
        """`at` may have these dimensions or lack them. `term` gets coordinates in x."""
        kept = [x for dim, x in enumerate(at) if len(at) < self.x.rank or dim not in self.dims]

        def placed(own: Coordinates) -> Node:
            reduced, others = iter(own), iter(kept)
            dims = range(self.x.rank)
            return term(tuple(next(reduced if dim in self.dims else others) for dim in dims))

        return combined(nest, op, self.extents, kept, placed)

    def floats(self, nest: Nest) -> Term:
        return lambda at: cast(nest.element(self.x, at), f32)

    def mean(self, nest: Nest, at: Coordinates, term: Term, correction: Any = 0) -> Node:
        count = apply("maximum", apply("sub", elements.number(self.count, f32), correction), 0)
        total = self.over(nest, at, "add", term)
        if isinstance(self.count, int) and correction == 0:
            return apply("mul", total, 1 / self.count)
        return apply("div", total, count)

    def variance(self, nest: Nest, at: Coordinates, correction: Any = 0) -> Node:
        x = self.floats(nest)
        mean = self.mean(nest, at, x)
        return self.mean(nest, at, lambda own: _square(apply("sub", x(own), mean)), correction)

    def extreme(self, nest: Nest, at: Coordinates, op: str) -> Node:
        return self.over(nest, at, op, lambda own: _short(nest.exact(self.x, own)))

    def position(self, nest: Nest, at: Coordinates, op: str) -> Node:
        """That of the first extreme, or of the first NaN."""
        extreme = self.extreme(nest, at, op)

        def candidate(own: Coordinates) -> Node:
            x = _short(nest.exact(self.x, own))
            flat = weighted((own[dim] for dim in self.dims), dense_strides(self.extents))
            is_it = apply("or", apply("eq", x, extreme), apply("ne", x, x))
            return select(is_it, elements.position(flat, i32), INDEX_MAX)

        return self.over(nest, at, "minimum", candidate)


def _square(x: Node) -> Node:
    return apply("mul", x, x)


def _short(x: Node) -> Node:
    """In a type that a kernel can reduce."""
    if x.dtype.kind == "int" and not elements.fits_i32(x):
        raise LeftToPyTorch("it reduces 64-bit integers")
    return x if x.dtype is f32 else cast(x, i32)


def _as_result(call: OperatorCall, compute: Compute, number: int = 0) -> Compute:
    dtype = element_type(call.results[number].dtype)
    return lambda nest, at: cast(compute(nest, at), dtype.wide)


@_reduction("sum sum.dim_IntList")
def _sum(
    call: OperatorCall, x: LazyTensor, dims: Any = None, keepdim: bool = False, **_: Any
) -> Compute:
    rows = _Dims(x, dims)

    def term(nest: Nest, at: Coordinates) -> Node:
        element = _short(operand(nest, x, at, call.dtype))
        if call.dtype.bits == 64:
            most = rows.count if isinstance(rows.count, int) else INDEX_MAX
            if max(map(abs, elements.bounds(element))) * most > INDEX_MAX:
                raise LeftToPyTorch("its sum may need 64 bits")
        return element

    return _as_result(call, lambda nest, at: rows.over(nest, at, "add", partial(term, nest)))


@_reduction("mean mean.dim")
def _mean(
    call: OperatorCall, x: LazyTensor, dims: Any = None, keepdim: bool = False, **_: Any
) -> Compute:
    rows = _Dims(x, dims)
    return lambda nest, at: rows.mean(nest, at, rows.floats(nest))


@_reduction("var.correction var_mean.correction")
def _variance(
    call: OperatorCall,
    x: LazyTensor,
    dims: Any = None,
    correction: Any = None,
    keepdim: bool = False,
) -> list[Compute]:
    rows = _Dims(x, dims)
    variance: Compute = partial(rows.variance, correction=1 if correction is None else correction)
    return [variance, _mean(call, x, dims)][: len(call.results)]


@_reduction("linalg_vector_norm")
def _norm(
    call: OperatorCall,
    x: LazyTensor,
    order: Any = 2,
    dims: Any = None,
    keepdim: bool = False,
    **_: Any,
) -> Compute:
    if order != 2:
        raise LeftToPyTorch(f"it is a norm of order {order}")
    rows = _Dims(x, dims)

    def compute(nest: Nest, at: Coordinates) -> Node:
        return apply("sqrt", rows.over(nest, at, "add", lambda i: _square(rows.floats(nest)(i))))

    return compute


def _extreme(
    op: str, call: OperatorCall, x: LazyTensor, dims: Any = None, *_: Any
) -> list[Compute]:
    rows = _Dims(x, dims)
    both = partial(rows.extreme, op=op), partial(rows.position, op=op)
    return [_as_result(call, both[number], number) for number in range(len(call.results))]


def _position(op: str, call: OperatorCall, x: LazyTensor, dim: Any = None, *_: Any) -> Compute:
    return _as_result(call, partial(_Dims(x, dim).position, op=op))


def _truth(op: str, call: OperatorCall, x: LazyTensor, dim: Any = None, *_: Any) -> Compute:
    rows = _Dims(x, dim)

    def compute(nest: Nest, at: Coordinates) -> Node:
        return rows.over(nest, at, op, lambda own: cast(cast(nest.exact(x, own), bool_), i32))

    return _as_result(call, compute)


for _name, _op, _quantifier in (("max", "maximum", "any"), ("min", "minimum", "all")):
    _reduction(f"{_name} {_name}.dim a{_name}")(partial(_extreme, _op))
    _reduction(f"arg{_name}")(partial(_position, _op))
    _reduction(f"{_quantifier} {_quantifier}.dim")(partial(_truth, _op))


def _softmax(kind: str, call: OperatorCall, x: LazyTensor, dim: int, *_: Any) -> Compute:
    rows = _Dims(x, dim)

    def compute(nest: Nest, at: Coordinates) -> Node:
        element = rows.floats(nest)
        top = rows.over(nest, at, "maximum", element)
        total = rows.over(
            nest, at, "add", lambda own: apply("exp", apply("sub", element(own), top))
        )
        shifted = apply("sub", element(at), top)
        if kind == "_log_softmax":
            return apply("sub", shifted, apply("log", total))
        share = apply("mul", apply("exp", shifted), apply("div", 1, total))
        return select(apply("eq", top, -math.inf), 0, share) if kind == "_safe_softmax" else share

    return compute


for _name in ("_softmax", "_log_softmax", "_safe_softmax"):
    _reduction(_name)(partial(_softmax, _name))


@_reduction("native_layer_norm")
def _layer_norm(
    call: OperatorCall, x: LazyTensor, shape: Sequence[Any], weight: Any, bias: Any, eps: float
) -> list[Compute]:
    rows = _Dims(x, range(-len(shape), 0))

    def mean(nest: Nest, at: Coordinates) -> Node:
        return rows.mean(nest, at, rows.floats(nest))

    def inverse(nest: Nest, at: Coordinates) -> Node:
        return apply("rsqrt", apply("add", rows.variance(nest, at), eps))

    def normed(nest: Nest, at: Coordinates) -> Node:
        centred = apply("sub", rows.floats(nest)(at), mean(nest, at))
        return _affine(nest, at, apply("mul", centred, inverse(nest, at)), weight, bias)

    return [normed, mean, inverse]


@_reduction("_fused_rms_norm")
def _rms_norm(
    call: OperatorCall, x: LazyTensor, shape: Sequence[Any], weight: Any, eps: float | None
) -> list[Compute]:
    rows = _Dims(x, range(-len(shape), 0))
    small = torch.finfo(torch.float32).eps if eps is None else eps

    def inverse(nest: Nest, at: Coordinates) -> Node:
        squares = rows.mean(nest, at, lambda own: _square(rows.floats(nest)(own)))
        return apply("rsqrt", apply("add", squares, small))

    def normed(nest: Nest, at: Coordinates) -> Node:
        return _affine(nest, at, apply("mul", rows.floats(nest)(at), inverse(nest, at)), weight)

    return [normed, inverse]


def _affine(nest: Nest, at: Coordinates, x: Node, weight: Any, bias: Any = None) -> Node:
    for op, tensor in (("mul", weight), ("add", bias)):
        x = x if tensor is None else apply(op, x, operand(nest, tensor, at, f32))
    return x
