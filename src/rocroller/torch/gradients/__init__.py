"""Backward passes, for eager calls and operators alike. A callee with no rule here raises."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from rocroller.api import autograd
from rocroller.api.experts.gating import is_gating
from rocroller.errors import Error
from rocroller.torch.gradients import of_experts, of_linear
from rocroller.torch.no_backward import NO_BACKWARD, NoBackward

# Each has `gradients` and `reads`, which take the rest of the callee as their last arguments.
_RULES = {"linear": of_linear, "moe": of_experts}


def call(launch: Callable[[], Any], callee: Sequence[Any], args: Sequence[Any]) -> Any:
    """An eager call's result, with its place in autograd's graph."""
    scaled = autograd.tensors_of(x for x in args if not isinstance(x, torch.Tensor))
    if any(part.requires_grad for part in scaled):
        return NoBackward.apply(launch, *autograd.tensors_of(args))
    return _WithGradients.apply(launch, callee, *args)


def reads(callee: Sequence[Any], needed: Sequence[bool]) -> Sequence[bool]:
    """For each argument, whether the backward pass needs its values."""
    rule = _rule(callee)
    return rule.reads(needed, *callee[1:]) if rule else [False] * len(needed)


def without_values(tensor: torch.Tensor) -> torch.Tensor:
    """One of the same shape and type that holds no memory."""
    return tensor.new_empty(()).expand(tensor.shape)


@autograd.unrecorded
def backward_pass(
    callee: Sequence[Any], given: torch.Tensor, args: Sequence[Any], needed: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    """The gradient of each argument that is `needed`, in its type, and else None."""
    if not (rule := _rule(callee)):
        raise Error(NO_BACKWARD)
    with torch.autocast(given.device.type, enabled=False):
        found = rule.gradients(given, args, needed, *callee[1:])
    triples = zip(found, args, needed, strict=True)
    return tuple(each.to(x.dtype) if is_needed else None for each, x, is_needed in triples)


def _rule(callee: Sequence[Any]) -> ModuleType | None:
    is_users_function = callee[0] == "moe" and not is_gating(callee[1])
    return None if is_users_function else _RULES.get(callee[0])


class _WithGradients(torch.autograd.Function):
    """Several times cheaper for the host than the operator."""

    @staticmethod
    def forward(ctx: Any, launch: Callable[[], Any], callee: Sequence[Any], *args: Any) -> Any:
        tensors = [x if isinstance(x, torch.Tensor) else None for x in args]
        pairs = zip(tensors, reads(callee, ctx.needs_input_grad[2:]), strict=True)
        ctx.save_for_backward(
            *[x if is_read or x is None else without_values(x) for x, is_read in pairs]
        )
        ctx.callee, ctx.others = callee, [None if isinstance(x, torch.Tensor) else x for x in args]
        return launch()

    @staticmethod
    def backward(ctx: Any, given: torch.Tensor) -> Any:  # type: ignore[override]
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        args = [other if tensor is None else tensor for tensor, other in pairs]
        run = functools.partial(backward_pass, ctx.callee, given, args, ctx.needs_input_grad[2:])
        if torch.is_grad_enabled():  # a second derivative may be asked for
            return None, None, *NoBackward.apply(run, given, *autograd.tensors_of(args))
        return None, None, *run()
