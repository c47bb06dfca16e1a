"""The check passes what rounding can explain, and nothing else."""

import numpy as np
import pytest
from support.gemms import Gemm

from rocroller.command.reference import cast
from rocroller.verify.accuracy import judge

CASES = [
    ("f32", "f32", None, 4096, 2),
    ("bf16", "bf16", None, 4096, 16),
    ("f16", "f16", None, 512, 8),
    ("fp8", "f32", None, 4096, 32),
    ("fp4", "bf16", None, 8192, 128),
    ("bf16", "bf16", "bf16", 256, 16),
]


@pytest.mark.parametrize(("inputs", "output", "accumulator", "k", "step"), CASES)
def test_only_rounding_passes(inputs, output, accumulator, k, step):
    command = Gemm("gfx950", (32, 32, k), inputs, d=output, accumulator=accumulator).command()
    product, dtype = command.product, command.outputs[0][0].dtype
    random = np.random.default_rng(0)
    a, b = cast(random.uniform(-1, 1, (2, 32, k)), product.a.tensor.dtype).astype(float)

    def computed(steps):
        total = np.zeros((32, 32))
        for at in steps:
            total = cast(
                total + a[:, at : at + step] @ b[:, at : at + step].T, product.dtype
            ).astype(float)
        return cast(2 * total, dtype)

    def passes(result):
        return judge(product.types, dtype, a, b, 2.0, 0.0, result).correct

    right = computed(range(0, k, step))
    assert passes(right)
    assert not passes(computed(range(step, k, step)))
    assert not passes(np.zeros_like(right))
    for wrong in (float(right[3, 4]) + np.abs(right.astype(float)).mean() / 4, np.nan):
        spoiled = right.copy()
        spoiled[3, 4] = wrong
        assert not passes(spoiled)
