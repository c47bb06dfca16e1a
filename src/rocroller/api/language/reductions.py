"""Reductions over the last axis while tracing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rocroller.api.language import numbers, operations, slices
from rocroller.api.language.promotion import promote
from rocroller.api.language.terms import (
    REDUCED,
    Extent,
    LocatedError,
    Rows,
    Term,
    users_line,
)
from rocroller.api.specs import axis_number
from rocroller.command import Node, node
from rocroller.dtypes import bool_, i32, i64, u32
from rocroller.errors import Error
from rocroller.runtime.formulas import formula, literal


def total(x: Term, axis: Any, keepdims: bool) -> Term:
    if x.dtype is i64:
        raise Error("a kernel cannot add i64; convert it with .astype")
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
    if not x.extents[-1].is_added:  # as NumPy does, refuses to say what the largest of none is
        has_elements = formula("lt", literal(0), x.extents[-1].formula)
        x.tracer.guards.setdefault(has_elements, f"rows that are not empty, for {users_line()}")
    return result


def reduce(op: str, x: Term, axis: Any, keepdims: bool) -> Term:
    rank = len(x.extents)
    _check_axis(axis, rank)
    kept = [*range(rank - 1), *([None] if keepdims else [])]
    if x.extents[-1].is_added:
        return x.rearranged(kept)
    if len(parts := slices.split(x, [-1])) > 1:
        totals = (reduce(op, part.term, -1, keepdims) for part in parts)
        return replace(functools.reduce(partial(operations.apply, op), totals), dtype=x.dtype)
    if any(-1 in rows.places for rows in rows_in([x.node])):
        raise Error("one kernel reduces along one axis only; compile another for the second")
    places = tuple(place for place in range(-rank, -1) if not x.extents[place].is_added)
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
    if not rank or list(map(axis_number, axes)) not in ([-1], [rank - 1]):
        raise Error(
            "a kernel reduces along the last axis only; give axis=-1, after any transpose, and "
            "reduce further axes in a second kernel"
        )


def without_last_axis(terms: Sequence[Term]) -> list[bool]:
    """For each result, whether it lacks the axis that is reduced, as `x.sum(-1)` does."""
    known = {}
    for term in terms:
        if own := rows_in([term.node]):
            ends_in_rows = any(-1 in rows.places for rows in own)
            known[term] = ends_in_rows or not term.extents
            if ends_in_rows:
                _check_use(term, own)
    ranks = [len(term.extents) + int(is_dropped) for term, is_dropped in known.items()]
    return [known.get(term, len(term.extents) < max(ranks, default=0)) for term in terms]


def _check_use(term: Term, own: Sequence[Rows]) -> None:
    """Any other use of a reduction would have to compute it again for each element."""
    varying = {place for place in range(-len(term.shape), 0) if term.shape[place] != 1}
    for rows in own:
        if not varying <= {*rows.places}:
            raise LocatedError(
                f"{rows.line}: this reduction is used along another axis than it ran along; give "
                "keepdims=True, or compile it in a kernel of its own"
            )


def rows_in(roots: Sequence[Node]) -> list[Rows]:
    return [each.source[0] for each in node.in_order(roots) if each.op == "reduction"]
