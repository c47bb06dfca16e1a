"""The code's blocks and loops, and a forward analysis over them that also inserts instructions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from rocroller.amd.asm.mir import FLOW, Inst, Kind

K = TypeVar("K")
# What is outstanding at a point. Where paths meet, the larger number stands, so it is the worse.
State = dict[K, int]


class BasicBlock(NamedTuple):
    code: list[Inst]
    successors: list[int]  # a branch's target comes first


def blocks(code: list[Inst]) -> list[BasicBlock]:
    edges = {0, len(code)}
    for at, inst in enumerate(code):
        if inst.kind in FLOW:
            edges.add(at if inst.kind is Kind.LABEL else at + 1)
    pieces = [code[start:stop] for start, stop in itertools.pairwise(sorted(edges))]
    named = {piece[0].op: i for i, piece in enumerate(pieces) if piece[0].kind is Kind.LABEL}
    found = []
    for at, piece in enumerate(pieces):
        last = piece[-1]
        successors = [named[last.detail]] if last.kind is Kind.BRANCH else []
        if last.op not in ("s_branch", "s_endpgm"):
            successors.append(at + 1)
        found.append(BasicBlock(piece, successors))
    return found


def in_hot_loops(code: list[Inst]) -> Iterator[Inst]:
    hot = False
    for inst in code:
        if inst.kind in FLOW and inst.kind is Kind.LABEL:
            hot = bool(inst.detail)
        if hot:
            yield inst


def on_every_path(code: list[Inst], kinds: frozenset[Kind]) -> int:
    """The instructions of these kinds that no branch of the code passes over."""
    count, targets = 0, set[str]()
    for inst in code:
        if inst.kind is Kind.BRANCH:
            targets.add(inst.detail)
        elif inst.kind is Kind.LABEL:
            targets.discard(inst.op)
        count += inst.kind in kinds and not targets
    return count


def rewrite(
    code: list[Inst], transfer: Callable[[list[Inst], State[K]], tuple[list[Inst], State[K]]]
) -> list[Inst]:
    """`transfer` maps a block and the state before it to its new code and the state after. It is
    applied until nothing changes."""
    graph = blocks(code)
    before: list[State[K]] = [{} for _ in graph]
    results = [block.code for block in graph]
    waiting = set(range(len(graph)))
    while waiting:
        at = min(waiting)
        waiting.remove(at)
        results[at], after = transfer(graph[at].code, before[at])
        for successor in graph[at].successors:
            known = before[successor]
            worse = {
                key: value for key, value in after.items() if known.get(key, value - 1) < value
            }
            if worse:
                known.update(worse)
                waiting.add(successor)
    return list(itertools.chain.from_iterable(results))
