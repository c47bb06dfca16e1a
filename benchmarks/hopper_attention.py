"""Attention beside cuDNN and FlexAttention, measured on one H100 or H200.

    python benchmarks/hopper_attention.py [--part PART] [--prefill BxHxKVxSxD] [--not-causal]

The method is that of hopper.py. Inputs are bf16, and causal attention counts half the operations.
Each error is against float64 on one head. The script stops if ours is over 1.1 times that of
PyTorch's flash attention.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from functools import partial

import torch
from hopper import COLD_BYTES, error, normal, race
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rocroller as rr

# Batch, heads, heads of keys, length, head size, causal.
PREFILL = [
    (4, 32, 32, 4096, 128, False),
    (4, 32, 32, 4096, 128, True),
    (1, 32, 8, 16384, 128, True),
    (16, 32, 8, 1024, 128, True),
    (4, 32, 32, 4096, 64, True),
    (2, 16, 16, 8192, 256, True),
]
DECODE = [(1, 32768), (32, 4096), (128, 1024)]  # batch and keys, with 32 heads on 8, of size 128
PAGE, CAP = 16, 50


def by_pytorch(backend, causal, q, k, v, *_):
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def cold(make):
    inputs = [make()]
    while len(inputs) * sum(x.nbytes for x in inputs[0][:3]) < COLD_BYTES:
        inputs.append(make())
    return inputs


def arrays(batch, heads, kv_heads, queries, keys, size):
    return normal(batch, heads, queries, size), *(normal(batch, kv_heads, keys, size) for _ in "kv")


def last_head(q, k, v, causal, score=lambda s: s):
    q, k, v = (x[-1, -1].double() for x in (q, k, v))
    scores = score(q @ k.T / math.sqrt(q.shape[-1]))
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


def checked(ours, peer, exact):
    """Our error over the peer's."""
    ratio = error(ours[-1, -1], exact) / error(peer[-1, -1], exact)
    if not ratio <= 1.1:
        sys.exit(f"our error is {ratio:.2f} times the peer's")
    return ratio


def teraflops(shape, seconds):
    batch, heads, _, length, size, causal = shape
    return 4e-12 * batch * heads * length**2 * size / (1 + causal) / seconds


def prefill(shapes):
    print(f"\n{'prefill, TFLOP/s, measured':<40}rocroller   cuDNN   ratio   error / flash's")
    ratios = []
    for shape in shapes:
        batch, heads, kv_heads, length, size, causal = shape
        inputs = cold(partial(arrays, batch, heads, kv_heads, length, length, size))
        ours, first = partial(rr.attention, causal=causal), inputs[0]
        flash = by_pytorch(SDPBackend.FLASH_ATTENTION, causal, *first)
        errors = checked(ours(*first), flash, last_head(*first, causal))
        times = race((ours, partial(by_pytorch, SDPBackend.CUDNN_ATTENTION, causal)), inputs)
        ratios.append(times[1] / times[0])
        speeds = "".join(f"{teraflops(shape, seconds):8.0f}" for seconds in times)
        print(f"{shape!s:<41}{speeds}{ratios[-1]:8.3f}{errors:8.3f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}")


def with_pages(batch, keys):
    """The same keys and values once more, in shuffled pages."""
    q, k, v = arrays(batch, 32, 8, 1, keys, 128)
    table = torch.randperm(batch * keys // PAGE, device="cuda")
    pages = [x.transpose(1, 2).reshape(-1, PAGE, 8, 128)[table.argsort()] for x in (k, v)]
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    return q, k, v, *pages, table.int().view(batch, -1), lengths


def decode():
    def dense(q, k, v, *_):
        return rr.attention(q, k, v)

    def paged(q, k, v, *pages):
        return rr.paged_attention(q[:, :, 0], *pages)[:, :, None]

    print(f"\n{'decode, GB/s of K and V, measured':<36}dense   paged   cuDNN   dense/  paged/")
    for batch, keys in DECODE:
        inputs = cold(partial(with_pages, batch, keys))
        first, peer = inputs[0], partial(by_pytorch, SDPBackend.CUDNN_ATTENTION, False)
        wanted = by_pytorch(SDPBackend.MATH, False, *(x[-1:].double() for x in first[:3]))
        flash = by_pytorch(SDPBackend.FLASH_ATTENTION, False, *first)
        for ours in (dense, paged):  # one head's one row is too few elements, so all count
            checked(*(x[None, -1:] for x in (ours(*first), flash)), wanted[-1])
        times = race((dense, paged, peer), inputs)
        speeds = "".join(f"{2e-9 * first[1].nbytes / seconds:8.0f}" for seconds in times)
        print(f"{(batch, keys)!s:<33}{speeds}{times[2] / times[0]:8.3f}{times[2] / times[1]:8.3f}")


def soft_cap():
    """Each side first compiles another variant, which pays for its imports."""
    shape = batch, heads, kv_heads, length, size, _ = PREFILL[1]
    inputs = cold(partial(arrays, batch, heads, kv_heads, length, length, size))
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length)
    flex, first = torch.compile(flex_attention, dynamic=False), inputs[0]

    def contenders(score):
        ours = partial(rr.attention, causal=True, score=score)
        return ours, partial(flex, score_mod=score, block_mask=blocks)

    def first_call(function):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function(*first)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    for function in contenders(lambda s, b, h, i, j: s + (j - i) * 0.01):
        function(*first)
    functions = contenders(lambda s, b, h, i, j: CAP * torch.tanh(s / CAP))
    waits = [*map(first_call, functions)]
    exact = last_head(*first, True, lambda s: CAP * torch.tanh(s / CAP))
    checked(*(function(*first) for function in functions), exact)
    speeds = [teraflops(shape, seconds) for seconds in race(functions, inputs)]
    print(f"\n{'soft cap, measured':<24}rocroller    Flex   ratio")
    for title, (ours, peer) in (("TFLOP/s", speeds), ("first call, s", waits)):
        print(f"{title:<25}{ours:8.4g}{peer:8.4g}{ours / peer:8.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--part", choices=["prefill", "decode", "cap"], action="append")
    parser.add_argument("--prefill", action="append", help="in place of the usual shapes")
    parser.add_argument("--not-causal", action="store_true", help="for those of --prefill")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an H100 or H200")
    given = [
        (*map(int, x.lower().split("x")), not options.not_causal) for x in options.prefill or ()
    ]
    parts = {"prefill": partial(prefill, given or PREFILL), "decode": decode, "cap": soft_cap}
    with tempfile.TemporaryDirectory() as empty:
        for name in ("TORCHINDUCTOR", "TRITON", "ROCROLLER"):
            os.environ[f"{name}_CACHE_DIR"] = empty
        print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}")
        for part in options.part or (["prefill"] if given else parts):
            parts[part]()


if __name__ == "__main__":
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # before the driver starts
    main()
