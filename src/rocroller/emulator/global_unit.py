"""Accesses to global memory."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rocroller.emulator.findings import Findings
from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.memory import POISON, Region
from rocroller.emulator.pieces import (
    VERBS,
    Data,
    MemoryRequest,
    chosen,
    live_addresses,
    live_waves,
    move,
    spread,
)
from rocroller.emulator.report import Report
from rocroller.emulator.sanitizers.coherence import Callback, Coherence, Event

Waves = Callable[[], Array]  # the wave of each piece, which is seldom needed


class GlobalUnit:
    def __init__(self, launch: Dispatch, report: Report, findings: Findings) -> None:
        self._memory, self._report, self._findings = launch.memory, report, findings
        is_shared = findings.sanitize and launch.workgroup_count * launch.waves_per_workgroup > 1
        self.coherence = Coherence(launch, findings) if is_shared else None

    def serve(self, request: MemoryRequest, places: Places) -> tuple[Data, Callback | None]:
        """What the lanes get, and what to do when the wave has waited for it."""
        cohort, address, time, access, sent = request
        addresses, size = live_addresses(places), places.size
        pieces = chosen(sent.values, places) if sent else None
        waves = partial(live_waves, cohort.waves, places.addresses.shape, places.live)
        self._check(request, places, addresses, waves)

        got, when_done = None, None
        for region, inside in self._regions(request, addresses, size, waves):
            own_waves: Waves = waves
            if inside is None:
                offsets = addresses - region.start
                got = move(region.content, access, offsets, pieces, size)
            else:
                offsets, own_waves = addresses[inside] - region.start, partial(_some, waves, inside)
                got = np.full((len(addresses), size), POISON, np.uint8) if got is None else got
                own = None if pieces is None else pieces[inside]
                got[inside] = move(region.content, access, offsets, own, size)
            if self.coherence:
                event = Event(time, address, access, size, offsets, own_waves)
                when_done = self.coherence.observe(cohort, region, event) or when_done
        if access.kind != "store":
            self._report.bytes_loaded += len(addresses) * size
        if access.kind != "load" and len(addresses):
            self._report.bytes_stored += len(addresses) * size
            self._memory.version += 1
        if got is None:
            got = np.full((len(addresses), size), POISON, np.uint8)
        return Data(got if access.kind == "store" else spread(got, places)), when_done

    def _check(
        self, request: MemoryRequest, places: Places, addresses: Array, waves: Waves
    ) -> None:
        undefined = request.sent.undefined if request.sent else None
        if undefined is not None and (marks := chosen(undefined, places).any(1)).any():
            where = self._memory.describe(int(addresses[marks.argmax()]))
            message = f"stores a value that depends on one never written, at {where}"
            self._findings.add("undefined", request.address, waves()[marks.argmax()], message)
        if request.access.atomic and (marks := addresses % places.size != 0).any():
            message = f"an atomic's address must be a multiple of {places.size}"
            self._findings.add("bounds", request.address, waves()[marks.argmax()], message)

    def _regions(
        self, request: MemoryRequest, addresses: Array, size: int, waves: Waves
    ) -> Iterator[tuple[Region, Array | None]]:
        """Each region reached, and by which pieces (None for all). Strays are reported."""
        if not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max()) + size
        writes = request.access.kind != "load"
        near = self._memory.near(low)
        if near and any(start <= low and high <= end for start, end in near.spans(writes)):
            request.cohort.reach(request.address, low + high)
            yield near, None
            return
        strays = np.ones(len(addresses), bool)
        for region in self._memory.regions:
            inside = np.zeros(len(addresses), bool)
            for start, end in region.spans(writes):
                inside |= (addresses >= start) & (addresses <= end - size)
            if inside.any():
                strays &= ~inside
                yield region, inside
        request.cohort.reach(request.address, int(addresses[~strays].sum()))
        if strays.any():
            stray = int(addresses[strays.argmax()])
            near = self._memory.near(stray)
            message = f"{VERBS[request.access.kind]} {size} bytes at {self._memory.describe(stray)}"
            if near and near.start <= stray <= near.end - size:
                message += " and is read-only"
            self._findings.add("bounds", request.address, waves()[strays.argmax()], message)


def _some(waves: Waves, marks: Array) -> Array:
    return waves()[marks]
