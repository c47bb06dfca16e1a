"""The bounds in docs/language.md's table, with instructions as wrong as their manuals allow."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from rocroller.command import Tensor, node
from rocroller.command.expand import call, expand
from rocroller.command.reference import cast, operate
from rocroller.dtypes import f16, f32, f64

PAGE = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, np.inf, -np.inf, np.nan]


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


def as_hardware(op, x, sign):
    """PTX's bounds, which are looser than AMD's 1 ulp. All three flush subnormals."""
    x = flushed(x.astype(np.float64))
    exact = {"rcp": np.reciprocal, "exp2": np.exp2, "log2": np.log2}[op](x)
    ulp = np.spacing(np.abs(exact).astype(np.float32))
    errors = {"rcp": ulp, "exp2": 2 * ulp, "log2": 2.0**-22 * np.maximum(np.abs(exact), 1)}
    is_special = ~np.isfinite(ulp) | (flushed(exact) == 0)
    return flushed(np.where(is_special, exact, exact + sign * errors[op]))


def computed(root, arrays, rng):
    values = {}
    for each in node.in_order(expand([root])):
        args = [values[arg] for arg in each.args]
        if each.op == "load":
            result = arrays[each.source.name]
        elif each.op in ("rcp", "exp2", "log2"):
            result = as_hardware(each.op, args[0], rng.choice([-1, 1], args[0].shape))
        elif each.op == "fma" and each.dtype is f64:
            result = np.longdouble(args[0]) * args[1] + args[2]
        else:
            result = operate(each, *args)
        values[each] = cast(result, each.dtype)
    return values[each]


def leaf(name, dtype):
    return node.load(Tensor(name, dtype, ("n",), "n"))


def samples(dtype, rng, count=20_000):
    """Any bits at all, ordinary numbers, the neighbours of 1 and of π/2's multiples, and edges."""
    info = np.finfo(dtype.numpy)
    bits = rng.integers(0, 256, count * info.dtype.itemsize, np.uint8).view(info.dtype)
    near_one = 1 + rng.normal(size=count) * np.geomspace(1e-16, 1, count)
    turns = np.rint(np.geomspace(1, 2**21, count)) * (math.pi / 2)
    edges = np.array([info.max, info.tiny, info.smallest_subnormal, 2**22, 2**23 - 0.5, 2.5])
    ordinary = rng.normal(size=count) * np.geomspace(0.1, 100, count)
    return np.concatenate(
        [bits, near_one, turns, ordinary, edges, -edges, SPECIAL], dtype=bits.dtype
    )


def assert_within(bound, got, exact, scale=None):
    """NaN, infinities and the signs of zeros are right. A subnormal result may be 0."""
    info = np.finfo(got.dtype)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(exact))
    got, exact = got[~np.isnan(exact)].astype(np.longdouble), exact[~np.isnan(exact)]
    np.testing.assert_array_equal(np.signbit(got), np.signbit(exact))
    is_edge = (exact == 0) | np.isinf(exact)
    np.testing.assert_array_equal(got[is_edge], exact[is_edge])
    got, exact = (np.clip(x[~is_edge], -info.max, info.max) for x in (got, exact))
    is_flushed = (np.abs(exact) <= info.tiny * (1 + bound)) & (np.abs(got - exact) <= 2 * info.tiny)
    error = np.where(is_flushed, 0, np.abs(got - exact) / (scale or np.abs(exact))).max(initial=0)
    print(f"error {error:.2e}")
    assert error <= bound


def documented(name, dtype):
    (row,) = re.findall(rf"(?m)^\| [^|]*{re.escape(name)}[^|]* \| (\de-\d+) \| (\S+) \|", PAGE)
    return float(row[dtype is f64])


@pytest.fixture
def rng():
    with np.errstate(all="ignore"):
        yield np.random.default_rng(0)


EXACT = {
    "log": ("`log`", np.log),
    "binary_log": ("`log2`", np.log2),
    "log1p": ("`log1p`", np.log1p),
    "expm1": ("`expm1`", np.expm1),
    "rsqrt": ("`rsqrt`", lambda x: 1 / np.sqrt(x)),
}


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("op", EXACT)
def test_a_function_of_any_float(op, dtype, rng):
    (name, exact), x = EXACT[op], samples(dtype, rng)
    got = computed(call(op, leaf("x", dtype)), {"x": x}, rng)
    assert_within(documented(name, dtype), got, exact(x.astype(np.longdouble)))


