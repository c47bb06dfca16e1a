"""Narrow weights beside our own bf16 on AMD's chips, by the timing model. Nothing is measured.

python benchmarks/weight_only.py [--arch gfx942] [--n 28672] [--k 8192]
"""

import argparse

import numpy as np

import rocroller as rr
from rocroller import emulator

ARCHS, ROWS, GROUP = ("gfx942", "gfx950", "gfx1201"), (1, 16, 64, 2048), 128


def weights(n, k):
    """Untouched memory, since the model reads no data. Scales lie as in checkpoints."""
    codes = np.empty((n, k // 2), np.uint8)

    def by_columns(dtype, group):
        return np.empty((k // group, n), dtype.numpy).T

    scales, zeros = by_columns(rr.bf16, GROUP), by_columns(rr.u8, GROUP)
    return {
        "bf16": np.empty((n, k), rr.bf16.numpy),
        "int4": rr.scaled(codes, scales, rr.u4, block=(1, GROUP), zeros=zeros),
        "mxfp4": rr.scaled(codes, np.empty((n, k // 32), np.uint8), rr.fp4),
        "nvfp4": rr.scaled(codes, by_columns(rr.fp8, 16), rr.fp4, block=(1, 16)),
    }


def modelled_us(x, w, arch):
    kernel = rr.compile(lambda x, w: x @ w.T, x, w, arch=arch)
    launch = kernel.bind(x, w)
    return emulator.estimate(
        kernel.code_object, launch.grid, launch.block, launch.args
    ).microseconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--arch", action="append", help="by default, three chips")
    parser.add_argument("--n", type=int, default=28672)
    parser.add_argument("--k", type=int, default=8192)
    options = parser.parse_args()
    formats = weights(options.n, options.k)
    print(f"{'':14}{'bf16 µs':>9}" + "".join(f"{name:>7}" for name in [*formats][1:]), "(modelled)")
    for arch in options.arch or ARCHS:
        for m in ROWS:
            x = np.empty((m, options.k), rr.bf16.numpy)
            plain, *narrow = (modelled_us(x, w, arch) for w in formats.values())
            gains = "".join(f"{plain / each:7.2f}" for each in narrow)
            print(f"{arch:8}{m:6}{plain:9.1f}{gains}", flush=True)


if __name__ == "__main__":
    main()
