import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import assembly

from rocroller import settings, toolchain
from rocroller.errors import Error
from rocroller.toolchain import disassembler, llvm, worker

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
        (f".irp n, 1, 9; {BUFFER_LOAD}\\n * 1024 / 2 sc0; .endr", "gfx942", "is offset:4608"),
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


@pytest.mark.parametrize("line_info", [False, True])
def test_an_error_has_the_users_line_on_gfx1250(line_info):
    text = assembly.source("s_set_vgpr_msb 0x4001; s_set_vgpr_msb 0x10000", "gfx1250")
    with pytest.raises(Error, match=r"line 10\b"):
        toolchain.assemble(text, "gfx1250", line_info)


LINES = """
.macro twice  // .rept
s_nop 0
s_nop 0
.endm
/* .macro */
twice
.rept 2
s_nop 1
.endr
.p2align 6
last: v_mov_b32 v0, 0x12345
"""


def test_each_word_has_the_line_that_it_was_expanded_from():
    data = toolchain.assemble(assembly.source(LINES), "gfx942", line_info=True)
    start, lines = toolchain.read_code_object(data).text_address, toolchain.source_lines(data)
    found = [lines.get(start + 4 * word) for word in range(19)]
    assert found == [6, 6, 7, 8, 15, 15, 16, 16, *[None] * 8, 20, 20, 21]


needs_library = pytest.mark.skipif(not llvm.library(), reason="needs LLVM's library")


@needs_library
def test_the_library_needs_no_program(monkeypatch):
    monkeypatch.delattr(llvm, "run")
    assert assemble('.print "to stdout"; .warning "no error"; s_nop 1 + 1') == assemble("s_nop 2")


@needs_library
@pytest.mark.parametrize(
    ("body", "arch"),
    [
        ("s_mov_b32 s0, lit(1)", "gfx942"),
        ("v_pk_fmac_f16 v2, 1.0, v1", "gfx1201"),
        (".subsection 1", "gfx1030"),
        ('.include "part.s"', "gfx942"),
    ],
)
def test_what_the_library_gets_wrong_is_refused(body, arch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(llvm, "zig", lambda: None)
    Path("part.s").write_text("s_mov_b32 s0, lit(1)\n")
    assert assemble(f"// {body}", arch)
    with pytest.raises(Error, match="pip install ziglang"):
        assemble(body, arch)


@needs_library
def test_a_library_that_does_not_load_is_named(monkeypatch):
    monkeypatch.setattr(llvm, "library", lambda: Path(__file__))
    monkeypatch.setattr(llvm, "zig", lambda: None)
    with pytest.raises(Error, match="does not load; install the system's libz"):
        assemble()


@needs_library
@pytest.mark.slow
def test_text_that_ends_the_worker_is_an_error(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Error, match="did not finish in 1 s"):
        patch.setattr(llvm, "TIME_LIMIT_SECONDS", 1)
        assemble(".rept 100000; .rept 100000; x = 1; .endr; .endr")
    assert assemble()


@needs_library
def test_disassembler_outlives_its_worker():
    code_object = assemble()
    listing = toolchain.disassemble(code_object)
    worker._worker(disassembler._library(), "gfx942")._process.kill()
    assert toolchain.disassemble(code_object) == listing


INTERRUPTED = """
import os, signal, sys
from rocroller import toolchain
code_object = open(sys.argv[1], "rb").read()
listing = toolchain.disassemble(code_object)
current = lambda: toolchain.worker._worker(toolchain.disassembler._library(), "gfx942")
worker = current()
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)  # as a terminal does; this process leads its own group
if (child := os.fork()) == 0:
    sys.exit(toolchain.disassemble(code_object) != listing)
assert os.waitpid(child, 0)[1] == 0
assert toolchain.disassemble(code_object) == listing
assert current() is worker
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
        "assert d._library().name == 'libLLVM.so'\n"
        f"assert bool(d.worker.ask(d._library(), 'disassemble', 'gfx942', '', b'')) == {loads}\n"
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


def test_a_kernels_name_must_be_text():
    with pytest.raises(Error, match=r"no kernel \[\]"):
        toolchain.read_code_object(assemble()).kernel([])


@pytest.mark.parametrize("stray", ["rocm.py", "rocm/__init__.py", "rocm/lib/other.so"])
def test_files_called_rocm_do_not_hide_the_library(stray, tmp_path, monkeypatch):
    installed, own = tmp_path / "site/rocm" / llvm.LIBRARY, tmp_path / "work" / stray
    for path in (installed, own):
        path.parent.mkdir(parents=True)
        path.touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "work")
    assert llvm.package_file("rocm", llvm.LIBRARY) == installed
