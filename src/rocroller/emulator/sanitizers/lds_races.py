"""Races in LDS, found by happens-before.

An access is ordered before other waves' accesses once its wave has waited for it and then
passed a barrier. Until then it stays in its cohort's log. At each barrier all that is in the
logs is concurrent, whatever order the emulator ran it in, and is checked in one go.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import gcd

import numpy as np

from rocroller.emulator.cohort import Cohort
from rocroller.emulator.findings import Findings
from rocroller.emulator.integers import ceil_div
from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.memory import Bytes
from rocroller.emulator.pieces import VERBS, MemoryRequest, chosen
from rocroller.emulator.sanitizers.waits import LOAD_TO_LDS

_ORDER = {"store": 0, "atomic": 1, "load": 2}
_MOST_WAVES = 32  # in a workgroup


@dataclass(slots=True, eq=False)
class LdsAccess:
    """One instruction's access with one set of addresses. Loops meet the same LdsAccess again."""

    address: int
    kind: str
    places: Places
    offsets: Array  # of each live piece, in the batch's LDS
    waves: Array  # the wave of each live piece
    made_by: Array  # the waves of the cohort
    extra_cycles: int = 0
    is_shared: bool = False  # whether several lanes write one place
    splits_workgroup: bool = False  # so that another cohort may repeat the instruction
    stored: Array | None = None  # the pieces of such a store, the last time
    queue: str = ""  # of a copy that has a counter of its own
    overlaps: dict["LdsAccess", int | None] = field(default_factory=dict)  # a wave, if in any


def observe(request: MemoryRequest, use: LdsAccess, launch: Dispatch, findings: Findings) -> None:
    """Log an access that has just been made, and check what cannot wait for the barrier."""
    cohort = request.cohort
    if launch.waves_per_workgroup > 1:
        cohort.lds_log[use] = request.time
    if use.kind != "load":
        cohort.last_lds_write = request.time
    if use.splits_workgroup and request.sent:
        use.stored = chosen(request.sent.values, use.places)
    if use.is_shared:
        _check_agreement(request, use, launch, findings)
    if request.access.locate_in_lds and use.kind == "store":
        dwords = (use.offsets >> 2)[:, None] + np.arange(ceil_div(use.places.size, 4))
        cohort.batch.arrivals()[dwords] = _stamps(request.time, use)[:, None]
    elif cohort.batch.arrival_times is not None:
        _check_arrived(cohort, use, findings)
    if launch.chip.is_gfx125x and (use.queue or use.kind != "load"):
        _check_overtaking(cohort, use, findings)


def _stamps(time: int, use: LdsAccess) -> Array:
    return time * _MOST_WAVES + use.waves % _MOST_WAVES


def _check_agreement(
    request: MemoryRequest, use: LdsAccess, launch: Dispatch, findings: Findings
) -> None:
    """Waves may write one place with one instruction if they write the same, as Triton's do."""
    assert request.sent
    lds = request.cohort.batch.lds.values
    sent = chosen(request.sent.values, use.places)
    lost = (lds.read(use.offsets, use.places.size) != sent).any(1)
    if not lost.any():
        return
    winners = np.zeros(len(lds.data), np.int64)
    winners[use.offsets] = use.waves
    if (lost := lost & (winners[use.offsets] != use.waves)).any():
        offset = use.offsets[lost.argmax()]
        byte, other = offset % launch.lds_stride, launch.wave(winners[offset]).number
        message = f"writes LDS byte {byte}, to which wave {other} writes another value"
        findings.add("lds-race", use.address, use.waves[lost.argmax()], message, use.address)


def _check_arrived(cohort: Cohort, use: LdsAccess, findings: Findings) -> None:
    """A wave must wait even for its own loads to LDS."""
    loads = [pending for pending in cohort.counters if pending.kind == LOAD_TO_LDS]
    if not loads:
        return
    stamps = cohort.batch.arrivals()[use.offsets >> 2]
    if stamps.max() < min(load.time for load in loads) * _MOST_WAVES:
        return
    for load in loads:
        if (marks := stamps == _stamps(load.time, use)).any():
            message = f"{VERBS[use.kind]} LDS that {{other}} has yet to fill"
            findings.add("wait", use.address, use.waves[marks.argmax()], message, load.address)


