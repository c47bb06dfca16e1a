"""Launching AITER's hand-written GEMM binaries. ROCROLLER_AITER_DIR names a copy of its `hsa/`."""

import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np

from rocroller import emulator, toolchain
from support.foreign_triton import mx_values

BF16 = ml_dtypes.bfloat16
FAMILIES = ("bf16gemm", "i8gemm", "fp8gemm_blockscale", "f4gemm")


def find(pattern):
    """The files under `hsa/` that match."""
    root = os.environ.get("ROCROLLER_AITER_DIR")
    folders = [Path(root, hsa) for hsa in (".", "hsa")] if root else []
    return sorted(path for folder in folders for path in folder.glob(pattern))


def code_objects():
    folders = [f"{arch}/{family}" for arch in ("gfx942", "gfx950") for family in FAMILIES]
    return sorted(path for folder in folders for path in find(f"{folder}/*.co"))


def in_slots(fields):
    """Each field starts a 16-byte slot."""
    args = []
    for value in fields:
        if value is None or isinstance(value, np.ndarray):
            args += [value, bytes(8)]
        else:
            args += [np.float32(value) if isinstance(value, float) else np.int32(value), bytes(12)]
    return args


def _launch(code_object, grid, fields):
    """`fields` are given by their offsets."""
    declared = toolchain.read_code_object(code_object).kernel().metadata[".args"][-1]
    offsets = range(0, declared[".offset"] + declared[".size"], 16)
    return emulator.run(code_object, grid, 256, in_slots(fields.get(each, 0) for each in offsets))


def shuffled(b):
    return b.view(np.uint8).reshape(len(b) // 16, 16, -1, 16).swapaxes(1, 2).copy()


def _shuffled(b, name):
    return shuffled(b) if re.search(r"_b(pre)?shuffle", name.lower()) else b


def _shuffled_scales(scales):
    padded = np.pad(scales, [(0, -len(scales) % 256), (0, -scales.shape[1] % 8)])
    digits = padded.reshape(len(padded) // 32, 2, 16, -1, 2, 4)
    return digits.transpose(0, 3, 5, 2, 4, 1).reshape(padded.shape)


def _bf16(code_object, name, random, tile_m, tile_n, m, n, k, out=np.float32, slices=2):
    slices, row = slices if "clean" in name else 1, n * np.dtype(out).itemsize
    a, b = (random.integers(-3, 4, (rows, k)).astype(BF16) for rows in (m, n))
    bias, has_bias = random.integers(-3, 4, n).astype(BF16), "splitk" in name
    d, semaphores = np.full((m, n), 7, out), np.zeros(1024, np.uint32)
    fields = {0: d, 32: a, 48: _shuffled(b, name), 64: 1.0, 96: row, 128: row, 160: 2 * k}
    fields |= {192: 2 * k, 224: m, 240: n, 256: k, 272: slices, 304: bias, 320: int(has_bias)}
    fields |= {288: int(out is BF16), 336: semaphores}
    report = _launch(code_object, (n // tile_n, -(-m // tile_m), slices), fields)
    assert not semaphores.any()
    return report, d, a.astype(float) @ b.astype(float).T + has_bias * bias.astype(float)


def _fp4(code_object, name, random, tile_m, tile_n, m, n, k):
    a, b = (random.integers(0, 256, (rows, k // 2), np.uint8) for rows in (m, n))
    for_a, for_b = (random.integers(126, 129, (rows, k // 32), np.uint8) for rows in (m, n))
    d = np.zeros((m + -m % 32, n), BF16)
    fields = {0: d, 32: a, 48: _shuffled(b, name), 64: 1.0, 128: n, 160: k, 192: k, 224: m, 240: n}
    fields |= {256: k, 272: _shuffled_scales(for_a), 288: _shuffled_scales(for_b)}
    grid = (n // tile_n, -(-m // tile_m), 1)
    report = _launch(code_object, grid, fields | {304: k // 32, 336: k // 32})
    return report, d[:m], mx_values(a, for_a) @ mx_values(b, for_b).T


def _eight_bit(code_object, name, random, tile_m, tile_n, m, n, k):
    is_fnuz = toolchain.read_code_object(code_object).arch == "gfx942"
    fp8 = ml_dtypes.float8_e4m3fnuz if is_fnuz else ml_dtypes.float8_e4m3fn
    element = np.int8 if name.startswith("I8") else fp8
    a, b = (random.integers(-3, 4, (rows, k)).astype(element) for rows in (m, n))
    shapes = [(m,), (n,)] if element is np.int8 else [(k // 128, m), (n // 128, k // 128)]
    for_a, for_b, bias = (random.integers(1, 4, s).astype(np.float32) for s in [*shapes, n])
    d = np.zeros((m, n), BF16)
    fields = {0: d, 16: a, 32: _shuffled(b, name), 48: for_a, 64: for_b, 80: bias, 96: m, 112: n}
    fields |= {128: k, 144: k, 160: k, 176: 2 * n, 192: 1, 208: m, 224: n // 128, 240: k // 128}
    report = _launch(code_object, (n // tile_n, -(-m // tile_m), 1), fields)
    if element is np.int8:
        for_a, for_b = for_a[:, None], for_b[:, None]
    else:
        for_a, for_b = for_a.T.repeat(128, 1), for_b.repeat(128, 0).repeat(128, 1)
    return report, d, (a.astype(float) * for_a) @ (b.astype(float) * for_b).T + bias


def run_gemm(path, k=1024, **options):
    """Run four tiles, the lower two ragged. Gives the report, D, and what D should be."""
    tile_m, tile_n = map(int, re.search(r"_(\d+)x(\d+)", path.stem).groups())
    family = {"bf16gemm": _bf16, "f4gemm": _fp4}.get(path.parent.name, _eight_bit)
    sizes = tile_m, tile_n, 2 * tile_m - 5, 2 * tile_n, k
    return family(path.read_bytes(), path.stem, np.random.default_rng(0), *sizes, **options)
