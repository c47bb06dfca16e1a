"""Layers in each checkpoint format, packed here in plain NumPy, with the matrix that each means.

Values are small multiples of powers of two, so every decoding is exact in f32.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Sample(NamedTuple):
    tensors: dict
    format: object
    matrix: np.ndarray


def words(codes, bits, places=None):
    """Packs the last axis in int32. Of each run, code i goes in field `places[i]`."""
    count = 32 // bits
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)]
    runs = np.pad(codes, padding).astype(np.int64).reshape(*codes.shape[:-1], -1, count)
    shifts = bits * np.array(places or range(count))
    return (runs << shifts).sum(-1).astype(np.uint32).view(np.int32)


def turned(array):
    return np.ascontiguousarray(array.swapaxes(-1, -2))


def nibbles(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).astype(np.uint8)


def spread(scales, block, shape):
    rows, columns = (np.arange(n) // size for n, size in zip(shape[-2:], block, strict=True))
    return scales.astype(np.float32)[..., rows, :][..., columns]


def some_scales(rng, shape, block, dtype):
    counts = [-(-n // size) for n, size in zip(shape[-2:], block, strict=True)]
    return (rng.integers(1, 16, (*shape[:-2], *counts)) / 16).astype(dtype)


def grouped(shape, bits, group, symmetric, reordered, least_zero=0):
    """Unsigned codes, zeros and scales [..., N, groups], each column's group, and the matrix."""
    rng = np.random.default_rng(bits + group)
    codes = rng.integers(0, 2**bits, shape)
    scales = some_scales(rng, shape, (1, group), np.float16)
    zeros = rng.integers(least_zero, 2**bits, scales.shape)
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    g_idx = np.arange(shape[-1], dtype=np.int32) // group
    g_idx = rng.permutation(g_idx) if reordered else g_idx
    matrix = (codes - zeros[..., g_idx]).astype(np.float32) * scales[..., g_idx]
    return codes, zeros, scales, g_idx, matrix


def awq_tensors(codes, zeros, scales):
    places = [0, 4, 1, 5, 2, 6, 3, 7]
    qweight, qzeros = (words(turned(each), 4, places) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": turned(scales)}


def gptq_tensors(codes, stored_zeros, scales, bits):
    qweight, qzeros = turned(words(codes, bits)), words(turned(stored_zeros), bits)
    return {"qweight": qweight, "qzeros": qzeros, "scales": turned(scales)}


def awq(shape=(24, 128), group=32, symmetric=False):
    codes, zeros, scales, _, matrix = grouped(shape, 4, group, symmetric, False)
    return Sample(awq_tensors(codes, zeros, scales), "awq", matrix)


def gptq(shape=(24, 128), bits=4, group=32, symmetric=False, reordered=False, version=1):
    less = 1 if version == 1 else 0
    codes, zeros, scales, g_idx, matrix = grouped(shape, bits, group, symmetric, reordered, less)
    tensors = gptq_tensors(codes, zeros - less, scales, bits) | {"g_idx": g_idx}
    return Sample(tensors, "gptq" if version == 1 else "gptq_v2", matrix)


def pack_quantized(shape=(20, 128), bits=4, group=32, symmetric=False, reordered=False):
    codes, zeros, scales, g_idx, matrix = grouped(shape, bits, group, symmetric, reordered)
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales.astype(ml_dtypes.bfloat16),
        "weight_shape": np.array(shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = turned(words(turned(zeros), bits))
    if reordered:
        tensors["weight_g_idx"] = g_idx
    return Sample(tensors, "compressed-tensors", matrix)


def int_quantized(shape=(24, 128), group=128, symmetric=True, reordered=False):
    codes, zeros, scales, g_idx, matrix = grouped(shape, 8, group, symmetric, reordered)
    tensors = {
        "weight": (codes - 128).astype(np.int8),
        "weight_scale": scales,
        "weight_zero_point": (zeros - 128).astype(np.int8),
        "weight_g_idx": g_idx if reordered else np.full_like(g_idx, -1),
    }
    return Sample(tensors, "compressed-tensors", matrix)


def fp8(shape=(160, 288), block=(128, 128), name="weight_scale_inv", stored=None, format="fp8"):
    """`stored` is the scales' shape, if it is not one for each block."""
    rng = np.random.default_rng(8)
    codes = (rng.integers(0, 0x7F, shape) + 0x80 * rng.integers(0, 2, shape)).astype(np.uint8)
    weight, scales = codes.view(E4M3), some_scales(rng, shape, block, np.float32)
    matrix = weight.astype(np.float32) * spread(scales, block, shape)
    scales = scales if stored is None else scales.reshape(stored)
    return Sample({"weight": weight, name: scales}, format, matrix)


def fp8_with_exponents(shape=(160, 288), block=(128, 128), dtype=np.uint8):
    weight, scales = fp8(shape, block).tensors.values()
    exponents = (118 + 16 * scales % 5).astype(np.uint8)
    matrix = weight.astype(np.float32) * spread(2.0 ** (exponents - 127.0), block, shape)
    return Sample({"weight": weight, "weight_scale_inv": exponents.view(dtype)}, "fp8", matrix)


def mxfp4(shape=(24, 128), names=("blocks", "scales"), format="mxfp4"):
    rng = np.random.default_rng(4)
    codes = rng.integers(0, 16, shape)
    exponents = rng.integers(123, 129, (*shape[:-1], shape[-1] // 32)).astype(np.uint8)
    matrix = E2M1[codes] * spread(2.0 ** (exponents - 127.0), (1, 32), shape)
    packed = nibbles(codes)
    packed = packed.reshape(*exponents.shape, 16) if names[0].endswith("blocks") else packed
    return Sample(dict(zip(names, (packed, exponents), strict=True)), format, matrix)


def nvfp4(shape=(24, 128), format="nvfp4"):
    rng = np.random.default_rng(16)
    codes, scales = rng.integers(0, 16, shape), some_scales(rng, shape, (1, 16), E4M3)
    factor = np.asarray(2.0 ** rng.integers(-4, -1, shape[:-2]), np.float32)
    matrix = E2M1[codes] * spread(scales, (1, 16), shape) * factor[..., None, None]
    if format == "nvfp4":
        tensors = {"weight": nibbles(codes), "weight_scale_2": factor}
    else:
        tensors = {"weight_packed": nibbles(codes), "weight_global_scale": 1 / factor[..., None]}
    return Sample(tensors | {"weight_scale": scales}, format, matrix)


def in_torch(tensors):
    import torch

    return {
        name: torch.from_numpy(np.array(x).view(f"i{x.itemsize}")).view(
            getattr(torch, x.dtype.name)
        )
        for name, x in tensors.items()
    }
