"""Grouped products and sorts on AMD's chips: exact results with any Solution, and their loops."""

import random
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import tuned
from support.amd_groups import grouped_gemm
from support.gemms import Blocks, Gemm
from support.groups import FORMATS, Grouped, check_random_sort, random_grouped
from support.random_gemms import AMD_ARCHS

import rocroller as rr
from rocroller import driver, emulator, runtime, toolchain
from rocroller.choose.amd.designs import designs_for, every_tile
from rocroller.choose.amd.request import Request
from rocroller.choose.amd.resources import resources_of
from rocroller.command import node
from rocroller.command.storage import stored
from rocroller.errors import Error, InternalError
from rocroller.solution import Solution
from rocroller.target import lookup

slow = pytest.mark.slow
CHIPS = sorted(set(AMD_ARCHS))
ENDS = (0, 37, 37, 38, 111, 111)  # of 130 rows
SMALL = {"tile": (32, 32, 64), "prefetch": 1}
OVERLAPPED = {"persistent": True, "overlap_tiles": True, "workgroups": 3, "xcds": 2}
SCHEDULES = {
    "plain": {},
    "split": {"split_k": 3, "xcds": 8, "k_waves": 2},
    "persistent": {"persistent": True, "workgroups": 5, "group_size": 2, "stagger": 2},
    "overlapped": OVERLAPPED | {"deferred_stores": 1, "prefetch_vectors": True},
}


def needing(backend):
    if backend == "rocdl":
        pytest.importorskip("flydsl")
    return backend


def grouped(arch="gfx942", sizes=(130, 72, 200), ends=ENDS, fields=None, **options):
    solution = Solution(**SMALL | (fields or {}))
    return Grouped.of(arch, sizes, ends, solution=solution, **options)


def arrays_of(case, command):
    values = case.values(command)
    return {tensor.name: stored(tensor, values[tensor.name]) for tensor in command.tensors}


def emulated(kernel, launch, args=None, **options):
    return emulator.run(
        kernel.code_object, launch.grid, launch.block, args or launch.args, **options
    )


@pytest.mark.parametrize(
    ("seeds", "backend"),
    [
        (range(6), "asm"),
        pytest.param(range(100, 150), "asm", marks=slow),
        pytest.param(range(300, 308), "rocdl", marks=slow),
    ],
)
def test_random_formats_and_solutions(seeds, backend):
    ran = 0
    for case in map(grouped_gemm, seeds):
        try:
            kernel = case.generate(needing(backend))
        except InternalError:
            raise
        except Error:  # random fields may conflict
            continue
        print(case)
        case.check(kernel)
        ran += 1
    assert ran >= len(seeds) // 2


def chosen_for_other_sizes(seed):
    """A small problem, with the Solution of one that is as large as a model's."""
    pick, arch = random.Random(seed), CHIPS[seed % len(CHIPS)]
    formats = [name for name in FORMATS if name != "fp8" or rr.fp8 in lookup(arch).fp8_types]
    case = random_grouped(seed, arch, formats=formats)
    sizes = {"b": 2 ** pick.randint(3, 9), "m": round(2 ** pick.uniform(3, 19.6))}
    sizes |= {axis: 256 * pick.randint(2, 32) for axis in "nk"}
    return replace(case, solution=Solution.choose(case.command(), arch, sizes))


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 18), marks=slow)])
def test_what_the_chooser_picks_fits_and_is_right(seeds):
    for seed in seeds:
        chosen_for_other_sizes(seed).check()


KINDS = {
    "fp8, scales along m": ("gfx950", "fp8", "fp8", FORMATS["fp8"][2]),
    "fp8, scales along k": ("gfx1201", "fp8", "fp8", (Blocks((1, 128)), Blocks((128, 128)))),
    "int8, narrow scales along m": (
        "gfx942",
        "i8",
        "i8",
        (Blocks((1, 128), "bf16", None, False), None),
    ),
    "int4": ("gfx1100", *FORMATS["int4"]),
    "nvfp4": ("gfx90a", "bf16", "fp4", (None, Blocks((1, 16), "fp8"))),
    "mx": ("gfx950", "fp8", "fp4", ("separate", "separate")),
    "f32": ("gfx908", "f32", "f32", (None, None)),
}


