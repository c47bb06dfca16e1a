"""`make demo`: the original rocRoller's example, as far as this machine can run it."""

import subprocess
import sys

PROBLEM = """--M=512 --N=768 --K=512 --alpha=2.0 --beta=0.5 --trans_A=N --trans_B=T
    --type_A=half --type_B=half --type_C=half --type_D=half --type_acc=float
    --num_warmup=2 --num_outer=10 --num_inner=1""".split()
TUNING = """--mac_m=128 --mac_n=256 --mac_k=16 --workgroup_size_x=256 --workgroup_size_y=1
    --loadLDS_A=True --loadLDS_B=True --storeLDS_D=False --scheduler=Priority
    --visualize=True --match_memory_access=False""".split()
CLIENT = ["-m", "rocroller", "gemm"]


def generate(*flags):
    """The client's exit code for the machine's own target, with nothing launched."""
    command = [sys.executable, *CLIENT, "generate", *flags]
    return subprocess.run(command, capture_output=True).returncode


def show(title, *words):
    print(f"\n== {title}\n$ python {' '.join(words)}\n", flush=True)
    if code := subprocess.run([sys.executable, *words]).returncode:
        sys.exit(code)


if generate(*PROBLEM, *TUNING) == 0:
    show("The original's example", *CLIENT, *PROBLEM, *TUNING)
else:
    show(
        "The original's problem, with a tile that the chooser picks for this GPU", *CLIENT, *PROBLEM
    )
