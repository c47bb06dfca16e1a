"""CPU time to generate and assemble a tuned kernel, beside Triton's cold compile of the same tile.

Each sample is a new process with an empty cache, and the two take turns. Imports are left out of
both, and child processes are counted in both. Needs `pip install triton`.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 5
# Triton's settings are those that give its best loop for each tile.
PEERS = {
    "gfx942-bf16": "--arch gfx942 --dtype bf16 --tile 256x256x64 --nonkdim 32 --kpack 2",
    "gfx950-bf16": "--arch gfx950 --dtype bf16 --tile 256x256x64 --nonkdim 32",
    "gfx942-fp8": "--arch gfx942 --dtype fp8 --tile 256x256x128",
    "gfx950-mxfp4": "--arch gfx950 --dtype mxfp4 --tile 256x256x256",
    "gfx950-mxfp4-shuffled": "--arch gfx950 --dtype mxfp4 --tile 256x256x256 --shuffled-scales",
}


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def time_ours(name):
    import ml_dtypes  # noqa: F401
    import tuned

    import rocroller.amd.asm  # noqa: F401

    start = cpu_seconds()
    kernel = tuned.recipe(name).kernel  # choosing generates it, to know that it fits
    seconds = cpu_seconds() - start
    assert kernel.code_object
    print(seconds)


def output(script, *words):
    command = [sys.executable, Path(__file__).with_name(script), *words]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def main():
    print("| kernel | rocroller, s | Triton, s | ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, flags in PEERS.items():
            ours, theirs = [], []
            for _ in range(REPEATS):
                ours.append(output("generation_time.py", name))
                peer = output("triton_peer.py", *flags.split(), "--out", f"{folder}/peer.co")
                theirs.append(peer["compile_seconds"]["cpu"])
            own, peer = statistics.median(ours), statistics.median(theirs)
            print(f"| {name} | {own:.3f} | {peer:.2f} | {own / peer:.3f} |", flush=True)


if __name__ == "__main__":
    time_ours(sys.argv[1]) if sys.argv[1:] else main()
