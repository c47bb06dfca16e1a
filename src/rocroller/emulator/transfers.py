"""Carrying out memory instructions: registers to bytes, bytes to memory, and back.

Bytes travel as [wave, lane, byte], or as [piece, byte] for just the pieces that are live. Beside
them travel their undefined bits, or None when there are none.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rocroller.emulator.cohort import Cohort, Findings
from rocroller.emulator.isa.accesses import Access, Atomic, Places, transposed
from rocroller.emulator.isa.decode import PRIVATE_APERTURE, SHARED_APERTURE, Operation, Unknown
from rocroller.emulator.isa.operands import Part, writer
from rocroller.emulator.isa.registers import EXEC_BITS, Array, Registers, name_of
from rocroller.emulator.launch import Launch
from rocroller.emulator.memory import POISON, Bytes, Region, Scratchpad
from rocroller.emulator.report import BankConflicts, Report
from rocroller.emulator.sanitizers import banks, waits
from rocroller.emulator.sanitizers.coherence import Callback, Coherence, Event
from rocroller.emulator.sanitizers.lds_races import Use

_VERBS = {"load": "reads", "store": "writes", "atomic": "updates"}
_MOST_PATTERN_PIECES = 1 << 24  # of LDS addresses kept for reuse, in one batch

Data = tuple[Array, Array | None]


def _from_registers(r: Registers, access: Access) -> Array:
    """The bytes that a store or an atomic sends."""
    rows = [
        (r.v if each.file == "v" else r.s)[each.first : each.first + each.count]
        for each in access.data
    ]
    words = rows[0] if len(rows) == 1 else np.concatenate(rows)
    data = words.transpose(1, 2, 0).copy().view(np.uint8)
    start = 2 * (access.half or access.data[0].half or 0)
    return data if access.size >= 4 else data[..., start : start + access.size]


def _widened(data: Array, is_signed: bool) -> Array:
    """Each lane's bytes as whole dwords."""
    size = data.shape[-1]
    if size < 4:
        return data.view(f"{'ui'[is_signed]}{size}").astype(np.uint32)
    return data.view(np.uint32)


def _to_registers(r: Registers, access: Access, data: Array, zeroes_other_half: bool) -> None:
    target = access.result
    assert target
    words = _widened(data, access.is_signed).transpose(2, 0, 1)
    if access.half is not None:
        part = Part(16 * access.half, 16, "zero" if zeroes_other_half else "keep")
        writer(target, "u16", part)(r, words[0], r.active)
    elif target.file == "v":
        on = True if r.active is None else r.active
        np.copyto(r.v[target.first : target.first + len(words)], words, where=on)
    elif target.file:
        r.s[target.first : target.first + len(words)] = words
        if target.bits & EXEC_BITS:
            r.exec_changed()


def _chosen(data: Array, places: Places) -> Array:
    """The live pieces of each lane's bytes."""
    pieces = data.reshape(*places.addresses.shape, -1)
    return pieces.reshape(-1, pieces.shape[-1]) if places.live is None else pieces[places.live]


def _spread(pieces: Array, places: Places) -> Array:
    """The inverse of `_chosen`, with zeros for the other pieces."""
    waves, lanes, _ = places.addresses.shape
    if places.live is not None:
        whole = np.zeros((*places.live.shape, pieces.shape[-1]), np.uint8)
        whole[places.live] = pieces
        pieces = whole
    return pieces.reshape(waves, lanes, -1)


def _live_addresses(places: Places) -> Array:
    return places.addresses.ravel() if places.live is None else places.addresses[places.live]


def _live_waves(waves: Array, shape: tuple[int, ...], live: Array | None) -> Array:
    return waves.repeat(shape[1] * shape[2] if live is None else live.sum((1, 2)))


def _first_wave(cohort: Cohort, marks: Array) -> int:
    return int(cohort.waves[np.nonzero(marks)[0][0]])


