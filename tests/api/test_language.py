"""Shapes, layouts, types and refusals of the tracing language. No kernel is generated."""

import math

import numpy as np
import pytest
from support.on_numpy import evaluate

import rocroller as rr
from rocroller.api.problem import state

RNG = np.random.default_rng(0)


def normal(*shape, dtype=rr.f32):
    return RNG.normal(size=shape).astype(dtype.numpy)


def matmul(a, b):
    return a @ b


def add(a, b):
    return a + b


CASES = {
    "scalars": (lambda a, x: a * x + 1, [2.5, normal()]),
    "row and column": (lambda x, r, c: x * r[:, None] * c, [normal(3, 4), normal(3), normal(4)]),
    "outer sum": (add, [normal(3, 1), normal(4)]),
    "own transpose": (lambda x: x + x.T, [normal(4, 4)]),
    "transposed result": (lambda x, y: (x + y).T * 2, [normal(3, 4), normal(4)]),
    "column-major": (add, [normal(4, 3).T, normal(4, 3).T]),
    "mixed orders": (add, [normal(3, 4), normal(4, 3).T]),
    "slices": (add, [normal(6, 9)[1::2, 2:6], normal(3, 8)[:, ::2]]),
    "channels": (add, [normal(2, 3, 4, 5), normal(3, 1, 1)]),
    "broadcast view": (add, [normal(3, 4), np.broadcast_to(normal(4), (3, 4))]),
    "new axes": (lambda x: x[None, :, None] * 2, [normal(3)]),
    "empty": (add, [normal(0, 4), normal(4)]),
    "linear": (lambda x, w, b: x @ w.T + b, [normal(3, 5), normal(4, 5), normal(4)]),
    "gram": (lambda x: x @ x.T, [normal(3, 5)]),
    "batched": (matmul, [normal(2, 3, 5), normal(2, 5, 4)]),
    "heads": (lambda q, k: q @ k.mT, [normal(2, 3, 4, 5), normal(2, 3, 6, 5)]),
    "tall": (matmul, [normal(2, 3, 5), normal(5, 4)]),
    "tall and sliced": (matmul, [normal(2, 7, 5)[:, :3], normal(5, 4)]),
    "shared left": (matmul, [normal(3, 5), normal(2, 5, 4)]),
    "per position": (lambda x, w, p: x @ w + p, [normal(2, 3, 5), normal(5, 4), normal(3, 4)]),
    "wider epilogue": (lambda x, w, c: x @ w + c, [normal(1, 5), normal(5, 4), normal(2, 3, 4)]),
    "transposed product": (lambda a, b, c: (a @ b).T + c, [normal(3, 5), normal(5, 4), normal(3)]),
    "vector @ matrix": (matmul, [normal(5), normal(2, 5, 4)]),
    "matrix @ vector": (matmul, [normal(2, 3, 5), normal(5)]),
    "dot": (matmul, [normal(5), normal(5)]),
    "k of 1": (matmul, [normal(3, 1), normal(1, 4)]),
    "k of 0": (matmul, [normal(3, 0), normal(0, 4)]),
}
NEED_A_COPY = {
    "reversed": (add, [normal(3, 4)[::-1, ::-1], normal(4)]),
    "alternating broadcast": (add, [normal(2, 3, 4, 5), normal(3, 1, 5)]),
    "strided operand": (matmul, [normal(6, 10)[::2, ::2], normal(5, 4)]),
    "partly shared batch": (matmul, [normal(2, 3, 4, 5), normal(3, 5, 6)]),
}


@pytest.mark.parametrize("case", [*CASES, *NEED_A_COPY])
def test_shapes_and_layouts_follow_numpy(case):
    function, examples = (CASES | NEED_A_COPY)[case]
    result, copied = evaluate(function, *examples)
    np.testing.assert_allclose(result, function(*examples), atol=1e-5, strict=True)
    assert copied == (case in NEED_A_COPY)


