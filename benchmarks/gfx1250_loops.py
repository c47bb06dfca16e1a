"""What gfx1250's tuned main loops hold beside their products, and what Triton's do.

The instructions are counted in the binaries; nothing is run. Triton's rows need it installed.
"""

import importlib.util
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from loopstats import Inst, classify, main_loop
from tuned import kernel

from rocroller import toolchain

TILES = {"bf16": "256x256x64", "mxfp4": "256x256x256"}


def loop_counts(code_object):
    """The main loop's instructions, by their names."""
    insts = []
    for address, _, text in toolchain.disassemble(code_object):
        target = None
        if text.startswith(("s_branch", "s_cbranch")):
            words = (int(text.split()[1], 0) + 2**15) % 2**16 - 2**15
            target = address + 4 + 4 * words
        insts.append(Inst(address, text, classify(text), target))
    return Counter(inst.text.split()[0] for inst in main_loop(insts))


def per_product(counts):
    """For each product of 16×16 results: all others, vector ones, LDS reads and bank switches."""
    products = {name: n for name, n in counts.items() if classify(name) == "matrix"}
    total = sum(n * (2 if "_32x16x" in name else 1) for name, n in products.items())
    classes = Counter()
    for name, count in counts.items():
        classes[classify(name)] += count
    others = counts.total() - classes["matrix"]
    found = others, classes["valu"], classes["lds_reads"], counts["s_set_vgpr_msb"]
    return [count / total for count in found]


def triton_kernel(dtype, warps):
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "peer.co"), Path(__file__).with_name("triton_peer.py")
        flags = f"--arch gfx1250 --dtype {dtype} --tile {TILES[dtype]} --warps {warps}".split()
        subprocess.run(
            [sys.executable, script, *flags, "--out", path], check=True, capture_output=True
        )
        return path.read_bytes()


def main():
    print("| Loop | By | Others | Vector | LDS reads | Bank switches |\n|---|---|--:|--:|--:|--:|")
    for dtype in TILES:
        kernels = {"rocroller": kernel(f"gfx1250-{dtype}").code_object}
        if importlib.util.find_spec("triton"):
            kernels |= {f"Triton, {n} waves": triton_kernel(dtype, n) for n in (4, 8)}
        for maker, code_object in kernels.items():
            figures = " | ".join(f"{x:.2f}" for x in per_product(loop_counts(code_object)))
            print(f"| {dtype} | {maker} | {figures} |")


if __name__ == "__main__":
    main()
