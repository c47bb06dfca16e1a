"""One attention kernel on one device: its inputs, its launches and its check."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rocroller import runtime
from rocroller.command import Attention, Tensor
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.runtime import Device, Gpu, Launch
from rocroller.runtime.launcher import Launcher
from rocroller.verify import timing
from rocroller.verify.accuracy import Verdict
from rocroller.verify.inputs import MAX_BYTES

CHECKED_ROWS = 256
_DRAWN = 1_000_003  # numbers, which repeat. A prime, so that no two rows are alike


class AttentionTrial:
    """The kernel has no function but for a soft cap at `cap`, if that is not 0."""

    def __init__(
        self, kernel: Generated, sizes: Mapping[str, int], device: Device, cap: float = 0
    ) -> None:
        command = kernel.command
        assert isinstance(command, Attention)
        self.check_sizes(command, sizes)
        self._command, self._sizes, self._device, self._cap = command, sizes, device, cap
        self._launcher, self._scale = Launcher(kernel), sizes["d"] ** -0.5
        self._arrays = command.usual_tables(sizes)
        for tensor in (command.q, command.k, command.v, command.out):
            self._arrays[tensor.name] = np.zeros(_shape(tensor, sizes), tensor.dtype.numpy)
        self.launch = self._bind(self._arrays)

    @staticmethod
    def check_sizes(command: Attention, sizes: Mapping[str, int]) -> None:
        for tensor in (command.q, command.k, command.v, command.out):
            if tensor.dtype.bytes_for(math.prod(_shape(tensor, sizes))) > MAX_BYTES:
                raise Error(f"{tensor.name} would take over {MAX_BYTES:,} bytes; use smaller sizes")

    def fill(self) -> None:
        """Writes the inputs, and NaN where the results go."""
        numbers, command = np.random.default_rng(0), self._command
        for tensor in (command.q, command.k, command.v):
            array = self._arrays[tensor.name]
            drawn = numbers.standard_normal(min(array.size, _DRAWN), np.float32)
            array[...] = np.resize(drawn.astype(array.dtype), array.shape)
        self._arrays[command.out.name][...] = np.nan

    def run(self) -> Any:
        return self.launch.run()

    def measure(
        self, warmup: int, outer: int, inner: int, rotating_bytes: int = 0, batch: int = 1
    ) -> list[float]:
        """As a GEMM's Trial does."""
        assert isinstance(self._device, Gpu)
        launches = self._device, self._arrays, self._bind, self._command.out.name
        return timing.measure(*launches, warmup, outer, inner, rotating_bytes, batch)

    def verdict(self) -> Verdict:
        """Of some queries, against float64. All others must at least have been written."""
        out = self._arrays[self._command.out.name]
        if unwritten := int(np.isnan(out).sum()):
            return Verdict(out.size, unwritten, example=f"{unwritten:,} results are NaN")
        count, verdict = math.prod(out.shape[:-1]), Verdict()
        step = 2.0 ** -(self._command.out.dtype.mantissa + 1)
        for number in np.random.default_rng(0).choice(count, min(count, CHECKED_ROWS), False):
            row = tuple(map(int, np.unravel_index(number, out.shape[:-1])))
            weights, values = self._weights_and_values(row)
            exact = weights @ values
            error = out[row].astype(float) - exact
            # Each weight is rounded, and so is the result.
            wrong = int((abs(error) > 3 * step * (weights @ abs(values))).sum())
            example = f"out{list(row)} is off by {abs(error).max():.3g}" if wrong else ""
            verdict += Verdict(error.size, wrong, error @ error, exact @ exact, example)
        return verdict

    def _weights_and_values(self, row: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        command, sizes, arrays = self._command, self._sizes, self._arrays
        queries, j = sizes["i"] // (sizes["b"] if command.pages else 1), np.arange(sizes["j"])
        b, i = divmod(row[0], queries) if command.pages else (row[0], row[2])
        ahead = j - (i + sizes["j"] - queries)
        j = j[(abs(ahead) < (command.window or np.inf)) & ((ahead <= 0) | (not command.causal))]
        kv = row[1] // (sizes["h"] // sizes["kv"])
        at: tuple[Any, ...] = (b, kv, j)
        if pages := command.pages:
            at = (arrays[pages.table.name][b, j // pages.slots], j % pages.slots, kv)
        k, v = (arrays[tensor.name][at].astype(float) for tensor in (command.k, command.v))
        s = k @ arrays[command.q.name][row].astype(float) * self._scale
        weights = np.exp(self._cap * np.tanh(s / self._cap) if self._cap else s)
        return weights / (weights.sum() or 1), v

    def _bind(self, tensors: Mapping[str, Any]) -> Launch:
        arguments = {self._command.scale.source.name: self._scale, **tensors}
        return runtime.bind(self._launcher, arguments, self._sizes, device=self._device)


def _shape(tensor: Tensor, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[axis] for axis in tensor.axes]