def test_erf(rng):
    x = samples(f32, rng)
    got = computed(call("erf", leaf("x", f32)), {"x": x}, rng)
    assert_within(documented("`erf`", f32), got, np.array([*map(math.erf, x.tolist())]))
    assert np.nanmax(np.abs(got)) == 1


@pytest.mark.parametrize("op", ["sin", "cos"])
def test_sine_and_cosine_of_any_f32(op, rng):
    x = samples(f32, rng)
    got, exact = computed(call(op, leaf("x", f32)), {"x": x}, rng), getattr(np, op)(np.float64(x))
    is_large = np.abs(x) >= 2**22
    assert_within(documented("`cos`, below", f32), got[~is_large], exact[~is_large])
    assert_within(documented("`cos`, beyond", f32), got[is_large], exact[is_large], scale=1)
    assert np.nanmax(np.abs(got)) == 1


def test_an_angle_that_cannot_be_large_takes_half_the_work(rng):
    any_angle, half = leaf("x", f32), node.convert(leaf("h", f16), f32)

    def clipped(limit):
        above = node.apply("maximum", any_angle, node.constant(-limit, f32))
        return node.apply("minimum", above, node.constant(limit, f32))

    def cost(angle):
        nodes = node.in_order(expand([call("sin", angle)]))
        return sum(each.op not in ("constant", "bitcast") for each in nodes)

    assert 2 * max(cost(half), cost(clipped(4e6))) < cost(any_angle) < cost(clipped(5e6))
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    got = computed(call("sin", half), {"h": every_half}, rng)
    assert_within(documented("`cos`, below", f32), got, np.sin(np.float64(every_half)))


@pytest.mark.parametrize("dtype", [f32, f64])
def test_rounding_and_the_logarithms_of_powers_of_two_are_exact(dtype, rng):
    x = np.concatenate([samples(dtype, rng, 2000), np.arange(-40, 40, dtype=dtype.numpy) / 4])
    assert_within(0, computed(call("round", leaf("x", dtype)), {"x": x}, rng), np.rint(x))
    info = np.finfo(dtype.numpy)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = {"x": np.ldexp(dtype.numpy.type(1), exponents)}
    assert (computed(call("binary_log", leaf("x", dtype)), powers, rng) == exponents).all()


@pytest.mark.parametrize("exponent", [1 / 3, -0.25, 1.5, 2.2, -3.999, 3.999, 1e-9])
def test_a_small_constant_exponent(exponent, rng):
    x = samples(f32, rng)
    got = computed(call("power", leaf("x", f32), node.constant(exponent, f32)), {"x": x}, rng)
    exact = np.float_power(x, np.float32(exponent))
    assert_within(documented("`x ** c`, for a fraction c within", f32), got, exact)


@pytest.mark.parametrize("base", [2, 10, 0.5, 0.999, 1.0000001, 500_000, 1e-40])
def test_a_constant_base(base, rng):
    y = samples(f32, rng)
    got = computed(call("power", node.constant(base, f32), leaf("y", f32)), {"y": y}, rng)
    assert_within(documented("`c ** x`", f32), got, np.float_power(np.float32(base), y))


@pytest.mark.parametrize("dtype", [f32, f64])
def test_any_other_power(dtype, rng):
    edges = [*SPECIAL, 3, -3, 1.5, 65, 2**24 - 1, 1e30, -1e30, 1e-40, -1e-40]
    pairs = [grid.ravel() for grid in np.meshgrid(edges, edges)]
    x = samples(dtype, rng, 3000)
    in_range = rng.uniform(-1, 1, x.shape) * np.finfo(x.dtype).maxexp / np.log2(np.abs(x))
    y = np.where(x < 0, np.rint(in_range), in_range)
    x, y = (np.concatenate(each, dtype=dtype.numpy) for each in zip((x, y), pairs, strict=True))
    got = computed(call("power", leaf("x", dtype), leaf("y", dtype)), {"x": x, "y": y}, rng)
    exact = np.power(x.astype(np.longdouble), y.astype(np.longdouble))
    assert_within(documented("any other power", dtype), got, exact)
