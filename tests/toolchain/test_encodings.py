"""LLVM's library, as we mend it, encodes instructions as LLVM 22's llvm-mc does."""

import re
import shutil
import struct
import subprocess

import pytest
from support import assembly

from rocroller import toolchain
from rocroller.toolchain import library_assembler, llvm
from rocroller.toolchain.chips import CHIPS
from rocroller.toolchain.object_file import read_object_file

pytestmark = pytest.mark.skipif(not llvm.library(), reason="needs LLVM's library")

SCALED = "v_wmma_scale_f32_32x16x128_f4 v[124:139], v[40:55], v[8:15], 0, v102, v82"
# The words are llvm-mc 22's.
MENDED = {
    SCALED: "cc350000 0402a566 cc88407c 1a021128",
    "tensor_load_to_lds s[36:39], s[40:47]": "d0710001 7c000000 7c7c2824",
    "s_set_vgpr_msb 0x4001": "bf864001",
    "s_wakeup_barrier 1": "be805781",
    "s_setreg_b32 hwreg(HW_REG_WAVE_SCHED_MODE, 0, 2), s0": "b900081a",
}


@pytest.mark.parametrize("line", MENDED)
@pytest.mark.parametrize("form", ["{}", ".irp unused, 1; {}; .endr", '.include "part.s"'])
def test_gfx1250_is_mended_however_it_is_written(line, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "part.s").write_text(line + "\n")
    words = ", ".join(f"0x{word}" for word in MENDED[line].split())
    texts = [assembly.source(body, "gfx1250") for body in (form.format(line), f".long {words}")]
    assert toolchain.assemble(texts[0], "gfx1250") == toolchain.assemble(texts[1], "gfx1250")


def test_one_chip_leaves_no_defaults_for_the_next():
    for arch, word in {"gfx1012": 0xBFA3FF1E, "gfx1100": 0xBF88FF9E}.items():
        bodies = "s_waitcnt_depctr depctr_sa_sdst(0)", f".long {word}"
        ours, expected = (toolchain.assemble(assembly.source(body, arch), arch) for body in bodies)
        assert ours == expected


V16, V32, V64, LITERAL = 256 + 16, 256 + 32, 256 + 64, 255
SOURCES = [first | V32 << 9 | V64 << 18 for first in (V16, 4, 242)] + [V16 | V32 << 9, V16]
REGISTERS = (0x08080808, 0x08000008, 0x00000808, 0x08040008, 0x00040808)
# For any chip: a first word, where its opcode lies, how many it has, and the second words to try.
FORMATS = [
    (0xBF800001, 16, 128, [0]),  # SOPP
    (0xB004F801, 23, 32, [0]),  # SOPK
    (0xB880F800, 0, 64, [0]),  # the names of hardware registers
    (0xBF000400 | LITERAL, 16, 128, [0x12345]),  # SOPC
    (0xBE880000 | LITERAL, 8, 64, [0x12345, 0x80000000]),  # SOP1
    (0xBE880004, 8, 256, [0]),
    (0x80080400 | LITERAL, 23, 96, [0x12345, 0x80000000]),  # SOP2
    (0x7E100000 | LITERAL, 9, 256, [0x1234, 0x40080000]),  # VOP1
    (0x7C001000 | V16, 17, 256, [0]),  # VOPC
    (0x00101000 | LITERAL, 25, 62, [0x1234]),  # VOP2
    *((first, 17, 512, REGISTERS) for first in (0xD8000010, 0xDC000010, 0xE0000010)),  # memory
]
FORMATS_OF_GFX9 = [(0xD0000060, 16, 1024, SOURCES), (0xD3804060, 16, 128, SOURCES)]
FORMATS_OF_RDNA = [
    (0xD4000060, 16, 1024, SOURCES),  # VOP3
    (0xCC004060, 16, 256, [*SOURCES, *(each | 3 << 27 for each in SOURCES)]),  # VOP3P
    (0xF4000402, 13, 64, [0xF8000040]),  # SMEM
    *((first, 14, 256, [8, 0x04000008]) for first in (0xEC00007C, 0xED000004, 0xEE000004)),
    (0xC4000004, 14, 256, [0x40801008]),  # VBUFFER
]


def llvm_mc(text, arch, option):
    command = ["llvm-mc-22", f"-triple={llvm.TRIPLE}", f"-mcpu={arch}", option]
    return subprocess.run(command, input=text.encode(), capture_output=True)


def instructions(arch):
    """A few of each opcode: whatever llvm-mc disassembles and then assembles again."""
    formats = FORMATS + (FORMATS_OF_GFX9 if arch.startswith("gfx9") else FORMATS_OF_RDNA)
    encodings = [
        list(struct.pack("<3I", first | opcode << shift, second, 8))
        for first, shift, count, seconds in formats
        for opcode in range(count)
        for second in seconds
    ]
    printed = llvm_mc("\n".join(map(str, encodings)), arch, "--disassemble").stdout.decode()
    lines = sorted({line.strip() for line in printed.splitlines() if re.match(r"\s*\w", line)})
    errors = llvm_mc("\n".join(lines), arch, "-filetype=null").stderr
    refused = {int(number) - 1 for number in re.findall(rb"<stdin>:(\d+):\d+: error", errors)}
    kept = (line for number, line in enumerate(lines) if number not in refused)
    return [line for line in kept if not library_assembler.gap(line, arch)]


def encodings(lines, object_file):
    code = next(each for each in object_file.sections if each.name == ".text").content
    return {line: code[32 * at : 32 * at + 32].hex() for at, line in enumerate(lines)}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llvm-mc-22"), reason="needs LLVM 22's llvm-mc")
@pytest.mark.parametrize("arch", CHIPS)
def test_every_opcode_is_encoded_as_by_llvm_mc(arch):
    lines = instructions(arch)
    assert len({line.split()[0] for line in lines}) > 900
    text = "".join(f"{line}\n.p2align 5, 0\n" for line in lines)
    output, messages = library_assembler.in_worker(text, arch, [])
    assert not messages
    ours = library_assembler.finished(output)
    theirs = read_object_file(llvm_mc(text, arch, "-filetype=obj").stdout)
    assert (ours.identity, ours.flags) == (theirs.identity, theirs.flags)
    assert encodings(lines, ours) == encodings(lines, theirs)
