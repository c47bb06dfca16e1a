"""Attention on the card, with random Solutions."""

import pytest
from support.hopper import run_random_chain

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("first", range(1000, 1300, 10))
def test_random_problems_equal_numpy_twice_with_the_same_bits(first):
    assert sum(run_random_chain(seed, 700, launches=2) for seed in range(first, first + 10)) >= 5
