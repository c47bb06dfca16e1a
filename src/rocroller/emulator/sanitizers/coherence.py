"""Data that passes between waves through global memory.

Two workgroups may touch the same bytes only if both read, both use atomics, or a chain orders
them: the first waits for its access, and writes L2 back where L2 is not shared; it sets a flag;
the second sees the flag, and drops stale cache lines unless its load bypasses them. Barriers
extend the chain through a workgroup, and are all that its own waves need. A flag is a word that a
wave writes with an atomic or a coherent store, all its active lanes naming that one word.

What a wave knows is a vector clock: for each other wave, up to what time its loads and stores
have finished, its stores have been written back, and its flags have been seen.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rocroller.emulator.cohort import Cohort
from rocroller.emulator.findings import Findings
from rocroller.emulator.isa.accesses import Access
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.memory import Region
from rocroller.emulator.sanitizers.harmless_reads import HarmlessReads, Race
from rocroller.emulator.sanitizers.stamps import Stamps

# Reads of an array that nobody has written yet are kept, up to this many, in case somebody does.
_MOST_EARLY_READS = 1 << 20
_ATOMIC_STAMP, _WAVE_BITS = 1 << 31, (1 << 31) - 1

Clock = dict[tuple[str, int], int]  # from (loads, stores, written back or flags; wave) to a time
Callback = Callable[[Cohort], None]


class Event(NamedTuple):
    time: int
    address: int  # of the instruction
    access: Access
    size: int
    offsets: Array  # in the region
    waves: Callable[[], Array]  # the wave of each offset


@dataclass(slots=True)
class _History:
    """A stamp is a time, whether the access was atomic, and a wave."""

    writers: Stamps | None = None
    readers: Stamps | None = None
    early_reads: deque[Event] = field(default_factory=deque)
    early_count: int = 0
    flags: dict[int, Clock] = field(default_factory=dict)


def _joined(*clocks: Clock) -> Clock:
    joined = dict(clocks[0])
    for clock in clocks[1:]:
        _advance(joined, clock)
    return joined


def _advance(clock: Clock, other: Clock) -> None:
    clock.update({key: time for key, time in other.items() if time > clock.get(key, -1)})


def _finished(cohort: Cohort, now: int) -> tuple[int, int]:
    """The times up to which the cohort's global loads, and its stores, have all finished."""
    loads = stores = now
    for pending in cohort.counters:
        if pending.kind in ("store", "atomic"):
            stores = min(stores, pending.time - 1)
        elif pending.kind:
            loads = min(loads, pending.time - 1)
    return loads, stores


