"""Reductions over the last axis, against NumPy."""

import pickle
import re

import numpy as np
import pytest
from support.layers import ROWS, assert_close, normal, run
from support.on_numpy import evaluate
from support.waves import AMD, needs_mlir

import rocroller as rr

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
slow = pytest.mark.slow


def check(name, example, widths, dtype=rr.f32, **options):
    traced, exact = ROWS[name]
    examples = rr.spec(example, dtype), rr.spec(example[-1:], dtype)
    kernel = rr.compile(traced, *examples, **options)
    for width in widths:
        args = normal(*(3 for _ in example[:-1]), width, dtype=dtype), normal(width, dtype=dtype)
        assert_close(run(kernel, *args), exact, *args)


@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=[needs_mlir, slow])])
@pytest.mark.parametrize("name", ["softmax", "rms_norm"])
@pytest.mark.parametrize("arch", CHIPS)
def test_rows_that_fit_the_head_and_longer_ones(arch, name, backend):
    check(name, (64, 1024), (8, 1000, 5000), rr.bf16, arch=arch, backend=backend)


SHAPES = [(1,), (777,), (5, 1), (4096, 24), (70000, 136), (2, 3, 4096), (8, 50257), (2, 2**20)]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[slow] if case % 7 else []) for case in range(40)]
)
def test_each_design_of_the_chooser(case):
    example, dtype = SHAPES[case % 8], (rr.f32, rr.f16, rr.bf16)[case % 3]
    widths = min(example[-1], 9000), 8 * (case + 1)
    check([*ROWS][case % 5], example, widths, dtype, arch=AMD[case % len(AMD)])


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("example", SHAPES, ids=str)
def test_on_the_gpu(name, example):
    if not rr.runtime.local_gpu():
        pytest.skip("needs a GPU")
    for dtype in (rr.f32, rr.bf16):
        check(name, example, (example[-1], 8, 70000), dtype)


X, INTEGERS = normal(6, 20), np.arange(-60, 60).reshape(6, 20)
AS_NUMPY = {
    "keepdims": (lambda x: x.sum(-1, keepdims=True), X),
    "positive axis": (lambda x: x.mean(axis=1), X),
    "one dimension": (lambda x: x - x.mean(), X[0]),
    "to a scalar": (lambda x: x.max(), X[0]),
    "four dimensions": (lambda x: x / x.max(-1, keepdims=True), normal(2, 3, 4, 8)[:, ::2, ::3]),
    "across memory": (lambda x: x.T.sum(-1), X),
    "transposed in and out": (lambda x: x.T - x.T.min(-1, keepdims=True), X),
    "axis put back": (lambda x: x * x.sum(-1)[:, None], X),
    "a row's own input": (lambda x, s: (x.sum(-1) * s, s + 1), X, X[:, 0]),
    "a vector's sum": (lambda x, v: x * v.sum(), X, X[1]),
    "outer product": (lambda a, v: (a[:, None] * v).max(-1), X[:, 0], X[0]),
    "an added axis": (lambda x: x[..., None].sum(-1), X),
    "narrow integers": (lambda x: x.sum(-1), INTEGERS.astype("u1")),
    "integer extremes": (lambda x: (x.max(-1), x.min(-1)), -abs(INTEGERS).astype("i2") - 1),
    "integer mean": (lambda x: x.mean(-1) > 10, INTEGERS.astype("i4")),
    "bools": (lambda x: ((x > 0).sum(-1), (x > 1.5).max(-1), (x > -2).min(-1)), X),
    "doubles": (lambda x: x - x.sum(-1, keepdims=True), X.astype("f8")),
    "NaN": (lambda x: (x.max(-1), x.min(-1), x.sum(-1)), np.where(X > 1.5, np.nan, X)),
    "infinities": (lambda x: x.max(-1), np.full((2, 5), -np.inf, "f4")),
    "empty rows": (lambda x: (x.sum(-1), x + 1), X[:, :0]),
    "two widths": (lambda x: (x.sum(-1), x.T.max(-1)), X),
    "beside another shape": (lambda x: (x - x.max(-1, keepdims=True), x.T), X),
    "used on wider rows": (lambda x, y: y * x.min(-1, keepdims=True), X, normal(6, 50)),
    "no rows": (lambda x: x.max(-1), X[:0]),
}


