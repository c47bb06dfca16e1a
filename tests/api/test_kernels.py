"""Whole kernels against NumPy. On the emulator, any finding of a sanitizer is an error."""

import pickle
import runpy
import shutil

import numpy as np
import pytest
from support import shared
from support.on_numpy import evaluate

import rocroller as rr
from rocroller import emulator
from rocroller.command import Operand, Tensor, gemm
from rocroller.command.reference import cast
from rocroller.target import CHIPS, lookup
from rocroller.toolchain import read_code_object

RNG = np.random.default_rng(1)
SQUARE = (4096, 4096)
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e30, -1e-30, 1.0]


def normal(*shape, dtype=rr.f32):
    return RNG.normal(size=shape).astype(dtype.numpy)


def with_specials(*shape, dtype=rr.f32):
    values = normal(*shape) * 3
    values.flat[RNG.choice(values.size, len(SPECIAL), replace=False)] = SPECIAL
    return cast(values, dtype)


def assert_close(actual, expected, atol=1e-5):
    rtol = 1e-5 if actual.itemsize > 2 else 2.0 ** -rr.dtypes.dtype(actual.dtype).mantissa
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(float), np.asarray(expected, float), rtol, atol)


def run(function, *args, **options):
    return rr.compile(function, *args, **options)(*args)


def add(a, b):
    return a + b


def layer(x, w, bias):
    return rr.silu(x @ w.T + bias)


def silu(x):
    return x / (1 + np.exp(-x))


ELEMENTWISE = {
    "vector add": (add, None, [(1000,), (1000,)]),
    "axpby": (lambda x, y: 2.5 * x - 0.75 * y, None, [(1003,), (1003,)]),
    "(a+b)*-(a+b)": (lambda a, b: (a + b) * -(a + b), None, [(77,), (77,)]),
    "linear copy": (lambda x: x, None, [(4099,)]),
    "leaky relu": (lambda x: rr.leaky_relu(x, 0.9), lambda x: np.where(x < 0, 0.9 * x, x), [(64,)]),
    "tile add": (add, None, [(37, 48), (48,)]),
    "2A+2B": (lambda a, b: 2 * a + 2 * b, None, [(33, 20), (33, 20)]),
    "transposed add": (lambda a, b: a + b.T, None, [(24, 40), (40, 24)]),
    "quotient": (lambda a, b: abs(a) / b, None, [(3, 5, 8), (3, 1, 8)]),
    "exp": (rr.exp, np.exp, [(256,)]),
    "tanh": (rr.tanh, np.tanh, [(256,)]),
    "silu": (rr.silu, silu, [(256,)]),
    "maximum": (rr.maximum, np.maximum, [(256,), (256,)]),
}


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_elementwise_kinds(arch, kind):
    function, on_numpy, shapes = ELEMENTWISE[kind]
    args = [with_specials(*shape) for shape in shapes]
    with np.errstate(all="ignore"):
        assert_close(run(function, *args, arch=arch), (on_numpy or function)(*args))


@pytest.mark.parametrize("dtype", [rr.f16, rr.f32, rr.f64])
def test_tile_copy_of_a_slice(arch, dtype):
    x = with_specials(40, 64, dtype=dtype)[3:36, 8:56]
    np.testing.assert_array_equal(run(lambda x: x, x, arch=arch), x, strict=True)


@pytest.mark.parametrize("chip", [name for name, chip in CHIPS.items() if chip.is_amd])
def test_conversions_on_every_chip(chip):
    x, types = with_specials(9, 32), (rr.f16, rr.bf16, *lookup(chip).fp8_types)
    narrow = run(lambda x: [x.astype(dtype) for dtype in types], x, arch=chip)
    wide = run(lambda *xs: [x.astype(rr.f32) for x in xs], *narrow, arch=chip)
    for dtype, there, back in zip(types, narrow, wide, strict=True):
        np.testing.assert_array_equal(there.astype(float), cast(x, dtype).astype(float))
        np.testing.assert_array_equal(back, there.astype(np.float32))


