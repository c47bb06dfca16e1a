"""PyTorch layers that run rocroller's kernels. They are for inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rocroller.errors import Error

try:
    import torch
except ImportError:
    raise Error("rr.nn needs PyTorch: pip install torch") from None

from rocroller.api import linear, operators
from rocroller.target import lookup

__all__ = ["Linear"]


class _Forward(torch.autograd.Function):
    """Makes a backward pass fail, where it would silently skip the layer."""

    @staticmethod
    def forward(ctx: Any, layer: Linear, *args: Any) -> Any:
        return linear.run(args, (), layer.activation, layer.arch)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise Error(operators.NO_BACKWARD)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` in one kernel, with the same parameters and state dict.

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
        name = str(getattr(activation, "__name__", activation)).strip().lower()
        if activation is not None and name not in linear.ACTIVATIONS:
            raise Error(f"no activation {name!r:.40}; use one of {', '.join(linear.ACTIVATIONS)}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = None if activation is None else name
        self.arch = None if arch is None else lookup(arch).arch

    @classmethod
    def of(cls, layer: torch.nn.Linear, **options: Any) -> Linear:
        """A layer that shares the parameters of `layer`. `options` are `activation` and `arch`."""
        new = cls(layer.in_features, layer.out_features, device="meta", **options)
        new.weight, new.bias = layer.weight, layer.bias
        return new

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        args = (input, self.weight, self.bias)
        if torch.compiler.is_compiling():
            return operators.call(("linear", self.activation, self.arch), args)[0]
        if torch.is_grad_enabled():
            return _Forward.apply(self, *args)
        return linear.run(args, (), self.activation, self.arch)

    def extra_repr(self) -> str:
        options = {"activation": self.activation, "arch": self.arch}
        return super().extra_repr() + "".join(f", {k}={v}" for k, v in options.items() if v)
