"""A branch reaches 128 KiB. One that must go farther hops through others on its way."""

from __future__ import annotations

import itertools

from rocroller.amd.asm.mir import Inst, Kind, branch

REACH = 7500  # instructions, of at most 16 bytes
HOP = REACH - 500  # short of the limit, so that other hops can land in between


def within_reach(code: list[Inst]) -> list[Inst]:
    code = list(code)
    for number in itertools.count():
        labels = {inst.op: at for at, inst in enumerate(code) if inst.kind is Kind.LABEL}
        branches = (at for at, inst in enumerate(code) if inst.kind is Kind.BRANCH)
        at = next((at for at in branches if abs(labels[code[at].detail] - at) > REACH), None)
        if at is None:
            break
        far, hop, over = code[at], f".Lhop{number}", f".Lhop{number}_end"
        code[at] = branch(far.op, hop)
        place = at + HOP * (1 if labels[far.detail] > at else -1)
        code[place:place] = [
            branch("s_branch", over),
            Inst(Kind.LABEL, hop),
            branch("s_branch", far.detail),
            Inst(Kind.LABEL, over),
        ]
    return code
