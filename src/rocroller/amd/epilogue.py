"""From the accumulators to the stores, in the layout that they have or in a better one."""

from __future__ import annotations

from collections.abc import Callable

from rocroller.amd.geometry import ACCESS_BYTES, Geometry, store_length
from rocroller.amd.multiply import Accumulators
from rocroller.amd.packing import packed, unpacked
from rocroller.amd.steps import SCRATCH
from rocroller.amd.wave import Wave, words_for
from rocroller.command.node import in_order
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.indices import Indices
from rocroller.compute.machine import Element, Machine
from rocroller.compute.stores import store_all
from rocroller.expr import ceil_div
from rocroller.layout import LANE, REGISTER, Digit, SharedLayout, largest_power_of_two
from rocroller.program.layouts import dealt
from rocroller.program.runs import Run, runs_of
from rocroller.program.values import Window

SWIZZLED_GRANULES = 8  # accesses of 16 bytes that cover 32 banks


class _Results:
    """A lane's elements of each of the loop's results."""

    def __init__(self, geometry: Geometry, accumulators: Accumulators) -> None:
        self._layout = geometry.accumulator_layout
        self._elements: list[list[Element]] = [[] for _ in geometry.dots.results]
        for tile, registers in accumulators.items():
            self._elements[tile.accumulator] += unpacked(geometry.dots.dtype, registers)

    def take(self, accumulator: int, run: Run) -> list[Element]:
        registers = (self._layout.number(REGISTER, **place) for place in run.places())
        return [self._elements[accumulator][register] for register in registers]


def load_vectors(values: Evaluator, geometry: Geometry) -> None:
    """Starts the loads of what the stores need for each row or each column, such as a bias."""
    dots = geometry.dots
    nodes = in_order((store.value for store in dots.stores), lambda node: node in dots.results)
    for load in (node for node in nodes if node.op == "load" and not node.source.gathers):
        if not set(dots.axes) <= set(load.source.axes):
            for run in runs_of(values.layout, dots.axes, store_length(dots)):
                values.load(load, run)


def store_in_place(
    values: Evaluator,
    geometry: Geometry,
    accumulators: Accumulators,
    deferred: int = 0,
    defer: Callable[[], None] = lambda: None,
) -> None:
    """Each lane stores the results where the matrix instructions left them.

    `defer` is called before the last runs, which have about `deferred` stores.
    """
    dots, layout = geometry.dots, geometry.accumulator_layout
    results = _Results(geometry, accumulators)

    runs = runs_of(layout, dots.axes, store_length(dots))
    per_run = sum(_accesses(store.window, runs[0]) for store in dots.stores)
    first_deferred = runs[-max(deferred // per_run, 1) :][0] if deferred else None

    def define(run: Run) -> None:
        if run is first_deferred:
            defer()
        for number, result in enumerate(dots.results):
            values.define(result, run.places(), results.take(number, run))

    store_all(values, dots.program, dots.stores, runs, define)


def _accesses(window: Window, run: Run) -> int:
    if window.contiguous != run.axis:
        return run.length
    return ceil_div(run.length * window.tensor.dtype.bits, 8 * ACCESS_BYTES)


class Regrouping:
    """Each wave turns a block of its tiles at a time through its own LDS, so it needs no barrier.

    Adjacent lanes then store adjacent bytes.
    """

    def __init__(self, wave: Wave, geometry: Geometry, accumulators: Accumulators) -> None:
        self._wave, self._geometry = wave, geometry
        self._results = _Results(geometry, accumulators)
        self._axes = geometry.rows.axis, geometry.columns.axis
        size, lanes = geometry.instruction.size, wave.target.wave_size
        self._height, self._bytes = geometry.regroup_tiles * size, geometry.dots.dtype.bits // 8
        line_bytes = self._height * self._bytes
        granules = min(line_bytes // ACCESS_BYTES, SWIZZLED_GRANULES)
        self._lds = SharedLayout(line_bytes, ACCESS_BYTES, ((1, granules, 1),))
        own = wave.index % geometry.storing_waves
        self._start = (
            own * (geometry.regroup_tiles * geometry.result_bytes) + geometry.exchange_bytes
        )
        self._length = largest_power_of_two(
            self._height * size // lanes, store_length(geometry.dots)
        )
        self._block = dealt(self._axes, (self._height, size), self._length, LANE, lanes)

    def store(self, machine: Machine, indices: Indices) -> None:
        geometry, (rows, columns) = self._geometry, self._axes
        blocks = Digit(REGISTER, geometry.rows.wave_extent // self._height)
        layout = geometry.over_waves(
            (*self._block.digits[rows], blocks),
            geometry.columns.digits(self._block.digits[columns], 1),
        )
        values = Evaluator(machine, layout, indices)
        in_block = runs_of(self._block, self._axes, self._length)
        runs, corners = [], {}
        for column in range(geometry.columns.repeats):
            for row in range(0, geometry.rows.wave_extent, self._height):
                own = [self._placed(run, row, column) for run in in_block]
                runs += own
                corners[own[0].start[rows], own[0].start[columns]] = row, column

        def define(run: Run) -> None:
            if corner := corners.get((run.start[rows], run.start[columns])):
                for number, result in enumerate(geometry.dots.results):
                    self._write(number, *corner)
                    for each in in_block:
                        values.define(
                            result, self._placed(each, *corner).places(), self._read(each)
                        )

        store_all(values, geometry.dots.program, geometry.dots.stores, runs, define)

    def _placed(self, run: Run, first_row: int, column_tile: int) -> Run:
        """A run of the block, in the wave's part of the tile."""
        rows, columns = self._axes
        column = self._geometry.columns.position(column_tile, run.start[columns])
        return run._replace(start={rows: first_row + run.start[rows], columns: column})

    def _write(self, accumulator: int, first_row: int, column_tile: int) -> None:
        wave, geometry, (rows, columns) = self._wave, self._geometry, self._axes
        layout = geometry.accumulator_layout
        lane_row, line = (
            layout.position(rows, lane=wave.lane),
            wave.lane % geometry.instruction.size,
        )
        wave.order_lanes()
        for run in runs_of(layout, [rows], ACCESS_BYTES // self._bytes):
            if run.start[rows] in range(self._height):
                own = self._placed(
                    run._replace(start={**run.start, columns: 0}), first_row, column_tile
                )
                data = packed(wave, geometry.dots.dtype, self._results.take(accumulator, own))
                at = self._lds.address(line, (lane_row + run.start[rows]) * self._bytes)
                wave.lds_write(data, self._start + at, run.length * self._bytes, SCRATCH)
        wave.order_lanes()

    def _read(self, run: Run) -> list[Element]:
        wave, (rows, columns), elements = self._wave, self._axes, []
        lane_row, lane_line = (self._block.position(axis, lane=wave.lane) for axis in self._axes)
        for access in run.cut(ACCESS_BYTES // self._bytes):
            width, row = access.length * self._bytes, lane_row + access.start[rows]
            into = wave.registers(words_for(width))
            at = self._lds.address(lane_line + access.start[columns], row * self._bytes)
            wave.lds_read(into, self._start + at, width, SCRATCH)
            elements += unpacked(self._geometry.dots.dtype, into, access.length)
        return elements
