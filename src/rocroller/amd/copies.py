"""Loads that write LDS with no buffer descriptor: asynchronous ones, and tensor loads.

They take the K tiles in the order that `GlobalLoads` does, and differ in how they keep in range.
"""

from __future__ import annotations

from collections.abc import Hashable

from rocroller.amd.addressing import Addressing
from rocroller.amd.global_loads import GlobalLoads, TileRequest
from rocroller.amd.wave import Buffer, Registers, Value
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
        """For elements of one byte, in a tensor that ends after so many lines of so many bits."""
        operand = self._operand
        bytes_inside, lines_inside = ceil_div(bits, 8), maximum(lines - self._first_line, 0)
        extents = bytes_inside * 2**16, lines_inside * 2**16  # each fits 16 bits
        tile = operand.line_bytes << 16, operand.wave_lines
        padding = _padding_word(operand.line_bytes, operand.padding)
        return self._wave.tile_shape((padding, *extents, *tile, self._stride, 0, 0))

    def _sliding(self, start: Value, size: Int) -> Buffer:
        wave = self._wave
        return wave.tile_source(wave.offset(start, self._first_line, self._stride), size)

    def _window(self, exists: Int, more: Int) -> Int:
        return select(exists, 1, 0)


def _padding_word(line_bytes: int, padding: int) -> int:
    """The descriptor's first word, which has LDS skip `padding` bytes after each line."""
    interval, amount = line_bytes.bit_length() - 4, padding // 4 - 1
    return 1 << 20 | interval << 22 | amount << 25 if padding else 0
