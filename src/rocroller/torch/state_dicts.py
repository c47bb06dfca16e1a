"""A Scaled in a state dict: only tensors, which every kind of checkpoint can hold.

A Scaled `w` has its parts under `w.data`, `w.scales` and so on. Under `w` itself are the bytes of a
description in JSON. A model that expects floats there finds the wrong shape and raises an error,
whereas it might pass over a key that was only missing, and keep its random weights.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

from rocroller.api.quantizing.wrapping import scaled
from rocroller.api.scaled import PARTS, Scaled
from rocroller.api.specs import is_number
from rocroller.errors import Error
from rocroller.formats import Format, malformed

FORMAT = Format()
_LONGEST_DESCRIPTION = 4096  # bytes


def entries_of(operand: Scaled, key: str) -> dict[str, torch.Tensor]:
    text = json.dumps({"version": FORMAT.version, **description_of(operand)})
    entries = {key: torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")}
    for name, part in operand._parts.items():
        if is_number(part):
            part = torch.tensor(part, dtype=torch.float64, device="cpu")
        entries[f"{key}.{name}"] = part.detach()
    return entries


def description_of(operand: Scaled) -> dict[str, Any]:
    """What its tensors do not show, since the same bytes could be read in many ways."""
    return {
        "dtype": operand.dtype.name,
        "shape": list(operand.stored_shape),
        "block": list(operand.block),
        "transposed": operand.transposed,
        "shuffled": operand.shuffled,
        "parts": list(operand._parts),
    }


def saved_description(state: Mapping[str, Any], key: str) -> dict[str, Any]:
    """As `description_of` would give it."""
    codes: Any = state.get(key)
    if not (_has_elements(codes) and codes.dtype == torch.uint8 and codes.ndim == 1):
        raise Error(
            f"{key} has no description of a quantised weight in this checkpoint; load weights "
            "in floats before quantising them, and leave the types of a state dict as they are"
        )
    with malformed(key):
        fields = json.loads(bytes(codes[:_LONGEST_DESCRIPTION].tolist()))
        return FORMAT.migrated(fields, fields.pop("version"), key)


def saved_part(state: Mapping[str, Any], key: str) -> torch.Tensor:
    if not _has_elements(state.get(key)):
        raise Error(f"the checkpoint lacks its {key}, and a Scaled loads only as a whole")
    return state[key]


def saved_operand(state: Mapping[str, Any], key: str) -> Scaled:
    """The Scaled under that key, which shares the state dict's tensors."""
    fields = saved_description(state, key)
    with malformed(key):
        if not isinstance(fields["transposed"], bool):
            raise TypeError
        tensors = {name: saved_part(state, f"{key}.{name}") for name in fields["parts"]}
        parts: dict[str, Any] = dict.fromkeys(PARTS)
        parts |= {name: x if x.ndim else x.item() for name, x in tensors.items()}
        try:
            layout = {name: fields[name] for name in ("dtype", "shape", "block", "shuffled")}
            operand = scaled(**parts, **layout)
        except Error as refusal:
            raise Error(f"{key} is damaged: {refusal}") from None
        return operand.mT if fields["transposed"] else operand


def _has_elements(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_meta
