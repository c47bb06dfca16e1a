"""`rr.quantize`: on the host, as a kernel, and at the end of a traced function."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from support.ptx import simulated_hopper
from support.waves import needs_mlir

import rocroller as rr

RNG = np.random.default_rng(0)
BLOCK, ROW = (1, 128), (1, None)
LARGEST = {rr.fp8: 448, rr.bf8: 57344, rr.fp8_fnuz: 240, rr.bf8_fnuz: 57344, rr.i8: 127}
FORMATS = [(rr.fp8, BLOCK), (rr.fp8_fnuz, (1, 32)), (rr.i8, ROW), (rr.fp4, None), (rr.fp6, None)]
MORE_FORMATS = [(dtype, block) for dtype in LARGEST for block in ((1, 16), (1, 256), ROW)]
MORE_FORMATS += [(rr.bf6, None), (rr.fp8, None), (rr.bf8, None), (rr.i8, (1, 1024))]


def slow(cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def normal(*shape, dtype=np.float32):
    return RNG.normal(size=shape).astype(dtype)


def whole(*shape, dtype=np.float16):
    return RNG.integers(-3, 4, shape).astype(dtype)


def hard_rows(width, dtype=np.float32):
    """Ties, denormals, zeros of both signs, huge values, NaN and infinity."""
    limits = ml_dtypes.finfo(dtype)
    peak = np.resize([448.0, *[0] * 15], width)
    rows = [
        RNG.normal(size=width) * RNG.lognormal(0, 2, width),
        np.where(peak, peak, RNG.integers(-900, 900, width) / 32),
        np.where(peak, 127 * 3, RNG.integers(-254, 254, width) * 1.5),
        np.where(peak, 6, RNG.integers(-48, 48, width) / 8),
        RNG.integers(-99, 99, width) * float(limits.smallest_subnormal),
        RNG.normal(size=width) * 2.0**-61,
        np.resize([0.0, -0.0], width),
        np.resize([-0.0, 1, -float(limits.tiny)], width),
        RNG.uniform(-1, 1, width) * float(limits.max),
        np.resize([float(limits.max), -1e-3], width),
        *(np.where(np.arange(width) == width - 2, odd, -1) for odd in (np.nan, -np.inf)),
    ]
    return np.array(rows).astype(dtype)


def bits(array):
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")


def assert_same(found, expected):
    for name in ("dtype", "shape", "block", "transposed"):
        assert getattr(found, name) == getattr(expected, name)
    for ours, theirs in ((found.scales, expected.scales), (found.data, expected.data)):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(bits(ours), bits(theirs), strict=True)


def per_block(function, x, block):
    rows, depth = (n or extent for n, extent in zip(block, x.shape, strict=True))
    starts = range(0, x.shape[0], rows), range(0, x.shape[1], depth)
    return np.array(
        [[function(x[i : i + rows, j : j + depth]) for j in starts[1]] for i in starts[0]]
    )


# The host


@pytest.mark.parametrize("dtype", LARGEST, ids=str)
@pytest.mark.parametrize("block", [BLOCK, ROW, (128, 128), (None, None), (1, 96)], ids=str)
def test_a_scale_takes_its_blocks_peak_to_the_largest_code(dtype, block):
    x = normal(130, 200)
    q = rr.quantize(x, dtype, block=block)
    scales = per_block(lambda part: abs(part).max() / np.float32(LARGEST[dtype]), x, block)
    ratios = x / scales.repeat(block[0] or 130, 0).repeat(block[1] or 200, 1)[:130, :200]
    codes = np.rint(ratios) if dtype is rr.i8 else ratios
    np.testing.assert_array_equal(q.scales, scales, strict=True)
    np.testing.assert_array_equal(bits(q.data), bits(codes.astype(dtype.numpy)))
    assert q.block == block


@pytest.mark.parametrize("block", [(1, 200), (1, -1), [1, 2**20]], ids=str)
def test_a_block_that_covers_the_row_is_the_row(block):
    assert rr.quantize(normal(3, 200), rr.i8, block=block).block == ROW


@pytest.mark.parametrize("dtype", [rr.i4, rr.u4, rr.u8], ids=str)
def test_integer_weights_are_within_half_a_step(dtype):
    w = normal(5, 300) + np.float32([[0], [4], [-4], [0], [0]])
    w[3], w[4, ::2] = 0, 0
    q = rr.quantize(w, dtype, block=BLOCK)
    span = (
        (lambda x: abs(x).max() / 7)
        if dtype is rr.i4
        else (lambda x: np.ptp([0, *x.flat]) / (2**dtype.bits - 1))
    )
    np.testing.assert_allclose(q.scales, per_block(span, w, BLOCK), 1e-6, 1e-18)
    assert (abs(q.dequantize() - w) <= 0.5001 * q.scales.repeat(128, 1)[:, :300]).all()
    assert not q.dequantize()[w == 0].any()
    assert (q.zeros is None) == (dtype is rr.i4)


@pytest.mark.parametrize("source", [rr.f16, rr.bf16], ids=str)
@pytest.mark.parametrize("dtype", [rr.i4, rr.u4], ids=str)
def test_4_bit_weights_from_16_bits_have_scales_of_that_type_with_adjacent_rows(dtype, source):
    w, limits = normal(5, 256, dtype=source.numpy), ml_dtypes.finfo(source.numpy)
    w[0], w[1], w[2, ::2] = limits.max, 1e-7, -limits.max
    q = rr.quantize(w, dtype, block=BLOCK)
    values, steps = q.dequantize().astype(float), q.scales.astype(float).repeat(128, 1)
    errors = abs(values - w.astype(float)) / steps
    assert q.scales.dtype == source.numpy and abs(values).max() <= limits.max
    assert values[1].all() and errors[[1, 3, 4]].max() <= 0.5 and errors.max() <= 1
    assert q.scales.flags.f_contiguous and (q.zeros is None or q.zeros.flags.f_contiguous)


def test_nvfp4_has_a_scale_for_each_block_and_one_for_each_matrix():
    w = normal(2, 4, 48) * np.float32([1, 1000])[:, None, None]
    w[0, 0] = 0
    q = rr.quantize(w, rr.fp4, block=(1, 16))
    overall = abs(w).max((1, 2), keepdims=True) / np.float32(6 * 448)
    scales = (abs(w).reshape(2, 4, 3, 16).max(-1) / 6 / overall).astype(ml_dtypes.float8_e4m3fn)
    steps = (scales.astype(np.float32) * overall).repeat(16, -1)
    codes = (w / np.where(steps, steps, 1)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    np.testing.assert_array_equal(q.global_scale, overall)
    np.testing.assert_array_equal(bits(q.scales), bits(scales))
    np.testing.assert_allclose(q.dequantize(), codes.astype(np.float32) * steps, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "block"), [*FORMATS, (rr.u4, (1, 32)), (rr.fp4, (1, 16))], ids=str
)
def test_a_block_that_is_not_finite_is_nan_and_spares_the_others(dtype, block):
    x = np.ones((3, 256), np.float32)
    x[:2, 0] = np.nan, -np.inf
    q = rr.quantize(x, dtype, block=block)
    expected = np.ones_like(x)
    expected[:2, : q.block[1]] = np.nan
    np.testing.assert_allclose(q.dequantize(), expected, 1e-6)


# A kernel of its own


@pytest.mark.parametrize(("dtype", "block"), [*FORMATS, *slow(MORE_FORMATS)], ids=str)
@pytest.mark.parametrize(
    ("source", "width"), [(rr.bf16, 320), *slow([(rr.f32, 277), (rr.f16, 2100)])], ids=str
)
def test_a_kernel_gives_the_hosts_bits(arch, dtype, block, source, width):
    x = hard_rows(width, source.numpy)
    assert_same(rr.quantize(x, dtype, block=block, arch=arch), rr.quantize(x, dtype, block=block))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "block"), [*FORMATS, (rr.bf8, None)], ids=str)
@pytest.mark.parametrize(
    ("chip", "backend"),
    [
        *((chip, "asm") for chip in ("gfx90a", "gfx950", "gfx1030", "gfx1100", "gfx1201")),
        *(pytest.param(x, "rocdl", marks=needs_mlir) for x in ("gfx942", "gfx1201")),
    ],
)
def test_so_does_every_chip_and_back_end(chip, backend, dtype, block):
    x = hard_rows(384)
    kernel = rr.compile(lambda x: rr.quantize(x, dtype, block=block), x, arch=chip, backend=backend)
    assert_same(kernel(x), rr.quantize(x, dtype, block=block))


@pytest.mark.parametrize(
    ("dtype", "block"), [(rr.fp8, (1, 32)), (rr.fp6, None), (rr.bf8, ROW)], ids=str
)
@pytest.mark.parametrize(
    ("x", "axis"),
    [
        (normal(2, 70, 9), -2),
        *slow([(normal(70), 0)]),
        *slow([(normal(3, 6, 2, 64)[:, ::2], -1), (normal(4, 141)[:, 1::2], 1)]),
        *slow([(normal(0, 64), -1), (normal(3, 0), -1), (normal(3, 1), -1), (normal(1, 1), -1)]),
    ],
    ids=lambda x: str(getattr(x, "shape", x)),
)
def test_any_layout(arch, x, axis, dtype, block):
    assert_same(*(rr.quantize(x, dtype, axis, block=block, arch=each) for each in (arch, None)))


def test_a_row_of_zeros_and_one_that_would_overflow(arch):
    x = np.full((2, 104), np.nan, np.float16)[:, :100]
    x[0], x[1] = 0, 300
    for block in (ROW, BLOCK):
        q = rr.quantize(x, rr.fp8, block=block, arch=arch)
        assert np.isfinite(q.scales).all()
        assert (q.scales > 0).all()
        np.testing.assert_array_equal(q.data.astype(float), [[0] * 100, [448] * 100])


def test_out_is_an_earlier_result(arch):
    x = normal(6, 96)
    out = rr.quantize(-x, rr.fp6, 0)
    assert rr.quantize(x, rr.fp6, 0, arch=arch, out=out) is out
    assert_same(out, rr.quantize(x, rr.fp6, 0))
    by_rows = rr.scaled(np.zeros((6, 96), rr.i8), np.zeros((6, 3), np.float32), block=(1, 32))
    rr.quantize(x, rr.i8, block=(1, 32), arch=arch, out=by_rows)
    assert_same(by_rows, rr.quantize(x, rr.i8, block=(1, 32)))
    for wrong in (rr.quantize(x, rr.bf6, 0), rr.shuffle(out.T).T, (out.data, out.scales)):
        with pytest.raises(rr.Error, match="pass an earlier result"):
            rr.quantize(x, rr.fp6, 0, arch=arch, out=wrong)


# In a traced function


def add_norm(x, residual, weight):
    total = x + residual
    return total, rr.rms_norm(total.astype(rr.f32), weight)


@pytest.mark.parametrize(
    ("dtype", "block", "width", "solution"),
    [
        (rr.fp8, BLOCK, 1000, None),
        (rr.fp4, None, 700, {"tile": (1, 256, 128), "waves": (1, 1)}),
        (rr.i8, ROW, 96, None),
        *slow(
            [(rr.fp8, BLOCK, 40000, None), (rr.fp6, None, 45, None), (rr.i8, (1, 256), 72, None)]
        ),
    ],
    ids=str,
)
def test_after_a_norm(arch, dtype, block, width, solution):
    @rr.jit(arch=arch, solution=solution)
    def layer(x, residual, weight):
        total, normed = add_norm(x, residual, weight)
        return total, rr.quantize(normed, dtype, block=block), normed

    x, residual, weight = (
        normal(*shape, width, dtype=np.float16) for shape in [(2, 3), (2, 3), ()]
    )
    total, q, normed = layer(x, residual, weight)
    exact = x.astype(float) + residual
    np.testing.assert_array_equal(total, x + residual)
    np.testing.assert_allclose(
        normed, exact / np.sqrt((exact**2).mean(-1)[..., None] + 1e-6) * weight, 1e-5
    )
    assert_same(q, rr.quantize(normed, dtype, block=block))


@pytest.mark.parametrize(("dtype", "block"), [*FORMATS, *slow(MORE_FORMATS)], ids=str)
@pytest.mark.parametrize(("source", "width"), [(rr.bf16, 320), *slow([(rr.f32, 277)])], ids=str)
def test_hoppers_ptx_gives_the_hosts_bits(dtype, block, source, width):
    def layer(x, residual, weight):
        _, normed = add_norm(x, residual, weight)
        return normed, rr.quantize(normed, dtype, block=block)

    x, args = hard_rows(width, source.numpy), normal(3, 2, width, dtype=source.numpy)
    with simulated_hopper():
        alone = rr.compile(lambda x: rr.quantize(x, dtype, block=block), x, arch="sm_90a")(x)
        normed, fused = rr.compile(layer, *args, arch="sm_90a")(*args)
    assert_same(alone, rr.quantize(x, dtype, block=block))
    assert_same(fused, rr.quantize(normed, dtype, block=block))


def test_a_norm_and_its_blocks_move_each_byte_once():
    def layer(x, residual, weight):
        total, normed = add_norm(x, residual, weight)
        return total, rr.quantize(normed, rr.fp8, block=BLOCK)

    x, weight = rr.spec((8192, 4096), rr.bf16), rr.spec(4096, rr.bf16)
    kernel, plain = (rr.compile(f, x, x, weight, arch="gfx950") for f in (layer, add_norm))
    assert kernel.solution.tile[1] == 4096
    assert kernel.assembly.count("buffer_load") == kernel.assembly.count("buffer_load_dwordx4")
    assert kernel.assembly.count("s_barrier") == plain.assembly.count("s_barrier")


def test_results_of_several_widths_and_blocks(arch):
    @rr.jit(arch=arch)
    def both(q, k):
        q, k = q * 0.125 + 9, k - 20  # neither is 0 past its end
        return (
            rr.quantize(q, rr.fp4),
            rr.quantize(k, rr.i8, block=BLOCK).T,
            rr.quantize(q, rr.fp8, block=(1, 64)),
        )

    q, k = whole(5, 200, dtype=np.float32), normal(5, 72) + 20
    first, second, third = both(q, k)
    assert_same(first, rr.quantize(q * 0.125 + 9, rr.fp4))
    assert_same(second, rr.quantize(k - 20, rr.i8, block=BLOCK).T)
    assert_same(third, rr.quantize(q * 0.125 + 9, rr.fp8, block=(1, 64)))


def test_a_result_with_fewer_axes_than_another(arch):
    x, v = normal(6, 128), normal(128)
    _, q = rr.jit(lambda x, v: (x + 1, rr.quantize(v)), arch=arch)(x, v)
    assert_same(q, rr.quantize(v))


def test_joined_pieces_are_quantized_by_rows(arch):
    a, b = normal(3, 40), normal(3, 16)
    joined = rr.jit(
        lambda a, b: rr.quantize(rr.concatenate([a, b], -1), rr.i8, block=ROW), arch=arch
    )
    assert_same(joined(a, b), rr.quantize(np.hstack([a, b]), rr.i8, block=ROW))


def test_a_saved_kernel_takes_other_sizes(arch, tmp_path):
    def function(x):
        return rr.quantize(x, rr.fp6), rr.quantize(x, rr.i8, block=(1, x.shape[-1]))

    rr.compile(function, normal(4, 50), arch=arch).save(tmp_path / "k.co")
    kernel, x = pickle.loads(pickle.dumps(rr.load(tmp_path / "k.co"))), normal(9, 333)
    for found, expected in zip(kernel(x), function(x), strict=True):
        assert_same(found, expected)
    by_row = rr.compile(lambda x: rr.quantize(x, rr.i8, block=(1, 50)), normal(4, 50), arch=arch)
    assert "rows of at most 50" in by_row.why_not(x)


@pytest.mark.parametrize(
    ("dtype", "block", "weights"), [(rr.i8, BLOCK, (128, 128)), (rr.fp4, None, None)], ids=str
)
def test_the_result_feeds_a_product_with_no_copy(dtype, block, weights):
    x = rr.quantize(normal(2, 12, 256), dtype, block=block, arch="gfx950")
    w = rr.quantize(normal(32, 256), dtype, block=weights)
    product = rr.compile(lambda x, w: (x @ w.T).astype(rr.f32), x, w, arch="gfx950")
    assert not product._bind((x, w), ()).copied
    np.testing.assert_allclose(product(x, w), x.dequantize() @ w.dequantize().T, 0, 1e-4)


# After a product


def gated(x, g, u, relu=rr.relu):
    """Exact for small whole numbers, and not 0 past the last column."""
    return relu(x @ g.T + 1) * (x @ u.T - 3)


def assert_quantizes_a_product(chip, dtype, block, backend=None, solution=None):
    x, g, u = whole(37, 160), whole(300, 160), whole(300, 160)
    kernel = rr.compile(
        lambda *args: rr.quantize(gated(*args), dtype, block=block),
        x,
        g,
        u,
        arch=chip,
        backend=backend,
        solution=solution,
    )
    exact = gated(*(each.astype(np.float32) for each in (x, g, u)), lambda y: y.clip(0))
    assert_same(kernel(x, g, u), rr.quantize(exact, dtype, block=block))


@pytest.mark.parametrize(("dtype", "block"), [(rr.fp8, BLOCK), (rr.fp4, None)], ids=str)
def test_after_two_products(arch, dtype, block):
    assert_quantizes_a_product(arch, dtype, block)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "block"), [(rr.fp8, (1, 64)), (rr.fp4, None), (rr.bf6, None)], ids=str
)
@pytest.mark.parametrize(
    ("chip", "backend", "solution"),
    [
        ("gfx950", "asm", None),
        ("gfx1201", "asm", None),
        ("gfx1100", "asm", {"store_lds": True}),
        ("gfx1100", "asm", rr.Solution(tile=(32, 128, 16), waves=(2, 2), store_lds=True)),
        ("gfx90a", "asm", {"instruction": (32, 32, 8)}),
        ("gfx942", "asm", rr.Solution(tile=(32, 128, 32), waves=(1, 2))),
        ("gfx942", "asm", rr.Solution(tile=(32, 128, 32), waves=(2, 1), store_lds=True)),
        ("gfx942", "asm", {"split_k": 2, "k_waves": 2}),
        ("gfx942", "asm", {"persistent": True, "overlap_tiles": True, "workgroups": 2}),
        pytest.param("gfx950", "rocdl", None, marks=needs_mlir),
    ],
    ids=str,
)
def test_after_products_with_any_design(chip, backend, solution, dtype, block):
    assert_quantizes_a_product(chip, dtype, block, backend, solution)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "block", "solution"),
    [
        (rr.fp8, BLOCK, None),
        (rr.fp4, None, None),
        (rr.i8, (1, 64), rr.Solution(tile=(128, 128, 64), waves=(2, 2), stages=2, split_k=2)),
        (rr.fp8, None, rr.Solution(tile=(128, 64, 64), waves=(1, 1), stages=2, cluster=(1, 2))),
    ],
    ids=str,
)
def test_after_products_on_simulated_hopper(dtype, block, solution):
    with simulated_hopper():
        assert_quantizes_a_product("sm_90a", dtype, block, solution=solution)


@pytest.mark.slow
def test_from_one_quantized_product_to_the_next():
    def layer(x, w):
        y = (x @ w.T).astype(rr.f32)
        return y, rr.quantize(y, rr.fp8, block=BLOCK)

    x = rr.quantize(normal(2, 9, 256), rr.fp8, block=BLOCK)
    w = rr.quantize(normal(256, 256), rr.fp8, block=(128, 128))
    y, q = rr.jit(layer, arch="gfx950")(x, w)
    np.testing.assert_allclose(y, x.dequantize() @ w.dequantize().T, 0, 1e-4)
    assert_same(q, rr.quantize(y, rr.fp8, block=BLOCK))


@pytest.mark.parametrize(
    ("arch", "solution", "message"),
    [
        ("sm_90a", rr.Solution(tile=(64, 128, 64), waves=(1, 2)), "a multiple of 64×128"),
        ("gfx942", rr.Solution(tile=(64, 128, 32), waves=(2, 2)), "would not lie in one wave"),
        ("gfx942", {"tile": (64, 64, 32)}, "the tile cuts blocks of 128"),
    ],
)
def test_what_cannot_quantize_a_product(arch, solution, message):
    x = rr.spec((256, 256), rr.f16)
    with pytest.raises(rr.Error, match=message):
        rr.compile(
            lambda x: rr.quantize(x @ x.T, rr.i8, block=BLOCK), x, arch=arch, solution=solution
        )


# Refusals


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: rr.quantize(x) @ w.T, "can only be returned; end the function there"),
        (lambda x, w: x @ rr.quantize(w).T, "can only be returned"),
        (lambda x, w: rr.quantize(x).scales, "can only be returned"),
        (lambda x, w: rr.quantize(rr.quantize(x)), "can only be returned"),
        (lambda x, w: rr.quantize(x, rr.fp8, block=(128, 128)), "a kernel quantizes only"),
        (lambda x, w: rr.quantize(x, rr.fp8, block=(1, 48)), "a kernel quantizes only"),
        (lambda x, w: rr.quantize(x.astype(rr.f64)), "a kernel quantizes only"),
        (lambda x, w: rr.quantize(rr.concatenate([x, w], -1)), "joined pieces"),
        (lambda x, w: rr.quantize(x.sum(-1)), "along another axis"),
        (lambda x, w: rr.quantize(x @ w.T, rr.fp8, block=ROW), "no tile of a product"),
        (lambda x, w: rr.quantize(x @ w.T, axis=0), "columns of its second operand"),
        (lambda x, w: rr.quantize(x, out=w), "belong to a whole kernel"),
    ],
)
def test_a_refusal_names_the_users_line(function, message):
    with pytest.raises(rr.Error, match=rf"^test_quantize.py:\d+: .*{message}"):
        rr.compile(function, *[rr.spec((64, 64), rr.f16)] * 2, arch="gfx950")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": rr.i8}, "no MX type.*give a block"),
        ({"dtype": rr.f16, "block": BLOCK}, "cannot quantize to f16"),
        ({"block": BLOCK}, "leave block out for MX"),
        ({"dtype": rr.fp8, "block": 128}, "block cannot be 128"),
        ({"dtype": rr.fp8, "block": (1, 0.5)}, "a block cannot be"),
        ({"dtype": rr.u4, "block": BLOCK, "arch": "gfx942"}, "kernels quantize only"),
        ({"arch": "gfx1"}, "unknown architecture"),
        ({"stream": 0}, "are for a kernel"),
        ({"axis": 3}, "axis cannot be 3"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(rr.Error, match=message):
        rr.quantize(normal(4, 256), **options)
