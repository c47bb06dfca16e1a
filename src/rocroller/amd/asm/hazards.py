"""Inserts the wait states that the rules of `hazard_rules` ask for."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from rocroller.amd.asm import flow
from rocroller.amd.asm.hazard_rules import UNTIL_FIXED, Rule, rules_for
from rocroller.amd.asm.isa import FAMILIES
from rocroller.amd.asm.mir import NOT_ISSUED, VECTOR_ALU, Inst, Kind, Reg
from rocroller.target import Target

_MOST_NOP_STATES = 8


class _Part(NamedTuple):
    """What one kind of instruction has to do with the rules, which go by their numbers."""

    meets: list[tuple[int, Rule]]
    ends: list[int]
    starts_by_writing: dict[str, list[tuple[int, int]]]  # for each file, with the states
    starts_otherwise: list[tuple[int, Rule]]


def _part(kind: Kind, rules: tuple[Rule, ...]) -> _Part:
    part = _Part([], [], defaultdict(list), [])
    for i, rule in enumerate(rules):
        if kind in rule.second:
            part.meets.append((i, rule))
        if kind in rule.ended_by:
            part.ends.append(i)
        if kind not in rule.first:
            continue
        if rule.starts_by_writing and isinstance(rule.states, int):
            for file in rule.files:
                part.starts_by_writing[file].append((i, rule.states))
        else:
            part.starts_otherwise.append((i, rule))
    return part


_Hold = tuple[int, range]  # the time until which a rule holds some registers, and their ids
_State = flow.State[tuple[int, range]]


def _clear_at(holds: list[_Hold], registers: tuple[Reg, ...]) -> int:
    latest = 0
    for register in registers:
        start, stop = register.ids.start, register.ids.stop
        for until, ids in holds:
            if ids.start < stop and start < ids.stop and until > latest:
                latest = until
    return latest


def insert_wait_states(code: list[Inst], target: Target) -> list[Inst]:
    kinds = {inst.kind for inst in code}
    rules = rules_for(code, kinds, target)
    parts = {kind: _part(kind, rules) for kind in kinds}
    by_vectors = FAMILIES[target.family].counts_vector_states
    counted = VECTOR_ALU | {Kind.MATRIX} if by_vectors else kinds - NOT_ISSUED

    def transfer(block: list[Inst], state: _State) -> tuple[list[Inst], _State]:
        holds: list[list[_Hold]] = [[] for _ in rules]
        for (i, ids), states in state.items():
            holds[i].append((states, ids))
        out, now = [], 0
        for inst in block:
            meets, ends, starts_by_writing, starts_otherwise = parts[inst.kind]
            for i, rule in meets:
                if not holds[i]:
                    continue
                holds[i] = [hold for hold in holds[i] if hold[0] > now]
                until = _clear_at(holds[i], rule.second_operands(inst))
                if until > now and rule.fix:
                    out.append(Inst(Kind.WAIT, rule.fix, tag=inst.tag))
                    holds[i], now = [], now + 1
                while until > now and not rule.fix:
                    states = 1 if by_vectors else min(until - now, _MOST_NOP_STATES)
                    op, operands = ("v_nop", ()) if by_vectors else ("s_nop", (states - 1,))
                    out.append(Inst(Kind.WAIT, op, operands, tag=inst.tag))
                    now += states
            out.append(inst)
            if inst.kind in counted:
                now += 1
            for i in ends:
                holds[i].clear()
            for register in inst.defs:
                for i, states in starts_by_writing[register.file]:
                    holds[i].append((now + states, register.ids))
            for i, rule in starts_otherwise:
                for register in rule.first_operands(inst):
                    if register.file in rule.files:
                        states = rule.states(inst) if callable(rule.states) else rule.states
                        holds[i].append((now + states, register.ids))
        left: _State = {}
        for i, rule in enumerate(rules):
            for until, ids in holds[i]:
                if until > now:
                    states = UNTIL_FIXED if rule.fix else until - now
                    left[i, ids] = max(states, left.get((i, ids), 0))
        return out, left

    return flow.rewrite(code, transfer)
