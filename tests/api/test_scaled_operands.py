"""Quantised operands, from `rr.scaled` to the tensors that a kernel gets, against plain NumPy."""

import copy
import ctypes
import pickle
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import rocroller as rr
from rocroller.api import exporting
from rocroller.api.arguments import parts_of
from rocroller.api.binding import Binding
from rocroller.api.problem import state
from rocroller.api.signature import Signature
from rocroller.command.reference import reference

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
rng = np.random.default_rng(0)


class Case(NamedTuple):
    operand: rr.Scaled
    values: np.ndarray


def make(dtype, shape, block, scale_type="f4", zero_type=None, layout="C", **options):
    """An operand whose values, and sums of their products, are exact in every type."""
    low = 0 if dtype.kind == "uint" else -4
    codes = rng.integers(low, low + 8, shape).astype(dtype.numpy)
    rows, k = (np.arange(n) // (size or n) for n, size in zip(shape[-2:], block, strict=True))
    counts = (*shape[:-2], rows[-1] + 1, k[-1] + 1)
    scales = np.asarray(2.0 ** rng.integers(-1, 3, counts), scale_type, layout)
    zeros = np.asarray(rng.integers(0, 8 if zero_type else 1, counts), zero_type, layout)
    each = (..., rows[:, None], k)
    values = (codes.astype("f8") - zeros[each].astype("f8")) * scales[each].astype("f8")
    values *= options.get("global_scale", 1)
    if "order" in options:
        values[..., options["order"]] = values.copy()
    zeros = zeros if zero_type else None
    return Case(rr.scaled(codes, scales, dtype, block=block, zeros=zeros, **options), values)


def activations(*shape, dtype=BF16):
    x = rng.integers(-3, 4, shape).astype(dtype)
    return Case(x, x.astype("f8"))


def product(x, w):
    return (x @ w.mT).astype(rr.f32)


def elements(view):
    """What a kernel finds at a View's address."""
    stored = np.frombuffer(ctypes.string_at(view.address, view.span), np.uint8)
    if view.dtype.bits == 4:
        stored = np.stack([stored & 15, stored >> 4], -1).ravel()
    offsets = sum(at * step for at, step in zip(np.indices(view.shape), view.strides, strict=True))
    return stored.view(view.dtype.numpy)[offsets]


def bind(problem, *args):
    arguments = list(map(parts_of, args, problem.signature.parameters))
    return Binding(problem.command, problem.signature, arguments, [])


def as_stated(function, *args, examples=None):
    """The result that the Command gives for the call's tensors, on no chip."""
    problem = state(function, examples or args)
    binding = bind(problem, *args)
    inputs = {name: elements(view) for name, view in binding.views.items() if name != "out"}
    out = reference(problem.command, inputs | binding.scalars, binding.sizes)["out"]
    (result,), view = binding.outputs, binding.views["out"]
    strides = [stride * result.itemsize for stride in view.strides]
    np.lib.stride_tricks.as_strided(result, view.shape, strides)[...] = out
    return result


def expected(x, w):
    return x.values @ w.values.swapaxes(-1, -2)


N, K = 48, 192
ORDER = rng.permutation(K).astype(np.int32)
PER_ROW = (2.0 ** rng.integers(0, 3, (N, 1))).astype("f4")
WEIGHTS = {
    "int4 groups": make(rr.i4, (N, K), (1, 64), "f2"),
    "uint4 with zeros": make(rr.u4, (N, K), (1, 128), "f2", "u1"),
    "column-major scales": make(rr.u4, (N, K), (1, 32), BF16, BF16, "F"),
    "zeros for each row": make(rr.u8, (N, K), (1, None), "f4", "u1"),
    "one zero": make(rr.u8, (N, K), (N, K), "f4", "i1"),
    "int8 rows": make(rr.i8, (N, K), (1, K), BF16),
    "fp8 blocks": make(rr.fp8, (N, K), (32, 128)),
    "whole rows in blocks": make(rr.fp8, (N, K), (16, None)),
    "whole columns in blocks": make(rr.i8, (N, K), (None, 64)),
    "E8M0 rows": make(rr.fp8, (N, K), (1, None), E8M0),
    "MXFP4": make(rr.fp4, (N, K), (1, 32), E8M0),
    "NVFP4": make(rr.fp4, (N, K), (1, 16), E4M3, global_scale=0.75),
    "global scale for each row": make(rr.fp4, (N, K), (1, 16), E4M3, global_scale=PER_ROW),
    "activation order": make(rr.u4, (N, K), (1, 64), "f2", "u1", order=ORDER),
}
each_weight = pytest.mark.parametrize("w", WEIGHTS.values(), ids=WEIGHTS)


@each_weight
def test_dequantize(w):
    for operand in (w.operand, rr.shuffle(w.operand), pickle.loads(pickle.dumps(w.operand))):
        assert np.array_equal(operand.dequantize(), w.values)
    assert np.array_equal(copy.deepcopy(w.operand).T.dequantize(), w.values.T)


@each_weight
def test_weights_alone(w):
    x = activations(2, 5, K)
    assert np.array_equal(as_stated(product, x.operand, w.operand), expected(x, w))
    flipped = as_stated(lambda w, x: (w.T @ x).astype(rr.f32), w.operand.T, x.operand[0].T)
    assert np.array_equal(flipped, expected(x, w)[0].T)
    assert np.array_equal(as_stated(product, x.operand[0, 0], w.operand), expected(x, w)[0, 0])


@each_weight
def test_halves_of_a_fused_weight(w):
    def gated(x, w):
        both = x @ w.T
        return (both[:, :16] - both[:, 32:]).astype(rr.f32)

    x = activations(3, K)
    whole = expected(x, w)
    assert np.array_equal(as_stated(gated, x.operand, w.operand), whole[:, :16] - whole[:, 32:])


def test_a_slice_keeps_blocks_of_rows_whole():
    x, w = activations(3, K).operand, WEIGHTS["fp8 blocks"].operand
    for rows in (slice(16, None), slice(None, None, 2)):
        with pytest.raises(rr.Error, match="whole blocks of 32 rows"):
            state(lambda x, w: x @ w[rows].T, (x, w))  # noqa: B023
    with pytest.raises(rr.Error, match="cannot be a batch"):
        stack = make(rr.fp8, (3, 64, 64), (32, 32)).operand
        state(lambda x, w: x @ w.swapaxes(0, 1).mT, (x[:, :64], stack))


@pytest.mark.parametrize("dtype", [rr.fp8, rr.fp8_fnuz, rr.i8])
@pytest.mark.parametrize("x_block", [(1, 128), (1, None), (None, None), (32, 64)])
@pytest.mark.parametrize("w_block", [(128, 128), (1, None)])
def test_scales_on_both_sides(dtype, x_block, w_block):
    x, w = make(dtype, (2, 40, K), x_block, layout="F"), make(dtype, (192, K), w_block)
    assert np.array_equal(as_stated(product, x.operand, w.operand), expected(x, w))
    assert (
        state(lambda x, w: x @ w.T, (x.operand, w.operand)).command.outputs[0][0].dtype is rr.bf16
    )


@pytest.mark.parametrize("dtype", [rr.f16, rr.bf16])
def test_the_result_has_the_activations_type(dtype):
    for w in (WEIGHTS["NVFP4"].operand, rr.spec((N, K), rr.i8), rr.spec((N, K), rr.fp8)):
        command = state(lambda x, w: x @ w.T, (rr.spec((4, K), dtype), w)).command
        assert command.outputs[0][0].dtype is dtype


@pytest.mark.parametrize(
    "scales", [0.3, np.float32(3), np.full((), 3, "f4"), PER_ROW, PER_ROW[:, 0]]
)
def test_scales_that_are_the_same_along_k_stay_out_of_the_loop(scales):
    codes = rng.integers(-128, 128, (N, K)).astype("i1")
    w = rr.scaled(codes, scales)
    (stated,) = state(product, (w, w)).command.products
    assert (stated.a.scale, stated.b.scale, stated.dtype) == (None, None, rr.i32)
    values = codes * np.reshape(scales, (-1, 1)).astype("f8")
    np.testing.assert_allclose(as_stated(product, w, w), values @ values.T, 1e-6)


def test_a_power_of_two_is_an_mx_scale_only_beside_an_mx_operand():
    w = rr.scaled(rr.spec((N, K), rr.fp8), 0.5)
    assert state(product, (w, w)).command.product.b.scale.dtype is rr.e8m0
    for x in (rr.spec((4, K), rr.bf16), rr.scaled(w.data, 0.3)):
        assert state(product, (x, w)).command.product.b.scale is None


@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("block", [(1, 64), (16, 64), (1, None), (16, None)])
def test_row_and_column_major_scales_are_not_copied(layout, block):
    x, w = activations(3, K).operand, make(rr.u8, (N, K), block, "f4", "u1", layout).operand
    assert not bind(state(product, (x, w)), x, w).copied


def test_scales_with_other_strides_are_copied():
    x, (w, values) = activations(3, K), WEIGHTS["int4 groups"]
    spread = np.repeat(w.scales, 2, -1)[:, ::2]
    for scales in (spread, np.asfortranarray(w.scales), w.scales[::-1].copy()[::-1]):
        other = rr.scaled(w.data, scales, w.dtype, block=w.block)
        for examples in (None, (x.operand, w)):
            result = as_stated(product, x.operand, other, examples=examples)
            assert np.array_equal(result, x.values @ values.T)


def test_a_zero_for_a_row_that_is_longer_than_any_block():
    x, w = activations(1, 2**16 + 64), make(rr.u8, (2, 2**16 + 64), (1, None), "f4", "u1")
    assert np.array_equal(as_stated(product, x.operand, w.operand), expected(x, w))


def test_a_kernel_takes_other_sizes_but_no_other_format():
    examples = activations(3, 256).operand, make(rr.i8, (256, 256), (128, 128)).operand
    x, w = activations(5, 64), make(rr.i8, (16, 64), (128, 128))
    assert np.array_equal(
        as_stated(product, x.operand, w.operand, examples=examples), expected(x, w)
    )
    problem = state(product, examples)
    for w, reason in [
        (make(rr.i8, (256, 256), (1, 128)), "each block of 128 x 128, not of 1 x 128"),
        (make(rr.i8, (256, 256), (128, 160)), "not of 128 x 160"),
        (make(rr.i8, (256, 256), (128, 128), "f2"), "scales of w is f16"),
        (make(rr.i8, (256, 256), (128, 128), zero_type="u1"), "w without zeros"),
        (make(rr.i8, (256, 256), (128, 128), global_scale=2), "w without global_scale"),
        (make(rr.i8, (256, 256), (128, 128), order=np.arange(256)), "w without order"),
    ]:
        with pytest.raises(rr.Error, match=reason):
            bind(problem, examples[0], w.operand)


def test_a_kernel_for_one_factor_refuses_one_for_each_row():
    x, data = activations(3, K).operand, np.ones((N, K), "i1")
    for name in ("scales", "global_scale"):
        one, rows = (rr.scaled(data, **{"scales": None, name: s}) for s in (PER_ROW[:1], PER_ROW))
        with pytest.raises(rr.Error, match="all x all, not of 1 x all"):
            bind(state(product, (x, one)), x, rows)
    square = rr.scaled(np.ones((K, K), "i1"), np.ones(K, "f4"))
    with pytest.raises(rr.Error, match=r"is a \.T missing"):
        bind(state(product, (x, square)), x, square.T)
    with pytest.raises(rr.Error, match=r"is a \.T missing"):
        state(product, (x, square.T))


def test_a_command_takes_zeros_with_their_data():
    x, w = activations(3, K).operand, WEIGHTS["uint4 with zeros"].operand
    problem = state(state(product, (x, w)).command, (x, w))
    assert problem.signature.parameters == ("x", "w")
    assert Signature.from_data(problem.signature.to_data()).uses == problem.signature.uses


def test_a_stack_of_experts():
    factors = np.array([1, 2, 4], "f4")[:, None, None]
    w, values = make(rr.u4, (3, N, K), (1, 64), "f2", "u1", global_scale=factors, order=ORDER)
    x = activations(3, 4, K)
    assert np.array_equal(as_stated(product, x.operand, w), x.values @ values.mT)
    assert np.array_equal(as_stated(product, x.operand[0], w), x.values[0] @ values.mT)
    last = as_stated(lambda x, w: product(x, w[2]), x.operand, w)
    assert np.array_equal(last, x.values @ values[2].T)
    for index in (1, -1, slice(1, None), slice(None, None, 2), slice(0), np.int64(2)):
        assert np.array_equal(w[index].dequantize(), values[index])
        assert np.array_equal(rr.shuffle(w).mT[index].dequantize(), values[index].mT)
    assert np.shares_memory(w[1].data, w.data) and np.shares_memory(w[1].zeros, w.zeros)
    assert len(list(w)) == 3
    shared = rr.scaled(w.data, np.full((), 2, "f4"), w.dtype)
    assert np.array_equal(shared[2].dequantize(), shared.dequantize()[2])
    assert w._mapped(lambda part: rr.spec(part.shape, part.dtype))[1:].shape == (2, N, K)
    for index in (3, (0, 0), None, [0], slice(None, None, -1), True):
        with pytest.raises(rr.Error, match="stack"):
            w[index]


def test_an_order_needs_a_plain_partner():
    w = make(rr.i8, (N, K), (1, 64), order=ORDER)
    x = make(rr.i8, (4, K), (1, None))
    assert np.array_equal(as_stated(product, x.operand, w.operand), expected(x, w))
    for other in (make(rr.i8, (4, K), (1, 64)).operand, w.operand, rr.shuffle(x.operand)):
        with pytest.raises(rr.Error, match="pass a plain array"):
            state(product, (other, w.operand))
    problem = state(product, (x.operand, w.operand))
    with pytest.raises(rr.Error, match="header cannot apply an operand's order"):
        exporting.check_exportable(problem.signature)


def test_the_low_nibble_comes_first():
    packed, one = np.array([[0x21, 0xF8]], np.uint8), np.ones(1, "f4")
    assert rr.scaled(packed, one, rr.u4).dequantize().tolist() == [[1, 2, 8, 15]]
    assert rr.scaled(packed, one, rr.i4).dequantize().tolist() == [[1, 2, -8, -1]]


CODES, GROUPS = np.ones((N, K), "i1"), np.ones((N, 3), "f4")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, r"say what each covers, as in block="),
        ({"block": (1, 32)}, r"must have shape \(48, 6\), not \(48, 3\)"),
        ({"block": 64}, "block cannot be 64"),
        ({"block": (0, 64)}, "block cannot be"),
        ({"block": (1, 6.4)}, "block cannot be"),
        ({"block": (1, 64), "zeros": GROUPS[:, :2]}, "the zeros must have shape"),
        ({"block": (1, 64), "zeros": 8}, "zeros must be an array"),
        ({"block": (1, 64), "zeros": GROUPS.astype("i4")}, "zeros cannot be i32"),
        ({"block": (1, 64), "global_scale": GROUPS}, "the global_scale must have shape"),
        ({"block": (1, 64), "global_scale": "2"}, "an array or a number"),
        ({"block": (1, 64), "order": ORDER // 64}, "each column once"),
        ({"block": (1, 64), "order": ORDER[1:]}, "the order must have shape"),
        ({"block": (1, 64), "order": list(ORDER)}, "order must be an array"),
        ({"block": (1, 64), "shuffled": "scales"}, "only MX scales"),
        ({"block": (1, 64), "scales": GROUPS.astype("f8")}, "scales cannot be f64"),
        ({"block": (1, 16), "scales": np.ones((N, 12), "u1")}, "could be E4M3 or E8M0"),
        ({"scales": 2.0, "zeros": GROUPS}, "an array of scales"),
        ({"data": CODES.astype(E4M3), "block": (1, 64), "zeros": GROUPS}, "integer codes"),
    ],
)
def test_what_scaled_refuses(options, reason):
    with pytest.raises(rr.Error, match=reason):
        rr.scaled(**{"data": CODES, "scales": GROUPS} | options)


