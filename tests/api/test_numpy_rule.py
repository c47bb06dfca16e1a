"""A traced function gives what NumPy gives, or is refused: random functions, and known traps."""

import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
from support import random_functions
from support.on_numpy import evaluate

import rocroller as rr
from rocroller.target import CHIPS

MATRIX_CHIPS = [name for name, chip in CHIPS.items() if chip.is_amd and chip.has_matrix_unit]


def array(dtype, *values):
    return np.array(values, dtype)


def assert_mostly_judged(seeds, run):
    counts = sum((random_functions.check(seed, run(seed)) for seed in seeds), Counter())
    print(counts)
    assert counts["right"] >= 0.9 * len(seeds) and counts["unjudged"] < 0.1 * counts["elements"]
    return counts


def compiled_for(arch):
    return lambda function, examples, call: rr.compile(function, *examples, arch=arch, align=1)(
        *call
    )


@pytest.mark.parametrize("count", [500, pytest.param(6000, marks=pytest.mark.slow)])
def test_random_functions_as_traced(count):
    def traced(function, examples, call):
        return evaluate(function, *examples, then=call)[0]

    counts = assert_mostly_judged(range(count), lambda seed: traced)
    assert min(counts[name] for name in random_functions.OPERATIONS) >= count // 200
    spellings = set(random_functions.SPELLINGS) - {"ours"}
    assert min(counts[f"in {spelling}"] for spelling in spellings) >= count // 10


@pytest.mark.parametrize("count", [300, pytest.param(6000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_random_functions_outside_a_trace(library, count):
    convert = pytest.importorskip(library).asarray

    def computed(function, operands):
        return np.asarray(function(*(convert(x) if np.ndim(x) else x for x in operands)))

    counts = sum((random_functions.check_computed(x, computed) for x in range(count)), Counter())
    print(counts)
    assert counts["right"] >= max(0.4 * count, 9 * counts["refused"])
    assert counts["unjudged"] < 0.1 * counts["elements"]


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 600), marks=pytest.mark.slow)])
def test_random_functions_on_each_chip(seeds):
    assert_mostly_judged(seeds, lambda seed: compiled_for(MATRIX_CHIPS[seed % len(MATRIX_CHIPS)]))


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 1000, 125))
def test_random_functions_on_the_gpu(first):
    if not (gpu := rr.runtime.local_gpu()):
        pytest.skip("needs a GPU")
    arch = gpu.arch.partition(":")[0]
    assert_mostly_judged(range(first, first + 125), lambda seed: compiled_for(arch))


@pytest.mark.gpu
@pytest.mark.parametrize("narrow", ["i1", "i2", "u1", "u2"])
def test_narrow_integers_become_floats_through_either_sign_on_the_gpu(narrow):
    if not rr.runtime.local_gpu():
        pytest.skip("needs a GPU")
    x = np.arange(-128, 128).astype(narrow)
    for word, wide in itertools.product((np.int32, np.uint32), (np.float32, np.float64)):
        function = lambda x: x.astype(word).astype(wide)  # noqa: B023, E731
        np.testing.assert_array_equal(rr.compile(function, x)(x), function(x))


@pytest.mark.gpu
def test_the_least_integer_stays_negative_under_abs_on_the_gpu():
    if not rr.runtime.local_gpu():
        pytest.skip("needs a GPU")
    x = array("i4", -(2**31), -5, 0, 2**31 - 1)

    def uses(x):
        return np.where(abs(x) < 0, 1, 2), np.maximum(abs(x), 0), abs(x).astype(np.float32)

    np.testing.assert_array_equal(rr.compile(uses, x)(x), uses(x))


