"""RDNA's hazards that call for a certain instruction in between, not for wait states.

The rules are those by which LLVM places s_waitcnt_depctr, s_wait_alu and its other remedies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Operation, Steps, Unit
from rocroller.emulator.isa.registers import (
    ALL_SCALARS,
    ALL_VECTORS,
    EXEC_BITS,
    M0,
    VCC_BITS,
    name_of,
    scalars,
)
from rocroller.emulator.sanitizers.hazard_rules import is_transcendental

Found = list[tuple[int, int, str]]  # address, the other instruction's address, message

_VECTOR_UNITS = (Unit.VECTOR, Unit.MATRIX)
_NUMBERED = scalars(0, M0)
_EVEN = int("01" * 64, 2)
# Each counter's bits in the immediate of the wait.
_FIELDS = {"sa_sdst": 0x1, "va_vcc": 0x2, "vm_vsrc": 0x1C, "va_sdst": 0xE00, "va_vdst": 0xF000}


def alu_waits(operation: Operation) -> dict[str, int]:
    """The count that an instruction waits for on each counter. A field of ones waits for none."""
    _, name, _, operands, modifiers = operation.instruction
    if name not in ("s_wait_alu", "s_waitcnt_depctr"):
        return {}
    if not operands:
        return {
            field: modifiers[key] for field in _FIELDS if (key := f"depctr_{field}") in modifiers
        }
    word = int(operands[0].value)
    return {
        field: (word & bits) // (bits & -bits) for field, bits in _FIELDS.items() if ~word & bits
    }


def _drained(operation: Operation) -> set[str]:
    """The counters that an instruction waits to reach 0."""
    return {field for field, count in alu_waits(operation).items() if count == 0}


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
        more = 1 if is_another else 0
        aged = ((at, bits, since + 1, alike + more) for at, bits, since, alike in recent)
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
        if not is_vector:
            # The scalar unit waits for the vector unit by itself. LLVM counts on that for any
            # pair that some path may have read, so it cannot depend on the path that was taken.
            implied = {"va_vcc": reads & VCC_BITS, "va_sdst": reads & ~VCC_BITS}
            unfinished = tuple(entry for entry in unfinished if not implied.get(entry[2]))
        for other, registers, counter in unfinished:
            if used := registers & reads:
                message = f"reads {name_of(used)} after {{other}} with no s_wait_alu for {counter}"
                found.append((address, other, message))
        if writes:
            counter = "sa_sdst" if not is_vector else "va_vcc" if writes & VCC_BITS else "va_sdst"
            others = (entry for entry in unfinished if entry[1:] != (writes, counter))
            if writes & VCC_BITS:  # for LLVM, the last write to either half of VCC alone counts
                others = (entry for entry in others if not entry[1] & VCC_BITS)
            unfinished = (*others, (address, writes, counter))
        if is_vector:
            watched |= 3 * ((reads | reads >> 1) & _EVEN)
    return found, (watched, unfinished)


class _Window(NamedTuple):
    """An instruction `opens` it on some registers, which none may `use` until one `closes` it."""

    opens: Callable[[Operation], int]
    use: Callable[[Operation], int]
    closes: Callable[[Operation], bool]
    remedy: str


def _too_soon(window: _Window, steps: Steps, state: Any) -> tuple[Found, Any]:
    found, opened = [], dict(state or ())
    for address, operation in steps:
        if opened and (registers := window.use(operation)):
            found += [
                (address, other, f"uses {name_of(used)} too soon after {{other}}: {window.remedy}")
                for other, its in opened.items()
                if (used := its & registers)
            ]
        if opened and window.closes(operation):
            opened = {}
        if registers := window.opens(operation):
            opened[address] = registers
    return found, tuple(opened.items())


def _scalars_read_by(*units: Unit) -> Callable[[Operation], int]:
    """The scalar registers that an instruction of these units reads."""
    return lambda each: each.reads & ALL_SCALARS if each.unit in units else 0


def _scalar_result(operation: Operation) -> int:
    """The register that a scalar instruction names as its result."""
    operands = operation.instruction.operands
    is_scalar = operation.unit in (Unit.SCALAR, Unit.SCALAR_MEMORY)
    return operation.writes & operands[0].bits if is_scalar and operands else 0


def _scalars_from_lanes(operation: Operation) -> int:
    return operation.writes & ALL_SCALARS if operation.unit in _VECTOR_UNITS else 0


def _empties(operation: Operation, *counters: str) -> bool:
    return all((operation.waits or {}).get(counter) == 0 for counter in counters)


def _named(*prefixes: str) -> Callable[[Operation], int]:
    """For a window that concerns no register but the mask of lanes."""
    return lambda each: EXEC_BITS if each.instruction.name.startswith(prefixes) else 0


_VMEM_TO_SCALAR = _Window(
    _scalars_read_by(Unit.VECTOR_MEMORY, Unit.LDS),
    _scalar_result,
    lambda o: (
        o.unit in _VECTOR_UNITS or _empties(o, "vmcnt", "lgkmcnt") or "vm_vsrc" in _drained(o)
    ),
    "wait for vm_vsrc(0)",
)
_SMEM_TO_VECTOR = _Window(
    _scalars_read_by(Unit.SCALAR_MEMORY),
    _scalars_from_lanes,
    lambda o: o.unit is Unit.SCALAR or "pc_b64" in o.instruction.name or _empties(o, "lgkmcnt"),
    "put a scalar instruction between them",
)
_EXEC_BEFORE_CMPX = _Window(
    lambda o: 0 if o.unit in _VECTOR_UNITS else o.reads & EXEC_BITS,
    _scalars_from_lanes,
    lambda o: bool(_scalars_from_lanes(o)) or "sa_sdst" in _drained(o),
    "wait for sa_sdst(0)",
)
_CMPX_TO_PERMLANE = _Window(
    _named("v_cmpx"),
    _named("v_permlane"),
    lambda o: o.unit in _VECTOR_UNITS and o.instruction.name != "v_nop",
    "put a v_mov_b32 between them",
)


def _branch_between_lds_and_memory(steps: Steps, state: Any) -> tuple[Found, Any]:
    """gfx101x: after a branch, one of the two may overtake the other."""
    found, (unit, other, has_branched) = [], state or (None, 0, False)
    for address, operation in steps:
        name = operation.instruction.name
        # To LLVM every buffer instruction is an access, also one that only invalidates a cache.
        own = Unit.VECTOR_MEMORY if name.startswith("buffer_") else operation.unit
        if own in (Unit.LDS, Unit.VECTOR_MEMORY) and not name.startswith("flat_"):
            if has_branched and unit not in (None, own):
                message = "follows {other} across a branch: wait for vscnt 0 between them"
                found.append((address, other, message))
            unit, other, has_branched = own, address, False
        elif _empties(operation, "vscnt") or "pc_b64" in name:
            unit, other = None, 0
        has_branched |= "branch" in name
    return found, (unit, other, has_branched)


def _mode_after_float_atomic(steps: Steps, state: Any) -> tuple[Found, Any]:
    """gfx10: such an atomic reads the denormal mode during the next 3 wait states."""
    found, (other, left) = [], state or (0, 0)
    for address, operation in steps:
        name, operands = operation.instruction.name, operation.instruction.operands
        if left and name == "s_denorm_mode":
            found.append((address, other, f"needs {left} more wait states after {{other}}"))
        left = max(left - (int(operands[0].value) + 1 if name == "s_nop" else 1), 0)
        if operation.unit in _VECTOR_UNITS or operation.waits is not None or not left:
            other, left = 0, 0
        if "_atomic_f" in name:
            other, left = address, 3
    return found, (other, left)


_CHECKS: dict[str, Callable[[Steps, Any], tuple[Found, Any]]] = {
    "valu-trans-use-hazard": _transcendental_results,
    "valu-read-sgpr-hazard": _scalars_read_by_vector,
    "vmem-to-scalar-write-hazard": partial(_too_soon, _VMEM_TO_SCALAR),
    "smem-to-vector-write-hazard": partial(_too_soon, _SMEM_TO_VECTOR),
    "vcmpx-exec-war-hazard": partial(_too_soon, _EXEC_BEFORE_CMPX),
    "vcmpx-permlane-hazard": partial(_too_soon, _CMPX_TO_PERMLANE),
    "lds-branch-vmem-war-hazard": _branch_between_lds_and_memory,
    "fp-atomic-to-denorm-mode-hazard": _mode_after_float_atomic,
}


def find(steps: Steps, chip: Chip, state: Any) -> tuple[Found, Any]:
    names = [name for name in _CHECKS if name in chip.errata]
    found, after = [], []
    for name, before in zip(names, state or [None] * len(names), strict=True):
        its, tracked = _CHECKS[name](steps, before)
        found += [(at, other, f"{text} ({name} of {chip.name})") for at, other, text in its]
        after.append(tracked)
    return found, tuple(after)
