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
from rocroller.emulator.cohort import Batch, Cohort, State
from rocroller.emulator.execution import Executor
from rocroller.emulator.findings import Findings
from rocroller.emulator.isa.registers import ALL_SCALARS, ALL_VECTORS
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.memory import Scratchpad
from rocroller.emulator.named_barriers import NamedBarriers
from rocroller.emulator.report import Report
from rocroller.emulator.sanitizers import lds_races
from rocroller.emulator.sanitizers.poison import Twin
from rocroller.emulator.sanitizers.waits import Counters
from rocroller.emulator.source import Source
from rocroller.errors import Error

_BATCH_LANES = 8192  # enough to hide NumPy's cost per call, and few enough to stay in cache
_MOST_RESIDENT_BATCHES = 32
_STEPS_PER_TURN = 256  # that a cohort may loop without reaching new memory, before others run
_STEPS_PER_BYTE = 16
_SLOW_SECONDS = 60
_UNDER_WAY = (State.RUNNING, State.AT_NAMED_BARRIER)  # to the workgroup's barrier, or the end


def run(
    code_object: bytes,
    grid: Sequence[int] | int,
    block: Sequence[int] | int,
    args: Sequence[Any],
    kernel: str | None = None,
    dynamic_lds: int = 0,
    workgroups: Sequence[Sequence[int]] | None = None,
    *,
    cluster: Sequence[int] | int | None = None,
    sanitize: bool = True,
    patience: int = 500_000,
) -> Report:
    """Run a kernel on the CPU, and report what the sanitizers saw.

    `grid` counts workgroups, and `block` the work-items of one. `args` is the argument block in
    order: an array passes its address and is updated in place, None is a null pointer, a NumPy
    scalar passes its value, and bytes go in as they are. A list of arrays passes the address of a
    table of their addresses. `workgroups` lists the (x, y, z) to run, if not all. A wave that
    executes `patience` instructions without reaching new global memory is taken to be in an
    endless loop. `cluster` counts the workgroups of a gfx1250 cluster, if the metadata does not.
    """
    check_patience(patience)
    launch = Dispatch(
        programs.load(code_object), kernel, grid, block, args, dynamic_lds, workgroups, cluster
    )
    with np.errstate(all="ignore"):
        report = EmulatedGpu(launch, sanitize, patience).run()
    Source("", launch.program.code_object.data).locate(report.findings)
    return report


def check_patience(patience: object) -> None:
    if not (isinstance(patience, int | float | np.integer | np.floating) and patience > 0):
        raise Error(f"patience must be a positive number of instructions, not {patience!r:.40}")


