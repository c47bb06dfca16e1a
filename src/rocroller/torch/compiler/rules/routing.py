"""The operators with which a mixture of experts routes its tokens: topk, sort, histc and cumsum."""

from __future__ import annotations

from typing import Any

import torch

from rocroller.command import Node, Tensor, node
from rocroller.dtypes import f32, i32, i64
from rocroller.expr import INDEX_MAX
from rocroller.kernels.sorting import Sorting, chunk_count
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.dominance import Locality
from rocroller.torch.compiler.elements import apply, cast, select
from rocroller.torch.compiler.indexing import Affine, Coordinates, Lookup
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.rules.reductions import combined
from rocroller.torch.compiler.rules.table import COSTLY, OperatorCall, rule
from rocroller.torch.compiler.sizes import Size, dense_strides, is_small
from rocroller.torch.compiler.steps import Along, StepBuilder
from rocroller.torch.compiler.values import (
    Address,
    Compute,
    LazyTensor,
    LeftToPyTorch,
    Strided,
    TensorStorage,
)

_MOST_EXPERTS = 512  # each is compared with every other
_USUAL_CHUNKS = 16  # of a sort whose length is not known


@rule("topk", Locality.MEMORY)
def _top(
    call: OperatorCall, x: LazyTensor, k: Any, dim: int = -1, largest: bool = True, *_: Any
) -> list[Compute | None]:
    """An element's place is the number of those that come before it."""
    is_last = x.rank and dim % x.rank == x.rank - 1
    if not (is_last and is_small(x.shape[-1], _MOST_EXPERTS) and x.dtype.is_floating_point):
        raise LeftToPyTorch(f"it is not along a row of at most {_MOST_EXPERTS} floats")
    if 0 in call.result.shape:
        raise LeftToPyTorch("it chooses nothing")
    width, values = x.shape[-1], call.result.storage().whole
    positions = _integers(call.result.shape, width - 1)

    def stores(nest: Nest) -> list[tuple[Address, Node]]:
        at = nest.over(x.shape)
        own, number = nest.exact(x, at), elements.position(at[-1], i32)

        def is_before(other: Coordinates) -> Node:
            keys = _in_order(nest.exact(x, (*at[:-1], *other))), _in_order(own)
            is_earlier = apply("lt", elements.position(other[0], i32), number)
            wins_tie = apply("and", apply("eq", *keys), is_earlier)
            wins = apply("lt", *reversed(keys)) if largest else apply("lt", *keys)
            return cast(apply("or", wins, wins_tie), i32)

        rank = combined(nest, "add", [width], at, is_before)
        place = (*at[:-1], Affine(((Lookup(rank, call.result.shape[-1]), 1),)))
        return [(values.address(place), own), (positions.address(place), number)]

    call.storer.write(stores, last="topk")
    call.result.stored = values
    return [None, _widened(positions)]


@rule("sort sort.stable", Locality.MEMORY)
def _sort(
    call: OperatorCall, x: LazyTensor, dim: int = -1, descending: bool = False, **_: Any
) -> list[Compute]:
    probe = x.rank == 1 and x.dtype is torch.int64 and not descending and Nest.plain_element(x)
    if not probe or x.shape[0] == 0:
        raise LeftToPyTorch("it does not sort the numbers of experts")
    (at, element), (pairs,) = probe, x.shape
    least, most = elements.bounds(element)
    if least < 0 or most >= _MOST_EXPERTS:
        raise LeftToPyTorch("its keys are not known to be the numbers of experts")
    keys = call.storer.holding(cast(element, i32), at, x.shape, "sort")
    keys.storage.bounds = keys.storage.bounds or (0, most)
    ends, slots = _integers((most + 1,)), _integers(x.shape)
    order = _integers(x.shape, pairs - 1 if isinstance(pairs, int) else INDEX_MAX)
    chunks = chunk_count(pairs) if isinstance(pairs, int) else _USUAL_CHUNKS
    counts = _integers((most + 1, chunks)) if chunks > 1 else None
    places = {"keys": keys, "counts": counts, "ends": ends, "slots": slots, "sources": order}
    launches = [["keys", "counts"], list(places)] if counts else [list(places)]
    for roles in launches:
        builder = StepBuilder({"p": pairs, "g": most + 1, "c": chunks})
        tensors = {role: _tensor(builder, role, its) for role in roles if (its := places[role])}
        call.storer.launch(builder.finish(Sorting(**tensors), ["sort"]))  # type: ignore[arg-type]
    call.storer.group_ends[call.result] = ends

    def sorted_key(nest: Nest, at: Coordinates) -> Node:
        source = elements.subscript(order.address(at).read(), pairs, False)
        return cast(keys.address([source]).read(), i64)

    return [sorted_key, _widened(order)]


@rule("histc", Locality.FAR, COSTLY)
def _count(
    call: OperatorCall, x: LazyTensor, bins: int = 100, low: Any = 0, high: Any = 0
) -> Compute:
    keys = x
    while keys.origin.target is torch.ops.aten._to_copy.default and keys.dtype.itemsize >= 4:
        keys = call.storer.values[keys.origin.args[0]]  # type: ignore[index]
    ends = call.storer.group_ends.get(keys)
    if not ends or keys.origin.target is call.node.target:
        raise LeftToPyTorch("it does not count the sorted numbers of experts")
    if (bins, low, high) != (ends.shape[0], 0, bins - 1) or x.dtype.itemsize < 4:
        raise LeftToPyTorch("it does not have one bin for each expert")
    call.storer.group_ends[call.result] = ends

    def compute(nest: Nest, at: Coordinates) -> Node:
        previous = elements.subscript(elements.position(at[0] + -1, i32), bins, False)
        count = apply("sub", ends.address(at).read(), ends.address([previous]).read())
        return cast(count, call.dtype.wide)

    return compute


@rule("cumsum", Locality.FAR)
def _running_sum(call: OperatorCall, x: LazyTensor, *_: Any, **__: Any) -> Compute:
    ends = call.storer.group_ends.get(x)
    if not ends or x.origin.target is not torch.ops.aten.histc.default:
        raise LeftToPyTorch("it does not add up the tokens of experts")
    if call.result.dtype is torch.int32:
        call.result.stored = ends
    return lambda nest, at: cast(ends.address(at).read(), call.dtype.wide)


def _in_order(x: Node) -> Node:
    """An i32 that is ordered as the float is, with NaN last."""
    bits = node.bitcast(apply("add", cast(x, f32), 0.0), i32)
    ordered = apply("xor", bits, apply("and", apply("shr", bits, 31), INDEX_MAX))
    return select(apply("ne", x, x), INDEX_MAX, ordered)


def _integers(shape: tuple[Size, ...], most: int = INDEX_MAX) -> Strided:
    return TensorStorage(torch.int32, shape, dense_strides(shape), (0, most)).whole


def _widened(numbers: Strided) -> Compute:
    return lambda nest, at: cast(numbers.address(at).read(), i64)


def _tensor(builder: StepBuilder, role: str, place: Strided) -> Tensor:
    names = {"counts": "gc", "ends": "g"}.get(role, "p")
    axes = dict(zip(names, map(Along, place.shape, place.strides), strict=True))
    return builder.tensor(role, place.storage, i32, place.offset, axes, names[-1], False)
