"""The model on what a compiler makes of loops, on every family of chips."""

import numpy as np
import pytest
from support import foreign_clang

from rocroller import emulator

SOURCE = """
KERNEL strided(GLOBAL f32 *y, GLOBAL const f32 *x, u32 n) {
    for (u64 i = GROUP * 256 + ITEM; i < n; i += 256 * 512) y[i] = 2 * x[i];
}
KERNEL chase(GLOBAL u32 *y, GLOBAL const u32 *x, u32 n) {
    u32 i = ITEM;
    while (x[i] != n) i = x[i];
    y[ITEM] = i;
}
"""


def estimate(arch, kernel, n):
    arrays = [np.empty(n, np.float32) for _ in range(2)]
    code = foreign_clang.compile_c(SOURCE, arch)
    return emulator.estimate(code, 512, 256, [*arrays, np.uint32(n)], kernel)


@pytest.mark.parametrize("arch", foreign_clang.FAMILIES)
def test_a_grid_stride_loop_moves_each_byte_once(arch):
    small, large = (estimate(arch, "strided", n) for n in (1 << 25, 1 << 28))
    assert large.fabric_bytes == pytest.approx(8 << 28)
    assert large.microseconds == pytest.approx(8 * small.microseconds, rel=0.1)


@pytest.mark.parametrize("arch", foreign_clang.FAMILIES)
def test_a_loop_that_data_ends_runs_once(arch):
    assert estimate(arch, "chase", 1024).microseconds < 20
