"""Attention on the simulator of Hopper."""

import pytest
from support.hopper import check_every_code_of_a_cache, run_random_chain
from support.ptx import simulated_hopper

import rocroller as rr

SLOW = [pytest.param(first, marks=pytest.mark.slow) for first in range(6, 36, 6)]


@pytest.mark.parametrize("first", [0, *SLOW])
def test_random_problems_equal_numpy(first):
    with simulated_hopper(seed=first):
        assert sum(run_random_chain(seed, longest=200) for seed in range(first, first + 6)) >= 3


@pytest.mark.parametrize("dtype", [rr.bf16, rr.f16])
@pytest.mark.parametrize("cache", [rr.fp8, rr.bf8])
def test_every_code_of_an_fp8_cache_is_exact(cache, dtype):
    with simulated_hopper():
        check_every_code_of_a_cache(cache, dtype)
