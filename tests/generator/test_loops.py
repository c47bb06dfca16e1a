"""The tuned main loops keep their figures. These are counts from the binary, not timings."""

import cProfile
import pstats
import runpy
import shutil
from pathlib import Path

import pytest
from support import gemms, tuned
from support.gemms import Gemm

from rocroller import toolchain
from rocroller.client import kernels

# Other instructions per 1,000 matrix cycles: AMD's hand-written loops have these.
BUDGETS = {
    "gfx942-bf16": 22,
    "gfx942-fp8": 22,
    "gfx950-bf16": 44.7,
    "gfx950-fp8": 44.7,
    "gfx950-mxfp4": 55.9,
    "gfx950-mxfp4-shuffled": 49,
}


@pytest.mark.parametrize("name", BUDGETS)
def test_the_loop_is_sound(name, tmp_path):
    if not shutil.which("llvm-objdump-22"):
        pytest.skip("needs llvm-objdump-22")
    loopstats = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "loopstats.py"))
    (tmp_path / "k.co").write_bytes(tuned.kernel(name).code_object)
    loop = loopstats["loop_stats"](tmp_path / "k.co")
    assert all("16x16x" in mnemonic for mnemonic in loop["mnemonics"])
    assert loop["load_bytes_per_kilocycle"] <= (69 if "942" in name else 146)
    assert loop["vmcnt0"] == loop["valu"] == 0
    assert loop["global_cover"] >= 1000 and loop["lds_cover"] >= 64
    assert loop["loop_instructions"] <= 2000
    assert loop["issue_bound"] >= 0.995
    assert loop["non_matrix_per_kilocycle"] < BUDGETS[name]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("trans", ["TN", "NT", "NN", "TT"])
def test_the_bf16_loops_have_no_bank_conflict(arch, trans):
    solution = tuned.recipe(
        f"{arch}-bf16", f"--trans_A={trans[0]}", f"--trans_B={trans[1]}"
    ).solution
    case = Gemm(arch, (256, 256, 192), "bf16", d="bf16", trans=trans, solution=solution)
    assert not gemms.check(case).bank_conflicts


def test_without_the_swizzle_there_are_conflicts():
    assert gemms.check(Gemm("gfx942", (64, 64, 64))).bank_conflicts


def test_generation_stays_cheap():
    """Calls per instruction stand for the time, which a test cannot measure steadily."""
    recipe = tuned.recipe("gfx950-bf16")
    kernels.generate(recipe)
    with cProfile.Profile() as profile:
        kernel = kernels.generate(recipe)
    assert pstats.Stats(profile).total_calls < 200 * kernel.assembly.count("\n")


def test_the_metadata_covers_what_the_code_uses():
    kernel = gemms.generate(
        Gemm("gfx90a", (128, 128, 64), solution={"tile": (128, 128, 64), "waves": (2, 4)})
    )
    metadata = toolchain.read_code_object(kernel.code_object).kernel().metadata
    assert metadata[".max_flat_workgroup_size"] == 512
    assert metadata[".reqd_workgroup_size"] == [512, 1, 1]
    assert metadata[".group_segment_fixed_size"] == 2 * 128 * 64 * 2
    arguments = {argument[".name"]: argument for argument in metadata[".args"]}
    assert arguments["A"][".value_kind"] == "global_buffer"
    assert (arguments["n"][".type_name"], arguments["alpha"][".type_name"]) == ("uint", "float")
