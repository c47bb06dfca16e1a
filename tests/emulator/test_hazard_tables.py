"""The emulator's wait states against those that LLVM's hazard recogniser inserts.

Every producer is followed by every consumer, in LLVM's machine IR. llc prints each pair with the
no-ops that it needs, and the emulator is asked about the same text with the no-ops taken out.
"""

import itertools
import re
import shutil
import subprocess

import pytest

from rocroller.emulator.isa.chips import CHIPS
from rocroller.emulator.isa.operations import operation
from rocroller.emulator.sanitizers import hazards

CDNA = ("gfx908", "gfx90a", "gfx942", "gfx950")
EXEC = "implicit $exec"
FLOAT = f"implicit $mode, {EXEC}"


def registers(file, first, count):
    return "$" + "_".join(f"{file}gpr{first + index}" for index in range(count))


def v(first, count=1):
    return registers("v", first, count)


def s(first, count=1):
    return registers("s", first, count)


# Opcode, registers of A and B, registers of D, and chips.
MATRIX = [
    ("F32_4X4X1F32", 1, 4, CDNA),
    ("F32_16X16X4F32", 1, 4, CDNA),
    ("F32_32X32X2F32", 1, 16, CDNA),
    ("F32_4X4X4F16", 2, 4, CDNA),
    ("F32_16X16X4F16", 2, 16, CDNA),
    ("F32_16X16X16F16", 2, 4, CDNA),
    ("F32_32X32X8F16", 2, 16, CDNA),
    ("F64_4X4X4F64", 2, 2, CDNA[1:]),
    ("F64_16X16X4F64", 2, 8, CDNA[1:]),
    ("I32_16X16X32I8", 2, 4, CDNA[2:]),
    ("F32_32X32X16_FP8_FP8", 2, 16, CDNA[2:]),
    ("F32_16X16X8XF32", 2, 4, ("gfx942",)),
    ("F32_16X16X32_F16", 4, 4, ("gfx950",)),
    ("F32_32X32X16_BF16", 4, 16, ("gfx950",)),
    ("F32_16X16X128_F8F6F4_f8_f8", 8, 4, ("gfx950",)),
    ("F32_16X16X128_F8F6F4_f4_f4", 4, 4, ("gfx950",)),
    ("F32_32X32X64_F8F6F4_f8_f8", 8, 16, ("gfx950",)),
    ("F32_32X32X64_F8F6F4_f4_f4", 4, 16, ("gfx950",)),
]


def matrix_instructions(arch, places):
    file, form = ("a", "") if arch == "gfx908" else ("v", "_vgprcd")
    for (opcode, inputs, outputs, chips), (d, a, c) in itertools.product(MATRIX, places):
        if arch in chips:
            fields = "4, 4" if "_f4" in opcode else "0, 0" if "_f8" in opcode else "0, 0, 0"
            yield (
                f"{registers(file, d, outputs)} = V_MFMA_{opcode}{form}_e64 "
                f"{registers(file if a == 0 else 'v', a, inputs)}, {v(110, inputs)}, "
                f"{registers(file, c, outputs)}, {fields}, {FLOAT}"
            )


# Opcode, registers of A (B has twice as many), registers of D, and chips.
SPARSE = [
    ("F32_16X16X32_F16", 2, 4, CDNA[2:]),
    ("I32_32X32X32_I8", 2, 16, CDNA[2:]),
    ("F32_16X16X128_FP8_FP8", 4, 4, ("gfx950",)),
    ("F32_32X32X32_F16", 4, 16, ("gfx950",)),
]


def sparse_instructions(arch):
    """v0 as D, as A and as the indices."""
    places = [(0, 100, 90), (64, 0, 90), (64, 100, 0)]
    for (opcode, inputs, outputs, chips), (d, a, index) in itertools.product(SPARSE, places):
        if arch in chips:
            yield (
                f"{v(d, outputs)} = V_SMFMAC_{opcode}_e64 {v(a, inputs)}, {v(110, 2 * inputs)}, "
                f"{v(index)}, 0, 0, {v(d, outputs)}, {FLOAT}"
            )


