"""gfx1250 binaries that we did not write: Triton's and AITER's."""

import ml_dtypes
import numpy as np
import pytest
from support import foreign_aiter_gfx1250 as aiter
from support.triton_versions import need_triton_for

from rocroller import emulator, toolchain
from rocroller.emulator.isa import operations
from rocroller.emulator.isa.chips import CHIPS

pytestmark = pytest.mark.slow

BF16, FP8, BF8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
TILE = {"BM": 64, "BN": 64, "BK": 64}


@pytest.fixture
def triton():
    need_triton_for("gfx1250")
    from support import foreign_triton_gfx1250

    return foreign_triton_gfx1250


def launch(triton, kernel, grid, args, having, **constants):
    """Run a kernel that must have the instructions `having`, and give no finding."""
    code_object, lds = triton.compiled(getattr(triton, kernel), args, **constants)
    text = "\n".join(each.text for each in toolchain.disassemble(code_object))
    assert not [name for name in having.split() if name not in text]
    args = [*(np.int32(arg) if isinstance(arg, int) else arg for arg in args), None, None]
    report = emulator.run(code_object, grid, 128, args, dynamic_lds=lds)
    assert not report.findings, str(report.findings[0])
    assert emulator.estimate(code_object, grid, 128, args, dynamic_lds=lds).microseconds > 0


