"""`rr.scaled`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.api import autograd, blocks
from rocroller.api.blocks import Block
from rocroller.api.quantizing.stored_arrays import (
    array_view,
    elements_of,
    holds_e8m0,
    view_as,
)
from rocroller.api.scaled import SHUFFLED, Scaled
from rocroller.api.specs import is_array, is_number, subscripted, whole_numbers
from rocroller.command import storage
from rocroller.command.product import MX_BLOCK, WEIGHT_TYPES
from rocroller.dtypes import u8
from rocroller.errors import Error
from rocroller.runtime import arrays

_NVFP4_DEPTH = 16


def scaled(
    data: Any,
    scales: Any,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    shuffled: str | None = None,
    *,
    block: Sequence[int | None] | None = None,
    zeros: Any = None,
    global_scale: Any = None,
    order: Any = None,
) -> Scaled:
    """Wrap a quantised matrix as it is stored. Only ml_dtypes' 4- and 6-bit arrays are copied.

    Args:
        data: [..., rows, K] codes, or bytes with the codes packed along K, first one lowest.
        scales: One for each block, with any strides: f32, f16, bf16, E4M3, or E8M0 values or their
            bytes. Or one number for all, or None.
        dtype: The codes' type, if `data` is plain bytes.
        shape: The shape in elements, if `data` is padded.
        shuffled: "data", "scales" or "both", if they are already in the order of `rr.shuffle`.
        block: The rows and k that share a scale, with None or -1 for all of either. Without it,
            E8M0 scales are MX's (1, 32), and others must be one for each row, or one for all.
        zeros: Subtracted from integer codes. They have the shape of `scales`.
        global_scale: A further factor: a number, or f32 that broadcasts to [..., rows, 1].
        order: [K] integers. Stored column j meets column `order[j]` of the other operand.
    """
    # While PyTorch traces, tensors have no memory to check. The call that takes them does that.
    is_traced = autograd.is_watched((data, scales)) and len(autograd.tensors_of([data])) > 0
    stored = elements_of(data)[1] if is_traced else array_view(data, "data").dtype
    if dtype is None and stored is u8:
        raise Error("the data is plain bytes; say what they hold, as in dtype=rr.fp4")
    dtype = stored if dtype is None else dtypes.dtype(dtype)
    if not isinstance(shuffled, str | None) or shuffled not in SHUFFLED:
        raise Error(f"shuffled cannot be {shuffled!r:.40}; give 'data', 'scales', 'both' or None")
    if (scales is not None or global_scale is not None) and dtype not in WEIGHT_TYPES:
        raise Error(f"{dtype} has no block scales; use one of {', '.join(map(str, WEIGHT_TYPES))}")
    if is_traced:
        *batch, k = elements_of(data)[0]
        extents = (*batch, k * stored.bits // dtype.bits) if shape is None else tuple(shape)
    else:
        if isinstance(data, np.ndarray) and stored.bits < 8 and stored is dtype:
            shape, data = data.shape if shape is None else shape, storage.packed(data)
        extents = view_as(dtype, data).shape if shape is None else whole_numbers(shape, "shape")
    if zeros is not None and (dtype.kind == "float" or not _is_array(scales, "scales")):
        raise Error("zeros need integer codes and an array of scales; convert the one that is not")
    own_block = _block_of(scales, block, extents)
    if _is_array(scales, "scales"):
        scales = _with_all_axes(scales, extents, own_block)
    if _is_array(zeros, "zeros", or_number=False):
        zeros = _with_all_axes(zeros, extents, own_block)
    if _is_array(global_scale, "global_scale"):
        global_scale = _with_rank(global_scale, len(extents))
    parts = (zeros, global_scale, order)
    result = Scaled(data, scales, dtype, extents, False, shuffled, own_block, *parts)
    if not is_traced:
        _check(result)
    return result


def _is_array(part: Any, name: str, or_number: bool = True) -> bool:
    """Refuses what is neither an array, None nor an allowed number."""
    if part is None or (or_number and is_number(part)):
        return False
    if not (autograd.tensors_of([part]) or is_array(part)) or not hasattr(part, "shape"):
        kinds = "an array or a number" if or_number else "an array"
        raise Error(f"{name} must be {kinds}, not {type(part).__name__}")
    return True


def _block_of(scales: Any, given: Any, shape: Sequence[int]) -> Block:
    block = None if given is None else blocks.checked(given)
    if not _is_array(scales, "scales"):
        return MX_BLOCK if scales is None or block in (None, MX_BLOCK) else blocks.PER_TENSOR
    if block is None:
        return MX_BLOCK if holds_e8m0(scales) else blocks.inferred(scales.shape, shape)
    if block[1] == _NVFP4_DEPTH and dtypes.dtype(scales.dtype) is u8:
        raise Error(
            "these scales' bytes could be E4M3 or E8M0; view them as the type that they are"
        )
    return block


def _with_all_axes(part: Any, shape: Sequence[int], block: Block) -> Any:
    """Scales or zeros that are one for each row may lack K, and one for all may lack any axis."""
    if len(part.shape) >= len(shape):
        return part
    if tuple(part.shape) == tuple(shape[:-1]) and block[0] == 1:
        return subscripted(part, (..., None))
    return _with_rank(part, len(shape)) if all(n == 1 for n in part.shape) else part


def _with_rank(array: Any, rank: int) -> Any:
    missing = rank - len(array.shape)
    return subscripted(array, (*[None] * missing, ...)) if missing > 0 else array


def _check(operand: Scaled) -> None:
    views = operand._views()
    order: Any = views["order"].owner if "order" in views else None
    is_on_host = isinstance(order, np.ndarray)  # a look at a GPU's would have to wait for it
    if is_on_host and not _names_each_once(order):
        raise Error("order must name each column once; for GPTQ's g_idx, give its argsort")


def _names_each_once(order: np.ndarray) -> bool:
    with arrays.needing_memory(order.shape):
        return bool((np.sort(order) == np.arange(len(order))).all())
