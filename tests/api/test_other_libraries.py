"""Arrays of libraries that rocroller knows only through DLPack."""

import numpy as np
import pytest

import rocroller as rr
from rocroller.runtime import arrays


class Foreign:
    def __init__(self, array, device_type=1):
        self.array, self.device_type = array, device_type

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device_type, 0


def test_cpu_arrays_pass_in_and_out():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float32)
    np.testing.assert_array_equal(rr.matmul(Foreign(a), Foreign(b[::-1])), a @ b[::-1], strict=True)
    rr.matmul(Foreign(a), b, out=Foreign((out := np.zeros_like(a))[::-1]))
    np.testing.assert_array_equal(out[::-1], a @ b)


def test_gpu_arrays_are_told_the_way():
    x = Foreign(np.ones((16, 16), np.float32), device_type=10)
    with pytest.raises(rr.Error, match=r"torch\.from_dlpack"):
        rr.matmul(x, x)


def test_a_numpy_scalar_that_speaks_dlpack_is_no_array():
    class Scalar(np.float32):
        __dlpack__ = Foreign.__dlpack__

    assert arrays.library(Scalar(1)) is None
