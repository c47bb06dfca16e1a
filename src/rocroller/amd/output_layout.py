"""Which lane holds which element of the output tile, when the epilogue runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from rocroller.amd.geometry import ACCESS_BYTES, Geometry
from rocroller.amd.main_loop import Accumulators
from rocroller.amd.packing import packed, unpacked
from rocroller.amd.steps import SCRATCH
from rocroller.amd.wave import Wave, words_for
from rocroller.command import Command
from rocroller.errors import Error
from rocroller.expr import Int
from rocroller.layout import SharedLayout, largest_power_of_two
from rocroller.solution import Solution

MAX_THREAD_ELEMENTS = 1024
SWIZZLED_UNITS = 8  # accesses of 16 bytes that cover 32 banks


class Vector(NamedTuple):
    """Elements adjacent along the fast axis, this far from the lane's first.

    `product` gives their share of the matrix product. It is called once, in the vectors' order.
    """

    fast: int
    slow: int
    product: Callable[[], list[Any]] = list


@dataclass(frozen=True)
class Results:
    """Each pair is along (fast axis, slow axis). A wave's first element lies at `origin` in the
    tile, and a lane's at `lane` from that. Every vector has `length` elements."""

    axes: tuple[str, str]
    origin: tuple[Int, Int]
    lane: tuple[Int, Int]
    length: int
    vectors: list[Vector]


def elementwise_extents(command: Command, solution: Solution) -> dict[str, int]:
    """A Command with one of m and n has the whole tile along it."""
    axes = [axis for axis in "mn" if axis in command.axes]
    if len(axes) == 2:
        return dict(zip("mn", solution.tile, strict=False))
    return dict.fromkeys(axes, solution.tile[0] * solution.tile[1])


def in_thread_order(wave: Wave, command: Command, solution: Solution) -> Results:
    """Adjacent threads hold adjacent vectors: the layout of a kernel with no product."""
    axes = ("n", "m") if command.fast_axis == "n" else ("m", "n")
    threads = math.prod(wave.block)
    extents = elementwise_extents(command, solution)
    fast, slow = (extents.get(axis, 1) for axis in axes) if extents else (threads, 1)
    share, excess = divmod(fast * slow, threads)
    if excess or share > MAX_THREAD_ELEMENTS:
        raise Error(
            f"a tile of {fast * slow} elements does not suit {threads} threads; make it a multiple "
            f"of them, at most {MAX_THREAD_ELEMENTS} times"
        )
    length = largest_power_of_two(math.gcd(share, fast), command.vector_length)
    lane, steps = _deal(wave.thread, threads, fast, slow, length)
    return Results(axes, (0, 0), lane, length, [Vector(*step) for step in steps])


def in_accumulators(
    wave: Wave, command: Command, geometry: Geometry, accumulators: Accumulators
) -> Results:
    """Each lane stores the results where the matrix instructions left them."""
    rows, columns, size = geometry.rows, geometry.columns, geometry.instruction.size
    runs = _row_runs(geometry, range(rows.repeats), command.vector_length)

    def vector(column: int, first: int, slots: list[tuple[int, int]]) -> Vector:
        product = partial(_take, geometry, accumulators, column, slots)
        return Vector(first, columns.position(column, 0), product)

    vectors = [vector(column, *run) for column in range(columns.repeats) for run in runs]
    lane = (_lane_row(wave, geometry), columns.position(0, wave.lane % size))
    return _of_product(wave, geometry, lane, len(runs[0][1]), vectors)


