import numpy as np
import pytest

import rocroller as rr
from rocroller.api import dispatch
from rocroller.dtypes import pack

RNG = np.random.default_rng(2)


def whole(*shape, dtype=rr.f16):
    """Small integers, so that every product is exact."""
    return RNG.integers(-3, 4, shape).astype(dtype.numpy)


def assert_equal(actual, expected, dtype):
    assert actual.dtype == dtype.numpy
    np.testing.assert_array_equal(actual.astype(float), expected.astype(dtype.numpy).astype(float))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_odd_sizes_in_every_layout(arch, orders):
    a, b = np.array(whole(21, 35), order=orders[0]), np.array(whole(35, 19), order=orders[1])
    assert_equal(rr.matmul(a, b, arch=arch), a.astype(float) @ b, rr.f16)


def test_alpha_beta_and_out(arch):
    a, b, c = whole(2, 16, 32), whole(32, 24), whole(2, 16, 24, dtype=rr.f32)
    product, poison = a.astype(float) @ b, np.full_like(c, np.nan)
    assert_equal(rr.matmul(a, b, c, 2, 0.5, arch=arch), 2 * product + c / 2, rr.f32)
    assert_equal(rr.matmul(a, b, poison, arch=arch), product, rr.f32)
    zero, two = np.array(0, np.float32), np.array(2, np.float32)
    assert_equal(
        rr.matmul(a, b, poison, two, zero, out_dtype="bf16", arch=arch), 2 * product, rr.bf16
    )
    expected = product + c
    assert rr.matmul(a, b, c, beta=1, out=c, arch=arch) is c
    assert_equal(c, expected, rr.f32)
    with pytest.raises(rr.Error, match="there is no c"):
        rr.matmul(a, b, beta=1, arch=arch)


def test_zero_sizes(arch):
    c = whole(8, 8)
    assert_equal(rr.matmul(whole(8, 0), whole(0, 8), c, beta=2, arch=arch), 2 * c, rr.f16)
    assert rr.matmul(whole(0, 8), c, arch=arch).shape == (0, 8)


def test_int8_stays_exact_with_whole_factors():
    a, b, c = (
        whole(16, 32, dtype=rr.i8),
        whole(32, 16, dtype=rr.i8),
        np.full((16, 16), 2**29 + 1, "i4"),
    )
    product = a.astype(int) @ b
    assert_equal(rr.matmul(a, b, c, 2.0, 1.0, arch="gfx942"), 2 * product + c, rr.i32)
    assert_equal(rr.matmul(a, b, alpha=0.5, arch="gfx942"), product / 2, rr.f32)


def test_few_kernels_serve_every_m(monkeypatch):
    solutions = set()

    def note(command, solution, arch, name):
        solutions.add((command, solution))
        raise RuntimeError("enough")

    monkeypatch.setattr(dispatch, "_launcher", note)
    w = rr.spec((4096, 4096), rr.bf16)
    for m in [*range(1, 40), *range(40, 4097, 97)]:
        with pytest.raises(RuntimeError, match="enough"):
            rr.matmul(rr.spec((m, 4096), rr.bf16), w.T, arch="gfx942")
    assert len(solutions) <= 15


def test_the_default_target_is_emulated_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr("rocroller.logs._noticed", set())
    with rr.settings.override(emulate=True):
        assert rr.compile(lambda x: x + 1, whole(8)).arch == "gfx942"
        assert rr.compile(lambda x: x @ x.T, rr.quantize(whole(32, 256))).arch == "gfx950"
    assert "gfx942, on the emulator" in capsys.readouterr().err


def test_quantize_follows_the_mx_specification():
    x = np.zeros((3, 40), np.float32)
    x[0, :4], x[0, 32], x[1, 0], x[2, 33] = [7.9, -3.0, 0.26, 0.25], 0.75, 2.0**100, np.inf
    q = rr.quantize(x, rr.fp4)
    assert (q.shape, q.T.shape, q.data.shape) == ((3, 40), (40, 3), (3, 20))
    assert q.scales.tolist() == [[127, 124], [225, 0], [0, 255]]
    assert q.data[0, :2].tolist() == [0xD7, 0x01]
    back = q.dequantize()
    assert (
        back[0, :4].tolist() == [6, -3, 0.5, 0] and back[0, 32] == 0.75 and back[1, 0] == 2.0**100
    )
    assert np.isnan(back[2, 32:]).all() and not back[2, :32].any()
    np.testing.assert_array_equal(rr.quantize(x.T, axis=0).dequantize(), back.T)
    np.testing.assert_array_equal(rr.shuffle(q).dequantize(), back)


