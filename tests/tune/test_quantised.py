"""What is tuned for block scales and narrow weights is found by a call on such operands."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.client import run

import rocroller as rr
from rocroller.runtime import choosing, tuning_table

RNG = np.random.default_rng(0)
WEIGHTS = "M,N,K,trans_A,type_A,type_B,scaleType_B,scaleBlock_B,zeroType_B\n"
AITER, SHUFFLED = "a8w8_blockscale_tuned_gemm.csv", "a8w8_blockscale_bpreshuffle_tuned_gemm.csv"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCROLLER_EMULATE", "1")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def quantised(rows, k, dtype, block, scale=np.float32, zeros=False, order="C"):
    shape = (-(-rows // block[0]), -(-k // (block[1] or k)))
    scales = np.asarray(RNG.uniform(0.5, 1, shape), scale, order=order)
    points = RNG.integers(0, 8, shape, np.uint8) if zeros else None
    codes = RNG.integers(0, 8, (rows, k)).astype(float).astype(dtype.numpy)
    return rr.scaled(codes, scales, dtype, block=block, zeros=points)


def deepseek(m, n, k, dtype=rr.fp8_fnuz, is_shuffled=False):
    x = quantised(m, k, dtype, (1, 128), order="F" if is_shuffled else "C")
    w = quantised(n, k, dtype, (128, 128))
    return x, rr.shuffle(w) if is_shuffled else w


def halves(m, k):
    return RNG.uniform(0, 1, (m, k)).astype(np.float16)


def values(operand):
    return operand.dequantize() if isinstance(operand, rr.Scaled) else operand.astype(np.float32)


CASES = [
    (AITER, "M,N,K\n16,256,256", lambda: deepseek(16, 256, 256)),
    (
        "mine.csv",
        WEIGHTS + "4,64,256,T,half,uint4,half,1x128,uint8",
        lambda: (halves(4, 256), quantised(64, 256, rr.u4, (1, 128), np.float16, True)),
    ),
]
OTHER_CASES = [
    (AITER, "M,N,K\n16,256,128", lambda: deepseek(16, 256, 128)),
    (AITER, "M,N,K\n16,64,128", lambda: deepseek(16, 64, 128)),
    (SHUFFLED, "M,N,K\n16,256,256", lambda: deepseek(16, 256, 256, is_shuffled=True)),
    (SHUFFLED, "M,N,K\n1,128,256", lambda: deepseek(1, 128, 256, is_shuffled=True)),
    (
        "mine.csv",
        "M,N,K,trans_A,dtype,scaleType_A,scaleType_B,scaleBlockSize,scaleBlock_B\n"
        "16,256,256,T,int8,f32,f32,128,128x128",
        lambda: deepseek(16, 256, 256, rr.i8),
    ),
    (
        "mine.csv",
        WEIGHTS + "4,64,256,T,half,uint8,float,1x65536,uint8",
        lambda: (halves(4, 256), quantised(64, 256, rr.u8, (1, None), zeros=True)),
    ),
    (
        "hipblaslt.log",
        "hipblaslt-bench -m 64 -n 4 -k 256 --transA T --a_type f4_r --scaleA 6",
        lambda: (halves(4, 256), quantised(64, 256, rr.fp4, (1, 16), rr.fp8.numpy)),
    ),
    (
        "mine.csv",
        "M,N,K,trans_A,dtype,scale_A,scale_B\n16,64,256,T,fp4,Separate,Separate",
        lambda: [rr.quantize(halves(rows, 256), rr.fp4) for rows in (16, 64)],
    ),
]


@pytest.mark.parametrize(
    ("name", "text", "operands"),
    CASES + [pytest.param(*case, marks=pytest.mark.slow) for case in OTHER_CASES],
)
def test_matmul_and_jit_use_the_entry(name, text, operands, monkeypatch):
    Path(name).write_text(text)
    outcome = run(f"tune {name} --arch=gfx942 --budget 1 -j 1")
    assert outcome.code == 0 and "checked" in outcome.out and "no effect" not in outcome.err
    table = json.loads(tuning_table.path().read_text())
    table["entries"][0]["solution"]["scheduler"] = "Sequential"  # which the chooser never picks
    tuning_table.path().write_text(json.dumps(table))
    used, first_usable = [], choosing.first_usable

    def spy(*args):
        launcher = first_usable(*args)
        used.append(launcher.generated.solution.scheduler)
        return launcher

    monkeypatch.setattr(choosing, "first_usable", spy)
    x, w = operands()
    product = rr.matmul(x, w.T, arch="gfx942")
    layer = rr.jit(lambda x, w: rr.relu(x @ w.T).astype(product.dtype), arch="gfx942")
    for result in (product, layer(x, w)):
        wanted = values(x) @ values(w).T
        wanted = wanted if result is product else wanted.clip(0)
        np.testing.assert_allclose(result.astype(float), wanted, 2**-7, 0.05)
    assert used == ["Sequential"] * 2
