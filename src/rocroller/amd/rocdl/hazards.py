"""Adds the `v_nop`s that LLVM leaves out on gfx1250, where only vector instructions fill a gap.

LLVM marks copies to LDS as vector instructions, and so counts them into the gap after a WMMA or a
transcendental. It also lets an instruction with two results overwrite a transcendental's source.
"""

from __future__ import annotations

import re

from rocroller.target import Target

_PADDED_FAMILIES = ("gfx125x",)
_NOP = "\tv_nop"
_VECTOR = re.compile(r"\s+v_")
_COPY = re.compile(r"\s+(tensor_(load|store)|(global|cluster)_(load|store)_async)_")
_TRANSCENDENTAL = re.compile(r"\s+v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_")
_TWO_RESULTS = re.compile(r"\s+v_(dual|swap|permlane16_swap)_")
_BRANCH = re.compile(r"\s+s_(c?branch|(set|add|swap)_pc)")
_LABEL = re.compile(r"[\w.$]+:")
_VGPRS = re.compile(r"\bv\[?(\d+)(?::(\d+))?")


def padded(assembly: str, target: Target) -> str:
    if target.family not in _PADDED_FAMILIES:
        return assembly
    lines = assembly.split("\n")
    out: list[str] = []
    gap = 0  # where the block's present run of other instructions starts, which is in no clause
    for at, line in enumerate(lines):
        out.append(line)
        if _COPY.match(line):
            out.insert(gap, _NOP)  # which makes LLVM's count true
        elif _VECTOR.match(line) or _LABEL.match(line) or _BRANCH.match(line):
            if _TRANSCENDENTAL.match(line) and _may_lose_source(lines, at):
                out.append(_NOP)
            gap = len(out)
    return "\n".join(out)


def _may_lose_source(lines: list[str], at: int) -> bool:
    """Whether the vector instruction after this line has two results, and names its source."""
    sources = _vgprs(lines[at].partition(",")[2])
    for later in range(at + 1, len(lines)):
        line = lines[later]
        if _BRANCH.match(line):
            return bool(sources)
        if _VECTOR.match(line):
            return bool(_TWO_RESULTS.match(line) and sources & _vgprs(line))
    return False


def _vgprs(operands: str) -> set[int]:
    """Registers with one number in different banks count as one, which errs on the safe side."""
    ranges = ((int(first), int(last or first)) for first, last in _VGPRS.findall(operands))
    return {number for first, last in ranges for number in range(first, last + 1)}
