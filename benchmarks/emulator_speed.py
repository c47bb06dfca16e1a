"""The emulator's CPU time for whole bf16 GEMMs, and how that grows with the work.

The kernel has a 256x256x64 tile and four waves. The peer is the same run with no sanitizers.
"""

import os
import resource
import sys
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import ml_dtypes
import numpy as np

import rocroller as rr
from rocroller import emulator

SIZES = {
    "1024 x 1024 x 1024": (1024, 1024, 1024),
    "ten times the tiles": (2560, 4096, 1024),
    "ten times the depth": (1024, 1024, 10240),
}
SOLUTION = rr.Solution(
    tile=(256, 256, 64), prefetch=1, lds_prefetch=1, interleave=True, swizzle=True, wide_stores=True
)


def seconds(m, n, k, sanitize):
    random = np.random.default_rng(0)
    a, b = (
        random.integers(-2, 3, (rows, k), np.int8).astype(ml_dtypes.bfloat16) for rows in (m, n)
    )
    kernel = rr.compile(lambda a, b: a @ b.T, a, b, arch="gfx942", solution=SOLUTION)
    launch = kernel.bind(a, b)
    start = time.process_time()
    report = emulator.run(
        kernel.code_object,
        launch.grid,
        launch.block,
        launch.args,
        dynamic_lds=launch.dynamic_lds,
        sanitize=sanitize,
    )
    elapsed = time.process_time() - start
    expected = (a.astype(np.float32) @ b.astype(np.float32).T).astype(a.dtype)
    assert not report.findings and np.array_equal(launch.outputs[0], expected)
    return elapsed


def main():
    first = None
    for name, size in SIZES.items():
        checked, plain = (seconds(*size, sanitize) for sanitize in (True, False))
        first = first or checked
        print(
            f"{name:<22}{checked:6.2f} s, {checked / first:4.1f} times the first; "
            f"with no sanitizers {plain:.2f} s, ratio {checked / plain:.2f}"
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak memory, arrays included: {peak >> (20 if sys.platform == 'darwin' else 10)} MiB")


if __name__ == "__main__":
    main()
