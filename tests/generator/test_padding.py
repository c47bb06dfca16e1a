"""Padding of any content never reaches a result."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import gemms
from support.gemms import Gemm
from support.random_gemms import random_gemm

import rocroller as rr
from rocroller.amd.rocdl import compiler

needs_mlir = pytest.mark.skipif(not compiler.is_installed(), reason="needs the [mlir] extra")
BACKENDS = ["asm", pytest.param("rocdl", marks=needs_mlir)]
POISONS = (0xFF, 0xFF, 0x80, 0x7C)  # NaN in most types; NaN in the FNUZ ones; infinity in bf8


@pytest.mark.parametrize("shuffled", ["scales", "both"])
def test_unset_columns_of_shuffled_scales(shuffled):
    ones = rr.shuffle(rr.quantize(np.ones((40, 2880), np.float32), rr.fp4), shuffled)
    scales = np.where(ones.scales == 0, np.uint8(0xFF), ones.scales)
    assert (scales == 0xFF).sum() == 64 * 96 - 40 * 90
    x = rr.scaled(ones.data, scales, rr.fp4, (40, 2880), shuffled)
    assert (rr.matmul(x, x.T, arch="gfx950", out_dtype=rr.f32) == 2880).all()


@pytest.mark.parametrize("shuffled", [None, "both"])
@pytest.mark.parametrize(("dtype", "k"), [(rr.fp4, 301), (rr.fp6, 290)])
def test_a_shape_that_leaves_out_stored_elements(dtype, k, shuffled):
    x = rr.quantize(np.full((16, 320), 2, np.float32), dtype)
    x = rr.shuffle(x) if shuffled else x
    x = rr.scaled(x.data, x.scales, dtype, (16, k), shuffled)
    assert (rr.matmul(x, x.T, arch="gfx950", out_dtype=rr.f32) == 4 * k).all()


def padded_gemm(seed):
    """A random GEMM with a ragged K, in which something is shuffled if its types allow."""
    pick = random.Random(seed)
    case = random_gemm(seed, ["gfx950"] if seed % 3 else ["gfx90a", "gfx942", "gfx1201"])
    m, n, k = case.solution["tile"]
    scales = case.scales
    if any(scales):
        k = 256 * case.solution["k_waves"]
        scales = tuple(pick.choice(["shuffled", "shuffled", "separate"]) for _ in "ab")
    depth = pick.randint(1, 3 * k)
    return replace(
        case,
        sizes=(pick.randint(1, m), pick.randint(1, n), pick.choice([depth, -(-depth // 32) * 32])),
        trans="TN",
        accumulator=None,
        scales=scales,
        shuffled_a=pick.random() < 0.3,
        shuffled_b=pick.random() < 0.7,
        poison=pick.choice(POISONS),
        solution=case.solution | {"tile": (m, n, k)},
    )


def sweep(seeds, backend):
    assert gemms.check_unless_refused(map(padded_gemm, seeds), backend) >= len(seeds) // 3


def test_random_gemms_with_poisoned_padding():
    sweep(range(10), "asm")


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_more_random_gemms_with_poisoned_padding(backend):
    sweep(range(10, 130 if backend == "asm" else 30), backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("path", ["registers", "lds", "direct"])
@pytest.mark.parametrize("schedule", [{}, {"split_k": 2}, {"stream_k": "Standard"}], ids=str)
def test_each_way_of_loading_shuffled_data_and_scales(backend, path, schedule):
    paths = {f"load_{name}": path for name in ("a", "b", "scale_a", "scale_b")}
    solution = {"tile": (64, 64, 256), "instruction": (16, 16, 128), "workgroups": 3}
    case = Gemm(
        "gfx950",
        (40, 72, 601),
        "fp8",
        "fp4",
        scales=("shuffled", "shuffled"),
        shuffled_a=True,
        shuffled_b=True,
        solution=solution | paths | schedule,
    )
    gemms.check(case, gemms.generate(case, backend))


@pytest.mark.parametrize("k", [1000, 1152])
def test_scales_that_are_fetched_several_tiles_at_once(k):
    solution = {"tile": (64, 64, 128), "prefetch": 1, "scale_tiles": 4}
    solution |= {"load_scale_a": "lds", "load_scale_b": "lds"}
    scales = ("separate", "separate")
    gemms.check(Gemm("gfx950", (40, 24, k), "fp4", scales=scales, pad=3, solution=solution))
