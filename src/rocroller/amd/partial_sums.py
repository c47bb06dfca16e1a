"""Lowers `sum_waves` and `sum_workgroups`.

Partial sums stay in the accumulators' layout, so a wave deals only with the same wave of other
workgroups. Each stores its sums and bumps a counter, and the last to arrive adds them all, in a
fixed order. So nobody waits, no launch can hang, and every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from rocroller import expr
from rocroller.amd.geometry import ACCESS_BYTES, Geometry
from rocroller.amd.main_loop import Accumulators, clear
from rocroller.amd.packing import accumulate
from rocroller.amd.steps import SCRATCH
from rocroller.amd.wave import Registers, Value, Wave
from rocroller.contract import COUNTER_BYTES, WORKSPACE_ADDRESS, Argument, Predicate
from rocroller.expr import Int, less
from rocroller.program.work import Item, WorkSchedule

WORDS_IN_FLIGHT = 64


class Partials:
    def __init__(self, wave: Wave, geometry: Geometry, accumulators: Accumulators) -> None:
        self._wave, self._geometry, self._accumulators = wave, geometry, accumulators
        self._own = wave.index % geometry.storing_waves
        words = ACCESS_BYTES // 4
        pieces = [
            its[i : i + words] for its in accumulators.values() for i in range(0, len(its), words)
        ]
        size = ACCESS_BYTES * wave.target.wave_size
        self._pieces = [
            (piece, wave.lane * ACCESS_BYTES + i * size) for i, piece in enumerate(pieces)
        ]

    @contextmanager
    def sum_waves(self) -> Iterator[None]:
        """What is inside runs on the first wave along k, with the whole sum."""
        wave, geometry = self._wave, self._geometry
        size, k_wave = geometry.wave_result_bytes, geometry.k_wave(wave.index)
        with wave.when(less(0, k_wave)):
            for piece, at in self._pieces:
                start = expr.maximum(wave.index - geometry.storing_waves, 0) * size
                wave.lds_write(piece, start + at, ACCESS_BYTES, SCRATCH)
        wave.barrier([SCRATCH])
        with wave.when(expr.equal(k_wave, 0)):
            others = range(geometry.k_waves - 1)
            self._add_all(
                [(other * geometry.storing_waves + self._own) * size for other in others],
                lambda into, start, at: wave.lds_read(into, start + at, ACCESS_BYTES, SCRATCH),
            )
            yield

    @contextmanager
    def sum_workgroups(self, work: WorkSchedule, worker: Int, item: Item) -> Iterator[None]:
        """What is inside runs on the wave that has its part of the tile whole."""
        wave = self._wave
        has_all = wave.variable(1)
        with wave.section("share the tile"), wave.when(work.is_shared(item)):
            slot = self._slot(work.slot(worker, item.tile), self._geometry.wave_result_bytes)
            for piece, at in self._pieces:
                wave.store(piece, slot, at, ACCESS_BYTES)
            first, count = work.peers(item.tile)
            counter = work.counter(item.tile) * self._geometry.storing_waves + self._own
            before = wave.arrive(wave.offset(self._workspace(), counter, 4), count)
            wave.assign(has_all, expr.equal(before + 1, count))
            with wave.when(has_all):
                wave.acquire()
                self._sum_slots(work, item, first, wave.materialize(first + count))
        with wave.when(has_all):
            yield

    def workspace(self, work: WorkSchedule) -> tuple[Int, Predicate]:
        """Its size in bytes, and the limit that its counters set."""
        waves = self._geometry.storing_waves
        most = COUNTER_BYTES // (4 * waves)
        fits = expr.at_most(work.counter_count, most)
        size = COUNTER_BYTES + work.slot_count * (waves * self._geometry.wave_result_bytes)
        return size, Predicate(fits, f"at most {most} tiles that are split along k")

    def _sum_slots(self, work: WorkSchedule, item: Item, first: Int, end: Int) -> None:
        """Several slots are read at once when they are small, to pay memory's latency once."""
        wave, size = self._wave, self._geometry.wave_result_bytes
        at_once = min(max(WORDS_IN_FLIGHT // (4 * len(self._pieces)), 1), work.usual_peers)
        clear(wave, self._accumulators)
        upcoming = wave.variable(first)
        with wave.loop():
            peer = wave.materialize(upcoming)

            @cache
            def slot(i: int) -> Any:
                exists = less(peer + i, end)
                return self._slot(work.slot(peer + i, item.tile), expr.select(exists, size, 0))

            self._add_all(
                range(at_once), lambda into, i, at: wave.load(into, slot(i), at, ACCESS_BYTES)
            )
            wave.assign(upcoming, peer + at_once)
            wave.leave_unless(less(upcoming, end))

    def _add_all(self, places: Sequence[Any], fetch: Callable[[Registers, Any, Int], None]) -> None:
        """Adds the partial sums at `places` to the accumulators, in that order."""
        wave, batch = self._wave, WORDS_IN_FLIGHT * 4 // ACCESS_BYTES
        terms = [(piece, place, at) for place in places for piece, at in self._pieces]
        for first in range(0, len(terms), batch):
            fetched = []
            with wave.scope():
                for piece, place, at in terms[first : first + batch]:
                    fetched.append((piece, wave.registers(len(piece))))
                    fetch(fetched[-1][1], place, at)
            for piece, addend in fetched:
                accumulate(wave, self._geometry.product.dtype, piece, addend)

    def _workspace(self) -> Value:
        argument = Argument("workspace", "pointer", WORKSPACE_ADDRESS, "workspace")
        return self._wave.value(self._wave.declare(argument))

    def _slot(self, slot: Int, size: Int) -> Any:
        wave, geometry = self._wave, self._geometry
        start = wave.offset(self._workspace(), 1, COUNTER_BYTES)
        index = slot * geometry.storing_waves + self._own
        return wave.buffer(wave.offset(start, index, geometry.wave_result_bytes), size)
