"""Loads that write LDS with no buffer descriptor: asynchronous ones, and tensor loads.

They take the K tiles in the order that `GlobalLoads` does, and differ in how they keep in range.
"""

from __future__ import annotations

from collections.abc import Hashable

from rocroller.amd.addressing import Addressing
from rocroller.amd.global_loads import GlobalLoads, TileRequest
from rocroller.amd.wave import Buffer, Registers, TileShape, Value
from rocroller.contract import Predicate
from rocroller.expr import Int, ceil_div, less, maximum, select


class AsyncLoads(GlobalLoads):
    """These check no range, so a lane whose row is past the edge loads the tile's first bytes.
    Nothing would write the zeros of the ragged tile, so that goes through registers."""

    def loads_ragged_whole(self, width: int) -> bool:
        return False

    def copy(self, request: TileRequest, address: Int, region: Hashable) -> None:
        source, offset = self.locate(request._replace(wanted=1), ragged=False)
        for test in (request.wanted, less(offset, self._whole_bytes)):
            offset = select(test, offset, 0)
        self._wave.async_load(address, source, offset, request.width, region, self._operand.caching)

    def _sliding(self, start: Value, size: Int) -> Buffer:
        return self._wave.async_source(start, size)

    def _window(self, exists: Int, more: Int) -> Int:
        return exists

    def _reach_predicate(self, addressing: Addressing) -> Predicate:
        """Their offsets are signed."""
        operand = self._operand
        axis = operand.split.axis if operand.k_in_line else operand.geometry.dots.depth_axis
        span = operand.lines * addressing.host_stride(axis) + operand.line_bytes
        need = f"strides of {operand.tensor.name} so small that one tile spans under 2 GiB"
        return Predicate(less(span, 2**31), need)


class TensorLoads(GlobalLoads):
    """Each wave moves an equal share of the lines with one instruction, which gives zeros past
    either edge."""

    def open(self, exists: Int, more: Int) -> None:
        super().open(exists, more)
        self._whole_shape = self._shape(*self._operand.cover(self._rows, self._operand.depth))

    def copy(self, start: int, ragged: bool, region: Hashable) -> None:
        wave, operand = self._wave, self._operand
        if ragged:
            source = self._sliding(wave.offset(self._start_of_k, self._last, self._step), 1)
            shape = self._shape(self._lines_left, self._bits_left)
        else:
            source, shape = self._whole, self._whole_shape
        address = self._first_line * (operand.line_bytes + operand.padding) + start
        wave.tensor_load(address, source, shape, region, operand.caching)

    @property
    def _first_line(self) -> Int:
        return self._wave.index * self._operand.wave_lines

    def _shape(self, lines: Int, bits: Int) -> Registers:
        operand, own = self._operand, maximum(lines - self._first_line, 0)
        whole = operand.line_bytes, operand.wave_lines, operand.padding
        return self._wave.tile_shape(TileShape(*whole, self._stride, ceil_div(bits, 8), own))

    def _sliding(self, start: Value, size: Int) -> Buffer:
        wave = self._wave
        return wave.tile_source(wave.offset(start, self._first_line, self._stride), size)

    def _window(self, exists: Int, more: Int) -> Int:
        return select(exists, 1, 0)
