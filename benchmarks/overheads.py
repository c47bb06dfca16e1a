"""What rocroller costs on the host: its import, a cached compile, and a range that is off.

Each figure is the median CPU time of fresh processes, beside a peer from the same run.
"""

import os
import statistics
import subprocess
import sys
import tempfile

RUNS = 9
TIMED = (
    "import time\n{setup}\nstart = time.process_time()\n{work}\nprint(time.process_time() - start)"
)
COMPILE = """
x, bias = rr.spec((4096, 4096), rr.bf16), rr.spec(4096, rr.bf16)
rr.compile(lambda x, w, bias: rr.silu(x @ w.T + bias), x, x, bias, arch="gfx942")
"""
RANGES = 200_000
LOOP = f"def loop():\n    for _ in range({RANGES}):\n        with {{}}('name'): pass\nloop()"


def seconds(setup, work, **variables):
    command = [sys.executable, "-c", TIMED.format(setup=setup, work=work)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables
    subprocess.check_output(command, env=environment)  # fills the caches
    return statistics.median(
        float(subprocess.check_output(command, env=environment)) for _ in range(RUNS)
    )


def report(what, ours, peer, theirs, unit, scale):
    ours, theirs = ours * scale, theirs * scale
    print(f"{what:<28}{ours:7.2f} {unit}   {peer}: {theirs:.2f} {unit}   ratio {ours / theirs:.2f}")


def main():
    library = "import rocroller as rr"
    added, numpy = seconds("import numpy", library), seconds("", "import numpy")
    report("import, beyond NumPy's", added, "import numpy", numpy, "ms", 1e3)
    cached = seconds(library, COMPILE)
    fresh = seconds(library, COMPILE, ROCROLLER_CACHE="0")
    report("compile from the disk cache", cached, "generating", fresh, "ms", 1e3)
    off = seconds(library, LOOP.format("rr.trace.range"))
    nothing = seconds("from contextlib import nullcontext", LOOP.format("nullcontext"))
    report("a range that is off", off, "contextlib.nullcontext", nothing, "µs", 1e6 / RANGES)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Modules come from bytecode, as an installed package's do.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"PYTHONPYCACHEPREFIX": folder, "ROCROLLER_CACHE_DIR": folder}
        main()
