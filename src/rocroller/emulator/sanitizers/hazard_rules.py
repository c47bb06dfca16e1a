"""The wait states that hardware needs between two instructions, and does not insert itself.

An instruction casts shadows: for so many wait states, some registers must not be used in some
role. The numbers are those of LLVM's hazard recogniser, against which a test checks them.
"""

from collections.abc import Iterator
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Operation, Unit
from rocroller.emulator.isa.matrix import Shape
from rocroller.emulator.isa.registers import ALL_SCALARS, ALL_VECTORS, EXEC_BITS, M0, VCC_BITS
from rocroller.emulator.isa.vector_table import TRANSCENDENTALS

_M0_BITS = 1 << M0
_TAKE_CARRY = ("v_addc_co_u32", "v_subb_co_u32", "v_subbrev_co_u32")
_MATRIX_CLASSES = ("xdl", "single", "double")
_DOUBLE_STATES = {4: (6, 6, 9, 4), 8: (11, 11, 18, 9), 16: (19, 11, 18, 17)}  # by passes
_WMMA_STATES = {1: 1, 2: 4, 4: 8}  # on gfx1250, by passes


class Shadow(NamedTuple):
    role: str
    registers: int
    states: int
    spares: object = None  # instructions with this `identity` get the value forwarded
    lasts_while_in_pipe: bool = False  # so it is over once the next MFMA has started


class Profile(NamedTuple):
    """`roles` maps each way in which an instruction uses registers to those registers."""

    roles: dict[str, int]
    identity: object
    shadows: tuple[Shadow, ...]
    shaded: int  # all registers in its shadows
    reach: int  # the longest shadow
    states: int  # how many wait states it counts for


def is_transcendental(operation: Operation) -> bool:
    words = operation.instruction.name.replace("v_s_", "v_").split("_")
    return operation.unit is Unit.VECTOR and words[1] in TRANSCENDENTALS


@lru_cache(maxsize=50_000)
def profile(operation: Operation, chip: Chip) -> Profile:
    name, operands = operation.instruction.name, operation.instruction.operands
    if chip.generation == 9:
        shadows = tuple(each for each in _cdna_shadows(operation, chip) if each.registers)
        states = (int(operands[0].value) & 15) + 1 if name == "s_nop" else 1
    elif chip.is_gfx125x:  # only vector instructions count, v_nop among them
        shadows = tuple(_coexecution_shadows(operation))
        states = operation.unit in (Unit.VECTOR, Unit.MATRIX)
    else:  # RDNA stalls by itself, except that one vector instruction must follow a WMMA
        shadows = (Shadow("A or B", operation.writes, 1),) if operation.matrix else ()
        states = operation.unit in (Unit.VECTOR, Unit.MATRIX)
    identity = _chain(operation, operands[3].bits, chip) if operation.matrix else name
    shaded = reduce(or_, (shadow.registers for shadow in shadows), 0)
    reach = max((shadow.states for shadow in shadows), default=0)
    return Profile(_roles(operation, chip), identity, shadows, shaded, reach, states)


def _chain(operation: Operation, accumulator: int, chip: Chip) -> object:
    """Matrix instructions that agree in this pass their accumulator on with no wait."""
    opcode = operation.instruction.name.replace("_scale", "")
    return accumulator, opcode if chip.is_cdna3_or_later else ""


def _matrix_class(shape: Shape, chip: Chip) -> str:
    if shape.a == "f64":
        return "double"
    return "single" if shape.a == "f32" and chip.is_cdna3_or_later else "xdl"


