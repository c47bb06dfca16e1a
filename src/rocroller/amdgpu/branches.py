"""A branch reaches 128 KiB. One that must go farther hops through others on its way."""

from __future__ import annotations

import itertools

from rocroller.amdgpu.mir import Inst, Kind

REACH = 7500  # instructions, of at most 16 bytes


def within_reach(code: list[Inst]) -> list[Inst]:
    code = list(code)
    for number in itertools.count():
        labels = {inst.op: at for at, inst in enumerate(code) if inst.kind is Kind.LABEL}
        branches = (at for at, inst in enumerate(code) if inst.kind is Kind.BRANCH)
        at = next((at for at in branches if abs(labels[code[at].detail] - at) > REACH), None)
        if at is None:
            break
        far, hop, over = code[at], f".Lhop{number}", f".Lhop{number}_end"
        code[at] = _branch(far.op, hop)
        # Short of the limit, so that other hops can land in between.
        place = at + (REACH - 500) * (1 if labels[far.detail] > at else -1)
        code[place:place] = [
            _branch("s_branch", over),
            Inst(Kind.LABEL, hop),
            _branch("s_branch", far.detail),
            Inst(Kind.LABEL, over),
        ]
    return code


def _branch(op: str, label: str) -> Inst:
    return Inst(Kind.BRANCH, op, (label,), detail=label)
