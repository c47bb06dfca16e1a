"""Products on gfx1012 and gfx1030, which their vector units compute."""

import numpy as np
import pytest
from support import gemms
from support.gemms import Gemm
from support.machine_ir import assert_nothing_added, needs_llvm
from support.random_gemms import chosen_gemm, quantised_gemm, random_gemm
from support.waves import BACKENDS, count, hot_loop

import rocroller as rr

ARCHS = ["gfx1012", "gfx1030"]
TYPES = ["f16", "bf16", "f32", "i8", "f64"]


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setenv("ROCROLLER_EMULATE", "1")


def ragged(arch, dtype, trans="TN"):
    output, solution = "f64" if dtype == "f64" else "f32", {"tile": (32, 32, 8), "waves": (1, 2)}
    return Gemm(arch, (40, 37, 21), dtype, d=output, trans=trans, solution=solution)


def normal(dtype, *shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype.numpy) for shape in shapes]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "trans"), [*zip(TYPES, ["TN", "NT", "NN", "TT", "TN"], strict=True)]
)
def test_each_type(dtype, trans, backend):
    case = ragged("gfx1012", dtype, trans)
    gemms.check(case, gemms.generate(case, backend))


@pytest.mark.slow
@pytest.mark.parametrize("draw", [random_gemm, quantised_gemm])
def test_random_solutions(draw):
    assert gemms.check_unless_refused(draw(seed, ARCHS) for seed in range(6)) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("draw", [random_gemm, quantised_gemm])
def test_chosen_solutions(draw):
    assert gemms.check_unless_refused(chosen_gemm(seed, ARCHS, draw) for seed in range(3)) >= 2


@pytest.mark.slow
@needs_llvm
@pytest.mark.parametrize("dtype", TYPES)
def test_llvm_adds_no_wait_state(dtype):
    assert_nothing_added(gemms.generate(ragged("gfx1012", dtype)).assembly, "gfx1012")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "share"), [(rr.f16, 0.9), (rr.bf16, 0.85)])
def test_the_loop_is_mostly_products_and_fits_the_instruction_cache(dtype, share):
    x = rr.spec((4096, 4096), dtype)
    loop = hot_loop(rr.compile(lambda x, w: x @ w.T, x, x, arch="gfx1030").assembly)
    assert count(loop, "v_dot2c", "v_fmac") > share * len(loop) and 8 * len(loop) <= 32 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [rr.f16, rr.bf16])
def test_attention(dtype):
    q, k, v = normal(dtype, (1, 2, 20, 32), (1, 1, 40, 32), (1, 1, 40, 32))
    found = rr.attention(q, k, v, causal=True, arch="gfx1030").astype(float)
    q, k, v = (x.astype(float) for x in (q, k, v))
    scores = np.where(np.tri(20, 40, 20, dtype=bool), q @ k.mT / 32**0.5, -np.inf)
    np.testing.assert_allclose(found, rr.softmax(scores) @ v, atol=0.01)


@pytest.mark.slow
def test_several_products_with_an_epilogue():
    def layer(x, gate, up):
        return rr.silu(x @ gate.T) * (x @ up.T)

    arrays = normal(rr.f32, (20, 24), (36, 24), (36, 24))
    found = rr.compile(layer, *arrays, arch="gfx1030")(*arrays)
    np.testing.assert_allclose(found, layer(*arrays), atol=1e-4)


@pytest.mark.slow
def test_grouped_products():
    x, w = normal(rr.f16, (30, 32), (3, 32, 24))
    found = rr.grouped_matmul(x, w, np.array([7, 7, 30], np.int32), arch="gfx1030")
    x, w = x.astype(float), w.astype(float)
    np.testing.assert_allclose(found, np.concatenate([x[:7] @ w[0], x[7:] @ w[2]]), atol=0.02)
