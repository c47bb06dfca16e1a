"""Moving codes about, in operations that NumPy, PyTorch and CuPy spell alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.dtypes import DType, f32, i32, u8
from rocroller.runtime import arrays
from rocroller.runtime.arrays import Library

_BYTES_AT_ONCE = 2**24  # bounds the temporaries
_SIGN_BITS = {4: 0x88, 8: 0x80}


def type_of(array: Any) -> DType:
    return arrays.view(array).dtype


def empty(like: Any, shape: Sequence[int], dtype: DType) -> Any:
    return _library(like).allocator(like, shape, range(len(shape)), dtype)()


def converted(array: Any, dtype: DType = f32) -> Any:
    """A contiguous copy."""
    result = empty(array, array.shape, dtype)
    result[...] = array
    return result


def counting(like: Any, count: int) -> Any:
    return _library(like).from_numpy(np.arange(count, dtype=np.int64), like)


def scalar(value: Any, like: Any) -> Any:
    return _library(like).from_numpy(np.array(value, np.float32), like)


def viewed(array: Any, dtype: DType) -> Any:
    return _library(array).reinterpreted(array, dtype)


def as_bytes(array: Any) -> Any:
    """The bytes of each row. Only words that are not contiguous are copied."""
    view = arrays.view(array)
    if view.dtype is i32 and view.strides[-1] != 1:
        array = converted(array, i32)
    return viewed(array, u8)


def rows_adjacent(array: Any) -> Any:
    """Scales or zeros [..., N, groups], laid out so that a wave's lanes read adjacent ones."""
    view = arrays.view(array)
    if view.strides[-2] == 1:
        return array
    library, (*batch, rows, groups) = _library(array), range(array.ndim)
    result = library.allocator(array, view.shape, (*batch, groups, rows), view.dtype)()
    library.assign(result, array)
    return result


def unpacked(words: Any, bits: int) -> Any:
    """Each field of some words as a byte, the lowest first."""
    packed = as_bytes(words)
    if bits == 8:
        return packed
    fields = empty(packed, (*packed.shape[:-1], 2 * packed.shape[-1]), u8)
    fields[..., 0::2], fields[..., 1::2] = packed & 15, packed >> 4
    return fields


def packed_rows(codes: Any, bits: int, order: Any = None, centre: bool = False) -> Any:
    """Contiguous bytes for rows of packed codes, which may have any strides.

    Column j of the result is column `order[j]`. To `centre` is to subtract half of the range,
    which makes two's complement of unsigned codes.
    """
    view = arrays.view(codes)
    if order is None and not centre and view.strides[-1] == 1:
        return as_bytes(codes)
    *batch, count, width = view.shape
    row_bytes = view.dtype.bytes_for(width) if order is None else len(order) * bits // 8
    result = empty(codes, (*batch, count, row_bytes), u8)
    step = max(_BYTES_AT_ONCE // (math.prod(batch) * row_bytes), 1)
    for first in range(0, count, step):
        rows = as_bytes(codes[..., first : first + step, :])
        if order is not None:
            rows = _gathered(rows, bits, order)
        result[..., first : first + step, :] = centred(rows, bits) if centre else rows
    return result


def centred(packed: Any, bits: int) -> Any:
    return packed ^ _SIGN_BITS[bits]


def _gathered(rows: Any, bits: int, order: Any) -> Any:
    codes = empty(rows, (*rows.shape[:-1], len(order)), u8)
    _library(rows).gather(codes, unpacked(rows, bits), order, rows.ndim - 1)
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def _library(array: Any) -> Library:
    library = arrays.library(array)
    assert library
    return library
