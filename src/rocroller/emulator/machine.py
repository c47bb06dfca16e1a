"""Running a launch.

Workgroups become resident a batch at a time, as one cohort. A cohort runs until its waves end,
reach a barrier or spin, and splits when they branch different ways. When all that is resident
only spins, more workgroups are let in. When there are none, that is a deadlock.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.emulator import program as programs
from rocroller.emulator.cohort import Batch, Cohort, Findings, State
from rocroller.emulator.isa import registers
from rocroller.emulator.isa.accesses import cache_controls
from rocroller.emulator.isa.decode import Operation, Unit, Unknown
from rocroller.emulator.isa.operands import reader, writer
from rocroller.emulator.isa.operations import BRANCHES, CACHE_OPERATIONS
from rocroller.emulator.isa.registers import Array, Registers, name_of
from rocroller.emulator.launch import Launch
from rocroller.emulator.memory import Scratchpad
from rocroller.emulator.program import Block
from rocroller.emulator.report import Report
from rocroller.emulator.sanitizers import hazards, lds_races, waits
from rocroller.emulator.sanitizers.poison import Twin
from rocroller.emulator.transfers import Transfers
from rocroller.errors import Error

_BATCH_LANES = 8192  # enough to hide NumPy's cost per call, and few enough to stay in cache
_MOST_RESIDENT_BATCHES = 32
_STEPS_PER_TURN = 256  # that a cohort may go without reaching new memory before others run
_STEPS_PER_BYTE = 16
_SLOW_SECONDS = 60


def run(
    code_object: bytes,
    grid: Sequence[int] | int,
    block: Sequence[int] | int,
    args: Sequence[Any],
    kernel: str | None = None,
    dynamic_lds: int = 0,
    workgroups: Sequence[Sequence[int]] | None = None,
    *,
    sanitize: bool = True,
    patience: int = 500_000,
) -> Report:
    """Run a kernel on the CPU, and report what the sanitizers saw.

    `grid` counts workgroups, and `block` the work-items of one. `args` is the argument block in
    order: an array passes its address and is updated in place, None is a null pointer, a NumPy
    scalar passes its value, and bytes go in as they are. `workgroups` lists the (x, y, z) to run,
    if not all. A wave that executes `patience` instructions without reaching new global memory
    is taken to be in an endless loop.
    """
    launch = Launch(programs.load(code_object), kernel, grid, block, args, dynamic_lds, workgroups)
    with np.errstate(all="ignore"):
        return Machine(launch, sanitize, patience).run()


class Machine:
    def __init__(self, launch: Launch, sanitize: bool, patience: int) -> None:
        self._launch, self._program = launch, launch.program
        self._sanitize, self._patience = sanitize, patience
        self._report = Report(workgroups=launch.workgroup_count)
        self._findings = Findings(launch, self._report)
        self._transfers = Transfers(launch, self._report, self._findings, sanitize)
        self._coherence = self._transfers.coherence
        self._cohorts: list[Cohort] = []
        # A loop that cycles through memory for ever is caught by its length alone.
        size = sum(region.end - region.start for region in launch.memory.regions)
        self._most_steps = 2 * patience + _STEPS_PER_BYTE * size

    def run(self) -> Report:
        batches = self._launch.batches(_BATCH_LANES // self._launch.chip.lanes)
        started: float | None = time.monotonic()
        for workgroups in batches:
            self._admit(workgroups)
            while self._cohorts:
                if self._take_turns():
                    continue
                resident = {cohort.batch for cohort in self._cohorts}
                more = next(batches, None) if len(resident) < _MOST_RESIDENT_BATCHES else None
                if more is None:
                    raise self._hang()
                self._admit(more)
            if started and self._warn_if_slow(time.monotonic() - started, workgroups[-1] + 1):
                started = None
        if not self._sanitize:
            self._report.findings[:] = [f for f in self._report.findings if f.kind == "bounds"]
        self._report.bank_conflicts = [
            each for _, each in sorted(self._transfers.conflicts.items())
        ]
        return self._report

    def _warn_if_slow(self, seconds: float, done: int) -> bool:
        total = self._launch.workgroup_count
        left = seconds / done * (total - done)
        if is_slow := seconds > 1 and left > _SLOW_SECONDS:
            message = "emulating all %d workgroups will take about %.0f s more"
            logging.getLogger("rocroller").warning(message, total, left)
        return is_slow

    def _admit(self, workgroups: list[int]) -> None:
        launch = self._launch
        first = workgroups[0] * launch.waves_per_workgroup
        waves = first + np.arange(len(workgroups) * launch.waves_per_workgroup)
        state, defined = launch.start(waves)
        undefined = (registers.ALL_SCALARS | registers.ALL_VECTORS) & ~defined
        twin = Twin.beside(state, undefined if self._sanitize else 0)
        lds = Scratchpad(len(workgroups) * launch.lds_stride)
        private = Scratchpad(state.v[0].size * launch.descriptor.private_bytes)
        counters = waits.Counters(launch.chip)
        self._cohorts.append(
            Cohort(Batch(first, lds, private), waves, state, twin, counters, launch.entry)
        )

    def _can_run(self, cohort: Cohort) -> bool:
        return (
            cohort.state is State.RUNNING
            and cohort.stuck_at != self._launch.memory.version
            and cohort.steps - cohort.last_progress < self._patience
            and cohort.steps < self._most_steps
        )

    def _take_turns(self) -> bool:
        """Run the cohorts a block each in turn until they stop, then open barriers.

        False if nothing could move.
        """
        queue = deque((cohort, cohort.steps) for cohort in self._cohorts if self._can_run(cohort))
        has_moved = bool(queue)
        while queue:
            cohort, turn_start = queue.popleft()
            block = self._program.block(cohort.pc)
            if cohort.indexing:
                block = self._program.indexed(block, *cohort.indexing)
            self._execute(cohort, block)
            parts = self._leave(cohort, block)
            if parts:
                place = self._cohorts.index(cohort)
                self._cohorts[place : place + 1] = parts
            for part in parts or [cohort]:
                is_idle = part.steps - max(turn_start, part.last_progress) > _STEPS_PER_TURN
                if (is_idle and part.pc < block.end) or part.steps >= self._most_steps:
                    self._look_for_spin(part)
                elif part.state is State.RUNNING:
                    queue.append((part, turn_start))
        for batch in dict.fromkeys(cohort.batch for cohort in self._cohorts):
            has_moved |= self._open_barriers(batch)
        return has_moved

    def _hang(self) -> Error:
        cohort = next(each for each in self._cohorts if each.state is State.RUNNING)
        who = f"{self._launch.wave(cohort.waves[0])}"
        where = self._program.site(cohort.pc)
        if cohort.stuck_at == self._launch.memory.version:
            return Error(f"deadlock: {who} spins at {where}, and no wave is left to end the loop")
        return Error(
            f"endless loop: {who} is still at {where} after {cohort.steps:,} instructions; "
            "raise `patience` if it does end"
        )

    def _open_barriers(self, batch: Batch) -> bool:
        """Let go the workgroups whose waves are all at a barrier or have ended."""
        size = self._launch.waves_per_workgroup
        cohorts = [cohort for cohort in self._cohorts if cohort.batch is batch]
        ready = [cohort for cohort in cohorts if cohort.state is not State.RUNNING]
        if busy := [cohort.waves // size for cohort in cohorts if cohort.state is State.RUNNING]:
            stopped, ready = ready, []
            for cohort in stopped:
                is_held = np.isin(cohort.waves // size, np.concatenate(busy))
                if not is_held.any():
                    ready.append(cohort)
                elif not is_held.all():
                    ready.append(cohort.part(~is_held))
                    self._cohorts[self._cohorts.index(cohort)] = cohort.part(is_held)
                    self._cohorts.append(ready[-1])
        if not ready:
            return False
        lds_races.check(ready, self._launch, self._findings)
        if self._coherence:
            self._coherence.pass_barrier(ready)
        for cohort in ready:
            if cohort.state is State.AT_BARRIER:
                cohort.state = State.RUNNING
            else:
                self._cohorts.remove(cohort)
                if self._coherence:
                    self._coherence.forget(cohort)
        return True

    def _look_for_spin(self, cohort: Cohort) -> None:
        """A cohort that comes back to the same state spins until memory changes."""
        r, version = cohort.registers, self._launch.memory.version
        scalar_state = cohort.pc, version, r.s.tobytes()
        if cohort.snapshot is None or cohort.snapshot[0] != scalar_state:
            cohort.snapshot = scalar_state, None
            return
        state = scalar_state, hash((r.v.tobytes(), cohort.batch.lds.values.data.tobytes()))
        if cohort.snapshot == state and not self._may_be_woken_through_lds(cohort):
            cohort.stuck_at = version
        cohort.snapshot = state

    def _may_be_woken_through_lds(self, cohort: Cohort) -> bool:
        return any(use.kind != "store" for use in cohort.lds_uses) and any(
            other is not cohort and other.batch is cohort.batch and self._can_run(other)
            for other in self._cohorts
        )

    def _execute(self, cohort: Cohort, block: Block) -> None:
        if block.touches & ~self._launch.allocated:
            self._report_unallocated(cohort, block)
        if self._sanitize:
            hazards.check(cohort, block, self._launch.chip, self._findings)
        r, twin, counters = cohort.registers, cohort.twin, cohort.counters
        cohort.steps += len(block.steps)
        self._report.instructions += len(block.steps) * len(cohort.waves)
        try:
            for address, operation in block.steps:
                if operation.touches & counters.in_flight:
                    self._report_early_use(cohort, address, operation)
                if operation.run:
                    if operation.touches & twin.undefined:
                        twin.run(operation, r)
                    else:
                        operation.run(r)
                    if operation.unit is Unit.LDS:
                        self._count(cohort, address, "lds", operation.writes)
                elif operation.access:
                    self._transfers.perform(cohort, address, operation)
                elif operation.waits:
                    counters.wait(operation.waits, cohort)
                elif operation.instruction.name in CACHE_OPERATIONS:
                    self._maintain_cache(cohort, address, operation)
        except Unknown as unknown:
            raise self._program.refusal(address, unknown) from None

    def _count(
        self, cohort: Cohort, address: int, kind: str, writes: int, when_done: Any = None
    ) -> None:
        stream = waits.stream_of((kind,), self._launch.chip)
        pending = waits.Pending(address, -1, writes, stream, when_done=when_done)
        cohort.counters.issue(pending, (kind,), cohort)

    def _maintain_cache(self, cohort: Cohort, address: int, operation: Operation) -> None:
        name, when_done = operation.instruction.name, None
        if self._coherence:
            words = {name} | cache_controls(dict(operation.instruction.modifiers))
            when_done = self._coherence.maintain_cache(cohort, words, self._transfers.time)
        if kind := CACHE_OPERATIONS[name]:
            self._count(cohort, address, kind, 0, when_done)

    def _report_early_use(self, cohort: Cohort, address: int, operation: Operation) -> None:
        for pending, used, verb in cohort.counters.conflicts(operation):
            message = f"{verb} {name_of(used)} with no wait that covers {{other}}"
            message += "" if pending.stream else ", which may finish out of order"
            self._findings.add("wait", address, cohort.waves[0], message, pending.address)

    def _report_unallocated(self, cohort: Cohort, block: Block) -> None:
        for address, operation in block.steps:
            if beyond := operation.touches & ~self._launch.allocated:
                message = f"uses {name_of(beyond)}, which the kernel descriptor does not allocate"
                self._findings.add("register", address, cohort.waves[0], message)
        missing = block.touches.bit_length() - registers.SCALAR_ROWS - len(cohort.registers.v)
        for file, fill in ((cohort.registers, 0xFFFFFFFF), (cohort.twin.registers, 0)):
            file.v = np.pad(file.v, ((0, max(0, missing)), (0, 0), (0, 0)), constant_values=fill)

    def _leave(self, cohort: Cohort, block: Block) -> list[Cohort]:
        """Carry out a block's last operation. If the waves disagree, gives their new cohorts."""
        address, operation = block.steps[-1]
        choices = _choices(operation, cohort.registers)
        if choices is not None and operation.reads & cohort.twin.undefined:
            twin = cohort.twin.catch_up(cohort.registers, operation.reads)
            if (differs := choices != _choices(operation, twin)).any():
                message = "where it goes depends on a value that was never written"
                self._findings.add("undefined", address, cohort.waves[differs.argmax()], message)
        values = [0] if choices is None else list(dict.fromkeys(choices.tolist()))
        parts = [cohort.part(choices == value) for value in values] if len(values) > 1 else []
        for part, value in zip(parts or [cohort], values, strict=True):
            self._go(part, block, value)
        return parts

    def _go(self, cohort: Cohort, block: Block, choice: int) -> None:
        address, operation = block.steps[-1]
        name, operands = operation.instruction.name, operation.instruction.operands
        cohort.pc = (
            block.target if name == "s_branch" or (name in BRANCHES and choice) else block.end
        )
        if name in ("s_getpc_b64", "s_swappc_b64"):
            link = np.full((1, 1), self._launch.code_base + block.end)
            writer(operands[0], "u64")(cohort.registers, link, None)
            cohort.twin.undefined &= ~operation.writes
        if name in ("s_setpc_b64", "s_swappc_b64"):
            cohort.pc = choice - self._launch.code_base
        elif name.startswith("s_set_gpr_idx"):
            which = operation.instruction.modifiers.get("gpr_idx") or (cohort.indexing or ("",))[0]
            cohort.indexing = None if name.endswith("off") else (which, choice & 255)
        elif name == "s_trap":
            raise Error(
                f"{self._launch.wave(cohort.waves[0])} traps in {self._program.site(address)}"
            )
        if name in ("s_barrier", "s_barrier_signal", "s_endpgm"):
            cohort.signalled = self._transfers.time, {pending.time for pending in cohort.counters}
            if self._coherence:
                self._coherence.signal_barrier(cohort, self._transfers.time)
        if name in ("s_barrier", "s_barrier_wait", "s_endpgm"):
            cohort.state = State.ENDED if name == "s_endpgm" else State.AT_BARRIER


def _choices(operation: Operation, r: Registers) -> Array | None:
    """For each wave, the value that decides what a flow instruction does."""
    name, operands = operation.instruction.name, operation.instruction.operands
    if name in BRANCHES:
        first, jumps_on_zero = BRANCHES[name]
        return r.s[first : first + operation.reads.bit_count(), :, 0].any(0) != jumps_on_zero
    if name in ("s_setpc_b64", "s_swappc_b64", "s_set_gpr_idx_on", "s_set_gpr_idx_idx"):
        value = reader(operands[-1], "u64" if "pc" in name else "u32")(r)
        return np.broadcast_to(value[:, 0], r.shape[:1])
    return None
