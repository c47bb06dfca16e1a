"""What the producer's threads bring into a stage themselves, since TMA cannot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rocroller import expr
from rocroller.compute.machine import Gathered
from rocroller.dtypes import f32, i32
from rocroller.expr import Int
from rocroller.hopper import memory
from rocroller.hopper.arithmetic import Packed, pack
from rocroller.hopper.dequantise import dequantised
from rocroller.hopper.gathering import GatheredRows
from rocroller.hopper.machine import WARP, PtxMachine
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Operand, Ptx, vector
from rocroller.hopper.scales import Loaded, ScaleTable, whole_scale
from rocroller.hopper.staging import StagedOperand
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.work import WorkgroupItem
from rocroller.hopper.workgroup import Workgroup
from rocroller.layout import power_of_two_from
from rocroller.program.runs import Run, moved
from rocroller.program.values import Place, Window

_REGISTERS_IN_FLIGHT = 48  # of a thread that copies
_RUN, _RUNS_IN_FLIGHT = 8, 4  # of one that dequantises
_FEWEST_SMALL_PIECES, _OTHER_REGISTERS = 16, 32  # of one that takes scales through its registers


class _Piece(NamedTuple):
    """Of a table, for one thread. `exists` says whether the table has it."""

    reader: memory.GlobalAccess
    run: Run
    rows: list[Gathered]
    destination: str
    exists: Operand


def moves_over(
    ptx: Ptx, tile: dict[str, int], own: Place, steps: dict[str, int]
) -> Iterator[tuple[Place, Operand]]:
    """A thread's moves from its `own` place, each with whether it stays inside the tile."""
    for moves in itertools.product(*(range(0, tile[a], step) for a, step in steps.items())):
        place = dict(zip(steps, moves, strict=True))
        yield place, ptx.all_of(*(expr.less(own[a], tile[a] - place[a]) for a in own))