def small(dtype, *shape):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(
    ("kernel", "dtype", "tile", "having"),
    [
        ("ragged_gemm", BF16, TILE, "global_load_async_to_lds ds_load_tr16 16x16x32_bf16"),
        ("ragged_gemm", FP8, TILE, "ds_load_tr8 16x16x64_fp8_fp8"),
        ("ragged_gemm", BF8, TILE | {"BK": 128}, "16x16x128_bf8_bf8"),
        ("ragged_gemm", np.int8, TILE, "16x16x64_iu8"),
        ("ragged_gemm", np.float32, TILE | {"BK": 16}, "16x16x4_f32"),
        ("ragged_gemm", np.float16, {"BM": 256, "BN": 256, "BK": 32}, "s_set_vgpr_msb"),
        ("described_gemm", BF16, TILE, "tensor_load_to_lds tensor_store_from_lds"),
        ("described_gemm", FP8, TILE | {"BK": 128, "stages": 3}, "tensor_load_to_lds"),
    ],
)
def test_tritons_ragged_gemms(triton, kernel, dtype, tile, having):
    m, n, k = 100, 112, 432
    a, b = small(dtype, m, k), small(dtype, k, n)
    c = np.zeros((m, n), np.int32 if dtype is np.int8 else np.float32)
    grid = -(-m // tile["BM"]), -(-n // tile["BN"])
    launch(triton, kernel, grid, [a, b, c, m, n, k], having, **tile)
    assert (c == a.astype(float) @ b.astype(float)).all()


def quantised(element, block, seed):
    """64 rows of 256: their codes, scales and values. Blocks of 16 have E4M3 scales."""
    random = np.random.default_rng(seed)
    if element == "e2m1":
        codes = random.integers(0, 256, (64, 128), np.uint8)
        values = aiter.fp4_values(codes)
    else:
        values = random.integers(-4, 5, (64, 256))
        codes = values.astype({"e4m3": FP8, "e5m2": BF8}[element]).view(np.uint8)
    if block == 16:
        factors = random.choice([0.5, 1, 1.5], (64, 16))
        return codes, factors.astype(FP8), values * factors.repeat(16, 1)
    scales = random.integers(126, 129, (64, 8), np.uint8)
    return codes, scales, values * np.exp2(scales - 127.0).repeat(32, 1)


@pytest.mark.parametrize(
    ("of_a", "of_b", "block"),
    [("e4m3", "e2m1", 32), ("e2m1", "e5m2", 32), ("e5m2", "e4m3", 32), ("e2m1", "e2m1", 16)],
)
def test_tritons_scaled_products(triton, of_a, of_b, block):
    (a, for_a, x), (b, for_b, y) = quantised(of_a, block, 0), quantised(of_b, block, 1)
    c, having = np.zeros((64, 64), np.float32), "v_wmma_scale" + ("16" if block == 16 else "_")
    sizes = {"A_BYTES": a.shape[1], "B_BYTES": b.shape[1], "SCALES": 256 // block}
    launch(triton, "scaled_product", 1, [a, for_a, b, for_b, c], having, A=of_a, B=of_b, **sizes)
    assert (c == x @ y.T).all()


@pytest.mark.parametrize("element", ["e2m1", "e4m3"])
def test_tritons_scaled_conversions(triton, element):
    a, (b, scales, values) = small(BF16, 64, 256), quantised(element, 32, 0)
    c, constants = np.zeros((64, 64), np.float32), {"B": element, "B_BYTES": b.shape[1]}
    launch(triton, "weight_only_product", 1, [a, b, scales, c], "v_cvt_scale_pk8", **constants)
    assert (c == a.astype(float) @ values.T).all()


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_tritons_softmax(triton):
    x, y = small(BF16, 3, 1001), np.zeros((3, 1001), np.float32)
    launch(triton, "softmax", 3, [x, y, 1001], "v_exp_f32 s_wait_xcnt", BLOCK=1024)
    np.testing.assert_allclose(y, softmax(x.astype(float)), rtol=1e-5)


def test_tritons_attention(triton):
    q, k, v = np.random.default_rng(0).standard_normal((3, 192, 64)).astype(BF16)
    out = np.zeros((192, 64), np.float32)
    launch(triton, "attention", 3, [q, k, v, out, 192], "v_wmma v_exp_f32", D=64, BLOCK=64)
    scores = np.where(np.tri(192), q.astype(float) @ k.astype(float).T / 8, -np.inf)
    np.testing.assert_allclose(out, softmax(scores) @ v.astype(float), atol=1e-2)


@pytest.mark.parametrize(
    ("dtype", "having"), [(FP8, "v_cvt_scalef32_pk8"), (BF16, "v_cvt_pk_bf16")]
)
def test_tritons_elementwise(triton, dtype, having):
    x = np.random.default_rng(0).standard_normal(2000).astype(dtype)
    y, exact = np.zeros_like(x), x.astype(np.float32)
    launch(triton, "silu", 2, [x, y, 2000], having, BLOCK=1024)
    assert (y == (exact / (1 + np.exp(-exact))).astype(dtype)).all()


def aiters(*families):
    paths = aiter.code_objects(*families)
    skipped = pytest.param(
        None, marks=pytest.mark.skip(reason="set ROCROLLER_AITER_DIR to AITER's hsa/")
    )
    return pytest.mark.parametrize("path", paths or [skipped], ids=lambda path: path and path.stem)


def causes(report):
    """docs/emulator.md explains each of these."""
    return {(finding.kind, finding.instruction.text.split("_")[0]) for finding in report.findings}


@aiters("f4gemm", "mxfp8fp4gemm")
def test_aiters_gemms(path):
    report, got, exact = aiter.run_gemm(path)
    result = path.stem.split("_")[1]
    if result == "fp8":  # with a scale for each 128 columns
        np.testing.assert_allclose(got, exact, rtol=2**-4, atol=2**-6)
    else:
        assert (got == exact.astype({"bf16": BF16, "fp4": aiter.FP4}[result]).astype(float)).all()
    assert causes(report) <= {("hazard", "v"), ("hazard", "ds")}


@aiters("fmha_fwd_bf16", "fmha_fwd_bf16_varlen")
def test_aiters_attention(path):
    report, got, exact = aiter.run_attention(path)
    np.testing.assert_allclose(got, exact, atol=2e-3)
    assert causes(report) == {
        ("hazard", "v"),
        ("hazard", "ds"),
        ("lds-race", "ds"),
        ("bounds", "tensor"),
    }


@aiters("mla")
def test_aiters_latent_attention(path):
    report, got, exact = aiter.run_latent_attention(path)
    np.testing.assert_allclose(got, exact, atol=0.015)  # its probabilities are FP8
    assert {kind for kind, _ in causes(report)} <= {"hazard", "lds-race", "wait"}


@aiters("*")
def test_every_instruction_of_aiters_is_known(path):
    texts = {each.text for each in toolchain.disassemble(path.read_bytes())} - {"s_code_end"}
    assert all(operations.operation(text, CHIPS["gfx1250"]) for text in texts)
