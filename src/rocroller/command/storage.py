"""Between a tensor's elements and the array that a kernel reads: pre-shuffling and packing."""

from __future__ import annotations

import numpy as np

from rocroller import dtypes
from rocroller.command.tensor import Blocking, Tensor


def shuffle(elements: np.ndarray, blocking: Blocking) -> np.ndarray:
    """An array [..., rows, k] in block order. It is padded with zero bits to whole blocks."""
    *batch, rows, k = elements.shape
    padding = [(0, -rows % blocking.rows), (0, -k % blocking.k)]
    bits = np.pad(elements.view(f"u{elements.itemsize}"), [(0, 0)] * len(batch) + padding)
    bands = _as_bands(bits, blocking)
    order = np.argsort(_offsets(blocking, bits.shape[-1]))
    return np.take(bands, order, -1).reshape(bits.shape).view(elements.dtype)


def unshuffle(shuffled: np.ndarray, blocking: Blocking, rows: int, k: int) -> np.ndarray:
    """The inverse of `shuffle`, for an array that had `rows` × `k` elements."""
    offsets = _offsets(blocking, shuffled.shape[-1])
    elements = np.take(_as_bands(shuffled, blocking), offsets, -1).reshape(shuffled.shape)
    return elements[..., :rows, :k]


def stored(tensor: Tensor, elements: np.ndarray) -> np.ndarray:
    """`elements`, in the order of the tensor's axes, laid out as the tensor says.

    That is: shuffled by its Blocking, with its unit axis contiguous, and as bytes packed along that
    axis if the type is narrower than a byte.
    """
    if tensor.blocking:
        elements = shuffle(elements, tensor.blocking)
    if tensor.unit is None:
        return elements
    unit = tensor.axes.index(tensor.unit)
    lines = np.ascontiguousarray(np.moveaxis(elements, unit, -1))
    return np.moveaxis(packed(lines) if tensor.dtype.bits < 8 else lines, -1, unit)


def packed(elements: np.ndarray) -> np.ndarray:
    """`dtypes.pack`, with each line padded so that it ends on both a byte and an element."""
    group = dtypes.dtype(elements.dtype).group
    padding = [(0, 0)] * (elements.ndim - 1) + [(0, -elements.shape[-1] % group)]
    return dtypes.pack(np.pad(elements.view(np.uint8), padding).view(elements.dtype))


def _as_bands(array: np.ndarray, blocking: Blocking) -> np.ndarray:
    *batch, rows, k = array.shape
    return array.reshape(*batch, rows // blocking.rows, blocking.rows * k)


def _offsets(blocking: Blocking, k: int) -> np.ndarray:
    """Where each element of one row of blocks lies, in row-major order."""
    return blocking.offset(*np.indices((blocking.rows, k))).ravel()
