"""One GEMM on one device: its inputs, its launches and its check."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from rocroller import runtime
from rocroller.command import SCALE_BLOCK, Command, Operand, Tensor
from rocroller.command.reference import cast, operand_values
from rocroller.expr import ceil_div
from rocroller.generated import Generated
from rocroller.runtime import Device, Gpu, Launch
from rocroller.runtime.launcher import Launcher
from rocroller.target import lookup
from rocroller.verify.accuracy import Verdict, judge
from rocroller.verify.inputs import Fill, Storage
from rocroller.verify.sampling import Sample, sample

SEEDS = {"A": 31416, "B": 31417, "C": 31415}
BLOCK_ROWS = 1536  # of A or B, when all of D is checked; a multiple of every pre-shuffled block
MAX_COPIES = 64
UNLIKELY_INTEGER = -12345

Block = tuple[int, range, range]  # a batch, rows of D and columns of D


@dataclass(frozen=True)
class TrialInputs:
    """`sizes` has b, m, n and k. Scalars, fills and strides go by an argument's name."""

    sizes: Mapping[str, int]
    scalars: Mapping[str, float] = field(default_factory=lambda: {"alpha": 1.0, "beta": 0.0})
    fills: Mapping[str, Fill] = field(default_factory=dict)
    leading: Mapping[str, int] = field(default_factory=dict)
    launch_parameters: Mapping[str, int] = field(default_factory=dict)
    batch_strides: Mapping[str, int] = field(default_factory=dict)

    def storage(self, command: Command) -> dict[str, Storage]:
        """For each tensor. Refuses sizes and strides that no kernel could be tried on."""
        return {
            tensor.name: Storage(
                tensor,
                self.extents(command, tensor),
                self.leading.get(tensor.name),
                self.batch_strides.get(tensor.name),
            )
            for tensor in command.tensors
        }

    def extents(self, command: Command, tensor: Tensor) -> dict[str, int]:
        is_scale = any(tensor == side.scale for side in command.operands)
        return {**self.sizes, "k": ceil_div(self.sizes["k"], SCALE_BLOCK if is_scale else 1)}


