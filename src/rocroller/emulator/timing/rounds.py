"""The time of one round: of the workgroups that are resident together."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rocroller.emulator.integers import ceil_div
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.timing import replay
from rocroller.emulator.timing.accesses import Accesses
from rocroller.emulator.timing.hardware import SIMDS, Parameters
from rocroller.emulator.timing.plans import Pipe
from rocroller.emulator.timing.streams import Streams
from rocroller.emulator.timing.workload import Workload

CAUSES = ("matrix", "issue", "lds", "memory", "barriers")
_MATRIX, _ISSUE, _LDS, _MEMORY, _BARRIERS = range(len(CAUSES))
_PIPES_AND_CAUSES = {
    Pipe.SCALAR: (replay.NO_PIPE, _ISSUE),
    Pipe.VECTOR: (replay.VECTOR_PIPE, _ISSUE),
    Pipe.MATRIX: (replay.MATRIX_PIPE, _ISSUE),
    Pipe.LDS: (replay.LDS_PIPE, _LDS),
    Pipe.LOAD: (replay.L1_PIPE, _MEMORY),
    Pipe.STORE: (replay.L1_PIPE, _MEMORY),
    Pipe.ATOMIC: (replay.L1_PIPE, _MEMORY),
    Pipe.SCALAR_MEMORY: (replay.NO_PIPE, _MEMORY),
    Pipe.WHOLE_L2: (replay.NO_PIPE, _MEMORY),
    Pipe.WAIT: (replay.WAIT, _MEMORY),
    Pipe.BARRIER: (replay.BARRIER, _BARRIERS),
    Pipe.PACKED: (replay.MATRIX_PIPE, _ISSUE),
}
_PIPES, _CAUSES = np.array([_PIPES_AND_CAUSES[kind] for kind in Pipe]).T
_LDS_LATENCY, _SCALAR_CACHE_LATENCY = 64, 40  # cycles
# An XCD's L2 takes write-backs and invalidations one at a time. No fitted kernel has one, so this
# is the low end of what a user has reported, 200 to 300.
_WHOLE_L2_NS = 200
_MOST_REPLAYED_EVENTS = 60_000

Replayer = Callable[[Array, Array, Array], tuple[float, float, Array]]


class Round(NamedTuple):
    cycles: Array  # by cause
    addresses: Array
    stalls: Array  # the cycles of `lds`, `memory` and `barriers`, dealt to `addresses`


def interpreted(steps: Array, costs: Array, waves: Array) -> tuple[float, float, Array]:
    exposed = [0.0] * len(steps)
    times = replay.replay(steps.tolist(), costs.tolist(), waves.tolist(), exposed)
    return *times, np.array(exposed)


class Rounds:
    """Rounds of `workgroups` in all. If a round `ends` sums, each unit has one last arriver."""

    def __init__(self, work: Workload, workgroups: int, ends: bool) -> None:
        hardware = work.hardware
        resident = ceil_div(workgroups, work.units)
        on_simd = ceil_div(resident * min(work.waves, SIMDS), SIMDS)
        # Past some length fewer workgroups are replayed, and each of them takes the pipes longer.
        replayed = min(on_simd, max(2, _MOST_REPLAYED_EVENTS // work.ordinary.ends[-1]))
        members = [work.ordinary] * replayed
        if ends and work.last_arriver:
            members[0] = work.last_arriver
        e, self._waves = _together(members)
        kind, self._addresses = e["kind"], e["address"]
        self._final_waits = list(_final_waits(e, self._waves))

        pipes = _PIPES[kind]
        is_on_simd = pipes <= replay.MATRIX_PIPE
        if hardware.cus_per_unit > 1:  # RDNA multiplies matrices on its vector ALUs
            pipes[pipes == replay.VECTOR_PIPE] = replay.MATRIX_PIPE
        self._steps = np.stack([pipes, e["counter"], e["count"]], 1)
        self._causes = _CAUSES[kind]
        for counter in e["counter"][kind == Pipe.LDS][:1]:
            self._causes[(kind == Pipe.WAIT) & (e["counter"] == counter)] = _LDS

        self._costs = np.zeros((len(kind), 7))
        issue, busy, _, _, latency, reading, weight = self._costs.T
        issue[:], weight[:] = e["issue"], e["weight"]
        busy[:] = e["busy"] * np.where(is_on_simd, on_simd, resident) / replayed
        reading[kind == Pipe.MATRIX] = hardware.matrix_read_cycles * on_simd / replayed
        reading[kind == Pipe.PACKED] = busy[kind == Pipe.PACKED]
        latency[kind == Pipe.LDS] = _LDS_LATENCY
        latency[kind == Pipe.SCALAR_MEMORY] = _SCALAR_CACHE_LATENCY
        is_far = (kind == Pipe.WHOLE_L2) | (kind == Pipe.SCALAR_MEMORY) & (e["lines"] > 0)
        self._far, self._global = np.flatnonzero(is_far), np.flatnonzero(pipes == replay.L1_PIPE)

        runs = np.zeros(len(kind))
        for first, end, _ in self._waves:
            runs[first:end] += weight[first:end]
        self._matrix = (runs * busy)[kind == Pipe.MATRIX].sum()
        by_pipe = np.bincount(pipes, runs * busy, replay.MATRIX_PIPE + 1)
        self._least = max(by_pipe.max(), by_pipe[replay.VECTOR_PIPE] + runs @ reading)
        self._runs, self._shares_units = runs, resident > 1
        self._whole_l2 = np.flatnonzero(kind == Pipe.WHOLE_L2)
        self._queued = np.concatenate([self._global, self._whole_l2])
        per_xcd = max(1, workgroups / hardware.xcds) / replayed
        self._whole_l2_ns = (e["lines"] * e["crowd"])[self._whole_l2] * per_xcd * _WHOLE_L2_NS
        self._accesses = Accesses(
            {name: column[self._global] for name, column in (e | {"runs": runs}).items()},
            work,
            loaded=np.sum([work.bytes_loaded(each) for each in members], axis=0),
            per_unit=resident / replayed,
            per_chip=workgroups * work.mean_traffic / replayed,
            ahead=(work.units * resident - workgroups) * (resident - 1) / workgroups,
        )

    def at(self, p: Parameters, ghz: float, replayer: Replayer, later: float) -> Round:
        """`later` is the share of the launch's rounds that follow its first."""
        self._costs[self._global, 1:5] = self._accesses.costs(p, ghz).T
        self._costs[self._whole_l2, 3] = self._whole_l2_ns * ghz
        self._costs[self._far, 4] = p.cache_latency_ns * ghz
        time, issue, exposed = replayer(self._steps, self._costs, self._waves)
        # No replay of a few trips may beat what the busiest pipe needs for all of them.
        least = max(self._least, *self._runs[self._queued] @ self._costs[self._queued, 1:4])
        # The replay starts a unit's workgroups together. Later ones start as places come free,
        # and fill each other's gaps.
        time = least + max(0, time - least) * (1 - p.drift_overlap * later * self._shares_units)
        shares = np.bincount(self._causes, exposed, len(CAUSES))
        shares[_ISSUE] += issue + 1e-9
        scale = (time - self._matrix) / shares.sum()
        cycles = shares * scale
        cycles[_MATRIX] = self._matrix
        return Round(cycles, self._addresses, self._stalls(exposed) * scale)

    def _stalls(self, exposed: Array) -> Array:
        """A wait for a pipe that is computing is no stall, and the end's is that of the stores."""
        stalls = np.where(self._causes == _ISSUE, 0, exposed)
        for wait, accesses in self._final_waits:
            stalls[accesses] += stalls[wait] / len(accesses)
            stalls[wait] = 0
        return stalls