@pytest.mark.parametrize(
    ("types", "k", "parts"),
    [
        ((rr.fp4, rr.fp4), 512, None),
        ((rr.fp4, rr.fp4), 288, None),
        ((rr.fp8, rr.fp6), 160, None),
        ((rr.fp4, rr.fp4), 512, "both"),
        ((rr.fp4, rr.fp4), 288, "both"),
        ((rr.fp8, rr.fp4), 256, "scales"),
    ],
)
def test_block_scaled_operands(types, k, parts):
    sizes = 2.0 ** RNG.integers(-3, 3, (2, 40, k // 32)).repeat(32, -1)
    x, w = (rr.quantize(RNG.normal(size=(40, k)) * s, t) for s, t in zip(sizes, types, strict=True))
    expected = x.dequantize().astype(float) @ w.dequantize().T
    result = rr.matmul(x, (rr.shuffle(w, parts) if parts else w).T, out_dtype=rr.f32, arch="gfx950")
    np.testing.assert_allclose(result, expected, atol=2e-3)


def test_unscaled_and_singly_scaled_narrow_operands():
    a, b = whole(16, 128, dtype=rr.fp4), whole(32, 128, dtype=rr.fp4)
    expected = a.astype(float) @ b.astype(float).T
    assert_equal(rr.matmul(a, b.T, out_dtype=rr.f32, arch="gfx950"), expected, rr.f32)
    halved, quartered = rr.scaled(pack(a), 0.5, rr.fp4), rr.scaled(b, 0.25)
    assert_equal(
        rr.matmul(halved, quartered.T, out_dtype=rr.f32, arch="gfx950"), expected / 8, rr.f32
    )


@pytest.mark.parametrize("n", [1, 40])
def test_shuffled_plain_weights(n):
    x, w = whole(5, 72, dtype=rr.bf16), whole(n, 72, dtype=rr.bf16)
    expected = x.astype(float) @ w.astype(float).T
    assert_equal(rr.matmul(x, rr.shuffle(w).T, arch="gfx942"), expected, rr.bf16)


@pytest.mark.parametrize(
    ("scales", "options", "message"),
    [
        (np.zeros((4, 2), np.uint8), {}, "dtype=rr.fp4"),
        (np.zeros((4, 1), np.uint8), {"dtype": rr.fp4}, r"scales must have shape \(4, 2\)"),
        (np.zeros((4, 4), np.uint8), {"dtype": rr.fp4}, r"scales must have shape \(4, 2\)"),
        (np.zeros((4, 2), np.float32), {"dtype": rr.fp4}, "as in block="),
        (np.zeros((4, 2), np.uint8), {"dtype": rr.fp4, "shuffled": "scales"}, r"\(32, 8\)"),
    ],
)
def test_checkpoints_of_the_wrong_form_are_refused(scales, options, message):
    with pytest.raises(rr.Error, match=message):
        rr.scaled(np.zeros((4, 32), np.uint8), scales, **options)


def test_convert_fp8_keeps_every_value():
    ocp = np.arange(256, dtype=np.uint8).view(rr.fp8.numpy)
    converted, factor = rr.convert_fp8(ocp, "gfx942")
    assert converted.dtype == rr.fp8_fnuz.numpy
    np.testing.assert_array_equal(converted.astype(float) * factor, ocp.astype(float))


def test_torch_tensors_on_the_host():
    torch = pytest.importorskip("torch")
    x, w = (torch.randint(-3, 4, (rows, 256)).bfloat16() for rows in (16, 32))
    expected = x.float() @ w.float().T
    with torch.no_grad():
        result = rr.matmul(x, torch.nn.Parameter(w).T, out_dtype=torch.float32, arch="gfx942")
    assert torch.equal(result, expected)
    x4, w4 = rr.quantize(x), rr.quantize(w)
    own = rr.scaled(w4.data.view(torch.float4_e2m1fn_x2), w4.scales.view(torch.float8_e8m0fnu))
    assert torch.equal(rr.matmul(x4, own.T, arch="gfx950"), expected.bfloat16())


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
@pytest.mark.parametrize("n", [1, 2, 3])
def test_operands_of_a_few_columns_however_they_lie(dtype, n):
    rng = np.random.default_rng(n)
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((8, 1024), (1024, n)))
    for thin in (b, np.broadcast_to(b[:1], b.shape)):
        expected = a.astype(np.int32) @ thin.astype(np.int32)
        np.testing.assert_array_equal(rr.matmul(a, thin, arch="gfx942"), expected)
        np.testing.assert_array_equal(rr.matmul(thin.T, a.T, arch="gfx942"), expected.T)
