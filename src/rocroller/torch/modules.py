"""A module that keeps scaled operands as PyTorch keeps buffers."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from rocroller import dtypes
from rocroller.api.scaled import Scaled
from rocroller.api.specs import is_number
from rocroller.errors import Error
from rocroller.runtime.arrays import as_integers

_FORMAT = "format"
_DESCRIPTION = re.compile(  # what `_format_of` writes
    r"(?P<dtype>\w+) (?P<shape>\([\d, ]+\)) block=(?P<block>\([\w, ]+\)) "
    r"transposed=(?P<transposed>True|False) shuffled=(?P<shuffled>\w+) (?P<parts>data[\w+]*)"
)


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
            for part, tensor in state_of(operand).items():
                destination[f"{prefix}{name}.{part}"] = tensor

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
        for name, operand in self._scaled_operands().items():
            keys = {part: f"{prefix}{name}.{part}" for part in (*operand._parts, _FORMAT)}
            given = {part: state_dict.pop(key) for part, key in keys.items() if key in state_dict}
            if not given:
                missing_keys += keys.values()
            elif reason := _why_not_loadable(given, operand):
                error_msgs.append(f"{prefix}{name}: {reason}")
            else:
                assigns = local_metadata.get("assign_to_params_buffers", False)
                setattr(self, name, _loaded(given, operand, assigns))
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


def state_of(operand: Scaled) -> dict[str, torch.Tensor]:
    """Only tensors, which every kind of checkpoint can hold."""
    state = {
        name: torch.tensor(x, dtype=torch.float64, device="cpu") if is_number(x) else x.detach()
        for name, x in operand._parts.items()
    }
    text = list(_format_of(operand).encode())
    return state | {_FORMAT: torch.tensor(text, dtype=torch.uint8, device="cpu")}


def _format_of(operand: Scaled) -> str:
    """What its tensors do not show: the same bytes could be read in many ways. It is stored."""
    return (
        f"{operand.dtype} {operand.stored_shape} block={operand.block} "
        f"transposed={operand.transposed} shuffled={operand.shuffled} {'+'.join(operand._parts)}"
    )


def saved_operand(state_dict: Any, name: str) -> Scaled | None:
    """The one that a state dict holds under that name, if it is whole."""
    text = state_dict.get(f"{name}.{_FORMAT}")
    match = None if text is None else _DESCRIPTION.fullmatch(_as_text(text))
    keys = {part: f"{name}.{part}" for part in match["parts"].split("+")} if match else {}
    if not match or not all(key in state_dict for key in keys.values()):
        return None
    tensors = {part: state_dict[key] for part, key in keys.items()}
    parts = {part: x if x.ndim else x.item() for part, x in tensors.items()}
    shape, block, transposed = map(ast.literal_eval, match.group("shape", "block", "transposed"))
    shuffled = None if match["shuffled"] == "None" else match["shuffled"]
    data, scales = parts.pop("data"), parts.pop("scales", None)
    return Scaled(
        data, scales, dtypes.dtype(match["dtype"]), shape, transposed, shuffled, block, **parts
    )


def _as_text(codes: torch.Tensor) -> str:
    return bytes(codes.byte().flatten().tolist()).decode(errors="replace")


def _why_not_loadable(given: dict[str, Any], operand: Scaled) -> str | None:
    own = state_of(operand)
    if _FORMAT in given and given[_FORMAT].tolist() != own[_FORMAT].tolist():
        found = _as_text(given[_FORMAT])
        return f"the checkpoint has {found!r:.160}, and the module {_format_of(operand)!r}"
    for part, tensor in own.items():
        if part not in given:
            return f"the checkpoint lacks its {part}, and a Scaled loads only as a whole"
        if (given[part].shape, given[part].dtype) != (tensor.shape, tensor.dtype):
            return f"its {part} must be {tensor.dtype} of shape {tuple(tensor.shape)}, as saved"
    return None


def _loaded(given: dict[str, Any], operand: Scaled, assigns: bool) -> Scaled:
    parts: dict[str, Any] = {}
    for name, part in operand._parts.items():
        if is_number(part):
            parts[name] = given[name].item()
        elif assigns:
            parts[name] = given[name]
        else:  # in place, as a captured graph needs, unless its elements share memory
            parts[name] = part.clone() if 0 in part.stride() else part
            as_integers(torch, parts[name]).copy_(as_integers(torch, given[name]))
    return replace(operand, **parts)
