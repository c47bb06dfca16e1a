"""`rr.jit`'s few kernels for `x @ w.T + r`, beside a kernel that is compiled for each very M.

    python benchmarks/jit_bands.py --arch gfx942 [--shape NxK] [--count 26]

AMD's chips are modelled. `--arch sm_90a` is measured, and needs an H100 or H200; the method is that
of hopper.py, with shorter turns. M is drawn from 1 to 8,192, once from each of `--count` equal
steps on a log scale, and once from each of a third as many on a linear scale.
"""

import argparse
import math
import random
import sys
from statistics import geometric_mean

import numpy as np

import rocroller as rr
from rocroller import emulator
from rocroller.target import lookup

MOST_ROWS = 8192
SHAPES = [(4096, 4096), (4096, 14336), (14336, 4096), (1280, 8192)]
TURN_SECONDS = 0.1


def down(x, w, r):
    return x @ w.T + r


def shapes_of(m, n, k):
    return (m, k), (n, k), (m, n)


def drawn_rows(rng, count):
    def places(steps):
        return [(step + rng.random()) / steps for step in range(steps)]

    return {
        "log": [round(MOST_ROWS**place) for place in places(count)],
        "linear": [math.ceil(MOST_ROWS * place) for place in places(max(count // 3, 1))],
    }


def modelled(kernels, shapes):
    args = [np.empty(shape, rr.bf16.numpy) for shape in shapes]
    times = []
    for kernel in kernels:
        launch = kernel.bind(*args)
        geometry = (launch.grid, launch.block, launch.args)
        estimate = emulator.estimate(kernel.code_object, *geometry, dynamic_lds=launch.dynamic_lds)
        times.append(estimate.microseconds)
    return times


def measured(kernels, shapes):
    import hopper

    hopper.TURN_SECONDS = TURN_SECONDS
    sets = math.ceil(hopper.COLD_BYTES / sum(2 * math.prod(shape) for shape in shapes))
    inputs = [[hopper.normal(*shape) for shape in shapes] for _ in range(sets)]
    exact = down(*(each.double() for each in inputs[0]))
    if any(hopper.error(kernel(*inputs[0]), exact) > 0.004 for kernel in kernels):
        sys.exit(f"a kernel is wrong for {shapes}")
    return hopper.race(kernels, inputs)


def ratio(jitted, arch, shapes):
    """The time of the jitted function's kernel over that of the one for these shapes."""
    specs = [rr.spec(shape, rr.bf16) for shape in shapes]
    kernels = [jitted.kernel(*specs), rr.compile(down, *specs, arch=arch)]
    if kernels[0].code_object == kernels[1].code_object:
        return 1.0
    banded, exact = (modelled if lookup(arch).is_amd else measured)(kernels, shapes)
    return banded / exact


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--arch", required=True)
    parser.add_argument(
        "--shape", action="append", type=lambda text: tuple(map(int, text.lower().split("x")))
    )
    parser.add_argument("--count", type=int, default=26)
    options = parser.parse_args()
    arch, rng = options.arch, random.Random(0)
    if not lookup(arch).is_amd and not rr.runtime.local_gpu(arch):
        sys.exit(f"{arch} has no timing model, so this needs an H100 or H200")
    jitted = rr.jit(down, arch=arch)
    print(f"{arch}, {'modelled' if lookup(arch).is_amd else 'measured'}: geometric means of time")
    print("| N×K | Kernels | M on a log scale | M on a linear scale | Worst |")
    print("|---|--:|--:|--:|---|")
    for n, k in options.shape or SHAPES:
        specs = [rr.spec(shape, rr.bf16) for shape in shapes_of(2, n, k)]
        kernels = jitted.precompile(*specs, m=range(1, MOST_ROWS + 1))
        drawn = drawn_rows(rng, options.count)
        every = sorted({m for rows in drawn.values() for m in rows})
        ratios = {m: ratio(jitted, arch, shapes_of(m, n, k)) for m in every}
        means = " | ".join(
            f"{geometric_mean(map(ratios.get, rows)):.3f}" for rows in drawn.values()
        )
        worst = max(ratios, key=ratios.get)
        shown = f"{len(kernels)} | {means} | {ratios[worst]:.2f} at M={worst}"
        print(f"| {n}×{k} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
