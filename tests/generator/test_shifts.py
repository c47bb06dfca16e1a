"""Attention whose causal offset lies in device memory: interpreted, emulated and simulated."""

from dataclasses import replace

import numpy as np
import pytest
from support.attention import Problem, random_shifted
from support.hopper import run_random_chain
from support.ptx import simulated_hopper

import rocroller as rr
from rocroller import expr
from rocroller.kernels import program_for
from rocroller.program.chains import share_of

slow = pytest.mark.slow


def run(problem, arch, **fixed):
    with simulated_hopper():
        problem.launch(
            rr.Solution.choose(problem.command, arch, problem.sizes, **fixed), arch
        ).run()
    problem.check()


@pytest.mark.parametrize("seed", range(6))
def test_the_interpreter_equals_numpy(seed):
    problem = random_shifted(seed, longest=30)
    problem.interpret((16, 16, 2), parts=2)
    problem.check()
    assert rr.Command.from_yaml(problem.command.to_yaml()) == problem.command


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_split_decode_of_a_static_cache_ignores_its_later_blocks(arch):
    shifts = (300, -(2**31), 0)
    problem = Problem((1,) * 3, (1024,) * 3, depths=(16, 16), causal=True, shifts=shifts)
    wanted = problem.expected()
    problem.arrays["k"][:, :, 301:] = problem.arrays["v"][:, :, 512:] = np.nan
    problem.expected = lambda: wanted
    run(problem, arch, split_k=3)


def test_a_split_divides_only_the_keys_that_are_seen():
    problem = Problem((1,), (8192,), depths=(8, 8), causal=True, shifts=(0,))
    (loop,) = program_for(problem.command, (1, 128, 2)).loops

    def symbol(x):
        if x.op != "symbol":
            return None
        return 1023 if hasattr(x.args[0], "window") else problem.sizes.get(x.args[0], 0)

    shares = [share_of(loop, lambda x: expr.substitute(x, symbol), part, 4) for part in range(4)]
    assert [trips.count for trips, _ in shares] == [2] * 4


def test_a_shift_beside_pages_is_refused():
    command = Problem(queries=(1,), slots=16).command
    with pytest.raises(rr.Error, match="no pages"):
        replace(command, shift=command.pages.lengths)


@slow
@pytest.mark.parametrize("seed", range(1, 10))
def test_random_problems_on_amd(seed):
    run(random_shifted(seed, longest=150), ("gfx942", "gfx950", "gfx1201")[seed % 3])


@slow
def test_random_problems_and_solutions_on_hopper():
    with simulated_hopper():
        assert sum(run_random_chain(seed, 100, draw=random_shifted) for seed in range(8)) >= 4
