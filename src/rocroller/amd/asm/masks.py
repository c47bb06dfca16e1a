"""Sets EXEC around asynchronous loads, once no other instruction can come between."""

from __future__ import annotations

import itertools

from rocroller.amd.asm.mir import EXEC, Inst, Kind, Reg


def under_their_masks(code: list[Inst]) -> list[Inst]:
    """Such a load's last use is its mask. Neighbours with one mask share the setting."""
    out: list[Inst] = []
    for mask, run in itertools.groupby(code, _mask):
        if mask is None:
            out += run
            continue
        out.append(Inst(Kind.SALU, "s_mov_b32", ("exec_lo", mask), (EXEC,), (mask,)))
        out += run
        out.append(Inst(Kind.SALU, "s_mov_b32", ("exec_lo", -1), (EXEC,)))
    return out


def _mask(inst: Inst) -> Reg | None:
    return inst.uses[-1] if inst.kind is Kind.ASYNC_LOAD else None
