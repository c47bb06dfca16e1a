"""The exported header, under plain compilers and HIP's real headers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import rocroller as rr

ROOTS = (os.environ.get("ROCM_PATH", "/opt/rocm"), "/usr")  # the second is Debian's libamdhip64-dev


@pytest.mark.parametrize("platform", ["-U__HIP_PLATFORM_AMD__", "-D__HIP_PLATFORM_AMD__"])
@pytest.mark.parametrize("compiler", ["gcc -x c -std=c99", "g++ -x c++"])
def test_it_needs_no_flag_for_the_platform(compiler, platform, tmp_path):
    found = [root for root in ROOTS if Path(root, "include/hip/hip_runtime_api.h").exists()]
    if not found or not shutil.which(compiler.split()[0]):
        pytest.skip("needs GCC, and HIP's headers under ROCM_PATH or from libamdhip64-dev")
    x = rr.spec((64, 64), rr.f16)
    header = rr.compile(lambda x: x * 2, x, arch="gfx942", name="twice").export_c(tmp_path)
    flags = [platform, "-idirafter", f"{found[0]}/include", "-Wall", "-Wextra", "-Werror"]
    command = [*compiler.split(), *flags, "-fsyntax-only", "-"]
    done = subprocess.run(command, input=f'#include "{header}"', text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
