"""Triton's GEMM, compiled for an AMD chip and launched on the emulator."""

import tempfile

import ml_dtypes
import numpy as np
import pytest

from rocroller import emulator

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compile_gemm(arch, dtype, tile, trans="TN", edge=16):
    """The code object and its launch contract. Skips the test without Triton."""
    triton = pytest.importorskip("triton")
    from support import foreign_triton_kernel

    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        return foreign_triton_kernel.compile_gemm(arch, dtype, tile, trans, edge)


def mx_values(codes, scales):
    """The values of FP4 codes, two to a byte, with an E8M0 scale for each 32."""
    values = E2M1[np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)]
    return values * np.exp2(scales.repeat(32, 1) - 127.0)


def run_gemm(code_object, contract, arch, dtype, tile, trans, size):
    """The report, the product, and the product that NumPy gives."""
    (m, n, k), (tile_m, tile_n, _) = size, map(int, tile.split("x"))
    random = np.random.default_rng(0)
    scales = [None, None]
    if dtype == "mxfp4":
        a, b = (random.integers(0, 256, (rows, k // 2), np.uint8) for rows in (m, n))
        scales = [random.integers(126, 129, (rows, k // 32), np.uint8) for rows in (m, n)]
        exact = mx_values(a, scales[0]) @ mx_values(b, scales[1]).T
    else:
        fp8 = ml_dtypes.float8_e4m3fnuz if arch == "gfx942" else ml_dtypes.float8_e4m3fn
        element = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8": fp8}[dtype]
        a, b = (random.integers(-4, 5, (rows, k)).astype(element) for rows in (m, n))
        exact = a.astype(np.float32) @ b.astype(np.float32).T
    if trans == "NT":
        a, b = a.T.copy(), b.T.copy()
    c = np.zeros((m, n), np.float16 if dtype == "f16" else ml_dtypes.bfloat16)
    numbers = map(np.int32, (m, n, k, a.shape[1], b.shape[1], n, k // 32))
    report = emulator.run(
        code_object,
        (m // tile_m) * (n // tile_n),
        contract["block"],
        [a, b, c, *scales, *numbers, None, None],
        dynamic_lds=contract["dynamic_lds_bytes"],
    )
    return report, c, exact.astype(np.float32).astype(c.dtype)
