"""ROCm's code object manager, through which HIP reads a code object, accepts what we link."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import comgr

import rocroller as rr
from rocroller import toolchain


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"])
def test_it_finds_the_chip_the_metadata_and_the_descriptor(arch):
    path = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", "libamd_comgr.so")
    if not path.exists():
        pytest.skip("needs comgr under ROCM_PATH (conda-forge's hip-runtime-amd)")
    x = rr.spec((256, 256), rr.f16)
    data = rr.compile(lambda x, w: x @ w.T, x, x, arch=arch, name="k").code_object
    size = toolchain.read_code_object(data).kernel("k").metadata[".kernarg_segment_size"]
    printed = subprocess.check_output([sys.executable, "-I", comgr.__file__, path], input=data)
    assert printed.decode().split() == [f"amdgcn-amd-amdhsa--{arch}", "k.kd", "64", str(size)]
