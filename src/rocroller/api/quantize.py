"""Turning an array into a quantised operand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.api import autograd
from rocroller.api.scaled import MX_TYPES, Scaled, _array_view, _like, _numpy, _store
from rocroller.command import SCALE_BLOCK
from rocroller.command.reference import cast
from rocroller.dtypes import fp4
from rocroller.errors import Error
from rocroller.expr import ceil_div

_E8M0_BIAS, _E8M0_NAN = 127, 255


@autograd.unrecorded
def quantize(array: Any, dtype: Any = fp4, axis: int = -1) -> Scaled:
    """`array` in an MX format: blocks of 32 along `axis`, which must be K, share a scale.

    The scales follow the OCP Microscaling specification: a block's largest value falls in the
    type's top binade. A block that holds NaN or infinity becomes all NaN. This runs on the host.
    """
    import ml_dtypes

    dtype, rank = dtypes.dtype(dtype), len(_array_view(array, "what is quantized").shape)
    if dtype not in MX_TYPES:
        raise Error(f"{dtype} is no MX type; use one of {', '.join(map(str, MX_TYPES))}")
    if rank > 1 and axis in (-2, rank - 2):
        return quantize(array.swapaxes(-1, -2), dtype).mT
    if axis not in (-1, rank - 1):
        raise Error(f"axis cannot be {axis!r:.20}; blocks lie along one of the last two axes")
    values = _numpy(array)
    values = values.astype(np.float64 if values.itemsize > 4 else np.float32, order="C")
    *batch, k = values.shape
    count = ceil_div(k, SCALE_BLOCK)
    padding = [(0, 0)] * len(batch) + [(0, count * SCALE_BLOCK - k)]
    blocks = np.pad(values, padding).reshape(*batch, count, SCALE_BLOCK)
    largest = np.abs(blocks).max(-1)
    finite = np.isfinite(largest)
    top = math.frexp(float(ml_dtypes.finfo(dtype.numpy).max))[1]
    exponents = np.where(largest > 0, np.frexp(largest)[1] - top, -_E8M0_BIAS)
    exponents = exponents.clip(-_E8M0_BIAS, _E8M0_BIAS)
    shrunk = np.ldexp(np.where(finite[..., None], blocks, 0), -exponents[..., None])
    elements = cast(shrunk.reshape(*batch, count * SCALE_BLOCK)[..., :k], dtype)
    scales = np.where(finite, exponents + _E8M0_BIAS, _E8M0_NAN).astype(np.uint8)
    return Scaled(_store(elements, array), _like(scales, array), dtype, values.shape)
