"""Kernels as PyTorch operators, so that `torch.compile` keeps them in its graph.

An operator takes only strings, tensors and numbers. So the callee travels as text, and so does the
form that puts the tensors and numbers back together as arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rocroller import dtypes
from rocroller.api import gemm, kernel, linear
from rocroller.api.narrow import Scaled
from rocroller.api.problem import Problem
from rocroller.api.specs import spec
from rocroller.errors import Error

NO_BACKWARD = "rocroller's kernels have no backward pass; train with torch.nn's own layers"
_ARGUMENTS = "str callee, str form, Tensor[] tensors, Scalar[] numbers"
_FAMILIES = {"matmul": gemm, "linear": linear}  # each has `run` and `problem_for`
_STAND_IN_EXTENT = 32


def call(callee: Sequence[Any], args: Sequence[Any], outs: Sequence[Any] = ()) -> Sequence[Any]:
    """The outputs of ("kernel", token), ("matmul", type, arch) or ("linear", activation, arch)."""
    tensors: list[torch.Tensor] = []
    numbers: list[Any] = []
    form = " ".join([_flatten(argument, tensors, numbers) for argument in args])
    text = "|".join([part or "" for part in callee])
    if not outs:
        return torch.ops.rocroller.call(text, form, tensors, numbers)
    torch.ops.rocroller.call_into(text, form, [t.detach() for t in tensors], numbers, list(outs))
    return outs


@torch.compiler.disable
def outside_graph(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For what a graph cannot hold, such as another stream."""
    return function(*args, **options)


def _flatten(argument: Any, tensors: list[torch.Tensor], numbers: list[Any]) -> str:
    if argument is None:
        return "none"
    if isinstance(argument, torch.Tensor):
        tensors.append(argument)
        return "tensor"
    if isinstance(argument, Scaled):
        head = f"scaled {argument.dtype.name} {int(argument.transposed)} {argument.shuffled}"
        parts = [argument.data, argument.scales, *argument.stored_shape]
        return " ".join([head, str(len(parts))] + [_flatten(p, tensors, numbers) for p in parts])
    if not isinstance(argument, (int, float, torch.SymInt, torch.SymFloat)):
        raise Error("under torch.compile a kernel takes only PyTorch tensors and Python numbers")
    numbers.append(argument)
    return "number"


def _arguments(form: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
    words = iter(form.split())
    sources: dict[str, Iterator[Any]] = {"tensor": iter(tensors), "number": iter(numbers)}

    def read(word: str) -> Any:
        if word != "scaled":
            return None if word == "none" else next(sources[word])
        dtype, transposed, shuffled, count = (next(words) for _ in range(4))
        data, scales, *shape = (read(next(words)) for _ in range(int(count)))
        order = None if shuffled == "None" else shuffled
        return Scaled(data, scales, dtypes.dtype(dtype), tuple(shape), transposed == "1", order)

    return tuple(map(read, words))


@functools.cache
def _callee(text: str) -> tuple[Callable[..., Any], Callable[..., Problem]]:
    """What runs it on (arguments, outputs), and what states it for arguments."""
    family, *options = (part or None for part in text.split("|"))
    if family == "kernel":
        found = kernel.find(str(options[0]))
        return found._run_now, lambda _: Problem(found.command, found._signature, {}, None, {})
    module, (variant, arch) = _FAMILIES[str(family)], options
    return (
        lambda args, outs: module.run(args, outs, variant, arch),
        lambda args: module.problem_for(args, (), variant),
    )


@torch.library.custom_op("rocroller::call", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def _call(callee: str, form: str, tensors: list[Any], numbers: list[Any]) -> list[torch.Tensor]:
    return list(kernel.as_tuple(_callee(callee)[0](_arguments(form, tensors, numbers), ())))


@torch.library.custom_op(
    "rocroller::call_into",
    mutates_args=("outs",),
    schema=f"({_ARGUMENTS}, Tensor(a!)[] outs) -> ()",
)
def _call_into(
    callee: str, form: str, tensors: list[Any], numbers: list[Any], outs: list[Any]
) -> None:
    _callee(callee)[0](_arguments(form, tensors, numbers), tuple(outs))


@_call.register_fake
def _outputs(callee: str, form: str, tensors: list[Any], numbers: list[Any]) -> list[torch.Tensor]:
    """Sizes may be symbols here, so types and ranks come from tracing small stand-ins."""
    args = _arguments(form, tensors, numbers)
    command, signature, *_ = _callee(callee)[1](tuple(map(_stand_in, args)))
    shape = [1] * signature.rank
    for use in signature.uses:
        if use.dims and use.part == "data":
            for dim, extent in zip(use.dims, args[use.parameter].shape, strict=False):
                if isinstance(dim, int) and not _is_one(extent):
                    shape[dim] = extent
    return [
        torch.empty_permuted(
            shape,
            signature.memory_order(range(signature.rank), tensor.unit),
            dtype=getattr(torch, tensor.dtype.numpy_name),
            device=tensors[0].device,
        )
        for tensor, _ in command.outputs
    ]


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor | Scaled):
        shape = [1 if _is_one(extent) else _STAND_IN_EXTENT for extent in argument.shape]
        return spec(shape, argument.dtype)
    return {torch.SymInt: 2, torch.SymFloat: 0.5}.get(type(argument), argument)


def _is_one(extent: Any) -> bool:
    """PyTorch makes no symbol of a size that is 1."""
    return isinstance(extent, int) and extent == 1


# `torch.compile` traces the backward pass even if it never runs, so the refusal is an operator too.
@torch.library.custom_op("rocroller::gradient", mutates_args=())
def _gradient(of: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    raise Error(NO_BACKWARD)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.numbers = len(inputs[3])


def _backward(ctx: Any, given: list[torch.Tensor]) -> tuple[Any, ...]:
    gradients = [_gradient(t, given[0]) if t.requires_grad else None for t in ctx.saved_tensors]
    return None, None, gradients, None if ctx.numbers else []


_gradient.register_fake(lambda of, given: torch.empty_like(of))
_call_into.register_fake(lambda *_: None)
_call.register_autograd(_backward, setup_context=_keep_inputs)