class EmulatedGpu:
    def __init__(self, launch: Dispatch, sanitize: bool, patience: int) -> None:
        self._launch, self._memory, self._patience = launch, launch.memory, patience
        self._report = Report(workgroups=launch.workgroup_count)
        self._findings = Findings(launch, self._report, sanitize)
        self._executor = Executor(launch, self._report, self._findings)
        self._named_barriers = NamedBarriers(launch, self._findings)
        self._cohorts: list[Cohort] = []
        # A loop that cycles through memory for ever is caught by its length alone.
        size = sum(region.size for region in launch.memory.regions)
        self._most_steps = 2 * patience + _STEPS_PER_BYTE * size

    def run(self) -> Report:
        batches = self._launch.batches(_BATCH_LANES // self._launch.chip.lanes)
        started, has_warned = time.monotonic(), False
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
            seconds = time.monotonic() - started
            has_warned = has_warned or self._warn_if_slow(seconds, workgroups[-1] + 1)
        self._report.bank_conflicts = self._executor.transfers.local_unit.bank_conflicts()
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
        undefined = (ALL_SCALARS | ALL_VECTORS) & ~defined if self._findings.sanitize else 0
        lds = Scratchpad(len(workgroups) * launch.lds_stride)
        private = Scratchpad(state.v[0].size * launch.descriptor.private_bytes)
        twin, counters = Twin.beside(state, undefined), Counters(launch.chip)
        self._cohorts.append(
            Cohort(Batch(first, lds, private), waves, state, twin, counters, launch.entry)
        )

    def _can_run(self, cohort: Cohort) -> bool:
        if cohort.state is not State.RUNNING or cohort.steps >= self._most_steps:
            return False
        if cohort.seen_version != self._memory.version:  # what it polls may have changed
            cohort.is_stuck = cohort.is_looping = False
            cohort.last_progress = cohort.steps
        return not cohort.is_stuck and cohort.steps - cohort.last_progress < self._patience

    def _take_turns(self) -> bool:
        """Run the cohorts a block each in turn until they stop, then open barriers.

        False if nothing could move.
        """
        queue = deque((cohort, cohort.steps) for cohort in self._cohorts if self._can_run(cohort))
        has_moved = bool(queue)
        while queue:
            cohort, turn_start = queue.popleft()
            start, parts = cohort.pc, self._executor.advance(cohort)
            if len(parts) > 1:
                place = self._cohorts.index(cohort)
                self._cohorts[place : place + 1] = parts
            for part in parts:
                part.seen_version = self._memory.version
                is_idle = part.steps - max(turn_start, part.last_progress) > _STEPS_PER_TURN
                if (is_idle and part.pc <= start) or part.steps >= self._most_steps:
                    self._look_for_spin(part)
                elif part.state is State.RUNNING:
                    queue.append((part, turn_start))
        has_moved |= self._named_barriers.serve(self._cohorts)
        for batch in dict.fromkeys(cohort.batch for cohort in self._cohorts):
            has_moved |= self._open_barriers(batch)
        return has_moved

    def _look_for_spin(self, cohort: Cohort) -> None:
        """A cohort that comes back to the same state spins until memory changes."""
        r, batch = cohort.registers, cohort.batch
        scalars = cohort.pc, self._memory.version, r.s.tobytes()
        if cohort.snapshot is None or cohort.snapshot[0] != scalars:
            cohort.is_looping, cohort.snapshot = False, (scalars, None)
            return
        snapshot = scalars, hash((r.v.tobytes(), batch.lds.values.data.tobytes()))
        cohort.is_looping, cohort.snapshot = snapshot == cohort.snapshot, snapshot
        # A neighbour that still gets somewhere may yet end the loop through LDS.
        neighbours = (each for each in self._cohorts if each.batch is batch)
        cohort.is_stuck = cohort.is_looping and all(
            each.is_looping or not self._can_run(each) for each in neighbours
        )

    def _hang(self) -> Error:
        cohort = next(each for each in self._cohorts if each.state in _UNDER_WAY)
        who, where = self._launch.wave(cohort.waves[0]), self._launch.program.site(cohort.pc)
        if cohort.state is State.AT_NAMED_BARRIER:
            return Error(
                f"deadlock: {who} waits before {where} at a named barrier that too few signal"
            )
        if cohort.is_stuck:
            return Error(f"deadlock: {who} spins at {where}, and no wave is left to end the loop")
        return Error(
            f"endless loop: {who} is still at {where} after {cohort.steps:,} instructions; "
            "raise `patience` if it does end"
        )

    def _open_barriers(self, batch: Batch) -> bool:
        """Let go the workgroups whose waves are all at a barrier or have ended."""
        size = self._launch.waves_per_workgroup
        cohorts = [cohort for cohort in self._cohorts if cohort.batch is batch]
        ready = [cohort for cohort in cohorts if cohort.state not in _UNDER_WAY]
        if busy := [cohort.waves // size for cohort in cohorts if cohort.state in _UNDER_WAY]:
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
        if self._executor.coherence:
            self._executor.coherence.pass_barrier(ready, self._executor.transfers.time)
        for cohort in ready:
            if cohort.state is State.AT_BARRIER:
                cohort.state, cohort.gives_way = State.RUNNING, len(ready) > 1
            else:
                self._cohorts.remove(cohort)
                if self._executor.coherence:
                    self._executor.coherence.forget(cohort)
        return True
