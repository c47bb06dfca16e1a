"""Operands that are more than an array: packed, block-scaled or pre-shuffled."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.api import autograd, blocks
from rocroller.api.blocks import Block, Shares
from rocroller.api.quantizing import scaled_subscripts
from rocroller.api.quantizing.stored_arrays import (
    cropped,
    holds_e8m0,
    like,
    part_view,
    to_numpy,
    view_as,
)
from rocroller.api.specs import is_array, is_number, subscripted, swapped
from rocroller.command import SHUFFLED_SCALES, Blocking, storage
from rocroller.command.product import MX_BLOCK, MX_TYPES
from rocroller.dtypes import E8M0_BIAS, DType
from rocroller.errors import Error
from rocroller.runtime import View, arrays

PARTS = ("data", "scales", "zeros", "global_scale", "order")
SHUFFLED = {None: (), "data": ("data",), "scales": ("scales",), "both": ("data", "scales")}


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
        *items, rows, depth = scaled_subscripts.for_each_axis(index, self.shape, self.transposed)
        if not (isinstance(rows, slice) and isinstance(depth, slice) and depth == slice(None)):
            raise Error(
                "a Scaled gives only matrices of its stack, and slices of their rows; for anything "
                "else, subscript its .dequantize()"
            )
        matrices = self._matrices(items)
        return matrices if rows == slice(None) else matrices._rows(rows)

    def _matrices(self, items: Sequence[Any]) -> Scaled:
        picks = [
            scaled_subscripts.pick_of(item, self.stored_shape[dim])
            for dim, item in enumerate(items)
        ]
        stack = [len(pick) for pick in picks if isinstance(pick, range)]
        parts = {
            name: scaled_subscripts.picked(part, picks)
            for name, part in self._parts.items()
            if name != "order" and not is_number(part)
        }
        return replace(self, stored_shape=(*stack, *self.stored_shape[len(picks) :]), **parts)

    def _rows(self, item: slice) -> Scaled:
        *stack, count, k = self.stored_shape
        kept = scaled_subscripts.pick_of(item, count)
        assert isinstance(kept, range)
        if self.shuffled:
            raise Error("a shuffled operand's rows lie in blocks; slice it before rr.shuffle")
        parts = {}
        for name, part in self._parts.items():
            if name != "order" and not is_number(part):
                share = 1 if name == "data" else self._shares(name, tuple(part.shape))[-2]
                parts[name] = subscripted(
                    part, (..., scaled_subscripts.blocks_of(kept, share), slice(None))
                )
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
        with arrays.needing_memory(self.shape):
            values = self._on_host("data").astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.zeros is not None:
                values -= self._for_each_element("zeros")
            for name in ("scales", "global_scale"):
                if name in self._parts:
                    values *= self._for_each_element(name)
        if self.order is not None:
            values = values[..., np.argsort(self._on_host("order"))]
        return like(values.swapaxes(-1, -2) if self.transposed else values, self.data)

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
        return self.block == MX_BLOCK and is_array(self.scales) and holds_e8m0(self.scales)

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
                view, shape = view_as(self.dtype, part), self.stored_shape
            elif name in ("scales", "global_scale") and is_number(part):
                continue
            elif name == "order":
                view, shape = part_view(name, part), self.stored_shape[-1:]
            else:
                view = part_view(name, part)
                shape = blocks.counts(self.stored_shape, self._shares(name, view.shape))
            views[name] = cropped(view, shape, blockings.get(name), name)
        return views

    def _on_host(self, name: str) -> np.ndarray:
        """The elements of one of its arrays, neither packed nor shuffled."""
        stored, view = to_numpy(self._parts[name]), self._views()[name]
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


def let_torch_load() -> None:
    """By default, `torch.load` refuses every class that it has not been told of."""
    if torch := sys.modules.get("torch"):
        torch.serialization.add_safe_globals([Scaled])
