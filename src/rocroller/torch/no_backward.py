"""Results that autograd knows the inputs of, so that it raises where it needs their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rocroller.api import autograd
from rocroller.errors import Error
from rocroller.torch.operators import NO_BACKWARD, refuse_derivatives, refuse_out, unbatched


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


class NoBackward(torch.autograd.Function):
    """Makes a backward pass fail, where it would silently skip the launch."""

    @staticmethod
    def forward(ctx: Any, launch: Callable[[], Any], *inputs: Any) -> Any:
        return launch()

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        raise Error(NO_BACKWARD)
