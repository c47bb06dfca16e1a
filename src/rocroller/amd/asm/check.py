"""Checks machine code between the passes, if the setting enforce_graph_constraints asks for it.

The emulator sees only the paths that a run takes, and only the finished code. These checks hold for
every path, and name the pass at fault. They share no logic with the passes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from rocroller.amd.asm import flow
from rocroller.amd.asm.isa import FAMILIES
from rocroller.amd.asm.mir import SCC, VECTOR_ALU, Inst, Kind, Reg
from rocroller.errors import InternalError
from rocroller.target import Target

Faults = Iterator[tuple[Inst, str]]

# The files that an instruction may write and read, apart from a memory access's data.
_FILES = {
    Kind.SALU: ("s", "s"),
    Kind.SMEM: ("s", "s"),
    Kind.VALU: ("vs", "vs"),
    Kind.TRANSCENDENTAL: ("v", "vs"),
    Kind.PACKED: ("v", "vs"),
    Kind.READ_LANE: ("s", "v"),
    Kind.DPP: ("v", "v"),
    Kind.PERMLANE: ("v", "vs"),
    Kind.ACC_READ: ("v", "a"),
    Kind.ACC_WRITE: ("a", "v"),
    Kind.MATRIX: ("va", "va"),
    Kind.LOAD: ("", "vs"),
    Kind.LOAD_TO_LDS: ("", "vs"),
    Kind.ASYNC_LOAD: ("", "vs"),
    Kind.TENSOR_LOAD: ("", "s"),
    Kind.STORE: ("", "vs"),
    Kind.ATOMIC: ("v", "vs"),
    Kind.LDS: ("v", "v"),
}
# By the target's kind of accumulators: the files of a matrix result, and of a memory access's data.
_RESULT_FILES = {"none": "v", "separate": "a", "unified": "va"}
_DATA_FILES = {"none": "v", "separate": "v", "unified": "va"}


def branches(code: list[Inst], after: str) -> None:
    _report(_branch_faults(code), after)


def registers(code: list[Inst], target: Target, after: str) -> None:
    """For virtual registers or physical ones."""
    branches(code, after)
    _report(((inst, fault) for inst in code for fault in _operand_faults(inst, target)), after)
    _report(_rewritten_shares(code), after)
    _report(_misreads(code), after)


def same_meaning(before: list[Inst], code: list[Inst], after: str) -> None:
    """For a pass that only reorders hot loops."""
    counts = Counter(code)
    counts.subtract(before)
    _report(((inst, "was lost or repeated") for inst, more in counts.items() if more), after)
    wanted, found = _writers(before), _writers(code)
    moved = (inst for inst in code if wanted.get(inst) != found.get(inst))
    _report(((inst, "has passed an instruction that it depends on") for inst in moved), after)


def _report(faults: Faults, after: str) -> None:
    for inst, fault in faults:
        step = f" (of {inst.tag.step})" if inst.tag and inst.tag.step else ""
        raise InternalError(f"after {after}, `{inst}`{step} {fault}; please report it")


def _writers(code: list[Inst]) -> dict[Inst, list[Inst | None]]:
    """For each instruction of a hot loop: the last label or branch before it, and the last writer
    of each register that it names."""
    writer: dict[int, Inst] = {}
    found, boundary = {}, None
    for inst in flow.in_hot_loops(code):
        found[inst] = [boundary, *(writer.get(id_) for r in inst.uses + inst.defs for id_ in r.ids)]
        writer.update((id_, inst) for r in inst.defs for id_ in r.ids)
        if inst.kind in (Kind.LABEL, Kind.BRANCH):
            boundary = inst
    return found


def _branch_faults(code: list[Inst]) -> Faults:
    labels = Counter(inst.op for inst in code if inst.kind is Kind.LABEL)
    for inst in code:
        if inst.kind is Kind.LABEL and labels[inst.op] > 1:
            yield inst, "is a label twice"
        if inst.kind is Kind.BRANCH and inst.detail not in labels:
            yield inst, "goes to no label"
    if code[-1].op != "s_endpgm":
        yield code[-1], "ends the kernel"


def _operand_faults(inst: Inst, target: Target) -> Iterator[str]:
    data = inst.detail if isinstance(inst.detail, Reg) else None
    for files, its in zip(_FILES.get(inst.kind, ("", "")), (inst.defs, inst.uses), strict=True):
        for r in its:
            if r.file not in (_DATA_FILES[target.accumulators] if r is data else files):
                yield f"cannot reach {r}"
            if r.start + r.count > r.var.size:
                yield f"runs past the end of {r}"
            if r.count > 1 and ((r.var.place or 0) + r.start) % _alignment(r, target):
                yield f"needs {r} aligned"
    for r in inst.operands:
        if isinstance(r, Reg) and r.file and r not in inst.defs and r not in inst.uses:
            yield f"does not list {r} as read or written"
    if inst.kind is Kind.MATRIX:
        yield from _matrix_faults(inst, target)
    elif inst.kind in VECTOR_ALU:
        if len({r for r in inst.uses if r.file == "s"}) > FAMILIES[target.family].scalar_operands:
            yield "reads too many SGPRs"
        if inst.kind is Kind.VALU and (inst.defs[0].file == "s") != inst.op.startswith("v_cmp"):
            yield f"cannot reach {inst.defs[0]}"


def _alignment(register: Reg, target: Target) -> int:
    if register.file == "s":
        return 4 if register.count > 2 else 2
    return 2 if FAMILIES[target.family].aligns_tuples else 1


def _matrix_faults(inst: Inst, target: Target) -> Iterator[str]:
    (result, a, b, addend, *scales), row = inst.operands, inst.detail
    if result.file not in _RESULT_FILES[target.accumulators]:
        yield f"cannot reach {result}"
    if 32 * result.count * target.wave_size != row.size**2 * row.accumulator.bits:
        yield "has a result of the wrong size"
    if any(scale.file != "v" for scale in scales):
        yield "needs its scales in VGPRs"
    if result.overlaps(a) or result.overlaps(b):
        yield "overwrites a factor"
    if not isinstance(addend, Reg):
        if not FAMILIES[target.family].constant_addend:
            yield "needs its addend in registers"
    elif (addend.file, addend.count) != (result.file, result.count):
        yield "has an addend unlike its result"
    elif addend.overlaps(result) and addend.ids != result.ids:
        yield "overwrites a part of its addend"


def _rewritten_shares(code: list[Inst]) -> Faults:
    written: set[int] = set()
    for inst in code:
        for r in inst.defs:
            if r.var.shared:
                if not written.isdisjoint(_words(r)):
                    yield inst, f"overwrites {r}, which is shared"
                written.update(_words(r))


# What each register surely holds: its id, and the virtual id of the word. Before allocation these
# are equal, and an entry says just that the word is defined.
_Holds = dict[int, int]
# A value may be defined under a test and used under the same test later. So beside what holds on
# all paths, under the key None, there is what holds on those where each test was true.
_Views = dict[Hashable, _Holds | None]  # None: there is no such path


def _words(register: Reg) -> range:
    first = register.var.first_id + register.start
    return range(first, first + register.count)


def _held(its: Iterable[Reg]) -> _Holds:
    return {id_: word for r in its if r.file for id_, word in zip(r.ids, _words(r), strict=True)}


def _misreads(code: list[Inst]) -> Faults:
    """Finds a use before its definition and, once allocated, two live values in one register."""
    graph = flow.blocks(code)
    given = _held(r for inst in code for r in inst.uses if r.var.carried)
    for at, views in sorted(_views_at_entries(graph, given).items()):
        holds = dict(views[None] or {})
        for inst in graph[at].code:
            for r in inst.uses:
                if r.file and list(map(holds.get, r.ids)) != list(_words(r)):
                    yield inst, f"reads {r}, which on some path does not hold its value"
            holds.update(_held(inst.defs))


def _views_at_entries(graph: list[flow.BasicBlock], given: _Holds) -> dict[int, _Views]:
    tests = [_test(block.code) for block in graph]
    repeated = {test for test, count in Counter(tests).items() if test and count > 1}
    entries: dict[int, _Views] = {0: {None: given}}
    waiting = {0}
    while waiting:
        at = min(waiting)
        waiting.remove(at)
        block, test = graph[at], tests[at]
        written = {r for inst in block.code for r in inst.defs}
        fresh = _held(r for inst in block.code for r in inst.defs)
        stale = {its for its in repeated if not written.isdisjoint(its)}
        leaving = {
            key: None if holds is None else holds | fresh
            for key, holds in entries[at].items()
            if key not in stale
        }
        for edge, successor in enumerate(block.successors):
            views = leaving
            if test in repeated:
                is_true = (edge == 0) == (block.code[-1].op == "s_cbranch_scc1")
                views = _given(leaving, test) if is_true else leaving | {test: None}
            met = _meet(entries[successor], views) if successor in entries else views
            if met != entries.get(successor):
                entries[successor] = met
                waiting.add(successor)
    return entries


def _test(block: list[Inst]) -> tuple[Hashable, ...]:
    """The comparison that decides the block's branch, if any does."""
    if not block[-1].op.startswith("s_cbranch"):
        return ()
    compare = next((inst for inst in reversed(block) if SCC in inst.defs), None)
    return (compare.op, *compare.operands) if compare else ()


def _given(views: _Views, test: Hashable) -> _Views:
    more = views.get(test) or {}
    return {key: None if holds is None else holds | more for key, holds in views.items()}


def _meet(a: _Views, b: _Views) -> _Views:
    met: _Views = {}
    for key in a.keys() | b.keys():
        x, y = a.get(key, a[None]), b.get(key, b[None])
        met[key] = y if x is None else x if y is None else dict(x.items() & y.items())
    return met
