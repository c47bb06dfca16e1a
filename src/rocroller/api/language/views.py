"""Subscripts of Terms."""

from __future__ import annotations

from typing import Any

from rocroller.api.language.terms import Term
from rocroller.errors import Error


def indexed(x: Term, index: Any) -> Term:
    """Only adds axes, as in `scale[:, None]`."""
    items, rank = list(index) if isinstance(index, tuple) else [index], len(x.extents)
    whole = [isinstance(item, slice) and item == slice(None) for item in items]
    marks = [":" if is_whole else item for is_whole, item in zip(whole, items, strict=True)]
    if not all(is_whole or m is None or m is ... for is_whole, m in zip(whole, marks, strict=True)):
        raise Error("a kernel cannot slice or gather; slice the array before the call")
    if sum(whole) > rank or marks.count(...) > 1:
        raise Error(f"too many indices for the shape {x.shape}")
    at = marks.index(...) if ... in marks else len(marks)
    marks[at : at + 1] = [":"] * (rank - sum(whole))
    old = iter(range(rank))
    return x.rearranged([next(old) if mark else None for mark in marks])
