"""From a chain's finished states to its stores."""

from __future__ import annotations

from rocroller.amd.chain.geometry import ELEMENT_BYTES, RUN, ChainGeometry
from rocroller.amd.chain.tiles import PANEL_BYTES
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.packing import packed, unpacked
from rocroller.amd.steps import SCRATCH
from rocroller.amd.wave import Wave
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.stores import store_all
from rocroller.compute.streaming import evaluated
from rocroller.expr import Int, less
from rocroller.layout import LANE, REGISTER, WAVE, Digit, Layout, SharedLayout, largest_power_of_two
from rocroller.program.ir import Store
from rocroller.program.runs import Run, runs_of
from rocroller.program.values import Place, axes_of


def can_regroup(geometry: ChainGeometry, store: Store) -> bool:
    """Whether a store is of 16-bit results, whose panels are whole accesses of a wave."""
    is_whole = set(store.window.axes) == set(axes_of(geometry.chain.accumulator))
    panel = geometry.rows // geometry.row_waves * _panel_columns(geometry)
    fills_wave = geometry.column_waves == 1 and panel % (RUN * geometry.target.wave_size) == 0
    return is_whole and fills_wave and store.value.dtype.bits == 8 * ELEMENT_BYTES


def regrouping_bytes(geometry: ChainGeometry) -> int:
    return geometry.rows * _panel_columns(geometry) * ELEMENT_BYTES


def store_results(
    wave: Wave, geometry: ChainGeometry, values: Evaluator, lds_start: int | None
) -> None:
    """Of waves that hold copies of a value, the first stores it. From `lds_start`, if there is one,
    LDS has `regrouping_bytes` to spare."""
    layout, chain = values.layout, geometry.chain
    for store in chain.stores:
        if lds_start is not None and can_regroup(geometry, store):
            _Regrouping(wave, geometry, lds_start).store(values, store)
            continue
        others = [axis for axis in layout.digits if axis not in store.window.axes]
        copy = sum(wave.index // x.stride % x.radix for x in layout.owned_by(WAVE, others))
        with wave.when(less(copy, 1)):
            store_all(values, chain.program, [store], runs_of(layout, store.window.axes))


class _Regrouping:
    """A lane holds parts of one row, so a plain store touches a cache line for each row.

    A wave turns its rows through its own LDS, a panel of columns at a time, which needs no barrier.
    Adjacent lanes then store whole lines.
    """

    def __init__(self, wave: Wave, geometry: ChainGeometry, start: int) -> None:
        self._wave, self._geometry = wave, geometry
        self._axis, self._columns = geometry.chain.values.across.axis, _panel_columns(geometry)
        height, across = geometry.rows // geometry.row_waves, self._columns // RUN
        down, line_bytes = wave.target.wave_size // across, across * ACCESS_BYTES
        self._lds = SharedLayout(
            line_bytes, ACCESS_BYTES, ((PANEL_BYTES // line_bytes, across, 1),)
        )
        self._start = start + wave.index * (height * line_bytes)
        panels = Digit(REGISTER, geometry.layout.extent(self._axis) // self._columns, RUN)
        rows = geometry.over_rows(Digit(LANE, down, across), Digit(REGISTER, height // down))
        columns = Digit(REGISTER, RUN), Digit(LANE, across), panels
        self._layout = Layout({self._axis: columns, **rows})

    def store(self, values: Evaluator, store: Store) -> None:
        wave, dtype = self._wave, store.value.dtype
        regrouped = Evaluator(values.machine, self._layout, values.indices)
        for panel in range(self._layout.extent(self._axis) // self._columns):
            runs = self._runs(values.layout, store, panel)
            for run, (elements,) in evaluated(values, [store.value], runs):
                data, at = packed(wave, dtype, elements), self._address(values.layout, run.start)
                wave.lds_write(data, at, run.length * ELEMENT_BYTES, SCRATCH)
            wave.order_lanes()
            runs = self._runs(self._layout, store, panel)
            read = [wave.registers(ACCESS_BYTES // 4) for _ in runs]
            for run, into in zip(runs, read, strict=True):
                wave.lds_read(into, self._address(self._layout, run.start), ACCESS_BYTES, SCRATCH)
            wave.order_lanes()
            for run, data in zip(runs, read, strict=True):
                regrouped.store(store.window, run, unpacked(dtype, data))

    def _runs(self, layout: Layout, store: Store, panel: int) -> list[Run]:
        runs = runs_of(layout, store.window.axes, RUN)
        return [run for run in runs if run.start[self._axis] // self._columns == panel]

    def _address(self, layout: Layout, place: Place) -> Int:
        lane, weight = self._wave.lane, 1
        row: Int = 0
        for span in self._geometry.chain.rows:
            row += (layout.position(span.axis, lane=lane) + place[span.axis]) * weight
            weight *= span.extent
        column = layout.position(self._axis, lane=lane) + place[self._axis] % self._columns
        return self._start + self._lds.address(row, column * ELEMENT_BYTES)


def _panel_columns(geometry: ChainGeometry) -> int:
    columns = geometry.layout.extent(geometry.chain.values.across.axis)
    return largest_power_of_two(columns, PANEL_BYTES // ELEMENT_BYTES)
