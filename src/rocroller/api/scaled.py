"""Operands that are more than an array: packed, block-scaled or pre-shuffled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.api import autograd
from rocroller.api.specs import Spec, is_array, is_number, spec, swapped, view_of, whole_numbers
from rocroller.command import SCALE_BLOCK, SHUFFLED_SCALES, Blocking, storage
from rocroller.command.reference import cast
from rocroller.dtypes import FP8_TYPES, DType, bf6, bf8, e8m0, fp4, fp6, fp8, u8
from rocroller.errors import Error, UnsupportedError
from rocroller.expr import ceil_div
from rocroller.runtime import View, arrays
from rocroller.target import lookup

MX_TYPES = (fp4, fp6, bf6, fp8, bf8)
_SHUFFLED = {None: (False, False), "data": (True, False), "scales": (False, True)}
_SHUFFLED["both"] = (True, True)


@dataclass(frozen=True, eq=False, repr=False)
class Scaled:
    """An operand of `@` in its stored form. `rr.scaled`, `rr.quantize` and `rr.shuffle` make one.

    Attributes:
        data: The elements [..., rows, K], as packed bytes if they are narrower than one.
        scales: E8M0 bytes [..., rows, K / 32], one power of two for all, or None.
        dtype: The elements' type.
    """

    data: Any
    scales: Any
    dtype: DType
    stored_shape: tuple[int, ...]
    transposed: bool = False
    shuffled: str | None = None

    def __repr__(self) -> str:
        return f"Scaled({self.shape}, {self.dtype}, shuffled={self.shuffled})"

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements."""
        return swapped(self.stored_shape, -1, -2) if self.transposed else self.stored_shape

    @property
    def mT(self) -> Scaled:
        """With the last two axes swapped. Nothing is copied."""
        return replace(self, transposed=not self.transposed and len(self.stored_shape) > 1)

    @property
    def T(self) -> Scaled:
        """The transpose of a matrix. Nothing is copied."""
        if len(self.stored_shape) > 2:
            raise Error("a batch of scaled matrices has no .T; use .mT to transpose each")
        return self.mT

    @property
    def _arrays(self) -> tuple[Any, Any]:
        return self.data, self.scales

    @property
    def _blockings(self) -> tuple[Blocking | None, Blocking | None]:
        """How the data, and how the scales, are pre-shuffled."""
        data, scales = _SHUFFLED[self.shuffled]
        row_bytes = 16 if self.dtype.bits != 6 else 24
        tiles = Blocking.tiles(16, row_bytes * 8 // self.dtype.bits)
        return tiles if data else None, SHUFFLED_SCALES if scales else None

    def _views(self) -> tuple[View, View | None]:
        """The elements and any block scales, untransposed and without their padding."""
        *batch, k = self.stored_shape
        data = _cropped(_as(self.dtype, self.data), self.stored_shape, self._blockings[0], "data")
        if not is_array(self.scales):
            return data, None
        shape = (*batch, ceil_div(k, SCALE_BLOCK))
        return data, _cropped(_as(e8m0, self.scales), shape, self._blockings[1], "scales")

    @autograd.unrecorded
    def dequantize(self) -> Any:
        """The values as a float32 array, of the data's library and on its device."""
        elements, scales = self._on_host()
        values = elements.astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            if scales is not None:
                values *= np.repeat(scales.astype(np.float32), SCALE_BLOCK, -1)[
                    ..., : values.shape[-1]
                ]
            elif self.scales is not None:
                values *= np.float32(self.scales)
        return _like(values.swapaxes(-1, -2) if self.transposed else values, self.data)

    def _on_host(self) -> tuple[np.ndarray, np.ndarray | None]:
        parts = []
        for array, view, blocking in zip(
            (self.data, self.scales), self._views(), self._blockings, strict=True
        ):
            if view is None:
                continue
            stored = _numpy(array)
            if view.dtype.bits < 8:
                count = stored.shape[-1] * 8 // view.dtype.bits
                stored = dtypes.unpack(stored.view(np.uint8), view.dtype, count)
            if blocking:
                stored = storage.unshuffle(stored, blocking, *view.shape[-2:])
            parts.append(stored[tuple(map(slice, view.shape))].view(view.dtype.numpy))
        return parts[0], parts[1] if parts[1:] else None


def scaled(
    data: Any,
    scales: Any,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    shuffled: str | None = None,
) -> Scaled:
    """Wrap a checkpoint's block-scaled matrix. Only ml_dtypes' 4- and 6-bit arrays are copied.

    Args:
        data: [..., rows, K] elements, or bytes with the elements packed along K, first one lowest.
        scales: [..., rows, K / 32] E8M0 values or their bytes, a power of two for all, or None.
        dtype: The element type, if `data` is plain bytes.
        shape: The shape in elements, if `data` is padded.
        shuffled: "data", "scales" or "both", if they are already in the order of `rr.shuffle`.
    """
    # While PyTorch traces, tensors have no memory to check. The call that takes them does that.
    is_traced = autograd.is_watched((data, scales)) and bool(autograd.tensors_of([data]))
    stored = elements_of(data)[1] if is_traced else _array_view(data, "data").dtype
    if dtype is None and stored is u8:
        raise Error("the data is plain bytes; say what they hold, as in dtype=rr.fp4")
    dtype = stored if dtype is None else dtypes.dtype(dtype)
    if shuffled not in _SHUFFLED:
        raise Error(f"shuffled cannot be {shuffled!r:.40}; give 'data', 'scales', 'both' or None")
    if scales is not None and dtype not in MX_TYPES:
        raise Error(f"{dtype} has no block scales; use one of {', '.join(map(str, MX_TYPES))}")
    if is_traced:
        *batch, k = elements_of(data)[0]
        extents = (*batch, k * stored.bits // dtype.bits) if shape is None else tuple(shape)
        return Scaled(data, scales, dtype, extents, shuffled=shuffled)
    if not (scales is None or is_array(scales) or is_number(scales)):
        raise Error(f"scales must be an array or a power of two, not {type(scales).__name__}")
    if isinstance(data, np.ndarray) and stored.bits < 8 and stored is dtype:
        shape, data = shape or data.shape, storage.packed(data)
    extents = _as(dtype, data).shape if shape is None else whole_numbers(shape, "shape")
    result = Scaled(data, scales, dtype, extents, shuffled=shuffled)
    result._views()
    return result


@autograd.unrecorded
def shuffle(operand: Any, parts: str | None = None) -> Scaled:
    """A matrix [..., rows, K] reordered as matrix instructions read it: do this once, to weights.

    `parts` is "data", "scales" or "both"; by default, all that it has. This runs on the host.
    """
    source = operand if isinstance(operand, Scaled) else scaled(operand, None)
    has_scales = is_array(source.scales)
    parts = parts or ("both" if has_scales else "data")
    if parts not in _SHUFFLED or (parts != "data" and not has_scales):
        raise Error(f"cannot shuffle {parts!r:.40}; give 'data', or with scales 'scales' or 'both'")
    if len(source.shape) < 2:
        raise Error("only a matrix can be shuffled; give it two axes")
    result = replace(source, shuffled=parts)
    if isinstance(source.data, Spec):
        views = zip(("data", "scales"), source._views(), result._blockings, strict=True)
        padded = {name: spec(_padded(v.shape, b), v.dtype) for name, v, b in views if v and b}
        return replace(result, **padded)  # type: ignore[arg-type]
    stored = zip(("data", "scales"), source._on_host(), result._blockings, strict=True)
    changes = {
        name: _store(storage.shuffle(elements, blocking) if blocking else elements, source.data)
        for name, elements, blocking in stored
        if elements is not None
    }
    return replace(result, **changes)


@autograd.unrecorded
def convert_fp8(array: Any, arch: str) -> tuple[Any, float]:
    """FP8 data in the encoding that `arch` multiplies, and the factor to multiply results by.

    The factor is 2 from OCP's E4M3 to FNUZ, whose range is half as wide, and otherwise 1.
    """
    source, target = view_of(array).dtype, lookup(arch)
    if source not in FP8_TYPES:
        raise Error(f"the array is {source}, not FP8; convert it with its own library")
    if not target.fp8_types:
        raise UnsupportedError(f"{target.name} has no FP8; convert the data to bf16 or f16")
    (dtype,) = (type_ for type_ in target.fp8_types if type_.mantissa == source.mantissa)
    factor = 2.0 if source is fp8 and dtype is not fp8 else 1.0
    return _like(cast(_numpy(array).astype(np.float32) / factor, dtype), array), factor


def elements_of(tensor: Any) -> tuple[tuple[Any, ...], DType]:
    """The shape and type of a PyTorch tensor's elements, as its View has them. It needs no data."""
    if str(tensor.dtype) != "torch.float4_e2m1fn_x2":
        return tuple(tensor.shape), dtypes.dtype(tensor.dtype)
    shape, strides = list(tensor.shape), tensor.stride()
    shape[-2 if strides[-2:-1] == (1,) != strides[-1:] else -1] *= 2
    return tuple(shape), fp4


def _array_view(array: Any, what: str) -> View:
    if not is_array(array) or not (view := view_of(array)).shape:
        raise Error(f"{what} must be an array with at least one axis, not {type(array).__name__}")
    return view


def _as(dtype: DType, array: Any) -> View:
    """The View of an array of `dtype`, or of bytes that hold it."""
    view = _array_view(array, "the data or its scales")
    if view.dtype is dtype:
        return view
    if view.dtype is not u8 or dtype.bits > 8:
        raise Error(f"an array of {view.dtype} cannot hold {dtype}; give {dtype} or uint8")
    return view.unpacked(dtype, -1) if dtype.bits < 8 else view._replace(dtype=dtype)


def _padded(shape: tuple[int, ...], blocking: Blocking) -> tuple[int, ...]:
    *batch, rows, k = shape
    return (*batch, rows + -rows % blocking.rows, k + -k % blocking.k)


def _cropped(view: View, shape: tuple[int, ...], blocking: Blocking | None, what: str) -> View:
    if blocking and (len(shape) < 2 or (view.strides[-1] != 1 and view.span)):
        raise Error(f"shuffled {what} must be a matrix with contiguous rows; copy it")
    needed = _padded(shape, blocking) if blocking else shape
    # Only bytes hide their extent, and only a shuffle is padded further than it must be.
    slack = 2 if blocking else int(view.dtype.bits < 8)
    fits = len(view.shape) == len(needed) and all(
        has >= needs if dim >= len(needed) - slack else has == needs
        for dim, (has, needs) in enumerate(zip(view.shape, needed, strict=True))
    )
    if not fits:
        raise Error(f"the {what} must have shape {needed}, not {view.shape}; check dtype and shape")
    return view._replace(shape=shape)


def _numpy(array: Any) -> np.ndarray:
    if (library := arrays.library(array)) is None:
        raise Error("a spec has no data; use rr.scaled on specs, or pass an array")
    return library.to_numpy(array)


def _like(values: np.ndarray, example: Any) -> Any:
    library = arrays.library(example)
    return library.from_numpy(values, example) if library else values


def _store(elements: np.ndarray, example: Any) -> Any:
    dtype = dtypes.dtype(elements.dtype)
    stored = storage.packed(elements) if dtype.bits < 8 else np.ascontiguousarray(elements)
    return _like(stored.view(np.uint8) if dtype is e8m0 else stored, example)
