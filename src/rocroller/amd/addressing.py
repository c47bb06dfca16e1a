"""A tensor's address and strides, as kernel arguments."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller import expr
from rocroller.amd.wave import OUT_OF_RANGE, Value, Wave
from rocroller.command import Command, Tensor
from rocroller.contract import Argument, Predicate
from rocroller.expr import Int


class Addressing:
    """Offsets inside a tile have 32 bits. The tile's own address has 64, so a tensor can have any
    size."""

    def __init__(self, wave: Wave, command: Command, tensor: Tensor) -> None:
        self._wave, self._command, self._tensor = wave, command, tensor

    def host_stride(self, axis: str) -> Int:
        """Bytes from one element, or one row of blocks, to the next; 0 if there is no next."""
        tensor = self._tensor
        if axis not in tensor.axes or axis == tensor.unit:
            return tensor.stride(axis) * tensor.dtype.bits // 8
        rows = tensor.blocking.rows if tensor.blocking and axis != "b" else 1
        stride = tensor.stride(axis) * (rows * tensor.dtype.bits) // 8
        return expr.select(expr.less(rows, self._command.extent(tensor, axis)), stride, 0)

    def stride(self, axis: str) -> Int:
        name = f"{self._tensor.name}_stride_{axis}"
        return self._wave.host(name, self.host_stride(axis) % 2**32, 2**32 - 1)

    def batch_start(self, place: Mapping[str, Int]) -> Value:
        tensor, wave = self._tensor, self._wave
        start = wave.value(
            wave.declare(Argument(tensor.name, "pointer", tensor.address, tensor.name))
        )
        if "b" not in tensor.axes:
            return start
        high = wave.host(f"{tensor.name}_stride_b_high", self.host_stride("b") // 2**32)
        return wave.offset(start, place["b"], self.stride("b"), high)

    def within_reach(self, steps: Mapping[str, int], more: int = 0) -> Predicate:
        """That so many strides along each axis, and `more` bytes, fit one buffer."""
        span: Int = more
        for axis, count in steps.items():
            extent = self._command.extent(self._tensor, axis)
            span = span + expr.minimum(extent, count) * self.host_stride(axis)
        need = f"strides of {self._tensor.name} so small that one tile spans under 4 GiB"
        return Predicate(expr.at_most(span, OUT_OF_RANGE), need)
