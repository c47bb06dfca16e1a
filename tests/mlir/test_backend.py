"""The ROCDL back end gives what the assembly back end gives."""

from pathlib import Path

import numpy as np
import pytest
from support import gemms
from support.client import gemm
from support.random_gemms import random_gemm

import rocroller as rr
from rocroller.amd.rocdl import compiler
from rocroller.errors import Error

ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1201"]
needs_mlir = pytest.mark.skipif(not compiler.is_installed(), reason="needs the [mlir] extra")


@needs_mlir
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 12))]
)
@pytest.mark.parametrize("arch", ARCHS)
def test_both_back_ends_give_the_exact_product(arch, seed):
    case = random_gemm(100 * ARCHS.index(arch) + seed, [arch])
    try:
        kernel = gemms.generate(case)
    except Error as refusal:
        pytest.skip(str(refusal))
    gemms.check(case, kernel)
    gemms.check(case, gemms.generate(case, "rocdl"))


def layer(x, w, bias):
    y = rr.gelu(x @ w.T + bias)
    return rr.where(y > 0.5, y, -y).astype(rr.bf16), (y * 9).astype(rr.i8) ^ 5


def elementwise(x, w, bias):
    return rr.maximum(x / (1 + abs(x)), rr.tanh(x)), (rr.random_bits(x, 3) >> 7).astype(rr.f32)


@needs_mlir
@pytest.mark.parametrize(
    "arch", [ARCHS[1], *(pytest.param(a, marks=pytest.mark.slow) for a in ARCHS[::2] + ARCHS[3:])]
)
@pytest.mark.parametrize("function", [layer, elementwise])
def test_epilogues_and_elementwise_kernels_agree(arch, function):
    random = np.random.default_rng(0)
    x, w, bias = (
        (random.integers(-4, 5, shape) / 8).astype(np.float16) for shape in [(37, 40), (21, 40), 21]
    )
    ours, llvms = (
        rr.compile(function, x, w, bias, arch=arch, backend=b)(x, w, bias) for b in ("asm", "rocdl")
    )
    for one, other in zip(ours, llvms, strict=True):
        np.testing.assert_allclose(one.astype(float), other.astype(float), rtol=2**-10)


def test_the_text_needs_no_extra(monkeypatch):
    monkeypatch.setattr(compiler, "is_installed", lambda: False)
    monkeypatch.setenv("ROCROLLER_CACHE", "0")
    assert gemm("generate --mlir k.mlir --hgemm --mac_k=32").code == 0
    assert "rocdl.mfma.f32.32x32x8f16" in Path("k.mlir").read_text()
    assert "pip install flydsl==0.5.0" in gemm("--backend=rocdl --M=8 --N=8 --K=8").err
    x = np.ones(64, np.float32)
    kernel = rr.compile(lambda x: x + 1, x, backend="rocdl", workgroup_size=(8, 4))
    assert "rocdl.reqd_work_group_size = array<i32: 8, 4, 1>" in kernel.mlir
    with pytest.raises(Error, match="flydsl"):
        kernel(x)