def _roles(operation: Operation, chip: Chip) -> dict[str, int]:
    _, name, encoding, operands, _ = operation.instruction
    reads, writes, unit = operation.reads, operation.writes, operation.unit
    if operation.matrix:
        a, b, c, *scales = (operand.bits for operand in operands[1:])
        return {
            "A or B": reduce(or_, scales, a | b),
            f"C of {_matrix_class(operation.matrix, chip)}": c,
            "C": c,
            f"all of C {c:x}": c,
            "matrix source": reads | EXEC_BITS,
            "vector source": reads,
            "forwarded source": reads,
            "any result": writes,
            "result beside a transcendental": writes,
        }
    if unit is Unit.VECTOR:
        sources = reads & ~EXEC_BITS
        roles = {"vector source": sources, "vector result": writes & ALL_VECTORS}
        roles |= {"result read": sources, "partial source": sources | writes, "any result": writes}
        if name in _TAKE_CARRY:  # the manual asks no wait state for a carry-in, though LLVM pads it
            roles["vector source"] = operands[2].bits | operands[3].bits
        if not is_transcendental(operation):
            roles["forwarded source"] = roles["source beside a WMMA"] = sources
            roles["result beside a WMMA"] = roles["result beside a transcendental"] = writes
        if "dpp" in encoding:
            roles["DPP source"] = (reads | writes) & ALL_VECTORS | EXEC_BITS
        if name in ("v_readlane_b32", "v_writelane_b32"):
            roles["lane select"] = operands[2].bits
        if name in ("v_readlane_b32", "v_writelane_b32", "v_readfirstlane_b32"):
            roles["lane access"] = reads & (ALL_VECTORS | EXEC_BITS)
        if name.startswith("v_div_fmas"):
            roles["division flag"] = VCC_BITS
        if name.startswith("v_permlane"):
            roles["swapped"] = reads
        if name.startswith("v_dot"):
            roles["dot factor"] = operands[1].bits | operands[2].bits
        if name == "v_accvgpr_write_b32":
            roles |= {"accumulator write": writes, "moved to accumulator": reads}
        return roles
    if unit in (Unit.VECTOR_MEMORY, Unit.LDS):
        roles = {"memory source": reads & ALL_VECTORS, "memory result": writes}
        if unit is Unit.VECTOR_MEMORY:
            roles["memory scalar"] = reads & ALL_SCALARS
            # LLVM pads buffer loads to LDS too. AMD's manual and kernels for these two do not.
            is_exempt = name.startswith("buffer") and chip.is_cdna3_or_later
            roles["LDS base"] = 0 if is_exempt else reads & _M0_BITS
        return roles
    return {}


def _coexecution_shadows(operation: Operation) -> Iterator[Shadow]:
    """gfx1250 runs WMMAs and transcendentals beside other vector work, with no interlock."""
    writes, shape = operation.writes, operation.matrix
    if shape and shape.a == "f32":  # the vector unit runs this one
        yield Shadow("A or B", writes, 1)
    elif shape:
        _, a, b, *_ = operation.instruction.operands
        states = _WMMA_STATES[shape.passes]
        yield Shadow("A or B", writes, states + 1)
        yield Shadow("source beside a WMMA", writes, states)
        yield Shadow("result beside a WMMA", writes | a.bits | b.bits, states)
    elif is_transcendental(operation):
        yield Shadow("forwarded source", writes, 1)
        yield Shadow("result beside a transcendental", operation.reads & ALL_VECTORS, 1)


def _cdna_shadows(operation: Operation, chip: Chip) -> Iterator[Shadow]:
    writes, access = operation.writes, operation.access
    yield Shadow("DPP source", writes & ALL_VECTORS, 2)
    if operation.matrix:
        shadows_of = _cdna1_matrix if chip.family == "cdna1" else _matrix
        yield from shadows_of(operation, operation.matrix, chip)
    elif operation.unit is Unit.VECTOR:
        yield from _vector(operation, chip)
    elif operation.unit is Unit.SCALAR:
        yield Shadow("LDS base", writes & _M0_BITS, 1)
    elif access and operation.unit is Unit.VECTOR_MEMORY and access.data:
        # A store of over 64 bits reads its data late, unless an SGPR offset holds it up anyway.
        name, operands = operation.instruction.name, operation.instruction.operands
        if access.data[0].count > 2 and not (name.startswith("buffer") and operands[-1].file):
            yield Shadow("any result", access.data[0].bits, 2 if chip.is_cdna3_or_later else 1)


