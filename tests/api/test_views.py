"""Slices, concatenations and gathers, against NumPy."""

import pickle
from collections import Counter

import numpy as np
import pytest
from support import random_views
from support.layers import VIEWS, as_tuple, normal, rotate_half, run, take, whole_numbers
from support.on_numpy import evaluate
from support.waves import needs_mlir

import rocroller as rr

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
slow = pytest.mark.slow


def assert_equal(results, expected):
    for result, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def check(name, example_rows, **options):
    function, arguments = VIEWS[name]
    kernel = rr.compile(function, *arguments(example_rows), **options)
    for rows in (1, 37):
        assert_equal(run(kernel, *arguments(rows)), function(*arguments(rows)))


@pytest.mark.parametrize("name", VIEWS)
def test_each_kind(name, arch):
    check(name, 64, arch=arch)


@slow
@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=needs_mlir)])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", VIEWS)
def test_each_kind_on_each_chip(name, chip, backend):
    check(name, 2048, arch=chip, backend=backend)


def assert_mostly_right(seeds, compiler):
    counts = sum((random_views.check(seed, compiler(seed)) for seed in seeds), Counter())
    print(counts)
    assert counts["right"] >= 0.7 * len(seeds)
    return counts


def compiled_for(arch):
    return lambda function, examples: rr.compile(function, *examples, arch=arch, align=1)


@pytest.mark.parametrize("count", [300, pytest.param(6500, marks=slow)])
def test_random_views_as_traced(count):
    def traced(function, examples):
        return lambda *args: evaluate(function, *examples, then=args)[0]

    counts = assert_mostly_right(range(count), lambda seed: traced)
    kinds = ("slice", "join", "gather", "reduce", "product", "right for other rows")
    assert min(counts[kind] for kind in kinds) >= count // 50


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=slow)], ids=str)
def test_random_views_on_each_chip(seeds):
    assert_mostly_right(seeds, lambda seed: compiled_for(CHIPS[seed % len(CHIPS)]))


def test_a_short_vector_may_meet_its_own_reduction_on_another_axis():
    assert random_views.check(100246, compiled_for("gfx950"))["right"]


@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(300, 2), (3, 5000)])
def test_threads_share_a_vector_that_every_row_reduces(rows, width, is_invariant, arch):
    def shifted(x, y):
        return x[..., None] - y[:, None, :].sum(-1, keepdims=True)

    x, y = whole_numbers(2, rows, dtype=rr.f32), whole_numbers(2, width, dtype=rr.f32)
    with rr.settings.override(batch_invariant=is_invariant):
        kernel = rr.compile(shifted, x, y, arch=arch)
    assert_equal(run(kernel, x, y), shifted(x, y))
    assert len(kernel.assembly.splitlines()) < 1000  # one thread would take several thousand


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 800, 100))
def test_random_views_on_the_gpu(first):
    if not (gpu := rr.runtime.local_gpu()):
        pytest.skip("needs a GPU")
    arch = gpu.arch.partition(":")[0]
    assert_mostly_right(range(first, first + 100), lambda seed: compiled_for(arch))


@pytest.mark.parametrize("width", [(), (8,), (2048,)], ids=str)
@pytest.mark.parametrize("dtype", ["i8", "i4", "u4"])
def test_an_index_out_of_range_reads_zero(dtype, width, arch):
    """Also one whose low word, or whose offset in bytes, wraps around to a row that exists."""
    limits = np.iinfo(dtype)
    wanted = [0, 4, 5, -1, limits.min, limits.max, *(2**bits + 1 for bits in range(16, 63))]
    ids = np.array([each for each in wanted if limits.min <= each <= limits.max], dtype)
    table = normal(7, *width)[1:6]
    assert_equal(run(rr.compile(take, table, ids, arch=arch), table, ids), take(table, ids))


def test_a_computed_value_is_zero_out_of_range_and_a_table_may_be_empty(arch):
    table, ids = whole_numbers(5, 8), np.array([1, 5, -1])
    kernel = rr.compile(lambda table, ids: (table + 1)[ids], table, ids, arch=arch)
    for rows in (table, table[:0]):
        assert_equal(run(kernel, rows, ids), take(rows + 1, ids))


def test_64_bit_integers_compare_and_convert_whole(arch):
    def function(a, b):
        return a == -100, a < b, a >= 2**32, a.astype(np.float64), a.astype(np.int32)

    a = np.array([-100, 2**32 - 100, 2**32, -(2**63), 2**63 - 1, 7, -(2**31) - 1, 2**53 + 1])
    assert_equal(run(rr.compile(function, a, a, arch=arch), a, a[::-1]), function(a, a[::-1]))


