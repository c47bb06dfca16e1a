"""The layers of `rr.nn`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rocroller.errors import Error

try:
    import torch
except ImportError:
    raise Error("rr.nn needs PyTorch: pip install torch") from None

from rocroller.api import autograd, linear
from rocroller.api.language.value import Value
from rocroller.api.scaled import Scaled
from rocroller.runtime.arrays import refuse_subclass
from rocroller.target import lookup
from rocroller.torch import casts, operators
from rocroller.torch.modules import ScaledModule, holds_scaled

# The names under which a parent does not just call a linear layer, and what it does instead.
_BYPASSING = {
    "base_layer": "an adapter such as LoRA would add its term after the activation",
    "out_proj": "MultiheadAttention multiplies by the weight itself, and would skip the activation",
}


class LinearLayer(ScaledModule):
    """The forward pass of a linear layer, however it stores its weight."""

    weight: Any
    bias: Any
    activation: str | None
    arch: str | None
    _always_autocasts = False  # else only if the types of the input and the weight differ

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type of the input, by default. PEFT asks a quantised layer for it."""
        return casts.type_beside(self.weight)

    @property
    def _matrix(self) -> Any:
        """The weight as [out, in]."""
        return self.weight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        args = (input, self._matrix, self.bias)
        if isinstance(input, Value):  # in a module that rr.jit traces
            return linear.traced(*args, activation=self.activation)
        if not isinstance(input, torch.Tensor):
            return self._product(args)
        if self._always_autocasts or input.dtype != args[1].dtype:
            if cast := casts.for_autocast(args):
                return self._product(cast)
            if casts.is_too_wide(input, args[1]):
                return self._product((input.to(self.compute_dtype), *args[1:])).float()
        return self._product(args)

    def _product(self, args: tuple[Any, ...]) -> torch.Tensor:
        callee = ("linear", self.activation, self.arch)
        if autograd.is_watched(args):
            return operators.call(callee, args)[0]
        return autograd.with_gradients(partial(linear.run, args, (), *callee[1:]), callee, args)


class Linear(LinearLayer, torch.nn.Linear):
    """`torch.nn.Linear` in one kernel, with the same parameters and state dict.

    An `rr.Scaled` of shape [out_features, in_features] may be assigned to its `weight`.

    Args:
        activation: Applied before the result is rounded: "relu", "leaky_relu", "gelu", "gelu_tanh",
            "silu", "sigmoid" or "tanh", or the function of that name, such as `rr.silu`.
        arch: The target. By default, that of the input's GPU.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: str | Callable[..., Any] | None = None,
        arch: str | None = None,
    ) -> None:
        name = _activation_name(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = name
        self.arch = None if arch is None else lookup(arch).arch
        self._insist_on_forward()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, Scaled):
            self._insist_on_forward()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._insist_on_forward()

    @classmethod
    def of(cls, layer: torch.nn.Linear, **options: Any) -> Linear:
        """A layer that shares the parameters of `layer`. `options` are `activation` and `arch`.

        A layer that does more than its product, through a hook or its own `forward`, is refused.
        """
        if reason := _why_not_plain(layer):
            raise Error(f"cannot replace this {type(layer).__name__}: {reason}")
        if isinstance(layer, Linear):
            options = {"activation": layer.activation, "arch": layer.arch, **options}
        out_features, in_features = layer.weight.shape
        new = cls(in_features, out_features, device="meta", **options)
        new.weight, new.bias = layer.weight, layer.bias
        return new.train(layer.training)

    def extra_repr(self) -> str:
        options = {"activation": self.activation, "arch": self.arch}
        return super().extra_repr() + "".join(f", {k}={v}" for k, v in options.items() if v)

    def _insist_on_forward(self) -> None:
        """PyTorch's transformer layers skip the `forward` of a layer that has no hook."""
        needs_it = self.activation or self._scaled_operands()
        if needs_it and _no_effect not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_no_effect)


def _no_effect(layer: torch.nn.Module, args: Any) -> None:
    """A hook that is there only to be seen."""


def _activation_name(activation: Any) -> str | None:
    name = str(getattr(activation, "__name__", activation)).strip().lower()
    if activation is not None and name not in linear.ACTIVATIONS:
        raise Error(f"no activation {name!r:.40}; use one of {', '.join(linear.ACTIVATIONS)}")
    package = str(getattr(activation, "__module__", None) or "torch").partition(".")[0]
    if package not in ("rocroller", "torch", "numpy"):
        raise Error(f"only the name of this {name} would count; give {name!r}, or use rr.compile")
    return None if activation is None else name


def _why_not_plain(layer: Any) -> str | None:
    if not isinstance(layer, torch.nn.Linear):
        return "it is no torch.nn.Linear; make an rr.nn.Linear, and copy its weight [out, in] there"
    if getattr(layer.forward, "__func__", None) not in (torch.nn.Linear.forward, Linear.forward):
        return "it has a forward of its own; keep it, or state all of it with rr.compile"
    hooks = [
        hook for name in vars(layer) if name.endswith("_hooks") for hook in _hooks(layer, name)
    ]
    if set(hooks) - {_no_effect}:
        return "it has hooks; remove them, and register them on the new layer"
    if not all(
        isinstance(x, torch.nn.Parameter | Scaled | None) for x in (layer.weight, layer.bias)
    ):
        return "its weight is computed; make it a parameter with remove_parametrizations"
    for tensor in autograd.tensors_of([layer.weight]):
        refuse_subclass(torch, tensor)
    return None


def _hooks(layer: torch.nn.Module, name: str) -> list[Any]:
    return list(getattr(layer, name).values()) if isinstance(getattr(layer, name), dict) else []


def _refuse_bypass(parent: torch.nn.Module, name: str, child: Any) -> None:
    """PEFT's adapters and PyTorch's attention would misplace a fused activation, or skip it."""
    if isinstance(child, Linear) and getattr(child, "activation", None):
        is_attention = isinstance(parent, torch.nn.MultiheadAttention)
        if name == "base_layer" or (name == "out_proj" and is_attention):
            raise Error(f"{_BYPASSING[name]}; give it a layer with no activation")


def _refuse_training(parent: torch.nn.Module, name: str, child: Any) -> None:
    """PEFT's `modules_to_save` would find no parameter to train, and say nothing."""
    is_wrapped = name == "original_module" and hasattr(parent, "adapter_layer_names")
    if is_wrapped and child is not None and holds_scaled(child):
        raise Error("a quantised weight cannot be trained; keep that module in floats")


torch.nn.modules.module.register_module_module_registration_hook(_refuse_bypass)
torch.nn.modules.module.register_module_module_registration_hook(_refuse_training)
