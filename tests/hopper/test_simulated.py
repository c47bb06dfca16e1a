"""Hopper kernels on the simulator, and faults that it must catch."""

import numpy as np
import pytest
from support.hopper import VARIANTS
from support.layers import silu, whole_numbers
from support.ptx import simulated_hopper

from rocroller.command.reference import cast

slow = pytest.mark.slow


def cases(names, quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in names]


def check_variant(name, shape, launches=1, **options):
    """Sums of whole numbers are exact, so only the fused epilogue needs any slack."""
    variant, arrays = VARIANTS[name], []
    for extents, dtype, is_turned in variant.layouts(*shape):
        array = whole_numbers(*extents, dtype=dtype)
        arrays.append(array.mT.copy().mT if is_turned else array)
    *inputs, y = arrays
    y[...] = 77
    with simulated_hopper(**options):
        kernel = variant.compile()
        for _ in range(launches):
            kernel(*inputs, out=y)
    x, w, bias, r = (each.astype(float) for each in inputs)
    exact = silu(np.maximum(x @ w.mT + bias, -200)) * r if variant.fused else x @ w.mT
    slack = max(2.0**-variant.out.mantissa, 1e-5) if variant.fused else 0
    wanted = cast(exact, variant.out).astype(float)
    np.testing.assert_allclose(y.astype(float), wanted, slack, slack / 16)


@pytest.mark.parametrize("name", cases(VARIANTS, ("fused", "split_and_multicast", "int8")))
def test_variant(name):
    check_variant(name, (144, 80, 208))
