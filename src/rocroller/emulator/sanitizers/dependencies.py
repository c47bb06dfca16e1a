"""RDNA's hazards that call for a wait on an ALU dependency counter, not for wait states.

The rules are those by which LLVM places s_waitcnt_depctr and s_wait_alu.
"""

from collections.abc import Callable
from typing import Any

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Operation, Unit
from rocroller.emulator.isa.registers import ALL_VECTORS, M0, VCC_BITS, name_of, scalars
from rocroller.emulator.sanitizers.hazard_rules import is_transcendental

Steps = list[tuple[int, Operation]]
Found = list[tuple[int, int, str]]  # address, the other instruction's address, message

_VECTOR_UNITS = (Unit.VECTOR, Unit.MATRIX)
_NUMBERED = scalars(0, M0)
_EVEN = int("01" * 64, 2)
# Each counter's bits in the immediate of the wait.
_FIELDS = {"sa_sdst": 0x1, "va_vcc": 0x2, "va_sdst": 0xE00, "va_vdst": 0xF000}


def _drained(operation: Operation) -> set[str]:
    """The counters that an instruction waits to reach 0."""
    name, _, operands, modifiers = operation.instruction[1:]
    if name not in ("s_wait_alu", "s_waitcnt_depctr"):
        return set()
    if operands:
        return {field for field, bits in _FIELDS.items() if not int(operands[0].value) & bits}
    return {field for field in _FIELDS if modifiers.get(f"depctr_{field}") == 0}


def _transcendental_results(steps: Steps, state: Any) -> tuple[Found, Any]:
    """gfx110x: such a result is not ready for the next 5 vector instructions, or 1 of its kind."""
    found, recent = [], state or ()
    for address, operation in steps:
        if operation.unit in (Unit.VECTOR_MEMORY, Unit.LDS) or "va_vdst" in _drained(operation):
            recent = ()
        if operation.unit not in _VECTOR_UNITS:
            continue
        for other, registers, _, _ in recent:
            if used := registers & operation.reads:
                message = f"reads {name_of(used)} too soon after {{other}}: wait for va_vdst(0)"
                found.append((address, other, message))
        is_another = is_transcendental(operation)
        aged = ((at, bits, since + 1, alike + is_another) for at, bits, since, alike in recent)
        recent = tuple(entry for entry in aged if entry[2] <= 5 and entry[3] <= 1)
        if is_another:
            recent += ((address, operation.writes & ALL_VECTORS, 0, 0),)
    return found, recent


def _scalars_read_by_vector(steps: Steps, state: Any) -> tuple[Found, Any]:
    """gfx12: once a vector instruction has read a pair of SGPRs, new values need a wait."""
    found, (watched, unfinished) = [], state or (0, ())
    for address, operation in steps:
        unit, name = operation.unit, operation.instruction.name
        if unit is Unit.SCALAR_MEMORY or name.startswith("buffer_"):
            unfinished = ()
        elif drained := _drained(operation):
            unfinished = tuple(entry for entry in unfinished if entry[2] not in drained)
        is_vector = unit in _VECTOR_UNITS
        if not is_vector and unit is not Unit.SCALAR:
            continue
        reads, writes = operation.reads & _NUMBERED, operation.writes & _NUMBERED & watched
        if not is_vector:  # the scalar unit waits for the vector unit by itself
            implied = {"va_vcc": reads & VCC_BITS, "va_sdst": reads & watched & ~VCC_BITS}
            unfinished = tuple(entry for entry in unfinished if not implied.get(entry[2]))
        for other, registers, counter in unfinished:
            if used := registers & reads:
                message = f"reads {name_of(used)} after {{other}} with no s_wait_alu for {counter}"
                found.append((address, other, message))
        if writes:
            counter = "sa_sdst" if not is_vector else "va_vcc" if writes & VCC_BITS else "va_sdst"
            others = (entry for entry in unfinished if entry[1:] != (writes, counter))
            unfinished = (*others, (address, writes, counter))
        if is_vector:
            watched |= 3 * ((reads | reads >> 1) & _EVEN)
    return found, (watched, unfinished)


_CHECKS: dict[str, Callable[[Steps, Any], tuple[Found, Any]]] = {
    "gfx110": _transcendental_results,
    "gfx120": _scalars_read_by_vector,
}


def find(steps: Steps, chip: Chip, state: Any) -> tuple[Found, Any]:
    check = _CHECKS.get(chip.name[:-1])
    return check(steps, state) if check else ([], None)