def _final_waits(events: dict[str, Array], waves: Array) -> Iterator[tuple[int, Array]]:
    """Each wait of an s_endpgm, with the accesses that no earlier wait has seen finished."""
    for first, end in np.unique(waves[:, :2], axis=0):
        is_wait = events["kind"][first:end] == Pipe.WAIT
        is_final = is_wait & (events["address"][first:end] == events["address"][end - 1])
        for wait in np.flatnonzero(is_final):
            is_counted = events["counter"][first:end] == events["counter"][first + wait]
            is_access, is_earlier_wait = is_counted & ~is_wait, is_counted & is_wait & ~is_final
            finished = (np.cumsum(is_access) - events["count"][first:end])[is_earlier_wait]
            accesses = np.flatnonzero(is_access)[finished.max(initial=0) :]
            if len(accesses):
                yield first + wait, first + accesses


def _together(members: list[Streams]) -> tuple[dict[str, Array], Array]:
    """One table of the workgroups' events, and for each wave its first, its end and its group."""
    distinct = members[:1] if members[-1] is members[0] else [members[0], members[-1]]
    waves = []
    for workgroup, streams in enumerate(members):
        offset = 0 if streams is members[0] else members[0].ends[-1]
        bounds = zip([0, *streams.ends], streams.ends, strict=False)
        waves += [(offset + first, offset + end, workgroup) for first, end in bounds]
    events = {n: np.concatenate([each.events[n] for each in distinct]) for n in distinct[0].events}
    return events, np.array(waves)
