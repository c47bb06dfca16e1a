import os
import shutil
import subprocess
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


MACROS = ".macro inner r; v_not_b32 \\r, v1; .endm; .macro outer; inner s0; .endm"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (f"{MACROS}; inner v2; inner s0", "line 16, in the expansion of `inner s0`: .*32 s0, v1"),
        (f"{MACROS}; outer; s_oops", "line 15, in the expansion of `outer`: .*32 s0, v1"),
        (".rept 2; s_oops; .endr", r"line 9, in the expansion of `\.rept 2`: invalid .*s_oops"),
        (".irp r, v2, s0; v_not_b32 \\r, v1; .endr", r"line 9, in .*\.irp.*32 s0, v1"),
        ('.include "part.s"', r"line 9, in .*part\.s:2: invalid instruction.*s_oops"),
        ('.include "macro.s"; s_nop 0; bad', "line 11, in the expansion of `bad`: .*s_oops"),
    ],
)
def test_an_error_in_an_expansion_has_its_line(body, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("part.s").write_text("s_nop 0\ns_oops\n")
    Path("macro.s").write_text(".macro bad\ns_oops\n.endm\n")
    with pytest.raises(Error, match=complaint):
        assemble(body)


needs_library = pytest.mark.skipif(not disassembler._library(), reason="needs LLVM's library")


@needs_library
def test_disassembler_outlives_its_worker():
    code_object = assemble()
    listing = toolchain.disassemble(code_object)
    disassembler._worker(os.getpid())._process.kill()
    assert toolchain.disassemble(code_object) == listing


INTERRUPTED = """
import os, signal, sys
from rocroller import toolchain
code_object = open(sys.argv[1], "rb").read()
listing = toolchain.disassemble(code_object)
worker = toolchain.disassembler._worker(os.getpid())
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)  # as a terminal does; this process leads its own group
if (child := os.fork()) == 0:
    sys.exit(toolchain.disassemble(code_object) != listing)
assert os.waitpid(child, 0)[1] == 0
assert toolchain.disassemble(code_object) == listing
assert toolchain.disassembler._worker(os.getpid()) is worker
"""


@needs_library
def test_the_worker_survives_ctrl_c_and_a_fork(tmp_path):
    (path := tmp_path / "k.co").write_bytes(assemble())
    subprocess.run([sys.executable, "-c", INTERRUPTED, path], start_new_session=True, check=True)


@needs_library
@pytest.mark.skipif(not shutil.which("llvm-objdump-22"), reason="needs LLVM 22's llvm-objdump")
@pytest.mark.parametrize("loads", [True, False])
def test_the_library_of_the_newer_package_is_used_if_it_loads(loads, tmp_path):
    library = tmp_path / "rocm" / "bindings" / "llvm" / "libLLVM.so"
    library.parent.mkdir(parents=True)
    (tmp_path / "rocm" / "__init__.py").touch()
    library.symlink_to(disassembler._library() if loads else __file__)
    (tmp_path / "k.co").write_bytes(assemble())
    program = (
        "from rocroller.toolchain import disassembler as d\n"
        f"assert d._library().name == 'libLLVM.so' and bool(d._decoded('gfx942', b'')) == {loads}\n"
        "assert d.disassemble(open('k.co', 'rb').read())[-1].text == 's_endpgm'"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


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
