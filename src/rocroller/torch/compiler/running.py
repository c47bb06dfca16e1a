"""Running a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from rocroller.runtime import arrays
from rocroller.torch.compiler.actions import Action, Actions, Getter, dropping, laid_out
from rocroller.torch.compiler.kernels import KernelSource
from rocroller.torch.compiler.memory import FIRST_INPUT, MemoryPlan
from rocroller.torch.compiler.sizes import evaluator
from rocroller.torch.compiler.steps import WIDE, GraphPlan, KernelStep
from rocroller.torch.compiler.values import TensorStorage

_MOST_SHAPES = 256


class Ready(NamedTuple):
    """A plan for one value of each symbol."""

    actions: Sequence[Action]
    outputs: Getter


class Runner:
    """
    Attributes:
        tensor_inputs: The positions of the graph's inputs whose memory it uses.
        written_inputs: Those of them that it writes to.
    """

    def __init__(self, plan: GraphPlan, kernels: KernelSource) -> None:
        self.plan, self.memory, self._kernels = plan, MemoryPlan(plan), kernels
        given = list(enumerate(plan.inputs))
        self._symbols = {x: number for number, x in given if isinstance(x, sympy.Symbol)}
        used = {x for step in plan.steps for x in step.storages}
        self.tensor_inputs = [
            number for number, x in given if isinstance(x, TensorStorage) and x in used
        ]
        written = {each for step in plan.steps for each in step.writes}
        self.written_inputs = [n for n in self.tensor_inputs if plan.inputs[n] in written]
        wide = {
            step.tensors[tensor.name].storage
            for step in plan.steps
            if isinstance(step, KernelStep)
            for tensor in step.command.tensors
            if tensor.align > tensor.dtype.bytes_for(1)
        }
        self._wide_slots = [FIRST_INPUT + n for n in self.tensor_inputs if plan.inputs[n] in wide]
        launches = [x for x in plan.steps if isinstance(x, KernelStep)]
        first: dict[Any, KernelStep] = {}
        self._like = {step: first.setdefault(step.likeness, step) for step in launches}
        self._rest: list[Any] = [None] * (self.memory.count - FIRST_INPUT - len(plan.inputs))
        for storage, constant in plan.constants.items():
            self._rest[self.memory.slots[storage].number - self.memory.count] = constant
        self._ready: dict[tuple[Any, ...], Ready] = {}
        self._fixed: dict[KernelStep, Action] = {}  # those that have no symbol
        library = arrays.library_of_type(torch.Tensor)
        assert library
        self._stream: Callable[[], int] = int
        if kernels.gpu:
            self._stream = library.stream_finder(kernels.gpu.index)

    def ready(self, inputs: Sequence[Any]) -> Ready:
        """It raises an Error, before anything has run, if a kernel cannot take these sizes."""
        sizes = [inputs[number] for number in self._symbols.values()]
        floats = [inputs[number].item() for number in self.plan.numbers.values()]
        key = (*sizes, *map(float.hex, floats))  # in which -0.0 is not 0.0
        if (found := self._ready.get(key)) is None:
            if len(self._ready) >= _MOST_SHAPES:
                del self._ready[next(iter(self._ready))]
            found = self._ready[key] = self._prepared([*sizes, *floats])
        return found

    def __call__(self, ready: Ready, inputs: list[Any]) -> list[Any]:
        return ready.outputs(self.run(ready, inputs))

    def run(self, ready: Ready, inputs: list[Any]) -> list[Any]:
        """The call's tensors, by slot. `inputs` is emptied, so that they can be freed early."""
        arena = torch.empty(self.memory.arena_bytes, dtype=torch.uint8, device=self.plan.device)
        tensors = [arena, *inputs, *self._rest]
        inputs.clear()
        addresses = [x.data_ptr() if isinstance(x, torch.Tensor) else 0 for x in tensors]
        moved = []
        for slot in [slot for slot in self._wide_slots if addresses[slot] % WIDE]:
            given = tensors[slot]
            tensors[slot] = copy = laid_out(given, given.stride())
            addresses[slot] = copy.data_ptr()
            if slot - FIRST_INPUT in self.written_inputs:
                moved.append((given, copy))
        stream = self._stream()
        for action in ready.actions:
            action(tensors, addresses, stream)
        for given, copy in moved:
            given.copy_(copy)
        return tensors

    def _prepared(self, values: Sequence[Any]) -> Ready:
        memory = self.memory
        evaluate = evaluator([*self._symbols, *self.plan.numbers], values)
        make, actions = Actions(memory, self._kernels, evaluate), list[Action]()
        for number, step in enumerate(self.plan.steps):
            actions += map(make.allocating, memory.made[number])
            if not isinstance(step, KernelStep):
                actions.append(make.calling(step))
            else:
                actions.append(self._fixed.get(step) or make.launching(step, self._like[step]))
                if not step.symbols:
                    self._fixed[step] = actions[-1]
            if memory.dropped[number]:
                actions.append(dropping(memory.dropped[number]))
        actions += map(make.allocating, memory.made[len(self.plan.steps)])
        return Ready(actions, make.getter(list(self.plan.outputs)))
