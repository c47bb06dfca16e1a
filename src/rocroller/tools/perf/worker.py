"""Runs one case in a process of its own, then times its generation, which is warm by now.

It is started by its path and uses only public names, so it works on any commit's rocroller.
"""

from __future__ import annotations

import contextlib
import cProfile
import io
import json
import runpy
import sys
import time
from pathlib import Path

from rocroller import trace


def rocroller(words: list[str]) -> int:
    sys.argv = ["rocroller", *words]
    try:
        runpy.run_module("rocroller", run_name="__main__")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def own_clock() -> int:
    """Time that does not pass while other programs have the CPU: 0, where Linux cannot tell."""
    with contextlib.suppress(OSError):
        return time.perf_counter_ns() - int(Path("/proc/self/schedstat").read_text().split()[1])
    return 0


def time_once(words: list[str]) -> int:
    """CPU time, and any waits but those for the assembler and for a free CPU."""
    cpu, clock = time.process_time_ns(), own_clock()
    with trace.timers() as stages:
        rocroller(words)
    return max(time.process_time_ns() - cpu, own_clock() - clock - stages.get("assemble", 0))


def time_generation(words: list[str], samples: int) -> dict[str, object]:
    """The clock is noisy, and the count of calls is not, so both are kept."""
    with contextlib.redirect_stdout(io.StringIO()):
        nanoseconds = [time_once(words) for _ in range(samples)]
        with cProfile.Profile() as profile:
            rocroller(words)
    calls = sum(entry.callcount for entry in profile.getstats())
    return {"generation": nanoseconds, "calls": calls}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if code := rocroller(job["run"]):
        sys.exit(code)
    Path(job["answer"]).write_text(json.dumps(time_generation(job["generate"], job["samples"])))