def scrambled(rng, shape):
    """An array of `shape` with its axes in any order, and steps of either sign."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    base = normal(*(shape[dim] * abs(steps[dim]) for dim in order)).transpose(np.argsort(order))
    return base[(*(slice(None, None, step) for step in steps), ...)]


@pytest.mark.parametrize("seed", range(10))
def test_a_kernel_takes_any_layout_and_size_of_its_examples_rank(seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        rank = rng.integers(0, 3)
        present = [rng.random(rank + 2) < 0.7 for _ in range(3)]
        cuts = rng.integers(0, rank + 1, 3)

        def draw(least, rank=rank, present=present, cuts=cuts):
            *dims, k = rng.integers(least, 5, rank + 3)
            a, b, c = (np.where(mask, dims, 1).tolist() for mask in present)
            shapes = ([*a[:-1], k], [*b[:-2], k, b[-1]], c)
            return [scrambled(rng, shape[cut:]) for shape, cut in zip(shapes, cuts, strict=True)]

        examples, later = draw(2), draw(1)
        for function in (lambda a, b, c: a @ b + c, lambda a, b, c: a.mT[..., None] * 2):
            result, _ = evaluate(function, *examples, then=later)
            np.testing.assert_allclose(result, function(*later), atol=1e-5, strict=True)


def test_an_example_with_one_row_serves_many():
    def layer(x, w, bias):
        return x @ w.T + bias

    w, bias, x = normal(4, 5), normal(4), normal(7, 5)
    result, copied = evaluate(layer, x[:1], w, bias, then=(x, w, bias))
    np.testing.assert_allclose(result, layer(x, w, bias), atol=1e-5)
    assert not copied


def test_an_argument_that_was_none_is_not_ignored_later():
    with pytest.raises(rr.Error, match="b must be None"):
        evaluate(lambda a, b: a if b is None else a + b, normal(4), None, then=[normal(4)] * 2)


def test_a_batch_of_rows_is_one_tall_product():
    problem = state(matmul, [rr.spec((8, 128, 64), rr.bf16), rr.spec((64, 32), rr.bf16)])
    assert problem.sizes == {"m": 1024, "n": 32, "k": 64}


@pytest.mark.parametrize(
    ("function", "types", "expected"),
    [
        (matmul, [rr.bf16, rr.bf16], rr.bf16),
        (matmul, [rr.fp8, rr.bf8], rr.bf16),
        (matmul, [rr.fp4, rr.fp6], rr.bf16),
        (matmul, [rr.i8, rr.i8], rr.i32),
        (matmul, [rr.f64, rr.f64], rr.f64),
        (add, [rr.f16, rr.bf16], rr.f32),
        (add, [rr.f16, rr.f32], rr.f32),
        (add, [rr.i32, rr.f16], rr.f16),
        (add, [rr.u8, rr.u8], rr.u8),
        (add, [rr.u8, rr.i16], rr.i32),
        (lambda x: 0.5 * x + 1, [rr.f16], rr.f16),
        (lambda x: np.float32(0.5) * x, [rr.bf16], rr.bf16),
        (lambda x: 0.5 * x, [rr.i32], rr.f32),
        (lambda x: x / 2, [rr.i32], rr.f32),
        (rr.exp, [rr.i8], rr.f32),
        (rr.relu, [rr.fp8], rr.bf16),
        (lambda x: (x > 0) & ~(x > 1), [rr.f16], rr.bool_),
        (lambda x: rr.where(x > 0, 1.0, 0), [rr.i32], rr.f32),
        (lambda x: (x + 1).astype(np.float16), [rr.f32], rr.f16),
    ],
)
def test_result_types(function, types, expected):
    command = state(function, [rr.spec((32, 32), dtype) for dtype in types]).command
    assert command.outputs[0][0].dtype is expected


@pytest.mark.parametrize("scale", [2.0, np.float32(2), np.array(2.0, np.float32)])
def test_scalars_never_widen(scale):
    assert evaluate(lambda x, s: x * s, normal(4, dtype=rr.f16), scale)[0].dtype == np.float16


def test_an_expression_stays_wide_until_it_is_stored():
    x = np.array([300.0], np.float16)
    assert evaluate(lambda x: x * x / x, x)[0] == 300
    assert evaluate(lambda x: (x * x).astype(rr.f16) / x, x)[0] == np.inf


def test_scalars_keep_double_precision_beside_doubles():
    assert evaluate(lambda x, s: x * s + 0.1, np.ones(1), 0.1)[0] == 0.2


def other_function_value():
    kept = []
    state(lambda x: kept.append(x) or x, [normal(4, 4)])
    return kept[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: (x @ w) @ w, "operand of @ must be an argument"),
        (lambda x, w: rr.relu(x) @ w, "operand of @ must be an argument"),
        (lambda x, w: x.prod(), "no .prod"),
        (lambda x, w: x[[0, 1]], "index before the call"),
        (lambda x, w: x if x > 0 else w, "rr.where"),
        (lambda x, w: x + np.ones(4), "make it an argument"),
        (lambda x, w: np.ones((4, 4)) @ x, "make it an argument"),
        (lambda x, w: np.tan(x), "no np.tan"),
        (lambda x, w: math.exp(x), "use rr's functions"),
        (lambda x, w: x & w, "convert with .astype"),
        (lambda x, w: x.astype(rr.i32) ** -1, "write -1.0"),
        (lambda x, w: x.astype(rr.fp4), "rr.quantize"),
        (lambda x, w: x.astype(rr.fp8, rounding="stochastic"), "seed"),
        (lambda x, w: x.astype(rr.u32) + -1, "does not fit"),
        (lambda x, w: x + other_function_value(), "another traced function"),
    ],
)
def test_what_cannot_be_one_kernel_is_refused_at_the_users_line(function, message):
    with pytest.raises(rr.Error, match=message) as caught:
        rr.compile(function, normal(4, 4), normal(4, 4), arch="gfx942")
    assert str(caught.value).startswith(f"test_language.py:{function.__code__.co_firstlineno}: ")


def deep(x):
    for _ in range(10_000):
        x = x + 1
    return x


@pytest.mark.parametrize(
    ("function", "examples", "message"),
    [
        (deep, [normal(4)], "operations deep"),
        (add, [rr.spec(10**12, rr.f32), 1.0], r"below 2\^31"),
        (add, [normal(4), np.complex64(1j)], "b is a complex64"),
        (add, [normal(4)], "one example for each"),
        (add, [normal(4), normal(5)], "do not broadcast"),
        (add, [normal(4), [1, 2]], "b is a list"),
        (add, [normal(4), np.ones(4, "u8")], "b: no element type 'uint64'"),
        (matmul, [normal(4, 5), normal(4, 5)], "K differs"),
        (matmul, [rr.quantize(normal(32, 32)), rr.quantize(normal(32, 32))], r"\.T missing"),
        (add, [rr.quantize(normal(4, 32)), 1.0], "only be an operand"),
        (lambda x, y: (x, y), [rr.spec((4096, 1), "f32"), rr.spec((1, 4096), "f32")], "unlike"),
        (lambda x: 3, [normal(4)], "must return values"),
        (matmul, [normal(32, 32, dtype=rr.fp8)] * 2, "rr.convert_fp8"),
    ],
)
def test_bad_examples_are_refused(function, examples, message):
    with pytest.raises(rr.Error, match=message):
        rr.compile(function, *examples, arch="gfx942")


def test_a_command_is_compared_printed_and_kept_as_yaml():
    def layer(x, w, bias, seed):
        return rr.gelu(x @ w.T + bias).astype(rr.fp8, rounding="stochastic", seed=seed)

    examples = [rr.quantize(normal(8, 64)), rr.shuffle(rr.quantize(normal(32, 64))), normal(32), 1]
    command = state(layer, examples).command
    assert command == state(layer, examples).command == rr.Command.from_yaml(command.to_yaml())
    assert command != state(matmul, [normal(4, 4), normal(4, 4)]).command
    assert "product x[m, k:1] (fp4, align 16) * x_scales[m, k:1]" in str(command)


def test_f64_rounds_to_half_only_once():
    ties = 1 + 2.0**-11 * np.array([1, 1, 3, 3])
    x = np.array([*(ties + 2.0**-40 * np.array([1, -1, 1, -1])), -1e300, 1e-300, np.nan, 65519.999])
    kernel = rr.compile(lambda x: x.astype(rr.f16), x, arch="gfx942")
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(kernel(x), x.astype(np.float16))
