"""The classes of converted modules.

A module is converted by a change of its class, to one that derives from ours and from its own. So
it keeps its hooks, its place under each parent, and the `isinstance` by which PEFT knows it.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from dataclasses import replace
from typing import Any, ClassVar

import torch

from rocroller.api.experts import layer
from rocroller.api.scaled import PARTS, Scaled
from rocroller.errors import Error
from rocroller.torch import casts, state_dicts
from rocroller.torch.conversion import stored
from rocroller.torch.layers import Linear, LinearLayer
from rocroller.torch.modules import ScaledModule

STACKS = ("gate_up_proj", "down_proj")
BIASES = tuple(f"{name}_bias" for name in STACKS)
_classes: dict[tuple[type, type], type] = {}
_alternate_rows: weakref.WeakKeyDictionary[Scaled, Any] = weakref.WeakKeyDictionary()


class Converted(ScaledModule):
    """A matrix keeps its name and shape. One of floats turns quantised if its checkpoint is."""

    _KIND: ClassVar[str]
    _ORIGINAL: ClassVar[type]
    _MATRICES: ClassVar[tuple[str, ...]] = ("weight",)
    _is_transposed = False  # whether they are [..., in, out]
    _checkpoint_config: Any = None
    arch: str | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module holds its class under a name."""
        return _converted_module, (self._KIND, self._ORIGINAL), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """FP8 goes as bytes, since PyTorch cannot read it back from a plain pickle."""
        state, types = super().__getstate__(), {}
        for name, weight in self._scaled_operands().items():
            types[name] = {k: x.dtype for k, x in weight._parts.items() if _is_fp8(x)}
            state[name] = _viewed(weight, dict.fromkeys(types[name], torch.uint8))
        return state | {"_fp8_types": types}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, types in state.pop("_fp8_types").items():
            state[name] = _viewed(state[name], types)
        super().__setstate__(state)

    def __repr__(self) -> str:
        return torch.nn.Module.__repr__(self)

    def _get_name(self) -> str:
        return f"rocroller.{self._ORIGINAL.__name__}"

    def extra_repr(self) -> str:
        found = {name: getattr(self, name) for name in self._MATRICES}
        shown = [f"{k}={v if isinstance(v, Scaled) else tuple(v.shape)}" for k, v in found.items()]
        return ", ".join([*shown, f"arch={self.arch}"] if self.arch else shown)

    def _by_rows(self, name: str) -> Any:
        """A matrix as [..., out, in]."""
        return getattr(self, name).mT if self._is_transposed else getattr(self, name)

    def _set_by_rows(self, name: str, weight: Scaled) -> None:
        setattr(self, name, weight.mT if self._is_transposed else weight)

    def _lay_out(self) -> None:
        """Orders its memory as kernels read it fastest, which a checkpoint does not keep."""
        for name, weight in self._scaled_operands().items():
            if weight.block[0] == 1 and not weight._has_mx_scales:
                parts = {"scales": weight.scales, "zeros": weight.zeros}
                moved: Any = {
                    k: x.mT.contiguous().mT for k, x in parts.items() if torch.is_tensor(x)
                }
                setattr(self, name, replace(weight, **moved))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *others: Any
    ) -> None:
        assigns = local_metadata.get("assign_to_params_buffers", False)
        for name in self._MATRICES:
            own = getattr(self, name)
            if weight := self._quantized_in(state_dict, prefix, name):
                if not assigns:
                    copied = functools.partial(torch.Tensor.to, device=own.device, copy=True)
                    weight = weight._mapped(copied)
                setattr(self, name, weight)
                state_dict |= state_dicts.entries_of(weight, prefix + name)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)
        self._lay_out()

    def _quantized_in(self, state_dict: Any, prefix: str, name: str) -> Scaled | None:
        """A matrix that the usual loading would not take: in a maker's format, or new to it."""
        own, shape = getattr(self, name), tuple(self._by_rows(name).shape)
        if self._checkpoint_config is not None:
            weight = stored.taken(
                state_dict, prefix, name, shape, self._checkpoint_config, self.arch
            )
            if weight:
                return weight.mT if self._is_transposed else weight
        is_quantized = any(f"{prefix}{name}.{part}" in state_dict for part in PARTS)
        if isinstance(own, Scaled) or not is_quantized:
            return None
        weight = state_dicts.saved_operand(state_dict, prefix + name)
        if weight.shape != tuple(own.shape):
            raise Error(
                f"{prefix}{name} has shape {weight.shape} in the checkpoint, and "
                f"{tuple(own.shape)} in the model; check its config"
            )
        return weight


