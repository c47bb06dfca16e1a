"""The autograd formula of `rocroller::call`.

It is one more operator. `torch.compile` traces a backward pass even if that never runs, so a
refusal must wait until it does. And it cannot move a copy of quantised weights to the forward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rocroller.errors import Error
from rocroller.torch import flattening, gradients
from rocroller.torch.no_backward import NO_BACKWARD


def keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.text, _, tensors, *ctx.numbers = inputs
    callee, form = flattening.described(ctx.text)
    ctx.wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    is_read = gradients.reads(callee, _needed(form, ctx.wanted))
    pairs = zip(tensors, flattening.owners(form), strict=True)
    ctx.save_for_backward(*[x if is_read[i] else gradients.without_values(x) for x, i in pairs])


def backward(ctx: Any, given: list[torch.Tensor]) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    made = _gradients(ctx.text, tensors, *ctx.numbers, given[0], ctx.wanted)
    found = dict(zip(ctx.wanted, made, strict=True))
    of_numbers: list[Any] = [None if numbers else [] for numbers in ctx.numbers]
    return None, None, [found.get(index) for index in range(len(tensors))], *of_numbers


def _needed(form: Sequence[Any], wanted: Sequence[int]) -> list[bool]:
    """For each argument, whether it holds a tensor whose gradient is wanted."""
    owners = flattening.owners(form)
    return [any(owners[index] == argument for index in wanted) for argument in range(len(form))]


@torch.library.custom_op(
    "rocroller::gradients",
    mutates_args=(),
    schema=f"(str callee, {flattening.SCHEMA}, Tensor given, int[] wanted) -> Tensor[]",
)
def _gradients(text: str, *others: Any) -> list[torch.Tensor]:
    *flat, given, wanted = others
    callee, form = flattening.described(text)
    needed = _needed(form, wanted)
    if any(is_needed and kind != "tensor" for kind, is_needed in zip(form, needed, strict=True)):
        raise Error(NO_BACKWARD)  # to the scales of a Scaled
    found = gradients.backward_pass(callee, given, flattening.arguments(form, *flat), needed)
    return [_dense(each) for each in found if each is not None]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """As the fake results are, and sharing memory with no other result."""
    is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.is_contiguous()
    return tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)


@_gradients.register_fake
def _like_the_wanted(text: str, tensors: Any, *others: Any) -> list[torch.Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in others[-1]]


def _refuse_a_second_derivative(ctx: Any, given: Any) -> Any:
    raise Error(NO_BACKWARD)


_gradients.register_autograd(_refuse_a_second_derivative)
