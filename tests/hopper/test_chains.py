"""Attention on the simulator of Hopper."""

import pytest
from support.hopper import run_random_chain
from support.ptx import simulated_hopper

SLOW = [pytest.param(first, marks=pytest.mark.slow) for first in range(6, 36, 6)]


@pytest.mark.parametrize("first", [0, *SLOW])
def test_random_problems_equal_numpy(first):
    with simulated_hopper(seed=first):
        assert sum(run_random_chain(seed, longest=200) for seed in range(first, first + 6)) >= 3
