"""A checker, independent of the allocator, proves that each read sees the value that was meant."""

import pytest
from support import tuned
from support.random_gemms import random_gemm

from rocroller.amd import asm
from rocroller.amd.asm.mir import Kind
from rocroller.errors import Error
from rocroller.solution import Solution
from rocroller.target import lookup


def words(registers):
    """(physical register, the virtual word that should be in it)."""
    for register in registers:
        if register.file:
            for i in range(register.count):
                word = register.start + i
                yield (register.file, register.var.place + word), (register.var, word)


def misreads(code):
    """Follows every path, keeping for each register the set of words that it may hold."""
    labels = {inst.op: at for at, inst in enumerate(code) if inst.kind is Kind.LABEL}
    fixed = {r for inst in code for r in inst.uses if r.file and r.var.fixed is not None}
    seen, found = {}, set()
    paths = [(0, {place: {word} for place, word in words(fixed)})]
    while paths:
        at, holds = paths.pop()
        for inst in code[at:]:
            if inst.kind is Kind.LABEL:
                known = seen.get(inst.op)
                merged = {p: its | (known or {}).get(p, set()) for p, its in holds.items()}
                if known is not None and all(known.get(p) == its for p, its in merged.items()):
                    break
                seen[inst.op] = (known or {}) | merged
                holds = dict(seen[inst.op])
            found |= {str(inst) for place, word in words(inst.uses) if holds.get(place) != {word}}
            holds.update({place: {word} for place, word in words(inst.defs)})
            if inst.kind is Kind.BRANCH:
                paths.append((labels[inst.detail], dict(holds)))
                if inst.op == "s_branch":
                    break
    return found


def allocated(command, solution, arch):
    return asm.allocated(command, solution, lookup(arch), "kernel").code


@pytest.mark.parametrize("name", ["gfx950-bf16", "gfx942-fp8"])
def test_tuned_kernels(name):
    recipe = tuned.recipe(name)
    assert not misreads(allocated(recipe.command, recipe.solution, recipe.options["arch"]))


@pytest.mark.parametrize("seed", range(1000, 1020))
def test_random_kernels(seed):
    case = random_gemm(seed)
    try:
        code = allocated(case.command(), Solution(**case.solution), case.arch)
    except Error as refusal:
        pytest.skip(str(refusal))
    assert not misreads(code)


def test_the_checker_sees_two_values_in_one_register():
    recipe = tuned.recipe("gfx950-bf16")
    code = allocated(recipe.command, recipe.solution, "gfx950")
    matrix = next(inst for inst in code if inst.kind is Kind.MATRIX)
    matrix.uses[0].var.place = matrix.uses[1].var.place
    assert misreads(code)
