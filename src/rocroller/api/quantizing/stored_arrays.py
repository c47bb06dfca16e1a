"""The arrays that a Scaled is stored in: the elements that they hold, and copies on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.api.specs import is_array, view_of
from rocroller.command import Blocking, storage
from rocroller.command.product import SCALE_TYPES, ZERO_TYPES
from rocroller.dtypes import DType, e8m0, f32, fp4, i32, i64, u8
from rocroller.errors import Error
from rocroller.runtime import View, arrays

_PART_TYPES = {
    "scales": SCALE_TYPES,
    "zeros": ZERO_TYPES,
    "global_scale": (f32,),
    "order": (i32, i64),
}


def holds_e8m0(scales: Any) -> bool:
    return dtypes.dtype(scales.dtype) in (u8, e8m0)


def elements_of(tensor: Any) -> tuple[tuple[Any, ...], DType]:
    """The shape and type of a PyTorch tensor's elements, as its View has them. It needs no data."""
    if str(tensor.dtype) != "torch.float4_e2m1fn_x2":
        return tuple(tensor.shape), dtypes.dtype(tensor.dtype)
    shape, strides = list(tensor.shape), tensor.stride()
    shape[-2 if strides[-2:-1] == (1,) != strides[-1:] else -1] *= 2
    return tuple(shape), fp4


def array_view(array: Any, what: str) -> View:
    if not is_array(array) or not (view := view_of(array)).shape:
        raise Error(f"{what} must be an array with at least one axis, not {type(array).__name__}")
    return view


def view_as(dtype: DType, array: Any) -> View:
    """The View of an array of `dtype`, or of bytes that hold it."""
    view = array_view(array, "the data or its scales")
    if view.dtype is dtype:
        return view
    if view.dtype is not u8 or dtype.bits > 8:
        raise Error(f"an array of {view.dtype} cannot hold {dtype}; give {dtype} or uint8")
    return view.unpacked(dtype, -1) if dtype.bits < 8 else view._replace(dtype=dtype)


def part_view(name: str, array: Any) -> View:
    view = array_view(array, name)
    if name == "scales" and view.dtype is u8:
        return view._replace(dtype=e8m0)
    if view.dtype not in _PART_TYPES[name]:
        types = ", ".join(map(str, _PART_TYPES[name]))
        raise Error(f"{name} cannot be {view.dtype}; convert to one of {types}")
    return view


def padded(shape: tuple[int, ...], blocking: Blocking | None) -> tuple[int, ...]:
    if not blocking:
        return shape
    *batch, rows, k = shape
    return (*batch, rows + -rows % blocking.rows, k + -k % blocking.k)


def cropped(view: View, shape: tuple[int, ...], blocking: Blocking | None, what: str) -> View:
    if blocking and (len(shape) < 2 or (view.strides[-1] != 1 and view.span)):
        raise Error(f"shuffled {what} must be a matrix with contiguous rows; copy it")
    needed = padded(shape, blocking)
    # Only bytes hide their extent, and only a shuffle is padded further than it must be.
    slack = 2 if blocking else int(view.dtype.bits < 8)
    fits = len(view.shape) == len(needed) and all(
        has >= needs if dim >= len(needed) - slack else has == needs
        for dim, (has, needs) in enumerate(zip(view.shape, needed, strict=True))
    )
    if not fits:
        doubt = "dtype, shape and block" if what in ("scales", "zeros") else "dtype and shape"
        raise Error(f"the {what} must have shape {needed}, not {view.shape}; check {doubt}")
    return view._replace(shape=shape)


def to_numpy(array: Any) -> np.ndarray:
    if (library := arrays.library(array)) is None:
        raise Error("a spec has no data; use rr.scaled on specs, or pass an array")
    return library.to_numpy(array)


def like(values: np.ndarray, example: Any) -> Any:
    library = arrays.library(example)
    return library.from_numpy(values, example) if library else values


def stored_like(elements: np.ndarray, example: Any) -> Any:
    dtype = dtypes.dtype(elements.dtype)
    stored = storage.packed(elements) if dtype.bits < 8 else np.ascontiguousarray(elements)
    return like(stored.view(np.uint8) if dtype is e8m0 else stored, example)
