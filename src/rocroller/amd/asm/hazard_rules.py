"""The dependences that each family's hardware does not check itself.

Each rule names a first instruction, a second that must keep its distance, and the registers through
which they meet. The figures are those of LLVM's GCNHazardRecognizer and AMDGPUWaitSGPRHazards.
Only hazards that our instructions can cause are listed. A rule that few kernels need is made from
the code, so that the others do not pay for it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

from rocroller.amd.asm.mir import EXEC, M0, NOT_ISSUED, VECTOR_ALU, Inst, Kind, Reg, new
from rocroller.dtypes import f32, f64, i8
from rocroller.target import Target

K = Kind
_LANE_MOVES = frozenset({K.DPP, K.PERMLANE})
_VALU = VECTOR_ALU
_PLAIN_VALU = _VALU - {K.TRANSCENDENTAL}
_VMEM = frozenset({K.LOAD, K.LOAD_TO_LDS, K.STORE, K.ATOMIC})
_MEMORY = _VMEM | {K.LDS}
_MATRIX = frozenset({K.MATRIX})
_SCALAR = frozenset({K.SALU, K.SMEM})
UNTIL_FIXED = 1 << 30
_PASS_CYCLES = 4
_ANY_MEMORY, _F64_PIPE = new("", name="memory"), new("", name="f64 pipe")

Operands = Callable[[Inst], tuple[Reg, ...]]
States = Callable[[Inst], int]


_written: Operands = attrgetter("defs")
_read: Operands = attrgetter("uses")


def _touched(inst: Inst) -> tuple[Reg, ...]:
    return inst.defs + inst.uses


def _read_or_kept(inst: Inst) -> tuple[Reg, ...]:
    """A move between lanes also reads its destination, for the lanes that it may skip."""
    return inst.defs + inst.uses if inst.kind in _LANE_MOVES else inst.uses


def _factors(inst: Inst) -> tuple[Reg, ...]:
    """A matrix instruction's A and B, and their scales."""
    return inst.operands[1:3] + inst.operands[4:]


def _separate_addend(inst: Inst) -> tuple[Reg, ...]:
    result, addend = inst.operands[0], inst.operands[3]
    return (addend,) if addend is not result and isinstance(addend, Reg) else ()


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
    states: int | States = UNTIL_FIXED
    first_operands: Operands = _written
    second_operands: Operands = _read
    fix: str = ""
    ended_by: frozenset[Kind] = frozenset()

    @property
    def starts_by_writing(self) -> bool:
        return self.first_operands is _written


def _only(*kinds: Kind) -> frozenset[Kind]:
    return frozenset(kinds)


def _passes(extra: int, f32_extra: int, f64_states: int) -> States:
    """A matrix instruction's passes, and so many more states."""

    def states(inst: Inst) -> int:
        if inst.detail.a is f64:
            return f64_states
        return inst.detail.cycles // _PASS_CYCLES + (f32_extra if inst.detail.a is f32 else extra)

    return states


def _matrix_rules(extra: int, f32_extra: int, f64_states: int) -> tuple[Rule, ...]:
    until_valu = _passes(extra, f32_extra, f64_states)
    until_memory = _passes(extra, f32_extra, f64_states=18)
    return (
        Rule(_VALU, ("v", "a"), _MATRIX, 2),
        Rule(_MATRIX, ("v", "a"), _VALU, until_valu, second_operands=_touched),
        Rule(_MATRIX, ("v", "a"), _MEMORY, until_memory, second_operands=_touched),
        Rule(_MATRIX, ("v", "a"), _MATRIX, until_valu, second_operands=_factors),
        Rule(_MATRIX, ("v", "a"), _VALU | _MEMORY, _passes(-1, -1, 0), _separate_addend, _written),
    )


