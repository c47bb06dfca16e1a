"""Tells transformers of our attention and saved models, whichever of the two is imported first.

Importing it here would take seconds from programs that never use it.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "rocroller"


def _for_models(module: Any) -> None:
    from transformers.quantizers import register_quantization_config, register_quantizer

    from rocroller.torch import hugging_face, pretrained

    module.AttentionInterface.register(NAME, hugging_face.forward)
    register_quantization_config(NAME)(pretrained.PretrainedFormat)
    register_quantizer(NAME)(pretrained.Quantizer)


def _for_masks(module: Any) -> None:
    from rocroller.torch import hugging_face

    module.AttentionMaskInterface.register(NAME, hugging_face.make_mask)


# For a module of transformers: a registry that its old versions lack, and what to register then.
_REGISTRIES = {
    "transformers.modeling_utils": ("AttentionInterface", _for_models),
    "transformers.masking_utils": ("AttentionMaskInterface", _for_masks),
}


def start() -> None:
    for name in _REGISTRIES.keys() & sys.modules.keys():
        _register(sys.modules[name])
    if awaited := _REGISTRIES.keys() - sys.modules.keys():
        sys.meta_path.insert(0, _Watcher(awaited))


def _register(module: ModuleType) -> None:
    registry, register = _REGISTRIES[module.__name__]
    if hasattr(module, registry):
        register(module)


class _Watcher:
    """A finder that leaves the finding to the others, and registers once the module has run."""

    def __init__(self, awaited: set[str]) -> None:
        self._awaited = awaited

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)
