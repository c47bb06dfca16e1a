"""gfx1250's 1,024 VGPRs. An instruction names 256, and `s_set_vgpr_msb` says of which bank.

Its operand has two bits each for the first, second and third source, and then for the result.
"""

import re

from rocroller.emulator.isa.decode import Instruction

_BANK = 256
_RESULT = 3  # its place among the four fields
_TWO_RESULTS = re.compile(r"v_\w+_co_|v_div_scale")
# A buffer instruction's data takes the result's field, also in a store.
_MEMORY_RESULT = re.compile(r"buffer_|\w+(_load|_rtn|permute|swizzle)")


def _results(instruction: Instruction) -> int:
    name = instruction.name
    if name.startswith("v_"):
        return 0 if name.startswith("v_cmpx") else 2 if _TWO_RESULTS.match(name) else 1
    returns = "RETURN" in str(instruction.modifiers.get("th"))
    return 1 if returns or _MEMORY_RESULT.match(name) else 0


def in_banks(instruction: Instruction, banks: int) -> Instruction:
    """`instruction` with the full number of each VGPR. A WMMA's scales stay in the first bank."""
    if not banks:
        return instruction
    fields = [_RESULT] * _results(instruction) + [0, 1, 2]
    operands = list(instruction.operands)
    for position, (operand, field) in enumerate(zip(operands, fields, strict=False)):
        if operand.file == "v":
            bank = banks >> 2 * field & 3
            operands[position] = operand._replace(first=operand.first + _BANK * bank)
    return instruction._replace(operands=tuple(operands))


def after(instruction: Instruction, banks: int) -> int:
    """The banks that hold for the next instruction. The operand's upper byte is only a note."""
    is_set = instruction.name == "s_set_vgpr_msb"
    return int(instruction.operands[0].value) & 0xFF if is_set else banks
