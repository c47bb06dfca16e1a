"""Operators that read or write at positions which a tensor gives, such as a cache's update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from rocroller.command import Node
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.dominance import Locality
from rocroller.torch.compiler.indexing import Affine, Coordinates, replaced
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.rules.elementwise import UNSET
from rocroller.torch.compiler.rules.table import COSTLY, OperatorCall, operand, rule
from rocroller.torch.compiler.rules.views import first_of_slice
from rocroller.torch.compiler.sizes import Size, dense_strides, size_of
from rocroller.torch.compiler.values import (
    Address,
    Compute,
    LazyTensor,
    LeftToPyTorch,
    TensorStorage,
    broadcast,
    tensors_in,
)

Where: TypeAlias = Callable[[Nest, Coordinates], Sequence[Affine]]  # in the tensor that is indexed
_UNSET = {name if "." in name else f"{name}.default" for name in UNSET.split()}


@rule("embedding", Locality.FAR, COSTLY)
def _embedding(call: OperatorCall, table: LazyTensor, ids: LazyTensor, *_: Any) -> Compute:
    return _gathered(call, table, _along(table, 0, ids, ids.rank))


@rule("index_select", Locality.FAR, COSTLY)
def _index_select(call: OperatorCall, x: LazyTensor, dim: int, ids: LazyTensor) -> Compute:
    return _gathered(call, x, _along(x, dim, ids, 1))


@rule("gather", Locality.FAR, COSTLY)
def _gather(call: OperatorCall, x: LazyTensor, dim: int, ids: LazyTensor, **_: Any) -> Compute:
    return _gathered(call, x, _for_each(x, dim, ids))


@rule("index.Tensor _unsafe_index.Tensor", Locality.FAR, COSTLY)
def _index(call: OperatorCall, x: LazyTensor, indices: Sequence[LazyTensor | None]) -> Compute:
    return _gathered(call, x, _advanced(x, indices)[1])


@rule("index_copy", Locality.MEMORY)
def _index_copy(
    call: OperatorCall, x: LazyTensor, dim: int, ids: LazyTensor, new: LazyTensor
) -> None:
    if new.rank != x.rank:
        raise LeftToPyTorch("it copies a tensor that has no dimension")
    _scatter(call, x, new.shape, _along(x, dim, ids, 1), new)


@rule("index_put _unsafe_index_put", Locality.MEMORY)
def _index_put(
    call: OperatorCall,
    x: LazyTensor,
    indices: Sequence[Any],
    new: LazyTensor,
    accumulate: bool = False,
) -> None:
    shape, where = _advanced(x, indices)
    if accumulate or new.rank > len(shape):
        raise LeftToPyTorch("it accumulates" if accumulate else "its values have extra dimensions")
    _scatter(call, x, shape, where, new)


@rule("scatter.src scatter.value", Locality.MEMORY)
def _scatter_along(call: OperatorCall, x: LazyTensor, dim: int, ids: LazyTensor, new: Any) -> None:
    _scatter(call, x, ids.shape, _for_each(x, dim, ids), new)


@rule("slice_scatter", Locality.MEMORY)
def _slice_scatter(
    call: OperatorCall,
    x: LazyTensor,
    new: LazyTensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> None:
    dim, first = dim % x.rank, first_of_slice(x, dim, start)
    _scatter(
        call, x, new.shape, lambda _, at: replaced(at, dim, at[dim] * size_of(step) + first), new
    )


@rule("select_scatter", Locality.MEMORY)
def _select_scatter(
    call: OperatorCall, x: LazyTensor, new: LazyTensor, dim: int, index: Any
) -> None:
    dim, chosen = dim % x.rank, Affine((), first_of_slice(x, dim, index))
    _scatter(call, x, new.shape, lambda _, at: (*at[:dim], chosen, *at[dim:]), new)


def _gathered(call: OperatorCall, x: LazyTensor, where: Where) -> Compute:
    if x.count == 0:
        raise LeftToPyTorch("it looks into an empty tensor")
    table = call.storer.strided(x)
    return lambda nest, at: elements.cast(table.address(where(nest, at)).read(), call.dtype.wide)


def _scatter(
    call: OperatorCall, x: LazyTensor, shape: Sequence[Size], where: Where, new: Any
) -> None:
    """Into the graph's input itself if that may be, and else into a copy of `x`."""
    is_read_too = x in tensors_in(torch.fx.node.map_arg(call.node.args[1:], call.storer.values.get))
    destination = None if is_read_too else call.mutations.in_place(call.node)
    if destination is None and str(x.origin.target).removeprefix("aten.") in _UNSET:
        destination = TensorStorage(x.dtype, x.shape, dense_strides(x.shape)).whole
    into = destination or call.storer.copy(x)

    def stores(nest: Nest) -> list[tuple[Address, Node]]:
        at = nest.over(shape)
        return [(into.address(where(nest, at)), operand(nest, new, at, call.dtype))]

    if 0 not in shape:
        call.storer.write(stores, last=call.node.target.__name__.partition(".")[0])  # type: ignore[union-attr]
    call.result.stored = into


def _along(x: LazyTensor, dim: int, ids: LazyTensor, count: int) -> Where:
    """`count` dimensions from `dim` on subscript `ids`, which gives the position along `dim`."""
    if not x.rank:
        raise LeftToPyTorch("it indexes a tensor that has no dimension")
    dim %= x.rank

    def where(nest: Nest, at: Coordinates) -> Coordinates:
        position = nest.element(ids, broadcast(ids, at[dim : dim + count]))
        return (*at[:dim], elements.subscript(position, x.shape[dim], False), *at[dim + count :])

    return where


def _for_each(x: LazyTensor, dim: int, ids: LazyTensor) -> Where:
    """Each element has its own position along `dim`."""
    if not x.rank or ids.rank != x.rank:
        raise LeftToPyTorch("it indexes a tensor that has no dimension")

    def where(nest: Nest, at: Coordinates) -> Coordinates:
        position = elements.subscript(nest.element(ids, at), x.shape[dim], False)
        return replaced(at, dim % x.rank, position)

    return where


def _advanced(x: LazyTensor, indices: Sequence[LazyTensor | None]) -> tuple[list[Size], Where]:
    """NumPy's indexing by arrays: the shape of `x[indices]`, and where its elements lie in x."""
    given = {dim: ids for dim, ids in enumerate(indices) if ids is not None}
    if not given or any(ids.dtype not in (torch.int64, torch.int32) for ids in given.values()):
        raise LeftToPyTorch("it indexes by a mask")
    count = max(ids.rank for ids in given.values())
    padded = [(1,) * (count - ids.rank) + ids.shape for ids in given.values()]
    common = [next((n for n in each if n != 1), 1) for each in zip(*padded, strict=True)]
    first = min(given) if max(given) - min(given) < len(given) else 0
    whole = [n for dim, n in enumerate(x.shape) if dim not in given]

    def where(nest: Nest, at: Coordinates) -> list[Affine]:
        chosen, others = at[first : first + count], iter((*at[:first], *at[first + count :]))

        def position(ids: LazyTensor, extent: Size) -> Affine:
            return elements.subscript(nest.element(ids, broadcast(ids, chosen)), extent, True)

        return [
            position(given[d], n) if d in given else next(others) for d, n in enumerate(x.shape)
        ]

    return [*whole[:first], *common, *whole[first:]], where
