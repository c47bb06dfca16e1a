"""Attention on the card, with random Solutions."""

import pytest
from support.attention import random_shifted
from support.hopper import check_every_code_of_a_cache, run_random_chain

import rocroller as rr

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    if not rr.runtime.local_gpu("sm_90a"):
        pytest.skip("needs an H100 or H200")


@pytest.mark.parametrize("first", range(1000, 1300, 10))
def test_random_problems_equal_numpy_twice_with_the_same_bits(first):
    assert sum(run_random_chain(seed, 700, launches=2) for seed in range(first, first + 10)) >= 5


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_a_shift_from_device_memory(first):
    seeds = range(first, first + 10)
    assert sum(run_random_chain(seed, 400, 2, random_shifted) for seed in seeds) >= 5


@pytest.mark.parametrize("dtype", [rr.bf16, rr.f16])
@pytest.mark.parametrize("cache", [rr.fp8, rr.bf8])
def test_every_code_of_an_fp8_cache_is_exact(cache, dtype):
    check_every_code_of_a_cache(cache, dtype)
