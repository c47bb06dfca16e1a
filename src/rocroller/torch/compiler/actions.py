"""A plan's steps with numbers for sizes, as functions that leave the host little to do."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from torch.utils import _pytree as pytree

from rocroller.command import Scalar
from rocroller.runtime import View
from rocroller.runtime.launch import Launch
from rocroller.runtime.launcher import PreparedLaunch
from rocroller.torch import operators
from rocroller.torch.compiler.kernels import Evaluate, KernelSource, Sized
from rocroller.torch.compiler.memory import MemoryPlan
from rocroller.torch.compiler.sizes import span
from rocroller.torch.compiler.steps import WIDE, KernelStep, TorchStep
from rocroller.torch.compiler.values import Strided, TensorStorage

# On a call's tensors and their addresses, both by slot, and its stream.
Action: TypeAlias = Callable[[list[Any], list[int], int], None]
Getter: TypeAlias = Callable[[Sequence[Any]], Any]  # on the tensors

_DIRECT = {torch.ops.rocroller.call.default: operators.run}  # without PyTorch's dispatcher


class Actions:
    """Makes those of one plan, for one value of each symbol."""

    def __init__(self, memory: MemoryPlan, kernels: KernelSource, evaluate: Evaluate) -> None:
        self._memory, self._kernels, self._evaluate = memory, kernels, evaluate
        self._sized: dict[KernelStep, Sized] = {}

    def allocating(self, storage: TensorStorage) -> Action:
        slot, (shape, strides) = self._memory.slots[storage].number, self._lying(storage)
        empty, dtype, device = torch.empty_strided, storage.dtype, self._kernels.device

        def allocate(tensors: list[Any], addresses: list[int], stream: int) -> None:
            tensors[slot] = tensor = empty(shape, strides, dtype=dtype, device=device)
            addresses[slot] = tensor.data_ptr()

        return allocate

    def launching(self, step: KernelStep, like: KernelStep) -> Action:
        """`like` differs from it at most in its storages, as one of another layer does."""
        if like not in self._sized:
            self._sized[like] = self._kernels.sized(like, self._evaluate)
        launcher, device, views, values = self._sized[like]
        slots = [self._memory.slots[each.storage] for each in step.tensors.values()]
        places = [
            (slot, start + view.address)
            for (slot, start), view in zip(slots, views.values(), strict=True)
        ]
        if not self._kernels.gpu:
            written = {tensor.name for tensor, _ in step.command.outputs}

            def on_host(tensors: list[Any], addresses: list[int], stream: int) -> None:
                own = {
                    name: _host_view(view, addresses[slot] + offset, name in written)
                    for (name, view), (slot, offset) in zip(views.items(), places, strict=True)
                }
                lying = {f"{name}.address": view.address for name, view in own.items()}
                Launch(launcher, device, own, values | lying, ()).run()

            return on_host
        launch = PreparedLaunch(launcher, self._kernels.gpu, values).launch
        bits = [values[f"{x.name}.bits"] for x in step.command.arguments if isinstance(x, Scalar)]

        def on_gpu(tensors: list[Any], addresses: list[int], stream: int) -> None:
            launch([addresses[slot] + offset for slot, offset in places] + bits, stream)

        return on_gpu

    def calling(self, step: TorchStep) -> Action:
        target = _DIRECT.get(step.target, step.target)  # type: ignore[call-overload]
        get_args, get_kwargs = self.getter(step.args), self.getter(step.kwargs)
        results = [
            (number, self._memory.slots[each].number, self._lying(each)[1])
            for number, each in enumerate(step.results)
            if each
        ]

        def call(tensors: list[Any], addresses: list[int], stream: int) -> None:
            made = target(*get_args(tensors), **get_kwargs(tensors))
            leaves = (made,) if isinstance(made, torch.Tensor) else pytree.tree_leaves(made)
            for number, slot, strides in results:
                if (tensor := leaves[number]) is None:  # a gradient that nothing asked for
                    continue
                if tensor.stride() != strides or tensor.data_ptr() % WIDE:
                    tensor = laid_out(tensor, strides)
                tensors[slot], addresses[slot] = tensor, tensor.data_ptr()

        return call

    def getter(self, argument: Any) -> Getter:
        """What gives an argument or an output, with a tensor for each Strided in it."""
        if isinstance(argument, Strided):
            return self._view(argument)
        if isinstance(argument, dict):
            named = {name: self.getter(each) for name, each in argument.items()}
            return lambda tensors: {name: get(tensors) for name, get in named.items()}
        if isinstance(argument, list | tuple):
            getters = [self.getter(each) for each in argument]
            kind = tuple if isinstance(argument, tuple) else list
            return lambda tensors: kind([get(tensors) for get in getters])
        value = self._evaluate(argument) if isinstance(argument, sympy.Basic) else argument
        return lambda tensors: value

    def _view(self, view: Strided) -> Getter:
        slot = self._memory.slots[view.storage].number
        if view == view.storage.whole:
            return lambda tensors: tensors[slot]
        (shape, strides), offset = self._lying(view), self._evaluate(view.offset)

        def viewed(tensors: Sequence[Any]) -> torch.Tensor:
            return tensors[slot].as_strided(shape, strides, tensors[slot].storage_offset() + offset)

        return viewed

    def _lying(self, array: TensorStorage | Strided) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(self._evaluate, array.shape)), tuple(map(self._evaluate, array.strides))


def dropping(slots: Sequence[int]) -> Action:
    def drop(tensors: list[Any], addresses: list[int], stream: int) -> None:
        for slot in slots:
            tensors[slot] = None

    return drop


def laid_out(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Its elements at an aligned address, with these strides. It is copied only if it must be."""
    if not tensor.numel():
        return tensor
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if any(n > 1 and own != wanted for n, own, wanted in dims):
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    memory = tensor
    if tensor.data_ptr() % WIDE:
        memory = tensor.as_strided((span(tensor.shape, strides),), (1,)).clone()
    return memory.as_strided(tensor.shape, strides)


def _host_view(view: View, address: int, is_written: bool) -> View:
    """An output is only its own elements, so that a copy from a GPU leaves the others alone."""
    owner = np.ctypeslib.as_array((ctypes.c_uint8 * view.span).from_address(address))
    if is_written:
        size = view.dtype.bytes_for(1)
        owner = np.ndarray(view.shape, f"u{size}", owner, strides=[n * size for n in view.strides])
    return view._replace(address=address, owner=owner)
