"""Subscripts in attention's mask and score functions, which name one element of an argument.

Such a read is an `element` node. Its arguments are the positions, and its Placement has an `At` for
each dimension that has been given one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rocroller.api.language import numbers, operations, views
from rocroller.api.language.terms import Extent, Term
from rocroller.command import Node, node
from rocroller.command.attention import position
from rocroller.dtypes import f32, i32, i64, u32
from rocroller.errors import Error

_NOWHERE = 2**31 - 1  # no array is so long


class At(NamedTuple):
    """Which of an `element`'s arguments is a dimension's position."""

    argument: int
    axis: str | None = None  # that of attention, if the dimension must have its size


def indexed(x: Term, items: Sequence[Any]) -> Term:
    """An item is a slice, a whole number, None, `...`, or a Term of one integer."""
    items = views.one_for_each_axis(list(items), x)
    for axis, item in reversed(list(enumerate(each for each in items if each is not None))):
        if not isinstance(item, slice):
            x = _at(x, axis, _position(item, x, x.extents[axis]))
    rest = [item for item in items if item is None or isinstance(item, slice)]
    if x.node.op != "argument" and any(item not in (None, slice(None)) for item in rest):
        raise Error("slice the array first, and then give the positions, as in x[:, 1:][h, j]")
    return views.indexed(x, tuple(rest)) if rest else x


def along(x: Term, axes: Sequence[str], sizes: Sequence[int], name: str) -> Node:
    """The element of an array that is broadcast along some of attention's axes."""
    pairs = list(zip(x.shape[::-1], sizes[::-1], strict=False))
    if len(x.shape) > len(axes) or any(own not in (1, size) for own, size in pairs):
        raise Error(f"{name} has shape {x.shape}, which does not broadcast to {tuple(sizes)}")
    for (own, size), axis in zip(pairs, axes[::-1], strict=False):
        last = len(x.extents) - 1
        x = _at(x, last, position(axis), axis) if own == size else x.rearranged(range(last))
    return x.node if x.dtype.kind == "bool" else operations.as_node(x, f32)


def _at(x: Term, axis: int, at: Node, shared: str | None = None) -> Term:
    if x.node.op not in ("argument", "element") or x.node.dtype is not x.dtype:
        raise Error("attention reads only arrays as they were given; subscript first, then compute")
    (placement,), args = operations.usable(x).source, x.node.args
    place = axis - len(x.extents)
    if place in placement.places:
        placement = placement.moved({place: At(len(args), shared)})
        x = replace(x, node=node.node("element", x.dtype, (*args, at), (placement,)))
    return x.rearranged([each for each in range(len(x.extents)) if each != axis])


def _position(item: Term | int, x: Term, extent: Extent) -> Node:
    """As in NumPy, a negative one counts from the end."""
    length = operations.as_node(numbers.size(x.tracer, extent), i32)
    if isinstance(item, int):
        if item not in range(-extent.example, extent.example):
            raise Error(f"the index {item} is out of range for the shape {x.shape}")
        at = node.constant(item, i32)
        return at if item >= 0 else node.apply("add", at, length)
    if item.dtype.kind not in ("int", "uint") or item.extents:
        way = "make one with .int()" if not item.extents else "give that array a subscript too"
        raise Error(f"a position is one integer, not {item.dtype} of shape {item.shape}; {way}")
    if item.node.op == "index" or item.dtype is u32:
        return operations.as_node(item, i32)
    at = _narrowed(item.node) if item.node.dtype is i64 else operations.as_node(item, i32)
    is_negative = node.apply("lt", at, node.constant(0, i32))
    return node.select(is_negative, node.apply("add", at, length), at)


def _narrowed(wide: Node) -> Node:
    low, high = node.words(wide)
    fits = node.apply("eq", high, node.apply("shr", low, node.constant(31, i32)))
    return node.select(fits, low, node.constant(_NOWHERE, i32))