@pytest.mark.parametrize("shape", [(4096,), (64, 80)])
def test_random_numbers_and_stochastic_rounding(arch, shape):
    types = (rr.bf16, *lookup(arch).fp8_types)

    def noisy(x, seed):
        rounded = [x.astype(dtype, rounding="stochastic", seed=seed) for dtype in types]
        return rr.random(x, seed), *rounded

    x = np.full((*shape[:-1], shape[-1] + 16), 1.03, np.float32)[..., :-16]
    kernel = rr.compile(noisy, x, 7, arch=arch)
    uniform, *rounded = results = kernel(x, 7)
    for got, expected in zip(results, evaluate(noisy, x, 7)[0], strict=True):
        np.testing.assert_array_equal(got.astype(float), expected.astype(float))
    assert 0 <= uniform.min() < uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.02
    assert all(abs(each.astype(float).mean() - 1.03) < 0.005 for each in rounded)
    assert (kernel(x, 8)[0] != uniform).mean() > 0.99


def test_integer_and_double_arithmetic(arch):
    def integers(a, b):
        return a * b - a, (a >> 3) ^ ~b | (b << 2) & a, a // b, a % b, a > b

    a, b = RNG.integers(-(2**31), 2**31, 200, np.int32), RNG.integers(-9, 9, 200, np.int32)
    with np.errstate(all="ignore"):
        for got, expected in zip(run(integers, a, b, arch=arch), integers(a, b), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
        x = with_specials(100, dtype=rr.f64)
        got = run(lambda x, s: rr.exp(x) / s + rr.tanh(x), x, 0.1, arch=arch)
        np.testing.assert_allclose(got, np.exp(x) / 0.1 + np.tanh(x), rtol=1e-13, atol=1e-15)


def ieee_maximum(a, b):
    """Ranks +0 above -0, as IEEE 754 and the chips do. NumPy returns either."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


# name -> (operands, the function for Values, the function for float32 arrays)
TREE_NODES = {
    "add": (2, add, np.add),
    "sub": (2, lambda a, b: a - b, np.subtract),
    "mul": (2, lambda a, b: a * b, np.multiply),
    "div": (2, lambda a, b: a / b, np.divide),
    "neg": (1, lambda a: -a, np.negative),
    "abs": (1, abs, np.abs),
    "min": (2, rr.minimum, lambda a, b: -ieee_maximum(-a, -b)),
    "max": (2, rr.maximum, ieee_maximum),
    "tanh": (1, rr.tanh, np.tanh),
    "sigmoid": (1, rr.sigmoid, lambda a: 1 / (1 + np.exp(-a))),
    "relu": (1, rr.relu, lambda a: np.where(a < 0, 0, a)),
    "where": (3, lambda c, a, b: rr.where(c > 0.3, a, b), lambda c, a, b: np.where(c > 0.3, a, b)),
}


def random_tree(rng, depth):
    if depth == 0:
        return int(rng.integers(3))
    name = rng.choice(list(TREE_NODES))
    return name, [random_tree(rng, depth - 1) for _ in range(TREE_NODES[name][0])]


def fold(tree, leaves, column):
    if isinstance(tree, int):
        return leaves[tree]
    return TREE_NODES[tree[0]][column](*(fold(child, leaves, column) for child in tree[1]))


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 120))]
)
def test_random_expression_trees(seed):
    rng = np.random.default_rng(seed)
    chip = rng.choice([name for name, chip in CHIPS.items() if chip.is_amd])
    trees = [("add", [random_tree(rng, 3), 0]) for _ in range(3)]
    leaves = [rng.normal(size=shape).astype(np.float32) for shape in ((12, 20), (20,), (12, 1))]
    for leaf in leaves:
        leaf.flat[rng.choice(leaf.size, 3, replace=False)] = [np.nan, np.inf, -np.inf]
    results = run(lambda *xs: [fold(tree, xs, 1) for tree in trees], *leaves, arch=chip)
    for tree, result in zip(trees, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(result, fold(tree, leaves, 2), rtol=2e-4, atol=2e-5)


def test_plain_products_and_a_fused_leaky_relu(arch):
    a, b, c = normal(40, 24, dtype=rr.f16), normal(24, 56, dtype=rr.f16), with_specials(40, 56)

    def kinds(a, b, c):
        return a @ b, a @ b + c, rr.leaky_relu(a @ b + c, 0.5)

    exact = a.astype(float) @ b.astype(float)
    expected = (exact, exact + c, np.maximum(exact + c, 0.5 * (exact + c)))
    for got, wanted in zip(run(kinds, a, b, c, arch=arch), expected, strict=True):
        assert_close(got, wanted, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic", "seed": 5}])
def test_a_product_with_float_c_and_fp8_d(arch, options):
    types = lookup(arch).fp8_types or pytest.skip("the chip has no FP8")

    def quantized(a, b, c):
        return [(a @ b + c).astype(dtype, **options) for dtype in types]

    a, b, c = (RNG.integers(-4, 5, (32, 32)).astype(t) for t in ("f2", "f2", "f4"))
    expected, _ = evaluate(quantized, a, b, c)
    for got, wanted in zip(run(quantized, a, b, c, arch=arch), expected, strict=True):
        np.testing.assert_array_equal(got.astype(float), wanted.astype(float))


@pytest.mark.parametrize(
    "seed",
    [0, 1, 10101, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 80))],
)
def test_random_layouts_and_broadcasts(seed):
    rng = np.random.default_rng(seed)
    chip = rng.choice(
        [name for name, chip in CHIPS.items() if chip.has_matrix_unit and chip.is_amd]
    )

    def scrambled(shape):
        order, pads = rng.permutation(len(shape)), rng.choice([0, 0, 3, 8], len(shape))
        stored = [shape[dim] + pads[dim] for dim in order]
        base = rng.integers(-3, 4, stored).astype(np.float16).transpose(np.argsort(order))
        repeats = rng.random(len(shape)) < 0.15
        part = base[tuple(slice(1 if r else n) for r, n in zip(repeats, shape, strict=True))]
        return np.broadcast_to(part, shape)

    batch, m, n, k = rng.choice([1, 2, 3]), *rng.choice([1, 5, 16, 40, 67], 3)
    shapes = ((batch, m, k), (batch, k, n), (batch, m, n))
    a, b, c = (scrambled(shape[rng.integers(2) :]) for shape in shapes)
    for function, args in ((lambda a, b, c: a @ b + c, (a, b, c)), (add, (c, scrambled((m, n))))):
        np.testing.assert_array_equal(run(function, *args, arch=chip), function(*args), strict=True)


@pytest.mark.parametrize(
    ("chip", "dtype"), [("gfx942", rr.bf16), ("gfx950", rr.bf16), ("gfx950", rr.fp4)]
)
def test_a_fused_epilogue_leaves_the_main_loop_as_it_was(chip, dtype, tmp_path):
    loop_stats = runpy.run_path(str(shared.path("tools/loopstats.py")))["loop_stats"]
    if not shutil.which("llvm-objdump-22"):
        pytest.skip("needs llvm-objdump-22")
    x, bias, up = (rr.spec(*each) for each in ((SQUARE, dtype), (4096, rr.bf16), (SQUARE, rr.bf16)))
    if dtype is rr.fp4:
        x = rr.scaled(x, rr.spec((4096, 128), rr.e8m0))
    plain = rr.compile(lambda x, w: x @ w.T, x, x, arch=chip)
    fused = rr.compile(lambda x, w, b, up: layer(x, w, b) * up, x, x, bias, up, arch=chip)
    figures = []
    for kernel in (plain, fused):
        kernel.save(tmp_path / "k.co")
        of_whole_kernel = dict.fromkeys(["total_instructions", "vgprs", "sgprs"])
        figures.append(loop_stats(tmp_path / "k.co") | of_whole_kernel)
    assert figures[0] == figures[1] and figures[0]["loop_instructions"] > 100


def test_a_command_built_directly(arch):
    a, b = Tensor("A", rr.f16, ("m", "k"), "k"), Tensor("B", rr.f16, ("n", "k"), "k")
    c, d = (Tensor(name, rr.f32, ("m", "n"), "m") for name in "CD")
    command = gemm(Operand(a), Operand(b), c, d)
    values = {"A": normal(16, 32, dtype=rr.f16), "B": normal(24, 32, dtype=rr.f16)}
    values |= {"C": normal(16, 24), "alpha": 2, "beta": 0.5}
    result = rr.compile(command, arch=arch)(**values)
    assert_close(result, 2 * values["A"].astype(float) @ values["B"].T + values["C"] / 2, 1e-4)
    assert result.flags.f_contiguous


def test_a_blas_gemm_of_integers_is_exact_beyond_f32(arch):
    a, b = Tensor("A", rr.i8, ("m", "k"), "k"), Tensor("B", rr.i8, ("n", "k"), "k")
    c, d = (Tensor(name, rr.i32, ("m", "n"), "n") for name in "CD")
    x, c_values = np.full((16, 2064), 127, np.int8), np.full((16, 16), 2**29 + 1, np.int32)
    kernel = rr.compile(gemm(Operand(a), Operand(b), c, d), arch=arch)
    assert (kernel(A=x, B=x, C=c_values, alpha=3, beta=1) == 3 * 127**2 * 2064 + 2**29 + 1).all()


@pytest.fixture(scope="module")
def compiled_layer():
    examples = [rr.spec(shape, rr.f16) for shape in ((64, 32), (48, 32), 48)]
    return rr.compile(layer, *examples, arch="gfx942")


def layer_arguments(m=19, n=40, k=72):
    args = [normal(*shape, dtype=rr.f16) for shape in ((m, k), (n, k), (n,))]
    return args, silu(args[0].astype(float) @ args[1].T + args[2])


def test_sizes_and_layouts_are_given_at_each_call(compiled_layer):
    (x, w, bias), expected = layer_arguments()
    assert_close(compiled_layer(x, w, bias), expected, 1e-3)
    assert_close(
        compiled_layer(np.asfortranarray(x), w[:, ::-1].copy()[:, ::-1], bias), expected, 1e-3
    )
    repeated = np.broadcast_to(x[:1], x.shape)
    assert_close(compiled_layer(repeated, bias=bias, w=w), np.tile(expected[:1], (19, 1)), 1e-3)
    assert compiled_layer(x[:0], w, bias).shape == (0, 40)


def test_a_result_too_large_for_memory_is_refused():
    x = np.zeros(2**24, np.float32)
    with pytest.raises(rr.Error, match="do not fit in memory"):
        run(add, x[:, None], x, arch="gfx942")


def test_out_may_be_a_slice_another_layout_or_an_input(compiled_layer):
    (x, w, bias), expected = layer_arguments(n=40, k=40)
    wide = np.full((19, 56), 7, np.float16)
    for out in (wide[:, 8:48], np.empty((40, 19), np.float16).T, x):
        assert compiled_layer(x, w, bias, out=out) is out
        assert_close(out, expected, 1e-3)
    assert (wide[:, :8] == 7).all() and (wide[:, 48:] == 7).all()


def test_predicates_say_what_is_refused_and_why(compiled_layer):
    (x, w, bias), _ = layer_arguments()
    assert compiled_layer.supports(x, w, bias)
    assert compiled_layer.supports(rr.spec((10**6, 72), rr.f16), w, bias)
    for args, reason in [
        ((x[:, :71], w[:, :71], bias), "x in multiples of 16 bytes.*k = 71.*align=1"),
        ((x.astype(np.float32), w, bias), "x is f32, but the kernel takes f16"),
        ((x, w, bias[:8]), r"bias has shape \(8,\)"),
        ((x[0], w, bias), "x must have 2 dimensions"),
        ((x, w, 1.0), "bias must be an array"),
        ((x, w), r"takes the arguments \(x, w, bias\)"),
    ]:
        with pytest.raises(rr.Error, match=reason) as caught:
            compiled_layer(*args)
        assert compiled_layer.why_not(*args) == str(caught.value)
    assert "m below" in compiled_layer.why_not(rr.spec((2**40, 72), rr.f16), w, bias)


def test_a_kernel_compiled_with_align_1_takes_any_size(arch):
    kernel = rr.compile(layer, *layer_arguments()[0], arch=arch, align=1)
    args, expected = layer_arguments(5, 33, 71)
    assert_close(kernel(*args), expected, 1e-3)


def test_a_saved_kernel_runs_without_the_generator_and_is_a_code_object(
    compiled_layer, tmp_path, monkeypatch
):
    compiled_layer.save(path := tmp_path / "layer.co")
    monkeypatch.delattr("rocroller.driver.backends.generate")
    loaded, (args, expected) = rr.load(path), layer_arguments()
    for name in ("assembly", "code_object", "solution", "command", "predicates"):
        assert getattr(loaded, name) == getattr(compiled_layer, name)
    assert_close(pickle.loads(pickle.dumps(loaded))(*args), expected, 1e-3)
    launch = loaded.bind(*args)
    report = emulator.run(path.read_bytes(), launch.grid, launch.block, launch.args, launch.name)
    assert not report.findings
    assert_close(launch.outputs[0], expected, 1e-3)


def test_damaged_files_are_refused(compiled_layer, tmp_path):
    compiled_layer.save(path := tmp_path / "layer.co")
    data = path.read_bytes()
    flipped = data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]
    for damaged in (b"", data[:100], data[:-1], data[: len(data) // 2], flipped):
        path.write_bytes(damaged)
        with pytest.raises(rr.Error, match=r"layer\.co"):
            rr.load(path)


def test_scratch_is_made_or_taken(arch):
    (x, w, bias), expected = layer_arguments(k=512)
    fields = {"split_k": 2, "split_in_cluster": False}
    kernel = rr.compile(layer, x, w, bias, arch=arch, solution=fields)
    assert_close(kernel(x, w, bias), expected, 1e-2)
    scratch = np.zeros(kernel.workspace_bytes(x, w, bias), np.uint8)
    for _ in range(2):
        assert_close(kernel(x, w, bias, workspace=scratch), expected, 1e-2)
    for bad in (scratch[:-1], scratch + 1):
        with pytest.raises(rr.Error, match="workspace must"):
            kernel(x, w, bias, workspace=bad)


@pytest.mark.parametrize("size", [(128,), (8, 16), (4, 4, 8), (128, 1)])
@pytest.mark.parametrize("function", [add, lambda a, b: a @ b], ids=["elementwise", "product"])
def test_workgroup_size(function, size, tmp_path):
    a, b, three = normal(32, 32), normal(32, 32), (*size, 1, 1)[:3]
    rr.compile(function, a, b, arch="gfx942", workgroup_size=size).save(tmp_path / "k.co")
    kernel = rr.load(tmp_path / "k.co")
    assert kernel.workgroup_size == size and kernel.bind(a, b).block == three
    metadata = read_code_object(kernel.code_object).kernel().metadata
    assert metadata[".reqd_workgroup_size"] == list(three)
    assert_close(kernel(a, b, workgroup_size=size), function(a, b), 1e-4)
    for other in {(16, 8), (128,), (128, 1), (8, 16, 1)} - {size}:
        with pytest.raises(rr.Error, match="needs workgroups of"):
            kernel(a, b, workgroup_size=other)


def test_a_foreign_kernels_required_size_is_enforced(tmp_path):
    a = normal(256)
    kernel = rr.compile(add, a, a, arch="gfx942", workgroup_size=(8, 16))
    (tmp_path / "plain.co").write_bytes(kernel.code_object)
    foreign, launch = rr.load(tmp_path / "plain.co"), kernel.bind(a, a)
    with pytest.raises(rr.Error, match=r"requires workgroups of \(8, 16, 1\)"):
        foreign.launch(launch.grid, 128, launch.args)
    foreign.launch(launch.grid, (8, 16), launch.args)
    assert_close(launch.outputs[0], 2 * a)