class Coherence:
    def __init__(self, launch: Dispatch, findings: Findings) -> None:
        self._launch, self._findings = launch, findings
        self._group = launch.waves_per_workgroup
        self._histories: dict[Region, _History] = {}
        self._events: dict[int, tuple[int, Access, bool]] = {}  # by time; the last is "a flag"
        self._known: dict[int, Clock] = {}  # by wave
        self._fresh: dict[int, Clock] = {}  # what it knew when it last dropped stale lines
        self._invalidating: dict[int, set[str]] = {}
        self._at_barrier: dict[int, tuple[int, int, int]] = {}  # loads, stores, and when
        self._released: dict[int, int] = {}  # when each workgroup last passed a barrier
        self._with_news: set[int] = set()  # workgroups
        self._harmless = HarmlessReads(self._group, findings)

    def observe(self, cohort: Cohort, region: Region, event: Event) -> Callback | None:
        """Check and record an access. What it learns from flags counts once it has finished."""
        history = self._histories.get(region) or self._histories.setdefault(region, _History())
        access = event.access
        self._harmless.observe(cohort, region, event)
        if history.writers is None:
            if access.kind == "load":
                self._remember(history, event, region)
                return None
            history.writers, history.readers = Stamps(region.size), Stamps(region.size)
            while history.early_reads:
                self._stamp(history, history.early_reads.popleft(), False)
        waves = event.waves()
        is_flag = access.kind != "load" and access.is_coherent and event.size <= 8
        is_flag = is_flag and not np.any((np.diff(waves) == 0) & (np.diff(event.offsets) != 0))
        assert history.readers
        self._compare(region, event, is_flag, history.writers.get(event.offsets, event.size))
        if access.kind != "load":
            readers = history.readers.get(event.offsets, event.size)
            self._compare(region, event, is_flag, readers, cohort.last_loads.get(region))
        self._stamp(history, event, is_flag)
        if access.kind == "store":  # other workgroups of the cohort may store in this very step
            self._compare(region, event, is_flag, history.writers.get(event.offsets, event.size))
        if not is_flag and not (history.flags and access.is_coherent and access.result):
            return None
        return self._pass_flags(cohort, history, event, is_flag)

    def _remember(self, history: _History, event: Event, region: Region) -> None:
        if region.writable:
            history.early_reads.append(event)
            history.early_count += len(event.offsets)
            while history.early_count > _MOST_EARLY_READS:
                history.early_count -= len(history.early_reads.popleft().offsets)

    def _stamp(self, history: _History, event: Event, is_flag: bool) -> None:
        kind = event.access.kind
        self._events[event.time] = event.address, event.access, is_flag
        stamps = history.readers if kind == "load" else history.writers
        assert stamps
        values = event.waves() | event.time << 32 | (_ATOMIC_STAMP if kind == "atomic" else 0)
        stamps.set(event.offsets, event.size, values)

    def _compare(
        self,
        region: Region,
        event: Event,
        is_flag: bool,
        earlier: Array | None,
        last_load: Event | None = None,
    ) -> None:
        if earlier is None:
            return
        waves = event.waves()
        foreign = (earlier != 0) & (earlier & _WAVE_BITS != waves[:, None])
        if event.access.kind == "atomic":
            foreign &= earlier & _ATOMIC_STAMP == 0
        pieces, cells = np.nonzero(foreign)
        if not len(pieces):
            return
        stamps, waves = earlier[pieces, cells], waves[pieces]
        is_new = np.append(True, (np.diff(stamps) != 0) | (np.diff(waves) != 0))
        pairs = zip(stamps[is_new].tolist(), waves[is_new].tolist(), strict=True)
        for (stamp, wave), piece in dict(zip(pairs, pieces[is_new].tolist(), strict=True)).items():
            time, other_wave = stamp >> 32, stamp & _WAVE_BITS
            if problem := self._problem(event, is_flag, wave, time, other_wave):
                other, access, _ = self._events[time]
                message = (
                    f"{'reads' if event.access.kind == 'load' else 'writes'} byte "
                    f"{event.offsets[piece]} of {region.name}, which "
                    f"{self._launch.wave(other_wave)} "
                    f"{'reads' if access.kind == 'load' else 'writes'} in {{other}}, {problem}"
                )
                race, offset = Race(event.address, wave, message, other), event.offsets[piece]
                load = other if access.kind == "load" else event.address
                is_atomic = {access.kind, event.access.kind} == {"load", "atomic"}
                if not (
                    (is_atomic and self._harmless.is_guess(load, race))
                    or self._harmless.is_copy(last_load, time, offset, race)
                ):
                    self._findings.add("global-race", *race)

    def _problem(self, event: Event, is_flag: bool, wave: int, time: int, other: int) -> str:
        """What is missing between another wave's access and this one, if anything."""
        access, (address, earlier, was_flag) = event.access, self._events[time]
        is_signalling = access.is_coherent and earlier.is_coherent and (is_flag or was_flag)
        if is_signalling and not access.kind == earlier.kind == "store":
            return ""

        def has_finished(clock: Clock) -> bool:
            facts = ["loads"] if earlier.kind == "load" else ["stores", "written back"]
            if was_flag:
                facts.append("flags")
            return any(clock.get((fact, other), 0) >= time for fact in facts)

        def is_visible(clock: Clock) -> bool:
            if earlier.kind == "load" or earlier.is_coherent or self._launch.chip.l2_is_shared:
                return has_finished(clock)
            return clock.get(("written back", other), 0) >= time

        known = self._known.get(wave, {})
        if other in self._siblings(wave):  # they share a cache, and compilers repeat stores
            is_ordered = time <= self._released.get(wave // self._group, 0) or has_finished(known)
            is_repeat = address == event.address and access.kind == "store"
            return "" if is_ordered or is_repeat else "with no barrier between them"
        if not has_finished(known):
            return "and no wait and flag order the two"
        if not is_visible(known):
            is_gfx125x = self._launch.chip.is_gfx125x
            remedy = "SCOPE_DEV, or global_wb" if is_gfx125x else "sc1, or buffer_wbl2"
            return f"but that store may still be in another XCD's L2: it needs {remedy}"
        is_cached_load = access.kind == "load" and not access.is_coherent
        if is_cached_load and not is_visible(self._fresh.get(wave, {})):
            return "but may get a stale cache line: bypass or invalidate the cache after the flag"
        return ""

    def _pass_flags(
        self, cohort: Cohort, history: _History, event: Event, is_flag: bool
    ) -> Callback:
        access = event.access
        learned: dict[int, Clock] = {}
        loads, stores = _finished(cohort, event.time - 1)
        watched = slice(None) if is_flag else np.isin(event.offsets, list(history.flags))
        pairs = zip(event.waves()[watched].tolist(), event.offsets[watched].tolist(), strict=True)
        for wave, offset in dict.fromkeys(pairs):
            if access.result:
                _advance(learned.setdefault(wave, {}), history.flags.get(offset, {}))
            if is_flag:
                if access.kind == "store":
                    history.flags[offset] = {}
                own = {
                    ("loads", wave): loads,
                    ("stores", wave): stores,
                    ("flags", wave): event.time,
                }
                released = _joined(self._known.get(wave, {}), self._at_last_barrier(wave), own)
                _advance(history.flags.setdefault(offset, {}), released)
        return lambda waiter: self._learn(waiter, learned)

    def _siblings(self, wave: int) -> range:
        return range(wave - wave % self._group, wave - wave % self._group + self._group)

    def _at_last_barrier(self, wave: int) -> Clock:
        return {
            (fact, sibling): time
            for sibling in self._siblings(wave)
            for fact, time in zip(
                ("loads", "stores"), self._at_barrier.get(sibling, ()), strict=False
            )
        }

    def _learn(self, cohort: Cohort, learned: dict[int, Clock]) -> None:
        for wave in cohort.waves.tolist():
            if learned.get(wave):
                self._known[wave] = _joined(self._known.get(wave, {}), learned[wave])
                self._invalidating.pop(wave, None)
                self._with_news.add(wave // self._group)

    def maintain_cache(self, cohort: Cohort, words: set[str], now: int) -> Callback | None:
        """A cache instruction, given as its name and modifiers."""
        if any(needed <= words for needed in self._launch.chip.write_back):
            learned = {wave: self._written_back(wave, now) for wave in cohort.waves.tolist()}
            return lambda waiter: self._learn(waiter, learned)
        for wave in cohort.waves.tolist():
            done = self._invalidating.setdefault(wave, set())
            done |= words
            if any(needed <= done for needed in self._launch.chip.invalidate):
                self._fresh[wave] = self._known.get(wave, {})
                self._with_news.add(wave // self._group)
        return None

    def _written_back(self, wave: int, now: int) -> Clock:
        """A write-back covers the wave's own stores, and its siblings' before the last barrier."""
        times = {each: self._at_barrier.get(each, (0,))[-1] for each in self._siblings(wave)}
        return {("written back", each): time for each, time in (times | {wave: now}).items()}

    def signal_barrier(self, cohort: Cohort, now: int) -> None:
        times = (*_finished(cohort, now), now)
        self._at_barrier.update(dict.fromkeys(cohort.waves.tolist(), times))

    def pass_barrier(self, cohorts: list[Cohort], now: int) -> None:
        """The waves of each workgroup pool what they know. They share a cache, too."""
        workgroups = {wave // self._group for cohort in cohorts for wave in cohort.waves.tolist()}
        self._released.update(dict.fromkeys(workgroups, now))
        for workgroup in self._with_news & workgroups:
            waves = self._siblings(workgroup * self._group)
            for clocks in (self._known, self._fresh):
                clocks.update(dict.fromkeys(waves, _joined(*(clocks.get(w, {}) for w in waves))))
        self._with_news -= workgroups

    def forget(self, cohort: Cohort) -> None:
        """Drop what only waves that have ended could use."""
        self._harmless.settle(cohort)
        for table in (self._known, self._fresh, self._invalidating):
            for wave in cohort.waves.tolist() if table else ():
                table.pop(wave, None)
