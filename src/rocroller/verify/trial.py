"""One GEMM on one device: its inputs, its launches and its check."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from rocroller import runtime
from rocroller.command import Command, Operand, Tensor
from rocroller.command.product import ProductTypes
from rocroller.command.reference import cast, multiplied_values
from rocroller.dtypes import bf16
from rocroller.expr import ceil_div
from rocroller.generated import Generated
from rocroller.program.dots import lacks_mx
from rocroller.runtime import Device, Gpu, Launch
from rocroller.runtime.launcher import Launcher
from rocroller.target import lookup
from rocroller.verify import timing
from rocroller.verify.accuracy import Verdict, judge
from rocroller.verify.inputs import Fill, Storage
from rocroller.verify.sampling import Sample, sample

SEEDS = {"A": 31416, "B": 31417, "C": 31415}
BLOCK_ROWS = 1536  # of A or B, when all of D is checked; a multiple of every pre-shuffled block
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
        return {axis: ceil_div(n, command.block(tensor, axis)) for axis, n in self.sizes.items()}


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
                    self._write(operand, batch, its)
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
        """Seconds for one launch on a GPU, as `timing.measure` gives them."""
        assert isinstance(self.device, Gpu)
        arrays = {name: its.array for name, its in self._storage.items()}
        launches = self.device, arrays, self._bind, self._output.name
        return timing.measure(*launches, warmup, outer, inner, rotating_bytes, batch)

    def verdict(self) -> Verdict:
        scalars, product, verdict = self.problem.scalars, self._product, Verdict()
        wide = np.float64 if product.dtype.bits == 64 else np.float32
        alpha, beta = (float(wide(scalars.get(name, 0))) for name in ("alpha", "beta"))
        target, types = lookup(self.kernel.arch), product.types
        flushes = types.a.bits == 16 and "flushes_16_bit_operands" in target.traits
        if lacks_mx(types, target):
            types = ProductTypes(bf16, bf16, product.dtype, is_scaled=False)
        for batch, rows, columns in self._blocks():
            a, b = self._multiplied("a", batch, rows), self._multiplied("b", batch, columns)
            if flushes:
                smallest = float(ml_dtypes.finfo(types.a.numpy).smallest_normal)
                a, b = (np.where(np.abs(x) < smallest, 0, x) for x in (a, b))
            addend: Any = 0.0
            if self._addend and beta:
                addend = beta * self._elements(self._addend, batch, rows, columns).astype(float)
            result = self._storage[self._output.name].get(batch, rows, columns)
            corner = (rows.start, columns.start)
            verdict += judge(types, self._output.dtype, a, b, alpha, addend, result, corner)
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

    def _write(self, operand: Operand, batch: int, rows: range) -> None:
        codes = self._elements(operand.tensor, batch, rows, range(self.problem.sizes["k"]))
        self._storage[operand.tensor.name].put(batch, (rows.start, 0), codes)
        for tensor in operand.per_block:
            elements = self._per_block(operand, tensor, batch, rows)
            self._storage[tensor.name].put(batch, (rows.start // operand.block[0], 0), elements)

    def _multiplied(self, side: str, batch: int, rows: range) -> np.ndarray:
        """These rows of the product's "a" or "b", made anew, as the matrix unit should see them."""
        operand: Operand = getattr(self._product, side)
        height, depth = operand.block
        codes = self._elements(operand.tensor, batch, rows, range(self.problem.sizes["k"]))
        values: dict[str, Any] = {**self.problem.scalars, operand.tensor.name: codes}
        # The rows may start inside a block, so each is given scales of its own.
        blocks = np.array(rows) // height - rows.start // height
        for tensor in operand.per_block:
            values[tensor.name] = self._per_block(operand, tensor, batch, rows)[blocks]
        by_row = replace(operand, block=(1, depth))
        sides: dict[str, Any] = {side: by_row}
        return multiplied_values(replace(self._product, **sides), by_row, values)

    def _per_block(self, operand: Operand, tensor: Tensor, batch: int, rows: range) -> np.ndarray:
        """The scales or zero points of the blocks that these rows touch."""
        fill, (height, depth) = self._fill(operand.tensor), operand.block
        make = fill.scales if tensor == operand.scale else fill.zero_points
        columns = range(ceil_div(self.problem.sizes["k"], depth))
        seed = self._seed(operand.tensor.name, tensor, batch)
        # Tiles that share a block must draw the same numbers for it, so it is drawn alone.
        touched = range(rows.start // height, ceil_div(rows.stop, height))
        bands = [rows] if height == 1 else [range(at, at + 1) for at in touched]
        codes = operand.tensor.dtype
        return np.concatenate([make(tensor.dtype, band, columns, seed, codes) for band in bands])

    def _elements(self, tensor: Tensor, batch: int, rows: range, columns: range) -> np.ndarray:
        seed = self._seed(tensor.name, tensor, batch)
        return self._fill(tensor).block(tensor.dtype, rows, columns, seed)

    def _fill(self, matrix: Tensor) -> Fill:
        return self.problem.fills.get(matrix.name, Fill())

    def _seed(self, matrix: str, tensor: Tensor, batch: int) -> list[int]:
        number = self.kernel.command.tensors.index(tensor)
        return [SEEDS.get(matrix, 0), number, batch if "b" in tensor.axes else 0]
