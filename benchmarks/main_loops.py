"""Figures for the tuned 256×256 main loops, through both back ends.

They are counted in the binaries by `loopstats.py`; nothing is run. Needs llvm-objdump-22.
`gfx1250_loops.py` counts those of gfx1250.
"""

import tempfile
from pathlib import Path

from loopstats import loop_stats
from tuned import FLAGS, kernel

from rocroller.amd.rocdl import compiler

COLUMNS = (
    "issue_bound",
    "non_matrix_per_kilocycle",
    "valu",
    "vmcnt0",
    "global_cover",
    "lds_cover",
    "load_bytes_per_kilocycle",
    "loop_instructions",
    "scratch_bytes",
)


def main():
    print("| kernel | back end |", " | ".join(COLUMNS), "|")
    print("|---|---|" + "--:|" * len(COLUMNS))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.co")
        for backend in ["asm", "rocdl"] if compiler.is_installed() else ["asm"]:
            for name in (x for x in FLAGS if not x.startswith("gfx1250")):
                path.write_bytes(kernel(name, f"--backend={backend}").code_object)
                figures = loop_stats(path)
                print(f"| {name} | {backend} |", " | ".join(str(figures[c]) for c in COLUMNS), "|")


if __name__ == "__main__":
    main()
