"""Generated GEMMs give exact results on the emulator, with no finding and no stray store."""

from dataclasses import replace

import numpy as np
import pytest
from support import gemms
from support.gemms import Gemm
from support.random_gemms import random_gemm

from rocroller import dtypes, runtime
from rocroller.contract import COUNTER_BYTES
from rocroller.errors import Error, InternalError, UnsupportedError
from rocroller.solution import Solution
from rocroller.solution.solution import SCHEDULERS
from rocroller.target import CHIPS

PIPELINED = {"stages": 2, "prefetch": 1, "lds_prefetch": 1, "interleave": True, "swizzle": True}


def check_random(seeds):
    ran = 0
    for seed in seeds:
        case = random_gemm(seed)
        try:
            kernel = gemms.generate(case)
        except InternalError:
            raise
        except Error as refusal:
            assert "; use " in str(refusal), case
            continue
        print(seed, case)
        gemms.check(case, kernel)
        ran += 1
    assert ran >= len(seeds) // 2


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_shapes_strides_tiles_and_schedulers(first):
    check_random(range(first, first + 10))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(40, 440, 50))
def test_many_more_random_gemms(first):
    check_random(range(first, first + 50))


EVERY_INSTRUCTION = {
    f"{name}-{row.mnemonic}-{row.a}-{row.b}": (name, row)
    for name in ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1200")
    for row in CHIPS[name].instructions
    if row.a in dtypes.ALL  # no array is xf32
}


@pytest.mark.slow
@pytest.mark.parametrize("trans", ["TN", "NT"])
@pytest.mark.parametrize("name", EVERY_INSTRUCTION)
def test_every_matrix_instruction(name, trans):
    arch, row = EVERY_INSTRUCTION[name]
    solution = {"tile": (64, 64, 2 * row.k), "instruction": row.shape}
    scales = ("separate", "separate") if row.scaled else (None, None)
    output = "f64" if row.a is dtypes.f64 else "f32"
    types = (row.a.name, row.b.name, output, row.accumulator.name)
    gemms.check(
        Gemm(arch, (72, 40, 2 * row.k + 8), *types, trans, scales=scales, solution=solution)
    )


