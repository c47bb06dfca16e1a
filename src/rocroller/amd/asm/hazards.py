"""Inserts wait states where the hardware does not check a dependence itself.

Each rule names a first instruction, a second that must keep its distance, and the registers through
which they meet. The figures are those of LLVM's GCNHazardRecognizer and AMDGPUWaitSGPRHazards.
Only hazards that our instructions can cause are listed. Matrix instructions need none between them,
as an accumulator is always the same tuple under the same opcode.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rocroller.amd.asm import flow
from rocroller.amd.asm.mir import M0, Inst, Kind, Reg, new
from rocroller.dtypes import f32, f64
from rocroller.target import Target

K = Kind
_PLAIN_VALU = frozenset({K.VALU, K.PACKED, K.READ_LANE, K.ACC_READ, K.ACC_WRITE})
_VALU = _PLAIN_VALU | {K.TRANSCENDENTAL}
_VMEM = frozenset({K.LOAD, K.LOAD_TO_LDS, K.STORE, K.ATOMIC})
_MEMORY = _VMEM | {K.LDS}
_MATRIX = frozenset({K.MATRIX})
_SCALAR = frozenset({K.SALU, K.SMEM})
_UNTIL_FIXED = 1 << 30
_MOST_NOP_STATES = 8
_PASS_CYCLES = 4
_ANY_MEMORY = new("", name="memory")

Operands = Callable[[Inst], tuple[Reg, ...]]


def _written(inst: Inst) -> tuple[Reg, ...]:
    return inst.defs


def _read(inst: Inst) -> tuple[Reg, ...]:
    return inst.uses


def _touched(inst: Inst) -> tuple[Reg, ...]:
    return inst.defs + inst.uses


def _wide_data(inst: Inst) -> tuple[Reg, ...]:
    return (inst.detail,) if inst.detail and len(inst.detail) > 2 else ()


def _m0_if_written(inst: Inst) -> tuple[Reg, ...]:
    return (M0,) if M0 in inst.defs else ()


def _memory(inst: Inst) -> tuple[Reg, ...]:
    return (_ANY_MEMORY,)


@dataclass(frozen=True)
class Rule:
    """`second` must come `states` after `first`, or after `fix`, or after one of `ended_by`."""

    first: frozenset[Kind]
    files: tuple[str, ...]
    second: frozenset[Kind]
    states: int | Callable[[Inst], int] = _UNTIL_FIXED
    first_operands: Operands = _written
    second_operands: Operands = _read
    fix: str = ""
    ended_by: frozenset[Kind] = frozenset()


def _only(*kinds: Kind) -> frozenset[Kind]:
    return frozenset(kinds)


def _result_latency(extra: int, f32_extra: int, f64_states: int) -> Callable[[Inst], int]:
    """States until a matrix result may be touched: the instruction's passes, and so many more."""

    def states(inst: Inst) -> int:
        if inst.detail.a is f64:
            return f64_states
        return inst.detail.cycles // _PASS_CYCLES + (f32_extra if inst.detail.a is f32 else extra)

    return states


def _matrix_rules(extra: int, f32_extra: int, f64_states: int) -> tuple[Rule, ...]:
    until_valu = _result_latency(extra, f32_extra, f64_states)
    until_memory = _result_latency(extra, f32_extra, f64_states=18)
    return (
        Rule(_VALU, ("v", "a"), _MATRIX, 2),
        Rule(_MATRIX, ("v", "a"), _VALU, until_valu, second_operands=_touched),
        Rule(_MATRIX, ("v", "a"), _MEMORY, until_memory, second_operands=_touched),
    )


def _gfx9_rules(store_states: int) -> tuple[Rule, ...]:
    return (
        Rule(_VALU, ("s",), _VMEM, 5),
        Rule(_only(K.STORE), ("v", "a"), _VALU | _MATRIX, store_states, _wide_data, _written),
        # The manuals of CDNA3 and CDNA4 do not ask this of buffer loads, but LLVM does.
        Rule(_only(K.SALU), ("",), _only(K.LOAD_TO_LDS), 1, _m0_if_written),
    )


_GFX94X = (
    *_gfx9_rules(store_states=2),
    Rule(_VALU, ("s",), _VALU, 2),
    Rule(_VALU, ("v",), _only(K.READ_LANE), 1),
    Rule(_only(K.TRANSCENDENTAL), ("v",), _PLAIN_VALU, 1),
    Rule(_only(K.PACKED), ("v",), _VALU, 1, second_operands=_touched),
)
RULES: dict[str, tuple[Rule, ...]] = {
    "cdna1": (
        *_gfx9_rules(store_states=1),
        Rule(_VALU, ("v",), _only(K.MATRIX, K.ACC_WRITE), 2),
        Rule(_only(K.ACC_WRITE), ("a",), _MATRIX, 1),
        Rule(_only(K.ACC_WRITE), ("a",), _only(K.ACC_READ), 3),
        Rule(_MATRIX, ("a",), _only(K.ACC_READ), _result_latency(2, 2, 0)),
        Rule(
            _MATRIX,
            ("a",),
            _only(K.ACC_WRITE),
            _result_latency(-1, -1, 0),
            second_operands=_written,
        ),
        Rule(_VALU, ("v",), _MEMORY, lambda inst: 2 if inst.kind is K.ACC_READ else 0),
    ),
    "cdna2": (
        *_gfx9_rules(store_states=1),
        *_matrix_rules(extra=3, f32_extra=3, f64_states=11),
    ),
    "cdna3": (*_GFX94X, *_matrix_rules(extra=3, f32_extra=2, f64_states=11)),
    "cdna4": (*_GFX94X, *_matrix_rules(extra=4, f32_extra=2, f64_states=19)),
    "rdna1": (
        Rule(
            _MEMORY,
            ("s",),
            _SCALAR,
            first_operands=_read,
            second_operands=_written,
            fix="s_waitcnt_depctr 0xffe3",
            ended_by=_VALU,
        ),
        Rule(
            _only(K.SMEM),
            ("s",),
            _VALU,
            first_operands=_read,
            second_operands=_written,
            fix="s_mov_b32 null, 0",
            ended_by=_only(K.SALU),
        ),
    ),
    "rdna2": (),
    "rdna3": (
        Rule(
            _only(K.TRANSCENDENTAL), ("v",), _VALU, fix="s_waitcnt_depctr 0xfff", ended_by=_MEMORY
        ),
    ),
    "rdna4": (),
}


