"""Operands that are more than an array: packed, block-scaled or pre-shuffled."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.api import autograd, blocks
from rocroller.api.blocks import Block, Shares
from rocroller.api.specs import is_array, is_number, subscripted, swapped, view_of, whole_numbers
from rocroller.command import SHUFFLED_SCALES, Blocking, storage
from rocroller.command.product import MX_BLOCK, SCALE_TYPES, WEIGHT_TYPES, ZERO_TYPES
from rocroller.command.product import MX_TYPES as MX_TYPES
from rocroller.dtypes import E8M0_BIAS, DType, e8m0, f32, fp4, i32, i64, u8
from rocroller.errors import Error
from rocroller.runtime import View, arrays

PARTS = ("data", "scales", "zeros", "global_scale", "order")
SHUFFLED = {None: (), "data": ("data",), "scales": ("scales",), "both": ("data", "scales")}
_PART_TYPES = {
    "scales": SCALE_TYPES,
    "zeros": ZERO_TYPES,
    "global_scale": (f32,),
    "order": (i32, i64),
}
_NVFP4_DEPTH = 16


class _NoSuchMatrixError(Error, IndexError):
    """An IndexError too, so that a loop over a stack ends."""


@dataclass(frozen=True, eq=False, repr=False)
class Scaled:
    """An operand of `@` in its stored form. `rr.scaled`, `rr.quantize` and `rr.shuffle` make one.

    An element stands for (its code - its zero) * its scale * the global scale. With no copy,
    `w[e]` and `w[a:b]` pick matrices from a stack, and `w[..., 0::2, :]` picks their rows.

    Attributes:
        data: The codes [..., rows, K], as packed bytes if they are narrower than one.
        scales: One for each block, one number for all, or None.
        dtype: The codes' type.
        block: The rows and k that share a scale and a zero. None stands for all of either.
        zeros: One for each block, or None.
        global_scale: A number, an array that broadcasts to [..., rows, 1], or None.
        order: For each stored column, the column of the matrix that it is; or None.
    """

    data: Any
    scales: Any
    dtype: DType
    stored_shape: tuple[int, ...]
    transposed: bool = False
    shuffled: str | None = None
    block: Block = MX_BLOCK
    zeros: Any = None
    global_scale: Any = None
    order: Any = None

    def __repr__(self) -> str:
        block = "" if self.block == MX_BLOCK else f", block={self.block}"
        others = "".join(f", with {name}" for name in PARTS[2:] if name in self._parts)
        return f"Scaled({self.shape}, {self.dtype}{block}{others}, shuffled={self.shuffled})"

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, so that `torch.load` has only this class to trust."""
        let_torch_load()
        numbers = {name: float(x) for name, x in self._parts.items() if is_number(x)}
        return vars(self) | numbers | {"dtype": self.dtype.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, dtype=dtypes.dtype(state["dtype"]))

    def __getitem__(self, index: Any) -> Scaled:
        *items, rows, depth = _for_each_axis(index, self.shape, self.transposed)
        if not (isinstance(rows, slice) and isinstance(depth, slice) and depth == slice(None)):
            raise Error(
                "a Scaled gives only matrices of its stack, and slices of their rows; for anything "
                "else, subscript its .dequantize()"
            )
        matrices = self._matrices(items)
        return matrices if rows == slice(None) else matrices._rows(rows)

    def _matrices(self, items: Sequence[Any]) -> Scaled:
        picks = [_pick(item, self.stored_shape[dim]) for dim, item in enumerate(items)]
        stack = [len(pick) for pick in picks if isinstance(pick, range)]
        parts = {
            name: _picked(part, picks)
            for name, part in self._parts.items()
            if name != "order" and not is_number(part)
        }
        return replace(self, stored_shape=(*stack, *self.stored_shape[len(picks) :]), **parts)

    def _rows(self, item: slice) -> Scaled:
        *stack, count, k = self.stored_shape
        kept = _pick(item, count)
        assert isinstance(kept, range)
        if self.shuffled:
            raise Error("a shuffled operand's rows lie in blocks; slice it before rr.shuffle")
        parts = {}
        for name, part in self._parts.items():
            if name != "order" and not is_number(part):
                share = 1 if name == "data" else self._shares(name, tuple(part.shape))[-2]
                parts[name] = subscripted(part, (..., _blocks_of(kept, share), slice(None)))
        return replace(self, stored_shape=(*stack, len(kept), k), **parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements."""
        return swapped(self.stored_shape, -1, -2) if self.transposed else self.stored_shape

    @property
    def device(self) -> Any:
        """That of its data."""
        return self.data.device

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

    def to(self, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Scaled:
        """With all its PyTorch tensors on `device`. Its types cannot change."""
        if dtype is not None or isinstance(device, DType) or type(device).__name__ == "dtype":
            raise Error("a Scaled keeps its types; use .dequantize(), or rr.quantize on that")
        if not self._is_torchs:
            raise Error("only PyTorch's tensors have .to; move the arrays, and wrap them again")
        return self._mapped(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    @autograd.unrecorded
    def dequantize(self) -> Any:
        """The values as a float32 array, of the data's library and on its device."""
        values = self._on_host("data").astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.zeros is not None:
                values -= self._for_each_element("zeros")
            for name in ("scales", "global_scale"):
                if name in self._parts:
                    values *= self._for_each_element(name)
        if self.order is not None:
            values = values[..., np.argsort(self._on_host("order"))]
        return _like(values.swapaxes(-1, -2) if self.transposed else values, self.data)

    @property
    def _arrays(self) -> tuple[Any, ...]:
        """Its PARTS, each an array, a number or None."""
        return self.data, self.scales, self.zeros, self.global_scale, self.order

    @property
    def _parts(self) -> dict[str, Any]:
        return {name: x for name, x in zip(PARTS, self._arrays, strict=True) if x is not None}

    @property
    def _is_torchs(self) -> bool:
        return all(is_number(x) or autograd.tensors_of([x]) for x in self._parts.values())

    @property
    def _has_mx_scales(self) -> bool:
        return self.block == MX_BLOCK and is_array(self.scales) and _holds_e8m0(self.scales)

    @property
    def _has_mx_number(self) -> bool:
        """Whether its scale is one number that E8M0 holds. That has a NaN too."""
        if not is_number(self.scales) or self.block != MX_BLOCK or self.dtype not in MX_TYPES:
            return False
        fraction, exponent = math.frexp(self.scales)
        return math.isnan(fraction) or (fraction == 0.5 and abs(exponent - 1) <= E8M0_BIAS)

    @property
    def _blockings(self) -> dict[str, Blocking]:
        """How its parts are pre-shuffled, for those that are."""
        row_bytes = 16 if self.dtype.bits != 6 else 24
        tiles = Blocking.tiles(16, row_bytes * 8 // self.dtype.bits)
        return {x: tiles if x == "data" else SHUFFLED_SCALES for x in SHUFFLED[self.shuffled]}

    def _mapped(self, function: Callable[[Any], Any]) -> Scaled:
        """With a function of each of its arrays."""
        return replace(self, **{n: function(x) for n, x in self._parts.items() if not is_number(x)})

    def _shares(self, name: str, shape: Sequence[int]) -> Shares:
        """Of its scales, zeros or global scale, which have this shape."""
        block = blocks.PER_ROW if name == "global_scale" else self.block
        shares = blocks.for_each_dim(block, len(self.stored_shape))
        may_repeat = len(shares) - (1 if name == "global_scale" else 2)
        return tuple(
            None if dim < may_repeat and shape[dim : dim + 1] == (1,) and extent != 1 else share
            for dim, (share, extent) in enumerate(zip(shares, self.stored_shape, strict=True))
        )

    def _views(self) -> dict[str, View]:
        """Its arrays, checked, untransposed and without their padding."""
        views, blockings = {}, self._blockings
        if "scales" in blockings and is_array(self.scales) and not self._has_mx_scales:
            raise Error("only MX scales are ever shuffled; give shuffled='data'")
        for name, part in self._parts.items():
            if name == "data":
                view, shape = _as(self.dtype, part), self.stored_shape
            elif name in ("scales", "global_scale") and is_number(part):
                continue
            elif name == "order":
                view, shape = _part_view(name, part), self.stored_shape[-1:]
            else:
                view = _part_view(name, part)
                shape = blocks.counts(self.stored_shape, self._shares(name, view.shape))
            views[name] = _cropped(view, shape, blockings.get(name), name)
        return views

    def _on_host(self, name: str) -> np.ndarray:
        """The elements of one of its arrays, neither packed nor shuffled."""
        stored, view = _numpy(self._parts[name]), self._views()[name]
        if view.dtype.bits < 8:
            count = stored.shape[-1] * 8 // view.dtype.bits
            stored = dtypes.unpack(stored.view(np.uint8), view.dtype, count)
        if blocking := self._blockings.get(name):
            stored = storage.unshuffle(stored, blocking, *view.shape[-2:])
        return stored[tuple(map(slice, view.shape))].view(view.dtype.numpy)

    def _for_each_element(self, name: str) -> Any:
        """Its scales, zeros or global scale in f32, in a shape that broadcasts to the data's."""
        if is_number(self._parts[name]):
            return np.float32(self._parts[name])
        values = self._on_host(name).astype(np.float32)
        for dim, share in enumerate(self._shares(name, values.shape)):
            if share not in (1, None):
                values = values.take(np.arange(self.stored_shape[dim]) // share, dim)
        return values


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
    stored = elements_of(data)[1] if is_traced else _array_view(data, "data").dtype
    if dtype is None and stored is u8:
        raise Error("the data is plain bytes; say what they hold, as in dtype=rr.fp4")
    dtype = stored if dtype is None else dtypes.dtype(dtype)
    if shuffled not in SHUFFLED:
        raise Error(f"shuffled cannot be {shuffled!r:.40}; give 'data', 'scales', 'both' or None")
    if (scales is not None or global_scale is not None) and dtype not in WEIGHT_TYPES:
        raise Error(f"{dtype} has no block scales; use one of {', '.join(map(str, WEIGHT_TYPES))}")
    if is_traced:
        *batch, k = elements_of(data)[0]
        extents = (*batch, k * stored.bits // dtype.bits) if shape is None else tuple(shape)
    else:
        if isinstance(data, np.ndarray) and stored.bits < 8 and stored is dtype:
            shape, data = shape or data.shape, storage.packed(data)
        extents = _as(dtype, data).shape if shape is None else whole_numbers(shape, "shape")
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


def let_torch_load() -> None:
    """By default, `torch.load` refuses every class that it has not been told of."""
    if torch := sys.modules.get("torch"):
        torch.serialization.add_safe_globals([Scaled])


def _is_array(part: Any, name: str, or_number: bool = True) -> bool:
    """Refuses what is neither an array, None nor an allowed number."""
    if part is None or (or_number and is_number(part)):
        return False
    if not (autograd.tensors_of([part]) or is_array(part)) or not hasattr(part, "shape"):
        kinds = "an array or a number" if or_number else "an array"
        raise Error(f"{name} must be {kinds}, not {type(part).__name__}")
    return True


def _holds_e8m0(scales: Any) -> bool:
    return dtypes.dtype(scales.dtype) in (u8, e8m0)


def _block_of(scales: Any, given: Any, shape: Sequence[int]) -> Block:
    block = None if given is None else blocks.checked(given)
    if not _is_array(scales, "scales"):
        return MX_BLOCK if scales is None or block in (None, MX_BLOCK) else blocks.PER_TENSOR
    if block is None:
        return MX_BLOCK if _holds_e8m0(scales) else blocks.inferred(scales.shape, shape)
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
    if is_on_host and (np.sort(order) != np.arange(len(order))).any():
        raise Error("order must name each column once; for GPTQ's g_idx, give its argsort")


def _for_each_axis(index: Any, shape: Sequence[int], transposed: bool) -> list[Any]:
    """The items of a subscript, in the order in which the axes are stored."""
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [at for at, item in enumerate(items) if item is ...]
    spare = len(shape) - len(items) + len(dots)
    if spare < 0 or len(dots) > 1 or len(shape) < 2:
        raise Error(f"too many indices for a Scaled of shape {tuple(shape)}; give fewer")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * spare
    return list(swapped(items, -1, -2)) if transposed else items


def _blocks_of(rows: range, share: int | None) -> slice:
    """Those that hold the rows, if so many share each."""
    if share is None:
        return slice(None)
    if share > 1 and (rows.start % share or rows.step > 1):
        raise Error(f"{share} rows share each scale; slice from a multiple of that, with no step")
    first = rows.start // share
    return slice(first, (rows.stop + share - 1) // share if rows else first, rows.step)


def _pick(item: Any, extent: int) -> int | range:
    try:
        pick = range(extent)[item if isinstance(item, slice) else operator.index(item)]
    except IndexError:
        raise _NoSuchMatrixError(f"there is no matrix {item} in a stack of {extent}") from None
    except (TypeError, ValueError):
        pick = None
    if pick is None or isinstance(item, bool) or (isinstance(pick, range) and pick.step < 0):
        raise Error(f"a stack has no index {item!r:.40}; give a whole number or a rising slice")
    return pick


def _picked(array: Any, picks: Sequence[int | range]) -> Any:
    index: list[Any] = []
    for pick, extent in zip(picks, array.shape, strict=False):
        if isinstance(pick, range):
            is_shared = extent == 1 and len(pick) > 0
            index.append(slice(None) if is_shared else slice(pick.start, pick.stop, pick.step))
        else:
            index.append(0 if extent == 1 else pick)
    return subscripted(array, (*index, ...))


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


def _part_view(name: str, array: Any) -> View:
    view = _array_view(array, name)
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


def _cropped(view: View, shape: tuple[int, ...], blocking: Blocking | None, what: str) -> View:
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
