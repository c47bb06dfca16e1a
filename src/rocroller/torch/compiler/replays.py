"""`mode="reduce-overhead"`: a call that has come before is replayed as a graph of the GPU's."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch

from rocroller import logs
from rocroller.torch.compiler.memory import FIRST_INPUT
from rocroller.torch.compiler.running import Ready, Runner
from rocroller.torch.compiler.steps import views_in

_MOST_GRAPHS = 16
_MOST_SIGHTINGS = 4096
_MOST_STAGED_BYTES = 2**20


class _Captured(NamedTuple):
    graph: Any
    staged: dict[int, torch.Tensor]  # by input, the copy that the graph reads in its place
    results: dict[int, torch.Tensor]  # by slot
    ready: Ready  # kept, so that no other takes its id


class Replays:
    """A graph holds addresses. Small inputs that move are copied to fixed ones, and the addresses
    of all others pick the graph. Results are copied out, so no later call overwrites them."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._fixed, self._staged = list(runner.tensor_inputs), list[int]()
        self._last: dict[int, int] = {}
        self._seen: set[Any] = set()
        self._graphs: dict[Any, _Captured] = {}
        self._can_capture: bool | None = None
        returned = (view.storage for view in views_in(runner.plan.outputs))
        slots = {runner.memory.slots[each].number for each in returned}
        self._results = [slot for slot in slots if slot >= FIRST_INPUT + len(runner.plan.inputs)]

    def __call__(self, ready: Ready, inputs: list[Any]) -> list[Any]:
        if self._can_capture is False or torch.cuda.is_current_stream_capturing():
            return self._runner(ready, inputs)
        captured = self._graphs.get(key := self._key(ready, inputs))
        if captured is None:
            if key not in self._seen or self._can_capture is None:
                return self._first_time(ready, inputs)
            captured = self._capture(key, ready, inputs)
        for number, copy in captured.staged.items():
            copy.copy_(inputs[number])
        captured.graph.replay()
        tensors = {slot: tensor.clone() for slot, tensor in captured.results.items()}
        return ready.outputs(tensors | dict(enumerate(inputs, FIRST_INPUT)))  # type: ignore[arg-type]

    def _key(self, ready: Ready, inputs: list[Any]) -> tuple[int, ...]:
        return (id(ready), len(self._staged), *[inputs[n].data_ptr() for n in self._fixed])

    def _first_time(self, ready: Ready, inputs: list[Any]) -> list[Any]:
        addresses = {number: inputs[number].data_ptr() for number in self._fixed}
        for number, address in addresses.items():
            if self._last.get(number, address) != address and self._may_stage(number, inputs):
                self._fixed.remove(number)
                self._staged.append(number)
        if len(self._seen) >= _MOST_SIGHTINGS:
            self._seen.clear()
        self._last = addresses
        self._seen.add(self._key(ready, inputs))
        if self._can_capture is not None:
            return self._runner(ready, inputs)
        return self._watched(ready, inputs)

    def _may_stage(self, number: int, inputs: list[Any]) -> bool:
        tensor = inputs[number]
        is_small = tensor.nbytes <= _MOST_STAGED_BYTES and tensor.is_contiguous()
        return is_small and number not in self._runner.written_inputs

    def _watched(self, ready: Ready, inputs: list[Any]) -> list[Any]:
        """A run that finds out whether the host takes part, which no graph could repeat."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._runner(ready, inputs)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits = any("called a synchronizing" in str(each.message) for each in caught)
        self._can_capture = not waits
        if waits:
            logs.write("verbose", "torch.compile: no graph is captured, since an operator waits")
        return outputs

    def _capture(self, key: Any, ready: Ready, inputs: list[Any]) -> _Captured:
        if len(self._graphs) >= _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        staged = {number: inputs[number].clone() for number in self._staged}
        given = [staged.get(number, each) for number, each in enumerate(inputs)]
        graph, device = torch.cuda.CUDAGraph(), self._runner.plan.device
        with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            tensors = self._runner.run(ready, given)
        results = {slot: tensors[slot] for slot in self._results}
        return self._graphs.setdefault(key, _Captured(graph, staged, results, ready))