def _update(memory: Bytes, offsets: Array, operands: Array, atomic: Atomic, size: int) -> Array:
    """Apply an atomic, in the order of the lanes where they share a place. Gives the old bytes."""
    order = np.argsort(offsets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    by_turn = order[np.argsort(turns, kind="stable")]
    old = np.empty((len(offsets), size), np.uint8)
    for now in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        old[now] = before = memory.read(offsets[now], size)
        given = operands[now].view(atomic.dtype).reshape(len(now), operands.shape[1] // size, -1)
        after = atomic.combine(before.view(atomic.dtype), *given.swapaxes(0, 1))
        memory.write(offsets[now], after.astype(atomic.dtype).view(np.uint8), size)
    return old


def _move(memory: Bytes, access: Access, offsets: Array, pieces: Array | None, size: int) -> Any:
    """Load, store or update pieces. Gives what was loaded."""
    if pieces is None:
        return memory.read(offsets, size)
    if access.atomic and len(offsets):
        return _update(memory, offsets, pieces, access.atomic, size)
    memory.write(offsets, pieces[:, :size], size)
    return pieces[:, :size]


class Transfers:
    def __init__(self, launch: Launch, report: Report, findings: Findings, sanitize: bool) -> None:
        self._launch, self._report, self._findings = launch, report, findings
        self._sanitize, self._memory = sanitize, launch.memory
        is_shared = sanitize and launch.workgroup_count > 1
        self.coherence = Coherence(launch, findings) if is_shared else None
        self.conflicts: dict[int, BankConflicts] = {}
        self.time = 0  # counts memory instructions
        # With ECC on, as it always is after gfx908, a d16 load cannot keep the other half.
        target = launch.program.code_object.target
        self._zeroes_other_half = launch.chip.generation == 9 and "sramecc-" not in target

    def perform(self, cohort: Cohort, address: int, operation: Operation) -> None:
        access, r, twin = operation.access, cohort.registers, cohort.twin
        assert access
        self.time += 1
        places = access.locate(r)
        if places.doubt:
            reason, marks = places.doubt
            self._findings.add("bounds", address, _first_wave(cohort, marks), reason)
        if access.address_bits & twin.undefined:
            self._check_addresses(cohort, address, access)
        sent = None
        if access.data:
            data, undefined = _from_registers(r, access), None
            if operation.reads & twin.undefined:
                undefined = data ^ _from_registers(twin.catch_up(r, operation.reads), access)
            sent = data, undefined

        space, when_done = "private" if places.is_private else access.space, None
        if space == "flat":
            space, places = _flat_space(places)
        if space == "global":
            got, when_done = self._global(cohort, address, access, places, sent)
        elif space == "lds":
            got = self._lds(cohort, address, access, places, sent)
        else:
            got = self._private(cohort, address, access, places, sent)

        if access.locate_in_lds:
            data = _widened(got[0], access.is_signed).view(np.uint8)
            self._lds(cohort, address, access, access.locate_in_lds(r), (data, None))
        elif access.result:
            self._receive(cohort, address, operation, got)
        kinds = waits.counted_as(operation)
        kind = "load to LDS" if access.locate_in_lds else access.kind if space == "global" else ""
        stream = waits.stream_of(kinds, self._launch.chip)
        pending = waits.Pending(address, self.time, operation.writes, stream, kind, when_done)
        cohort.counters.issue(pending, kinds, cohort)

    def _check_addresses(self, cohort: Cohort, address: int, access: Access) -> None:
        real = cohort.registers
        twin = cohort.twin.catch_up(real, access.address_bits)
        for locate in filter(None, (access.locate, access.locate_in_lds)):
            try:
                one, other = locate(real), locate(twin)
                differs = _first_bytes(one) != _first_bytes(other)
            except Unknown:
                differs = np.ones(1, bool)
            if differs.any():
                register = name_of(access.address_bits & cohort.twin.undefined)
                message = (
                    f"its address depends on a value that was never written, through {register}"
                )
                self._findings.add("undefined", address, _first_wave(cohort, differs), message)

    def _receive(self, cohort: Cohort, address: int, operation: Operation, got: Data) -> None:
        access, r, twin = operation.access, cohort.registers, cohort.twin
        assert access
        data, undefined = got
        if bits := access.transposed_bits:
            data, undefined = (
                transposed(data, bits),
                undefined if undefined is None else transposed(undefined, bits),
            )
            if r.active is not None:
                message = "a transposing read needs every lane on, and EXEC has some off"
                self._findings.add("undefined", address, _first_wave(cohort, ~r.active), message)
        spared = twin.inputs(operation, r) & operation.writes
        is_tracked = undefined is not None or spared & twin.undefined
        if is_tracked:
            other = data if undefined is None else data ^ undefined
            _to_registers(twin.catch_up(r, spared), access, other, self._zeroes_other_half)
        _to_registers(r, access, data, self._zeroes_other_half)
        if is_tracked:
            twin.compare(r, operation.writes)
        else:
            twin.undefined &= ~operation.writes

    def _global(
        self, cohort: Cohort, address: int, access: Access, places: Places, sent: Data | None
    ) -> tuple[Data, Callback | None]:
        addresses, size = _live_addresses(places), places.size
        pieces = None if sent is None else _chosen(sent[0], places)
        waves = partial(_live_waves, cohort.waves, places.addresses.shape, places.live)
        if sent and sent[1] is not None and (marks := _chosen(sent[1], places).any(1)).any():
            first = marks.argmax()
            where = self._memory.describe(int(addresses[first]))
            message = f"stores a value that depends on one never written, at {where}"
            self._findings.add("undefined", address, waves()[first], message)
        if access.atomic and (marks := addresses % size != 0).any():
            message = f"an atomic's address must be a multiple of {size}"
            self._findings.add("bounds", address, waves()[marks.argmax()], message)

        got, callbacks = np.empty((0, size), np.uint8), []
        for region, inside in self._regions(cohort, address, access, addresses, size, waves):
            if inside is None:
                offsets, own_waves = addresses - region.start, waves
                got = _move(region.content, access, offsets, pieces, size)
            else:
                offsets, own_waves = addresses[inside] - region.start, partial(_some, waves, inside)
                got = got if len(got) else np.full((len(addresses), size), POISON, np.uint8)
                own = None if pieces is None else pieces[inside]
                got[inside] = _move(region.content, access, offsets, own, size)
            if self.coherence and len(offsets):
                event = Event(self.time, address, access, size, offsets, own_waves)
                callbacks.append(self.coherence.observe(cohort, region, event))
        if len(got) < len(addresses):
            got = np.full((len(addresses), size), POISON, np.uint8)
        if access.kind != "store":
            self._report.bytes_loaded += len(addresses) * size
        if access.kind != "load" and len(addresses):
            self._report.bytes_stored += len(addresses) * size
            self._memory.version += 1
        return (_spread(got, places), None), next(filter(None, callbacks), None)

    def _regions(
        self,
        cohort: Cohort,
        address: int,
        access: Access,
        addresses: Array,
        size: int,
        waves: Callable[[], Array],
    ) -> Iterator[tuple[Region, Array | None]]:
        """Each region reached, and by which pieces (None for all). Strays are reported."""
        if not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max()) + size
        region, is_load = self._memory.near(low), access.kind == "load"
        spans = [] if not region else [(region.start, region.end)] if is_load else region.writable
        if region and any(start <= low and high <= end for start, end in spans):
            if cohort.last_places.get(address) != low:
                cohort.last_places[address], cohort.last_progress = low, cohort.steps
            yield region, None
            return
        strays = np.ones(len(addresses), bool)
        for region in self._memory.regions:
            inside = (addresses >= region.start) & (addresses + size <= region.end)
            inside &= is_load or region.may_write(addresses, size)
            if inside.any():
                strays &= ~inside
                if cohort.last_places.get(address) != (least := int(addresses[inside].sum())):
                    cohort.last_places[address], cohort.last_progress = least, cohort.steps
                yield region, inside
        if strays.any():
            first = strays.argmax()
            stray, near = int(addresses[first]), self._memory.near(int(addresses[first]))
            is_read_only = near and near.start <= stray <= near.end - size
            message = f"{_VERBS[access.kind]} {size} bytes at {self._memory.describe(stray)}"
            message += " and is read-only" if is_read_only else ""
            self._findings.add("bounds", address, waves()[first], message)

    def _bounded(
        self, cohort: Cohort, address: int, kind: str, places: Places, limit: int, memory: str
    ) -> Places:
        """`places` without the pieces that lie outside `limit` bytes, which are reported."""
        strays = (places.addresses < 0) | (places.addresses + places.size > limit)
        if places.live is not None:
            strays &= places.live
        if not strays.any():
            return places
        first = places.addresses[strays][0]
        message = (
            f"{_VERBS[kind]} {places.size} bytes at byte {first} of {memory}, which has {limit}"
        )
        self._findings.add("bounds", address, _first_wave(cohort, strays), message)
        return places._replace(live=~strays if places.live is None else places.live & ~strays)

    def _private(
        self, cohort: Cohort, address: int, access: Access, places: Places, sent: Data | None
    ) -> Data:
        limit, lanes = self._launch.descriptor.private_bytes, self._launch.chip.lanes
        places = self._bounded(cohort, address, access.kind, places, limit, "private memory")
        lane = (cohort.waves - cohort.batch.first_wave)[:, None] * lanes + np.arange(lanes)
        offsets = _live_addresses(
            places._replace(addresses=places.addresses + lane[..., None] * limit)
        )
        return self._in_scratchpad(cohort.batch.private, access, places, offsets, sent)

    def _in_scratchpad(
        self, pad: Scratchpad, access: Access, places: Places, offsets: Array, sent: Data | None
    ) -> Data:
        size = places.size
        got = _move(pad.values, access, offsets, sent and _chosen(sent[0], places), size)
        undefined = None
        if self._sanitize and (sent is None or access.atomic):
            undefined = pad.undefined.read(offsets, size)
            undefined = _spread(undefined, places) if np.count_nonzero(undefined) else None
        elif self._sanitize and sent:
            pad.undefined.write(offsets, 0 if sent[1] is None else _chosen(sent[1], places), size)
        return got if access.kind == "store" else _spread(got, places), undefined

    def _lds(
        self, cohort: Cohort, address: int, access: Access, places: Places, sent: Data | None
    ) -> Data:
        batch = cohort.batch
        live = None if places.live is None else places.live.tobytes()
        key = address, cohort.waves.tobytes(), places.addresses.tobytes(), live
        use = batch.lds_patterns.get(key)
        if use is None:
            if len(batch.lds_patterns) * places.addresses.size > _MOST_PATTERN_PIECES:
                batch.lds_patterns.clear()
                batch.race_free.clear()
            use = batch.lds_patterns[key] = self._new_use(cohort, address, access, places)
        if use.live is not places.live:
            places = places._replace(live=use.live)
        got = self._in_scratchpad(batch.lds, access, places, use.offsets, sent)
        if self._sanitize:
            self._check_lds(cohort, use, access, places, sent)
        return got

    def _new_use(self, cohort: Cohort, address: int, access: Access, places: Places) -> Use:
        launch, kind = self._launch, "store" if access.locate_in_lds else access.kind
        places = self._bounded(cohort, address, kind, places, launch.lds_bytes, "LDS")
        workgroups = (cohort.waves - cohort.batch.first_wave) // launch.waves_per_workgroup
        in_batch = places.addresses + (workgroups * launch.lds_stride)[:, None, None]
        offsets = _live_addresses(places._replace(addresses=in_batch))
        waves = _live_waves(cohort.waves, in_batch.shape, places.live)
        use = Use(address, kind, places.size, offsets, waves, places.live, cohort.waves)
        needed = places.size if access.atomic else 8 if access.transposed_bits in (4, 8, 16) else 1
        if needed > 1 and (marks := offsets % needed != 0).any():
            message = f"its LDS address must be a multiple of {needed}"
            self._findings.add("bounds", address, waves[marks.argmax()], message)
        if self._sanitize and not access.locate_in_lds:
            served = banks.service(access, places.size, launch.chip)
            for piece in range(in_batch.shape[2]):
                live = None if places.live is None else places.live[..., piece]
                use.extra_cycles += banks.extra_cycles(places.addresses[..., piece], live, served)
        if kind == "store":
            ordered = np.sort(offsets)
            use.is_shared = bool((np.diff(ordered) < places.size).any())
        return use

    def _check_lds(
        self, cohort: Cohort, use: Use, access: Access, places: Places, sent: Data | None
    ) -> None:
        batch = cohort.batch
        if self._launch.waves_per_workgroup > 1:
            cohort.lds_uses[use] = self.time
        if use.is_shared and sent:  # lanes may write one place together, if they agree
            lost = (batch.lds.values.read(use.offsets, use.size) != _chosen(sent[0], places)).any(1)
            owners = np.zeros(len(batch.lds.values.data), np.int64) if lost.any() else None
            if owners is not None:
                owners[use.offsets] = use.waves
                if (lost := lost & (owners[use.offsets] != use.waves)).any():
                    byte = use.offsets[lost.argmax()] % self._launch.lds_stride
                    other = self._launch.wave(owners[use.offsets[lost.argmax()]]).number
                    message = f"writes LDS byte {byte}, to which wave {other} writes another value"
                    self._findings.add(
                        "lds-race", use.address, use.waves[lost.argmax()], message, use.address
                    )
        if access.locate_in_lds:
            for dword in range(use.size // 4):
                batch.arrivals()[(use.offsets >> 2) + dword] = self.time
            return
        if batch.arrival_times is not None and len(use.offsets):
            self._check_arrived(cohort, use)
        if use.extra_cycles or use.address in self.conflicts:
            if use.address not in self.conflicts:
                self.conflicts[use.address] = BankConflicts(self._findings.site(use.address))
            self.conflicts[use.address].executions += len(cohort.waves)
            self.conflicts[use.address].extra_cycles += use.extra_cycles

    def _check_arrived(self, cohort: Cohort, use: Use) -> None:
        """A wave must wait even for its own loads to LDS."""
        loads = [pending for pending in cohort.counters if pending.kind == "load to LDS"]
        if not loads:
            return
        times = cohort.batch.arrivals()[use.offsets >> 2]
        if times.max() < loads[0].time:
            return
        for load in loads:
            if (marks := times == load.time).any():
                message = f"{_VERBS[use.kind]} LDS that {{other}} has yet to fill"
                self._findings.add(
                    "wait", use.address, use.waves[marks.argmax()], message, load.address
                )


def _some(waves: Callable[[], Array], chosen: Array) -> Array:
    return waves()[chosen]


def _first_bytes(places: Places) -> Array:
    first = places.addresses[..., 0]
    return first if places.live is None else np.where(places.live[..., 0], first, -1)


def _flat_space(places: Places) -> tuple[str, Places]:
    apertures = np.unique(_live_addresses(places) >> 56 << 56).tolist()
    for space, aperture in (("lds", SHARED_APERTURE), ("private", PRIVATE_APERTURE)):
        if apertures == [aperture]:
            return space, places._replace(addresses=places.addresses - aperture)
        if aperture in apertures:
            raise Unknown("lanes in different address spaces in it")
    return "global", places
