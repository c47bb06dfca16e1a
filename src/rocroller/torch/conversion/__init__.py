"""`rr.nn.convert`."""

from __future__ import annotations

from typing import Any

import torch

from rocroller.target import lookup
from rocroller.torch.conversion import weights as formats
from rocroller.torch.layers import Linear


def convert(model: Any, weights: str | None = None, *, arch: str | None = None) -> Any:
    """Makes a model's linear layers run our kernels, in place, and returns the model."""
    format = formats.format_named(weights)
    arch = None if arch is None else lookup(arch).arch
    embeddings = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.__class__ = Linear
            layer.activation, layer.arch = None, arch
            is_kept = id(layer.weight) in embeddings or formats.why_too_odd(*layer.weight.shape)
            if format and not is_kept:
                layer.weight = formats.quantized(layer.weight, format, arch)
    return model
