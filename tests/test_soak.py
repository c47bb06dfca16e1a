"""A short turn of tests/soak.py: here, and on the card under NVIDIA's memory checker."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import soak
from support.random_kernels import FAMILIES

import rocroller as rr


@pytest.mark.slow
def test_a_kernel_of_each_family_is_right():
    counts = soak.soak([1, 15])
    assert [name for name, own in counts.items() if own["failed"] or not own["right"]] == []


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 16, 4))
def test_no_family_reaches_outside_its_arrays(first):
    if not (rr.runtime.local_gpu("sm_90a") and shutil.which("compute-sanitizer")):
        pytest.skip("needs an H100 or H200, and compute-sanitizer")
    # cuda-bindings looks for the driver's functions by calls that may fail.
    checker = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no"]
    script = [sys.executable, soak.__file__, "--arch=sm_90a", f"--seed={first}", "--seeds=4"]
    environment = os.environ | {"ROCROLLER_EMULATE": "0"}
    done = subprocess.run([*checker, *script], capture_output=True, text=True, env=environment)
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this machine")
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-4000:]
    assert all(re.search(rf"(?m)^{family.__name__}: [1-9]", done.stdout) for family in FAMILIES)
