"""The chooser's estimate of registers and LDS is never below what the generator takes."""

import random

import pytest
from support.random_gemms import AMD_ARCHS, random_gemm

from rocroller import toolchain
from rocroller.choose.amd.designs import designs_for, every_tile
from rocroller.choose.amd.request import Request
from rocroller.choose.amd.resources import resources_of
from rocroller.driver import backends
from rocroller.solution import Solution
from rocroller.target import lookup

DESIGN = ("tile", "waves", "k_waves", "instruction", "stages", "prefetch", "lds_prefetch")
PATHS = ("load_a", "load_b", "load_scale_a", "load_scale_b", "scale_tiles")


def estimated_and_real(seed):
    case, pick = random_gemm(seed, AMD_ARCHS), random.Random(seed)
    command, target = case.command(), lookup(case.arch)
    sizes = {axis: round(2 ** pick.uniform(4, 14)) for axis in "mnk"} | {"b": case.batch or 1}
    solution = Solution.choose(command, target, sizes, overlap_tiles=False)  # judged apart
    fixed = {name: getattr(solution, name) for name in DESIGN + PATHS}
    request = Request(command, target, sizes, fixed)
    resources = resources_of(request, designs_for(request, every_tile(request)))
    code = backends.generate(command, solution, target).code_object
    metadata = toolchain.read_code_object(code).kernel().metadata
    real = {"registers": metadata[".vgpr_count"], "lds": metadata[".group_segment_fixed_size"]}
    return {name: getattr(resources, name).item() for name in real}, real


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 120))]
)
def test_the_estimate_is_from_above(seed):
    estimated, real = estimated_and_real(seed)
    assert estimated["registers"] >= real["registers"] and estimated["lds"] >= real["lds"]
