"""The AMD chooser's estimates: of registers and LDS, which are from above, and of time."""

import random
import runpy
from pathlib import Path

import pytest
from support import gemms
from support.gemms import Gemm
from support.random_gemms import AMD_ARCHS, random_gemm

from rocroller import toolchain
from rocroller.choose.amd.constants import FITTED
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


def chosen_tile(case):
    return Solution.choose(case.command(), case.arch, case.extents).tile


def test_a_short_k_does_not_rule_out_small_tiles():
    assert chosen_tile(Gemm("gfx950", (64, 32, 128)))[:2] == (16, 16)


def test_a_transposed_operand_is_charged_for_whole_cache_lines():
    """16 columns of bf16 are a quarter of a line, and the workgroups do not share the rest."""
    _, columns, _ = chosen_tile(Gemm("gfx950", (1, 9728, 7168), "bf16", d="bf16", trans="TT"))
    assert columns >= 48


@pytest.mark.slow
def test_the_stored_constants_are_the_fit_of_the_stored_times(monkeypatch):
    """After a change to the estimate, run `benchmarks/fit_amd_chooser.py fit --write`."""
    pytest.importorskip("scipy")
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(benchmarks)
    script = runpy.run_path(str(benchmarks / "fit_amd_chooser.py"))
    constants = script["fitted"](script["read_times"](script["TIMES"]))
    assert constants._asdict() == pytest.approx(FITTED._asdict(), rel=0.01)  # the third figure


def test_the_chooser_defers_stores_where_tiles_overlap_and_k_is_not_long():
    def chosen(k):
        case = Gemm("gfx950", (16384, 16384, k), "fp8", d="bf16")
        return Solution.choose(case.command(), case.arch, case.extents, **fixed)

    fixed = {"tile": (256, 128, 128), "waves": (4, 2), "stages": 3}
    assert chosen(2048).overlap_tiles and chosen(65536).overlap_tiles
    assert chosen(2048).deferred_stores > chosen(65536).deferred_stores == 0


def test_an_operand_that_two_waves_share_may_skip_lds():
    """Both would not fit gfx942's LDS twice."""
    case = Gemm("gfx942", (4096, 4096, 4096), "bf16", d="bf16")
    fixed = {"tile": (192, 192, 64), "waves": (2, 2), "stages": 2}
    solution = Solution.choose(case.command(), case.arch, case.extents, **fixed)
    assert (solution.load_a, solution.load_b) == ("lds", "registers")
    gemms.check(Gemm("gfx942", (200, 200, 200), "bf16", d="bf16", solution=solution))


def test_gfx12_gets_two_lds_buffers_and_work_inside_its_barrier():
    case = Gemm("gfx1201", (4096, 4096, 4096), "bf16", d="bf16")
    solution = Solution.choose(case.command(), case.arch, case.extents)
    assert solution.stages >= 2
    loop = backends.generate(case.command(), solution, case.arch).assembly.partition("k_loop")[2]
    assert "v_wmma" in loop.partition("s_barrier_signal")[2].partition("s_barrier_wait")[0]
