"""Kernels for gfx1250 are right, and the emulator and LLVM find nothing in them."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import gemms, tuned
from support.gemms import Blocks, Gemm
from support.machine_ir import assert_nothing_added, needs_llvm
from support.random_gemms import chosen_gemm, random_gemm

import rocroller as rr
from rocroller.amd.rocdl import compiler

slow = pytest.mark.slow
CHIP = "gfx1250"
RAGGED = (72, 40, 416)
MX = ("separate", "separate")
NVFP4 = Blocks((1, 16), "fp8")
E5M3 = Blocks((1, 16), "e5m3")
TYPES = {
    "f32": {"a": "f32"},
    "f16": {"a": "f16"},
    "bf16": {"a": "bf16"},
    "int8": {"a": "i8"},
    "fp8": {"a": "fp8", "b": "bf8"},
    "mxfp8": {"a": "fp8", "scales": MX},
    "mxfp6": {"a": "fp6", "b": "bf6", "scales": MX},
    "mxfp4": {"a": "fp4", "scales": MX},
    "nvfp4": {"a": "fp4", "scales": (NVFP4, NVFP4)},
}
SCHEDULES = {
    "split": {"split_k": 3},
    "stream": {"stream_k": "TwoTile", "workgroups": 3},
    "persistent": {"persistent": True, "workgroups": 2, "overlap_tiles": True},
    "staggered": {"stagger": 2},
}


def chosen(case, **fixed):
    solution = rr.Solution.choose(case.command(), case.arch, case.extents, **fixed)
    return replace(case, solution=solution)


@pytest.mark.parametrize("name", ["bf16", "nvfp4"])
def test_the_chosen_kernel(name):
    gemms.check(chosen(Gemm(CHIP, RAGGED, **TYPES[name])))


@slow
@pytest.mark.parametrize("trans", ["TN", "NT"])
@pytest.mark.parametrize("name", TYPES)
def test_each_type_along_and_across_k(name, trans):
    gemms.check(chosen(Gemm(CHIP, (96, 64, 416), trans=trans, **TYPES[name])))


@slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("path", "trans", "instruction"),
    [
        ("lds", "TT", "buffer_load"),
        ("direct", "NN", "global_load_async_to_lds"),
        ("tensor", "TT", "tensor_load_to_lds"),
    ],
)
def test_each_schedule_on_each_path(schedule, path, trans, instruction):
    fields = {"tile": (32, 32, 64), "load_a": path, "load_b": path, "stages": 2, "swizzle": True}
    case = Gemm(CHIP, RAGGED, trans=trans, solution=fields | SCHEDULES[schedule])
    kernel = gemms.generate(case)
    assert instruction in kernel.assembly[kernel.assembly.index("main loop") :]
    gemms.check(case, kernel)


@slow
@pytest.mark.parametrize(
    "problem",
    [
        {"a": "fp8", "b": "fp4", "scales": (Blocks((1, 32), "e8m0"), Blocks((1, 32), "fp8"))},
        {"a": "fp4", "scales": (E5M3, E5M3)},
        {"a": "fp4", "b": "fp8", "scales": (Blocks((1, 32), "e5m3"), "separate")},
        {"a": "fp6", "b": "bf8", "scales": (Blocks((1, 16), "e8m0"), "single")},
        {"a": "fp8", "scales": (Blocks((1, 128)), Blocks((128, 128)))},
        {"a": "bf16", "b": "u4", "scales": (None, Blocks((1, 128), "bf16", "u8"))},
        {"a": "f16", "b": "fp4", "scales": (None, NVFP4)},
    ],
)
def test_other_scales_and_narrow_weights(problem):
    gemms.check(chosen(Gemm(CHIP, RAGGED, output_unit="n", **problem)))


@slow
def test_a_chip_with_no_such_instruction_dequantises_nvfp4():
    gemms.check(chosen(Gemm("gfx950", RAGGED, **TYPES["nvfp4"])))


@slow
def test_random_solutions_and_chosen_ones():
    assert gemms.check_unless_refused(random_gemm(seed, [CHIP]) for seed in range(4)) >= 3
    assert gemms.check_unless_refused(chosen_gemm(seed, [CHIP]) for seed in range(2)) == 2


@slow
@pytest.mark.parametrize("name", ["bf16", "mxfp4"])
def test_a_tile_that_takes_most_of_the_registers(name):
    case = Gemm(CHIP, (264, 40, 1056), **TYPES[name])
    case = chosen(case, tile=(256, 256, 64 if name == "bf16" else 256), waves=(2, 2), split_k=1)
    kernel = gemms.generate(case)
    assert int(re.search(r"; (\d+) VGPRs", kernel.assembly)[1]) > 768
    gemms.check(case, kernel)


@slow
@pytest.mark.skipif(not compiler.is_installed(), reason="needs the mlir extra")
@pytest.mark.parametrize(
    ("name", "trans", "path"), [("bf16", "NT", "tensor"), ("nvfp4", "TN", "direct")]
)
def test_the_rocdl_back_end(name, trans, path):
    fields = {"tile": (32, 32, 128), "load_a": path, "stages": 2}
    case = Gemm(CHIP, RAGGED, trans=trans, solution=fields, **TYPES[name])
    gemms.check(case, gemms.generate(case, "rocdl"))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Gemm("gfx950", RAGGED, solution={"load_a": "tensor"}), "gfx950 has no tensor loads"),
        (Gemm("gfx950", RAGGED, "fp4", scales=(E5M3, E5M3)), "takes no scales in e5m3"),
        (Gemm(CHIP, RAGGED, "fp4", scales=(E5M3, NVFP4)), "the same blocks in e5m3 or e8m0"),
        (Gemm(CHIP, RAGGED, "f64", d="f64"), "no matrix instruction for f64"),
        (Gemm(CHIP, RAGGED, "i8", scales=(Blocks((1, 32)), None)), "each 32 along K"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(rr.Error, match=message):
        gemms.generate(case)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16)


def norm(x, w):
    return rr.rms_norm(x, w, 1e-5)


def attention(q, k, v):
    return rr.attention(q, k, v, causal=True)


def plain_attention(q, k, v):
    weights = np.tril(np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])))
    return weights / weights.sum(-1, keepdims=True) @ v


def gated(x, gate, up):
    return rr.silu(x @ gate.T) * (x @ up.T)


LAYERS = {
    norm: [(9, 1000), (1000,)],
    attention: [(1, 2, 77, 64)] * 3,
    gated: [(33, 72), (40, 72), (40, 72)],
}


@slow
@pytest.mark.parametrize(
    ("layer", "reference"), [(norm, norm), (attention, plain_attention), (gated, gated)]
)
def test_a_layer_equals_numpy(layer, reference):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(LAYERS[layer])]
    kernel = rr.compile(layer, *arrays, arch=CHIP)
    expected = reference(*(x.astype(np.float32) for x in arrays))
    np.testing.assert_allclose(kernel(*arrays), expected, 4e-3, 4e-3)


@slow
@needs_llvm
@pytest.mark.parametrize("layer", LAYERS)
def test_llvm_adds_nothing_to_a_layer(layer):
    specs = (rr.spec(shape, rr.bf16) for shape in LAYERS[layer])
    assert_nothing_added(rr.compile(layer, *specs, arch=CHIP).assembly, CHIP)


@slow
@pytest.mark.parametrize(("name", "most"), [("bf16", 1.7), ("mxfp4", 1.5)])
def test_a_tuned_loop_is_lean(name, most, monkeypatch):
    """Triton 3.9's loops have more, as the benchmark prints."""
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    script = runpy.run_path(str(folder / "gfx1250_loops.py"))
    counts = script["loop_counts"](tuned.kernel(f"{CHIP}-{name}").code_object)
    others, vector, *_ = script["per_product"](counts)
    assert vector == 0 and others < most
