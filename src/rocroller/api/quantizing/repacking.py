"""Storing an operand's values in another way: pre-shuffled, or in a chip's own FP8."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from rocroller.api import autograd, blocks
from rocroller.api.quantizing.stored_arrays import like, padded, stored_like, to_numpy
from rocroller.api.quantizing.wrapping import scaled
from rocroller.api.scaled import SHUFFLED, Scaled
from rocroller.api.specs import Spec, is_array, spec, view_of
from rocroller.command import storage
from rocroller.command.reference import cast
from rocroller.dtypes import FP8_TYPES, DType, bf8, bf16, f32, fp8, u8
from rocroller.errors import Error, UnsupportedError
from rocroller.runtime import arrays
from rocroller.target import lookup

_SIGN = 0x80  # alone, it is -0 in OCP's types and NaN in FNUZ
_LARGEST_FINITE_CODE = {fp8: 0x7E, bf8: 0x7B}


@autograd.unrecorded
def shuffle(operand: Any, parts: str | None = None) -> Scaled:
    """A matrix [..., rows, K] reordered as matrix instructions read it: do this once, to weights.

    `parts` is "data", or with MX scales also "scales" or "both", which is then the default. This
    runs on the host.
    """
    source = operand if isinstance(operand, Scaled) else scaled(operand, None)
    has_scales = source._has_mx_scales
    parts = parts or ("both" if has_scales else "data")
    if parts not in SHUFFLED or (parts != "data" and not has_scales):
        raise Error(
            f"cannot shuffle {parts!r:.40}; give 'data', or with MX scales 'scales' or 'both'"
        )
    if len(source.shape) < 2:
        raise Error("only a matrix can be shuffled; give it two axes")
    result, changes = replace(source, shuffled=parts), {}
    for name in ("data", "scales") if has_scales else ("data",):
        blocking, view = result._blockings.get(name), source._views()[name]
        if isinstance(source.data, Spec):
            changes[name] = spec(padded(view.shape, blocking), view.dtype)
        else:
            elements = source._on_host(name)
            elements = storage.shuffle(elements, blocking) if blocking else elements
            changes[name] = stored_like(elements, source.data)
    return replace(result, **changes)  # type: ignore[arg-type]


@autograd.unrecorded
def convert_fp8(array: Any, arch: str) -> tuple[Any, float]:
    """FP8 data in the encoding that `arch` multiplies, and the factor to multiply results by.

    For a plain array the factor is 2 from OCP's E4M3 to FNUZ, whose range is half as wide, and
    otherwise 1. A `Scaled` keeps its exact values and its device, and its factor is always 1.
    """
    source = array.dtype if isinstance(array, Scaled) else view_of(array).dtype
    target = lookup(arch)
    if source not in FP8_TYPES:
        raise Error(f"the array is {source}, not FP8; convert it with its own library")
    if not target.fp8_types:
        raise UnsupportedError(f"{target.name} has no FP8; convert the data to bf16 or f16")
    (dtype,) = (type_ for type_ in target.fp8_types if type_.mantissa == source.mantissa)
    if isinstance(array, Scaled):
        return array if dtype is source else _in_fnuz(array, dtype), 1.0
    factor = 2.0 if source is fp8 and dtype is not fp8 else 1.0
    return like(cast(to_numpy(array).astype(np.float32) / factor, dtype), array), factor


def _in_fnuz(operand: Scaled, dtype: DType) -> Scaled:
    """The same bits stand for half as much there. It has no infinity, so that becomes NaN."""
    if operand.dtype not in _LARGEST_FINITE_CODE:
        raise Error(
            f"{dtype} cannot hold every {operand.dtype} value; use rr.quantize on its .dequantize()"
        )
    stored = u8 if view_of(operand.data).dtype is u8 else dtype
    if (library := arrays.library(operand.data)) is None:
        return _doubled(replace(operand, data=replace(operand.data, dtype=stored), dtype=dtype))
    codes, where = library.reinterpreted(operand.data, u8), library.module.where
    is_finite = codes % _SIGN <= _LARGEST_FINITE_CODE[operand.dtype]
    codes = where(is_finite, where(codes == _SIGN, 0, codes), _SIGN)
    return _doubled(replace(operand, data=library.reinterpreted(codes, stored), dtype=dtype))


def _doubled(operand: Scaled) -> Scaled:
    if operand.scales is None:
        return replace(operand, scales=2.0, block=blocks.PER_TENSOR)
    if not is_array(operand.scales) or view_of(operand.scales).dtype in (f32, bf16):
        return replace(operand, scales=_twice(operand.scales))
    # A narrower scale could overflow.
    factor = operand.global_scale
    return replace(operand, global_scale=2.0 if factor is None else _twice(factor))


def _twice(scales: Any) -> Any:
    return scales if isinstance(scales, Spec) else scales + scales
