"""The formats of `convert(weights=...)`. Each is made on the weights' own device."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from rocroller.api import blocks
from rocroller.api.blocks import Block
from rocroller.api.defaults import choose_target
from rocroller.api.quantize import quantize
from rocroller.api.scaled import Scaled
from rocroller.command.codes import largest
from rocroller.command.product import MX_BLOCK
from rocroller.command.quantizing import LEAST_PEAK
from rocroller.dtypes import DType, fp4, fp8, i4
from rocroller.errors import Error
from rocroller.runtime import arrays
from rocroller.torch.pieces import pieces

_GROUP = 128
_LEAST_ROWS, _DEPTH_STEP = 16, 32


class WeightFormat(NamedTuple):
    dtype: DType
    block: Block
    scale_type: torch.dtype | None  # None for the model's own 16-bit type

    def describes(self, weight: Scaled) -> bool:
        own = (self.dtype.kind, self.dtype.bits, self.block)
        return (weight.dtype.kind, weight.dtype.bits, weight.block) == own


_FORMATS = {
    "fp8": WeightFormat(fp8, blocks.PER_ROW, torch.float32),
    "int4": WeightFormat(i4, (1, _GROUP), None),
    "mxfp4": WeightFormat(fp4, MX_BLOCK, torch.uint8),
}


def format_named(name: Any) -> WeightFormat | None:
    if name is None:
        return None
    if not isinstance(name, str) or name.strip().lower() not in _FORMATS:
        names = ", ".join(map(repr, _FORMATS))
        raise Error(f"weights cannot be {name!r:.40}; give None or one of {names}")
    return _FORMATS[name.strip().lower()]


def why_too_odd(rows: int, depth: int) -> str | None:
    if rows < _LEAST_ROWS:
        return f"it has fewer than {_LEAST_ROWS} outputs"
    if not depth:
        return "it has no inputs"
    return f"its inputs are no multiple of {_DEPTH_STEP}" if depth % _DEPTH_STEP else None


def check_devices(model: torch.nn.Module, format: WeightFormat, arch: str | None) -> None:
    """Raises whatever quantising would raise on the model's devices, while nothing has changed."""
    for device in {parameter.device for parameter in model.parameters()}:
        sample = torch.zeros(_LEAST_ROWS, _GROUP, dtype=torch.bfloat16, device=device)
        quantized(sample, format, arch)


def quantized(weight: torch.Tensor, format: WeightFormat, arch: str | None) -> Scaled:
    """Of [..., rows, K] with any strides, a few rows at a time."""
    weight = weight.detach()
    result = _empty(weight, format._replace(dtype=_code_type(format.dtype, weight, arch)))
    if weight.is_meta:
        return result
    for piece in pieces(weight.shape):
        codes, scales = _codes_and_scales(weight[piece], result.dtype, format.block)
        result.data.view(torch.uint8)[piece], result.scales[piece] = codes.view(torch.uint8), scales
    return result


def _code_type(dtype: DType, weight: torch.Tensor, arch: str | None) -> DType:
    """A chip decodes its own encoding of FP8 several times as fast as the other."""
    if dtype is not fp8:
        return dtype
    target = choose_target([fp8], arch, arrays.view(weight).gpu if weight.is_cuda else None)
    return max(target.fp8_types, key=lambda each: each.mantissa, default=fp8)


def _empty(weight: torch.Tensor, format: WeightFormat) -> Scaled:
    *stack, rows, depth = shape = tuple(weight.shape)
    data = weight.new_empty(*stack, rows, format.dtype.bytes_for(depth), dtype=torch.uint8)
    if format.dtype.bits == 8:  # code that takes `.data` for the weights could add to mere bytes
        data = data.view(getattr(torch, format.dtype.numpy_name))
    (groups,) = blocks.counts([depth], format.block[1:])
    scales = weight.new_empty(*stack, rows, groups, dtype=format.scale_type or _scale_type(weight))
    if format.block != MX_BLOCK:  # a product loads them fastest if the rows' are adjacent
        scales = scales.view(*stack, groups, rows).mT
    return Scaled(data, scales, format.dtype, shape, block=format.block)


def _scale_type(weight: torch.Tensor) -> torch.dtype:
    return torch.float16 if weight.dtype == torch.float16 else torch.bfloat16


def _codes_and_scales(values: torch.Tensor, dtype: DType, block: Block) -> tuple[Any, Any]:
    if dtype is i4:
        return _int4(values)
    made = quantize(values.contiguous(), dtype, block=None if block == MX_BLOCK else block)
    return made.data, made.scales


def _int4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rule of `rr.quantize`, which has no kernel for these codes."""
    depth = values.shape[-1]
    groups = functional.pad(values.float(), (0, -depth % _GROUP)).unflatten(-1, (-1, _GROUP))
    peaks = groups.abs().amax(-1, keepdim=True)
    # On a GPU, a division by a plain number would be a product with its reciprocal.
    scales = peaks.clamp(min=LEAST_PEAK) / peaks.new_full((1,), largest(i4))
    nearest = scales.to(half := _scale_type(values))
    scales = (nearest.view(torch.int16) + (nearest < scales)).view(half).float()  # rounded up
    scales = scales.where(peaks.isfinite(), torch.nan)
    most = (peaks.new_full((1,), torch.finfo(half).max) / scales).floor_()
    steps = (groups / scales).round_().clamp_(-most, most)
    codes = steps.nan_to_num_(0).to(torch.int8).flatten(-2)[..., :depth]
    return codes[..., 0::2] & 15 | codes[..., 1::2] << 4, scales[..., 0]
