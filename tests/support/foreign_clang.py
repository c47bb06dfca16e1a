"""C kernels, compiled for AMD chips by the clang that ships in the ziglang wheel."""

import functools
import subprocess
import tempfile
from pathlib import Path

import pytest

from rocroller.toolchain import llvm

FAMILIES = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1012", "gfx1030", "gfx1100", "gfx1201")

PRELUDE = """
#define KERNEL __attribute__((amdgpu_kernel, visibility("default"))) void
#define GLOBAL __attribute__((address_space(1)))
#define SHARED static __attribute__((address_space(3), loader_uninitialized))
#define ITEM __builtin_amdgcn_workitem_id_x()
#define GROUP __builtin_amdgcn_workgroup_id_x()
#define BARRIER() do { __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); \\
    __builtin_amdgcn_s_barrier(); __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"); } while (0)
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long u64;
typedef signed char i8; typedef short i16; typedef int i32; typedef long i64;
typedef _Float16 f16; typedef float f32; typedef double f64; typedef __bf16 bf16;
"""


def zig(*command, feed=""):
    if not llvm.zig():
        pytest.skip("needs the clang and lld of ziglang, from the `peers` extra")
    done = subprocess.run([llvm.zig(), *command], input=feed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def clang(source, arch, *options):
    flags = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib"]
    flags += ["-fwrapv", "-ffp-contract=off", "-fno-math-errno", *options]
    return zig("clang", *flags, "-x", "c", "-", feed=PRELUDE + source)


@functools.cache
def compile_c(source, arch, optimisation="-O3", *options):
    with tempfile.TemporaryDirectory() as folder:
        compiled, linked = Path(folder, "k.o"), Path(folder, "k.co")
        clang(source, arch, optimisation, *options, "-c", "-o", compiled)
        zig("ld.lld", "-shared", compiled, "-o", linked)
        return linked.read_bytes()
