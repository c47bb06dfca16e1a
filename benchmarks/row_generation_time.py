"""CPU time from a row function to its code object, beside Triton's cold compile of the same.

Each sample is a new process with an empty cache, and the two take turns. Imports are left out of
both, and child processes are counted in both. A process compiles the f16 kernel first, and then the
bf16 one, which no longer pays for what is done once. Needs `pip install triton`, and no GPU.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile

from generation_time import cpu_seconds

REPEATS = 5
ROWS, WIDTH = 32768, 4096


def ours(name, arch):
    import ml_dtypes  # noqa: F401

    import rocroller as rr
    import rocroller.amd.asm

    def generate(dtype):
        shapes = {"rms_norm": [(ROWS, WIDTH), WIDTH], "softmax": [(ROWS, WIDTH)]}[name]
        rr.jit(getattr(rr, name), arch=arch).kernel(*(rr.spec(each, dtype) for each in shapes))

    return generate


def peer(name, arch):
    import triton
    import triton_rows
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def generate(dtype):
        function = getattr(triton_rows, name)
        scalars = {"stride": "i32", "width": "i32", "eps": "fp32", "BLOCK": "constexpr"}
        pointer = {"f16": "*fp16", "bf16": "*bf16"}[dtype]
        types = {each: scalars.get(each, pointer) for each in function.arg_names}
        hints = {
            (index,): [["tt.divisibility", 16]]
            for index, kind in enumerate(types.values())
            if kind in (pointer, "i32")
        }
        source = ASTSource(function, types, {"BLOCK": WIDTH}, hints)
        triton.compile(source, GPUTarget("hip", arch, 64), {"num_warps": triton_rows.WARPS})

    return generate


def time_one(contender, name, arch):
    generate, seconds = {"ours": ours, "peer": peer}[contender](name, arch), []
    for dtype in ("f16", "bf16"):
        start = cpu_seconds()
        generate(dtype)
        seconds.append(cpu_seconds() - start)
    print(json.dumps(seconds))


def sample(*words):
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TRITON_CACHE_DIR": empty, "ROCROLLER_CACHE_DIR": empty}
        quiet = {"TRITON_DEFAULT_FP_FUSION": "1"}  # its default, which it warns of if unset
        command = [sys.executable, __file__, *words]
        return json.loads(subprocess.check_output(command, env=os.environ | caches | quiet))


def main():
    print(
        "| Kernel | First: ours, Triton's, ratio | Second: ours, Triton's, ratio |\n|---|--:|--:|"
    )
    for arch, name in itertools.product(("gfx942", "gfx950"), ("rms_norm", "softmax")):
        turns = [[sample(who, name, arch) for who in ("ours", "peer")] for _ in range(REPEATS)]
        cells = []
        for which in range(2):
            own, other = (statistics.median(turn[who][which] for turn in turns) for who in range(2))
            cells.append(f"{own * 1000:.0f} ms, {other * 1000:.0f} ms, {own / other:.2f}")
        print(f"| {arch} {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    time_one(*sys.argv[1:]) if sys.argv[1:] else main()
