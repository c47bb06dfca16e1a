"""What other libraries keep on a model, and would apply to weights that are now `Scaled`."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from rocroller.formats import Format
from rocroller.torch.modules import holds_scaled
from rocroller.torch.registering import NAME

FORMAT = Format()  # of our `quantization_config`


def bring_up_to_date(model: Module) -> None:
    for module in model.modules():
        _stop_decompressing(module)
        if hasattr(type(module), "save_pretrained") and "config" in vars(module):
            _after_loading(module)
            if _after_loading not in module._load_state_dict_post_hooks.values():
                module.register_load_state_dict_post_hook(_after_loading)


def _stop_decompressing(model: Any) -> None:
    """compressed-tensors would do so at the first call, by a hook that cannot be pickled."""
    hook = vars(model).get("ct_decompress_hook")
    if hook and not any("quantization_status" in vars(each) for each in model.modules()):
        hook.remove()
        del model.ct_decompress_hook


def _after_loading(model: Any, keys: Any = None) -> None:
    """Readies a model of transformers for `save_pretrained`, if it has quantised weights by now."""
    if not holds_scaled(model):
        return
    model._weight_conversions = []  # which would split a stack's parts as if they were floats
    stated = {"quant_method": NAME, "version": FORMAT.version}
    if source := makers_config(model):
        stated["source"] = source.to_dict() if hasattr(source, "to_dict") else source
    model.config.quantization_config = stated


def makers_config(model: Module) -> Any:
    """The `quantization_config` of the checkpoint that it came from, unless that was ours."""
    stated = getattr(vars(model).get("config"), "quantization_config", None)
    is_ours = isinstance(stated, dict) and stated.get("quant_method") == NAME
    return stated.get("source") if stated and is_ours else stated
