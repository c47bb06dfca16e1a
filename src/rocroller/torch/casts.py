"""The types in which our layers compute."""

from __future__ import annotations

from typing import Any

import torch

from rocroller.api.scaled import Scaled

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def for_autocast(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """With their floats in autocast's type, if that is on for the device of the first."""
    device = args[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device) or args[0].dtype not in FLOATS:
        return None
    dtype = torch.get_autocast_dtype(device)
    return tuple([x.to(dtype) if _is_float(x) else x for x in args])


def is_too_wide(x: torch.Tensor, weight: Any) -> bool:
    """Kernels multiply quantised weights only by 16-bit floats."""
    return x.dtype == torch.float32 and isinstance(weight, Scaled) and weight.dtype.bits <= 8


def type_beside(weight: Any) -> torch.dtype:
    """That of the activations, as far as a weight tells it."""
    if not isinstance(weight, Scaled):
        return weight.dtype
    has_f16 = any([getattr(x, "dtype", None) == torch.float16 for x in weight._arrays])  # noqa: C419
    return torch.float16 if has_f16 else torch.bfloat16


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in FLOATS
