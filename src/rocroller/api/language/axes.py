"""Functions of a Value's axes that have only NumPy's and PyTorch's names, and none of ours."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from rocroller.api.language import functions, views
from rocroller.api.language.value import Value, lifted
from rocroller.api.specs import axis_number
from rocroller.errors import Error


def axis_of(dim: Any, rank: int) -> int:
    """An axis, counted from the first."""
    if (axis := axis_number(dim)) not in range(-rank, rank):
        raise Error(
            f"there is no axis {dim!r:.40} among {rank}; give one from {-rank} to {rank - 1}"
        )
    return axis % rank


def along(x: Value, dim: Any, index: Any) -> Value:
    return x[(*[slice(None)] * axis_of(dim, x.ndim), index)]


def take_along(x: Value, indices: Value, dim: Any = -1) -> Value:
    axis = axis_of(dim, x.ndim)
    return lifted(lambda table, ids: views.taken_along(table, ids, axis), x, indices)


def unsqueeze(x: Value, dim: Any) -> Value:
    dims = _several(dim)
    added = {axis_of(each, x.ndim + len(dims)) for each in dims}
    return x[tuple(None if axis in added else slice(None) for axis in range(x.ndim + len(dims)))]


def squeeze(x: Value, dim: Any = None) -> Value:
    """Without those of the axes that have one element."""
    dims = range(x.ndim) if dim is None else {axis_of(each, x.ndim) for each in _several(dim)}
    for axis in sorted(dims, reverse=True):
        if isinstance(x.shape[axis], int) and x.shape[axis] == 1:  # one that the function added
            x = x._view([each for each in range(x.ndim) if each != axis])
        elif x.shape[axis] == 1:
            x = along(x, axis, 0)
    return x


def permute(x: Value, order: Sequence[Any]) -> Value:
    axes = [axis_of(each, x.ndim) for each in order]
    if sorted(axes) != list(range(x.ndim)):
        raise Error(f"{tuple(order)} is no order of {x.ndim} axes; name each of them once")
    return x._view(axes)


def cut(x: Value, dim: Any, places: Sequence[Any]) -> tuple[Value, ...]:
    """The parts before, between and after `places`."""
    bounds = itertools.pairwise([None, *places, None])
    return tuple(along(x, dim, slice(start, stop)) for start, stop in bounds)


def stack(arrays: Sequence[Value], dim: Any = 0) -> Value:
    return functions.concatenate([unsqueeze(x, dim) for x in arrays], dim)


def flip(x: Value, dim: Any) -> Value:
    for axis in _several(dim):
        x = along(x, axis, slice(None, None, -1))
    return x


def roll(x: Value, shift: Any, dim: Any) -> Value:
    if len(_several(shift)) != len(_several(dim)):
        raise Error(f"roll takes one shift for each axis, not {shift!r:.40} for {dim!r:.40}")
    for count, axis in zip(_several(shift), _several(dim), strict=True):
        extent = operator.index(x.shape[axis_of(axis, x.ndim)])
        x = functions.concatenate(cut(x, axis, [-count % (extent or 1)])[::-1], axis)
    return x


def _several(dim: Any) -> Sequence[Any]:
    return dim if isinstance(dim, tuple | list) else (dim,)