@pytest.mark.parametrize(
    "path", ["lds", *(pytest.param(x, marks=slow) for x in ("direct", "registers"))]
)
@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_gathered_with_their_scales(kind, path):
    """The rows after the last group lie past K, but inside its last block of scales."""
    arch, a, b, scales = KINDS[kind]
    if path == "direct" and not lookup(arch).direct_load_bytes:
        pytest.skip("the chip has no loads that write LDS")
    gemm = Gemm(arch, (130, 40, 288), a, b, output_unit="n", scales=scales, batch=len(ENDS))
    tile = (32, 32, 128 if kind == "mx" else 64)
    solution = Solution(tile=tile, load_a=path, load_scale_a=path, prefetch=1)
    Grouped(gemm, ENDS, sources=50, solution=solution).check()


@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=slow)])
@pytest.mark.parametrize("name", [*SCHEDULES, "ping-pong"])
def test_each_schedule_with_a_gated_and_gathered_product(name, backend):
    ping_pong = {"tile": (64, 32, 64), "waves": (4, 2), "stages": 2, "ping_pong": True}
    case = grouped(fields=SCHEDULES.get(name, ping_pong), sources=50, gated=True, bias=True)
    case.check(case.generate(needing(backend)))


@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=slow)])
def test_the_rows_to_gather_may_be_computed(backend):
    """A line of the tile has 12 chunks, so no layout deals its rows to the lanes."""
    case = grouped(fields=SCHEDULES["overlapped"] | {"tile": (64, 32, 96)}, sources=50)
    command = case.command()
    rows = node.apply("sub", node.convert(node.index("m"), rr.i32), command.groups.rows)
    command = replace(command, groups=replace(command.groups, rows=rows))
    case.check(driver.build(command, case.solution, "gfx942", backend=needing(backend)))


@pytest.mark.parametrize("name", ["plain", "overlapped"])
def test_more_groups_than_a_wave_searches_at_once(name):
    sizes = np.zeros(600, int)
    sizes[[0, 255, 256, 511, 512, 599]] = 3, 40, 1, 2, 33, 5
    grouped(sizes=(90, 32, 64), ends=sizes.cumsum().tolist(), fields=SCHEDULES[name]).check()


@pytest.mark.parametrize("sizes", [(0, 5, 0, 17, 0), (0,) * 5])
def test_empty_and_unaligned_groups(sizes):
    case = Grouped.of("gfx942", (32, 16, 16), np.cumsum(sizes).tolist())
    weights = np.ones((5, 16, 16)) * np.arange(1, 6)[:, None, None]
    arrays = {"A": np.ones((32, 16), rr.bf16.numpy), "B": weights.astype(rr.bf16.numpy)}
    arrays |= {"ends": np.int32(case.ends), "D": np.full((32, 16), np.nan, np.float32)}
    runtime.bind(case.generate(), arrays, case.extents).run()
    expected = [32] * sizes[1] + [64] * sizes[3] + [0] * (32 - sum(sizes))
    np.testing.assert_array_equal(arrays["D"].T, [expected] * 16)


@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=slow)])
@pytest.mark.parametrize("distance", [2**31, 2**32 + 2**20])
def test_experts_may_lie_far_apart(distance, backend):
    case = grouped(sizes=(40, 32, 128), ends=(7, 20, 40), weights="int4", bias=True)
    kernel = case.generate(needing(backend))
    arrays = arrays_of(case, kernel.command)
    runtime.bind(kernel, arrays, case.extents).run()
    expected = arrays["D"].copy()
    memory = np.zeros(2 * distance + 2**20, np.uint8)  # hardly any is touched
    for i, name in enumerate(("B", "scale_B", "zero_B", "bias")):
        near = arrays[name]
        arrays[name] = np.ndarray(
            near.shape, near.dtype, memory, i << 16, (distance, *near.strides[1:])
        )
        arrays[name][...] = near
    arrays["D"][...] = np.nan
    runtime.bind(kernel, arrays, case.extents).run()
    np.testing.assert_array_equal(arrays["D"], expected)


@pytest.mark.parametrize("name", ["plain", "overlapped"])
def test_an_empty_group_costs_no_read_of_its_weights(name):
    """Weights that are not mapped would give a finding."""
    case = grouped(sizes=(50, 64, 256), ends=(0, 0, 40, 40, 40), weights="int4", bias=True)
    case = replace(case, solution=replace(case.solution, **SCHEDULES[name]))
    kernel = case.generate()
    arrays = arrays_of(case, kernel.command)
    launch = runtime.bind(kernel, arrays, case.extents)
    per_group = [arrays[name] for name in ("B", "scale_B", "zero_B", "bias")]
    args = [x[:3] if any(x is its for its in per_group) else x for x in launch.args]
    assert sum(x is not y for x, y in zip(args, launch.args, strict=True)) == len(per_group)
    after_two = emulated(kernel, launch, args)
    arrays["ends"][:] = 40
    first = emulated(kernel, launch, args)
    assert after_two.findings == first.findings == []
    assert after_two.bytes_loaded == first.bytes_loaded
    arrays["ends"][:] = 0, 0, 40, 41, 41
    assert {finding.kind for finding in emulated(kernel, launch, args).findings} >= {"bounds"}


