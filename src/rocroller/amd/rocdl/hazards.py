"""Mends the hazards that LLVM leaves in its text for gfx1250.

Its gaps can be too short. It counts copies to LDS into them, and may miscount across branches. It
lets an instruction with two results overwrite a transcendental's source, and any vector instruction
a WMMA's C. So the text goes through the assembly back end's hazard pass.
"""

from __future__ import annotations

import re
from functools import cache

from rocroller.amd.asm.hazards import insert_wait_states
from rocroller.amd.asm.isa import FAMILIES
from rocroller.amd.asm.mir import Inst, Kind, Reg, branch, new
from rocroller.errors import OutOfRegistersError
from rocroller.target import MatrixInstruction, Target

_TRANSCENDENTAL = re.compile(r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_")
_BLOCK = re.compile(r"\.LBB\w+")
_VGPRS = re.compile(r"\bv\[?(\d+)(?::(\d+))?")
_BESIDE_F64 = re.compile(r"v_dual_\w+_f64 .*::[^,]*,([^;\n]*)")
_COUNTS = re.compile(r"(\.amdhsa_next_free_vgpr +|\.vgpr_count: +)(\d+)")
_VGPR_GRANULE = 16
_NO_VGPR = new("")


def padded(assembly: str, target: Target) -> str:
    if not FAMILIES[target.family].counts_vector_states:
        return assembly
    lines = {_parsed(line.partition(";")[0].strip(), target): line for line in assembly.split("\n")}
    *code, _ = insert_wait_states([*lines, Inst(Kind.SALU, "s_endpgm")], target)
    return "\n".join(lines.get(inst, f"\t{inst}") for inst in code)


def with_spare_vgpr(assembly: str, budget: int) -> str:
    """In a pair that starts with f64, the second half misreads the last VGPR that the wave owns:
    LLVM's vopd3-f64-opy-src-hazard. With one more, that register is not the last."""
    pairs = _BESIDE_F64.findall(assembly)
    read = (_vgprs(operand) for sources in pairs for operand in sources.split(","))
    end = max((registers.ids.stop for registers in read if registers.file), default=0)
    if not end or end % _VGPR_GRANULE or end < max(int(n) for _, n in _COUNTS.findall(assembly)):
        return assembly
    if end >= budget:
        raise OutOfRegistersError(
            f"the kernel needs {end + 1} registers a lane, and has {budget}; use a smaller tile"
        )
    return _COUNTS.sub(rf"\g<1>{end + 1}", assembly)


def _parsed(text: str, target: Target) -> Inst:
    """As much of a line as the rules ask about. Where that is unsure, it errs on the safe side."""
    op = text.partition(" ")[0]
    if block := _BLOCK.search(text):
        if op.startswith("s_"):  # a far branch names its block in the arithmetic before it
            return branch(op, block[0])
        if text == f"{block[0]}:":
            return Inst(Kind.LABEL, block[0])
    if not op.startswith("v_"):
        return Inst(Kind.COMMENT, op)
    halves = [tuple(map(_vgprs, half.split(","))) for half in text.split("::")]
    operands = tuple(operand for half in halves for operand in half)
    if op.startswith("v_wmma"):
        return Inst(
            Kind.MATRIX, op, operands, operands[:1], operands[1:], detail=_row(text, target)
        )
    if _TRANSCENDENTAL.match(op):
        return Inst(Kind.TRANSCENDENTAL, op, operands, operands[:1], operands[1:])
    results = operands if "_swap_" in op else tuple(half[0] for half in halves)
    return Inst(Kind.VALU, op, operands, results, operands)  # some add to their result


def _vgprs(operand: str) -> Reg:
    """Beyond the first bank, a comment after the operand has the true numbers."""
    if not (found := _VGPRS.findall(operand)):
        return _NO_VGPR
    first, last = found[-1]
    return _bound(int(first), int(last or first))


@cache
def _bound(first: int, last: int) -> Reg:
    registers = new("v", last - first + 1)
    registers.bind(first)
    return registers


def _row(text: str, target: Target) -> MatrixInstruction:
    mnemonic = re.sub(r"_scale(16)?", "", text.partition(" ")[0])
    named = dict(re.findall(r"matrix_([ab])_fmt:MATRIX_FMT_(\w+)", text))
    formats = tuple(named.get(side, "fp8").lower() for side in "ab")
    rows = (row for row in target.instructions if row.mnemonic == mnemonic)
    return next(row for row in rows if not row.scaled or (row.a.name, row.b.name) == formats)