@pytest.mark.parametrize("dtype", [rr.fp8, rr.bf8])
@pytest.mark.parametrize("scales", [None, 0.5, *(np.ones((1, 8), x) for x in ("f4", E4M3, E8M0))])
def test_ocp_codes_convert_exactly(dtype, scales):
    source = rr.scaled(np.arange(256, dtype="u1")[None], scales, dtype, block=(1, 32))
    converted, factor = rr.convert_fp8(source, "gfx942")
    values = source.dequantize()
    assert factor == 1.0 and converted.dtype.name == f"{dtype}_fnuz"
    np.testing.assert_array_equal(
        converted.dequantize(), np.where(np.isinf(values), np.nan, values)
    )
    assert rr.convert_fp8(source, "gfx950") == (source, 1.0)
    with pytest.raises(rr.Error, match="cannot hold every"):
        rr.convert_fp8(converted, "gfx950")


@pytest.mark.parametrize("name", ["uint4 with zeros", "zeros for each row", "NVFP4", "int8 rows"])
def test_matmul_on_the_emulator(name):
    x, w = activations(5, K), WEIGHTS[name]
    result = rr.matmul(x.operand, w.operand.T, out_dtype=rr.f32, arch="gfx942")
    assert np.array_equal(result, expected(x, w))


def test_a_second_k_beside_scales_for_each_row():
    def adapted(x, w, t, b):
        return (x @ w.T + t @ b.T).astype(rr.f32)

    cases = activations(5, K), WEIGHTS["int8 rows"], activations(5, 16), activations(N, 16)
    x, w, t, b = (case.operand for case in cases)
    result = rr.jit(adapted, arch="gfx942")(x, w, t, b)
    assert np.array_equal(result, expected(*cases[:2]) + expected(*cases[2:]))
    with pytest.raises(rr.Error, match="no global scale"):
        state(adapted, (x, WEIGHTS["NVFP4"].operand, t, b))


