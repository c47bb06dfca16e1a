"""The generator's random GEMMs give exact results on the machine's own GPU."""

import pytest
from support import gemms
from support.random_gemms import (
    chosen_gemm,
    hopper_gemm,
    quantised_gemm,
    quantised_hopper_gemm,
    random_gemm,
)

from rocroller import runtime
from rocroller.errors import Error, InternalError
from rocroller.target import lookup

pytestmark = pytest.mark.gpu
BATCH = 10


@pytest.fixture
def gpu():
    found = runtime.local_gpu()
    if found is None:
        pytest.skip("needs a GPU")
    return found


def check_most(gpu, make_case, first):
    """Random fields may conflict, but at least half of the cases must run."""
    ran = 0
    for seed in range(first, first + BATCH):
        try:
            case = make_case(seed)
            kernel = gemms.generate(case)
        except InternalError:
            raise
        except Error as refusal:
            print(seed, "is refused:", refusal)
            continue
        print(seed, case)
        gemms.check(case, kernel, gpu=gpu)
        ran += 1
    assert ran >= BATCH // 2


@pytest.mark.parametrize("first", range(0, 60, BATCH))
def test_random_solutions(gpu, first):
    target = lookup(gpu.arch)
    if target.is_amd:
        check_most(gpu, lambda seed: random_gemm(seed, [target.name]), first)
    else:
        check_most(gpu, hopper_gemm, first)


@pytest.mark.parametrize("first", range(100, 120, BATCH))
def test_chosen_solutions(gpu, first):
    target = lookup(gpu.arch)
    if target.is_amd:
        check_most(gpu, lambda seed: chosen_gemm(seed, [target.name]), first)
    else:
        check_most(gpu, lambda seed: hopper_gemm(seed, chosen=True), first)


@pytest.mark.parametrize("first", range(0, 80, BATCH))
def test_quantised_operands(gpu, first):
    target = lookup(gpu.arch)
    if target.is_amd:
        check_most(gpu, lambda seed: chosen_gemm(seed, [target.name], quantised_gemm), first)
    else:
        check_most(gpu, lambda seed: quantised_hopper_gemm(seed, chosen=seed % 2), first)
