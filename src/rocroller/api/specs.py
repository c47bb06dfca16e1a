"""Arrays without data, for compiling ahead of time."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.dtypes import DType
from rocroller.errors import Error
from rocroller.runtime import View, arrays
from rocroller.runtime.view import dense_strides

_MAX_AXES = 64  # as in NumPy


@dataclass(frozen=True)
class Spec:
    """The shape, type and strides (in elements) of an array. `rr.spec` makes one."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]

    @property
    def T(self) -> Spec:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def swapaxes(self, first: int, second: int) -> Spec:
        shape, strides = (swapped(each, first, second) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


def spec(
    shape: int | Sequence[int], dtype: Any, order: str = "C", strides: Sequence[int] | None = None
) -> Spec:
    """An example for `rr.compile` that needs no data.

    It is row-major (`order="C"`), column-major ("F"), or has these `strides`, in elements.
    """
    extents = whole_numbers(shape, "shape")
    if str(order).upper() not in ("C", "F"):
        raise Error(f"order cannot be {order!r:.40}; give 'C' (row-major) or 'F' (column-major)")
    dims = range(len(extents))[:: 1 if order.upper() == "C" else -1]
    steps = dense_strides(extents, dims) if strides is None else whole_numbers(strides, "strides")
    if len(steps) != len(extents):
        raise Error(f"the shape {extents} needs {len(extents)} strides, not {len(steps)}")
    return Spec(extents, dtypes.dtype(dtype), steps)


def view_of(array: Any) -> View:
    """The View of an array or of a Spec."""
    if isinstance(array, Spec):
        return View(0, array.shape, array.strides, array.dtype)
    return arrays.view(array)


def is_array(value: Any) -> bool:
    return isinstance(value, Spec) or arrays.library(value) is not None


def is_number(value: Any) -> bool:
    """A real Python or NumPy scalar. NumPy counts most of ml_dtypes' floats as of kind "V"."""
    if isinstance(value, Real):
        return True
    is_scalar = isinstance(value, np.generic) and not isinstance(value, np.void)
    return is_scalar and value.dtype.kind in "bfV"


def subscripted(array: Any, index: tuple[Any, ...]) -> Any:
    """`array[index]`, also of a Spec. The index has `...`, and no array."""
    if not isinstance(array, Spec):
        return array[index]
    part = np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), array.shape, array.strides)[index]
    return replace(array, shape=part.shape, strides=part.strides)


def swapped(items: Sequence[Any], first: int, second: int) -> tuple[Any, ...]:
    result = list(items)
    result[first], result[second] = result[second], result[first]
    return tuple(result)


def axis_number(axis: Any) -> int:
    try:
        if abs(number := operator.index(axis)) <= _MAX_AXES:
            return number
    except TypeError:
        pass
    raise Error(f"axis cannot be {axis!r:.40}; give -1 for the last")


def whole_numbers(value: Any, what: str, most: int = _MAX_AXES) -> tuple[int, ...]:
    """One number, or up to `most` of them from an iterable, which may be endless."""
    is_listed = hasattr(value, "__iter__") and not isinstance(value, str | bytes)
    try:
        numbers = tuple(map(operator.index, islice(value, most + 1) if is_listed else [value]))
        if len(numbers) > most:
            raise Error(f"{what} lists over {most:,} sizes; give fewer")
        if all(0 <= number < 2**63 for number in numbers):
            return numbers
    except TypeError:
        pass
    raise Error(f"{what} cannot be {value!r:.60}; give whole numbers that are not negative")
