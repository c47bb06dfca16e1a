"""Where an array's elements lie, whichever library or device holds them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rocroller import dtypes
from rocroller.dtypes import DType
from rocroller.errors import Error
from rocroller.runtime.device import Gpu, Memory

_KEPT_ALIGNMENT = 16


class View(NamedTuple):
    """Shape and strides count elements. `owner` keeps the memory; on the host it is an ndarray."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    gpu: Gpu | None = None
    owner: Any = None

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.dtype.bytes_for(last + 1)

    def unpacked(self, dtype: DType, axis: int) -> View:
        """These bytes as elements of `dtype`, which follow each other along `axis`."""
        axis %= len(self.shape)
        if self.dtype.bits != 8 or (
            self.strides[axis] != 1 and min(self.shape[axis], self.span) > 1
        ):
            raise Error(f"packed {dtype} must be bytes that are contiguous along the packed axis")
        if any(n > 1 and s * 8 % dtype.bits for n, s in self._others(axis)):
            raise Error(f"each line of packed {dtype} must hold whole elements; pad it to 3 bytes")
        shape = [n * 8 // dtype.bits if i == axis else n for i, n in enumerate(self.shape)]
        strides = [1 if i == axis else s * 8 // dtype.bits for i, s in enumerate(self.strides)]
        return self._replace(shape=tuple(shape), strides=tuple(strides), dtype=dtype)

    def _others(self, axis: int) -> list[tuple[int, int]]:
        return [
            pair for i, pair in enumerate(zip(self.shape, self.strides, strict=True)) if i != axis
        ]


def host_view(array: np.ndarray) -> View:
    """An ndarray as it is. Elements narrower than a byte must have been packed."""
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        raise Error("the array is byte-swapped, or a field of records; copy it with .astype")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(array.ctypes.data, array.shape, strides, dtypes.dtype(array.dtype), None, array)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides with no gaps. `order` lists the dimensions, slowest first."""
    faster = [order[order.index(dim) + 1 :] for dim in range(len(shape))]
    return tuple(math.prod(max(shape[dim], 1) for dim in dims) for dims in faster)


def upload(gpu: Gpu, array: np.ndarray | View, stream: int = 0) -> View:
    """A copy in device memory, with the same strides and alignment."""
    view = array if isinstance(array, View) else host_view(array)
    size, shift = host_view(view.owner).span, view.address % _KEPT_ALIGNMENT
    memory = Memory(gpu, size + shift)
    if size:
        gpu.upload(memory.address + shift, view.address, size, stream)
    return view._replace(address=memory.address + shift, gpu=gpu, owner=memory)


def download(view: View, into: np.ndarray, stream: int = 0) -> np.ndarray:
    """Fill the array that `upload` copied, or one laid out like it. Its gaps are left alone."""
    assert view.gpu
    staged = np.empty(host_view(into).span, np.uint8)
    if staged.size:
        view.gpu.download(staged.ctypes.data, view.address, staged.size, stream)
        into[...] = np.ndarray(into.shape, into.dtype, staged, strides=into.strides)
    return into
