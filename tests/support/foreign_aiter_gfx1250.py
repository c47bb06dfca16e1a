"""Launching AITER's gfx1250 binaries. ROCROLLER_AITER_DIR names a copy of its `hsa/`."""

import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np

from rocroller import emulator
from support.foreign_triton import E2M1

BF16, FP8, FP4 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def code_objects(*families):
    root = os.environ.get("ROCROLLER_AITER_DIR")
    folders = [Path(root, hsa, "gfx1250") for hsa in (".", "hsa")] if root else []
    return sorted(path for at in folders for name in families for path in at.glob(f"{name}/*.co"))


def _packed(*values):

    return [
        np.float32(x) if isinstance(x, float) else np.int32(x) if isinstance(x, int) else x
        for x in values
    ]


def _tiled(matrix, rows, columns):
    tiles = matrix.view(np.uint8).reshape(len(matrix) // rows, rows, -1, columns)
    return tiles.swapaxes(1, 2).copy()


def fp4_values(codes):
    return E2M1[np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)]


def _operand(random, rows, k, is_fp4, block):
    """Codes, scales, and the values that they stand for. Blocks of 16 have E4M3 scales."""
    if is_fp4:
        codes = random.integers(0, 256, (rows, k // 2), np.uint8)
    else:
        codes = random.integers(-4, 5, (rows, k)).astype(FP8)
    if block == 16:
        scales = random.choice([0.5, 1, 1.5], (rows, k // 16)).astype(FP8)
        factors = scales.astype(float)
    else:
        scales = random.integers(126, 129, (rows, k // 32), np.uint8)
        factors = np.exp2(scales - 127.0)
    values = fp4_values(codes) if is_fp4 else codes.astype(float)
    return codes, _tiled(scales, 32, 128 // block), values * factors.repeat(block, 1)


def run_gemm(path, k=2048):
    """Run two workgroups of a cluster. Gives the report, their part of D, and its exact value."""
    name, random = path.stem, np.random.default_rng(0)
    tile_m, tile_n, *cluster = map(int, re.search(r"(\d+)x(\d+)_(\d)x(\d)_ps", name).groups())
    m, n, block = tile_m * cluster[1], tile_n * cluster[0], 16 if "nvfp4" in name else 32
    is_f4gemm, result = name.startswith("f4"), name.split("_")[1]
    a, for_a, x = _operand(random, m, k, is_f4gemm, block)
    b, for_b, y = _operand(random, n, k, "fp4_A" in name, block)
    d = (
        np.zeros((m, n // 2), np.uint8)
        if result == "fp4"
        else np.zeros((m, n), {"bf16": BF16, "fp8": FP8}[result])
    )
    for_d = np.zeros((m, n // 128), np.uint8)
    args = [
        d,
        _tiled(a, 16, 16) if is_f4gemm else _tiled(a, 2, 128),
        _tiled(b, 16, 16),
        for_a,
        for_b,
    ]
    args += [d.strides[0], a.shape[1], b.shape[1], k // block, k // block, m, n, k]
    if is_f4gemm:  # a scale for each whole operand, then the logarithms of the grid of clusters
        args += [1.0, 1.0] * (block == 16) + [0, 0] + [for_d] * (result == "fp8")
    else:
        args.append(1)  # the batch
    if result == "fp4":  # this one has no scales, and few enough products to stay in range
        for codes in (a, b):
            codes &= np.where(random.random(codes.shape) < 0.03, 0xBB, 0).astype(np.uint8)
        args[1:3], x, y = (_tiled(a, 16, 16), _tiled(b, 16, 16)), fp4_values(a), fp4_values(b)
    last = (cluster[0] - 1, cluster[1] - 1)
    report = emulator.run(
        path.read_bytes(), cluster, 128, _packed(*args), workgroups=[(0, 0), last], cluster=cluster
    )
    got = fp4_values(d) if result == "fp4" else d.astype(float)
    if result == "fp8":
        for_d = for_d.reshape(m // 64, -1, 16, 4).transpose(0, 3, 2, 1).reshape(for_d.shape)
        got *= np.exp2(for_d.repeat(128, 1) - 127.0)
    corners = np.s_[:tile_m, :tile_n], np.s_[-tile_m:, -tile_n:]
    return report, *(np.stack([each[at] for at in corners]) for each in (got, x @ y.T))


def _attended(q, k, v, is_causal, sinks=-np.inf):
    """`q` is [query, head, depth], and its heads share `k` and `v`."""
    scores = np.einsum("qhd,kd->qhk", q.astype(float), k.astype(float)) * q.shape[-1] ** -0.5
    if is_causal:
        scores = np.where(np.tri(len(q), len(k), len(k) - len(q))[:, None], scores, -np.inf)
    total = np.exp(scores).sum(-1) + np.exp(sinks)
    return np.exp(scores) @ v.astype(float) / total[..., None]


def run_attention(path, queries=200, keys=600):
    """Two heads that share their keys. Gives the report, the output, and what it should be."""
    name, random = path.stem, np.random.default_rng(0)
    depth = int(re.search(r"hd(\d+)", name)[1])
    q, k, v = (
        random.standard_normal((rows, heads, depth)).astype(BF16)
        for rows, heads in ((queries, 2), (keys, 1), (keys, 1))
    )
    out, sums = np.zeros_like(q), np.zeros((2, queries), np.float32)
    sinks, scale = np.float32([0.5, 2]), depth**-0.5

    def strides(array):
        return [*array.strides[:2], array.nbytes]

    args = [out, q, k, v, sums]
    if "varlen" in name:
        args += [np.int32([0, queries]), np.int32([0, keys]), scale, 2, 2, 7, 1, queries, sinks]
    else:
        args += [scale, queries, q.strides[0], 128 * q.strides[0], *strides(q)[1:], 2, *strides(k)]
        args += [7, 1, keys, 2, *strides(v), *strides(out), 4 * queries, sinks]
    report = emulator.run(path.read_bytes(), (2, 1), 128, _packed(*args))
    exact = _attended(q, k[:, 0], v[:, 0], "mask" in name, sinks if depth == 64 else -np.inf)
    return report, out.astype(float), exact


def run_latent_attention(path, keys=300):
    """The last tokens of a sequence, on pages of 64 keys. Gives what `run_attention` does."""
    heads, rows, tokens = map(int, re.search(r"qh(\d+)_1tg_(\d+)mx(\d)", path.stem).groups())
    random, tokens = np.random.default_rng(0), 1 if heads > rows else tokens
    q = random.standard_normal((tokens, heads, 576)).astype(FP8)
    pages, order = (
        random.standard_normal((8, 64, 576)).astype(FP8),
        np.int32([6, 2, 0, 5, 3, 1, 4, 7]),
    )
    # A page has all its keys' latent parts, and then their rotary parts.
    cache = np.hstack([pages[..., :512].reshape(8, -1), pages[..., 512:].reshape(8, -1)])
    padded, one = np.pad(q, ((0, 0), (0, 0), (0, 192))), np.ones(1, np.float32)
    out, sums = np.zeros((tokens, heads, 512), BF16), np.zeros((tokens, heads), np.float32)
    args = [out, sums, padded, cache, np.int32([0, -(-keys // 64)]), order, np.int32([keys % 64])]
    spans, scale = np.int32([0, tokens]), 576**-0.5
    if heads == 128:  # its arguments are 16 bytes apart
        args += [scale, heads, 1, q.nbytes, 64 * 576, 6, spans, np.int32([0, 1]), 1, one, one]
        gaps = (bytes(8 if isinstance(arg, np.ndarray) else 12) for arg in args)
        args = [part for pair in zip(args, gaps, strict=True) for part in pair]
    else:
        args += [
            spans,
            one,
            one,
            np.zeros(1, np.int32),
            1,
            scale,
            tokens * heads,
            1,
            64 * 576,
            6,
            q.nbytes,
            0,
        ]
    report = emulator.run(path.read_bytes(), (1, 1, 1 + (heads == 128)), 128, _packed(*args))
    k = pages[order].reshape(-1, 576)[:keys]
    return report, out.astype(float), _attended(q, k, k[:, :512], is_causal=True)
