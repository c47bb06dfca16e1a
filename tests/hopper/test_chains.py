"""Attention on the simulator of Hopper."""

import random

import pytest
from support.attention import random_problem
from support.hopper import random_chain_solution
from support.ptx import simulated_hopper

from rocroller.errors import Error


def has_run(seed):
    problem = random_problem(seed, longest=200)
    with simulated_hopper(seed=seed):
        try:
            launch = problem.launch(random_chain_solution(random.Random(seed), problem), "sm_90a")
        except Error as error:
            assert "registers" in str(error) or "shared memory" in str(error)
            return False
        launch.run()
    problem.check()
    return True


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(6, 60, 6))]
)
def test_random_problems_equal_numpy(first):
    assert sum(map(has_run, range(first, first + 6))) >= 3
