"""Solutions that nobody named: they suit the real device, and never cost a working call."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support import gemms
from support.client import gemm
from support.random_gemms import chosen_gemm, quantised_gemm

import rocroller as rr
from rocroller import driver, runtime
from rocroller.api import gemm as library
from rocroller.choose.chooser import fallbacks
from rocroller.client import arguments, kernels
from rocroller.errors import OutOfRegistersError
from rocroller.runtime import devices, hip, tuning_table
from rocroller.runtime.choosing import first_usable
from rocroller.runtime.launcher import Launcher
from rocroller.runtime.tuning_table import Entry, key_of
from rocroller.target import lookup
from rocroller.tune.gemm import Gemm
from rocroller.tune.search import Search

BF16 = "--type_A=bf16 --type_B=bf16 --type_C=bf16 --type_D=bf16 --trans_A=T --trans_B=N"
# What the tuner finds for 4096³ bf16 on gfx950.
WINNER = rr.Solution(
    tile=(256, 256, 64),
    waves=(4, 1),
    instruction=(16, 16, 32),
    load_a="registers",
    load_b="direct",
    stages=2,
    prefetch=2,
    lds_prefetch=1,
    interleave=True,
    swizzle=True,
    wide_stores=True,
    group_size=4,
    xcds=8,
)


def project(x, w):
    return x @ w.T


def bf16(rows, columns, stride=None):
    return replace(rr.spec((rows, stride or columns), rr.bf16), shape=(rows, columns))


def client_options(flags):
    return arguments.parse(f"{BF16} {flags}".split()).given


@pytest.fixture
def tabulate(tmp_path):
    """Makes a table with one entry, for x @ w.T."""

    def write(solution, arch, x, w):
        problem = library.problem_for((x, w.T, None, None, None), (), None)
        key = key_of(problem.command, arch, problem.sizes)
        (tmp_path / "table.json").write_text(
            tuning_table.dumps({key: Entry(solution, 1, "measured")})
        )
        rr.settings.set("tuning_table", tmp_path / "table.json")

    yield write
    rr.settings.reset("tuning_table")


@pytest.fixture
def install(monkeypatch):
    """Gives the machine one GPU, which loads kernels and does no more."""

    def with_gpu(arch, units, xcds=0):
        gpu, driver = hip.HipGpu(0, "part", arch, units, xcds), lookup(arch).driver
        monkeypatch.setattr(gpu, "load", lambda *args: None)
        monkeypatch.setattr(devices, "_found", {"hip": "none", "cuda": "none", driver: [gpu]})
        monkeypatch.setattr(f"rocroller.runtime.{driver}.current", lambda: 0)
        rr.settings.set("emulate", False)

    yield with_gpu
    rr.settings.reset("emulate")


def test_a_tuned_solution_that_does_not_fit_is_passed_over(tabulate):
    x, odd = bf16(4096, 4096), bf16(4096, 4096, stride=4097)
    tabulate(WINNER, "gfx950", x, x)
    with pytest.raises(rr.Error, match="VGPRs"):
        rr.compile(project, x, odd, arch="gfx950", solution=WINNER)
    assert rr.compile(project, x, x, arch="gfx950").solution == WINNER
    assert rr.compile(project, x, odd, arch="gfx950").supports(x, odd)
    (kernel,) = rr.precompile(x, odd.T, m=4096, arch="gfx950")
    assert kernel.solution != WINNER


@pytest.mark.parametrize(
    "unusable",
    [
        rr.Solution(tile=(256, 256, 64), stages=4),
        rr.Solution(load_a="direct", cluster=(2, 1)),
        rr.Solution(tile=(72, 64, 64)),
    ],
    ids=["lds", "foreign", "misfit"],
)
def test_no_entry_stops_a_call(tabulate, unusable, tmp_path, monkeypatch):
    x, w = (np.full((rows, 32), 2, rr.bf16.numpy) for rows in (24, 16))
    tabulate(unusable, "gfx942", x, w)
    assert (rr.matmul(x, w.T, arch="gfx942") == 128).all()
    monkeypatch.chdir(tmp_path)
    outcome = gemm("generate validate --arch=gfx942 --M=16 --N=24 --K=32 --co=k.co", BF16)
    assert outcome.correct and "tuning table" not in outcome.err
    assert rr.load("k.co").solution.tile == tuple(
        kernels.load("k.co")[1][f"mac_{a}"] for a in "mnk"
    )


@pytest.mark.slow
def test_a_heavy_epilogue_gets_a_smaller_tile():
    def heavy(x, w, r):
        terms = [(x @ w.T).astype(rr.f64) * (i + 2) + r for i in range(110)]
        total = sum(terms)
        return sum(term * total for term in terms)

    x = bf16(4096, 4096)
    kernel = rr.compile(heavy, x, x, x, arch="gfx950")
    first = rr.Solution.choose(kernel.command, "gfx950", dict.fromkeys("mnk", 4096))
    assert math.prod(kernel.solution.tile[:2]) < math.prod(first.tile[:2])


def test_two_solutions_that_lack_the_same_registers_do_not_end_the_search():
    x = bf16(256, 256)
    fitting = rr.compile(project, x, x, arch="gfx942")
    large = rr.Solution(tile=(256, 256, 64))

    def build(solution):
        if solution is large:
            raise OutOfRegistersError("the tile needs 275 VGPRs")
        return Launcher(driver.build(fitting.command, solution, "gfx942"))

    views = {x.name: None for x in fitting.command.tensors}
    request = lookup("gfx942"), dict.fromkeys("mnk", 256), views
    found = first_usable([large, large, fitting.solution], build, *request)
    assert found.generated.solution == fitting.solution


def test_far_rows_get_a_tile_that_reaches_them():
    x, far = bf16(4096, 4096), bf16(4096, 4096, stride=2**24)
    assert rr.compile(project, x, far, arch="gfx942").supports(x, far)
    recipe = kernels.recipe(client_options(f"--arch=gfx942 --M=4096 --N=4096 --K=64 --ldb={2**24}"))
    assert recipe.solution.tile[1] <= 128
    narrow = np.zeros((256, 2**23), np.float32)[:, :8]  # only the pages that are read exist
    narrow[...] = np.arange(256)[:, None]
    np.testing.assert_array_equal(rr.compile(lambda x: -x, narrow, arch="gfx942")(narrow), -narrow)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90a"])
def test_fallbacks_shrink_and_keep_fixed_fields(arch):
    x, sizes, fixed = bf16(4096, 4096), dict.fromkeys("bmnk", 4096) | {"b": 1}, {"split_k": 2}
    command = library.problem_for((x, x.T, None, None, None), (), None).command
    first = rr.Solution.choose(command, arch, sizes, **fixed)
    others = list(fallbacks(first, command, lookup(arch), sizes, fixed))
    areas = [math.prod(each.tile[:2]) for each in (first, *others)]
    assert areas == sorted(areas, reverse=True) and areas[-1] <= 512 and len(others) <= 10
    assert {each.split_k for each in others} == {2}


@pytest.mark.parametrize(
    ("arch", "units", "reported", "xcds"),
    [
        ("gfx942", 304, 0, 8),
        ("gfx942", 228, 0, 6),  # MI300A
        ("gfx942", 38, 0, 1),  # one of an MI300X's eight partitions
        ("gfx942", 80, 4, 4),
        ("gfx950", 128, 0, 4),
        ("sm_90a", 114, 0, 1),
    ],
)
def test_the_record_is_cut_to_the_device(install, arch, units, reported, xcds):
    install(arch, units, reported)
    assert runtime.target_for(arch) == replace(lookup(arch), compute_units=units, xcds=xcds)
    assert runtime.target_for("gfx90a") == lookup("gfx90a")


@pytest.mark.parametrize(("arch", "units"), [("gfx942", 38), ("sm_90a", 16)])
def test_every_path_chooses_for_the_device(install, arch, units):
    x, w, sizes = bf16(128, 2048), bf16(1024, 2048), {"m": 128, "n": 1024, "k": 2048}
    (on_the_whole_chip,) = rr.precompile(x, w.T, m=128, arch=arch)
    install(arch, units)
    part, (kernel,) = runtime.target_for(arch), rr.precompile(x, w.T, m=128)
    wanted = rr.Solution.choose(kernel.command, part, sizes)
    assert kernel.solution == rr.compile(project, x, w).solution == wanted
    assert wanted != on_the_whole_chip.solution and wanted.xcds == 0
    recipe = kernels.recipe(client_options("--M=128 --N=1024 --K=2048"))
    assert recipe.solution == rr.Solution.choose(recipe.command, part, sizes)
    assert recipe.solution != rr.Solution.choose(recipe.command, arch, sizes)
    assert Search(Gemm(recipe.options)).key.chip == f"{arch} with {units} compute units"


def test_an_entry_for_a_part_serves_only_that_part(install, tabulate, capsys, monkeypatch):
    x, odd = bf16(32, 32), rr.Solution(tile=(96, 32, 32))
    tabulate(odd, replace(lookup("gfx942"), compute_units=228), x, x)
    assert rr.compile(project, x, x, arch="gfx942").solution != odd
    install("gfx942", 228)
    assert rr.compile(project, x, x).solution == odd
    monkeypatch.setattr("rocroller.logs._noticed", set())
    tabulate(odd, "gfx942", x, x)
    assert rr.compile(project, x, x).solution == odd
    assert "is for 304 compute units, and this GPU has 228" in capsys.readouterr().err


def test_an_entry_for_the_transposed_product_swaps_all_that_is_said_of_each_operand():
    entry = rr.Solution(tile=(16, 64, 64), load_b="registers", nontemporal_b=True)
    swapped = rr.Solution((64, 16, 64), load_a="registers", nontemporal_a=True, group_axis="n")
    assert tuning_table._transposed(entry) == swapped


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "arch"), [(700087, "gfx1012"), (800259, "gfx942")])
def test_block_scales_that_overfill_the_first_pick_get_a_smaller_tile(seed, arch):
    case, target = chosen_gemm(seed, [arch], quantised_gemm), lookup(arch)
    command, sizes = case.command(), {"b": 1, **dict(zip("mnk", case.sizes, strict=True))}

    def build(solution):
        return Launcher(driver.build(command, solution, arch))

    candidates = [case.solution, *fallbacks(case.solution, command, target, sizes, {})]
    kernel = first_usable(candidates, build, target, sizes, {}).generated
    assert math.prod(kernel.solution.tile[:2]) < math.prod(case.solution.tile[:2])
    gemms.check(replace(case, solution=kernel.solution), kernel)


@pytest.mark.parametrize(("depth", "ending"), [(64, "such as 256x256x32"), (48, "smaller tile")])
def test_a_refusal_suggests_only_a_depth_of_whole_instructions(depth, ending):
    x = bf16(512, 512)
    solution = rr.Solution((256, 256, depth), waves=(4, 2), instruction=(16, 16, 16), prefetch=4)
    with pytest.raises(OutOfRegistersError, match=f"{ending}$"):
        rr.compile(project, x, x, arch="gfx942", solution=solution)