def plain_instructions(arch):
    """All of them use v0, s0, VCC, EXEC or M0, so that most pairs depend on each other."""
    yield f"{v(0)} = V_MOV_B32_e32 {v(90)}, {EXEC}"
    yield f"{v(91)} = V_MOV_B32_e32 {v(0)}, {EXEC}"
    yield f"{v(91)} = V_MOV_B32_e32 {s(0)}, {EXEC}"
    yield f"{v(0)} = V_EXP_F32_e32 {v(0)}, {FLOAT}"
    yield f"{s(0)} = V_READFIRSTLANE_B32 {v(0)}, {EXEC}"
    yield f"{s(9)} = V_READLANE_B32 {v(90)}, {s(0)}"
    yield f"V_CMP_EQ_U32_e32 {v(0)}, {v(90)}, implicit-def $vcc, {EXEC}"
    yield f"V_CMPX_EQ_U32_e32 {v(90)}, {v(90)}, implicit-def $vcc, implicit-def $exec, {EXEC}"
    yield f"{v(91)} = V_CNDMASK_B32_e32 {v(90)}, {v(90)}, implicit $vcc, {EXEC}"
    yield (
        f"{v(91)} = V_DIV_FMAS_F32_e64 0, {v(90)}, 0, {v(90)}, 0, {v(90)}, 0, 0, "
        f"implicit $vcc, {FLOAT}"
    )
    yield f"{v(91)} = V_MOV_B32_dpp {v(91)}, {v(0)}, 1, 15, 15, 0, {EXEC}"
    yield f"{v(0)} = V_MOV_B32_sdwa 0, {v(90)}, 0, 5, 0, 6, {EXEC}"
    if arch != "gfx908":
        yield f"{v(0)} = V_MAD_U16_gfx9_e64 8, {v(90)}, 0, {v(90)}, 0, {v(90)}, 0, 0, {EXEC}"
    yield f"{v(0)} = V_DOT4C_I32_I8_e32 {v(90)}, {v(90)}, {v(0)}, {EXEC}"
    yield "$m0 = S_MOV_B32 0"
    yield f"{s(0)} = S_MOV_B32 {s(0)}"
    yield f"{v(0)} = BUFFER_LOAD_DWORD_OFFEN {v(90)}, {s(0, 4)}, 0, 0, 0, 0, {EXEC}"
    yield f"GLOBAL_LOAD_LDS_DWORD {v(90, 2)}, 0, 0, implicit $exec, implicit $m0"
    for offset in ("0", s(8)):
        yield f"BUFFER_STORE_DWORDX4_OFFEN {v(0, 4)}, {v(90)}, {s(4, 4)}, {offset}, 0, 0, 0, {EXEC}"
    yield f"GLOBAL_STORE_DWORDX4_SADDR {v(90)}, {v(0, 4)}, {s(0, 2)}, 0, 0, {EXEC}"
    yield f"DS_WRITE_B32_gfx9 {v(90)}, {v(0)}, 0, 0, {EXEC}"
    yield f"{v(0)} = DS_READ_B32_gfx9 {v(90)}, 0, 0, {EXEC}"
    yield f"$agpr0 = V_ACCVGPR_WRITE_B32_e64 {v(0)}, {EXEC}"
    yield f"{v(0)} = V_ACCVGPR_READ_B32_e64 $agpr0, {EXEC}"
    if arch == "gfx950":
        yield f"{v(0)}, {v(1)} = V_PERMLANE32_SWAP_B32_e32 {v(0)}, {v(1)}, {EXEC}"


def padded_by_llvm(arch, pairs):
    """Each pair as assembly, and the wait states that LLVM puts between the two."""
    functions = "".join(
        f"---\nname: f{index}\nbody: |\n  bb.0:\n    {first}\n    {second}\n...\n"
        for index, (first, second) in enumerate(pairs)
    )
    command = ["llc-22", "-mtriple=amdgcn", f"-mcpu={arch}", "-mattr=-xnack", "-x=mir"]
    command += ["-start-before=post-RA-hazard-rec", "-o", "-"]
    done = subprocess.run(command, input=functions, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    for body in re.findall(r"^; %bb.0:\n(.*?)^\.Lfunc_end", done.stdout, re.M | re.S):
        first, *nops, second = (line.strip() for line in body.splitlines())
        yield first, second, sum(int(nop.split()[1]) + 1 for nop in nops)


def is_stricter_on_purpose(first, second):
    """LLVM 22 lets two different opcodes share an accumulator with no wait, which was a bug."""
    one, other = first.split(), second.split()
    addend = other[1:2] if "smfmac" in other[0] else other[4:5]
    return "mfma" in one[0] and one[0] != other[0] and one[1][:-1] in [a.strip(",") for a in addend]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llc-22"), reason="needs LLVM 22's llc")
@pytest.mark.parametrize("arch", CDNA)
def test_wait_states_equal_llvms(arch):
    producers = [
        *plain_instructions(arch),
        *matrix_instructions(arch, [(0, 100, 32), (32, 100, 0)]),
    ]
    uses = [(64, 0, 64), (64, 100, 0), (64, 100, 2)]  # as A, as C, and as part of C
    consumers = [*plain_instructions(arch), *matrix_instructions(arch, uses)]
    sparse = list(sparse_instructions(arch))
    pairs = list(itertools.product(producers + sparse, consumers + sparse))
    chip, differences, checked = CHIPS[arch], [], 0
    for first, second, expected in padded_by_llvm(arch, pairs):
        found, _ = hazards.find([(0, operation(first, chip)), (8, operation(second, chip))], chip)
        needed = max((hazard.missing for hazard in found), default=0)
        if needed != expected and not (needed > expected and is_stricter_on_purpose(first, second)):
            differences.append(f"{first} | {second}: {needed}, LLVM {expected}")
        checked += 1
    assert checked == len(pairs)
    assert not differences, "\n".join(differences)