@pytest.mark.parametrize("name", AS_NUMPY)
def test_a_reduction_gives_what_numpy_gives(name):
    function, *args = AS_NUMPY[name]
    expected = function(*args)
    for results in (rr.compile(function, *args)(*args), evaluate(function, *args)[0]):
        pairs = zip(results, expected, strict=True) if isinstance(expected, tuple) else None
        for result, wanted in pairs or [(results, expected)]:
            assert result.shape == np.shape(wanted)
            np.testing.assert_allclose(result, wanted, 1e-5, 1e-5)


def test_softmax_of_masked_and_spoiled_rows(arch):
    x = np.array([[0, -np.inf, 1e4, 1e4], [-np.inf] * 4, [np.nan, 0, 1, 2], [-1e4] * 4], "f4")
    expected = [[0, 0, 0.5, 0.5], [np.nan] * 4, [np.nan] * 4, [0.25] * 4]
    np.testing.assert_array_equal(rr.compile(rr.softmax, x, arch=arch)(x), expected)


def test_a_row_of_zeros_and_one_whose_squares_overflow(arch):
    fp8, largest = (rr.fp8_fnuz, 240) if arch == "gfx942" else (rr.fp8, 448)

    def function(x):
        scale = rr.maximum(abs(x).max(-1, keepdims=True).astype(rr.f32), 1e-12) / largest
        return rr.rms_norm(x), (x / scale).astype(fp8), scale

    padded = np.full((2, 104), np.nan, np.float16)
    x = padded[:, :100]
    x[0], x[1] = 0, 300
    normed, codes, scale = run(rr.compile(function, x, arch=arch), x)
    assert (normed == [[0], [1]]).all() and (codes.astype("f4") == [[0], [largest]]).all()
    assert np.isfinite(scale).all()


@pytest.mark.parametrize("shape", [(32768, 4096), (8192, 16384)], ids=str)
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_each_byte_moves_once_and_in_the_widest_accesses(chip, shape):
    x = normal(8, shape[1], dtype=rr.bf16)
    for function, weights in ((rr.softmax, []), (rr.rms_norm, [x[0]])):
        kernel = rr.compile(function, rr.spec(shape, rr.bf16), *weights, arch=chip)
        report = kernel.bind(x, *weights).run()
        # The count knows no cache, so it has the weight for each row, and each wave's arguments.
        assert report.bytes_loaded / x.nbytes == pytest.approx(1 + len(weights), abs=0.02)
        assert report.bytes_stored == x.nbytes
        accesses = re.findall(r"(?:buffer|global)_(?:load|store)_(\w+)", kernel.assembly)
        assert set(accesses) == {"dwordx4"}


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.sum(), "last axis only"),
        (lambda x: x.sum(0), "last axis only"),
        (lambda x: x.sum(-1).sum(-1), "one axis only"),
        (lambda x: x - x.T.sum(-1), "test_rows.py.*another axis"),
        (lambda x: (x @ x.T).sum(-1), "both multiply matrices and reduce"),
        (lambda x: rr.softmax(2.0), "passed to rr.compile"),
    ],
)
def test_what_one_kernel_cannot_do_is_refused(function, words):
    with pytest.raises(rr.Error, match=words):
        rr.compile(function, X)


def test_a_call_that_would_change_a_reduction_is_refused():
    kernel = rr.compile(lambda x, y: x.sum(-1, keepdims=True) + y, X, X)
    assert "whole rows" in kernel.why_not(X[:, :1], X)
    assert "one shape" in kernel.why_not(X, X[:, :1])
    assert "not empty" in rr.compile(lambda x: x.max(-1), X).why_not(X[:, :0])


def test_outputs_may_be_inputs():
    x, scale = normal(3, 3000), normal(3)
    function = lambda x, s: (x * s[:, None] - x.mean(-1, keepdims=True), x.max(-1) + s)  # noqa: E731
    expected = function(x, scale)
    rr.compile(function, x[:, :512], scale)(x, scale, out=(x, scale))
    for result, wanted in zip((x, scale), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-6)


def test_it_is_saved_with_its_results_shapes():
    kernel = pickle.loads(pickle.dumps(rr.compile(ROWS["several"][0], X, X[0])))
    assert_close(kernel(X, X[0]), ROWS["several"][1], X, X[0])
    assert rr.Command.from_yaml(kernel.command.to_yaml()) == kernel.command
    assert pickle.loads(pickle.dumps(kernel.command)) == kernel.command
    assert [y.shape for y in rr.compile(kernel.command)(X, X[0], 20.0)][2:] == [(6,), (6,)]
