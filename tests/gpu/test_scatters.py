"""Scatters, and unrelated outputs in one Command, on the card."""

import pytest
from support.scatters import PARTS, Merged

import rocroller as rr

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    if not rr.runtime.local_gpu("sm_90a"):
        pytest.skip("needs an H100 or H200")


@pytest.mark.parametrize("seed", range(20))
def test_random_parts_equal_numpy(seed):
    Merged(seed, rows=seed % 2).run("sm_90a")


def test_dozens_of_tensors():
    Merged(0, PARTS * 4).run("sm_90a")