class Copier:
    """For the K step of an item that starts at `k`."""

    def __init__(
        self,
        machine: PtxMachine,
        plan: HopperPlan,
        group: Workgroup,
        item: WorkgroupItem,
        k: Int,
        rows: GatheredRows | None,
    ) -> None:
        self._machine, self._ptx, self._plan, self._group = machine, machine.ptx, plan, group
        self._corner, self._bind = {**item.corner, plan.k: k}, item.indices.bind
        self._rows = rows
        self._fillers = (group.thread, WARPGROUP) if plan.fills_together else (group.lane, WARP)

    def operand(self, operand: StagedOperand, stage: Int) -> None:
        if self._rows and operand in self._plan.gathered_operands:
            self._rows.start_copies(operand, *self._fillers, self._corner[self._plan.k], stage)
        elif operand.factor.dequantised:
            self._dequantise(operand, stage + operand.start)
        else:
            self._copy(operand, stage + operand.start)

    def tables(self, start: Int) -> None:
        """Pieces that are too small for `cp.async` pass through registers, many at a time."""
        ptx, small = self._ptx, []
        for table in self._plan.scale_tables.values():
            bits = table.piece * table.window.tensor.dtype.bits
            for piece in self._pieces(table, start + table.start):
                if bits >= 8 * memory.ASYNC_COPY_BYTES:
                    piece.reader.start_copy(
                        piece.run, piece.destination, piece.exists, rows=piece.rows
                    )
                else:
                    small.append((piece, bits))
        count = max(self._plan.registers[1] - _OTHER_REGISTERS, _FEWEST_SMALL_PIECES)
        for first in range(0, len(small), count):
            batch = small[first : first + count]
            loaded = [piece.reader.load_words(piece.run, piece.rows) for piece, _ in batch]
            for words, (piece, bits) in zip(loaded, batch, strict=True):
                ptx.emit(f"st.shared.u{bits}", piece.destination, *words, when=piece.exists)

    def prefetch_tables(self, axis: str) -> None:
        """Those of the operands that run along an axis, as far as L2."""
        for table in (x for x in self._plan.scale_tables.values() if axis in x.granules):
            for piece in self._pieces(table, 0):
                piece.reader.prefetch(piece.run, piece.exists)

    def _pieces(self, table: ScaleTable, start: Int) -> list[_Piece]:
        ptx, plan, (thread, threads) = self._ptx, self._plan, self._fillers
        inner, outer = table.inner, table.outer
        width = min(power_of_two_from(table.counts[inner] // table.piece), threads)
        steps = {inner: table.piece * table.granules[inner], outer: table.granules[outer]}
        own = {inner: thread % width * steps[inner], outer: thread // width * steps[outer]}
        reader = self._reader(table.window, own)
        moves = {outer: threads // width * steps[outer], inner: width * steps[inner]}
        return [
            _Piece(
                reader,
                Run(place, inner, table.piece),
                self._gathered(table.window, moved(own, place)),
                ptx.at(start + table.offset(own) + table.offset(place)),
                in_tile,
            )
            for place, in_tile in moves_over(ptx, plan.tile, own, moves)
        ]

    def _copy(self, operand: StagedOperand, start: Int) -> None:
        """Move a tile through registers, with adjacent threads at adjacent addresses."""
        ptx, window, layout, tile = self._ptx, operand.window, operand.layout, self._plan.tile
        reader = self._reader(window, {})
        along = str(window.contiguous)
        (down,) = {*window.axes} - {along}
        count = window.access_length(along) if along == layout.inner else 1
        width = math.gcd(tile[along] // count, WARPGROUP)
        thread = self._group.thread
        places = [
            {along: (thread % width + column) * count, down: thread // width + line}
            for line in range(0, tile[down], WARPGROUP // width)
            for column in range(0, tile[along] // count, width)
        ]
        bits = count * window.tensor.dtype.bits
        batch = _REGISTERS_IN_FLIGHT // max(bits // 32, 1)
        for first in range(0, len(places), batch):
            loaded = [
                (place, reader.load_words(Run(place, along, count), self._gathered(window, place)))
                for place in places[first : first + batch]
            ]
            for place, words in loaded:
                address = ptx.at(start + layout.swizzled(place))
                in_tile = expr.less(place[down], tile[down])
                ptx.emit(
                    f"st.shared{memory.shape(bits, words)}", address, vector(words), when=in_tile
                )

    def _dequantise(self, operand: StagedOperand, start: Int) -> None:
        """Each thread takes runs along k, whose values are 16 bytes."""
        ptx, plan, factor, axis = self._ptx, self._plan, operand.factor, operand.axis
        source, per_row = factor.window.tensor.dtype, plan.tile[plan.k] // _RUN
        runs = plan.tile[axis] * per_row
        memories = {role: self._reader(window, {}) for role, window in factor.windows.items()}

        def loaded(role: str, place: Place, rows: list[Gathered]) -> Loaded | None:
            if role not in memories:
                return whole_scale(ptx, factor) if role == "scale" else None
            return Loaded(factor.windows[role].tensor.dtype, *memories[role].load(Run(place), rows))

        def load(run: Int) -> tuple[Place, list[Packed], Loaded | None, Loaded | None]:
            place = {axis: run // per_row, plan.k: run % per_row * _RUN}
            data, rows = memories["data"], self._gathered(factor.window, place)
            is_packed = source.bits < 8
            codes = (
                data.load_packed(place, _RUN, rows)
                if is_packed
                else data.load(Run(place, plan.k, _RUN), rows)
            )
            return place, codes, loaded("scale", place, rows), loaded("zero", place, rows)

        with ptx.repeat("dequantise", expr.ceil_div(runs, WARPGROUP * _RUNS_IN_FLIGHT)) as turn:
            first = turn * (WARPGROUP * _RUNS_IN_FLIGHT) + self._group.thread
            batch = [load(first + i * WARPGROUP) for i in range(_RUNS_IN_FLIGHT)]
            for place, codes, scale, zero in batch:
                values = dequantised(ptx, source, codes, scale, zero)
                if source.bits < 8 and factor.window.tensor.align == 1:  # a last byte has padding
                    limit = self._bind(factor.window.limit(plan.k))
                    left = limit - self._corner[plan.k] - place[plan.k]
                    operands = range(_RUN), [ptx.operand(left)] * _RUN, values, [0] * _RUN
                    values = self._machine.alu.choose("lt", i32, *operands, result=f32)
                words = pack(ptx, self._machine.alu.narrow(factor.dtype, values), factor.dtype)
                address = ptx.at(start + operand.layout.swizzled(place))
                in_tile = expr.less(place[axis], plan.tile[axis])
                ptx.emit("st.shared.v4.u32", address, vector(words), when=in_tile)

    def _gathered(self, window: Window, place: Place) -> list[Gathered]:
        """Where a window has the row of a place in the tile, if it is gathered."""
        return [self._rows.at(place[axis]) for axis in window.gathered] if self._rows else []

    def _reader(self, window: Window, own: Place) -> memory.GlobalAccess:
        return memory.GlobalAccess(self._ptx, window, moved(self._corner, own), self._bind, [])
