"""The assembler and the linker together give what clang and lld give."""

import io

import pytest
from elftools.elf.elffile import ELFFile
from support import assembly
from support.foreign_clang import clang, zig

from rocroller import toolchain
from rocroller.errors import Error
from rocroller.toolchain.chips import CHIPS

KERNEL = assembly.source("")
# Several kernels, calls, constants, variables of each kind, and addresses in data.
PROGRAM = """
#define PUBLIC __attribute__((visibility("default")))
__attribute__((address_space(4))) const int table[5] = {1, 2, 3, 4, 5};
GLOBAL int counter = 3, zeros[100];
PUBLIC GLOBAL int known = 4;
GLOBAL int* GLOBAL pointers[2] = {&counter, &known};
__attribute__((noinline)) int f(int x) { volatile int a[20]; a[x] = 1; return a[3] + table[x]; }
__attribute__((noinline)) PUBLIC int g(int x) { return f(x) + known; }
int (*GLOBAL functions[2])(int) = {f, g};
KERNEL direct(GLOBAL int* out) { out[ITEM] = g(out[1]) + zeros[ITEM] + *pointers[out[2]]; }
KERNEL indirect(GLOBAL f64* out) { out[ITEM] = functions[ITEM & 1](3) * 3.14159 + 1e300; }
KERNEL wide(GLOBAL u64* out) { out[ITEM] += 0x123456789abc; out[1] &= 0xffffffff80000000; }
"""
OPTIONS = ("-O0", "-g", "-ffunction-sections", "-fdata-sections", "-fcommon")
OPTIONS += ("-mcode-object-version=4", "-mcode-object-version=5")


def loaded(data):
    """All that a loader reads: the file up to its last segment, those sections' headers without
    their names' places, and the symbols."""
    elf = ELFFile(io.BytesIO(data))
    end = max(each["p_offset"] + each["p_filesz"] for each in elf.iter_segments())
    fields = ("sh_type", "sh_flags", "sh_addr", "sh_offset", "sh_size", "sh_link", "sh_addralign")
    headers = [(x.name, *map(x.header.get, fields)) for x in elf.iter_sections() if x["sh_addr"]]
    symbols = {
        (x.name, x["st_value"], x["st_size"], x["st_info"]["bind"])
        for x in elf.get_section_by_name(".symtab").iter_symbols()
        if not x.name.startswith(("_DYNAMIC", "amdgpu.max_num_"))
    }
    return data[:40], data[48:60], data[64:end], headers, symbols


@pytest.fixture
def check(tmp_path):
    def check(text, arch="gfx942"):
        compiled, linked = tmp_path / "k.o", tmp_path / "k.co"
        target = ("-triple", "amdgcn-amd-amdhsa", "-target-cpu", arch)
        zig("clang", "-cc1as", *target, "-filetype", "obj", "-o", compiled, "-", feed=text)
        zig("ld.lld", "-shared", "--no-undefined", "--threads=1", compiled, "-o", linked)
        assert loaded(toolchain.assemble(text, arch)) == loaded(linked.read_bytes())

    return check


def section(name):
    return ELFFile(io.BytesIO(toolchain.assemble(KERNEL, "gfx942"))).get_section_by_name(name)


@pytest.mark.parametrize("name", ["k", "kernel", "Zz_9" * 100])
def test_any_name(name, check):
    check(KERNEL.replace(" k\n", f" {name}\n").replace("k,", f"{name},").replace("k:", f"{name}:"))


@pytest.mark.parametrize("beyond", [-0x74, -0x70, -8, -4, 0, 4])
def test_code_that_ends_near_a_page(beyond, check):
    code = section(".text")
    words = (beyond - code["sh_addr"] - code["sh_size"]) % 4096 // 4
    check(KERNEL.replace("\n.rodata", f"\n.fill {words}, 4, 0\n.rodata"))


@pytest.mark.parametrize("beyond", [-64, 0, 64])
def test_a_descriptor_that_ends_near_a_page(beyond, check):
    size = 4096 + beyond - (section(".rodata")["sh_addr"] + 128)  # a note adds a segment
    note = f'.section .note,"a",@note\n.p2align 2\n.long 0, {size - 12}, 1\n.fill {size - 12}\n'
    check(KERNEL + note)


@pytest.mark.parametrize(
    "body",
    [
        '.pushsection .text.far,"ax"; far: s_nop 0; .popsection; s_branch far',
        '.pushsection .init_array,"aw"; .quad k; .popsection',
        '.pushsection .mine,"a"; .long k - .; .popsection',
        ".pushsection .bss; .p2align 14; large: .zero 100000; .popsection",
        ".irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12; .globl f\\n; f\\n: s_nop 0; .endr",
        ".amdhsa_code_object_version 2 + 3",
        "s_mov_b32 s0, lit(1)",
        ".byte 1",
    ],
)
def test_more_than_a_kernel(body, check):
    check(assembly.source(body))


@pytest.mark.slow
@pytest.mark.parametrize("arch", CHIPS)
def test_a_compiled_program(arch, check):
    option = OPTIONS[list(CHIPS).index(arch) % len(OPTIONS)]
    check(clang(PROGRAM, arch, "-O2", option, "-S", "-o", "-"), arch)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("s_mov_b32 s0, absent@rel32@lo", "undefined symbol: absent"),
        ("s_mov_b32 s0, k@abs32@lo", "the address of k is not known until it is loaded"),
        ('.pushsection .far,"ax"; .fill 40000, 4, 0; far: .popsection; s_branch far', "too far"),
    ],
)
def test_what_cannot_be_linked_is_an_error(body, complaint):
    with pytest.raises(Error, match=f"cannot link the kernel: .*{complaint}"):
        toolchain.assemble(assembly.source(body), "gfx942")
