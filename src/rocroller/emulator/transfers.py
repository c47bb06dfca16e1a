"""Carrying out a memory instruction: from registers to the right unit, and back."""

import numpy as np

from rocroller.emulator.cohort import Cohort
from rocroller.emulator.findings import Findings
from rocroller.emulator.global_unit import GlobalUnit
from rocroller.emulator.isa.accesses import Access
from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.decode import PRIVATE_APERTURE, SHARED_APERTURE, Operation, Unknown
from rocroller.emulator.isa.operands import Part, writer
from rocroller.emulator.isa.registers import EXEC_BITS, Array, RegisterFile, name_of
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.local_unit import LocalUnit
from rocroller.emulator.pieces import Data, MemoryRequest, live_addresses
from rocroller.emulator.report import Report
from rocroller.emulator.sanitizers import waits
from rocroller.emulator.sanitizers.errata import Errata

_LANE_SHIFT = 52  # a flat address of private memory names its lane on gfx1250


class Transfers:
    def __init__(
        self, launch: Dispatch, report: Report, findings: Findings, errata: Errata
    ) -> None:
        self._findings, self._chip, self._errata = findings, launch.chip, errata
        self.global_unit = GlobalUnit(launch, report, findings)
        self.local_unit = LocalUnit(launch, findings, errata)
        self.time = 0  # counts memory instructions
        # With ECC on, a gfx9 d16 load cannot keep the other half of its register.
        target = launch.program.code_object.target
        has_ecc = launch.chip.generation == 9 and "sramecc-" not in target
        self._other_half = "zero" if has_ecc else "keep"

    def perform(self, cohort: Cohort, address: int, operation: Operation) -> None:
        access, r = operation.access, cohort.registers
        assert access
        self.time += 1
        if access.address_bits & cohort.twin.undefined:
            self._check_addresses(cohort, address, access)
        request = MemoryRequest(
            cohort, address, self.time, access, _sent(cohort, operation, access)
        )
        kind, when_done, in_lds = "", None, None
        if access.locate_in_lds and access.kind == "store":
            sent, in_lds = self.local_unit.serve_lds(request, access.locate_in_lds(r))
            request = request._replace(sent=sent)
        if access.space == "lds":
            got, in_lds = self.local_unit.serve_lds(request)
        else:
            space, places = self._locate(request)
            if space == "global":
                kind, (got, when_done) = access.kind, self.global_unit.serve(request, places)
            elif space == "lds":
                got, in_lds = self.local_unit.serve_lds(request, places)
            else:
                self._errata.check_private(cohort, address, operation)
                got = self.local_unit.serve_private(request, places)

        if access.locate_in_lds and access.kind == "load":
            kind = waits.LOAD_TO_LDS
            data = got.values if access.queue else _as_dwords(got.values, access).view(np.uint8)
            _, in_lds = self.local_unit.serve_lds(
                request._replace(sent=Data(data)), access.locate_in_lds(r)
            )
        elif access.result:
            self._receive(request, operation, got)
        counters = waits.counted_as(operation)
        stream = waits.stream_of(counters, self._chip)
        pending = waits.Pending(
            address, self.time, operation.writes, stream, kind, when_done, in_lds
        )
        cohort.counters.issue(pending, counters, cohort)

    def _locate(self, request: MemoryRequest) -> tuple[str, Places]:
        cohort, access = request.cohort, request.access
        places = access.locate(cohort.registers)
        if places.doubt:
            reason, marks = places.doubt
            self._findings.add("bounds", request.address, cohort.first_wave(marks), reason)
        if access.space != "flat":
            return "private" if places.is_private else access.space, places
        apertures = np.unique(live_addresses(places) >> 56 << 56).tolist()
        if self._chip.is_gfx125x and apertures and apertures[0] == PRIVATE_APERTURE:
            lanes = np.arange(self._chip.lanes)[:, None] << _LANE_SHIFT
            return "private", places._replace(addresses=places.addresses - PRIVATE_APERTURE - lanes)
        for space, aperture in (("lds", SHARED_APERTURE), ("private", PRIVATE_APERTURE)):
            if apertures == [aperture]:
                return space, places._replace(addresses=places.addresses - aperture)
            if aperture in apertures:
                raise Unknown("lanes in different address spaces in it")
        return "global", places

    def _check_addresses(self, cohort: Cohort, address: int, access: Access) -> None:
        real = cohort.registers
        twin = cohort.twin.catch_up(real, access.address_bits)
        for locate in filter(None, (access.locate, access.locate_in_lds)):
            try:
                own, other = _first_bytes(locate(real)), _first_bytes(locate(twin))
                differs = own != other if own.shape == other.shape else np.ones(1, bool)
            except Unknown:  # poison in a descriptor
                differs = np.ones(1, bool)
            if differs.any():
                register = name_of(access.address_bits & cohort.twin.undefined, self._chip.vgprs)
                message = (
                    f"its address depends on a value that was never written, through {register}"
                )
                self._findings.add("undefined", address, cohort.first_wave(differs), message)

    def _receive(self, request: MemoryRequest, operation: Operation, got: Data) -> None:
        cohort, access = request.cohort, request.access
        r, twin = cohort.registers, cohort.twin
        if access.transposition and r.active is not None:
            message = "a transposing read needs every lane on, and EXEC has some off"
            self._findings.add("undefined", request.address, cohort.first_wave(~r.active), message)
        spared = twin.inputs(operation, r) & operation.writes
        if got.undefined is None and not (spared | EXEC_BITS) & twin.undefined:
            self._to_registers(r, access, got.values)
            twin.undefined &= ~operation.writes
            return
        other = got.values if got.undefined is None else got.values ^ got.undefined
        self._to_registers(twin.catch_up(r, spared), access, other)
        self._to_registers(r, access, got.values)
        twin.compare(r, operation.writes)

    def _to_registers(self, r: RegisterFile, access: Access, data: Array) -> None:
        target = access.result
        assert target
        if access.transposition:
            data = access.transposition.of(data)
        words = _as_dwords(data, access).transpose(2, 0, 1)
        rows = slice(target.first, target.first + len(words))
        if access.half is not None:
            write = writer(target, "u16", Part(16 * access.half, 16, self._other_half))
            write(r, words[0], r.active)
        elif target.file == "v":
            np.copyto(r.v[rows], words, where=True if r.active is None else r.active)
        elif target.file:
            r.s[rows] = words
            if target.bits & EXEC_BITS:
                r.exec_changed()


def _sent(cohort: Cohort, operation: Operation, access: Access) -> Data | None:
    """The bytes that a store or an atomic sends."""
    if not access.data:
        return None
    values = _from_registers(cohort.registers, access)
    if not operation.reads & cohort.twin.undefined:
        return Data(values)
    twin = cohort.twin.catch_up(cohort.registers, operation.reads)
    return Data(values, values ^ _from_registers(twin, access))


def _from_registers(r: RegisterFile, access: Access) -> Array:
    rows = [
        (r.v if file == "v" else r.s)[first : first + count]
        for file, first, count, *_ in access.data
    ]
    words = rows[0] if len(rows) == 1 else np.concatenate(rows)
    data = words.transpose(1, 2, 0).copy().view(np.uint8)
    start = 2 * (access.half or 0)
    return data if access.size >= 4 else data[..., start : start + access.size]


def _as_dwords(data: Array, access: Access) -> Array:
    size = data.shape[-1]
    if size < 4:
        return data.view(f"i{size}" if access.is_signed else f"u{size}").astype(np.uint32)
    return data.view(np.uint32)


def _first_bytes(places: Places) -> Array:
    first = places.addresses[..., 0]
    return first if places.live is None else np.where(places.live[..., 0], first, -1)
