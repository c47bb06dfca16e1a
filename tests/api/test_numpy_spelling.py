"""NumPy's functions on traced values, against NumPy itself. No kernel is generated."""

import ml_dtypes
import numpy as np
import pytest
from support.on_numpy import evaluate

import rocroller as rr
from rocroller.api.language import numpy_spelling

X, Y = np.random.default_rng(0).normal(size=(2, 4, 12)).astype(np.float32) * 3
X[0, :8], Y[0, :8] = (
    [0, -0.0, np.inf, -np.inf, np.nan, 2.5, -0.5, 8],
    [0, 1, np.inf, 2, 1, 0, -2, 8],
)
X[1, 3] = X[1, 7] = X[1].max()
WHOLE = np.arange(-24, 24, dtype=np.int32).reshape(4, 12)
UFUNCS = [each for each in numpy_spelling._FUNCTIONS if isinstance(each, np.ufunc)]


def assert_as_numpy(function, *args):
    with np.errstate(all="ignore"):
        expected = function(*args)
    results, _ = evaluate(function, *args)
    for result, wanted in zip(*map(as_tuple, (results, expected)), strict=True):
        assert (result.shape, result.dtype.kind) == (wanted.shape, wanted.dtype.kind)
        np.testing.assert_allclose(result, wanted, rtol=3e-6)


def as_tuple(results):
    return results if isinstance(results, tuple | list) else (results,)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda f: f.__name__)
def test_each_ufunc(ufunc):
    only_whole = ufunc in (np.floor_divide, np.remainder) or "f" not in "".join(ufunc.types)
    if ufunc is np.matmul:
        assert_as_numpy(ufunc, WHOLE.astype("f4"), WHOLE.T.astype("f4"))
        return
    if not only_whole:
        assert_as_numpy(ufunc, *(X, Y)[: ufunc.nin])
    if ufunc is not np.reciprocal:
        assert_as_numpy(ufunc, *(WHOLE, WHOLE[::-1] % 5)[: ufunc.nin])


CASES = {
    "where": lambda x, y: np.where(x > y, x, 0.5),
    "clip": lambda x, y: (np.clip(x, -1, 1), np.clip(x, None, y), x.clip(min=0), x.clip(2, 1)),
    "round": lambda x, y: (np.round(x), np.around(x, decimals=0), x.round()),
    "sum": lambda x, y: (np.sum(abs(x), axis=-1), np.mean(x, 1), abs(x).sum(1, dtype=np.float64)),
    "extremes": lambda x, y: (np.max(x, -1, keepdims=True), np.amin(x, axis=1, keepdims=True)),
    "places": lambda x, y: (np.argmax(x, -1), x.argmin(axis=-1)),
    "any and all": lambda x, y: (np.any(x > 5, -1), (x > -5).all(axis=-1), np.all(x, -1)),
    "variance": lambda x, y: (np.var(x, -1), np.std(x, axis=-1, ddof=1), x.var(-1, ddof=0)),
    "norm": lambda x, y: [np.linalg.norm(x, order, -1) for order in (None, 1, 3, np.inf, 0)],
    "filled": lambda x, y: (np.zeros_like(x), np.ones_like(x, dtype=bool), np.full_like(x, 0.1)),
    "sizes": lambda x, y: x * np.size(x) / np.shape(x)[0] + np.ndim(x) + x.size + np.size(x, 1),
    "axes": lambda x, y: np.squeeze(np.transpose(np.expand_dims(x, (0, -1)), (2, 0, 1, 3)), (1, 3)),
    "transposes": lambda x, y: (
        x.transpose(),
        x.transpose(1, 0),
        x.transpose((0, 1)).T,
        np.transpose(x),
    ),
    "scalars first": lambda x, y: (np.float32(2) * x, np.float32(2) < x, np.float16(2) ** x),
    "a scalar of ml_dtypes": lambda x, y: ml_dtypes.bfloat16(2) * x,
    "a size beside an array": lambda x, y: np.minimum(x.shape[0], x) / np.sqrt(x.shape[1]),
    "types": lambda x, y: x if x.dtype == np.float32 and np.finfo(x.dtype).bits == 32 else y,
    "copy": lambda x, y: np.copy(x) + np.astype(y.copy(), np.float16),
    "split": lambda x, y: np.concatenate(np.split(x, 3, -1)[::-1], axis=-1),
    "split at places": lambda x, y: np.concatenate([*np.split(x, [1, 5], axis=1)[1:], y], 1),
    "stack": lambda x, y: (np.stack([x, y], -1), np.stack([x, -y], axis=2)),
    "flip and roll": lambda x, y: (np.flip(x, -1), np.roll(y, 5, axis=1), np.roll(x, -1, 0)),
    "nan_to_num": lambda x, y: (np.nan_to_num(x), np.nan_to_num(x / (y > 0), nan=1, neginf=-2)),
    "rr.concatenate": lambda x, y: rr.concatenate([x, -y], -1),
}


