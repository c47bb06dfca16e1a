"""A call's arguments, taken apart into the arrays and numbers that a kernel gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rocroller.api.blocks import Shares
from rocroller.api.language.terms import Cut
from rocroller.api.quantizing.wrapping import scaled
from rocroller.api.scaled import Scaled
from rocroller.api.specs import is_array, is_number, swapped, view_of
from rocroller.command import Blocking
from rocroller.errors import Error
from rocroller.runtime import View, arrays
from rocroller.runtime.view import dense_strides


class Array(NamedTuple):
    """An array as its library has it, and as the elements that it holds."""

    array: Any
    view: View
    blocking: Blocking | None = None
    k_dim: int | None = None  # the dimension that scales or a shuffle take for K
    unpacked: Any = None  # the caller's array, if `array` is a packed copy of it
    shares: Shares = ()  # for scales, zeros and a global scale
    stays_in_loop: bool = False  # for scales, even if they could multiply the finished product

    def cut(self, cuts: Sequence[Cut | None]) -> Array:
        """A slice of it, in the same memory."""
        if not any(cuts):
            return self
        view, array = cut_view(self.view, cuts), self.array
        if arrays.library(array):
            rows = [cut.positions if cut else None for cut in cuts]
            # A shuffled array's last rows lie in a block that reaches past them.
            array = array[tuple(_as_slice(each, bool(self.blocking)) for each in rows)]
            view = view._replace(owner=view_of(array).owner)
        return self._replace(array=array, view=view)


class PowerOfTwo(float):
    """One scale for all of an MX operand, which the matrix instruction can apply."""


def cut_view(view: View, cuts: Sequence[Cut | None]) -> View:
    """Its owner stays the whole array."""
    shape, strides, first = list(view.shape), list(view.strides), 0
    for dim, cut in enumerate(cuts):
        if cut:
            first += cut.start * strides[dim]
            shape[dim], strides[dim] = cut.extent, strides[dim] * cut.step
    address = view.address + first * view.dtype.bits // 8
    return view._replace(address=address, shape=tuple(shape), strides=tuple(strides))


def gathered_order(rank: int, k_dim: int) -> list[int]:
    """The dimensions of the copy that an operand's `order` makes of the other, slowest first."""
    return sorted(range(rank), key=lambda dim: dim == k_dim)


def gathered_view(view: View, k_dim: int) -> View:
    """Of that copy, at address 0."""
    order = gathered_order(len(view.shape), k_dim)
    return view._replace(address=0, strides=dense_strides(view.shape, order))


def _as_slice(positions: range | None, to_the_end: bool) -> slice:
    if positions is None:
        return slice(None)
    return slice(positions.start, None if to_the_end else positions.stop, positions.step)


# "data" and any other parts of a Scaled, each an Array or a number. Empty for None.
Argument: TypeAlias = dict[str, Any]


def parts_of(argument: Any, name: str) -> Argument:
    if argument is None:
        return {}
    if is_number(argument):
        return {"data": argument.item() if isinstance(argument, np.bool_) else argument}
    if isinstance(argument, Scaled):
        return _scaled_parts(argument)
    if not is_array(argument):
        kind = type(argument).__name__
        raise Error(f"{name} is a {kind}; pass a number, or a NumPy, PyTorch or CuPy array")
    try:
        view = view_of(argument)
    except Error as error:
        raise Error(f"{name}: {error}") from None
    if isinstance(argument, np.ndarray) and view.dtype.bits < 8 and view.shape:
        # ml_dtypes gives each of these elements a byte of its own.
        by_columns = view.strides[-2:-1] == (1,) != view.strides[-1:]
        packed = scaled(argument.mT, None).mT if by_columns else scaled(argument, None)
        return {"data": _scaled_parts(packed)["data"]._replace(unpacked=argument)}
    return {"data": Array(argument, view)}


def _scaled_parts(operand: Scaled) -> Argument:
    parts, blockings = operand._parts, operand._blockings
    k_dim = len(operand.shape) - 1 - operand.transposed
    for name, view in operand._views().items():
        array, blocking = parts[name], blockings.get(name)
        shares = () if name in ("data", "order") else operand._shares(name, view.shape)
        if operand.transposed and name != "order":
            shape, strides = swapped(view.shape, -1, -2), swapped(view.strides, -1, -2)
            array, view = array.swapaxes(-1, -2), view._replace(shape=shape, strides=strides)
            shares = shares and swapped(shares, -1, -2)
        along = k_dim if blocking or name != "data" else None
        parts[name] = Array(array, view, blocking, along, shares=shares)
    if is_number(operand.scales) and operand._has_mx_number:
        parts["scales"] = PowerOfTwo(operand.scales)
    return parts
