"""A module that keeps scaled operands as PyTorch keeps buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from rocroller.api.scaled import Scaled
from rocroller.api.specs import is_number
from rocroller.errors import Error
from rocroller.runtime.arrays import as_integers
from rocroller.torch import state_dicts


class ScaledModule(torch.nn.Module):
    """A `torch.nn.Module` whose `rr.Scaled` attributes are in its state dict, and move with it.

    `.to`, `.half` and the like never change their types.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Scaled):
            if not value._is_torchs:
                raise Error(f"a module holds only PyTorch's tensors; make {name} from those")
            for members in ("_parameters", "_buffers"):
                vars(self).get(members, {}).pop(name, None)
        super().__setattr__(name, value)

    def _scaled_operands(self) -> dict[str, Scaled]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Scaled)}

    def _apply(self, fn: Callable[[Any], Any], *args: Any, **options: Any) -> Any:
        for name, operand in self._scaled_operands().items():
            setattr(self, name, operand._mapped(functools.partial(_moved, fn)))
        return super()._apply(fn, *args, **options)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, operand in self._scaled_operands().items():
            destination.update(state_dicts.entries_of(operand, prefix + name))

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assigns = local_metadata.get("assign_to_params_buffers", False)
        for name, operand in self._scaled_operands().items():
            key = prefix + name
            keys = [key, *(f"{key}.{part}" for part in operand._parts)]
            given = {each: state_dict.pop(each) for each in keys if each in state_dict}
            if not given:
                missing_keys += keys
                continue
            try:
                _check_loadable(given, key, operand)
            except Error as refusal:
                error_msgs.append(str(refusal))
            else:
                setattr(self, name, _loaded(given, key, operand, assigns))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def holds_scaled(model: torch.nn.Module) -> bool:
    return any(isinstance(x, ScaledModule) and x._scaled_operands() for x in model.modules())


def _moved(function: Callable[[Any], Any], tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch's conversions leave the type of integers alone, all but `Module.type`."""
    integers = as_integers(torch, tensor)
    moved = function(integers)
    return moved.view(tensor.dtype) if moved.dtype == integers.dtype else tensor.to(moved.device)


def _check_loadable(state: dict[str, Any], key: str, operand: Scaled) -> None:
    found, own = state_dicts.saved_description(state, key), state_dicts.description_of(operand)
    for field, value in own.items():
        if found.get(field) != value:
            raise Error(
                f"{key}: the checkpoint has the {field} {found.get(field)!r:.60}, and the module "
                f"{value!r}"
            )
    parts = state_dicts.entries_of(operand, key)
    del parts[key]  # whose length may differ between versions
    for name, tensor in parts.items():
        given = state_dicts.saved_part(state, name)
        if (given.shape, given.dtype) != (tensor.shape, tensor.dtype):
            raise Error(f"{name} must be {tensor.dtype} of shape {tuple(tensor.shape)}, as saved")


def _loaded(state: dict[str, Any], key: str, operand: Scaled, assigns: bool) -> Scaled:
    parts: dict[str, Any] = {}
    for name, part in operand._parts.items():
        given = state[f"{key}.{name}"]
        if is_number(part):
            parts[name] = given.item()
        elif assigns:
            parts[name] = given
        else:  # in place, as a captured graph needs, unless its elements share memory
            parts[name] = part.clone() if 0 in part.stride() else part
            as_integers(torch, parts[name]).copy_(as_integers(torch, given))
    return replace(operand, **parts)