class ConvertedLinear(Converted, Linear):
    _KIND, _always_autocasts = "linear", True
    activation = None

    def _insist_on_forward(self) -> None:
        """Its weight is not quantised if a parent would skip it, so calls need pay for no hook."""


class ConvertedConv1D(Converted, LinearLayer):
    """Hugging Face's linear layer of GPT-2."""

    _KIND, _always_autocasts, _is_transposed = "conv1d", True, True
    activation = None

    @property
    def _matrix(self) -> Any:
        return self.weight.mT

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # its argument has another name
        return super().forward(x)


class ConvertedExperts(Converted):
    """Attributes:
    _gating: The text of its Gating.
    _is_interleaved: Whether the rows of gate and up take turns, rather than the gate's all first.
    """

    _KIND, _MATRICES = "experts", STACKS
    _PARAMETERS: ClassVar[tuple[str, ...]]  # what the original calls x, the experts and the weights
    _gating: str
    gate_up_proj: Any
    _is_interleaved: bool

    def forward(self, *args: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        later = [named.pop(name) for name in self._PARAMETERS[len(args) :] if name in named]
        if named or len(args) + len(later) != len(self._PARAMETERS):
            raise TypeError(f"{self._get_name()} takes {', '.join(self._PARAMETERS)}")
        x, experts, weights = *args, *later
        biases = [getattr(self, name, None) for name in BIASES]
        floats: Any = (x, *[self._by_rows(name) for name in STACKS], *biases)
        rows, w_in, w_out, bias_in, bias_out = casts.for_autocast(floats) or floats
        if casts.is_too_wide(rows, w_in):
            rows = rows.to(casts.type_beside(w_in))
        arrays = (
            rows,
            *self._halves(w_in),
            w_out,
            experts,
            weights,
            *self._halves(bias_in),
            bias_out,
        )
        result = layer.call(arrays, (), self._gating, self.arch)
        return result if result.dtype == x.dtype else result.to(x.dtype)

    def _halves(self, both: Any) -> tuple[Any, Any]:
        if both is None or not self._is_interleaved:
            return both, None
        if not isinstance(both, Scaled) or torch.compiler.is_compiling():
            return both[:, 0::2], both[:, 1::2]
        # To slice a Scaled takes longer than the launches. The transposed one is the lasting one.
        key = self.gate_up_proj
        if key not in _alternate_rows:
            _alternate_rows[key] = both[:, 0::2], both[:, 1::2]
        return _alternate_rows[key]

    def _lay_out(self) -> None:
        """Every other column is a matrix with no contiguous axis, which each call would copy."""
        super()._lay_out()
        both = self.gate_up_proj
        if self._is_interleaved and self._is_transposed and isinstance(both, torch.Tensor):
            both.data = both.data.mT.contiguous().mT


_KINDS = {each._KIND: each for each in (ConvertedLinear, ConvertedConv1D, ConvertedExperts)}


def _is_fp8(part: Any) -> bool:
    return torch.is_tensor(part) and part.is_floating_point() and part.element_size() == 1


def _viewed(weight: Scaled, types: dict[str, torch.dtype]) -> Scaled:
    return replace(weight, **{name: getattr(weight, name).view(x) for name, x in types.items()})


def parameters_of(original: type[torch.nn.Module]) -> tuple[str, ...]:
    """Those of its `forward`."""
    return tuple(inspect.signature(original.forward).parameters)[1:]


def converted_class(ours: type[Converted], original: type[torch.nn.Module]) -> Any:
    """It has the original's name, by which Hugging Face's lists of modules go."""
    if (bases := (ours, original)) not in _classes:
        members = {"_ORIGINAL": original, "_PARAMETERS": parameters_of(original)}
        try:
            _classes[bases] = type(original.__name__, bases, {**members, "__module__": __name__})
        except TypeError:
            raise Error("no class can derive from its class") from None
    return _classes[bases]


def _converted_module(kind: str, original: type[torch.nn.Module]) -> Any:
    """An empty one, for pickle to fill."""
    return object.__new__(converted_class(_KINDS[kind], original))
