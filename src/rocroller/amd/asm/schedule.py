"""Orders the instructions of a hot loop, between each two of its labels and branches.

Each step of the loop is a queue of instructions that keeps its own order. A list scheduler merges
the queues, and a rule picks among the heads whose dependences are met. The default rule fixes the
order of the matrix instructions, and slips the others into their shadow as they fall due.
"""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from functools import partial

from rocroller import settings
from rocroller.amd.asm.mir import FLOW, FROM_MEMORY, M0, Inst, Kind

ISSUE_CYCLES = 4
_BOUNDARIES = FLOW | {Kind.COMMENT, Kind.PRIORITY}
_SLOW = (Kind.LOAD, Kind.LDS)
# Naming an Enum's member is slow.
_MATRIX, _LOAD_TO_LDS, _BARRIER = Kind.MATRIX, Kind.LOAD_TO_LDS, Kind.BARRIER

_Key = tuple[float, ...]


def schedule(code: list[Inst], rule: str, least_shadow: int = 1) -> list[Inst]:
    ordered: list[Inst] = []
    block: list[Inst] = []
    hot = False
    for inst in code:
        if hot and inst.kind not in _BOUNDARIES:
            block.append(inst)
            continue
        if block:
            ordered += _Scheduler(block, least_shadow).run(RULES[rule])
            block = []
        ordered.append(inst)
        if inst.kind in FLOW and inst.kind is Kind.LABEL:
            hot = bool(inst.detail)
    return ordered


class _Scheduler:
    """Instructions go by their index in `block`. The `shadow` is how many others fit between two
    matrix instructions. Of the ready ones, a rule takes the one with the least key."""

    def __init__(self, block: list[Inst], least_shadow: int) -> None:
        self.block = block
        self.needs = dependences(block)
        self.is_matrix = [inst.kind is _MATRIX for inst in block]
        self.order: list[int] = []
        queues: dict[Hashable, deque[int]] = defaultdict(deque)
        for i, inst in enumerate(block):
            queues[inst.tag and inst.tag.step, self.is_matrix[i]].append(i)
        self.queues = list(queues.values())
        self.queue_of = {i: q for q, queue in enumerate(self.queues) for i in queue}
        self.deadline = [inst.tag.deadline if inst.tag else 0 for inst in block]
        for i in reversed(range(len(block))):
            for earlier in self.needs[i]:
                if self.deadline[earlier] > self.deadline[i]:
                    self.deadline[earlier] = self.deadline[i]
        self._keep_loads_before_barriers()
        matrix = [inst for inst in block if inst.kind is _MATRIX]
        # One slot of each shadow is kept for a wait, unless the others would then not fit.
        slots = matrix[0].detail.cycles // ISSUE_CYCLES - 2 if matrix else 0
        self.shadow = max(
            slots, 2 * (len(block) - len(matrix)) // max(len(matrix), 1), least_shadow
        )
        self.pace = 1 / max(len(matrix), 1)
        self.since_matrix = self.shadow  # the branch has used up the last one
        if matrix and block[0].kind is Kind.LOAD:  # loads that lead a trip keep their lead
            self.since_matrix -= block.index(matrix[0])
        self.random = random.Random(settings.get("random_seed") or 0)

    def _keep_loads_before_barriers(self) -> None:
        """A barrier waits for memory, so the loads that are due before it must be on their way."""
        loads: list[int] = []
        for i, inst in enumerate(self.block):
            if inst.kind in FROM_MEMORY:
                loads.append(i)
            elif inst.kind is _BARRIER:
                self.needs[i].update(x for x in loads if self.deadline[x] <= self.deadline[i])

    def run(self, rule: Callable[[_Scheduler, int], _Key]) -> list[Inst]:
        unmet = [len(needs) for needs in self.needs]
        dependents: list[list[int]] = [[] for _ in self.block]
        for i, needs in enumerate(self.needs):
            for earlier in needs:
                dependents[earlier].append(i)
        key = partial(rule, self)
        for _ in self.block:
            ready = [queue[0] for queue in self.queues if queue and not unmet[queue[0]]]
            best = ready[0] if len(ready) == 1 else min(ready, key=key)
            self.queues[self.queue_of[best]].popleft()
            for later in dependents[best]:
                unmet[later] -= 1
            self.order.append(best)
            self.since_matrix = 0 if self.is_matrix[best] else self.since_matrix + 1
        return [self.block[i] for i in self.order]

    def stalls(self, i: int) -> bool:
        """Whether issuing now would cost wait states, or wait for a load that has just begun."""
        inst, needs, recent = self.block[i], self.needs[i], self.order[-2:]
        if inst.kind is _LOAD_TO_LDS and recent and self.block[recent[-1]].kind is Kind.LOAD:
            return True
        for earlier in recent:
            if earlier in needs:
                source = self.block[earlier]
                if source.kind in _SLOW and source.defs[0] in inst.uses:
                    return True
                if source.kind is Kind.VALU and self.is_matrix[i]:
                    return True
                if source.kind is inst.kind is _BARRIER:  # a signal, and its wait
                    return True
                if M0 in source.defs and earlier == recent[-1]:
                    return True
        return False

    def turns_since_last(self, i: int) -> int:
        last = self.queue_of[self.order[-1]] if self.order else -1
        return (self.queue_of[i] - last - 1) % len(self.queues)


def _priority(state: _Scheduler, i: int) -> _Key:
    """By time, but the matrix pipe is fed before its shadow runs out."""
    stalls, is_matrix = state.stalls(i), state.is_matrix[i]
    starved = is_matrix and not stalls and state.since_matrix >= state.shadow
    delay = 2 * state.pace if stalls else 0
    return not starved, state.deadline[i] + delay, is_matrix, i


def _cooperative(state: _Scheduler, i: int) -> _Key:
    pipe_busy = state.is_matrix[i] and state.since_matrix < state.shadow
    return pipe_busy or state.stalls(i), (state.turns_since_last(i) + 1) % len(state.queues)


RULES: dict[str, Callable[[_Scheduler, int], _Key]] = {
    "Priority": _priority,
    "Sequential": lambda state, i: (i,),
    "RoundRobin": lambda state, i: (state.turns_since_last(i),),
    "Cooperative": _cooperative,
    "Random": lambda state, i: (state.random.random(),),
}


def dependences(block: list[Inst]) -> list[set[int]]:
    """For each instruction, the earlier ones that must stay before it."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    found = []
    last_matrix = None
    for i, inst in enumerate(block):
        needs: set[int | None] = set()
        for register in inst.uses:
            if register not in inst.defs:  # or else it is ordered as a writer
                for id_ in register.ids:
                    needs.add(writer.get(id_))
                    readers[id_].append(i)
        for register in inst.defs:
            for id_ in register.ids:
                needs.add(writer.get(id_))
                writer[id_] = i
                if id_ in readers:
                    needs.update(readers.pop(id_))
        if inst.kind is _MATRIX:
            needs.add(last_matrix)
            last_matrix = i
        found.append({n for n in needs if n is not None and n != i})
    return found
