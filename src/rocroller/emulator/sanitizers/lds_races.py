"""Races in LDS, found by happens-before.

An access is ordered before other waves' accesses once its wave has waited for it and then
passed a barrier. Until then it stays in its cohort's log. At each barrier all that is in the
logs is concurrent, whatever order the emulator ran it in, and is checked in one go.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from math import gcd
from typing import NamedTuple

import numpy as np

from rocroller.emulator.cohort import Cohort, Findings
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.launch import Launch

_ORDER = {"store": 0, "atomic": 1, "load": 2}
_VERBS = {"store": "writes", "atomic": "updates", "load": "reads"}


@dataclass(slots=True, eq=False)
class Use:
    """One instruction's access with one set of addresses. Loops meet the same Use again."""

    address: int
    kind: str
    size: int
    offsets: Array  # of each piece accessed, in the batch's LDS
    waves: Array  # the wave of each piece
    live: Array | None  # which pieces of [wave, lane, piece] those are
    made_by: Array  # the waves of the cohort
    extra_cycles: int = 0
    is_shared: bool = False  # whether several waves write one place with it


class _Cells(NamedTuple):
    use: Use
    cells: Array
    waves: Array


def check(cohorts: list[Cohort], launch: Launch, findings: Findings) -> None:
    """Check the logs of cohorts that together hold whole workgroups, then drop what is over."""
    logs = frozenset((use, cohort.waves.tobytes()) for cohort in cohorts for use in cohort.lds_uses)
    batch = cohorts[0].batch
    if logs not in batch.race_free and any(use.kind != "load" for use, _ in logs):
        _find_races(cohorts, launch, findings)
        batch.race_free.add(logs)
    for cohort in cohorts:
        signal_time, unfinished = cohort.signalled
        cohort.lds_uses = {
            use: time
            for use, time in cohort.lds_uses.items()
            if time > signal_time or time in unfinished
        }


def _cells(cohorts: list[Cohort], grain: int) -> Iterator[_Cells]:
    for cohort in cohorts:
        for use in cohort.lds_uses:
            offsets, waves = use.offsets, use.waves
            if use.made_by is not cohort.waves:  # the cohort has split since
                mine = np.isin(waves, cohort.waves)
                offsets, waves = offsets[mine], waves[mine]
            yield _Cells(
                use, (offsets // grain)[:, None] + np.arange(use.size // grain), waves[:, None]
            )


def _find_races(cohorts: list[Cohort], launch: Launch, findings: Findings) -> None:
    uses = {use for cohort in cohorts for use in cohort.lds_uses}
    grain = reduce(gcd, (gcd(use.size, _alignment(use.offsets)) for use in uses))
    accesses = sorted(_cells(cohorts, grain), key=lambda each: _ORDER[each.use.kind])
    # For each cell, the last access to write it and that access's wave within its workgroup.
    writers = np.full(len(cohorts[0].batch.lds.values.data) // grain + 1, -1, np.int32)
    per_workgroup = launch.waves_per_workgroup
    first_atomic = sum(each.use.kind == "store" for each in accesses)
    for index, (use, cells, waves) in enumerate(accesses):
        within, earlier = waves % per_workgroup, writers[cells]
        clash = (earlier >= 0) & (earlier & 63 != within)
        if use.kind == "atomic":
            clash &= earlier >> 6 < first_atomic
        if clash.any():
            piece, cell = np.argwhere(clash)[0]
            other, wave = divmod(int(earlier[piece, cell]), 64)
            message = (
                f"{_VERBS[use.kind]} LDS byte {cells[piece, cell] * grain % launch.lds_stride}, which "
                f"wave {wave} writes in {{other}}, with no wait and barrier between them"
            )
            findings.add(
                "lds-race", use.address, waves[piece, 0], message, accesses[other].use.address
            )
        if use.kind != "load":
            writers[cells] = index << 6 | within


def _alignment(offsets: Array) -> int:
    bits = int(np.bitwise_or.reduce(offsets, initial=16))
    return bits & -bits
