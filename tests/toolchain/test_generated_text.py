"""The short way from the generator's text to a code object gives what LLVM's programs give."""

import gc
import importlib.util
import struct
import subprocess
import sys
from functools import cache

import pytest

import rocroller as rr
from rocroller import settings, toolchain
from rocroller.errors import Error
from rocroller.target import chips
from rocroller.toolchain import llvm, worker

needs_library = pytest.mark.skipif(not llvm.library(), reason="needs LLVM's library")
ARCHS = [name for name, target in chips().items() if target.is_amd]
ARCHS += ["gfx90a:xnack+", "gfx942:sramecc+:xnack+"]


@cache
def softmax(arch="gfx942"):
    return rr.compile(rr.softmax, rr.spec((64, 256), rr.f16), arch=arch)


def with_lines(lines):
    return softmax().assembly.replace("  s_endpgm", f"{lines}\n  s_endpgm")


@pytest.mark.parametrize("more", ["a_label:", ".pushsection .data\n.long 7\n.popsection"])
def test_the_text_may_hold_more_than_a_kernel(more):
    text = with_lines(more)
    assert toolchain.assemble_generated(text, "gfx942") == toolchain.assemble(text, "gfx942")


def test_the_descriptor_leads_to_the_code():
    kernel = toolchain.read_code_object(softmax().code_object).kernel()
    assert kernel.address % 256 == 0
    assert kernel.code[-4:] == struct.pack("<I", 0xBF810000)  # s_endpgm


@needs_library
@pytest.mark.parametrize("arch", ARCHS)
def test_the_library_gives_the_same_bytes_and_starts_no_process(arch, monkeypatch):
    text = softmax(arch).assembly
    expected = toolchain.assemble(text, arch)
    monkeypatch.delattr(llvm, "run")
    monkeypatch.delattr(worker, "ask")
    assert toolchain.assemble_generated(text, arch) == expected


@pytest.mark.skipif(not llvm.zig(), reason="needs ziglang, from the `peers` extra")
@pytest.mark.parametrize(
    "arch",
    [pytest.param(arch, marks=() if arch == "gfx942" else pytest.mark.slow) for arch in ARCHS],
)
def test_without_the_library_the_bytes_are_the_same(arch, monkeypatch):
    kernel = softmax(arch)
    monkeypatch.setattr(llvm, "library", lambda: None)
    assert toolchain.assemble_generated(kernel.assembly, arch) == kernel.code_object


def test_a_named_assembler_is_used(tmp_path):
    text = softmax().assembly
    with (
        settings.override(debug_assembler_path=str(tmp_path / "absent")),
        pytest.raises(Error, match=r"cannot run .*absent"),
    ):
        toolchain.assemble_generated(text, "gfx942")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("s_oops", r"line \d+: invalid instruction.*s_oops"),
        ("v_add_f32 v0, s0, s1", "constant bus"),
        ("v_mov_b32 v300, 0", "out of range"),
        ("s_branch .Lnowhere", "Lnowhere"),
        (".Lend:", "already defined"),
        ("s_branch .Lend\n.fill 40000, 4, 0", "exceeds simm16"),
        ("s_nop 16", "at most 15"),
        ("s_nop 8 + 8", "at most 15"),
    ],
)
def test_a_fault_in_the_text_is_one_error(line, complaint, capfd):
    with pytest.raises(Error, match=complaint):
        toolchain.assemble_generated(with_lines(line), "gfx942")
    assert capfd.readouterr().err == ""
    assert toolchain.assemble_generated(softmax().assembly, "gfx942") == softmax().code_object


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("next_free_sgpr ", "next_free_sgpr 9"),
        (".kernarg_segment_align", ".x"),
        ("--gfx942", "--x"),
    ],
)
def test_a_fault_in_the_descriptor_or_the_metadata_is_an_error(right, wrong):
    with pytest.raises(Error, match="cannot assemble for gfx942"):
        toolchain.assemble_generated(softmax().assembly.replace(right, wrong), "gfx942")


BESIDE = """
import importlib, sys
import rocroller as rr
from rocroller import toolchain
def generate(dtype):
    kernel = rr.compile(rr.softmax, rr.spec((64, 256), dtype), arch="gfx942")
    assert kernel.code_object == toolchain.assemble(kernel.assembly, "gfx942")
if sys.argv[2] == "after":
    generate("f32")
importlib.import_module(sys.argv[1])
generate("f16")
"""


@needs_library
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("module", ["triton._C.libtriton", "flydsl._mlir.ir"])
def test_another_llvm_can_share_the_process(module, order, monkeypatch):
    if not importlib.util.find_spec(package := module.partition(".")[0]):
        pytest.skip(f"needs {package}")
    monkeypatch.setenv("ROCROLLER_CACHE", "0")
    subprocess.run([sys.executable, "-c", BESIDE, module, order], check=True)


@pytest.mark.parametrize("collects", [True, False])
def test_generation_leaves_the_collector_as_it_was(collects):
    too_large = rr.Solution(tile=(512, 512, 64), waves=(1, 1))
    x = rr.spec((1024, 1024), rr.f16)
    (gc.enable if collects else gc.disable)()
    try:
        with settings.override(cache=False), pytest.raises(Error):
            rr.compile(lambda a, b: a @ b.T, x, x, arch="gfx942", solution=too_large)
        assert gc.isenabled() == collects
    finally:
        gc.enable()