@pytest.mark.parametrize("index_type", ["i32", pytest.param("i64", marks=slow)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_any_ends_and_rows_stay_inside_the_arrays(name, index_type):
    case = grouped(sizes=(70, 40, 136), fields=SCHEDULES[name], sources=9, bias=True)
    case = replace(case, residual=True, index_type=index_type)
    kernel, numbers = case.generate(), np.random.default_rng(0)
    arrays = arrays_of(case, kernel.command)
    for ends in ([70, 0] * 3, [71, 5, -1, 2**31 - 1, -(2**31), 33], [-5, 60, 2, 69, 1, 1000]):
        arrays["ends"][:] = ends
        arrays["rows"][:] = numbers.choice([-(2**31), -1, 0, 8, 9, 2**24, 2**31 - 1], 70)
        report = emulated(kernel, runtime.bind(kernel, arrays, case.extents))
        # Groups that overlap do write the same rows.
        assert [str(x) for x in report.findings if x.kind != "global-race"] == []


@pytest.mark.parametrize("name", ["split", "overlapped"])
def test_the_bits_do_not_depend_on_the_order_of_workgroups(name):
    case = grouped(fields=SCHEDULES[name], sources=50)
    kernel, numbers, results = case.generate(), np.random.default_rng(0), []
    arrays = arrays_of(case, kernel.command)
    for operand in "AB":
        arrays[operand][...] = numbers.normal(size=arrays[operand].shape)
    launch = runtime.bind(kernel, arrays, case.extents)
    for step in (1, -1):
        arrays["D"][...] = np.nan
        order = [(number, 0, 0) for number in range(launch.grid[0])[::step]]
        assert emulated(kernel, launch, workgroups=order).findings == []
        results.append(arrays["D"].tobytes())
    assert results[0] == results[1] and np.isfinite(arrays["D"]).all()


@pytest.mark.parametrize(
    ("arch", "backend"),
    [
        ("gfx950", "asm"),
        *(pytest.param(*x, marks=slow) for x in (("gfx1100", "asm"), ("gfx942", "rocdl"))),
    ],
)
@pytest.mark.parametrize(("dtype", "block"), [(rr.fp8, (1, 128)), (rr.fp4, (1, 32))])
def test_results_are_quantised_from_any_row(dtype, block, arch, backend):
    numbers = np.random.default_rng(0)
    x, w = (numbers.integers(-3, 4, s).astype(rr.bf16.numpy) for s in ((130, 64), (6, 256, 64)))
    ends, sums = np.int32(ENDS), np.zeros((130, 256), np.float32)
    for group, (first, end) in enumerate(zip([0, *ENDS], ENDS, strict=False)):
        sums[first:end] = x[first:end].astype(np.float32) @ w[group].astype(np.float32).T

    def layer(x, w, ends):
        return rr.quantize(rr.grouped_matmul(x, w.mT, ends), dtype, block=block)

    result = rr.compile(layer, x, w, ends, arch=arch, backend=needing(backend))(x, w, ends)
    expected = rr.quantize(sums, dtype, block=block)
    np.testing.assert_array_equal(result.dequantize(), expected.dequantize())


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"stream_k": "Standard"}, "use split_k"), ({"group_size": 2, "group_axis": "n"}, "along m")],
)
def test_refusals(fields, words):
    with pytest.raises(Error, match=words):
        grouped(fields=fields).generate()


def test_rows_are_gathered_from_under_4_gib():
    case = grouped(sizes=(8, 32, 64), ends=(8,), sources=3)
    kernel = case.generate()
    arrays, memory = arrays_of(case, kernel.command), np.zeros(2**32 + 2**20, np.uint8)
    runtime.bind(kernel, arrays, case.extents).run()
    near, expected = arrays["A"], arrays["D"].copy()
    arrays["A"] = np.ndarray(near.shape, near.dtype, memory, strides=(2**30 + 2**28, 2))
    arrays["A"][...], arrays["D"][...] = near, np.nan
    runtime.bind(kernel, arrays, case.extents).run()
    np.testing.assert_array_equal(arrays["D"], expected)
    arrays["A"] = np.ndarray(near.shape, near.dtype, memory, strides=(2**31, 2))
    with pytest.raises(Error, match="A under 4 GiB"):
        runtime.bind(kernel, arrays, case.extents)


