import numpy as np
import pytest

from rocroller import dtypes
from rocroller.command import Command, Scalar, Tensor, node
from rocroller.command.expand import call, expand, random_bits, round_stochastically
from rocroller.command.reference import reference
from rocroller.dtypes import f32, f64, i32, u32

SEED = node.scalar(Scalar("seed", u32))
LEAVES_AND_CASTS = {"load", "scalar", "index", "constant", "select", "convert", "bitcast"}


def vector(name, dtype):
    return Tensor(name, dtype, ("n",), "n")


def storing(value):
    return Command(((vector("y", value.dtype), value),))


def both_ways(command, **values):
    outputs, roots = zip(*command.outputs, strict=True)
    expanded = Command(tuple(zip(outputs, expand(roots), strict=True)))
    assert {each.op for each in expanded.nodes} <= LEAVES_AND_CASTS | set(node.PRIMITIVES)
    return reference(expanded, values)["y"], reference(command, values)["y"]


@pytest.mark.parametrize(
    ("op", "dtype", "limit", "tolerance"),
    [
        ("exp", f32, 87, 3e-7),
        ("tanh", f32, 100, 6e-7),
        ("sigmoid", f32, 20, 2e-6),
        ("silu", f32, 20, 2e-6),
        ("gelu", f32, 6, 3e-6),
        ("gelu_tanh", f32, 6, 6e-6),
        ("exp", f64, 708, 5e-16),
        ("tanh", f64, 800, 2e-15),
        ("silu", f64, 700, 1e-15),
        ("gelu_tanh", f64, 6, 2e-14),
    ],
)
def test_a_function_has_a_small_relative_error_and_keeps_special_values(
    op, dtype, limit, tolerance
):
    sizes = np.concatenate([np.geomspace(1e-30, limit, 2000), np.linspace(0, limit, 2000)])
    x = np.concatenate([sizes, -sizes, [np.nan, np.inf, -np.inf, 1e30, -1e30]]).astype(dtype.numpy)
    got, expected = both_ways(storing(call(op, node.load(vector("x", dtype)))), x=x)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("op", ["floor_divide", "remainder"])
@pytest.mark.parametrize("dtype", [i32, u32])
def test_integer_division_is_exact(op, dtype):
    edges = np.array([0, 1, -1, 2, 3, -3, 7, 49, 2**31 - 1, -(2**31), 2**31 - 2, 65537])
    noise = np.random.default_rng(0).integers(-(2**31), 2**31, 60) >> np.arange(60) % 30
    pool = np.concatenate([edges, noise]).astype(dtype.numpy)
    a, b = (grid.ravel() for grid in np.meshgrid(pool, pool))
    command = storing(call(op, node.load(vector("a", dtype)), node.load(vector("b", dtype))))
    np.testing.assert_array_equal(*both_ways(command, a=a, b=b))


def test_random_bits_are_balanced_and_unrelated_between_neighbours_seeds_and_streams():
    def draw(seed, stream=0):
        command = Command(((Tensor("y", u32, ("m", "n"), "n"), random_bits(SEED, stream)),))
        return reference(command, {"seed": seed}, {"m": 256, "n": 256})["y"]

    first = draw(0)
    shifted = [np.roll(first, 1, axis) for axis in (0, 1)]
    for other in (0, draw(1), draw(0, stream=1), *shifted, first.T):
        ones = np.unpackbits((first ^ other).reshape(-1, 1).view(np.uint8), axis=1).mean(0)
        assert np.abs(ones - 0.5).max() < 0.012


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.bf16, *dtypes.FP8_TYPES])
@pytest.mark.parametrize("steps", [0.25, -2.75, 1000.3])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, steps):
    import ml_dtypes

    exact = np.float32(steps * float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal))
    value = round_stochastically(node.load(vector("x", f32)), dtype, random_bits(SEED))
    y = reference(storing(value), {"x": np.full(20000, exact), "seed": 3})["y"].astype(float)
    low, high = np.unique(y)
    assert low < exact < high
    assert abs(y.mean() - float(exact)) < 0.015 * (high - low)


def test_stochastic_rounding_keeps_exact_and_special_values():
    x = np.array([0.0, 1.5, -3.0, np.inf, -np.inf, np.nan], np.float32)
    value = round_stochastically(node.load(vector("x", f32)), dtypes.f16, random_bits(SEED))
    np.testing.assert_array_equal(reference(storing(value), {"x": x, "seed": 1})["y"], x)