def _gfx9_rules(store_states: int) -> tuple[Rule, ...]:
    return (
        Rule(_VALU, ("s",), _VMEM, 5),
        Rule(_only(K.STORE), ("v", "a"), _VALU | _MATRIX, store_states, _wide_data, _written),
        Rule(_VALU | _MEMORY, ("v",), _only(K.DPP), 2, second_operands=_touched),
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
_WMMA_RESULT_AS_FACTOR = Rule(
    _MATRIX, ("v",), _MATRIX, second_operands=_factors, fix="v_nop", ended_by=_VALU | _MATRIX
)


def _beside_wmma(extra: int) -> States:
    """Vector instructions that run while a WMMA does. These are LLVM 22's figures, which its later
    releases lower for some."""

    def states(inst: Inst) -> int:
        row = inst.detail
        is_slow = row.a is i8 or (row.scaled and 8 in (row.a.bits, row.b.bits))
        return extra + (0 if row.a is f32 else 8 if is_slow else 4)

    return states


RULES: dict[str, tuple[Rule, ...]] = {
    "cdna1": (
        *_gfx9_rules(store_states=1),
        Rule(_VALU, ("v",), _only(K.MATRIX, K.ACC_WRITE), 2),
        Rule(_only(K.ACC_WRITE), ("a",), _MATRIX, 1),
        Rule(_only(K.ACC_WRITE), ("a",), _MATRIX, 3, second_operands=_factors),
        Rule(_only(K.ACC_WRITE), ("a",), _only(K.ACC_READ, K.ACC_WRITE), 3, _written, _touched),
        Rule(_MATRIX, ("a",), _MATRIX, 4, second_operands=_factors),
        Rule(_MATRIX, ("a",), _only(K.ACC_READ), _passes(2, 2, 0)),
        Rule(_MATRIX, ("a",), _only(K.ACC_WRITE), _passes(-1, -1, 0), _written, _written),
        Rule(_MATRIX, ("a",), _only(K.ACC_WRITE), _passes(-3, -3, 0), _separate_addend, _written),
        Rule(_VALU, ("v",), _MEMORY, lambda inst: 2 if inst.kind is K.ACC_READ else 0),
    ),
    "cdna2": (
        *_gfx9_rules(store_states=1),
        *_matrix_rules(extra=3, f32_extra=3, f64_states=11),
    ),
    "cdna3": (*_GFX94X, *_matrix_rules(extra=3, f32_extra=2, f64_states=11)),
    "cdna4": (
        *_GFX94X,
        *_matrix_rules(extra=4, f32_extra=2, f64_states=19),
        Rule(_VALU, ("v",), _only(K.PERMLANE), 2),
    ),
    "rdna1": (
        Rule(
            _MEMORY,
            ("s", ""),
            _SCALAR,
            first_operands=lambda inst: (*inst.uses, EXEC),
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
            _only(K.TRANSCENDENTAL),
            ("v",),
            _VALU | _MATRIX,
            second_operands=_read_or_kept,
            fix="s_waitcnt_depctr 0xfff",
            ended_by=_MEMORY,
        ),
        _WMMA_RESULT_AS_FACTOR,
    ),
    "rdna4": (_WMMA_RESULT_AS_FACTOR,),
    "gfx125x": (
        Rule(_MATRIX, ("v",), _VALU, _beside_wmma(0), second_operands=_touched),
        Rule(_MATRIX, ("v",), _VALU, _beside_wmma(0), _factors, _written),
        # LLVM lacks this rule, and is reported to miscompile for want of it.
        Rule(_MATRIX, ("v",), _VALU, _beside_wmma(0), _separate_addend, _written),
        Rule(_MATRIX, ("v",), _MATRIX, _beside_wmma(1), second_operands=_factors),
        Rule(_only(K.TRANSCENDENTAL), ("v",), _PLAIN_VALU | _MATRIX, 1, _written, _read_or_kept),
        Rule(_only(K.TRANSCENDENTAL), ("v",), _PLAIN_VALU | _MATRIX, 1, _read, _written),
    ),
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
    pairs = {id_ // 2 for register in read if register.file == "s" for id_ in register.ids}

    def written(inst: Inst) -> tuple[Reg, ...]:
        return tuple(its for its in inst.defs if any(id_ // 2 in pairs for id_ in its.ids))

    return (
        Rule(
            _only(K.SALU), ("s",), _VALU | {K.SALU}, first_operands=written, fix="s_wait_alu 0xfffe"
        ),
        Rule(_VALU, ("s",), _VALU, first_operands=written, fix="s_wait_alu 0xf1ff"),
    )


def _broken_chains(code: list[Inst], states: int | States, by_opcode: bool) -> tuple[Rule, ...]:
    """A result is forwarded as C only along a chain: to the very same registers and, if
    `by_opcode`, the same instruction. Any other C that overlaps it waits."""

    def chain(inst: Inst, operand: int) -> tuple[range, str]:
        row = inst.detail
        return inst.operands[operand].ids, row.mnemonic + row.modifiers if by_opcode else ""

    products = [inst for inst in code if inst.kind in _MATRIX]
    marks = {key: new("") for key in {chain(inst, 0) for inst in products}}
    writers = defaultdict(list)
    for key in marks:
        for id_ in key[0]:
            writers[id_].append(key)
    addends = {inst: chain(inst, 3) for inst in products if isinstance(inst.operands[3], Reg)}
    rivals = {
        own: tuple({marks[key] for id_ in own[0] for key in writers[id_] if key != own})
        for own in set(addends.values())
    }

    def mark(inst: Inst) -> tuple[Reg, ...]:
        return (marks[chain(inst, 0)],)

    def awaited(inst: Inst) -> tuple[Reg, ...]:
        return rivals[addends[inst]] if inst in addends else ()

    return (Rule(_MATRIX, ("",), _MATRIX, states, mark, awaited),) if any(rivals.values()) else ()


def _is_f64_product(inst: Inst) -> bool:
    return inst.kind is K.MATRIX and inst.detail.a is f64


def _f64_fma_after_product(code: list[Inst]) -> tuple[Rule, ...]:
    """They share the f64 pipe, whatever their registers."""

    def pipe(inst: Inst) -> tuple[Reg, ...]:
        return (_F64_PIPE,) if inst.op == "v_fma_f64" or _is_f64_product(inst) else ()

    has_fma = "v_fma_f64" in {inst.op for inst in code}
    return (Rule(_MATRIX, ("",), _VALU, 2, pipe, pipe),) if has_fma else ()


def _is_agpr_move(inst: Inst) -> bool:
    return inst.kind in (K.ACC_READ, K.ACC_WRITE)


def _access_across(code: list[Inst], between: Callable[[Inst], bool]) -> tuple[Rule, ...]:
    """Memory awaits the VALU by itself, unless one instruction of a certain kind lies between."""
    issued = [inst for inst in code if inst.kind not in NOT_ISSUED]
    ahead = {inst for inst, following in itertools.pairwise(issued) if between(following)}

    def written(inst: Inst) -> tuple[Reg, ...]:
        return inst.defs if inst in ahead else ()

    return (Rule(_VALU, ("v", "a"), _MEMORY, 2, written),) if ahead else ()


_RULES_FROM_CODE: dict[str, tuple[Callable[[list[Inst]], tuple[Rule, ...]], ...]] = {
    "cdna1": (
        partial(_broken_chains, states=2, by_opcode=False),
        partial(_access_across, between=_is_agpr_move),
    ),
    "cdna2": (
        partial(_broken_chains, states=_passes(1, 1, 9), by_opcode=False),
        _f64_fma_after_product,
        partial(_access_across, between=_is_f64_product),
    ),
    "cdna3": (
        partial(_broken_chains, states=_passes(1, 0, 9), by_opcode=True),
        _f64_fma_after_product,
    ),
    "cdna4": (
        partial(_broken_chains, states=_passes(2, 0, 17), by_opcode=True),
        _f64_fma_after_product,
    ),
    "rdna4": (_scalar_forwarding,),
}


def rules_for(code: list[Inst], kinds: set[Kind], target: Target) -> tuple[Rule, ...]:
    rules = RULES[target.family]
    for derive in _RULES_FROM_CODE.get(target.family, ()):
        rules += derive(code)
    if "xnack" in target.optional_features:
        rules += _REPLAY
    return tuple(rule for rule in rules if rule.first & kinds and rule.second & kinds)
