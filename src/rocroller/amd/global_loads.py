"""Loads of one operand from global memory.

An item's last K tile is taken first. It alone can be ragged, so it alone needs masks, and they stay
out of the loop. The other tiles are whole, and are read through a buffer that slides along k. Rows
past the edge need no mask: what they bring reaches only results that are not stored. What lies
past the end along k would reach all results, so it is skipped, or cleared once it is loaded.

With a stagger, the first whole tiles are skipped, and the buffer returns to them after the others.

The buffer of a gathered operand spans all of its rows, and each lane's offset picks one. So the
loop is the same as for any other.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from rocroller import expr
from rocroller.amd.addressing import Addressing
from rocroller.amd.fit import KEPT_OFFSETS
from rocroller.amd.gathered_rows import RowLookUps
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.operands import OperandTile
from rocroller.amd.wave import Buffer, Field, Registers, Value, Wave, bytes_of, masked, words_for
from rocroller.compute.evaluate import Evaluator
from rocroller.contract import Predicate
from rocroller.dtypes import u32
from rocroller.expr import Int, ceil_div, less, minimum, select
from rocroller.layout import largest_power_of_two
from rocroller.program.work import Item

NARROW_LOADS_IN_FLIGHT = 32


class TileRequest(NamedTuple):
    """`width` bytes of a K tile, for the lanes where `wanted` holds."""

    line: Int
    byte: Int
    width: int
    wanted: Int = 1


class _Unfinished(NamedTuple):
    """A load of the ragged tile. `narrow` has its bytes, if they are not yet `into` their place."""

    request: TileRequest
    into: Registers
    narrow: list[Field]
    then: Callable[[], None]


class GlobalLoads:
    """`requests` are a lane's for one K tile, and `values` is the Evaluator of the item."""

    def __init__(
        self,
        wave: Wave,
        operand: OperandTile,
        item: Item,
        values: Evaluator,
        requests: Sequence[TileRequest],
        skipped: Int,
    ) -> None:
        self._wave, self._operand = wave, operand
        window, split, k = operand.window, operand.split, operand.geometry.dots.depth_axis
        addressing, bind = Addressing(wave, window), values.indices.bind
        accesses = len(requests if operand.in_lds else {request.line for request in requests})
        line_axis = split.axis if operand.k_in_line else k
        self._stride = addressing.stride(line_axis)
        self._loop_stride = self._stride
        if accesses > KEPT_OFFSETS and operand.lines > 1:
            self._loop_stride = wave.variable(self._stride)
        self.keeps_offsets = accesses <= KEPT_OFFSETS and operand.tensor.align == ACCESS_BYTES
        self.predicates = [self._reach_predicate(addressing), *self._tail_predicates(addressing)]

        self._first_row: Int
        self._gathered: RowLookUps | None = None
        if window.gathered:
            self._gathered = RowLookUps(wave, values, operand, map(self._row_of, requests))
            self._first_row, rows = 0, bind(addressing.extent(split.axis))
        else:
            self._first_row = bind(operand.row_span.start)
            rows = bind(window.limit(split.axis)) - self._first_row
            rows = ceil_div(minimum(expr.maximum(rows, 0), split.extent), operand.block[0])
        last = (item.k_first + item.k_count - 1) // operand.lifetime
        depth = wave.host(f"{k}_blocks" if operand.is_scale else k, addressing.extent(k))
        k_left = minimum(expr.maximum(depth - last * operand.depth, 0), operand.depth)
        self._lines_left, self._bits_left = operand.cover(rows, k_left)

        self._addressing, self._bind, self._item, self._rows = addressing, bind, item, rows
        self._k_left, self._last, self._skipped = k_left, last, skipped
        # For scales that serve several K tiles: how many of those the sliding buffer has passed.
        age = (item.k_first + skipped) % operand.lifetime
        self._age = wave.variable(age) if operand.lifetime > 1 else 0
        self._unfinished: deque[_Unfinished] = deque()
        self._step = operand.line_bytes if operand.k_in_line else operand.lines * self._stride

    def open(self, exists: Int, more: Int) -> None:
        """Points the sliding buffer at the first whole tile and `more` after it. This waits until
        the ragged tile's loads are issued, so as not to delay them."""
        operand = self._operand
        lines, bits = operand.cover(self._rows, operand.depth)
        # A dword that crosses a buffer's end is dropped whole. The ragged tile follows, so the few
        # bytes that round this one up are still the tensor's.
        is_exact = operand.k_in_line or operand.widest_access < 4
        line_bytes = ceil_div(bits, 8) if is_exact else ceil_div(bits, 32) * 4
        self._whole_bytes = self._span(lines, line_bytes)
        self._whole = self._sliding(self._whole_tile(self._skipped), self._window(exists, more))
        if self._skipped != 0:
            self._home = self._sliding(self._whole_tile(0), 0)

    def _sliding(self, start: Value, size: Int) -> Buffer:
        return self._wave.buffer(start, size)

    def _whole_tile(self, number: Int) -> Value:
        index = (self._item.k_first + number) // self._operand.lifetime
        return self._wave.offset(self._start_of_k, index, self._step)

    @cached_property
    def _start_of_k(self) -> Value:
        operand, start = self._operand, self._addressing.start(self._bind)
        rows = max(expr.divisor(operand.row_span.start), operand.block[0])  # from start to start
        count = self._first_row // rows
        lines, bits = operand.cover(ceil_div(rows, operand.block[0]), operand.depth)
        if operand.k_in_line:
            return self._wave.offset(start, count * lines, self._stride)
        return self._wave.offset(start, count, bits // 8)

    @cached_property
    def _ragged(self) -> Buffer:
        start = self._wave.offset(self._start_of_k, self._last, self._step)
        size = self._span(self._lines_left, ceil_div(self._bits_left, 8))
        return self._wave.buffer(start, select(less(0, self._k_left), size, 0))

    def loads_ragged_whole(self, width: int) -> bool:
        """Whether one access of `width` bytes never has to be cut short in the ragged tile."""
        return self._piece(width) == width and not self._operand.brings_padding

    def locate(self, request: TileRequest, ragged: bool) -> tuple[Buffer, Int]:
        """The buffer and offset for one access."""
        if not self._gathered:
            return self._locate(request, ragged)
        row = self._row_of(request)
        position, size = self._gathered.position(row), self._operand.tensor.dtype.bits // 8
        moved = {"line": position} if self._operand.k_in_line else {"byte": position * size}
        buffer, offset = self._locate(request._replace(**moved), ragged)  # type: ignore[arg-type]
        return buffer, self._gathered.unless_missing(row, offset)

    def _row_of(self, request: TileRequest) -> Int:
        """For a tensor that is not shuffled."""
        operand = self._operand
        return (
            request.line if operand.k_in_line else request.byte // (operand.tensor.dtype.bits // 8)
        )

    def _locate(self, request: TileRequest, ragged: bool) -> tuple[Buffer, Int]:
        line, lines_on = expr.split_constant(request.line)
        byte, bytes_on = expr.split_constant(request.byte)
        offset = line * self._stride + byte + lines_on * self._loop_stride + bytes_on
        if not ragged:
            return self._whole, masked(offset, request.wanted)
        if self._operand.k_in_line:
            inside = less(request.byte * 8, self._bits_left)
        else:
            inside = less(request.line, self._lines_left)
        return self._ragged, masked(offset, request.wanted, inside)

    def load(
        self,
        request: TileRequest,
        into: Registers,
        ragged: bool,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Issues a request. Narrow loads leave work for `flush`, which also calls `then`."""
        wave, piece = self._wave, self._piece(request.width) if ragged else request.width
        in_place = piece >= 4 or piece == request.width
        narrow = []
        for at in range(0, request.width, piece):
            part = into[at // 4 : words_for(at + piece)] if in_place else wave.registers(1)
            with wave.scope(piece < request.width):
                place = self.locate(request._replace(byte=request.byte + at), ragged)
                wave.load(part, *place, piece, self._operand.caching)
            narrow += [] if in_place else bytes_of(part, 0, piece)

        if ragged:
            self._unfinished.append(_Unfinished(request, into, narrow, then))
            self.flush(NARROW_LOADS_IN_FLIGHT // max(len(narrow) // piece, 1))

    def flush(self, keep: int = 0) -> None:
        """Puts the bytes of narrow loads in place. That waits for them, so it is put off."""
        wave, operand = self._wave, self._operand
        loads = [self._unfinished.popleft() for _ in range(len(self._unfinished) - keep)]
        with wave.scope():
            for load in loads:
                if load.narrow:
                    wave.gather(load.narrow, load.into)
            if loads and operand.brings_padding:
                with wave.when(less(self._k_left, operand.depth)):
                    for load in loads:
                        self._clear_past_end(load.request, load.into)
            for load in loads:
                load.then()

    def advance(self, tiles: int, exists: Int, more: Int) -> None:
        """Slides on by some K tiles. If there is none there, the buffer is left empty."""
        step, age, lifetime = tiles * self._step, self._age, self._operand.lifetime
        if lifetime > 1:
            self._wave.assign(age, select(less(age, lifetime - 1), age + 1, 0))
            step = select(less(0, age), 0, step)
        self._wave.advance(self._whole, step, self._window(exists, more))

    def return_to_skipped(self, tiles_left: Int) -> None:
        """If so many tiles are left as were skipped."""
        if self._skipped == 0:
            return
        wave, lifetime = self._wave, self._operand.lifetime
        is_time = expr.equal(tiles_left, self._skipped)
        wave.return_to(self._whole, self._home, is_time)
        if lifetime > 1:
            wave.assign(self._age, select(is_time, self._item.k_first % lifetime, self._age))

    def _window(self, exists: Int, more: Int) -> Int:
        return select(exists, self._whole_bytes + more * self._step, 0)

    def _clear_past_end(self, request: TileRequest, words: Registers) -> None:
        """Padding may hold anything, and even a zero times NaN is NaN."""
        wave, field = self._wave, math.gcd(self._operand.run_bits, 32)
        for i in range(len(words)):
            first = (request.byte + 4 * i) * 8
            mask = sum(self._kept(first, at, field) for at in range(0, 32, field))
            wave.compute("and", u32, [words[i]], [wave.value(mask)], into=[words[i]])

    def _kept(self, word: Int, at: int, count: int) -> Int:
        """Of `count` bits of one row from bit `at` of a word, a mask of those before its end."""
        bits, whole = self._operand.tensor.dtype.bits, (2**count - 1) << at
        start, end = self._operand.bit_in_row(word + at), self._k_left * bits
        if bits % count == 0:
            return select(less(start, end), whole, 0)
        valid = expr.maximum(end - start, 0)
        return select(less(valid, count), expr.shift_left(2**at, valid) - 2**at, whole)

    def _piece(self, width: int) -> int:
        """The widest load that the tensor's end, or a line's end along k, cannot cut through."""
        align = self._operand.tensor.align
        if self._operand.tensor.blocking or (align >= 4 and not self._operand.k_in_line):
            return width
        return largest_power_of_two(width, align)

    def _span(self, lines: Int, line_bytes: Int) -> Int:
        return (lines - 1) * self._stride + line_bytes

    def _reach_predicate(self, addressing: Addressing) -> Predicate:
        operand = self._operand
        axis, k = operand.split.axis, operand.geometry.dots.depth_axis
        if not operand.window.gathered:
            lines = {axis if operand.k_in_line else k: operand.lines}
            return addressing.within_reach(lines, operand.line_bytes)
        fits = addressing.gathers_within_reach({k: operand.depth}).holds
        return Predicate(fits, f"{operand.tensor.name} under 4 GiB, to gather its rows")

    def _tail_predicates(self, addressing: Addressing) -> list[Predicate]:
        tensor, k = self._operand.tensor, self._operand.geometry.dots.depth_axis
        if self._operand.k_in_line or tensor.align >= 4 or self._operand.widest_access < 4:
            return []
        one_tile = expr.at_most(addressing.extent(k), self._operand.depth)
        line = ceil_div(addressing.extent(self._operand.split.axis) * tensor.dtype.bits, 8)
        apart = expr.at_most(ceil_div(line, 4) * 4 - line, addressing.host_stride(k))
        need = f"a stride of {tensor.name} along k of {4 - tensor.align} bytes or more"
        return [Predicate(one_tile | apart, need)]
