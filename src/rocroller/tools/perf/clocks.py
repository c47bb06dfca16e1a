"""Holds a GPU's clocks steady while benchmarks run."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from rocroller.errors import Error


@contextmanager
def pinned(rocm_smi: str, device: int) -> Iterator[None]:
    program = shutil.which(rocm_smi)
    if not program:
        raise Error(f"--pin_clocks needs {rocm_smi}, which is not on PATH; name it with --rocm_smi")
    command = [program, "-d", str(device)]
    try:
        done = subprocess.run([*command, "--setfan", "255", "--setsclk", "7"], capture_output=True)
        if done.returncode:
            reason = (done.stderr or done.stdout).decode(errors="replace")
            raise Error(f"{rocm_smi} cannot pin the clocks: {reason:.200}")
        yield
    finally:
        for reset in ("--resetclocks", "--resetfans"):
            subprocess.run([*command, reset], capture_output=True)
