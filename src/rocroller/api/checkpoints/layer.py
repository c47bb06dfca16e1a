"""One layer's tensors by their last names, and the refusal of any that a format did not read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from rocroller.api.checkpoints import repack
from rocroller.api.specs import is_number
from rocroller.dtypes import DType
from rocroller.errors import Error
from rocroller.runtime import arrays

# These say nothing of the weights. Any other name might, and so must be read or refused.
_UNRELATED = frozenset(
    "bias input_scale input_scale_ub input_zero_point input_global_scale activation_scale "
    "output_scale output_zero_point q_scale k_scale v_scale kv_scale k_zero_point v_zero_point "
    "prob_scale _extra_state".split()
)
# gpt-oss joins these to the layer's name with no dot, as in "down_proj_blocks".
_JOINED = ("blocks", "scales", "bias")
_SPARSE = "is of a sparse layer; decompress it, and load it as 'compressed-tensors'"
_BITSANDBYTES = "is bitsandbytes', which is not supported; the nearest format is 'nvfp4'"
_LOW_RANK = "is a low-rank correction; leave it out, and add its product to the result"
_FOREIGN = {
    "pre_quant_scale": "scales the activations; multiply them by it, and leave it out",
    "svdquant_lora_a": _LOW_RANK,
    "svdquant_lora_b": _LOW_RANK,
    "absmax": _BITSANDBYTES,
    "SCB": "is bitsandbytes', which is not supported; the nearest format is 'compressed-tensors'",
    "B": "is packed for Marlin, which is not supported; the nearest format is 'gptq'",
    "bitmask": _SPARSE,
    "meta": _SPARSE,
}
# A name that gives a format away. The first that a layer has counts.
_TELLTALES = {
    "weight_packed": "'compressed-tensors'",
    "weight_scale_2": "'nvfp4'",
    "weight_scale_inv": "'fp8'",
    "blocks": "'mxfp4'",
    "g_idx": "'gptq'",
    "qweight": "'awq' or 'gptq'",
}


class Layer:
    """Hands out the tensors, and remembers which."""

    def __init__(self, tensors: Any, format: str) -> None:
        self.format = format
        self._tensors = _by_last_name(tensors)
        self._read: set[str] = set()
        places = {(type(arrays.library(x)), arrays.view(x).gpu) for x in self._weighty()}
        if len(places) > 1:
            raise Error("the layer's tensors are of several libraries or devices; move them to one")
        self.gpu = places.pop()[1] if places else None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def largest_shape(self) -> tuple[int, ...]:
        return max((tuple(x.shape) for x in self._tensors.values()), key=math.prod, default=())

    def type_of(self, name: str) -> DType | None:
        return arrays.view(self._tensors[name]).dtype if name in self else None

    def take(self, names: str | Sequence[str], types: Sequence[DType], rank: int = 0) -> Any:
        """The tensor that has one of these names, one of these types, and `rank` axes or more."""
        names = [names] if isinstance(names, str) else names
        name = next((name for name in names if name in self), None)
        if name is None:
            has = ", ".join(self._tensors) or "nothing"
            raise Error(
                f"'{self.format}' needs {' or '.join(names)}, and the layer has {has:.100}; "
                + self._likely_format("pass all of a quantised layer's tensors")
            )
        tensor = self._tensors[name]
        if self.type_of(name) not in types:
            raise Error(
                f"'{self.format}' needs {name} as {' or '.join(map(str, types))}, not "
                f"{self.type_of(name)}; " + self._likely_format("load it in its stored type")
            )
        if tensor.ndim < rank or (rank and 0 in tensor.shape):
            raise Error(f"{name} has shape {tuple(tensor.shape)}; it needs {rank} axes, none empty")
        self._read.add(name)
        return tensor

    def take_if_there(self, name: str, types: Sequence[DType], rank: int = 0) -> Any:
        return self.take(name, types, rank) if name in self else None

    def check_all_read(self) -> None:
        for name in sorted(self._tensors.keys() - self._read):
            raise Error(
                f"'{self.format}' does not read {name!r:.60}, which may change what the weights "
                "mean; " + self._likely_format("leave it out if it does not")
            )

    def on_its_device(self) -> AbstractContextManager[Any]:
        """CuPy computes on the current device, wherever its arrays are."""
        return next((x.device for x in self._weighty() if hasattr(x.device, "use")), nullcontext())

    def _weighty(self) -> list[Any]:
        """compressed-tensors keeps a weight's shape on the host, wherever the weight is."""
        return [tensor for name, tensor in self._tensors.items() if name != "weight_shape"]

    def _likely_format(self, otherwise: str) -> str:
        likely = next((format for name, format in _TELLTALES.items() if name in self), None)
        return f"try {likely}" if likely and f"'{self.format[:4]}" not in likely else otherwise


def _by_last_name(tensors: Any) -> dict[str, Any]:
    if not isinstance(tensors, Mapping) or not all(isinstance(key, str) for key in tensors):
        kind = type(tensors).__name__
        raise Error(f"tensors must map names to arrays, as a state_dict() does; this is a {kind}")
    found: dict[str, Any] = {}
    first_keys: dict[str, str] = {}  # by prefix
    for key, tensor in tensors.items():
        prefix, name = _split(key)
        if tensor is None or name in _UNRELATED:
            continue
        if name in _FOREIGN:
            raise Error(f"{key:.80} {_FOREIGN[name]}")
        first_keys.setdefault(prefix, key)
        if isinstance(tensor, int) and tensor.bit_length() > 128:
            raise Error(f"{key:.80} is too large for f32; check that the file is whole")
        found[name] = tensor if is_number(tensor) else _plain(key, tensor)
    if len(first_keys) > 1:
        first, second, *_ = first_keys.values()
        raise Error(f"{first:.80} and {second:.80} are of different layers; pass one at a time")
    example = next((x for x in found.values() if not is_number(x)), np.empty(0))
    return {name: repack.scalar(x, example) if is_number(x) else x for name, x in found.items()}


def _split(key: str) -> tuple[str, str]:
    stem, _, last = key.rpartition("_")
    if stem and last in _JOINED:
        return stem, last
    prefix, _, name = key.rpartition(".")
    return prefix, name


def _plain(key: str, tensor: Any) -> Any:
    """An array of NumPy, CuPy or PyTorch that autograd does not follow."""
    if (library := arrays.library(tensor)) is None:
        raise Error(f"{key:.80} is a {type(tensor).__name__}; give a NumPy, PyTorch or CuPy array")
    library.view(tensor)  # refuses what has no plain memory
    if library.module is np:
        return library.to_numpy(tensor)
    return tensor.detach() if hasattr(tensor, "detach") else tensor
