"""Quantisation on the host. Where a kernel can do the same, it gives the same bits.

In every scheme, a block that holds NaN or infinity gets a scale of NaN, and codes of 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.api import blocks
from rocroller.api.quantizing import schemes
from rocroller.api.quantizing.schemes import Scheme
from rocroller.command.codes import largest
from rocroller.command.quantizing import LEAST_PEAK, top_exponent
from rocroller.command.reference import cast
from rocroller.dtypes import E8M0_BIAS, E8M0_NAN, DType, bf16, f16, fp8, i4, u4

Parts = dict[str, np.ndarray]  # by the names that a Scaled gives them; "data" is not yet packed


def quantized(values: np.ndarray, scheme: Scheme) -> Parts:
    is_wide = scheme.kind == schemes.MX and values.itemsize > 4
    # A kernel applies a 16-bit scale to two weights at once, which is far faster.
    has_narrow_scales = scheme.dtype in (i4, u4) and values.dtype in (f16.numpy, bf16.numpy)
    with np.errstate(over="ignore", under="ignore"):
        wide = values.astype(np.float64 if is_wide else np.float32, order="C")
        tiled = _Tiled(wide, scheme, values.dtype if has_narrow_scales else np.dtype(np.float32))
        parts = _BY_KIND[scheme.kind](tiled, scheme.dtype)
    is_linear = scheme.kind in (schemes.SYMMETRIC, schemes.WITH_ZEROS)
    if is_linear and scheme.block[0] == 1 and scheme.block[1]:
        # Adjacent rows have adjacent scales, which is how a product loads them fastest.
        for name in parts.keys() - {"data"}:
            parts[name] = np.moveaxis(np.moveaxis(parts[name], -1, 0).copy(), 0, -1)
    return parts


class _Tiled:
    """An array in blocks.

    Attributes:
        values: With 0 throughout each block that is not finite.
        is_finite: For each block.
        peak: Each block's largest magnitude, of those values.
    """

    def __init__(self, values: np.ndarray, scheme: Scheme, scale_type: np.dtype) -> None:
        self._scale_type = scale_type
        self._shares = blocks.for_each_dim(scheme.block, values.ndim)
        self._shape = values.shape
        peak = self.reduced(np.maximum, np.abs(values))
        self.is_finite = np.isfinite(peak)
        self.peak = np.where(self.is_finite, peak, 0)
        self.values = np.where(self.spread(self.is_finite), values, 0)

    def reduced(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """For each block."""
        for dim, share in reversed(list(enumerate(self._shares))):
            if share is None:
                values = function.reduce(values, dim, keepdims=True, initial=0)
            elif share > 1:
                values = function.reduceat(values, np.arange(0, self._shape[dim], share), dim)
        return values

    def spread(self, per_block: np.ndarray) -> np.ndarray:
        """In a shape that broadcasts against the values."""
        for dim, share in enumerate(self._shares):
            if share not in (None, 1):
                per_block = per_block.take(np.arange(self._shape[dim]) // share, dim)
        return per_block

    def or_nan(self, scales: np.ndarray) -> np.ndarray:
        return np.where(self.is_finite, scales, np.float32("nan")).astype(self._scale_type)

    def rounded_up(self, scales: np.ndarray) -> np.ndarray:
        """To the type in which they are stored, so that none becomes 0 and no code is too large."""
        nearest = scales.astype(self._scale_type)
        above = np.nextafter(nearest, np.array(np.inf, self._scale_type))
        return np.where(nearest.astype(np.float32) < scales, above, nearest).astype(np.float32)

    def steps(self, scales: np.ndarray) -> np.ndarray:
        """The nearest whole number of them in each value, short of what would overflow."""
        import ml_dtypes

        most = np.floor(float(ml_dtypes.finfo(self._scale_type).max) / scales.astype(np.float64))
        most = self.spread(most.clip(max=2**8).astype(np.float32))
        return np.rint(self.values / self.spread(scales)).clip(-most, most)


def _mx(tiled: _Tiled, dtype: DType) -> Parts:
    """As the OCP Microscaling specification says, the peak falls in the type's top binade."""
    exponents = np.where(tiled.peak > 0, np.frexp(tiled.peak)[1] - top_exponent(dtype), -E8M0_BIAS)
    exponents = exponents.clip(-E8M0_BIAS, E8M0_BIAS)
    return {
        "data": cast(np.ldexp(tiled.values, tiled.spread(-exponents)), dtype),
        "scales": np.where(tiled.is_finite, exponents + E8M0_BIAS, E8M0_NAN).astype(np.uint8),
    }


def _symmetric(tiled: _Tiled, dtype: DType) -> Parts:
    scales = tiled.rounded_up(_step(tiled.peak, largest(dtype)))
    if dtype is i4:
        codes = cast(tiled.steps(scales), dtype)
    else:  # as a kernel does it
        ratios = tiled.values / tiled.spread(scales)
        codes = cast(ratios if dtype.kind == "float" else np.rint(ratios), dtype)
    return {"data": codes, "scales": tiled.or_nan(scales)}


def _with_zeros(tiled: _Tiled, dtype: DType) -> Parts:
    """The codes span a block's values and 0, which one of them is exactly."""
    top = largest(dtype)
    low = np.minimum(tiled.reduced(np.minimum, tiled.values), 0)
    high = np.maximum(tiled.reduced(np.maximum, tiled.values), 0)
    scales = tiled.rounded_up(_step(high.astype(np.float64) - low, top))
    zeros = np.rint(-low / scales).clip(0, top)
    codes = (tiled.steps(scales) + tiled.spread(zeros)).clip(0, top)
    parts = {"data": cast(codes, dtype), "zeros": zeros.astype(np.uint8)}
    return {**parts, "scales": tiled.or_nan(scales)}


def _nvfp4(tiled: _Tiled, dtype: DType) -> Parts:
    """One f32 for each matrix brings the blocks' scales into the range of E4M3."""
    matrix = tuple(range(tiled.peak.ndim))[-2:]
    overall = _step(tiled.peak.max(matrix, keepdims=True, initial=0), largest(dtype) * largest(fp8))
    scales = cast(tiled.or_nan(tiled.peak / np.float32(largest(dtype)) / overall), fp8)
    steps = tiled.spread(scales.astype(np.float32) * overall)
    ratios = np.divide(tiled.values, steps, np.zeros_like(tiled.values), where=steps > 0)
    return {"data": cast(ratios, dtype), "scales": scales, "global_scale": overall}


def _step(span: np.ndarray, codes: float) -> Any:
    """The f32 of which so many cover a span."""
    return (np.maximum(span, LEAST_PEAK) / codes).astype(np.float32)


_BY_KIND: dict[str, Callable[[_Tiled, DType], Parts]] = {
    schemes.MX: _mx,
    schemes.SYMMETRIC: _symmetric,
    schemes.WITH_ZEROS: _with_zeros,
    schemes.NVFP4: _nvfp4,
}
