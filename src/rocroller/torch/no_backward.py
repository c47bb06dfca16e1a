"""Results that autograd knows the inputs of, so that it raises where it needs their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rocroller.api import autograd
from rocroller.errors import Error
from rocroller.torch.operators import NO_BACKWARD, refuse_derivatives, refuse_out


def call(launch: Callable[[], Any], tensors: Sequence[torch.Tensor], outs: Sequence[Any]) -> Any:
    refuse_derivatives(tensors)
    if not outs:
        return _Launch.apply(launch, *tensors)
    if torch.is_grad_enabled():
        refuse_out(tensors)
    autograd.before_launch((), outs)
    return launch()


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        return launch()

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        raise Error(NO_BACKWARD)
