"""What a subscript of a Scaled picks from each of its arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from rocroller.api.specs import subscripted, swapped
from rocroller.errors import Error


class _NoSuchMatrixError(Error, IndexError):
    """An IndexError too, so that a loop over a stack ends."""


def for_each_axis(index: Any, shape: Sequence[int], transposed: bool) -> list[Any]:
    """The items of a subscript, in the order in which the axes are stored."""
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [at for at, item in enumerate(items) if item is ...]
    spare = len(shape) - len(items) + len(dots)
    if spare < 0 or len(dots) > 1 or len(shape) < 2:
        raise Error(f"too many indices for a Scaled of shape {tuple(shape)}; give fewer")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * spare
    return list(swapped(items, -1, -2)) if transposed else items


def blocks_of(rows: range, share: int | None) -> slice:
    """Those that hold the rows, if so many share each."""
    if share is None:
        return slice(None)
    if share > 1 and (rows.start % share or rows.step > 1):
        raise Error(f"{share} rows share each scale; slice from a multiple of that, with no step")
    first = rows.start // share
    return slice(first, (rows.stop + share - 1) // share if rows else first, rows.step)


def pick_of(item: Any, extent: int) -> int | range:
    try:
        pick = range(extent)[item if isinstance(item, slice) else operator.index(item)]
    except IndexError:
        raise _NoSuchMatrixError(f"there is no matrix {item} in a stack of {extent}") from None
    except (TypeError, ValueError):
        pick = None
    if pick is None or isinstance(item, bool) or (isinstance(pick, range) and pick.step < 0):
        raise Error(f"a stack has no index {item!r:.40}; give a whole number or a rising slice")
    return pick


def picked(array: Any, picks: Sequence[int | range]) -> Any:
    index: list[Any] = []
    for pick, extent in zip(picks, array.shape, strict=False):
        if isinstance(pick, range):
            is_shared = extent == 1 and len(pick) > 0
            index.append(slice(None) if is_shared else slice(pick.start, pick.stop, pick.step))
        else:
            index.append(0 if extent == 1 else pick)
    return subscripted(array, (*index, ...))
