import shutil
import sys
from pathlib import Path

import pytest
from support import assembly

from rocroller import settings, toolchain
from rocroller.errors import Error
from rocroller.toolchain import disassembler

BUFFER_LOAD = "buffer_load_dword v2, v1, s[8:11], 0 offen offset:"


def assemble(body="", arch="gfx942"):
    return toolchain.assemble(assembly.source(body, arch), arch)


@pytest.mark.parametrize("arch", ["gfx90a:sramecc-:xnack+", "gfx942:xnack-", "gfx1201"])
def test_round_trip(arch):
    code_object = toolchain.read_code_object(assemble("v_not_b32 v2, v1", arch))
    assert (code_object.target, list(code_object.kernels)) == (arch, ["k"])
    listing = toolchain.disassemble(code_object)
    assert listing[0].address == code_object.kernel().address
    assert [line.text for line in listing[3:]] == ["v_not_b32_e32 v2, v1", "s_endpgm"]


@pytest.mark.parametrize(
    ("body", "arch", "complaint"),
    [
        (BUFFER_LOAD + "4096", "gfx942", "at most 4095"),
        ("SIZE = 2048; " + BUFFER_LOAD + "2*SIZE", "gfx942", "offset:4096"),
        ("s_nop 16", "gfx942", "at most 15"),
        ("v_prng_b32 v2, v1", "gfx942", "line 9: instruction not supported"),
        ("", "gfx999", "unknown AMD chip"),
        ("", "gfx1201:xnack+", "no feature"),
    ],
)
def test_refusals(body, arch, complaint):
    with pytest.raises(Error, match=complaint):
        assemble(body, arch)


def test_fields_that_fit_and_comments_pass():
    assert assemble(f"{BUFFER_LOAD}4095; // {BUFFER_LOAD}5000")


def test_every_truncation_is_an_error():
    whole = assemble()
    for size in range(0, len(whole), 37):
        with pytest.raises(Error):
            toolchain.read_code_object(whole[:size])


def test_another_machines_program_is_named():
    data = bytearray(assemble())
    data[18] = 62
    with pytest.raises(Error, match="not an AMD GPU code object"):
        toolchain.read_code_object(data)


def test_disassembler_outlives_its_worker():
    code_object = assemble()
    listing = toolchain.disassemble(code_object)
    if disassembler._library():
        disassembler._worker(disassembler.os.getpid())._process.kill()
        with pytest.raises(Error):
            toolchain.disassemble(code_object)
    assert toolchain.disassemble(code_object) == listing


@pytest.mark.skipif(not shutil.which("llvm-objdump-22"), reason="needs LLVM 22's llvm-objdump")
def test_objdump_gives_the_same_listing():
    code_object = toolchain.read_code_object(assemble("again: s_cbranch_scc0 again"))
    assert disassembler.disassemble_with_objdump(code_object) == toolchain.disassemble(code_object)


@pytest.mark.skipif(not shutil.which("llvm-mc-22"), reason="needs LLVM 22's llvm-mc")
def test_named_assembler_gives_the_same_code():
    with settings.override(debug_assembler_path=shutil.which("llvm-mc-22")):
        theirs = assemble()
    assert (
        toolchain.read_code_object(theirs).kernels == toolchain.read_code_object(assemble()).kernels
    )


@pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script")
def test_assembler_that_is_too_old_is_named(tmp_path):
    program = Path(tmp_path, "clang")
    program.write_text('#!/bin/sh\necho "Vendor 99.1 clang version 14.0.6"\nexit 1\n')
    program.chmod(0o755)
    with settings.override(debug_assembler_path=str(program)), pytest.raises(Error) as caught:
        assemble(arch="gfx950")
    assert f"{program} is LLVM 14, but gfx950 needs LLVM 20" in str(caught.value)