def test_jit_compiles_for_each_format():
    jitted, x = rr.jit(product, arch="gfx942"), activations(5, 128)
    for block in ((1, 64), (1, 96)):  # their arrays have the same shapes
        w = make(rr.i8, (16, 128), block)
        assert np.array_equal(jitted(x.operand, w.operand), expected(x, w))
    codes = make(rr.fp8, (16, 128), (1, None)).operand.data
    for scale in (0.5, 0.75):
        w = rr.scaled(codes, scale)
        result = rr.matmul(w, w.T, out_dtype=rr.f32, arch="gfx950")
        assert np.array_equal(result, codes.astype("f8") @ codes.astype("f8").T * scale**2)


def test_a_saved_kernel_keeps_its_format(tmp_path):
    x, w = activations(5, K), WEIGHTS["activation order"]
    specs = w.operand._mapped(lambda part: rr.spec(part.shape, part.dtype))
    rr.compile(product, x.operand, specs, arch="gfx942").save(tmp_path / "kernel.co")
    kernel = rr.load(tmp_path / "kernel.co")
    launch = kernel.bind(x.operand, w.operand)
    x.operand[:] *= 2  # each run gathers anew
    launch.run()
    assert np.array_equal(launch.outputs[0], 2 * expected(x, w))
    other = make(rr.u4, (N, K), (1, 32), "f2", "u1", order=ORDER).operand
    assert "each block of 1 x 64" in kernel.why_not(x.operand, other)


