"""Matrix instructions that feed each other and the vector ALU, driven by hand."""

import numpy as np
import pytest
from support.waves import BACKENDS, HandKernel, Tiles, instructions

from rocroller.dtypes import f16

WITH_MATRIX = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]


def chain_of_addends(k, dtype, size=16):
    """Each product takes the last one's result as C, in other registers; then C is overwritten."""
    wave, tiles = k.wave, Tiles(k, dtype, size)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (size, tiles.instruction.k)) for _ in range(2))
    operands = tiles.operand(a), tiles.operand(b)
    first, second, third = (tiles.accumulator() for _ in range(3))
    wave.multiply(tiles.instruction, first, operands, 0, None)
    wave.multiply(tiles.instruction, second, operands, first, None)
    wave.multiply(tiles.instruction, second, operands, second, None)
    wave.multiply(tiles.instruction, third, operands, second, None)
    wave.set(second, [0] * len(second))
    results = [tiles.result(its) for its in (first, second, third)]
    assembly = k.run()
    for result, times in zip(results, (1, 0, 4), strict=True):
        np.testing.assert_array_equal(result(), times * a @ b.T)
    return assembly


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("arch", WITH_MATRIX)
def test_the_addend_is_zero_or_the_result_or_other_registers(arch, backend):
    assembly = chain_of_addends(HandKernel(arch, backend), f16)
    if backend == "asm":
        first = next(x for x in instructions(assembly) if x.startswith(("v_mfma", "v_wmma")))
        assert first.endswith(", 0") == (arch != "gfx908")
