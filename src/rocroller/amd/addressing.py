"""A tensor's address and strides, as kernel arguments."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller import expr
from rocroller.amd.wave import OUT_OF_RANGE, Value, Wave
from rocroller.compute.machine import Bind
from rocroller.contract import Argument, Predicate
from rocroller.expr import Int
from rocroller.program.values import Window


class Addressing:
    """Offsets inside a tile have 32 bits. The tile's own address has 64, so a tensor can have any
    size. Axes are those of the window's value."""

    def __init__(self, wave: Wave, window: Window) -> None:
        self._wave, self._window, self._tensor = wave, window, window.tensor

    def extent(self, axis: str) -> Int:
        return self._window.extent(self._window.dimension(axis))

    def host_stride(self, axis: str) -> Int:
        """Bytes from one element, or one row of blocks, to the next; 0 if there is no next."""
        return self._step(self._window.dimension(axis))

    def stride(self, axis: str) -> Int:
        return self._low_word(self._window.dimension(axis))

    def start(self, bind: Bind) -> Value:
        """The address at the window's points, and at position 0 of its axes."""
        tensor, wave = self._tensor, self._wave
        pointer = Argument(tensor.name, "pointer", tensor.address, tensor.name)
        start = wave.value(wave.declare(pointer))
        for dimension, point in self._window.points.items():
            start = self.moved(start, dimension, bind(point))
        return start

    def moved(self, address: Value, dimension: str, position: Int) -> Value:
        """Along one of the tensor's own axes, by a number that is common to the wave."""
        name = f"{self._tensor.name}_stride_{dimension}_high"
        high = self._wave.host(name, self._step(dimension) // 2**32)
        return self._wave.offset(address, position, self._low_word(dimension), high)

    def lane_offset(self, dimension: str, position: Int) -> Int:
        """The same for a number of each lane, which `gathers_within_reach` keeps in 32 bits."""
        return position * self._low_word(dimension)

    def gathers_within_reach(self, steps: Mapping[str, int]) -> Predicate:
        window = self._window
        table = sum(
            window.extent(dimension) * self._step(dimension) for dimension in window.gathered
        )
        need = f"{self._tensor.name} under 4 GiB, unless its rows are so long that a wave takes one"
        return Predicate(self.within_reach(steps, table).holds, need)

    def within_reach(self, steps: Mapping[str, int], more: Int = 0) -> Predicate:
        """That so many strides along each axis, and `more` bytes, fit one buffer."""
        span: Int = more
        for axis, count in steps.items():
            span = span + expr.minimum(self.extent(axis), count) * self.host_stride(axis)
        need = f"strides of {self._tensor.name} so small that one tile spans under 4 GiB"
        return Predicate(expr.at_most(span, OUT_OF_RANGE), need)

    def _low_word(self, dimension: str) -> Int:
        name = f"{self._tensor.name}_stride_{dimension}"
        return self._wave.host(name, self._step(dimension) % 2**32, 2**32 - 1)

    def _step(self, dimension: str) -> Int:
        tensor, window = self._tensor, self._window
        if dimension == tensor.unit:
            return tensor.dtype.bits // 8
        rows = tensor.blocking.rows if tensor.blocking and dimension in window.spans else 1
        stride = tensor.stride(dimension) * (rows * tensor.dtype.bits) // 8
        return expr.select(expr.less(rows, window.extent(dimension)), stride, 0)
