"""Random quantised operands on the GPU, and their values by PyTorch alone."""

import itertools
import math

import torch
from hopper import COLD_BYTES, normal
from quantised_kinds import KINDS

import rocroller as rr

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
NIBBLES = {
    rr.u4: range(16),
    rr.i4: [*range(8), *range(-8, 0)],
    rr.fp4: [sign * each for sign in (1, -1) for each in MAGNITUDES],
}


def random_array(shape, dtype, order="C", values=None):
    if order == "F":
        return random_array(shape[::-1], dtype, values=values).T
    dtype = getattr(torch, dtype.numpy_name)
    if values is None:
        return normal(*shape, dtype=dtype)
    array = torch.empty(shape, dtype=dtype, device="cuda")
    return array.uniform_(*values) if dtype.is_floating_point else array.random_(*values)


def cold_operands(kind, m, n, k):
    """Enough pairs that L2 holds none when its turn comes."""
    first = KINDS[kind](random_array, m, n, k)
    count = math.ceil(COLD_BYTES / sum(each.data.nbytes for each in first))
    return [first, *(KINDS[kind](random_array, m, n, k) for _ in range(count - 1))]


def decoded(x):
    """In f32."""
    if not isinstance(x, rr.Scaled):
        return x.float()
    if x.dtype in NIBBLES:
        codes = torch.stack([x.data % 16, x.data // 16], -1).flatten(1).int()
        values = torch.tensor(NIBBLES[x.dtype], dtype=torch.float32, device="cuda")[codes]
    else:
        values = x.data.float()
    scales = x.scales if x.dtype is not rr.fp4 else 2.0 ** (x.scales.view(torch.uint8) - 127.0)
    blocks = values.view(len(scales), len(values) // len(scales), scales.shape[1], -1)
    if x.zeros is not None:
        blocks -= x.zeros[:, None, :, None]
    blocks *= scales[:, None, :, None]
    return values


def product(x, w, dtype):
    """Weights beside bf16 count as they are multiplied, which is after a rounding to that."""
    weights = decoded(w) if isinstance(x, rr.Scaled) else decoded(w).bfloat16()
    return decoded(x).to(dtype) @ weights.to(dtype).T


def grouped_product(x, w, ends, dtype, rows=slice(None)):
    """The same for a stack of weights, of which each meets a group of x's `rows`."""
    values, edges = decoded(x)[rows].to(dtype), [0, *ends.tolist()]
    result = values.new_zeros(len(values), w.shape[1])
    for group, (start, end) in enumerate(itertools.pairwise(edges)):
        if start < end:
            weights = (
                decoded(w[group]) if isinstance(x, rr.Scaled) else decoded(w[group]).bfloat16()
            )
            result[start:end] = values[start:end] @ weights.to(dtype).T
    return result
