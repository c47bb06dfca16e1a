"""Stores of one tile that wait in registers, and leave a few at a time during the next.

All workgroups end their tiles at about the same moment, and memory takes many K tiles' time to
accept all those results. Later loads queue behind them, so the matrix pipe would stand idle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rocroller.amd.machine import Deferred, WaveMachine
from rocroller.amd.wave import Wave
from rocroller.expr import equal, less

STORES_PER_TRIP = 2  # which fill a cache line, and are done before the trip waits for its loads


class DeferredStores:
    def __init__(self, wave: Wave) -> None:
        self._wave = wave
        self._stores: Deferred = []
        self._groups_left = wave.variable(0)

    @contextmanager
    def collected(self, machine: WaveMachine) -> Iterator[Callable[[], None]]:
        """Gives a function, after a call of which the machine's stores are deferred."""

        def start() -> None:
            machine.deferred = self._stores

        yield start
        machine.deferred = None
        self._wave.assign(self._groups_left, len(self._groups))

    def issue_next(self, trip: int, unroll: int) -> None:
        """At the start of one of the trips of an unrolled loop."""
        numbers = range(trip, len(self._groups), unroll)
        any_left = less(0, self._groups_left)
        with self._wave.when(any_left) if len(numbers) > 1 else nullcontext():
            self._issue(numbers[::-1])  # in this order, one group does not lead to the next

    def issue_rest(self) -> None:
        with self._wave.when(less(0, self._groups_left)):
            self._issue(range(len(self._groups)))

    @property
    def _groups(self) -> list[Deferred]:
        starts = range(0, len(self._stores), STORES_PER_TRIP)
        return [self._stores[start : start + STORES_PER_TRIP] for start in starts]

    def _issue(self, numbers: Sequence[int]) -> None:
        wave, groups = self._wave, self._groups
        for number in numbers:
            wave.note(f"deferred stores {number}")
            with wave.when(equal(self._groups_left, len(groups) - number)):
                for store in groups[number]:
                    store()
                wave.assign(self._groups_left, len(groups) - number - 1)