@pytest.mark.parametrize("trans", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("k", [0, 1, 3, 133])
def test_a_wide_load_brings_nothing_of_the_next_row(trans, k):
    gemms.check(Gemm("gfx942", (67, 35, k), trans=trans, solution=PIPELINED))


@pytest.mark.parametrize("k", [192, 288, 33])
def test_scales_past_the_end_of_k_are_not_read(k):
    solution = {"tile": (64, 64, 256), "instruction": (32, 32, 64)}
    scales = ("separate", "separate")
    gemms.check(Gemm("gfx950", (64, 64, k), "fp4", scales=scales, pad=1, solution=solution))


def test_a_nan_scale_spoils_only_its_row():
    case = Gemm(
        "gfx950",
        (64, 64, 256),
        "fp4",
        scales=("separate", "separate"),
        solution={"tile": (64, 64, 256)},
    )
    ones, scales = np.full((64, 128), 0x22, np.uint8), np.full((64, 8), 127, np.uint8)
    poisoned, d = scales.copy(), np.zeros((64, 64), np.float32, order="F")
    poisoned[5, 3] = 0xFF
    arguments = {"A": ones, "B": ones, "scale_A": poisoned, "scale_B": scales, "C": None, "D": d}
    runtime.bind(gemms.generate(case), arguments | {"alpha": 1, "beta": 0}).run()
    assert np.isnan(d[5]).all() and (np.delete(d, 5, 0) == 256).all()


@pytest.mark.parametrize("schedule", [{}, {"stream_k": "Standard", "workgroups": 3}])
@pytest.mark.parametrize("c", [np.full((70, 64), np.nan, np.float32, order="F"), None])
def test_c_is_not_read_when_beta_is_zero(schedule, c):
    kernel = gemms.generate(Gemm("gfx942", (70, 64, 128), solution=schedule))
    a, b = np.ones((70, 128), np.float16), np.ones((64, 128), np.float16)
    d = np.zeros((70, 64), np.float32, order="F")
    runtime.bind(kernel, {"A": a, "B": b, "C": c, "D": d, "alpha": 1, "beta": -0.0}).run()
    assert (d == 128).all()


@pytest.mark.parametrize("mode", ["Standard", "TwoTile", "TwoTileDPFirst"])
def test_stream_k_leaves_its_scratch_ready(mode):
    case = Gemm("gfx942", (190, 130, 256), solution=PIPELINED | {"stream_k": mode})
    kernel, workspace = gemms.generate(case), np.zeros(COUNTER_BYTES + 2**22, np.uint8)
    for seed, workgroups in enumerate([4, 36, 64]):
        gemms.check(
            case, kernel, seed, launch_parameters={"workgroups": workgroups}, workspace=workspace
        )
        assert not workspace[:COUNTER_BYTES].any()


@pytest.mark.parametrize(
    "schedule", [{}, {"stream_k": "Standard", "workgroups": 3}, {"split_k": 3}]
)
@pytest.mark.parametrize("sizes", [(64, 64, 0), (0, 64, 64), (64, 0, 0)])
def test_empty_sizes(schedule, sizes):
    gemms.check(Gemm("gfx950", sizes, solution=PIPELINED | schedule))


def test_tensors_over_4_gib():
    """Only the pages that hold elements are ever touched."""
    m, n, k, leading = 64, 128, 64, 2**24
    kernel = gemms.generate(Gemm("gfx942", (m, n, k), "f32", solution={"tile": (64, 32, 32)}))
    a = np.arange(m * k, dtype=np.float32).reshape(m, k) % 7
    b = np.zeros((n, leading), np.float32)[:, :k]
    b[...] = np.arange(n * k).reshape(n, k) % 5
    d = np.zeros((n, leading), np.float32)[:, :m].T
    runtime.bind(kernel, {"A": a, "B": b, "C": None, "D": d, "alpha": 1, "beta": 0}).run()
    np.testing.assert_array_equal(d, a @ b.T)


def test_a_tile_that_spans_4_gib_is_refused_before_launch():
    kernel = gemms.generate(Gemm("gfx942", (64, 64, 64), "f32"))
    b, d = np.zeros((64, 2**24), np.float32)[:, :64], np.zeros((64, 64), np.float32, order="F")
    with pytest.raises(Error, match="strides of B so small that one tile spans under 4 GiB"):
        runtime.bind(kernel, {"A": d.T, "B": b, "C": None, "D": d, "alpha": 1, "beta": 0})


@pytest.mark.parametrize("path", ["lds", "direct"])
def test_eight_waves_hand_over_lds_without_a_race(path):
    solution = PIPELINED | {"tile": (128, 128, 32), "waves": (4, 2), "load_a": path, "load_b": path}
    gemms.check(Gemm("gfx942", (128, 128, 160), "f32", solution=solution))


def test_the_schedulers_differ_and_are_all_right():
    listings = set()
    for scheduler in SCHEDULERS:
        case = Gemm("gfx942", (64, 64, 200), solution=PIPELINED | {"scheduler": scheduler})
        kernel = gemms.generate(case)
        gemms.check(case, kernel)
        listings.add(kernel.code_object)
    assert len(listings) == len(SCHEDULERS)


@pytest.mark.parametrize(
    ("arch", "type_", "solution", "error", "words"),
    [
        ("gfx1100", "f32", {}, UnsupportedError, "no matrix instruction for f32"),
        ("gfx908", "f64", {}, UnsupportedError, "these do: gfx90a"),
        ("gfx942", "fp8", {}, Error, "fp8_fnuz.*rr.convert_fp8"),
        ("gfx942", "f16", {"tile": (72, 64, 64)}, Error, "multiple of 32"),
        ("gfx942", "f16", {"waves": (8, 4)}, Error, "2048 threads"),
        ("gfx942", "f16", {"tile": (256, 256, 64), "stages": 2}, Error, "131072 bytes of LDS"),
        ("gfx942", "f16", {"tile": (256, 256, 64), "prefetch": 4}, Error, "VGPRs.*smaller tile"),
        ("gfx942", "f16", {"instruction": (16, 16, 8)}, Error, "use 16x16x16 or 32x32x8"),
    ],
)
def test_a_solution_that_cannot_work_is_refused(arch, type_, solution, error, words):
    with pytest.raises(error, match=words):
        gemms.generate(Gemm(arch, (64, 64, 64), type_, solution=solution))


@pytest.mark.parametrize(
    "field", [{"tile": (64, 64)}, {"stages": 0}, {"scheduler": "Best"}, {"swizzle": "yes"}]
)
def test_a_field_with_a_bad_value_is_named(field):
    with pytest.raises(Error, match=f"{next(iter(field))} cannot be"):
        Solution(**field)


def test_gfx1100_preloads_sixteen_scalar_registers():
    """Fewer meet a fault of that chip, which LLVM calls user-sgpr-init16-bug."""
    case = Gemm("gfx1100", (130, 70, 32))
    kernel = gemms.generate(case)
    assert ".amdhsa_user_sgpr_count 15" in kernel.assembly
    gemms.check(case, kernel)


def test_the_chooser_leaves_room_for_six_bit_operands():
    case = Gemm("gfx950", (130, 24, 57), "fp6", "bf8", "bf16", scales=("separate", "single"))
    sizes = dict.fromkeys("mnk", 4096)
    solution = Solution.choose(case.command(), case.arch, sizes, tile=(128, 192, 256))
    gemms.check(replace(case, solution=solution))


@pytest.mark.parametrize("field", ["stagger", "fixed_order"])
def test_an_array_is_no_value_of_a_field(field):
    with pytest.raises(Error, match=f"{field} cannot be"):
        Solution(**{field: np.zeros(2)})
