"""The short way from the generator's text to a code object gives what LLVM's programs give."""

import gc
import io
import struct
import subprocess
import sys
from functools import cache

import pytest
from elftools.elf.elffile import ELFFile

import rocroller as rr
from rocroller import settings, toolchain
from rocroller.errors import Error
from rocroller.target import chips
from rocroller.toolchain import in_process, linker, llvm

needs_library = pytest.mark.skipif(not in_process._library(), reason="needs LLVM's library")
# gfx1250 is assembled by a process, since the library encodes some of it wrongly.
ARCHS = [name for name, target in chips().items() if target.is_amd and name != "gfx1250"]
ARCHS += ["gfx90a:xnack+", "gfx942:sramecc+:xnack+"]


@cache
def softmax(arch="gfx942"):
    return rr.compile(rr.softmax, rr.spec((64, 256), rr.f16), arch=arch)


def with_lines(lines):
    return softmax().assembly.replace("  s_endpgm", f"{lines}\n  s_endpgm")


def by_lld(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(linker, "lone_kernel", lambda _: None)
        return toolchain.assemble(text, "gfx942")


def loaded(data):
    """All that a loader reads: the file up to its last segment, and those sections' headers."""
    elf = ELFFile(io.BytesIO(data))
    end = max(each["p_offset"] + each["p_filesz"] for each in elf.iter_segments())
    headers = [(each.name, dict(each.header)) for each in elf.iter_sections() if each["sh_addr"]]
    table = elf.get_section_by_name(".symtab")
    symbols = [(x.name, x["st_value"], x["st_size"]) for x in table.iter_symbols()]
    return data[:40], data[48:60], data[64:end], headers, symbols[-2:]


@pytest.mark.parametrize("name", ["k", "kernel", "Zz_9" * 100])
def test_linking_matches_lld_for_any_name(name, monkeypatch):
    text = softmax().assembly.replace("softmax", name)
    ours, theirs = toolchain.assemble(text, "gfx942"), by_lld(text, monkeypatch)
    assert b"LLD" in theirs and b"LLD" not in ours
    assert loaded(ours) == loaded(theirs)


@pytest.mark.parametrize("beyond", [-0x74, -0x70, -8, -4, 0, 4])
def test_linking_matches_lld_where_the_code_ends_near_a_page(beyond, monkeypatch):
    code = toolchain.read_code_object(softmax().code_object)
    end = code.text_address + len(code.sections[code.text_address])
    words = (beyond - end) % 4096 // 4
    text = softmax().assembly.replace("\n.rodata", f"\n.fill {words}, 4, 0\n.rodata")
    assert loaded(toolchain.assemble(text, "gfx942")) == loaded(by_lld(text, monkeypatch))


@pytest.mark.parametrize("beyond", [-64, 0, 64])
def test_linking_matches_lld_where_the_descriptor_ends_near_a_page(beyond, monkeypatch):
    elf = ELFFile(io.BytesIO(softmax().code_object))
    size = 4096 + beyond - (elf.get_section_by_name(".rodata")["sh_addr"] + 64)
    text = f'{softmax().assembly}.section .note,"a",@note\n.long 0, {size - 12}, 1\n'
    text += f".fill {size - 12}\n"
    ours = toolchain.assemble(text, "gfx942")
    assert b"LLD" not in ours
    assert loaded(ours) == loaded(by_lld(text, monkeypatch))


@pytest.mark.parametrize("more", ["a_label:", ".pushsection .data\n.long 7\n.popsection"])
def test_anything_more_than_a_kernel_goes_to_lld(more):
    text = with_lines(more)
    assert b"LLD" in toolchain.assemble(text, "gfx942")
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
    assert toolchain.assemble_generated(text, arch) == expected


def test_without_the_library_the_bytes_are_the_same(monkeypatch):
    kernel = softmax()
    monkeypatch.setattr(in_process, "_library", lambda: None)
    assert toolchain.assemble_generated(kernel.assembly, "gfx942") == kernel.code_object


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
    if not llvm.package_folder(package := module.partition(".")[0]):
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
