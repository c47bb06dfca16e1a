"""The exported header: under HIP's real headers, as its reader sees it, and in the example."""

import ctypes
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import stand_in_hip
from support.stand_in_hip import compile_library

import rocroller as rr

EXAMPLE = Path(__file__).parents[2] / "examples" / "c"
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


@pytest.mark.slow
def test_the_example_runs_and_finds_its_results_right(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["export.py", str(tmp_path)])
    runpy.run_path(str(EXAMPLE / "export.py"))
    flags = ("-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{tmp_path}", stand_in.path)
    program = compile_library(EXAMPLE / "main.c", tmp_path / "main.so", *flags)
    assert ctypes.CDLL(str(program)).main() == 0 and len(stand_in.launches) == 1


@pytest.mark.parametrize(
    ("sample", "lines"),
    [
        ("rows", ["int64_t n; /* x.shape[1] */", "void* out1_data; /* f32[m:1, n/128] */"]),
        ("blocks", ["const void* w_scales_data; /* f32[n/128, k/128:1] */"]),
    ],
)
def test_each_field_says_what_it_holds(sample, lines, tmp_path):
    kernel = rr.load(Path(__file__).parents[1] / "samples" / "release-2" / f"{sample}.co")
    text = kernel.export_c(tmp_path).read_text()
    assert all(line in text for line in lines)


def test_a_kernel_with_no_size_has_a_header(tmp_path):
    header = rr.compile(lambda x: -x, rr.spec((), rr.f32), arch="gfx942").export_c(tmp_path)
    compile_library(header, tmp_path / "none.so", "-Werror", "-fsyntax-only")


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs GCC")
def test_a_field_that_was_forgotten_is_named(tmp_path):
    def margin(z, y):
        return z.max(-1, keepdims=True) - np.take_along_axis(z, y, -1) + z

    args = rr.spec((4, 64), rr.f32), rr.spec((4, 1), rr.i32)
    header = rr.compile(margin, *args, arch="gfx942").export_c(tmp_path)
    assert "z_2_data; /* the array of z_data again, as f32[" in header.read_text()
    fields = ".m = 4, .n = 64, .t = 64, .z_data = p, .y_data = p, .out_data = p"
    (tmp_path / "ask.c").write_text(
        f'#include "{header}"\n'
        "const char* ask(void* p, void* second, long stride) {\n"
        f"  margin_args args = {{{fields}, .z_2_data = second, .out_stride_m = stride}};\n"
        '  if (margin_forgotten(&args) && margin_launch(&args, 0, 0) != 1) return "launched";\n'
        '  return margin_supports(&args) ? margin_forgotten(&args) : "not supported";\n}\n'
    )
    build = stand_in_hip.compile_library
    hip = build(stand_in_hip.SOURCES / "hip.c", tmp_path / "hip.so")
    ask = ctypes.CDLL(str(build(tmp_path / "ask.c", tmp_path / "ask.so", hip))).ask
    ask.restype, ask.argtypes = ctypes.c_char_p, [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]
    assert ask(256, None, 64) == b"z_2_data, which is NULL"
    assert ask(256, 256, 0) == b"out_stride_m, which is 0"
    assert ask(256, 256, 64) is None
