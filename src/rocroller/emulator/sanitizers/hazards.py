"""Too few wait states, along the path that the waves really take.

The outcome for a block depends only on what came just before it, so a loop is checked once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rocroller.emulator.cohort import Cohort
from rocroller.emulator.findings import Findings
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Operation, Steps
from rocroller.emulator.isa.registers import EXEC_BITS, name_of
from rocroller.emulator.program import Block
from rocroller.emulator.sanitizers import dependencies, interlocks
from rocroller.emulator.sanitizers.hazard_rules import Profile, profile

Recent = tuple[tuple[int, Operation, int], ...]  # address, operation, and wait states since


class Hazard(NamedTuple):
    address: int
    other: int
    message: str
    missing: int = 1  # wait states


def check(cohort: Cohort, block: Block, chip: Chip, findings: Findings) -> None:
    if cohort.hazards not in block.hazards:
        block.hazards[cohort.hazards] = find(block.steps, chip, cohort.hazards)
    found, cohort.hazards = block.hazards[cohort.hazards]
    for hazard in found:
        findings.add("hazard", hazard.address, cohort.waves[0], hazard.message, hazard.other)


def find(steps: Steps, chip: Chip, before: Any = None) -> tuple[list[Hazard], Any]:
    """The hazards in `steps`, and the state to give as `before` for the steps that follow."""
    recent, tracked, held = before or ((), None, None)
    found, recent = _too_few_wait_states(steps, chip, recent)
    unwaited, tracked = dependencies.find(steps, chip, tracked)
    unlocked, held = interlocks.find(steps, chip, held)
    return found + [Hazard(*each) for each in unwaited + unlocked], (recent, tracked, held)


class _Cast(NamedTuple):
    """A recent instruction, and the time in wait states at which it was done issuing."""

    address: int
    operation: Operation
    profile: Profile
    time: int


def _too_few_wait_states(steps: Steps, chip: Chip, recent: Recent) -> tuple[list[Hazard], Recent]:
    window = [_Cast(address, each, profile(each, chip), -since) for address, each, since in recent]
    found: list[Hazard] = []
    now = 0
    for address, operation in steps:
        own, touches = profile(operation, chip), operation.touches | EXEC_BITS
        if own.roles:
            window = [cast for cast in window if now - cast.time < cast.profile.reach]
            for cast in window:
                if cast.profile.shaded & touches:
                    found += _in_shadow(address, own, cast, now - cast.time, window, chip)
        now += own.states
        if own.shadows:
            window.append(_Cast(address, operation, own, now))
    live = (cast for cast in window if now - cast.time < cast.profile.reach)
    return found, tuple((cast.address, cast.operation, now - cast.time) for cast in live)


def _in_shadow(
    address: int, own: Profile, cast: _Cast, since: int, window: list[_Cast], chip: Chip
) -> Iterator[Hazard]:
    for role, registers, states, spares, lasts_while_in_pipe in cast.profile.shadows:
        used = own.roles.get(role, 0) & registers
        if used and since < states and spares != own.identity:
            later = (each.profile.roles for each in window if each.time > cast.time)
            if lasts_while_in_pipe and any("C of xdl" in roles for roles in later):
                continue
            register = name_of(used, chip.vgprs)
            unit = "vector instructions" if chip.is_gfx125x else "wait states"
            message = f"uses {register} {since} {unit} after {{other}}, and needs {states}"
            yield Hazard(address, cast.address, message, states - since)