def test_a_header_takes_every_part(tmp_path):
    w = make(rr.u4, (N, K), (1, 64), "f2", "u1", global_scale=2.0).operand
    kernel = rr.compile(product, rr.spec((4, K), rr.f16), w, arch="gfx942")
    header = kernel.export_c(tmp_path).read_text()
    for text in ("per 1x64", "w_scales_data;", "w_zeros_data;", "float w_global_scale_value;"):
        assert text in header


@pytest.mark.parametrize("dtype", [rr.fp8, rr.i8])
def test_hopper_takes_scales_for_each_row(dtype):
    x = rr.scaled(rr.spec((64, 256), dtype), rr.spec(64, rr.f32))
    w = rr.scaled(rr.spec((128, 256), dtype), 0.3)
    assert "wgmma" in rr.compile(product, x, w, arch="sm_90a").assembly


@pytest.mark.parametrize("block", [(1, 128), (32, 128), (1, None), (None, None)])
def test_precompile_varies_the_rows_of_scales(block):
    w = make(rr.i8, (128, 256), (128, 128)).operand
    x, taller = (make(rr.i8, (m, 256), block, layout="F").operand for m in (40, 65))
    (kernel,) = rr.precompile(x, w.T, m=65, arch="gfx942")
    assert kernel.why_not(taller, w.T, None, None, None) is None


def test_a_pickle_from_before_blocks():
    w, values = WEIGHTS["MXFP4"]
    old = ("data", "scales", "dtype", "stored_shape", "transposed", "shuffled")
    written = b"crocroller.api.narrow\nScaled\n)\x81"
    written += pickle.dumps({name: getattr(w, name) for name in old}, 2)[2:-1] + b"b."
    assert np.array_equal(pickle.loads(written).dequantize(), values)
