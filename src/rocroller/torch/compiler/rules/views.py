"""Operators that only say where each element comes from: views, and concatenations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rocroller.command import Node
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.dominance import Locality
from rocroller.torch.compiler.indexing import Affine, Coordinates, NotLinear, replaced, weighted
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.rules.table import OperatorCall, rule
from rocroller.torch.compiler.sizes import Size, dense_strides, quotient, size_of, tidy, volume
from rocroller.torch.compiler.values import Compute, LazyTensor, LeftToPyTorch, broadcast

_MOST_JOINED = 16


def _from(x: LazyTensor, where: Callable[[Coordinates], Sequence[Affine]]) -> Compute:
    return lambda nest, at: nest.element(x, where(at))


@rule("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze alias detach")
def _reshape(call: OperatorCall, x: LazyTensor, *_: Any) -> Compute:
    shape = call.result.shape

    def where(at: Coordinates) -> Coordinates:
        found = [Affine()] * x.rank
        for new, old in _alike_dims(shape, x.shape):
            rest = weighted((at[dim] for dim in new), dense_strides([shape[dim] for dim in new]))
            for dim in old[:0:-1]:
                rest, found[dim] = rest.divided(x.shape[dim])
            found[old[0]] = rest
        return tuple(found)

    return _from(x, where)


def _alike_dims(first: Sequence[Size], second: Sequence[Size]) -> Iterator[list[list[int]]]:
    """The shortest runs of dimensions that have as many elements in both shapes."""
    shapes = first, second
    waiting = [[dim for dim, n in enumerate(shape) if n != 1] for shape in shapes]
    while all(waiting):
        taken = [[each.pop(0)] for each in waiting]
        while True:
            a, b = (volume(x[dim] for dim in dims) for x, dims in zip(shapes, taken, strict=True))
            if a == b:
                break
            side = 0 if waiting[0] and (quotient(a, b) is None or not waiting[1]) else 1
            if not waiting[side]:
                raise NotLinear
            taken[side].append(waiting[side].pop(0))
        yield taken
    if any(waiting):
        raise NotLinear


@rule("permute")
def _permute(call: OperatorCall, x: LazyTensor, dims: Sequence[int]) -> Compute:
    order = [dim % x.rank for dim in dims]
    return _from(x, lambda at: [at[order.index(dim)] for dim in range(x.rank)])


@rule("t transpose.int")
def _transpose(call: OperatorCall, x: LazyTensor, first: int = 0, second: int = -1) -> Compute:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(call, x, order)


@rule("expand")
def _expand(call: OperatorCall, x: LazyTensor, *_: Any, **__: Any) -> Compute:
    return _from(x, lambda at: broadcast(x, at))


@rule("slice.Tensor")
def _slice(
    call: OperatorCall,
    x: LazyTensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Compute:
    return _part(x, dim % x.rank, first_of_slice(x, dim, start), size_of(step))


@rule("select.int")
def _select(call: OperatorCall, x: LazyTensor, dim: int, position: Any) -> Compute:
    dim, chosen = dim % x.rank, Affine((), first_of_slice(x, dim, position))
    return _from(x, lambda at: (*at[:dim], chosen, *at[dim:]))


@rule("split.Tensor split_with_sizes")
def _split(call: OperatorCall, x: LazyTensor, _: Any, dim: int = 0) -> list[Compute]:
    starts = itertools.accumulate((each.shape[dim] for each in call.results[:-1]), initial=0)
    return [_part(x, dim % x.rank, tidy(start), 1) for start in starts]


@rule("unbind.int")
def _unbind(call: OperatorCall, x: LazyTensor, dim: int = 0) -> list[Compute]:
    return [_select(call, x, dim, position) for position in range(len(call.results))]


def first_of_slice(x: LazyTensor, dim: int, start: Any) -> Size:
    """Tracing has put guards on these tests already."""
    if start is None or start >= 0:
        return 0 if start is None else size_of(start)
    start += x.example.shape[dim]
    return size_of(start) if start > 0 else 0


def _part(x: LazyTensor, dim: int, start: Size, step: Size) -> Compute:
    return _from(x, lambda at: replaced(at, dim, at[dim] * step + start))


@rule("repeat")
def _repeat(call: OperatorCall, x: LazyTensor, _: Any) -> Compute:
    def where(at: Coordinates) -> list[Affine]:
        own = zip(at[len(at) - x.rank :], x.shape, strict=True)
        return [each.divided(n)[1] for each, n in own]

    return _from(x, where)


@rule("cat", Locality.FAR)
def _concatenate(call: OperatorCall, tensors: Sequence[LazyTensor], dim: int = 0) -> Compute:
    filled, dim = [x for x in tensors if x.count != 0], dim % call.result.rank
    if len(filled) == 1 and filled[0].dtype == call.result.dtype:
        call.result.source = filled[0]
    return _joined(call, dim, [(x.shape[dim], _from(x, tuple)) for x in filled])


@rule("stack", Locality.FAR)
def _stack(call: OperatorCall, tensors: Sequence[LazyTensor], dim: int = 0) -> Compute:
    dim %= call.result.rank
    return _joined(call, dim, [(1, _from(x, lambda at: replaced(at, dim))) for x in tensors])


@rule("roll", Locality.FAR)
def _roll(
    call: OperatorCall, x: LazyTensor, shifts: Sequence[Any], dims: Sequence[int] = ()
) -> Compute:
    if len(dims) != 1 or not all(isinstance(n, int) for n in (shifts[0], x.shape[dims[0]])):
        raise LeftToPyTorch("it rolls along several dimensions, or by a distance that is not known")
    dim, length = dims[0] % x.rank, max(x.shape[dims[0]], 1)
    moved = shifts[0] % length
    ends = [(moved, _part(x, dim, length - moved, 1)), (length - moved, _from(x, tuple))]
    return _joined(call, dim, ends)


@rule("constant_pad_nd", Locality.FAR)
def _pad(call: OperatorCall, x: LazyTensor, pads: Sequence[Any], value: Any = 0) -> Compute:
    if any(pad < 0 for pad in pads):
        raise LeftToPyTorch("it pads by a negative length")

    def filling(nest: Nest, at: Coordinates) -> Node:
        return elements.rounded(elements.number(value, call.dtype), call.dtype)

    compute = _from(x, tuple)
    for number in range(len(pads) // 2):
        dim, (before, after) = x.rank - 1 - number, map(size_of, pads[2 * number : 2 * number + 2])
        compute = _joined(call, dim, [(before, filling), (x.shape[dim], compute), (after, filling)])
    return compute


def _joined(call: OperatorCall, dim: int, parts: Sequence[tuple[Size, Compute]]) -> Compute:
    """Each part has its length along `dim`, and counts from its own start."""
    parts = [(length, part) for length, part in parts if length != 0]
    if not 0 < len(parts) <= _MOST_JOINED:
        raise LeftToPyTorch(f"it joins {len(parts)} tensors")

    def compute(nest: Nest, at: Coordinates) -> Node:
        start = number = 0
        while parts[number + 1 :] and not at[dim].is_below(end := tidy(start + parts[number][0])):
            start, number = end, number + 1
        element = parts[number][1](nest, replaced(at, dim, at[dim] + -start))
        return elements.cast(element, call.dtype.wide)

    return compute