BYTES, WORDS = array("u1", 0, 100, 255), array("i4", -7, 2**24 + 1, 2**31 - 1)
FLAGS, HALVES = array("?", True, False, True), array("f2", 0.1, 0.3, 65504)
TRAPS = {
    "invert of a narrow unsigned": (lambda x: ~x / 255, BYTES),
    "a shift past the width": (lambda x: (x >> 32) + (x << 33), WORDS),
    "shift counts from an array": (lambda x, n: (x >> n) ^ (x << n), WORDS, array("i4", 40, -1, 3)),
    "a float power of integers": (lambda x: x**2.0, BYTES),
    "a sum of bools": (lambda a: (a + a) * 3, FLAGS),
    "a product of bools": (lambda a: ~(a * a), FLAGS),
    "unsigned against a negative number": (lambda x, s: x > s, array("u4", 0, 2**32 - 1, 5), -1),
    "unsigned against signed": (lambda x, y: x > y, array("u4", 0, 2**32 - 1, 5), WORDS),
    "a constant beyond the type": (lambda x: x < 2**40, WORDS),
    "an integer against a float": (lambda x: x > 16777216.5, WORDS),
    "a half against a constant": (lambda x: x == 0.1, HALVES),
    "a half against a number": (lambda x, s: x > s, HALVES, 0.3),
    "a quotient as an integer": (lambda x: (x / 1).astype(np.int32), WORDS),
    "a quotient as a double": (lambda x: (x / 3).astype(np.float64), WORDS),
    "an integer less a float": (lambda x: x - 16777216.0, WORDS),
    "a reciprocal for doubles": (lambda x, n: x * (1 / n), array("f8", 1, 2, 3), 3),
    "numbers that cancel": (lambda x, s: x * (1 - s), array("f4", 1, 2, 3), 1 - 1e-9),
    "a number's square": (lambda x, n: x / (n * n), array("f4", 1, 2, 3), 100_000),
    "a root of doubles": (lambda x: x**0.5, array("f8", 5e-324, 2, 1e308, 0, np.inf, -1)),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_known_traps(arch, trap):
    function, *args = TRAPS[trap]
    result = rr.compile(function, *args, arch=arch)(*args)
    with np.errstate(invalid="ignore"):
        expected = function(*args)
    assert result.dtype.kind == expected.dtype.kind
    np.testing.assert_allclose(result, expected, rtol=2e-7 if result.dtype == np.float32 else 2e-16)


def test_rounding_to_an_integer_is_as_asked(arch):
    x = array("f4", 0.6, 1.5, 2.5, 2.7, -0.9, -0.5, 0.49999997, 8388607.5, 2e9)

    def rounded(x):
        return x.astype(rr.i32, rounding="Nearest"), x.astype(rr.i32)

    nearest, truncated = rr.compile(rounded, x, arch=arch)(x)
    assert (nearest.tolist(), truncated.tolist()) == (np.rint(x).tolist(), np.trunc(x).tolist())


def test_an_integer_product_does_not_wrap_on_its_way_to_a_float(arch):
    x = np.full((16, 4096), 127, np.int8)
    for alpha in (64.0, 64, np.array(64, np.int32)):
        result = rr.matmul(x, x.T, alpha=alpha, out_dtype=rr.f32, arch=arch)
        np.testing.assert_allclose(result, 127 * 127 * 4096 * 64, rtol=1e-7)


def ones(*shape):
    return np.ones(shape, np.float16)


def test_a_size_is_read_anew_at_each_call(arch, tmp_path):
    def scores(q, k):
        assert q.shape[-1] == k.shape[-1] and len(q.shape) == 2
        return q @ k.T / q.shape[-1] ** 0.5 + (q @ k.T).shape[0]

    rr.compile(scores, ones(8, 64), ones(8, 64), arch=arch).save(tmp_path / "k.co")
    kernel = pickle.loads(pickle.dumps(rr.load(tmp_path / "k.co")))
    assert (kernel(ones(24, 256), ones(8, 256)) == 16 + 24).all()


@pytest.mark.parametrize(
    "read",
    [
        math.sqrt,
        math.log,
        np.sqrt,
        np.float32,
        int,
        lambda n: np.float32(2) * n,
        lambda n: len(range(n)),
        lambda n: len([0] * n),
        lambda n: {4: 1}[n],
        lambda n: 1 if n < 6 else 2,
        lambda n: max(n, 5) * 1.0,
        lambda n: np.prod((n, 2)),
        lambda n: n.bit_length(),
    ],
)
def test_a_size_that_python_needs_becomes_a_predicate(read):
    def function(x):
        return x * read(x.shape[1])

    np.testing.assert_allclose(evaluate(function, ones(2, 4), then=[ones(3, 4)])[0], read(4), 1e-3)
    with pytest.raises(rr.Error, match=r"x\.shape\[1\].* test_numpy_rule\.py:\d+"):
        evaluate(function, ones(2, 4), then=[ones(2, 8)])


def in_place(x):
    y = x * 2
    view = y.T
    y += 1
    return view


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (r := rr.random(x, 1)) - r.T, "two orientations"),
        (lambda x: x.astype(rr.u8) + 300, "300 does not fit u8"),
        (lambda x: x.astype(rr.i8, rounding="up"), "rounding cannot be"),
        (lambda x: rr.tan(x), "no tan"),
        (in_place, "changed this value in place"),
    ],
)
def test_refusals_name_the_users_line(function, message):
    with pytest.raises(rr.Error, match=rf"^test_numpy_rule\.py:\d+: .*({message})"):
        rr.compile(function, ones(4, 4), arch="gfx942")