def test_rotary_embedding_may_overwrite_its_input(arch):
    function = lambda x, cos: x * cos + rotate_half(x)  # noqa: E731
    x, cos = whole_numbers(300, 128), whole_numbers(128)
    expected = function(x, cos)
    rr.compile(function, x, cos, arch=arch)(x, cos, out=x)
    assert_equal(x, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x[:, ::-1],
        lambda x, ids: np.concatenate([x[:, 8:], x[:, :8]], 1),
    ],
    ids=["gathered", "reversed", "rolled"],
)
def test_a_result_may_overwrite_what_other_workgroups_read(function, arch):
    x, ids = normal(64, 4096), np.arange(64)[::-1].copy()
    expected = function(x.copy(), ids)
    rr.compile(function, x, ids, arch=arch)(x, ids, out=x)
    assert_equal(x, expected)


def test_a_sliced_axis_keeps_its_extent():
    x = normal(4, 16)
    kernel = rr.compile(lambda x: x[:, :8] + x[:, 8:], x)
    assert kernel.supports(normal(9, 16))
    assert "x.shape[1] to be 16" in kernel.why_not(normal(4, 32))
    jitted = rr.jit(rotate_half)
    for each in (x, normal(4, 32)):
        assert_equal(jitted(each), rotate_half(each))


@pytest.mark.parametrize("name", ["rotary", "split", "halves of a product"])
def test_it_is_saved_and_reported(name, tmp_path):
    function, arguments = VIEWS[name]
    args = arguments(5)
    kernel = rr.compile(function, *args)
    kernel.save(tmp_path / "kernel.co")
    for restored in (rr.load(tmp_path / "kernel.co"), pickle.loads(pickle.dumps(kernel))):
        assert_equal(restored(*args), function(*args))
    assert rr.Command.from_yaml(kernel.command.to_yaml()) == kernel.command
    kernel.report(tmp_path / "report.html", *args)
    assert kernel.name in (tmp_path / "report.html").read_text()


def test_a_quantised_and_shuffled_weight_is_sliced_in_whole_blocks():
    x, w = rr.quantize(normal(16, 256), rr.fp4), rr.quantize(normal(128, 256), rr.fp4)
    halves, shuffled = lambda x, w: (x @ w.T)[:, :64] - (x @ w.T)[:, 64:], rr.shuffle(w)
    result = rr.compile(halves, x, shuffled, arch="gfx950")(x, shuffled)
    np.testing.assert_allclose(result, halves(x.dequantize(), w.dequantize()), 2**-8, 1e-3)
    with pytest.raises(rr.Error, match="only in whole blocks of"):
        rr.compile(lambda x, w: (x @ w.T)[:, 8:], x, shuffled, arch="gfx950")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, ids: x[ids] @ x.T, "kernel of its own|split"),
        (lambda x, ids: (x @ x.T)[ids], "gather from a product; compute it in a kernel of its own"),
        (lambda x, ids: x[ids][:, ids], "along a second axis"),
        (lambda x, ids: x[x.argmax(-1)], "cannot come from a reduction"),
        (lambda x, ids: x[ids, ids], "one axis at a time"),
        (lambda x, ids: x[x > 0], "use rr.where"),
        (lambda x, ids: x[x[:, 0]], "must be an integer"),
        (lambda x, ids: x[:, ids[0] :], "known while tracing"),
        (lambda x, ids: x[:, 8], "out of range"),
        (lambda x, ids: x[:, ::0], "step cannot be 0"),
        (lambda x, ids: rr.concatenate([x, x[:2]], -1), "other extents must agree"),
        (lambda x, ids: rr.concatenate([x] * 65, -1), "over 64 concatenated pieces"),
        (lambda x, ids: x[ids + 1], "astype"),
    ],
)
def test_what_one_kernel_cannot_do_is_refused_at_the_users_line(function, words):
    with pytest.raises(rr.Error, match=rf"test_views.py.*({words})"):
        rr.compile(function, normal(8, 8), np.arange(8))


def test_a_position_may_be_a_quotient():
    table, ids = np.arange(32, dtype=np.float32).reshape(4, 8), np.int32([1, 5, 11])
    found = rr.jit(lambda table, ids: table[ids // 3], arch="gfx942")(table, ids)
    np.testing.assert_array_equal(found, table[ids // 3])


def test_sums_of_gathered_rows_run_along_the_rows():
    table, ids = rr.spec((64, 128), rr.bf16), rr.spec((4, 192), rr.i32)
    kernel = rr.compile(lambda table, ids: table[ids].sum(-1), table, ids, arch="sm_90a")
    assert kernel.command.fast_axis == "n"
