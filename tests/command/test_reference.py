import numpy as np
import pytest

from rocroller import dtypes
from rocroller.command import SHUFFLED_SCALES, Blocking, Operand, Tensor, gemm, storage
from rocroller.command.reference import cast, reference
from rocroller.dtypes import e8m0, f32, fp4


def test_a_scaled_gemm_with_a_ragged_block_and_an_unread_c():
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(rows, 40)).astype(fp4.numpy) for rows in (3, 5))
    exponents = rng.integers(125, 130, (3, 2)).astype(np.uint8)
    command = gemm(
        Operand(Tensor("A", fp4, ("m", "k"), "k"), Tensor("S", e8m0, ("m", "k"), "k")),
        Operand(Tensor("B", fp4, ("n", "k"), "k")),
        *(Tensor(name, f32, ("m", "n"), "n") for name in "CD"),
    )
    values = {"A": a, "B": b, "S": exponents, "C": np.full((3, 5), np.nan), "alpha": 2, "beta": 0}
    scaled = a.astype(float) * np.repeat(2.0 ** (exponents - 127.0), 32, 1)[:, :40]
    np.testing.assert_array_equal(reference(command, values)["D"], 2 * scaled @ b.astype(float).T)


def test_casts_saturate_to_fp8_and_to_wide_integers():
    x = np.array([1e9, -np.inf, np.nan, -2.7, 1e20])
    np.testing.assert_array_equal(
        cast(x, dtypes.fp8).astype(float), [448, -448, np.nan, -2.75, 448]
    )
    np.testing.assert_array_equal(cast(x, dtypes.i32), [10**9, -(2**31), 0, -2, 2**31 - 1])


def test_shuffled_scales_follow_the_published_permutation():
    scales = np.random.default_rng(0).integers(0, 255, (64, 16), np.uint8)
    expected = scales.reshape(2, 2, 16, 2, 2, 4).transpose(0, 3, 5, 2, 4, 1).reshape(64, 16)
    np.testing.assert_array_equal(storage.shuffle(scales, SHUFFLED_SCALES), expected)


@pytest.mark.parametrize("blocking", [SHUFFLED_SCALES, Blocking.tiles(16, 32)])
def test_unshuffle_undoes_shuffle_of_a_ragged_batch(blocking):
    x = np.random.default_rng(0).normal(size=(2, 37, 45)).astype(np.float16)
    shuffled = storage.shuffle(x, blocking)
    np.testing.assert_array_equal(storage.unshuffle(shuffled, blocking, 37, 45), x)


def test_stored_packs_along_the_unit_axis():
    x = np.arange(15, dtype=np.uint8).reshape(5, 3).view(dtypes.fp6.numpy)
    array = storage.stored(Tensor("A", dtypes.fp6, ("m", "k"), "m"), x)
    assert (array.shape, array.strides) == ((6, 3), (1, 6))
    np.testing.assert_array_equal(dtypes.unpack(array.T, dtypes.fp6, 5).T, x)
