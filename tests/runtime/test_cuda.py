"""The installed cuda-bindings, on stand-ins for old drivers."""

import os
import subprocess
import sys

import pytest
from support.stand_in_hip import SOURCES, compile_library

pytest.importorskip("cuda.bindings")

EVERY_CALL = """
import numpy as np, rocroller as rr
from rocroller.runtime import devices

gpu, x = devices.gpu("cuda", 0), np.ones((64, 4096), np.float16)
with_scratch = {"split_k": 4, "split_in_cluster": False}
rr.compile(lambda x: x @ x.T, x, arch="sm_90a", solution=with_scratch)(x)
gpu.synchronize(0)
print(gpu.arch, rr.runtime.target_for("sm_90a").compute_units, gpu.time(list, 0))
"""


def on_driver(version, folder, code):
    flags = (f"-DVERSION={version}", "-Wl,-soname,libcuda.so.1")
    driver = compile_library(SOURCES / "cuda.c", folder / "libcuda.so.1", *flags)
    command = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({str(driver)!r})\n{code}"]
    environment = os.environ | {"ROCROLLER_EMULATE": "0", "LD_LIBRARY_PATH": str(folder)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_least_driver_has_every_call_that_we_make(tmp_path):
    assert on_driver(12030, tmp_path, EVERY_CALL) == "sm_90a 114 0.004\n"


def test_an_older_driver_is_a_reason_and_no_crash(tmp_path):
    code = "from rocroller.runtime import devices; print(devices.gpus('cuda'))"
    assert "install a driver for CUDA 12.3 or later" in on_driver(11080, tmp_path, code)