def _check_overtaking(cohort: Cohort, use: LdsAccess, findings: Findings) -> None:
    """LDS instructions and each kind of copy keep their own order, but not each other's."""
    for pending in cohort.counters:
        other = pending.in_lds
        if not other or other.queue == use.queue or other.kind == use.kind == "load":
            continue
        if pending.kind == LOAD_TO_LDS and use.kind == "load":  # `_check_arrived` has seen to it
            continue
        if other not in use.overlaps:
            use.overlaps[other] = _wave_in_both(use, other)
        if (wave := use.overlaps[other]) is not None:
            verb = "read" if other.kind == "load" else "write"
            message = f"{VERBS[use.kind]} LDS that {{other}} has yet to {verb}"
            findings.add("wait", use.address, wave, message, other.address)


def _wave_in_both(first: LdsAccess, second: LdsAccess) -> int | None:
    """A wave that reaches one byte in both accesses, if there is one."""
    own, others = (each.waves << 32 | each.offsets for each in (first, second))
    others = np.sort(others)
    before = np.searchsorted(others, own + first.places.size) - 1
    shared = (before >= 0) & (others[before] + second.places.size > own)
    return int(first.waves[shared.argmax()]) if shared.any() else None


def check(cohorts: list[Cohort], launch: Dispatch, findings: Findings) -> None:
    """Check the logs of cohorts that together hold whole workgroups, then drop what is over."""
    logs = frozenset((use, cohort.waves.tobytes()) for cohort in cohorts for use in cohort.lds_log)
    batch = cohorts[0].batch
    is_new = logs not in batch.race_free and any(use.kind != "load" for use, _ in logs)
    if is_new and not _find_races(cohorts, launch, findings):
        batch.race_free.add(logs)
    for cohort in cohorts:
        signal_time, unfinished = cohort.signalled
        cohort.lds_log = {
            use: time
            for use, time in cohort.lds_log.items()
            if time > signal_time or time in unfinished
        }


def _logged(cohorts: list[Cohort]) -> Iterator[tuple[LdsAccess, Array, Array]]:
    """Each access in the logs, with the offsets and waves that belong to its cohort."""
    for cohort in cohorts:
        for use in cohort.lds_log:
            if use.made_by is cohort.waves:
                yield use, use.offsets, use.waves
            else:  # the cohort has split since
                mine = np.isin(use.waves, cohort.waves)
                yield use, use.offsets[mine], use.waves[mine]


def _agree(one: LdsAccess, other: LdsAccess, lds: Bytes) -> bool:
    """Whether two cohorts stored the same with one instruction: what each wrote is still there."""
    return one.address == other.address and all(
        use.stored is not None and (lds.read(use.offsets, use.places.size) == use.stored).all()
        for use in (one, other)
    )


def _find_races(cohorts: list[Cohort], launch: Dispatch, findings: Findings) -> bool:
    """True if the outcome rests on the values stored, and so may differ the next time."""
    lds, has_compared = cohorts[0].batch.lds.values, False
    accesses = sorted(_logged(cohorts), key=lambda each: _ORDER[each[0].kind])
    sizes = (int(np.bitwise_or.reduce(at, initial=use.places.size)) for use, at, _ in accesses)
    grain = gcd(16, *sizes)
    # For each cell of `grain` bytes, the last access to write it, and by which wave.
    writers = np.full(len(lds.data) // grain, -1, np.int32)
    first_atomic = sum(use.kind == "store" for use, _, _ in accesses)
    for index, (use, offsets, waves) in enumerate(accesses):
        cells = (offsets // grain)[:, None] + np.arange(use.places.size // grain)
        within, earlier = (waves % launch.waves_per_workgroup)[:, None], writers[cells]
        clash = (earlier >= 0) & (earlier % _MOST_WAVES != within)
        if use.kind == "atomic":
            clash &= earlier // _MOST_WAVES < first_atomic
        for rival in np.unique(earlier[clash] // _MOST_WAVES) if use.stored is not None else ():
            if _agree(use, accesses[rival][0], lds):
                clash &= earlier // _MOST_WAVES != rival
                has_compared = True
        if clash.any():
            piece, cell = np.argwhere(clash)[0]
            other, wave = divmod(int(earlier[piece, cell]), _MOST_WAVES)
            message = (
                f"{VERBS[use.kind]} LDS byte {cells[piece, cell] * grain % launch.lds_stride}, "
                f"which wave {wave} writes in {{other}}, with no wait and barrier between them"
            )
            findings.add("lds-race", use.address, waves[piece], message, accesses[other][0].address)
        if use.kind != "load":
            writers[cells] = index * _MOST_WAVES + within
    return has_compared
