"""The chooser's GEMMs for a chip with no matrix unit: their loops, and their modelled times.

python benchmarks/vector_products.py [--arch gfx1012]
"""

import argparse
import re

import numpy as np

import rocroller as rr
from rocroller import emulator
from rocroller.target import lookup

N = K = 4096
GROUP = 128
# The rows, the activations' type, and whether the weights are int4.
CASES = (
    *((4096, dtype, False) for dtype in (rr.f16, rr.bf16, rr.f32, rr.i8)),
    (4096, rr.f16, True),
    *((1, dtype, is_int4) for is_int4 in (False, True) for dtype in (rr.f16, rr.bf16)),
)


def main_loop(assembly: str) -> list[str]:
    body = re.search(r"^(\.Lk_loop\d+):$(.*?)^\1_end:", assembly, re.M | re.S)
    assert body
    return re.findall(r"^ +([a-z]\w+.*)", body[2], re.M)


def row(arch: str, m: int, dtype: rr.DType, is_int4: bool) -> str:
    x, w = np.zeros((m, K), dtype.numpy), np.zeros((N, K), dtype.numpy)
    if is_int4:
        codes, scales = np.zeros((N, K // 2), np.uint8), np.zeros((N, K // GROUP), dtype.numpy)
        w = rr.scaled(codes, scales, rr.i4, block=(1, GROUP))
    kernel = rr.compile(lambda x, w: x @ w.T, x, w, arch=arch)
    launch = kernel.bind(x, w)
    time = emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
    target, loop = lookup(arch), main_loop(kernel.assembly)
    lanes = target.compute_units * target.simds * target.wave_size
    peak = lanes * kernel.solution.instruction[2] * time.clock_ghz * 1e3  # terms a microsecond
    cells = (
        m,
        f"{dtype} × {'int4' if is_int4 else dtype}",
        "×".join(map(str, kernel.solution.tile)),
        f"{sum('row_share' in line for line in loop) / len(loop):.0%}",
        f"{time.microseconds:,.0f}",
        f"{m * N * K / peak / time.microseconds:.0%}",
    )
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="gfx1030", choices=["gfx1030", "gfx1012"])
    arch = parser.parse_args().arch
    print(
        "| M | Types | Tile | Products in the loop | µs | Of the peak |\n|--:|---|---|--:|--:|--:|"
    )
    for case in CASES:
        print(row(arch, *case), flush=True)
