"""Races in global memory that compilers make on purpose, since the value read does no harm.

LLVM expands an atomic that a chip lacks into a plain load and a loop of compare-and-swap. The load
is only a first guess, so it may race with atomics.

Triton has several waves load the same elements when a block is smaller than the workgroup, and
only the first of them store. The others' loads race with that store if it is in place, but a wave
that writes nothing afterwards cannot pass on what it read.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rocroller.emulator.cohort import Cohort
from rocroller.emulator.findings import Findings
from rocroller.emulator.memory import Region

if TYPE_CHECKING:
    from rocroller.emulator.sanitizers.coherence import Event


class Race(NamedTuple):
    """The arguments of a finding."""

    address: int
    wave: int
    message: str
    other: int


class HarmlessReads:
    def __init__(self, waves_per_workgroup: int, findings: Findings) -> None:
        self._group, self._findings = waves_per_workgroup, findings
        self._guesses: set[int] = set()  # loads whose bytes a compare-and-swap has gone on to
        self._with_atomics: dict[int, set[tuple[int, int]]] = {}  # each other load's findings
        self._last_writes: dict[int, int] = {}  # by wave
        self._copies: dict[int, dict[tuple[int, int], tuple[int, Race]]] = {}  # by reading wave

    def observe(self, cohort: Cohort, region: Region, event: Event) -> None:
        access = event.access
        if access.kind == "load":
            cohort.last_loads[region] = event
            return
        waves = event.waves()
        writers = waves[np.diff(waves, prepend=-1) != 0].tolist()
        self._last_writes.update(dict.fromkeys(writers, event.time))
        is_swap = access.kind == "atomic" and 4 * access.data[0].count > access.size
        load = cohort.last_loads.get(region)
        if is_swap and load and load.address not in self._guesses:
            loaded = load.offsets[:, None] + np.arange(0, load.size, 4)
            if np.isin(event.offsets, loaded).all():
                self._guesses.add(load.address)
                for pair in self._with_atomics.pop(load.address, ()):
                    self._findings.withdraw("global-race", *pair)

    def is_guess(self, load: int, race: Race) -> bool:
        """Of a load that races with an atomic. If that shows later, the finding is withdrawn."""
        if load not in self._guesses:
            self._with_atomics.setdefault(load, set()).add((race.address, race.other))
        return load in self._guesses

    def is_copy(self, load: Event | None, time: int, offset: int, race: Race) -> bool:
        """Whether the read at `time` is the storing wave's own `load`, shared only with siblings.

        The race then waits until each wave that read the byte has ended.
        """
        if load is None or load.time != time:
            return False
        has_read = (load.offsets <= offset) & (offset < load.offsets + load.size)
        readers = set(load.waves()[has_read].tolist())
        if race.wave not in readers or min(readers) // self._group != max(readers) // self._group:
            return False
        for wave in readers - {race.wave}:
            self._copies.setdefault(wave, {}).setdefault((race.address, race.other), (time, race))
        return True

    def settle(self, ended: Cohort) -> None:
        for wave in ended.waves.tolist():
            last_write = max(self._last_writes.pop(wave, 0), ended.last_lds_write)
            for time, race in self._copies.pop(wave, {}).values():
                if last_write > time:
                    self._findings.add("global-race", *race)
