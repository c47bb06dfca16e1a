"""Runs a forward analysis that also inserts instructions, to a fixed point."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from rocroller.amd.asm.mir import Inst, Kind

K = TypeVar("K")
# What is outstanding at a point. Where paths meet, the larger number stands, so it is the worse.
State = dict[K, int]


def rewrite(
    code: list[Inst], transfer: Callable[[list[Inst], State[K]], tuple[list[Inst], State[K]]]
) -> list[Inst]:
    """`transfer` maps a block and the state before it to its new code and the state after."""
    blocks: list[list[Inst]] = [[]]
    for inst in code:
        if inst.kind is Kind.LABEL and blocks[-1]:
            blocks.append([])
        blocks[-1].append(inst)
        if inst.kind is Kind.BRANCH:
            blocks.append([])
    named = {block[0].op: i for i, block in enumerate(blocks) if block[0].kind is Kind.LABEL}
    before: list[State[K]] = [{} for _ in blocks]
    results = list(blocks)
    waiting = set(range(len(blocks)))
    while waiting:
        at = min(waiting)
        waiting.remove(at)
        results[at], after = transfer(blocks[at], before[at])
        last = blocks[at][-1]
        successors = [named[last.detail]] if last.kind is Kind.BRANCH else []
        if last.op not in ("s_branch", "s_endpgm"):
            successors.append(at + 1)
        for successor in successors:
            known = before[successor]
            worse = {
                key: value for key, value in after.items() if known.get(key, value - 1) < value
            }
            if worse:
                known.update(worse)
                waiting.add(successor)
    return [inst for block in results for inst in block]
