"""Subscripts and concatenation of Terms, as NumPy means them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.api.language import gathers, numbers, operations, slices
from rocroller.api.language.promotion import numpy_type, promote
from rocroller.api.language.terms import Extent, Position, Term, broadcast, tracer_of
from rocroller.command import Node, node
from rocroller.dtypes import DType, f64, i32
from rocroller.errors import Error


def indexed(x: Term, index: Any) -> Term:
    """An item is a slice, a whole number, None, `...`, or once a Term of integers."""
    items = list(index) if isinstance(index, tuple) else [index]
    _check_gathers(items := list(map(_checked, items)))
    items = one_for_each_axis(items, x)
    old = iter(range(len(x.extents)))
    sources = [None if item is None else next(old) for item in items]
    for source, item in zip(sources, items, strict=True):
        if source is not None and not isinstance(item, Term):
            x = _sliced(x, source - len(x.extents), item)
    kept = [pair for pair in zip(sources, items, strict=True) if not isinstance(pair[1], int)]
    x = x.rearranged([source for source, _ in kept])
    for axis, (_, item) in enumerate(kept):
        if isinstance(item, Term):
            return _taken(x, item, axis)
    return x


def taken_along(x: Term, ids: Term, axis: Any) -> Term:
    """As `np.take_along_axis`."""
    if len(ids.extents) != len(x.extents):
        raise Error(f"the indices {ids.shape} need the rank of {x.shape}; add an axis with None")
    return gathers.taken_along(x, ids, _place(axis, x))


def concatenate(terms: Sequence[Any], axis: Any) -> Term:
    if not terms or not all(isinstance(x, Term) and x.extents for x in terms):
        raise Error("concatenate takes arrays that the function has computed or was given")
    tracer, place = tracer_of(terms), _place(axis, terms[0])
    if len({(*x.shape[:place], 0, *x.shape[place:][1:], len(x.shape)) for x in terms}) > 1:
        shown = " and ".join(str(x.shape) for x in terms)
        raise Error(f"cannot join {shown} along axis {axis}; their other extents must agree")
    types = {x.dtype for x in terms}
    dtype, own_type = types.pop() if len(types) == 1 else promote(types), numpy_type(terms)
    whole = [slices.sliced(x, place, range(x.shape[place])) for x in terms]
    pieces = [x for x in whole if x.shape[place]] or whole[:1]
    lengths = [x.shape[place] for x in pieces]

    def joined(type_: DType) -> Node:
        return slices.joined([operations.as_node(x, type_) for x in pieces], lengths, place)

    total = Extent(sum(lengths), fixed=sum(lengths))
    extents = broadcast(*(_with_extent(x.extents, place, total) for x in pieces))
    double = joined(f64) if own_type == np.float64 and dtype is not f64 else None
    if_stored = tuple(each for x in pieces if x.dtype is dtype for each in x.if_stored)
    return Term(joined(dtype.wide), dtype, extents, tracer, own_type, double, if_stored=if_stored)


def positions(like: Term) -> Term:
    """For each element of `like`, its position along the last axis, as i32."""
    position = node.node("position", i32, (like.node,), (Position(_place(-1, like)),))
    counted = Term(position, i32, like.extents, like.tracer, np.dtype("i4"))
    if not like.extents[-1].origins or like.extents[-1].fixed != 1:
        return counted if like.shape[-1] != 1 else counted.moved({-1: None})
    # An extent of 1 may be broadcast, and then its one position repeats.
    last = numbers.compute("sub", numbers.size(like.tracer, like.extents[-1]), 1)
    return operations.apply("minimum", counted, last)


def one_for_each_axis(items: list[Any], x: Term) -> list[Any]:
    """With whole numbers as ints, and slices in place of `...`."""
    items = list(map(_checked, items))
    dots = [at for at, item in enumerate(items) if item is ...]
    spare = len(x.extents) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(dots) > 1:
        raise Error(f"too many indices for the shape {x.shape}")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _check_gathers(items: list[Any]) -> None:
    if arrays := [item for item in items if isinstance(item, Term)]:
        # NumPy moves the gathered axes to the front if anything stands between these. PyTorch not.
        picks = [at for at, item in enumerate(items) if isinstance(item, Term | int)]
        if len(arrays) > 1:
            raise Error("a kernel gathers along one axis at a time; use np.take_along_axis")
        if picks[-1] - picks[0] >= len(picks):
            raise Error("index with the number and with the array in two steps, as x[0][:, ids]")


def _checked(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, Term):
        return item
    if isinstance(item, slice):
        ends = (item.start, item.stop, item.step)
        start, stop, step = (end if end is None else _whole(end) for end in ends)
        if step == 0:
            raise Error("a slice's step cannot be 0")
        return slice(start, stop, step)
    return _whole(item)


def _whole(item: Any) -> int:
    try:
        if not isinstance(item, bool):
            return operator.index(item)
    except (TypeError, Error):
        pass
    raise Error(
        "a subscript must be a number or a slice that is known while tracing, or an integer array "
        "among the arguments; index before the call, or for one element of each row, use "
        "np.take_along_axis"
    )


def _sliced(x: Term, place: int, item: slice | int) -> Term:
    length = x.shape[place]
    if isinstance(item, int):
        if item not in range(-length, length):
            raise Error(f"the index {item} is out of range for the shape {x.shape}")
        return slices.sliced(x, place, range(item % length, item % length + 1))
    if not item.start and item.stop is None and item.step in (None, 1):
        return x
    kept = range(length)[item]
    if kept.step > 0:
        return slices.sliced(x, place, kept)
    rising = slices.sliced(x, place, kept[::-1] or range(0))
    pieces = [_reversed(part.term, place) for part in slices.split(rising, [place])]
    return concatenate(pieces[::-1], place) if pieces[1:] else pieces[0]


def _reversed(x: Term, place: int) -> Term:
    """No address can run backwards, so this is a gather."""
    if (length := x.shape[place]) < 2:
        return x
    forwards = node.node("position", i32, (), (Position(place),))
    backwards = slices.stepped(forwards, range(length)[::-1])
    extents = _with_extent((Extent(1),) * len(x.extents), place, x.extents[place])
    return gathers.at_positions(x, Term(backwards, i32, extents, x.tracer, np.dtype("i4")), place)


def _taken(x: Term, ids: Term, axis: int) -> Term:
    """The axes of `ids` take the place of `axis`."""
    rank, own = len(x.extents), len(ids.extents)
    after = rank - axis - 1
    spread = x.rearranged([*range(axis), *[None] * (own - 1), *range(axis, rank)])
    ids = ids.rearranged([*range(own), *[None] * after])
    result = gathers.taken_along(spread, ids, -1 - after)
    return result if own else result.rearranged([each for each in range(rank) if each != axis])


def _place(axis: Any, x: Term) -> int:
    rank, axis = len(x.extents), operator.index(axis)
    if axis not in range(-rank, rank):
        raise Error(f"the shape {x.shape} has no axis {axis}")
    return axis % rank - rank


def _with_extent(extents: Sequence[Extent], place: int, extent: Extent) -> tuple[Extent, ...]:
    return (*extents[:place], extent, *extents[place:][1:])
