"""Seeded random Programs give the same on the interpreter and on a chip."""

from contextlib import suppress
from dataclasses import replace

import pytest
from support import programs
from support.waves import AMD, needs_mlir

import rocroller as rr
from rocroller.errors import OutOfRegistersError
from rocroller.target import CHIPS

WITH_MATRIX = [name for name in AMD if CHIPS[name].has_matrix_unit]
KINDS = [(programs.without_dots, AMD), (programs.with_dots, WITH_MATRIX)]


def check(seeds, backend):
    ran = 0
    for seed in seeds:
        make, chips = KINDS[seed % 3 // 2]
        case, program, solution = make(seed)
        chip = chips[seed // 3 % len(chips)]
        if chip == "gfx1250":  # its instructions are too deep for waves to share these K tiles
            solution = replace(solution, k_waves=1)
        with suppress(OutOfRegistersError):
            case.check(program, solution, chip, backend)
            ran += 1
    assert ran >= 0.85 * len(seeds)


def slow(*seeds):
    return [pytest.param(each, marks=pytest.mark.slow) for each in seeds]


@pytest.mark.parametrize("seeds", [range(15), *slow(range(15, 80), range(80, 150))], ids=str)
def test_on_the_emulator(seeds):
    check(seeds, "asm")


@needs_mlir
@pytest.mark.parametrize("seeds", [range(2), *slow(range(2, 30))], ids=str)
def test_through_mlir(seeds):
    check(seeds, "rocdl")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 120))]
)
def test_on_the_gpu(seed):
    if not (gpu := rr.runtime.local_gpu()):
        pytest.skip("needs a GPU")
    target = CHIPS[gpu.arch.partition(":")[0]]
    if seed % 2:
        case, program, solution = programs.with_dots(seed, not target.is_amd)
    else:
        case, program, solution = programs.without_dots(seed)
    try:
        case.check(program, solution, target.name)
    except OutOfRegistersError as refusal:
        pytest.skip(str(refusal))