class Trial:
    """The kernel is one of `command.gemm`. On the emulator a large problem is sampled: `sample`
    says how, and only the rows that it needs are filled."""

    def __init__(self, kernel: Generated, problem: TrialInputs, device: Device) -> None:
        self.kernel, self.problem, self.device = kernel, problem, device
        command = kernel.command
        assert command.product
        self._product, self._output = command.product, command.outputs[0][0]
        self._addend = next((t for t in command.elementwise if t != self._output), None)
        self._launcher = Launcher(kernel)
        self._storage = problem.storage(command)
        self.launch = self._bind({name: storage.array for name, storage in self._storage.items()})

    @cached_property
    def sample(self) -> Sample | None:
        if isinstance(self.device, Gpu) or 0 in self.launch.grid:
            return None
        runtime.devices.check_runs(self.device)
        launch_parameters = self._launcher.launch_parameters(
            self.device, self.problem.launch_parameters
        )
        return sample(self.kernel, self.problem.sizes, launch_parameters)

    def fill(self) -> None:
        """Writes the inputs, and into D something that no result is."""
        dtype, done = self._output.dtype, set()
        unwritten = cast(np.nan if dtype.kind == "float" else UNLIKELY_INTEGER, dtype)
        for batch, rows, columns in self._blocks():
            for operand, its in ((self._product.a, rows), (self._product.b, columns)):
                if (operand.tensor, batch, its) not in done:
                    done.add((operand.tensor, batch, its))
                    for name, elements in self._operand(operand, batch, its).items():
                        self._storage[name].put(batch, (its.start, 0), elements)
            corner = (rows.start, columns.start)
            if self._addend:
                elements = self._elements(self._addend, batch, rows, columns)
                self._storage[self._addend.name].put(batch, corner, elements)
            self._storage[self._output.name].get(batch, rows, columns)[...] = unwritten

    def run(self) -> Any:
        """One launch. Gives the emulator's report, if it ran."""
        if self.sample:
            return self.launch.run(workgroups=[(x, 0, 0) for x in self.sample.workgroups])
        return self.launch.run()

    def measure(
        self, warmup: int, outer: int, inner: int, rotating_bytes: int = 0, batch: int = 1
    ) -> list[float]:
        """Seconds for one launch on a GPU, `inner` times in each of `outer` rounds.

        Each figure is the mean of `batch` launches that are queued between one pair of events,
        which spreads the host's latency over them. Launches take turns on copies of the tensors
        that add up to `rotating_bytes`, so that the caches do not hold them.
        """
        gpu, arrays = self.device, {name: its.array for name, its in self._storage.items()}
        assert isinstance(gpu, Gpu)
        copy_bytes = max(sum(array.nbytes for array in arrays.values()), 1)
        copies = [
            {name: runtime.upload(gpu, array) for name, array in arrays.items()}
            for _ in range(min(rotating_bytes // copy_bytes + 1, MAX_COPIES))
        ]
        launches = itertools.cycle([self._bind(views) for views in copies])

        def queue(count: int) -> None:
            for launch in itertools.islice(launches, count):
                launch.run()

        seconds = []
        for _ in range(outer):
            queue(warmup)
            seconds += [gpu.time(partial(queue, batch), 0) / batch for _ in range(inner)]
        runtime.download(copies[0][self._output.name], arrays[self._output.name])
        return seconds

    def verdict(self) -> Verdict:
        scalars, product, verdict = self.problem.scalars, self._product, Verdict()
        wide = np.float64 if product.dtype.bits == 64 else np.float32
        alpha, beta = (float(wide(scalars.get(name, 0))) for name in ("alpha", "beta"))
        traits = lookup(self.kernel.arch).traits
        flushes = product.a.tensor.dtype.bits == 16 and "flushes_16_bit_operands" in traits
        for batch, rows, columns in self._blocks():
            a, b = (
                operand_values(operand, {**scalars, **self._operand(operand, batch, its)})
                for operand, its in ((product.a, rows), (product.b, columns))
            )
            if flushes:
                smallest = float(ml_dtypes.finfo(product.a.tensor.dtype.numpy).smallest_normal)
                a, b = (np.where(np.abs(x) < smallest, 0, x) for x in (a, b))
            addend: Any = 0.0
            if self._addend and beta:
                addend = beta * self._elements(self._addend, batch, rows, columns).astype(float)
            result = self._storage[self._output.name].get(batch, rows, columns)
            corner = (rows.start, columns.start)
            verdict += judge(product, self._output.dtype, a, b, alpha, addend, result, corner)
        return verdict

    def _bind(self, tensors: Mapping[str, Any]) -> Launch:
        arguments = {**self.problem.scalars, **tensors}
        return runtime.bind(
            self._launcher,
            arguments,
            self.problem.sizes,
            self.problem.launch_parameters,
            self.device,
        )

    def _blocks(self) -> Iterator[Block]:
        sizes = self.problem.sizes
        extents = self.kernel.solution.tile[:2] if self.sample else (BLOCK_ROWS, BLOCK_ROWS)
        counts = [ceil_div(sizes[axis], extent) for axis, extent in zip("mn", extents, strict=True)]
        everything = itertools.product(range(sizes["b"]), *map(range, counts))
        for batch, *place in self.sample.tiles if self.sample else everything:
            rows, columns = (
                range(at * extent, min((at + 1) * extent, sizes[axis]))
                for at, extent, axis in zip(place, extents, "mn", strict=True)
            )
            yield batch, rows, columns

    def _operand(self, operand: Operand, batch: int, rows: range) -> dict[str, np.ndarray]:
        make = partial(self._elements, batch=batch, rows=rows, like=operand.tensor)
        tensors = [part for part in (operand.tensor, operand.scale) if isinstance(part, Tensor)]
        extents = partial(self.problem.extents, self.kernel.command)
        return {t.name: make(t, columns=range(extents(t)["k"])) for t in tensors}

    def _elements(
        self, tensor: Tensor, batch: int, rows: range, columns: range, like: Tensor | None = None
    ) -> np.ndarray:
        name = (like or tensor).name
        seed = [
            SEEDS.get(name, 0),
            self.kernel.command.tensors.index(tensor),
            batch if "b" in tensor.axes else 0,
        ]
        return self.problem.fills.get(name, Fill()).block(tensor.dtype, rows, columns, seed)