def _vector(operation: Operation, chip: Chip) -> Iterator[Shadow]:
    name, modifiers = operation.instruction.name, operation.instruction.modifiers
    scalars, vectors = operation.writes & ALL_SCALARS, operation.writes & ALL_VECTORS
    mask = scalars & EXEC_BITS
    if scalars:
        yield Shadow("memory scalar", scalars, 5)
        yield Shadow("lane select", scalars, 4)
        yield Shadow("division flag", scalars, 4)
        yield Shadow("DPP source", mask, 5)
        yield Shadow("matrix source", mask, 4)
    if chip.family == "cdna1":
        yield Shadow("moved to accumulator", mask, 4)
        if name == "v_accvgpr_write_b32":
            yield from (Shadow("C", vectors, 1), Shadow("A or B", vectors, 3))
            yield from (Shadow(role, vectors, 3) for role in ("result read", "accumulator write"))
            return
        yield Shadow("moved to accumulator", vectors, 2)
        if name == "v_accvgpr_read_b32":
            yield Shadow("memory source", vectors, 2)
    elif name.startswith("v_dot"):
        yield Shadow("dot factor", vectors, 3)
        for role in ("result read", "vector result", "memory source", "memory result"):
            yield Shadow(role, vectors, 3, spares=name)
    if chip.family == "cdna1" or not name.startswith("v_dot"):
        yield Shadow("matrix source", vectors, 2)
    if chip.is_cdna3_or_later:
        yield Shadow("vector source", scalars, 2)
        yield from (Shadow("lane access", vectors, 1), Shadow("lane access", mask, 4))
        if is_transcendental(operation):
            yield Shadow("forwarded source", vectors, 1)
        selects_part = modifiers.get("dst_sel", "DWORD") != "DWORD"
        if selects_part or (operation.keeps and any(modifiers.get("op_sel", ())[2:][-2:])):
            yield Shadow("partial source", vectors, 1)
    if chip.family == "cdna4":
        yield from (Shadow("swapped", vectors, 2), Shadow("swapped", mask, 4))


def _cdna1_matrix(operation: Operation, shape: Shape, chip: Chip) -> Iterator[Shadow]:
    result, addend = operation.writes, operation.instruction.operands[3].bits
    yield Shadow("C", result, 2, spares=_chain(operation, result, chip))
    yield Shadow("A or B", result, 4)
    yield Shadow("result read", result, shape.passes + 2)
    yield Shadow("accumulator write", result, shape.passes - 1)
    yield Shadow("accumulator write", addend, max(0, shape.passes - 3))


def _matrix(operation: Operation, shape: Shape, chip: Chip) -> Iterator[Shadow]:
    result, addend = operation.writes, operation.instruction.operands[3].bits
    kind, passes, is_cdna4 = _matrix_class(shape, chip), shape.passes, chip.family == "cdna4"
    # The wait states before the result may be: read, overwritten, read by a memory instruction,
    # and read as C by a matrix instruction of each class.
    if kind == "double":
        read, written, stored, as_c = _DOUBLE_STATES[passes]
        as_addend = (0, as_c, as_c)
    elif chip.family == "cdna2":
        read = written = stored = passes + 3
        as_addend = (passes, passes, passes + 1)
    elif kind == "single":
        read = written = stored = passes + 2
        as_addend = (0, passes, passes)
    else:
        read = written = stored = passes + (4 if is_cdna4 and passes > 2 else 3)
        as_addend = (passes + (2 if is_cdna4 else 1), read - 2, read - 2)
    yield from (Shadow("A or B", result, read), Shadow("result read", result, read))
    yield from (Shadow(role, result, written) for role in ("vector result", "memory result"))
    yield Shadow("memory source", result, stored)
    chain = _chain(operation, result, chip)
    for consumer, states in zip(_MATRIX_CLASSES, as_addend, strict=True):
        yield Shadow(f"C of {consumer}", result, states, spares=chain)
    if kind == "double" and shape.edge == 4:
        yield Shadow("C of double", result, 4)
    elif passes == 2 and chip.family != "cdna2":
        yield Shadow(f"all of C {result:x}", result, 2)
    if kind == "xdl":  # it reads C during its passes
        for role in ("vector result", "memory result"):
            yield Shadow(role, addend, passes - 1, lasts_while_in_pipe=True)
