"""What other libraries keep on a model, and would apply to weights that are now `Scaled`."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from rocroller.torch.modules import holds_scaled


def bring_up_to_date(model: Module) -> None:
    for module in model.modules():
        _stop_decompressing(module)
        _save_under_own_names(module)


def _stop_decompressing(model: Any) -> None:
    """compressed-tensors would do so at the first call, by a hook that cannot be pickled."""
    hook = vars(model).get("ct_decompress_hook")
    if hook and not any("quantization_status" in vars(each) for each in model.modules()):
        hook.remove()
        del model.ct_decompress_hook


def _save_under_own_names(model: Any) -> None:
    """transformers would split the parts of a stack as if each were a stack of floats."""
    if hasattr(type(model), "save_pretrained"):
        is_awaited = getattr(getattr(model, "config", None), "quantization_config", None)
        if is_awaited or holds_scaled(model):
            model._weight_conversions = []
