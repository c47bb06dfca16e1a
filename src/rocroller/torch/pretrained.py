"""How transformers' `from_pretrained` reads a model that was saved with our quantised weights.

Its loader knows only parameters and buffers, and a Scaled is neither. So those weights are hidden
from it while it loads the rest. Then the model is converted, and its layers load them themselves.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rocroller.api.scaled import PARTS
from rocroller.errors import Error

# How the keys end that only a maker's quantised layer has.
_OF_MAKERS = (".qweight", ".weight_packed", "_scale", "_scale_inv", "_blocks")


class PretrainedFormat(QuantizationConfigMixin):
    """The `quantization_config` that `rr.nn.convert` gives a model."""

    def __init__(self, **fields: Any) -> None:
        from rocroller.torch.conversion.libraries import FORMAT

        version = fields.pop("version", None)
        fields = FORMAT.migrated(fields, version, "the model's quantization_config")
        self.quant_method, self.version = fields["quant_method"], FORMAT.version
        self.source = fields.get("source")


class Quantizer(HfQuantizer):
    """It quantises nothing, and leaves no trace: the model is as `rr.nn.convert` returns one."""

    quantization_config: PretrainedFormat

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._files = _files_by_key(options.get("checkpoint_files") or ())
        parameters = dict(model.named_parameters(remove_duplicate=False))
        split = [key.rpartition(".") for key in self._files]
        stems = [stem for stem, _, last in split if last in PARTS]
        # The checkpoint's key for each quantised weight, by its name in the model.
        self._keys = {
            name: key
            for key in stems
            if (name := _name_in(parameters, key, model.base_model_prefix))
        }
        self._refuse_makers_layers(model)
        for name in self._keys:
            layer, attribute = _holder(model, name)
            delattr(layer, attribute)
            setattr(layer, attribute, parameters[name].data)  # a plain one, on the meta device
        hidden = {rf"{re.escape(name)}(\.\w+)?$" for pair in self._keys.items() for name in pair}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *hidden}

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        from rocroller.torch.conversion import convert
        from rocroller.torch.conversion.classes import Converted

        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise Error("a model that rocroller has quantised loads on one device; name only one")
        device, source = model.device, self.quantization_config.source
        holders = {name: _holder(model, name) for name in self._keys}
        for layer, attribute in holders.values():
            setattr(layer, attribute, torch.nn.Parameter(getattr(layer, attribute)))
        self.remove_quantization_config(model)
        convert(model)
        state: dict[str, torch.Tensor] = {}
        for name, (layer, _) in holders.items():
            if not isinstance(layer, Converted):
                raise Error(
                    f"{name} is quantised, but rr.nn.convert leaves its module as it is; load the "
                    "model with the code that saved it"
                )
            state |= self._read(self._keys[name], name)
        if source:
            model.config.quantization_config = source  # which loading makes a part of ours again
        model.load_state_dict(state, strict=False, assign=True)
        for layer, _ in holders.values():
            layer.to(device)

    def _read(self, key: str, name: str) -> dict[str, torch.Tensor]:
        """A Scaled's entries, under another name."""
        entries = {}
        for end in ("", *(f".{part}" for part in PARTS)):
            if key + end in self._files:
                with safe_open(self._files[key + end], "pt") as file:
                    entries[name + end] = file.get_tensor(key + end)
        return entries

    def _refuse_makers_layers(self, model: Any) -> None:
        """Those that `convert` had left. Their weights would be random, or lack their scales."""
        known = model.state_dict()
        for key in self._files if self.quantization_config.source else ():
            if key.endswith(_OF_MAKERS) and not _name_in(known, key, model.base_model_prefix):
                raise Error(
                    f"{key} is in its maker's format, and other layers are in rocroller's; load "
                    "the original checkpoint, and convert that"
                )

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _files_by_key(paths: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in paths:
        if str(path).endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                found |= dict.fromkeys(file.keys(), path)
    return found


def _name_in(names: Collection[str], key: str, base: str) -> str | None:
    """A model may be loaded with a head that it was saved without, or the other way round."""
    candidates = key, key.removeprefix(f"{base}."), f"{base}.{key}"
    return next((each for each in candidates if each in names), None)


def _holder(model: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
