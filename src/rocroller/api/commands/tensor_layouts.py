"""The contiguous axis and the alignment that a Command promises of each tensor, for its example."""

from __future__ import annotations

import math

from rocroller.api.commands.grouping import Placed
from rocroller.api.language.frames import Frame
from rocroller.api.language.terms import K
from rocroller.api.signature import Extents, Signature
from rocroller.command import Tensor
from rocroller.command.tensor import ALIGNMENTS, TABLE, axis_of
from rocroller.dtypes import e8m0
from rocroller.runtime import View


class TensorLayouts:
    """`fast_axis` is the contiguous one of the first output, once that is known."""

    def __init__(self, signature: Signature, frame: Frame, reduces: bool, max_align: int) -> None:
        self._signature, self._frame = signature, frame
        self._reduces, self._max_align = reduces, max_align
        self.fast_axis: str | None = None

    def tensor(
        self,
        name: str,
        placed: Placed,
        extents: Extents,
        sizes: tuple[str, ...],
        preferred: str | None = None,
    ) -> Tensor:
        """The layout that takes `placed` as it is, or else the one that its copies will have."""
        signature, (view, dims, _), axes = self._signature, placed, tuple(map(axis_of, sizes))
        dense = [axis for axis in axes if axis not in ("b", TABLE)]
        along = {dim: axis_of(size) for size in sizes for dim in signature.groups[size]}
        adjacent = [along.get(dim) for dim, s in zip(dims, view.strides, strict=True) if s == 1]
        units: list[str | None] = [axis for axis in adjacent[::-1] if axis in dense]
        if preferred in units:
            units.insert(0, preferred)
        if K in axes and preferred:
            units = [preferred]
        if K not in axes and not preferred:
            units.append(None)
        for unit in units:
            fitted = signature.collapse(view, dims, extents, sizes, unit)
            if fitted and not _has_crowded_lines(fitted, axes, unit):
                break
        else:
            unit = preferred or (dense[-1] if dense else None)
            dims = signature.widened(dims, sizes)
            copy = signature.dense(view, dims, extents, sizes, unit)
            fitted = signature.collapse(copy, dims, extents, sizes, unit)
        assert fitted
        align = self._alignment(fitted, axes, unit if self._has_wide_accesses(axes, unit) else None)
        return Tensor(name, view.dtype, axes, unit, align, sizes=sizes)

    def _has_wide_accesses(self, axes: tuple[str, ...], unit: str | None) -> bool:
        """Whether alignment would buy speed. Elsewhere, relying on it would only refuse sizes."""
        groups = self._signature.groups
        if K in axes:
            return True
        if self._reduces:  # a row's one result, or one input, is a small part of the traffic
            stores_rows = any(output.shape[-1] in output.dims for output in self._frame.outputs)
            return "n" in axes and (unit == "n" or not stores_rows)
        if K in groups and not (groups["m"] and groups["n"]):
            return False  # with a vector for an operand, all that counts is reading the matrix
        is_products_matrix = K in groups and {"m", "n"} <= set(axes)
        return is_products_matrix or unit == self.fast_axis

    def _alignment(self, view: View, axes: tuple[str, ...], unit: str | None) -> int:
        """16 bytes or the least there is, so that a kernel for odd sizes takes them all."""
        least = max(view.dtype.bits // 8, 1)
        if unit is None:
            return least
        counts = [
            extent if axis == unit else stride * (extent > 1)
            for axis, extent, stride in zip(axes, view.shape, view.strides, strict=True)
        ]
        bits = math.gcd(view.address * 8, *(count * view.dtype.bits for count in counts))
        has_short_rows = view.dtype.bits < 8 or view.dtype is e8m0
        offered = ALIGNMENTS if has_short_rows else ALIGNMENTS[:1]
        fitting = [size for size in offered if bits % (8 * size) == 0]
        return max(min(max(fitting, default=least), self._max_align), least)


def _has_crowded_lines(view: View, axes: tuple[str, ...], unit: str | None) -> bool:
    """Whether the word in which one k's line of an operand ends reaches past the next k's line.

    The loads need room for that, which a single column of bytes or a stride of 0 does not leave.
    """
    if K not in axes or unit in (K, None):
        return False
    extent, stride = (dict(zip(axes, each, strict=True)) for each in (view.shape, view.strides))
    padding = -extent[unit] * view.dtype.bits % 32
    return extent[K] > 1 and stride[K] * view.dtype.bits < padding
