"""Reductions over the last axis while tracing, and how their results lie in one kernel.

A kernel has one frame: the rows, and then the axis that all its reductions run along. Each result
is the whole frame, or has one element for each row.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rocroller.api.language import numbers, operations
from rocroller.api.language.promotion import promote
from rocroller.api.language.terms import (
    REDUCED,
    Extent,
    LocatedError,
    Rows,
    Term,
    broadcast,
    users_line,
)
from rocroller.command import Node, node
from rocroller.dtypes import bool_, i32, u32
from rocroller.errors import Error
from rocroller.runtime.formulas import Guard, formula, literal

Dims = tuple[int | None, ...]  # a result's dimensions in the frame; None for one of extent 1


def total(x: Term, axis: Any, keepdims: bool) -> Term:
    if x.dtype.kind != "float":
        x = operations.cast(x, u32 if x.dtype is u32 else i32)
    return reduce("add", replace(x, dtype=promote([x.dtype])), axis, keepdims)


def mean(x: Term, axis: Any, keepdims: bool) -> Term:
    summed = total(operations.as_float(x), axis, keepdims)
    return operations.divide(summed, numbers.size(x.tracer, x.extents[-1]))


def extreme(op: str, x: Term, axis: Any, keepdims: bool) -> Term:
    """A maximum or a minimum."""
    if x.dtype is bool_:
        return operations.cast(extreme(op, operations.cast(x, i32), axis, keepdims), bool_)
    result = reduce(op, x, axis, keepdims)
    if x.extents[-1].origins:  # as NumPy does, refuses to say what the largest of none is
        has_elements = formula("lt", literal(0), x.extents[-1].formula)
        x.tracer.guards.setdefault(has_elements, f"rows that are not empty, for {users_line()}")
    return result


def reduce(op: str, x: Term, axis: Any, keepdims: bool) -> Term:
    rank = len(x.extents)
    _check_axis(axis, rank)
    kept = [*range(rank - 1), *([None] if keepdims else [])]
    if not x.extents[-1].origins:  # an axis that the function added has a single element
        return x.rearranged(kept)
    if any(-1 in rows.places for rows in _rows_in([x.node])):
        raise Error("one kernel reduces along one axis only; compile another for the second")
    places = tuple(place for place in range(-rank, -1) if x.extents[place].origins)
    rows = Rows(op, x.extents[-1], places, users_line())
    inside = replace(x, node=operations.as_node(x, x.dtype.wide)).moved({-1: REDUCED})

    def reduced(value: Node) -> Node:
        return node.node("reduction", value.dtype, (value,), (rows,))

    double = inside.double and reduced(inside.double)
    extents = (*x.extents[:-1], Extent(1))
    result = Term(reduced(inside.node), x.dtype, extents, x.tracer, x.numpy_type, double)
    return result.rearranged(kept)


def _check_axis(axis: Any, rank: int) -> None:
    axes = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if not rank or [operator.index(each) for each in axes] not in ([-1], [rank - 1]):
        raise Error("a kernel reduces along the last axis only; give axis=-1, after any transpose")


class Framed(NamedTuple):
    """The results, each with its axes counted from the frame's end."""

    terms: list[Term]
    frame: tuple[Extent, ...]
    dims: list[Dims]
    guards: list[Guard]  # that each reduction has the frame's width


def in_one_frame(terms: Sequence[Term]) -> Framed:
    reductions = _rows_in([term.node for term in terms])
    if len(widths := {rows.width.example for rows in reductions}) > 1:
        shown = " and ".join(map(str, sorted(widths)))
        raise Error(f"one kernel's reductions have one width, not {shown}; compile two")
    width = broadcast(*((rows.width,) for rows in reductions))[0]
    dropped = _without_last_axis(terms, width.example)
    terms = [
        term.rearranged([*range(len(term.extents)), None]) if is_dropped else term
        for term, is_dropped in zip(terms, dropped, strict=True)
    ]
    per_row = [_is_per_row(term, width) for term in terms]
    whole = (
        term.extents for term, is_per_row in zip(terms, per_row, strict=True) if not is_per_row
    )
    frame = (*broadcast(*(term.extents[:-1] for term in terms)), *broadcast((width,), *whole)[-1:])
    _check_shapes(terms, per_row, frame)
    rows = tuple(range(len(frame) - 1))
    dims: list[Dims] = [
        rows if is_dropped else (*rows, None if is_per_row else len(rows))
        for is_dropped, is_per_row in zip(dropped, per_row, strict=True)
    ]
    guards = [
        Guard(formula("eq", each.width.formula, frame[-1].formula), f"whole rows at {each.line}")
        for each in reductions
        if each.width != frame[-1]
    ]
    return Framed([term.moved({REDUCED: -1}) for term in terms], frame, dims, guards)


def _without_last_axis(terms: Sequence[Term], width: int) -> list[bool]:
    """For each result, whether it lacks the frame's last axis, as `x.sum(-1)` does."""
    known = {}
    for term in terms:
        if own := _rows_in([term.node]):
            ends_in_rows = any(-1 in rows.places for rows in own)
            known[term] = ends_in_rows or not term.extents
            _check_use(term, own, width, ends_in_rows)
    rank = max(len(term.extents) + int(is_dropped) for term, is_dropped in known.items())
    return [known.get(term, len(term.extents) < rank) for term in terms]


def _check_use(term: Term, own: Sequence[Rows], width: int, ends_in_rows: bool) -> None:
    """Any other use of a reduction would have to compute it again for each element."""
    varying = {place for place in range(-len(term.shape), 0) if term.shape[place] != 1}
    for rows in own:
        if ends_in_rows:
            is_at_home = varying <= {*rows.places}
        else:
            is_at_home = -1 not in varying or term.shape[-1] == width
        if not is_at_home:
            raise LocatedError(
                f"{rows.line}: this reduction is used along another axis than it ran along; give "
                "keepdims=True, or compile it in a kernel of its own"
            )


def _is_per_row(term: Term, width: Extent) -> bool:
    last = term.extents[-1]
    return not last.origins or last.example != width.example


def _check_shapes(terms: Sequence[Term], per_row: Sequence[bool], frame: Sequence[Extent]) -> None:
    shape = tuple(extent.example for extent in frame)
    for term, is_per_row in zip(terms, per_row, strict=True):
        if term.shape != ((*shape[:-1], 1) if is_per_row else shape):
            raise Error(
                f"each result must have the shape {shape} of the rows, or one element for each "
                "row; compile a kernel for each other shape"
            )


def _rows_in(roots: Sequence[Node]) -> list[Rows]:
    return [each.source[0] for each in node.in_order(roots) if each.op == "reduction"]


def has_reductions(terms: Sequence[Term]) -> bool:
    return bool(_rows_in([term.node for term in terms]))
