"""gfx1250's named barriers, each of which some of a workgroup's waves share.

A barrier completes when as many waves have signalled it as it has members. That lets each wave that
has joined it pass one wait. Waves that use them run as cohorts of one.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from rocroller.emulator.cohort import Cohort, State
from rocroller.emulator.findings import Findings
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.sanitizers import lds_races

_NONE = 0  # the number of no barrier


@dataclass(slots=True)
class _NamedBarrier:
    members: int = 0
    signals: list[tuple[Cohort, tuple[int, set[int]]]] = field(default_factory=list)


class NamedBarriers:
    def __init__(self, launch: Dispatch, findings: Findings) -> None:
        self._launch, self._findings = launch, findings
        self._barriers: dict[tuple[int, int], _NamedBarrier] = defaultdict(_NamedBarrier)
        self._joined: dict[int, int] = {}  # by wave
        self._may_pass: set[int] = set()

    def serve(self, cohorts: list[Cohort]) -> bool:
        """Carry out what the waves that stand at one ask for. False if none could go on."""
        has_moved = False
        for cohort in cohorts:
            if cohort.state is State.AT_NAMED_BARRIER and self._step(cohort, cohorts):
                cohort.state, has_moved = State.RUNNING, True
        return has_moved

    def _step(self, cohort: Cohort, cohorts: list[Cohort]) -> bool:
        (verb, operand), wave = cohort.request, int(cohort.waves[0])
        if verb == "wait":  # its operand does not count, only what the wave joined
            may_pass = wave in self._may_pass or not self._joined.get(wave)
            self._may_pass.discard(wave)
            return may_pass
        number, members = operand & 31, operand >> 16 & 127
        if verb in ("join", "leave"):
            self._may_pass.discard(wave)
            left, self._joined[wave] = self._joined.get(wave, _NONE), number
            number = left if verb == "leave" else _NONE
        if number == _NONE:
            return True
        workgroup = wave // self._launch.waves_per_workgroup
        barrier = self._barriers[workgroup, number]
        barrier.members = barrier.members - 1 if verb == "leave" else members or barrier.members
        if verb == "init":
            barrier.signals.clear()
        elif verb == "signal":
            barrier.signals.append((cohort, cohort.signalled_by_name))
        if barrier.signals and len(barrier.signals) == barrier.members:
            self._complete(barrier, workgroup, number, cohorts)
        return True

    def _complete(
        self, barrier: _NamedBarrier, workgroup: int, number: int, cohorts: list[Cohort]
    ) -> None:
        size = self._launch.waves_per_workgroup
        own = [cohort for cohort in cohorts if workgroup in cohort.waves // size]
        for cohort, signalled in barrier.signals:
            cohort.signalled = max(cohort.signalled, signalled, key=lambda each: each[0])
        lds_races.check(own, self._launch, self._findings)
        barrier.signals.clear()
        waves = range(workgroup * size, (workgroup + 1) * size)
        self._may_pass.update(wave for wave in waves if self._joined.get(wave) == number)
