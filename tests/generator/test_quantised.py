"""Quantised operands on AMD's chips: exact results with any Solution, and what is refused."""

from dataclasses import replace

import numpy as np
import pytest
from support import gemms
from support.gemms import Blocks, Gemm
from support.random_gemms import chosen_gemm, quantised_gemm

import rocroller as rr
from rocroller.errors import Error, OutOfRegistersError, UnsupportedError
from rocroller.target import lookup

FP8_CHIPS = ["gfx942", "gfx950", "gfx1201"]
DEEPSEEK = Blocks((1, 128)), Blocks((128, 128))


def check_random(seeds, backend=None):
    assert gemms.check_unless_refused(map(quantised_gemm, seeds), backend) >= len(seeds) // 4


def test_random_formats_and_solutions():
    check_random(range(8))


@pytest.mark.slow
def test_more_random_formats_and_solutions():
    check_random(range(100, 160))


@pytest.mark.slow
def test_random_formats_through_llvm():
    pytest.importorskip("flydsl")
    check_random(range(212, 222), "rocdl")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_llvm_keeps_descriptors_in_scalar_registers(arch):
    pytest.importorskip("flydsl")
    scales = None, Blocks((1, 32), "f16", along_k=False)
    case = Gemm(arch, (30, 50, 200), "bf16", "i8", trans="NT", scales=scales, align=1)
    kernel = gemms.generate(case, "rocdl")
    assert "s_cbranch_execnz" not in kernel.assembly
    gemms.check(case, kernel)


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 46), marks=pytest.mark.slow)])
def test_the_chooser_has_a_solution_for_every_format(seeds):
    for seed in seeds:
        gemms.check(chosen_gemm(seed, draw=quantised_gemm))


@pytest.mark.parametrize("arch", FP8_CHIPS)
@pytest.mark.parametrize(
    "fixed",
    [{"tile": (32, 64, k)} for k in (64, 128, 256)]
    + [{"tile": (32, 256, 128), "split_k": 2}, {"tile": (32, 32, 128), "k_waves": 2}],
    ids=str,
)
def test_a_partial_last_block_of_scales(arch, fixed):
    ones = np.ones((192, 192), lookup(arch).fp8_types[0].numpy)
    x = rr.scaled(ones[:3], np.array([[1, 2]] * 3, np.float32), block=(1, 128))
    w = rr.scaled(ones, np.array([[3, 4], [5, 6]], np.float32), block=(128, 128))
    kernel = rr.compile(lambda x, w: x @ w.T, x, w, arch=arch, solution=fixed)
    np.testing.assert_array_equal(kernel(x, w), [[896] * 128 + [1408] * 64] * 3)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1201"])
def test_mx_operands_run_without_the_instruction(arch):
    scales, solution = ("separate", "separate"), {"tile": (32, 32, 64)}
    gemms.check(Gemm(arch, (20, 40, 160), "fp4", "fp8", scales=scales, solution=solution))


def test_ocp_mxfp8_runs_where_fp8_has_another_encoding():
    x = rr.quantize(np.random.default_rng(0).integers(-8, 9, (20, 96)).astype(np.float32), rr.fp8)
    result = rr.matmul(x, x.T, out_dtype=rr.f32, arch="gfx942")
    np.testing.assert_array_equal(result, x.dequantize() @ x.dequantize().T)


def test_the_graph_of_a_kernel_with_block_scales_assembles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = Gemm("gfx942", (64, 128, 256), "i8", scales=DEEPSEEK)
    with rr.settings.override(kernel_analysis=True, serialize_kernel_graph=True):
        assert "k div 128" in gemms.generate(case).assembly


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"solution": {"tile": (64, 96, 128)}}, "cut across those"),
        ({"solution": {"tile": (64, 64, 96)}}, "cut across those"),
        ({"a": "u4", "b": "i8"}, "for weights alone"),
        ({"scales": (Blocks((1, 48)), None)}, "multiple of 32"),
        ({"scales": (Blocks((1, 128), zero="u8"), None)}, "for weights alone"),
        (
            {"a": "bf16", "scales": (None, Blocks((1, 16))), "solution": {"tile": (64, 64, 16)}},
            "of 32",
        ),
    ],
)
def test_refusals(changes, words):
    case = Gemm("gfx942", (64, 128, 256), "i8", "i8", scales=DEEPSEEK)
    with pytest.raises(Error, match=words):
        gemms.generate(replace(case, **changes))


@pytest.mark.slow
def test_a_spill_that_llvm_would_lose_is_refused():
    pytest.importorskip("flydsl")
    with pytest.raises(OutOfRegistersError, match="while no lane is active"):
        gemms.generate(quantised_gemm(3014), "rocdl")


def test_packed_weights_must_run_along_k():
    with pytest.raises(UnsupportedError, match="packed along K"):
        gemms.generate(Gemm("gfx942", (64, 64, 64), "bf16", "u4", trans="TT"))