@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=slow)])
@pytest.mark.parametrize(
    "arch", [x if x == "gfx942" else pytest.param(x, marks=slow) for x in CHIPS]
)
def test_the_sort(arch, backend):
    check_random_sort(CHIPS.index(arch), arch, most_pairs=300, backend=needing(backend))


@pytest.mark.parametrize(
    "name",
    [
        "gfx942-bf16",
        "gfx950-bf16",
        *(pytest.param(x, marks=slow) for x in ("gfx942-fp8", "gfx950-fp8", "gfx950-mxfp4")),
    ],
)
def test_the_loop_is_the_dense_one(name, tmp_path):
    """Counted in the binaries, for the tuned 256×256 kernels."""
    if not shutil.which("llvm-objdump-22"):
        pytest.skip("needs llvm-objdump-22")
    loopstats = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "loopstats.py"))
    recipe, (arch, kind) = tuned.recipe(name), name.split("-")
    dtype = {"bf16": "bf16", "fp8": lookup(arch).fp8_types[0].name, "mxfp4": "fp4"}[kind]
    scales = ("separate", "separate") if kind == "mxfp4" else (None, None)
    gemm = Gemm(
        arch, (4096,) * 3, dtype, d="bf16", scales=scales, batch=8, solution=recipe.solution
    )

    def figures(kernel):
        (tmp_path / "k.co").write_bytes(kernel.code_object)
        found = loopstats["loop_stats"](tmp_path / "k.co")
        return {x: found[x] for x in found.keys() - {"total_instructions", "sgprs", "vgprs"}}

    dense = figures(tuned.kernel(name))
    for sources in (0, 512):
        assert (
            figures(Grouped(gemm, (0,) * 8, sources, solution=recipe.solution).generate()) == dense
        )


def test_the_tile_follows_the_size_of_a_group():
    command = Grouped.of("gfx950", (8, 1536, 2048), ENDS, d="bf16").command()

    def chosen(groups, rows):
        return Solution.choose(command, "gfx950", {"b": groups, "m": rows, "n": 1536, "k": 2048})

    few, some, many = chosen(512, 8), chosen(128, 128 * 40), chosen(128, 800_000)
    assert few.tile[0] == 16 and 48 <= some.tile[0] <= 96 and many.tile[0] >= 192
    assert few.nontemporal_b and some.nontemporal_b and not many.nontemporal_b


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("fields", [{"load_a": "direct"}, {"load_a": "registers"}], ids=str)
def test_the_estimate_counts_the_registers_of_a_gather(arch, fields):
    """gfx942's loads that write LDS are narrow, so a lane has many rows."""
    fixed = {"tile": (256, 64, 64), "waves": (4, 1), "stages": 1, "prefetch": 1, "lds_prefetch": 0}
    fixed |= fields | {"k_waves": 1, "load_b": "lds"}
    case = Grouped.of(arch, (4096, 64, 4096), ENDS, sources=512, solution=Solution(**fixed))
    request = Request(case.command(), lookup(arch), case.extents, fixed)
    estimated = resources_of(request, designs_for(request, every_tile(request))).registers.item()
    metadata = toolchain.read_code_object(case.generate().code_object).kernel().metadata
    assert estimated >= metadata[".vgpr_count"]


@slow
@pytest.mark.parametrize("rows", [4096, 800_000])
def test_a_gated_fp8_product_that_quantises_gets_a_tile_that_fits(rows):
    """Its sums are scaled, so they stay in VGPRs, and all its fragments must fit the AGPRs."""

    def first_product(x, gate, up, ends):
        gates, ups = (rr.grouped_matmul(x, w.mT, ends) for w in (gate, up))
        return rr.quantize(rr.silu(gates) * ups, rr.fp8, block=(1, 128))

    x = rr.scaled(rr.spec((rows, 2048), rr.fp8), rr.spec((rows, 16), rr.f32), block=(1, 128))
    w = rr.spec((128, 768, 2048), rr.fp8), rr.spec((128, 6, 16), rr.f32)
    w = rr.scaled(*w, block=(128, 128))
    kernel = rr.compile(first_product, x, w, w, rr.spec(128, rr.i32), arch="gfx950")
    sizes = {"b": 128, "m": rows, "n": 768, "k": 2048}
    assert kernel.solution == Solution.choose(kernel.command, "gfx950", sizes)
    assert kernel.solution.tile[0] >= 32
