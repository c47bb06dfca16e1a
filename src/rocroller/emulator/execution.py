"""Running one block of code on a cohort, with the sanitizers beside it."""

import numpy as np

from rocroller.emulator.cohort import Cohort, State
from rocroller.emulator.findings import Findings
from rocroller.emulator.isa import wave_state
from rocroller.emulator.isa.accesses import cache_controls
from rocroller.emulator.isa.decode import Operation, Unit, Unknown
from rocroller.emulator.isa.operands import writer
from rocroller.emulator.isa.operations import (
    BRANCHES,
    CACHE_OPERATIONS,
    NAMED_BARRIER,
    RELATIVE_MOVES,
    choices,
)
from rocroller.emulator.isa.registers import SCALAR_ROWS, name_of
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.program import Block, first_lds_reads, skipping
from rocroller.emulator.report import Report
from rocroller.emulator.sanitizers import hazards, waits
from rocroller.emulator.sanitizers.coherence import Callback
from rocroller.emulator.sanitizers.errata import Errata
from rocroller.emulator.transfers import Transfers
from rocroller.errors import Error


class Executor:
    def __init__(self, launch: Dispatch, report: Report, findings: Findings) -> None:
        self._launch, self._report, self._findings = launch, report, findings
        self._errata = Errata(launch, findings)
        self.transfers = Transfers(launch, report, findings, self._errata)
        self.coherence = self.transfers.global_unit.coherence

    def advance(self, cohort: Cohort) -> list[Cohort]:
        """Run the next block. Gives the cohort, or its parts if the waves go different ways."""
        block = self._launch.program.block(cohort.pc, cohort.banks)
        if cohort.indexing:
            block = self._launch.program.indexed(block, *cohort.indexing)
        if cohort.skips_vectors:
            block = skipping(block, self._launch.chip)
        if cohort.gives_way:
            # Waves leave a barrier together. If one cohort ran far ahead, a race that hardware
            # hides would spoil the result as well as being reported.
            block, cohort.gives_way = first_lds_reads(block), False
        if self._findings.sanitize:
            hazards.check(cohort, block, self._launch.chip, self._findings)
            self._errata.check_block(cohort, block)
        cohort.banks = block.last_banks
        cohort.steps += len(block.steps)
        self._report.instructions += len(block.steps) * len(cohort.waves)
        self._run(cohort, block)
        return self._leave(cohort, block)

    def _run(self, cohort: Cohort, block: Block) -> None:
        if block.touches & ~self._launch.allocated:
            self._report_unallocated(cohort, block)
        r, twin, counters = cohort.registers, cohort.twin, cohort.counters
        try:
            for address, operation in block.steps:
                if operation.touches & counters.in_flight:
                    self._report_early_use(cohort, address, operation)
                if operation.run:
                    if operation.touches & twin.undefined:
                        twin.run(operation, r)
                    else:
                        operation.run(r)
                    if operation.unit is Unit.LDS:  # it moves between lanes, through LDS's crossbar
                        self._count(cohort, address, "lds", operation.writes)
                elif operation.access:
                    self.transfers.perform(cohort, address, operation)
                elif operation.waits:
                    counters.wait(operation.waits, cohort)
                elif operation.instruction.name in CACHE_OPERATIONS:
                    self._maintain_cache(cohort, address, operation)
                elif operation.instruction.name in wave_state.READS:
                    self._read_state(cohort, block, address, operation)
        except Unknown as unknown:
            raise self._launch.program.refusal(address, unknown) from None

    def _count(
        self,
        cohort: Cohort,
        address: int,
        kind: str,
        writes: int,
        when_done: Callback | None = None,
    ) -> None:
        stream = waits.stream_of((kind,), self._launch.chip)
        pending = waits.Pending(address, -1, writes, stream, when_done=when_done)
        cohort.counters.issue(pending, (kind,), cohort)

    def _maintain_cache(self, cohort: Cohort, address: int, operation: Operation) -> None:
        name, when_done = operation.instruction.name, None
        if self.coherence:
            words = {name} | cache_controls(dict(operation.instruction.modifiers))
            when_done = self.coherence.maintain_cache(cohort, words, self.transfers.time)
        if kind := CACHE_OPERATIONS[name]:
            self._count(cohort, address, kind, 0, when_done)

    def _read_state(self, cohort: Cohort, block: Block, address: int, operation: Operation) -> None:
        steps = cohort.steps - sum(at > address for at, _ in block.steps)
        workgroups = cohort.waves // self._launch.waves_per_workgroup
        wave_state.read(operation.instruction, cohort.registers, steps, workgroups)
        cohort.twin.undefined &= ~operation.writes
        if kind := wave_state.READS[operation.instruction.name]:
            self._count(cohort, address, kind, operation.writes)

    def _report_early_use(self, cohort: Cohort, address: int, operation: Operation) -> None:
        for pending, used, verb in cohort.counters.conflicts(operation):
            register = name_of(used, self._launch.chip.vgprs)
            message = f"{verb} {register} with no wait that covers {{other}}"
            message += "" if pending.stream else ", which may finish out of order"
            self._findings.add("wait", address, cohort.waves[0], message, pending.address)

    def _report_unallocated(self, cohort: Cohort, block: Block) -> None:
        self._launch.allocated |= self._launch.spare_vectors
        for address, operation in block.steps:
            if beyond := operation.touches & ~self._launch.allocated:
                register = name_of(beyond, self._launch.chip.vgprs)
                message = f"uses {register}, which the kernel descriptor does not allocate"
                self._findings.add("register", address, cohort.waves[0], message)
        missing = block.touches.bit_length() - SCALAR_ROWS - len(cohort.registers.v)
        if missing > 0:  # go on as if it did, to find what else is wrong
            for file, fill in ((cohort.registers, 0xFFFFFFFF), (cohort.twin.registers, 0)):
                file.v = np.pad(file.v, ((0, missing), (0, 0), (0, 0)), constant_values=fill)

    def _leave(self, cohort: Cohort, block: Block) -> list[Cohort]:
        address, operation = block.steps[-1]
        chosen = choices(operation, cohort.registers)
        if operation.reads & cohort.twin.undefined:
            twin = cohort.twin.catch_up(cohort.registers, operation.reads)
            if (differs := chosen != choices(operation, twin)).any():
                message = "where it goes depends on a value that was never written"
                self._findings.add("undefined", address, cohort.first_wave(differs), message)
        if operation.instruction.name in NAMED_BARRIER:
            values, keys = chosen.tolist(), cohort.waves
            groups = keys.tolist()
        else:
            groups = values = list(dict.fromkeys(chosen.tolist()))
            keys = chosen
        parts = [cohort.part(keys == group) for group in groups] if groups[1:] else [cohort]
        for part, value in zip(parts, values, strict=True):
            self._go(part, block, value)
        return parts

    def _progress(self, cohort: Cohort) -> tuple[int, set[int]]:
        """The time, and the times of the cohort's unfinished accesses."""
        return self.transfers.time, {pending.time for pending in cohort.counters}

    def _go(self, cohort: Cohort, block: Block, choice: int) -> None:
        """Carry out a block's last operation."""
        (address, operation), launch = block.steps[-1], self._launch
        _, name, _, operands, modifiers = operation.instruction
        jumps = name == "s_branch" or (name in BRANCHES and choice)
        cohort.pc = block.target if jumps else block.end
        if name in ("s_getpc_b64", "s_swappc_b64"):
            link = np.full((1, 1), launch.code_base + block.end)
            writer(operands[0], "u64")(cohort.registers, link, None)
            cohort.twin.undefined &= ~operation.writes
        if name in ("s_setpc_b64", "s_swappc_b64"):
            cohort.pc = choice - launch.code_base
        elif name.startswith("s_set_gpr_idx"):
            which = str(modifiers.get("gpr_idx") or (cohort.indexing or ("",))[0])
            cohort.indexing = None if name.endswith("off") else (which, choice & 255)
        elif name == "s_setvskip":
            cohort.skips_vectors = bool(choice)
        elif name in RELATIVE_MOVES:
            move = launch.program.shifted(address, operation, RELATIVE_MOVES[name], choice)
            self._run(cohort, Block([(address, move)], block.end))
        elif name in NAMED_BARRIER:
            cohort.state, cohort.request = State.AT_NAMED_BARRIER, (NAMED_BARRIER[name], choice)
            cohort.signalled_by_name = self._progress(cohort)
        elif name == "s_trap":
            raise Error(f"{launch.wave(cohort.waves[0])} traps in {launch.program.site(address)}")
        elif name == "s_barrier":
            self._errata.check_barrier(cohort, address)
        if name in ("s_barrier", "s_barrier_signal", "s_endpgm"):
            cohort.signalled = self._progress(cohort)
            if self.coherence:
                self.coherence.signal_barrier(cohort, self.transfers.time)
        if name in ("s_barrier", "s_barrier_wait", "s_endpgm"):
            cohort.state = State.ENDED if name == "s_endpgm" else State.AT_BARRIER
