"""The language's functions on PyTorch's tensors, outside a trace. PyTorch computes them."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from rocroller.dtypes import DType

BAD_INPUT = (RuntimeError, IndexError)
# Not erf: on a CPU, that of a narrow float is off by percents near 0.
WIDE_INSIDE = tuple("exp log sqrt sin cos tanh sigmoid silu gelu_tanh softmax relu".split())
quietly = contextlib.nullcontext
_BARELY_SUPPORTED = (torch.uint16, torch.uint32)


def converted(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    return tensor.to(getattr(torch, dtype.numpy_name))


def scalar(number: Any, dtype: DType, like: torch.Tensor) -> torch.Tensor:
    """Filled on the device, since a copy to it would wait. From f64, any float converts."""
    value, own = (float(number), torch.float64) if dtype.kind == "float" else (int(number), None)
    if dtype.kind == "bool":
        value = bool(number)
    return converted(torch.full((), value, dtype=own, device=like.device), dtype)


def _on_any_integers(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """PyTorch has little arithmetic on u16 and u32."""

    def widened(*tensors: torch.Tensor) -> torch.Tensor:
        return function(*(x.long() if x.dtype in _BARELY_SUPPORTED else x for x in tensors))

    return widened


def _on_floats(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x: function(x) if x.is_floating_point() else x.clone()


def _rms_norm(x: torch.Tensor, eps: torch.Tensor, weight: Any) -> torch.Tensor:
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight


def _layer_norm(x: torch.Tensor, eps: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    normed = _rms_norm(x - x.mean(-1, keepdim=True), eps, weight)
    return normed if bias is None else normed + bias


FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in "exp log sqrt rsqrt sin cos erf tanh".split()},
    **{
        name: _on_any_integers(getattr(torch, name))
        for name in "where maximum minimum relu".split()
    },
    "clip": _on_any_integers(lambda x, low, high: x.maximum(low).minimum(high)),
    "round": _on_floats(torch.round),
    "floor": _on_floats(torch.floor),
    "leaky_relu": _on_any_integers(lambda x, slope: torch.where(x < 0, x * slope, x)),
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    # PyTorch's own gelu loses the lower tail, and on a CPU makes infinity a NaN.
    "gelu": lambda x: x * (torch.erfc(x * -math.sqrt(0.5)) / 2),
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "concatenate": lambda *parts, axis: torch.cat(parts, axis),
}
