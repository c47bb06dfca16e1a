"""Evaluating a Contract, and queueing its kernel on a GPU with little work on the host."""

from __future__ import annotations

import copy
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from rocroller import expr, trace
from rocroller.command import Scalar
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.runtime.device import Device, Dim3, Gpu, Start
from rocroller.runtime.devices import runs
from rocroller.solution import Solution

_MAX_PREPARED = 512


def for_any_launch(solution: Solution) -> Solution:
    """One Solution for all that have the same code, and differ only in launch parameters."""
    splits = solution.split_k if solution.split_in_cluster else min(solution.split_k, 2)
    return replace(solution, split_k=splits, group_size=min(solution.group_size, 1))


class Evaluated(NamedTuple):
    """A Contract's expressions at one launch. Arguments are unsigned bit patterns."""

    grid: Dim3
    arguments: Sequence[int]
    map_fields: Sequence[int]


class Launcher:
    """One kernel's Contract as Python functions, and its handle on each GPU."""

    def __init__(self, generated: Generated) -> None:
        self.generated, self.contract = generated, generated.contract
        command = generated.command
        scalars = [each for each in command.arguments if isinstance(each, Scalar)]
        # What may change between prepared launches, in the order that they take it.
        self.varying = [f"{tensor.name}.address" for tensor in command.tensors]
        self.varying += [f"{scalar.name}.bits" for scalar in scalars]
        self._functions: dict[Gpu, Any] = {}
        self._loading = threading.Lock()

    def launched_as(self, solution: Solution) -> Launcher:
        """The same loaded kernel, with the launch parameters of another Solution."""
        own = {"splits": solution.split_k, "group_size": solution.group_size}
        values = {name: own.get(name, x) for name, x in self.contract.launch_parameters.items()}
        twin = copy.copy(self)
        twin.contract = replace(self.contract, launch_parameters=values)
        twin.generated = replace(self.generated, solution=solution, contract=twin.contract)
        return twin

    @cached_property
    def _predicates(self) -> Any:
        return expr.evaluator(predicate.holds for predicate in self.contract.predicates)

    @cached_property
    def _workspace(self) -> Any:
        return expr.evaluator([self.contract.workspace_bytes])

    @cached_property
    def _launch(self) -> Any:
        contract = self.contract
        fields = [field for tensor_map in contract.tensor_maps for field in tensor_map.fields]
        return expr.evaluator([*contract.grid, *(a.value for a in contract.arguments), *fields])

    @cached_property
    def _masks(self) -> list[int]:
        return [2 ** (8 * argument.size) - 1 for argument in self.contract.arguments]

    @cached_property
    def _block(self) -> struct.Struct:
        return struct.Struct("".join("IQ"[a.size // 8] for a in self.contract.arguments))

    def launch_parameters(
        self, device: Device, given: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """The run-time choices: those `given`, else the kernel's own for this device."""
        launch_parameters = dict(self.contract.launch_parameters)
        if "workgroups" in launch_parameters and not self.generated.solution.workgroups:
            launch_parameters["workgroups"] = device.compute_units
        if unknown := set(given or ()) - launch_parameters.keys():
            raise Error(f"{self.contract.name} has no run-time choice {min(unknown)!r}")
        return launch_parameters | dict(given or {})

    def is_empty(self, values: Mapping[str, int]) -> bool:
        outputs = self.generated.command.outputs
        return not any(all(values[name] for name in tensor.sizes) for tensor, _ in outputs)

    def refusals(self, values: Mapping[str, int]) -> list[str]:
        """What the kernel needs and these values lack."""
        if self.is_empty(values):
            return []
        outcomes = zip(self.contract.predicates, self._predicates(values), strict=True)
        return [predicate.need for predicate, holds in outcomes if not holds]

    def check(self, values: Mapping[str, int]) -> None:
        if needs := self.refusals(values):
            raise RefusedError(f"{self.contract.name} needs {needs[0]}")

    def workspace_bytes(self, values: Mapping[str, int]) -> int:
        return 0 if self.is_empty(values) else self._workspace(values)[0]

    def evaluate(self, values: Mapping[str, int]) -> Evaluated:
        if self.is_empty(values):
            return Evaluated((0, 1, 1), [0] * len(self._masks), ())
        results = self._launch(values)
        arguments = [value & mask for value, mask in zip(results[3:], self._masks, strict=False)]
        return Evaluated(results[:3], arguments, results[3 + len(arguments) :])

    def pack(self, arguments: Sequence[int]) -> bytes:
        return self._block.pack(*arguments)

    def prepare(self, gpu: Gpu, values: Mapping[str, int]) -> Start:
        self.check(values)
        grid, arguments, map_fields = self.evaluate(values)
        if 0 in grid:
            return lambda stream: None
        return gpu.prepare(self.function(gpu), grid, self.pack(arguments), map_fields)

    def function(self, gpu: Gpu) -> Any:
        """The kernel's handle on `gpu`, where it is loaded at first use."""
        if gpu not in self._functions:
            arch = self.generated.arch
            if not runs(gpu, arch):
                raise Error(f"{self.contract.name} is for {arch}, not {gpu}; compile it for that")
            with self._loading, trace.range("load"):
                if gpu not in self._functions:
                    self._functions[gpu] = gpu.load(
                        self.generated.compiled().code_object, self.contract
                    )
        return self._functions[gpu]


class RefusedError(Error):
    """A predicate of the kernel is false."""


class PreparedLaunch:
    """Launches on one GPU with fixed sizes and strides.

    Programs repeat their addresses, so each set of them is checked and packed only once.
    """

    def __init__(self, launcher: Launcher, gpu: Gpu, values: Mapping[str, int]) -> None:
        self._launcher, self._gpu, self._values = launcher, gpu, dict(values)
        self.workspace_bytes = launcher.workspace_bytes(values)
        self._names = [*launcher.varying, "workspace.address"]
        self._range = f"launch {launcher.contract.name}"
        self._prepared: dict[tuple[int, ...], Start] = {}

    def launch(self, varying: Sequence[int], stream: int, workspace: int = 0) -> None:
        self.queue(self.prepared(varying, workspace or self.scratch(stream)), stream)

    def scratch(self, stream: int) -> int:
        """The address of the stream's own workspace, or 0 if the kernel needs none."""
        return self.workspace_bytes and self._gpu.workspace(self.workspace_bytes, stream)

    def prepared(self, varying: Sequence[int], workspace: int) -> Start:
        key = (*varying, workspace)
        start = self._prepared.get(key)
        if start is None:
            if len(self._prepared) >= _MAX_PREPARED:
                self._prepared.clear()
            values = self._values | dict(zip(self._names, key, strict=True))
            start = self._prepared[key] = self._launcher.prepare(self._gpu, values)
        return start

    def queue(self, start: Start, stream: int) -> None:
        if trace.active:
            with trace.range(self._range):
                start(stream)
        else:
            start(stream)
