"""Accesses to LDS, and to each lane's private memory."""

import numpy as np

from rocroller.emulator.findings import Findings
from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.registers import Array, members
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.memory import Scratchpad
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
from rocroller.emulator.report import BankConflicts
from rocroller.emulator.sanitizers import banks, lds_races
from rocroller.emulator.sanitizers.errata import Errata
from rocroller.emulator.sanitizers.lds_races import LdsAccess

_MOST_KEPT_PIECES = 1 << 22  # of the addresses that a batch keeps for reuse
_OTHER_END = {"load": "store", "store": "load"}


class LocalUnit:
    def __init__(self, launch: Dispatch, findings: Findings, errata: Errata) -> None:
        self._launch, self._findings, self._errata = launch, findings, errata
        self._served: dict[int, BankConflicts] = {}

    def bank_conflicts(self) -> list[BankConflicts]:
        return [each for _, each in sorted(self._served.items()) if each.extra_cycles]

    def serve_private(self, request: MemoryRequest, places: Places) -> Data:
        cohort, lanes = request.cohort, self._launch.chip.lanes
        limit = self._launch.descriptor.private_bytes
        places = self._bounded(request, places, limit, "private memory")
        lane = (cohort.waves - cohort.batch.first_wave)[:, None] * lanes + np.arange(lanes)
        in_batch = places._replace(addresses=places.addresses + lane[..., None] * limit)
        return self._move(request, cohort.batch.private, places, live_addresses(in_batch))

    def serve_lds(
        self, request: MemoryRequest, places: Places | None = None
    ) -> tuple[Data, LdsAccess | None]:
        """What the lanes get, and what they reach. Without `places`, the access finds its own."""
        use = self._use(request, places)
        got = self._move(request, request.cohort.batch.lds, use.places, use.offsets)
        if self._findings.sanitize and len(use.offsets):
            lds_races.observe(request, use, self._launch, self._findings)
            if request.address not in self._served:
                self._served[request.address] = BankConflicts(self._findings.site(request.address))
            self._served[request.address].executions += len(request.cohort.waves)
            self._served[request.address].extra_cycles += use.extra_cycles
        return got, use if len(use.offsets) else None

    def _use(self, request: MemoryRequest, places: Places | None) -> LdsAccess:
        """Loops come back to the same addresses, so what follows from them is worked out once."""
        cohort, access = request.cohort, request.access
        r, batch = cohort.registers, cohort.batch
        if places is None:
            inputs = [r.row(bit) for bit in members(access.address_bits)]
        else:
            inputs = [places.addresses] if places.live is None else [places.addresses, places.live]
        size = places.size if places else 0
        key = request.address, size, cohort.waves.tobytes(), *(each.tobytes() for each in inputs)
        use = batch.lds_uses.get(key)
        if use is None:
            if (
                len(batch.lds_uses) * (places.addresses if places else r.v[0]).size
                > _MOST_KEPT_PIECES
            ):
                batch.lds_uses.clear()
                batch.race_free.clear()
            use = batch.lds_uses[key] = self._new_use(request, places or access.locate(r))
        return use

    def _new_use(self, request: MemoryRequest, places: Places) -> LdsAccess:
        launch, cohort, access = self._launch, request.cohort, request.access
        places = self._bounded(request, places, launch.lds_bytes, "LDS")
        workgroups = (cohort.waves - cohort.batch.first_wave) // launch.waves_per_workgroup
        in_batch = places.addresses + (workgroups * launch.lds_stride)[:, None, None]
        offsets = live_addresses(places._replace(addresses=in_batch))
        waves = live_waves(cohort.waves, in_batch.shape, places.live)
        use = LdsAccess(request.address, _kind(request), places, offsets, waves, cohort.waves)
        use.queue = access.queue
        transposes = access.transposition and places.size % 8 == 0
        needed = places.size if access.atomic else 8 if transposes else 1
        if needed > 1 and (marks := offsets % needed != 0).any():
            message = f"its LDS address must be a multiple of {needed}"
            self._findings.add("bounds", request.address, waves[marks.argmax()], message)
        self._errata.check_lds(request.address, places.size, offsets, waves)
        if self._findings.sanitize and not access.locate_in_lds:
            use.extra_cycles = banks.extra_cycles(access, places, launch.chip)
        if use.kind == "store":
            use.is_shared = bool((np.diff(np.sort(offsets)) < places.size).any())
            use.splits_workgroup = bool(
                (np.bincount(workgroups) % launch.waves_per_workgroup).any()
            )
        return use

    def _bounded(self, request: MemoryRequest, places: Places, limit: int, memory: str) -> Places:
        """`places` without the pieces that lie outside `limit` bytes, which are reported."""
        strays = (places.addresses < 0) | (places.addresses > limit - places.size)
        if places.live is not None:
            strays &= places.live
        if not strays.any():
            return places
        message = (
            f"{VERBS[_kind(request)]} {places.size} bytes at byte {places.addresses[strays][0]} "
            f"of {memory}, which has {limit}"
        )
        self._findings.add("bounds", request.address, request.cohort.first_wave(strays), message)
        return places._replace(live=~strays if places.live is None else places.live & ~strays)

    def _move(
        self, request: MemoryRequest, pad: Scratchpad, places: Places, offsets: Array
    ) -> Data:
        access, sent, size = request.access, request.sent, places.size
        got = move(pad.values, access, offsets, chosen(sent.values, places) if sent else None, size)
        if sent and not access.atomic:
            undefined = 0 if sent.undefined is None else chosen(sent.undefined, places)
            pad.undefined.write(offsets, undefined, size)
            return sent
        undefined = pad.undefined.read(offsets, size)
        is_tainted = self._findings.sanitize and np.count_nonzero(undefined)
        return Data(spread(got, places), spread(undefined, places) if is_tainted else None)


def _kind(request: MemoryRequest) -> str:
    """What the access does to LDS."""
    kind = request.access.kind
    return _OTHER_END[kind] if request.access.locate_in_lds else kind
