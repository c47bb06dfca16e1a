"""Grouped products and sorts on the card, with random Solutions."""

import numpy as np
import pytest
from support.groups import check_random_sort, check_sort
from support.hopper import run_random_groups

import rocroller as rr
from rocroller.kernels.sorting import chunk_count

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return rr.runtime.local_gpu("sm_90a") or pytest.skip("needs an H100 or H200")


@pytest.mark.parametrize("first", range(1000, 1256, 8))
def test_random_groups_are_exact_twice(gpu, first):
    assert sum(run_random_groups(seed, gpu, 1500, 2000, 2) for seed in range(first, first + 8)) >= 3


def test_random_sorts_equal_numpy(gpu):
    for seed in range(30):
        check_random_sort(seed, "sm_90a", 9000, gpu=gpu)


def test_the_pairs_of_a_hundred_thousand_tokens_are_sorted(gpu):
    keys = np.random.default_rng(0).integers(-1, 512, 800_000)
    check_sort(keys, 512, 8, chunk_count(len(keys)), "sm_90a", gpu)
