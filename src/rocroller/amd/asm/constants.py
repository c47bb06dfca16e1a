"""Makes constants again near their uses, for code whose constants overflow the SGPRs.

Selection keeps each constant in SGPRs from its first use to its last. That is free, until a few
polynomials in f64 ask for more SGPRs than there are.
"""

from __future__ import annotations

from rocroller.amd.asm.mir import Inst, Kind, Reg, Var

_KEPT = 4  # a vector's elements take a step of a recipe together, so few are in use at a time


def near_their_uses(code: list[Inst]) -> list[Inst]:
    makers = _makers(code)
    result: list[Inst] = []
    copies: dict[Var, Var] = {}  # the latest used comes last
    for inst in code:
        if inst.kind in (Kind.LABEL, Kind.BRANCH):
            copies.clear()
        if inst.defs and inst.defs[0].var in makers:
            continue
        renames: dict[Reg, Reg] = {}
        for var in dict.fromkeys(register.var for register in inst.uses if register.var in makers):
            is_held = var in copies
            copy = copies[var] = copies.pop(var) if is_held else Var(var.file, var.size)
            renames |= {register: copy.slice(*place) for place, register in var.slices.items()}
            if not is_held:
                for maker in makers[var]:
                    result.append(maker.renamed(renames))
                    result[-1].tag = inst.tag
        result.append(inst.renamed(renames) if renames else inst)
        while len(copies) > _KEPT:
            del copies[next(iter(copies))]
    return result


def _makers(code: list[Inst]) -> dict[Var, list[Inst]]:
    """The moves that make each constant."""
    writers: dict[Var, list[Inst]] = {}
    for inst in code:
        for register in inst.defs:
            if register.var.shared and register.var.fixed is None:
                writers.setdefault(register.var, []).append(inst)
    return {
        var: its
        for var, its in writers.items()
        if all(inst.op == "s_mov_b32" and isinstance(inst.operands[1], int) for inst in its)
    }