def _no_overwriting_in_a_run(kinds: frozenset[Kind]) -> Rule:
    return Rule(
        kinds,
        ("v", "s"),
        kinds,
        first_operands=_read,
        second_operands=_written,
        fix="s_nop 0",
        ended_by=frozenset(Kind) - kinds - {K.LABEL, K.COMMENT},
    )


# With XNACK a run of memory instructions may be replayed, so it must not overwrite its own inputs:
# neither the registers that it reads, nor memory that it may have loaded from.
_REPLAY = (
    _no_overwriting_in_a_run(_VMEM),
    _no_overwriting_in_a_run(_only(K.SMEM)),
    replace(
        _no_overwriting_in_a_run(_VMEM),
        first=_only(K.LOAD, K.ATOMIC),
        second=_VMEM - {K.LOAD},
        files=("",),
        first_operands=_memory,
        second_operands=_memory,
    ),
)


def _scalar_forwarding(code: list[Inst]) -> tuple[Rule, ...]:
    """RDNA4 may not forward a write to a pair of SGPRs that the VALU has read."""
    read = (register for inst in code if inst.kind in _VALU for register in inst.uses)
    pairs = {unit // 2 for register in read if register.file == "s" for unit in register.units}

    def written(inst: Inst) -> tuple[Reg, ...]:
        return tuple(its for its in inst.defs if any(unit // 2 in pairs for unit in its.units))

    return (
        Rule(
            _only(K.SALU), ("s",), _VALU | {K.SALU}, first_operands=written, fix="s_wait_alu 0xfffe"
        ),
        Rule(_VALU, ("s",), _VALU, first_operands=written, fix="s_wait_alu 0xf1ff"),
    )


_RULES_FROM_CODE = {"rdna4": _scalar_forwarding}


def _rules_for(code: list[Inst], target: Target) -> tuple[Rule, ...]:
    rules = RULES[target.family]
    if derive := _RULES_FROM_CODE.get(target.family):
        rules += derive(code)
    return rules + (_REPLAY if "xnack" in target.optional_features else ())


def insert_wait_states(code: list[Inst], target: Target) -> list[Inst]:
    rules = _rules_for(code, target)
    numbered = list(enumerate(rules))
    starts = {kind: [(i, rule) for i, rule in numbered if kind in rule.first] for kind in Kind}
    meets = {kind: [(i, rule) for i, rule in numbered if kind in rule.second] for kind in Kind}
    ends = {kind: [i for i, rule in numbered if kind in rule.ended_by] for kind in Kind}

    def transfer(
        block: list[Inst], state: flow.State[tuple[int, int]]
    ) -> tuple[list[Inst], flow.State[tuple[int, int]]]:
        clear_at: list[dict[int, int]] = [{} for _ in rules]  # when each unit is safe, by rule
        latest = [0] * len(rules)
        for (i, unit), states in state.items():
            clear_at[i][unit], latest[i] = states, max(latest[i], states)
        out, now = [], 0
        for inst in block:
            kind = inst.kind
            for i, rule in meets[kind]:
                if latest[i] <= now:
                    continue
                times = clear_at[i]
                until = max(
                    [times.get(unit, 0) for r in rule.second_operands(inst) for unit in r.units],
                    default=0,
                )
                if until > now and rule.fix:
                    out.append(Inst(Kind.WAIT, rule.fix, tag=inst.tag))
                    clear_at[i], latest[i], now = {}, 0, now + 1
                while until > now and not rule.fix:
                    states = min(until - now, _MOST_NOP_STATES)
                    out.append(Inst(Kind.WAIT, "s_nop", (states - 1,), tag=inst.tag))
                    now += states
            out.append(inst)
            now += kind not in (Kind.LABEL, Kind.COMMENT)
            for i in ends[kind]:
                if latest[i]:
                    clear_at[i], latest[i] = {}, 0
            for i, rule in starts[kind]:
                for register in rule.first_operands(inst):
                    if register.file in rule.files:
                        until = now + (rule.states(inst) if callable(rule.states) else rule.states)
                        latest[i], times = max(latest[i], until), clear_at[i]
                        for unit in register.units:
                            times[unit] = until
        left = {
            (i, unit): _UNTIL_FIXED if rules[i].fix else until - now
            for i, times in enumerate(clear_at)
            for unit, until in times.items()
            if until > now
        }
        return out, left

    return flow.rewrite(code, transfer)
