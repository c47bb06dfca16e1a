"""Reaches the VGPRs over 255. An instruction names 256, and `s_set_vgpr_msb` says of which bank.

Its operand has two bits each for the first, second and third source, and then for the result. Every
block starts and ends with all four at 0, as LLVM's do.
"""

from __future__ import annotations

from rocroller.amd.asm.mir import FLOW, Inst, Kind, Reg
from rocroller.target.record import BANK_REGISTERS

_RESULT_FIRST = (3, 0, 1, 2)  # a buffer store's data counts as a result too
_SOURCES_ONLY = (0, 1, 2)
_FIRST_BANK = dict.fromkeys(range(4), 0)


def select_banks(code: list[Inst]) -> list[Inst]:
    """One switch serves as many instructions as agree on the fields that they use."""
    switches: dict[int, dict[int, int]] = {}
    banks = dict(_FIRST_BANK)
    for at, inst in enumerate(code):
        needed = _FIRST_BANK if inst.kind in FLOW else _banks(inst)
        if any(banks.get(field, bank) != bank for field, bank in needed.items()):
            banks = switches[at] = {}
        banks.update(needed)
    out, before = [], 0
    for at, inst in enumerate(code):
        if at in switches:
            value = sum(bank << 2 * field for field, bank in switches[at].items())
            # The upper byte notes the value that is replaced, as in LLVM's code.
            out.append(Inst(Kind.WAIT, "s_set_vgpr_msb", (before << 8 | value,), tag=inst.tag))
            before = value
        out.append(inst)
    return out


def _banks(inst: Inst) -> dict[int, int]:
    """A matrix instruction's scales have no field, and so lie in the first bank."""
    writes_lds = inst.kind is Kind.LDS and not inst.defs[0].file
    fields = zip(_SOURCES_ONLY if writes_lds else _RESULT_FIRST, inst.operands, strict=False)
    return {
        field: operand.ids.start // BANK_REGISTERS
        for field, operand in fields
        if isinstance(operand, Reg) and operand.file == "v"
    }
