"""Tells transformers of our attention once it is imported, whether before or after rocroller.

Importing it here would take seconds from programs that never use it.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "rocroller"
# For a module of transformers: its registry, and the function of `hugging_face` that goes in it.
_REGISTRIES = {
    "transformers.modeling_utils": ("AttentionInterface", "forward"),
    "transformers.masking_utils": ("AttentionMaskInterface", "make_mask"),
}


def start() -> None:
    for name in _REGISTRIES.keys() & sys.modules.keys():
        _register(sys.modules[name])
    if awaited := _REGISTRIES.keys() - sys.modules.keys():
        sys.meta_path.insert(0, _Watcher(awaited))


def _register(module: ModuleType) -> None:
    registry, function = _REGISTRIES[module.__name__]
    if hasattr(module, registry):
        from rocroller.torch import hugging_face

        getattr(module, registry).register(NAME, getattr(hugging_face, function))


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
