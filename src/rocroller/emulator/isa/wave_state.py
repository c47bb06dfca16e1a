"""Instructions that tell a wave the time, or where it runs. The answers are made up, but fit."""

import numpy as np

from rocroller.emulator.isa.decode import Instruction, Operation, Unit
from rocroller.emulator.isa.operands import writer
from rocroller.emulator.isa.registers import Array, RegisterFile

_CYCLES_PER_INSTRUCTION = 4
_XCDS = 8  # to which an MI300X or an MI355X deals workgroups in turn

# Each instruction, and the kind of memory operation that it counts as.
READS = {
    **dict.fromkeys(["s_memtime", "s_memrealtime"], "scalar"),
    **dict.fromkeys(["s_sendmsg_rtn_b32", "s_sendmsg_rtn_b64"], "scalar"),
    "s_getreg_b32": "",
}
_CLOCKS = {  # and the bit of the count of cycles at which each starts
    **dict.fromkeys(["s_memtime", "s_memrealtime", "MSG_RTN_GET_REALTIME"], 0),
    **dict.fromkeys(["SHADER_CYCLES", "SHADER_CYCLES_LO"], 0),
    "SHADER_CYCLES_HI": 32,
}


def _source(instruction: Instruction) -> list[str]:
    """What is read, then the first bit and the width if they are given."""
    modifiers = instruction.modifiers
    named = modifiers.get("hwreg") or modifiers.get("sendmsg") or instruction.name
    return str(named).removeprefix("HW_REG_").removeprefix("WAVE_").split(",")


def build(instruction: Instruction) -> Operation | None:
    """None for any other instruction. The machine carries these out itself, by `read`."""
    if instruction.name not in READS or _source(instruction)[0] not in (*_CLOCKS, "XCC_ID"):
        return None
    return Operation(instruction, Unit.SCALAR, writes=instruction.operands[0].bits)


def read(instruction: Instruction, r: RegisterFile, steps: int, workgroups: Array) -> None:
    """Every clock follows the `steps` that the waves have made."""
    (name, *field), (target,) = _source(instruction), instruction.operands
    values = workgroups % _XCDS
    if name in _CLOCKS:
        values = np.full_like(workgroups, steps * _CYCLES_PER_INSTRUCTION >> _CLOCKS[name])
    if field:
        values = (values >> int(field[0])) % (1 << int(field[1]))
    writer(target, f"u{32 * target.count}")(r, values[:, None], None)
