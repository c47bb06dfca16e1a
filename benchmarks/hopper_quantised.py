"""Quantised products beside PyTorch's best, measured on one H100 or H200.

    python benchmarks/hopper_quantised.py [--kind KIND]

The method is that of hopper.py. Block-scaled fp8 races `torch._scaled_mm` on the same tensors, and
narrow weights race cuBLAS on bf16 weights of the same values.
"""

import argparse
import math
import sys
from statistics import geometric_mean

import torch
from hopper import COLD_BYTES, error, normal, race

import rocroller as rr

BLOCK = 128
FP8_SHAPES = [(4096, 7168, 16384), (4096, 4096, 7168), (4096, 24576, 1536)]
FP8_SHAPES += [(128, 7168, 16384), (64, 4096, 7168)]
WEIGHT_SHAPES = [(m, 28672, 8192) for m in (1, 16, 64, 2048)]


def positive(*shape, dtype=torch.float32):
    return (torch.rand(shape, device="cuda") + 0.5).to(dtype)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def block_fp8(m, n, k):
    """Each contender's arguments, and the bytes of ours. The peer wants x's scales by columns."""
    x, w = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    x_scales, w_scales = positive(k // BLOCK, m).T, positive(n // BLOCK, k // BLOCK)
    ours = rr.scaled(x, x_scales, block=(1, BLOCK)), rr.scaled(w, w_scales, block=(BLOCK, BLOCK))
    return ours, (x, w.T, x_scales, w_scales.T), x.nbytes + w.nbytes


def weight_only(m, w):
    x = normal(m, w.shape[1])
    return (x, w), (x, w.dequantize().bfloat16().T), w.data.nbytes


def int4(m, n, k, zeros=False):
    """With rows adjacent in the scales, as `rr.from_checkpoint` gives them."""
    scales = positive(k // BLOCK, n, dtype=torch.bfloat16).T
    points = random_bytes(k // BLOCK, n, high=16).T if zeros else None
    dtype, codes = rr.u4 if zeros else rr.i4, random_bytes(n, k // 2)
    return weight_only(m, rr.scaled(codes, scales, dtype, block=(1, BLOCK), zeros=points))


def mxfp4(m, n, k):
    scales = random_bytes(n, k // 32, low=124, high=130)
    return weight_only(m, rr.scaled(random_bytes(n, k // 2), scales, rr.fp4))


def scaled_mm(*args):
    return torch._scaled_mm(*args, out_dtype=torch.bfloat16)


KINDS = {
    "block_fp8": (block_fp8, scaled_mm, FP8_SHAPES),
    "int4": (int4, torch.matmul, WEIGHT_SHAPES),
    "int4_zeros": (lambda *shape: int4(*shape, zeros=True), torch.matmul, WEIGHT_SHAPES),
    "mxfp4": (mxfp4, torch.matmul, WEIGHT_SHAPES),
}


def exact(x, w):
    """Weights count as they are multiplied, so that both sides have the same target."""
    if isinstance(x, rr.Scaled):
        return x.dequantize().double() @ w.dequantize().double().T
    return x.double() @ w.dequantize().bfloat16().double().T


def compare(name):
    make, peer, shapes = KINDS[name]
    print(f"\n{name:<20}{'rocroller':>10}{'peer':>10}   ratio   errors   (µs, measured)")
    ratios = []
    for shape in shapes:
        inputs = [make(*shape)]
        inputs += [make(*shape) for _ in range(math.ceil(COLD_BYTES / inputs[0][2]) - 1)]
        kernel = rr.compile(lambda x, w: (x @ w.T).astype(rr.bf16), *inputs[0][0])
        contenders = lambda ours, *_, run=kernel: run(*ours), lambda _, theirs, __: peer(*theirs)
        wanted = exact(*inputs[0][0])
        errors = [error(each(*inputs[0]), wanted) for each in contenders]
        if not errors[0] <= 1.02 * errors[1]:
            sys.exit(f"{shape}: our error is {errors[0]:.2e}, the peer's {errors[1]:.2e}")
        ours, theirs = race(contenders, inputs)
        ratios.append(theirs / ours)
        size, shown = "×".join(map(str, shape)), " ".join(f"{each:.2e}" for each in errors)
        print(f"{size:<20}{1e6 * ours:10.1f}{1e6 * theirs:10.1f}{ratios[-1]:8.3f}   {shown}")
    print(f"{'geometric mean':<40}{geometric_mean(ratios):8.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kind", action="append", choices=KINDS, help="run only these tables")
    for name in parser.parse_args().kind or KINDS:
        compare(name)


if __name__ == "__main__":
    main()
