"""Quantised weights as floats, on their device.

A backward product sums over the weights' rows, and no kernel takes codes that are packed across
its sum. So it gets a copy in floats, which lives for that one product.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rocroller import dtypes
from rocroller.api import gemm
from rocroller.api.scaled import Scaled
from rocroller.api.specs import is_number
from rocroller.dtypes import DType
from rocroller.torch.pieces import pieces


def as_floats(weight: Any, dtype: torch.dtype, arch: str | None) -> torch.Tensor:
    """The values that a product beside activations of that type multiplies."""
    if not isinstance(weight, Scaled):
        return weight.to(dtype)
    if weight.transposed:
        return as_floats(weight.mT, dtype, arch).mT
    if weight.shuffled or weight.dtype.bits not in (4, 8):  # which only our kernels can read
        identity = torch.eye(weight.shape[-1], dtype=dtype, device=weight.device)
        return gemm.run((identity, weight.mT, None, None, None), (), dtype, arch).mT
    result = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    columns = slice(None) if weight.order is None else weight.order.argsort()
    for piece in pieces(weight.shape, weight.block[0] or 1):
        result[piece] = _values(replace(weight, order=None)[piece])[..., columns]
    return result


def _values(weight: Scaled) -> torch.Tensor:
    """In f32, by the steps of `Scaled.dequantize`."""
    packed = weight.data.view(torch.uint8)
    values = _table(weight.dtype, packed.device).index_select(0, packed.flatten().int())
    values = values.view(torch.float32).view(*packed.shape[:-1], -1)[..., : weight.shape[-1]]
    for name, apply in (("zeros", "sub_"), ("scales", "mul_"), ("global_scale", "mul_")):
        part = getattr(weight, name)
        if is_number(part):
            values *= float(part)
        elif part is not None:
            for target, operand in _in_blocks(values, weight, name):
                getattr(target, apply)(operand)
    return values


def _in_blocks(values: torch.Tensor, weight: Scaled, name: str) -> list[tuple[Any, Any]]:
    """Views of the whole blocks and of any partial one, each with a part that broadcasts to it."""
    part = getattr(weight, name)
    if name == "scales" and part.dtype in (torch.uint8, torch.float8_e8m0fnu):
        part = part.view(torch.float8_e8m0fnu)
    *_, rows, depth = weight._shares(name, part.shape)
    part = part.float()
    if rows and rows > 1:
        part = part.repeat_interleave(rows, -2)[..., : values.shape[-2], :]
    if depth is None:
        return [(values, part)]
    count = values.shape[-1] // depth
    whole = values[..., : count * depth].unflatten(-1, (count, depth)), part[..., :count, None]
    if count == part.shape[-1]:
        return [whole]
    return [whole, (values[..., count * depth :], part[..., count:])]


@functools.cache
def _table(dtype: DType, device: torch.device) -> torch.Tensor:
    """For each byte, its one or two codes in f32, as one integer. A look-up moves those fastest."""
    each = np.arange(256, dtype=np.uint8)
    codes = dtypes.unpack(each, dtype, 512) if dtype.bits < 8 else each
    values = codes.view(dtype.numpy).astype(np.float32)
    return torch.from_numpy(values.view(f"i{values.nbytes // 256}")).to(device)