@pytest.mark.parametrize("case", CASES)
def test_functions_and_methods(case):
    assert_as_numpy(CASES[case], X, Y)


def test_take():
    ids = np.array([[3, 0], [1, 1]])
    assert_as_numpy(lambda x, ids: np.take(x, ids, axis=0), X, ids)
    assert_as_numpy(lambda x, ids: np.take(x, ids), X[1], ids)
    assert_as_numpy(lambda x, ids: np.take_along_axis(x, ids, axis=-1), X[:2], ids)


def test_exact_powers_of_two_have_whole_logarithms(arch):
    x = np.float32(2) ** np.arange(-120, 120, dtype=np.float32)
    np.testing.assert_array_equal(
        rr.compile(lambda x: np.floor(np.log2(x)), x, arch=arch)(x), range(-120, 120)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.cumsum(x, -1), "no np.cumsum; split the function at this line"),
        (lambda x: np.add.reduce(x), "no np.add.reduce"),
        (lambda x: np.exp(x, out=x), "no option out"),
        (lambda x: np.exp(x, where=x > 0), "no option where"),
        (lambda x: np.add(x, x, dtype=np.float64), "no option dtype"),
        (lambda x: np.round(x, 2), r"too many positional .* takes \(x\)"),
        (lambda x: np.round(x, decimals=2), "no option decimals"),
        (lambda x: np.max(x, -1, initial=0), "no option initial"),
        (lambda x: np.sum(x, -1, np.float64), "any other option by name"),
        (lambda x: np.sum(x), "last axis only"),
        (lambda x: np.maximum(x, np.ones(12)), "make it an argument"),
        (lambda x: np.reciprocal(x.astype(rr.i32)), "write 1 / x"),
        (lambda x: np.squeeze(x, 0), "it is not 1"),
        (lambda x: np.split(x, 5, -1), "5 equal parts"),
        (lambda x: np.take(x, x.astype(rr.i32)), "give axis=0"),
        (lambda x: np.concatenate([x, x], axis=None), "axis cannot be None"),
        (lambda x: np.expand_dims(x, 4), "no axis 4"),
        (lambda x: x.var(-1), "n in NumPy and by n - 1 in PyTorch"),
        (lambda x: x.std(axis=-1, keepdims=True), "give ddof= or correction="),
        (lambda x: x.transpose(0, 1), "in PyTorch and not in NumPy"),
        (lambda x: x.max(-1)[0], "values and indices in PyTorch"),
        (lambda x: [*x.min(-1)], "values and indices in PyTorch"),
        (lambda x: x.view(-1, 6), "cannot reshape"),
    ],
)
def test_refusals_name_the_cause_and_the_users_line(function, message):
    with pytest.raises(rr.Error, match=message) as caught:
        evaluate(function, X)
    line = function.__code__.co_firstlineno
    assert str(caught.value).startswith(f"test_numpy_spelling.py:{line}: ")
