"""Results that autograd knows the inputs of, so that it raises where it needs their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rocroller.api import autograd
from rocroller.errors import Error

NO_BACKWARD = (
    "this call has no backward pass: rocroller has first derivatives of its layers and of rr.moe "
    "with a named activation, by backward() or torch.autograd.grad; use PyTorch's own for the rest"
)


def call(launch: Callable[[], Any], tensors: Sequence[torch.Tensor], outs: Sequence[Any]) -> Any:
    refuse_derivatives(tensors)
    if outs:
        if torch.is_grad_enabled():
            refuse_out(tensors)
        autograd.before_launch((), outs)
    elif not torch._C._are_functorch_transforms_active():  # which `NoBackward` has no rules for
        return NoBackward.apply(launch, *tensors)
    elif torch.is_grad_enabled() and any(unbatched(tensor).requires_grad for tensor in tensors):
        raise Error(NO_BACKWARD)
    return launch()


def refuse_derivatives(tensors: Sequence[torch.Tensor]) -> None:
    """`torch.func` and forward mode would take a missing derivative for 0."""
    functorch = torch._C._functorch
    for tensor in map(unbatched, tensors):
        is_tracked = functorch.is_gradtrackingtensor(tensor) and tensor.requires_grad
        if is_tracked or _has_tangent(tensor):
            raise Error(NO_BACKWARD)


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """What `torch.vmap` has wrapped, which alone knows whether it requires grad."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def refuse_out(tensors: Sequence[torch.Tensor]) -> None:
    """An `out` has no history, through which a backward pass could come to be refused."""
    if any([tensor.requires_grad for tensor in tensors]):  # noqa: C419 (for `torch.compile`)
        raise Error(
            "an input requires grad, and out= would hide that there is no backward pass; leave it "
            "out, or call under torch.no_grad()"
        )


def _has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


class NoBackward(torch.autograd.Function):
    """Makes a backward pass fail, where it would silently skip the launch."""

    @staticmethod
    def forward(ctx: Any, launch: Callable[[], Any], *inputs: Any) -> Any:
        return launch()

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        raise Error(NO_BACKWARD)
