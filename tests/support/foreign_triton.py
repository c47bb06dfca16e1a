"""Triton's GEMM, compiled for an AMD chip and launched on the emulator."""

import argparse
import functools
import importlib.util
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from rocroller import emulator
from support import shared

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@functools.cache
def _peer():
    pytest.importorskip("triton")
    spec = importlib.util.spec_from_file_location("peer", shared.path("tools/triton_peer.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compile_gemm(arch, dtype, tile, trans="TN", edge=16, warps=4):
    """The code object and its launch contract."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "k.co")
        options = argparse.Namespace(
            arch=arch, dtype=dtype, tile=tile, trans=trans, out=out, warps=warps, nonkdim=edge
        )
        vars(options).update(stages=2, kpack=1, llvm_attrs="", shuffled_scales=False)
        contract = _peer().compile_gemm(options)
        return out.read_bytes(), contract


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
