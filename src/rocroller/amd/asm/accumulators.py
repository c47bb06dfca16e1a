"""Chooses the values that live in AGPRs, and moves them there.

Selection puts every vector value in VGPRs. AGPRs double the room, but only matrix instructions
reach them, and from CDNA2 on memory accesses. Any other instruction works on a copy. So where there
is a choice, what a hot loop's arithmetic touches stays in VGPRs.
"""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amd.asm import flow
from rocroller.amd.asm.builder import INLINE
from rocroller.amd.asm.isa import FILE_REGISTERS
from rocroller.amd.asm.mir import VECTOR_ALU, Inst, Kind, Reg, Var, new
from rocroller.target import Target

FEW_WORDS = FILE_REGISTERS // 4  # of accumulators: VGPRs are tried first, as they save the copies
COPY_LIFE = 64  # instructions for which an unused copy is kept for another reader
_MOVES = {"v": (Kind.ACC_READ, "v_accvgpr_read_b32"), "a": (Kind.ACC_WRITE, "v_accvgpr_write_b32")}


def agpr_choices(code: list[Inst], target: Target, threads: int) -> Iterator[set[Var]]:
    """The sets of values to try in AGPRs, in order. Each holds the one before."""
    has_room = target.accumulators == "unified" and target.register_budget(threads) > FILE_REGISTERS
    if target.accumulators != "separate" and not has_room:
        yield set()
        return
    products = [inst for inst in code if inst.kind is Kind.MATRIX]
    pairs = {_result_and_addend(inst) for inst in products}
    accumulators = {var for pair in pairs for var in pair}
    if target.accumulators == "separate":
        yield accumulators
        return
    hot = list(flow.in_hot_loops(code))
    touched = {r.var for inst in hot if inst.kind in VECTOR_ALU for r in inst.defs + inst.uses}
    # One bit of a matrix instruction gives the file of both its result and its addend.
    while split := [pair for pair in pairs if len(touched & pair) == 1 < len(pair)]:
        touched.update(*split)
    free = accumulators - touched
    in_loop = free & {inst.defs[0].var for inst in hot if inst.kind is Kind.MATRIX}
    if not free or sum(var.size for var in in_loop) <= FEW_WORDS:
        yield set()
    if free:
        yield free
    stored = (r for inst in hot if inst.kind is Kind.STORE for r in inst.uses if r.file != "s")
    if deferred := {r.var for r in stored if r.var.carried and r.var.fixed is None}:
        yield (free := free | deferred)
    if accumulators & touched:  # these take the room that the operands would have had
        yield free | {r.var for inst in products for r in inst.operands[1:3]} - touched


def _result_and_addend(inst: Inst) -> frozenset[Var]:
    result, addend = inst.operands[0], inst.operands[3]
    return frozenset((result.var, addend.var if isinstance(addend, Reg) else result.var))


def move_to_agprs(code: list[Inst], chosen: set[Var], target: Target) -> list[Inst]:
    """`chosen` may hold values that are there already."""
    if not chosen:
        return code
    for var in chosen:
        var.move_to("a")
    rewriter = _Rewriter(memory_reaches=target.accumulators == "unified")
    moved = {register for var in chosen for register in var.slices.values()}
    for inst in code:
        if inst.kind is Kind.LABEL or not moved.isdisjoint(inst.uses + inst.defs):
            rewriter.add(inst)
        else:
            rewriter.code.append(inst)
    return rewriter.code


class _Rewriter:
    def __init__(self, memory_reaches: bool) -> None:
        self.code: list[Inst] = []
        self._memory_reaches = memory_reaches
        self._copies: dict[Var, dict[Reg, tuple[Reg, int]]] = {}  # each with its latest use

    def add(self, inst: Inst) -> None:
        if inst.kind is Kind.LABEL:
            self._copies.clear()
        stranded = [r for r in self._beyond_reach(inst) if r.file == "a"]
        if not stranded:
            self.code.append(inst)
        elif inst.op == "v_mov_b32" and (move := self._as_one_move(inst)):
            self.code.append(move)
        else:
            self._through_copies(inst, stranded)
        if self._copies:
            for register in inst.defs:
                self._copies.pop(register.var, None)

    def _beyond_reach(self, inst: Inst) -> tuple[Reg, ...]:
        if inst.kind is Kind.MATRIX:
            return inst.operands[4:]  # the scales
        if self._memory_reaches and isinstance(inst.detail, Reg):
            return tuple(r for r in inst.uses if r is not inst.detail)
        return inst.uses + inst.defs

    def _as_one_move(self, inst: Inst) -> Inst | None:
        into, source = inst.operands
        if into.file == "v":
            return _move(into, source, inst)
        if isinstance(source, int):
            return _move(into, source, inst) if source in INLINE else None
        if source.file == "a":
            source = self._copy(source, inst)
        return _move(into, source, inst) if source.file == "v" else None

    def _through_copies(self, inst: Inst, stranded: list[Reg]) -> None:
        copies = {r: self._copy(r, inst) if r in inst.uses else new("v", len(r)) for r in stranded}
        written = [r for r in inst.defs if r in copies]
        self.code.append(inst.renamed(copies))
        self.code += (_move(r[i], copies[r][i], inst) for r in written for i in range(len(r)))

    def _copy(self, register: Reg, user: Inst) -> Reg:
        known = self._copies.setdefault(register.var, {})
        copy, used = known.get(register, (None, 0))
        if copy is None or len(self.code) - used > COPY_LIFE:
            copy = new("v", register.count)
            self.code += [_move(copy[i], register[i], user) for i in range(register.count)]
        known[register] = copy, len(self.code)
        return copy


def _move(into: Reg, source: Reg | int, beside: Inst) -> Inst:
    kind, op = _MOVES[into.file]
    uses = (source,) if isinstance(source, Reg) else ()
    return Inst(kind, op, (into, source), (into,), uses, tag=beside.tag)
