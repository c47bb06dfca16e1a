"""What the rest of a model says of each layer: which are not ours to change, or to quantise."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from rocroller.torch.conversion.libraries import makers_config


class Survey:
    """Taken before anything changes.

    Attributes:
        adapters: PEFT's own layers, which are small and are trained.
        kept_as_floats: With the reason of each.
        configs: The maker's `quantization_config` of the nearest model above that has one.
    """

    def __init__(self, model: Module) -> None:
        self.adapters: set[Module] = set()
        self.kept_as_floats: dict[Module, str] = {}
        self.configs: dict[Module, Any] = {}
        for module in model.modules():
            for name in getattr(type(module), "adapter_layer_names", ()):
                if isinstance(adapter := getattr(module, name, None), Module):
                    self.adapters.update(adapter.modules())
            if config := makers_config(module):
                self.configs |= dict.fromkeys(module.modules(), config)
            self.kept_as_floats |= dict.fromkeys(_read_by(module), "a parent reads its weight")
            self.kept_as_floats |= dict.fromkeys(_routers_in(module), "it routes tokens to experts")
        self.kept_as_floats |= dict.fromkeys(_tied(model), "its weight is tied to another module's")


def is_named_for_experts(module: Module, path: str) -> bool:
    return "expert" in (path.rpartition(".")[2] + type(module).__name__).lower()


def _expert_count(module: Module, name: str) -> int | None:
    """If it holds them as a list or in stacks."""
    if not is_named_for_experts(module, name):
        return None
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        return len(module)
    held = [*module.parameters(recurse=False), *vars(module).values()]
    shapes = [x.shape for x in held if isinstance(getattr(x, "shape", None), tuple)]
    return next((shape[0] for shape in shapes if len(shape) == 3), None)


def _routers_in(parent: Module) -> Iterator[Module]:
    """The least error in their scores would send a token to other experts."""
    counts = {child: _expert_count(child, name) for name, child in parent.named_children()}
    for child, count in counts.items():
        if count is None and any(counts.values()) and not _is_feed_forward(child):
            for layer in child.modules():
                if getattr(layer, "out_features", 0) in counts.values():
                    yield layer


def _is_feed_forward(module: Module) -> bool:
    """As a shared expert is, whose width may happen to be the number of experts."""
    return hasattr(module, "down_proj")


def _tied(model: Module) -> Iterator[Module]:
    holders = collections.defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not torch.nn.parameter.is_lazy(parameter) and parameter.ndim > 1:
                holders[id(parameter)].append(module)
    for modules in holders.values():
        if len(modules) > 1:
            yield from modules


def _read_by(parent: Module) -> Iterator[Module]:
    """Such code expects a tensor."""
    cls: type = type(parent)
    for path in _paths_to_weights(cls):
        found: Any = parent
        for name in path:
            found = None if found is None else found._modules.get(name)
        if found is not None:
            yield found


@functools.cache
def _paths_to_weights(cls: type) -> set[tuple[str, ...]]:
    """("a", "b") if `forward`, or a method that it names, holds `....a.b.weight`."""
    paths, names, seen = set(), ["forward"], set()
    while names:
        seen.add(name := names.pop())
        method = inspect.getattr_static(cls, name, None)
        if not inspect.isfunction(method) or (hasattr(Module, name) and name != "forward"):
            continue
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        names += set(code.co_names) - seen
        steps = (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
        for is_chain, run in itertools.groupby(steps, lambda step: step.opname == "LOAD_ATTR"):
            chain = [step.argval for step in run] if is_chain else []
            if "weight" in chain[1:]:
                paths.add(tuple(chain[: chain.index("weight", 1)]))
    return paths
