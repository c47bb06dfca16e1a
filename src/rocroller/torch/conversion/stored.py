"""Weights that are already quantised, in a module's tensors or in a state dict."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rocroller.api.checkpoints import from_checkpoint
from rocroller.api.scaled import Scaled
from rocroller.errors import Error

# A layer with none of these is not quantised.
_TELLTALES = frozenset("qweight weight_packed weight_scale weight_scale_inv scale blocks".split())
# For a stack of experts, the names of the layers that a checkpoint may have for each expert.
_LAYERS_OF_EXPERTS = {
    "gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")),
    "down_proj": (("down_proj", "w2"),),
}
_AFTER_A_STACK = {"": "weight", "_scale_inv": "weight_scale_inv", "_scale": "weight_scale"}


def keys_of(tensors: Mapping[str, Any], prefix: str, name: str) -> dict[str, str]:
    """The keys of a quantised matrix's tensors, by their names in a layer. Else nothing."""
    start = prefix if name == "weight" else prefix + name
    ends = {key: key.removeprefix(start) for key in tensors if key.startswith(start)}
    if name != "weight":
        ends = {key: _AFTER_A_STACK.get(end, end.removeprefix("_")) for key, end in ends.items()}
    keys = {end: key for key, end in ends.items() if end != "bias" and "." not in end}
    return keys if _TELLTALES & keys.keys() else {}


def read(
    tensors: Mapping[str, Any], keys: Mapping[str, str], config: Any, arch: str | None
) -> Scaled:
    return from_checkpoint({name: tensors[key] for name, key in keys.items()}, config, arch)


def taken(
    state: dict[str, Any],
    prefix: str,
    name: str,
    shape: Sequence[int],
    config: Any,
    arch: str | None,
) -> Scaled | None:
    """The matrix [..., out, in] of that name, if it is quantised. Its tensors leave `state`."""
    layers = _layers_of_experts(state, prefix, name, shape[0])
    keys = {} if layers else keys_of(state, prefix, name)
    if not (layers or keys):
        return None
    try:
        if layers:
            weight = _joined([[read(state, x, config, arch) for x in each] for each in layers])
        else:
            weight = read(state, keys, config, arch)
        if weight.shape != tuple(shape):
            raise Error(
                f"it has shape {weight.shape}, and the model {tuple(shape)}; check its config"
            )
    except Error as refusal:
        raise Error(f"{prefix}{name}: {refusal}") from None
    for each in (keys, *(x for expert in layers for x in expert)):
        for key in each.values():
            del state[key]
    return weight


def _layers_of_experts(
    state: Mapping[str, Any], prefix: str, name: str, count: int
) -> list[list[dict[str, str]]]:
    """For each expert, the keys of the quantised layers that make up its matrix. Else nothing."""
    if name not in _LAYERS_OF_EXPERTS:
        return []
    found: dict[tuple[int, str], dict[str, str]] = {}
    for key in state:
        if match := re.fullmatch(rf"{re.escape(prefix)}(\d+)\.(\w+)\.(\w+)", key):
            found.setdefault((int(match[1]), match[2]), {})[match[3]] = key
    layers = [
        [
            found.get((e, first)) or found.get((e, second), {})
            for first, second in _LAYERS_OF_EXPERTS[name]
        ]
        for e in range(count)
    ]
    are_all_there = all(_TELLTALES & x.keys() and "bias" not in x for each in layers for x in each)
    return layers if are_all_there else []


def _joined(experts: Sequence[Sequence[Scaled]]) -> Scaled:
    """One stack, in which each expert's matrices follow each other along the rows."""
    first, matrices = experts[0][0], [w for each in experts for w in each]
    rows, depth = first.shape
    kinds = {(w.dtype, w.shape, w.block, *w._parts) for w in matrices}
    if len(kinds) > 1 or first.order is not None:
        raise Error("its experts differ in format, or have activation order; a stack holds neither")
    if len(experts[0]) > 1 and rows % (first.block[0] or 1):
        raise Error(f"gate and up would share a block of scales, as {rows} rows fill no whole ones")

    def stacked(name: str) -> torch.Tensor:
        parts = [torch.as_tensor(getattr(w, name), device=first.device) for w in matrices]
        if name == "global_scale" or (name != "data" and first.block[0] is None):
            parts = [part.expand(rows, part.shape[-1] if part.ndim else 1) for part in parts]
        return torch.cat(parts).unflatten(0, (len(experts), -1))

    shape = len(experts), len(experts[0]) * rows, depth
    block = first.block[0] or 1, first.block[1]
    parts: dict[str, Any] = {name: stacked(name) for name in first._parts}
    return Scaled(dtype=first.dtype, stored_shape=shape, block=block, **parts)