@pytest.mark.parametrize(
    ("function", "examples", "call", "message"),
    [
        (lambda x, n: x + n, [BYTES, 1], [BYTES, 300], "n to fit u8"),
        (lambda x, n: x + n, [WORDS, 1], [WORDS, 2**31], "fits i32"),
        (lambda x, n: x + n * n, [WORDS, 1], [WORDS, 2**16], "fits i32"),
        (lambda x, n: x & n, [FLAGS, True], [FLAGS, 2], "n to fit bool"),
        (lambda x, s: x * s, [WORDS, 1.0], [WORDS, 1e300], "range of f32"),
        (lambda x, n: x * 2.0**0 * (2**n), [WORDS, 1], [WORDS, 10**12], "too large"),
        (lambda x, y: (x + 1, y + 1), [ones(2, 4)] * 2, [ones(1, 4), ones(2, 4)], "one shape"),
        (lambda x, y: rr.random(x, 1) + y, [ones(2, 4)] * 2, [ones(1, 4), ones(2, 4)], "random"),
        (lambda x, like: x.astype(like.dtype), [WORDS, HALVES], [WORDS, BYTES], "array of f16"),
        (lambda x, flag: x if flag is None else -x, [WORDS, 1], [WORDS, None], "be a number"),
        (lambda x: x + 1, [WORDS], [np.ma.array(WORDS, mask=FLAGS)], "mask"),
    ],
)
def test_a_call_that_would_not_give_numpys_result_is_refused(function, examples, call, message):
    kernel = rr.compile(function, *examples, arch="gfx942")
    with pytest.raises(rr.Error, match=message):
        kernel(*call)


def test_a_bound_launch_reads_its_inputs_when_it_runs(arch):
    x = np.arange(8, dtype=np.float32)
    launch = rr.compile(lambda x: x * 2, x, arch=arch).bind(x[::-1])
    x += 10
    launch.run()
    np.testing.assert_array_equal(launch.outputs[0], x[::-1] * 2)


def test_a_bound_launch_packs_its_inputs_when_it_runs():
    x = np.ones((16, 128), rr.fp4.numpy)
    launch = rr.compile(lambda x: x @ x.T, x, arch="gfx950").bind(x)
    x[...] = 2
    launch.run()
    assert (launch.outputs[0] == 512).all()


def test_scales_for_each_row_take_any_number_of_rows(arch):
    def arguments(m):
        x, w = np.ones((m, 64), np.int8), np.ones((32, 64), np.int8)
        return x, w, np.arange(m, dtype=np.float32)

    kernel = rr.compile(lambda x, w, s: x @ w.T * s[:, None], *arguments(40), arch=arch)
    by_vector = rr.compile(lambda x, w, s: x @ w * s, ones(64, 32), ones(32), ones(64), arch=arch)
    for m in (1, 7):
        assert kernel(*arguments(m))[:, 5].tolist() == list(range(0, 64 * m, 64))
        assert by_vector(ones(m, 32), ones(32), ones(m)).tolist() == [32] * m
