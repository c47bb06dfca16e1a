"""Logarithms, angles, rounding and powers, in kernels. test_accuracy.py has their error bounds."""

import math

import numpy as np
import pytest
from support.layers import run
from support.on_numpy import evaluate
from support.waves import AMD, ONE_OF_EACH_FAMILY, needs_mlir

import rocroller as rr

slow = pytest.mark.slow
EDGES = [0.0, 1.0, 0.5, 2.5, 0.3, 1 + 2**-23, 3, 1e-45, 1e-39, 7e5, 2**22, 1e10, 3e38, np.inf]
NOISE = np.random.default_rng(0).normal(size=35) * np.geomspace(0.01, 100, 35)
X = np.array([*EDGES, *np.negative(EDGES), np.nan, *NOISE], np.float32)


def of_any_float(x, xp):
    rsqrt = rr.rsqrt if xp is rr else lambda x: 1 / np.sqrt(x)
    rounded = xp.round(x), xp.floor(x), xp.clip(x, -1, 2.5)
    return xp.log(x), rsqrt(x), *rounded, x**-1.5, x**-0.5, x**-3, x**0, 10**x, x**65, (-2) ** x


def of_f32(x, xp):
    return xp.sin(x), xp.cos(x), (rr.erf if xp is rr else np.vectorize(math.erf))(x)


def check(function, x, rtol, atol, **options):
    results = run(rr.compile(lambda x: function(x, rr), x, **options), x)
    with np.errstate(all="ignore"):
        expected = [each.astype(x.dtype) for each in function(np.float64(x), np)]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol, atol, strict=True)
        np.testing.assert_array_equal(*(np.signbit(y[wanted == 0]) for y in (result, wanted)))


def check_all(**options):
    check(of_any_float, X, 9e-7, 2.0**-126, **options)
    check(of_f32, np.where(abs(X) < 2**22, X, 0), 9e-7, 2.0**-149, **options)
    check(of_f32, X, 0, 4e-7, **options)


def test_special_values(arch):
    check_all(arch=arch)


@slow
@pytest.mark.parametrize("chip", AMD)
def test_on_each_chip(chip):
    check_all(arch=chip)
    check(of_any_float, np.float64([*X[4:], 5e-324, 1e-300, -1e300, 0]), 3e-13, 1e-307, arch=chip)


@slow
@needs_mlir
@pytest.mark.parametrize("chip", ONE_OF_EACH_FAMILY)
def test_through_llvm(chip):
    check_all(arch=chip, backend="rocdl")


@slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201"])
def test_in_an_epilogue_and_between_reductions(chip):
    x = np.random.default_rng(0).integers(-4, 5, (64, 128)).astype(np.float16)
    for function in (
        lambda x: (rr.sin(y := x @ x.T) * rr.log(y * y + 1)).astype(rr.f32),
        lambda x: rr.cos(x - rr.log(abs(x).sum(-1, keepdims=True))).astype(rr.f32),
    ):
        result = run(rr.compile(function, x, arch=chip), x)
        np.testing.assert_allclose(result, function(np.float64(x)), atol=1e-5)


WORDS = np.array([0, 1, -1, 2, -3, 7, 2**24 + 1, -(2**31)], np.int32)
COUNTS = np.array([0, 70, 5, 31, 4, 32, 2, 1], np.int32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x**0,
        lambda x, n: x**101,
        lambda x, n: x**n,
        lambda x, n: 2**n,
        lambda x, n: (-3) ** n,
        lambda x, n: np.floor(x) + np.round(x),
        lambda x, n: np.floor(n * 0.1 * 10),
        lambda x, n: np.round((n + 2**24) / 2**25),
    ],
)
def test_powers_and_rounding_of_integers_are_exact(function):
    np.testing.assert_array_equal(evaluate(function, WORDS, COUNTS)[0], function(WORDS, COUNTS))


def test_a_negative_power_of_integers_is_truncated():
    result = evaluate(lambda x, n: x**n, WORDS, np.full(8, -3, np.int32))[0]
    assert result.tolist() == [0, 1, -1, 0, 0, 0, 0, 0]


def test_a_base_or_an_exponent_may_change_with_each_call():
    x = np.float32([0.5, 2, 3])
    result, _ = evaluate(lambda x, s: x**s + s**-x, x, 2.0, then=(x, 1.25))
    np.testing.assert_allclose(result, x**1.25 + 1.25**-x, 3e-7)


@pytest.mark.parametrize("function", [rr.sin, rr.cos, rr.erf])
def test_what_has_no_recipe_in_f64_is_refused(function):
    with pytest.raises(rr.Error, match="takes f32, not f64"):
        evaluate(function, np.ones(4))
