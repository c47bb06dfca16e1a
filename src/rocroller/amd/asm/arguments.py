"""Loads all of a kernel's arguments at its start, in a few wide loads.

Selection loads each argument in the section that uses it, which holds few SGPRs. But then every
section waits for the scalar cache, and a persistent workgroup loads them again for each tile.
"""

from __future__ import annotations

from rocroller.amd.asm.mir import Inst, Kind, Reg, new

_LOADS = {1: "s_load_dword"} | {words: f"s_load_dwordx{words}" for words in (2, 4, 8, 16)}


def argument_load(into: Reg, block: Reg, offset: object) -> Inst:
    return Inst(Kind.SMEM, _LOADS[len(into)], (into, block, offset), (into,), (block,))


def loaded_at_start(code: list[Inst]) -> list[Inst]:
    """For code whose arguments have their offsets."""
    singles = {inst: inst.operands[2].offset // 4 for inst in code if inst.kind is Kind.SMEM}
    if not singles:
        return code
    block = next(iter(singles)).uses[0]
    count = max(first + len(inst.defs[0]) for inst, first in singles.items())
    result: list[Inst] = []
    words: list[Reg] = []
    while len(words) < count:  # no load may pass the block's end
        into = new("s", max(size for size in _LOADS if size <= count - len(words)), "arguments")
        result.append(argument_load(into, block, 4 * len(words)))
        words += (into[i] for i in range(len(into)))
    renames = {
        register: words[first].var.slice(words[first].start + start, length)
        for inst, first in singles.items()
        for (start, length), register in inst.defs[0].var.slices.items()
    }
    renamed = renames.keys()
    for inst in code:
        if inst not in singles:
            result.append(inst if renamed.isdisjoint(inst.uses) else inst.renamed(renames))
    return result
