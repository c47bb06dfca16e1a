import json
import os
import subprocess
import sys
import threading

import pytest
from support.stand_in_hip import compile_library

import rocroller as rr

ROCTX = r"""
#include <stdio.h>
static int depth;
int roctxRangePushA(const char* name) { printf("push %s\n", name); return depth++; }
int roctxRangePop(void) { printf("pop %d\n", --depth); return depth; }
void roctxMarkA(const char* name) { printf("mark %s\n", name); }
"""
PROGRAM = """
import numpy as np, rocroller as rr

@rr.trace.range("step")
def step(function):
    x = np.ones(8, np.float32)
    rr.compile(function, x, arch="gfx942")(x)

step(lambda x: x + 1)
rr.trace.mark("half way")
try:
    step(lambda x: x.cumsum())
except rr.Error:
    rr.trace.pop()
"""


def test_ranges_reach_roctx_and_the_trace_file_and_balance_on_errors(tmp_path):
    (tmp_path / "roctx.c").write_text(ROCTX)
    compile_library(tmp_path / "roctx.c", tmp_path / "librocprofiler-sdk-roctx.so.1")
    variables = {"ROCTX": "1", "TRACE_FILE": str(tmp_path / "trace.json"), "CACHE": "0"}
    environment = os.environ | {f"ROCROLLER_{name}": value for name, value in variables.items()}
    environment["LD_LIBRARY_PATH"] = str(tmp_path)
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    lines = printed.splitlines()
    assert {"push generate", "push launch kernel", "mark half way"} <= set(lines)
    assert lines[-6:] == ["push step", "push compile", "push trace", "pop 2", "pop 1", "pop 0"]

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == sum(not line.startswith("pop") for line in lines)
    step, generate = (next(e for e in events if e["name"] == n) for n in ("step", "generate"))
    assert step["ts"] < generate["ts"] < generate["ts"] + generate["dur"] < step["ts"] + step["dur"]


def test_timers_add_up_ranges_of_every_thread():
    with rr.trace.range("before"), rr.trace.timers() as nanoseconds:
        rr.trace.push("outer")
        thread = threading.Thread(target=rr.trace.range("inner")(lambda: None))
        thread.start()
        thread.join()
        rr.trace.pop()
    with rr.trace.range("after"):
        pass
    assert nanoseconds.keys() == {"outer", "inner"}
    assert nanoseconds["outer"] > nanoseconds["inner"] > 0


def test_a_trace_file_is_written_when_its_setting_ends(tmp_path):
    path, name = tmp_path / "trace.json", 'a "quoted"\nname'
    with rr.settings.override(trace_file=path), pytest.raises(KeyError), rr.trace.range(name):
        raise KeyError
    assert [event["name"] for event in json.loads(path.read_text())["traceEvents"]] == [name]