def regrouped(
    wave: Wave, command: Command, geometry: Geometry, accumulators: Accumulators
) -> Results:
    """Each wave turns a few of its tiles at a time through its own LDS, so it needs no barrier."""
    rows, columns, size = geometry.rows, geometry.columns, geometry.instruction.size
    dtype, tiles, lanes = geometry.product.dtype, geometry.regroup_tiles, wave.target.wave_size
    size, height = dtype.bits // 8, tiles * size
    units = min(height * size // ACCESS_BYTES, SWIZZLED_UNITS)
    layout = SharedLayout(height * size, ACCESS_BYTES, ((1, units, 1),))
    start = wave.index % geometry.storing_waves * (tiles * geometry.result_bytes)
    start += geometry.exchange_bytes
    length = min(command.vector_length, height * size // lanes)
    (lane_row, lane_column), steps = _deal(wave.lane, lanes, height, size, length)
    per_read = min(length, ACCESS_BYTES // size)

    @cache
    def turn(column: int, first_tile: int) -> dict[tuple[int, int], list[Any]]:
        wave.order_lanes()
        for first, slots in _row_runs(geometry, range(tiles), ACCESS_BYTES // size):
            own = [(first_tile + tile, slot) for tile, slot in slots]
            data = packed(wave, dtype, _take(geometry, accumulators, column, own))
            at = layout.address(wave.lane % size, (_lane_row(wave, geometry) + first) * size)
            wave.lds_write(data, start + at, len(slots) * size, SCRATCH)
        wave.order_lanes()
        found: dict[tuple[int, int], list[Any]] = {step: [] for step in steps}
        for (row, line), elements in found.items():
            for first in range(row, row + length, per_read):
                into = wave.registers(words_for(per_read * size))
                at = layout.address(lane_column + line, (lane_row + first) * size)
                wave.lds_read(into, start + at, per_read * size, SCRATCH)
                elements += unpacked(dtype, into, per_read)
        return found

    def vector(column: int, first_tile: int, step: tuple[int, int]) -> Vector:
        slow = columns.position(column, step[1])
        return Vector(first_tile * size + step[0], slow, lambda: turn(column, first_tile)[step])

    vectors = [
        vector(column, first_tile, step)
        for column in range(columns.repeats)
        for first_tile in range(0, rows.repeats, tiles)
        for step in steps
    ]
    lane = (lane_row, columns.position(0, lane_column))
    return _of_product(wave, geometry, lane, length, vectors)


def _of_product(
    wave: Wave, geometry: Geometry, lane: tuple[Int, Int], length: int, vectors: list[Vector]
) -> Results:
    rows, columns = geometry.rows, geometry.columns
    origin = (geometry.wave_origin(rows, wave.index), geometry.wave_origin(columns, wave.index))
    return Results((rows.axis, columns.axis), origin, lane, length, vectors)


def _deal(
    thread: Int, threads: int, fast: int, slow: int, length: int
) -> tuple[tuple[Int, Int], list[tuple[int, int]]]:
    """Deals a block's vectors to threads: each thread's first, and the steps to all of its own."""
    across = math.gcd(fast // length, threads)
    down = threads // across
    steps = [(f, s) for s in range(0, slow, down) for f in range(0, fast, across * length)]
    return (thread % across * length, thread // across), steps


def _lane_row(wave: Wave, geometry: Geometry) -> Int:
    instruction = geometry.instruction
    row = instruction.row(wave.lane // instruction.size, 0, wave.target.wave_size)
    return geometry.rows.position(0, row)


def _row_runs(
    geometry: Geometry, tiles: range, most: int
) -> list[tuple[int, list[tuple[int, int]]]]:
    """Lane 0's results as equal runs of adjacent rows: the first row, and each (tile, slot)."""
    instruction, lanes = geometry.instruction, geometry.target.wave_size
    held = {
        geometry.rows.position(tile, instruction.row(0, slot, lanes)): (tile, slot)
        for tile in tiles
        for slot in range(geometry.lane_results)
    }
    adjacent = next(row for row in itertools.count() if row not in held)
    length = largest_power_of_two(adjacent, most)
    return [(row, [held[row + i] for i in range(length)]) for row in sorted(held)[::length]]


def _take(
    geometry: Geometry, accumulators: Accumulators, column: int, slots: list[tuple[int, int]]
) -> list[Any]:
    tiles = {
        tile: unpacked(geometry.product.dtype, accumulators[tile, column]) for tile, _ in slots
    }
    return [tiles[tile][slot] for tile, slot in slots]
