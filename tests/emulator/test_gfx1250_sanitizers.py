"""Each of gfx1250's checks reports a mutant of a kernel that it passes."""

import numpy as np
import pytest
from support import assembly
from support.machine_ir import needs_llvm

from rocroller import emulator, toolchain
from rocroller.errors import Error
from rocroller.toolchain.disassembler import disassemble_with_objdump

EXPERT = "s_setreg_imm32_b32 hwreg(26, 0, 2), 2"
REPLAY = "s_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1"
BARRIER = "s_barrier_signal -1; s_barrier_wait -1"
LOAD, STORE = "global_load_b32 v2, v1, s[10:11]", "global_store_b32 v1, v0, s[8:9]"
TO_LDS = "global_load_async_to_lds_b32 v1, v1, s[10:11]"
FROM_LDS = "global_store_async_from_lds_b32 v1, v1, s[8:9]"
FILL, READ = "ds_store_b32 v1, v0", "ds_load_b32 v2, v1"
READ_ACROSS = "v_xor_b32 v3, 128, v1; ds_load_b32 v2, v3"
BF16 = "v_wmma_f32_16x16x32_bf16 v[8:15], v[16:23], v[24:31], 0"
FP8 = "v_wmma_f32_16x16x64_fp8_fp8 v[8:15], v[16:23], v[24:31], 0"
INT8 = "v_wmma_i32_16x16x64_iu8 v[8:15], v[16:23], v[24:31], 0"
SCALED = "v_wmma_scale_f32_16x16x128_f8f6f4 v[32:39], v[40:55], v[40:55], 0, v0, v0"
OF_RESULT = "v_wmma_f32_16x16x32_bf16 v[32:39], v[8:15], v[24:31], 0"
TENSOR_LOAD, TENSOR_STORE = (
    f"tensor_{way}_lds s[12:15], s[16:23]" for way in ("load_to", "store_from")
)


def tensor(pointer):
    """A descriptor for the 32 dwords that are this wave's, in an array and in LDS."""
    words = [2 << 16, 32 << 16, 0, 32 << 16, 0, 0, 0, 0]
    return (
        "s_mov_b32 s12, 1; v_readfirstlane_b32 s13, v1; "
        f"s_add_co_u32 s14, s{pointer}, s13; s_add_co_ci_u32 s15, s{pointer + 1}, 0x80000000; "
    ) + "; ".join(f"s_mov_b32 s{at}, {word}" for at, word in enumerate(words, 16))


def nops(count):
    return "; ".join(["v_nop"] * count)


def buffer(records):
    """A descriptor of the first array, whose 45 bits of length start at bit 57."""
    return (
        f"s_mov_b32 s12, s8; s_or_b32 s13, s9, {records % 128 << 25}; "
        f"s_mov_b32 s14, {records >> 7}; s_mov_b32 s15, 0"
    )


CASES = {  # the finding, a kernel with a gap, what makes it faulty there, and what mends it
    "async load": ("wait", f"{TO_LDS}; {{}}; {READ}", "s_wait_loadcnt 0", "s_wait_asynccnt 0"),
    "async loads keep their order, stores another": (
        "wait",
        f"{FILL} offset:256; s_wait_dscnt 0; {TO_LDS}; {{}} offset:256; s_wait_asynccnt 1; {READ}",
        FROM_LDS,
        TO_LDS,
    ),
    "async load for another wave": (
        "lds-race",
        f"{TO_LDS}; {{}}; {BARRIER}; s_wait_asynccnt 0; {READ_ACROSS}",
        "",
        "s_wait_asynccnt 0",
    ),
    "async load over a read": ("wait", f"{READ}; {{}}; {TO_LDS}", "", "s_wait_dscnt 0"),
    "async store of a write": ("wait", f"{FILL}; {{}}; {FROM_LDS}", "", "s_wait_dscnt 0"),
    "write under an async store": (
        "wait",
        f"{FILL}; s_wait_dscnt 0; {FROM_LDS}; {{}}; {FILL}",
        "s_wait_storecnt 0",
        "s_wait_asynccnt 0",
    ),
    "async store of unwritten LDS": ("undefined", f"{{}}; s_wait_dscnt 0; {FROM_LDS}", "", FILL),
    "tensor load": (
        "wait",
        f"{tensor(10)}; {TENSOR_LOAD}; {{}}; {READ}",
        "s_wait_asynccnt 0",
        "s_wait_tensorcnt 0",
    ),
    "tensor load for another wave": (
        "lds-race",
        f"{tensor(10)}; {TENSOR_LOAD}; s_wait_tensorcnt 0; {{}}; {READ_ACROSS}",
        "s_barrier_signal -3; s_barrier_wait -3",
        BARRIER,
    ),
    "write under another wave's tensor store": (
        "lds-race",
        f"{tensor(8)}; {FILL}; s_wait_dscnt 0; {BARRIER}; {TENSOR_STORE}; {{}}; {BARRIER}; "
        "v_xor_b32 v3, 128, v1; ds_store_b32 v3, v0",
        "",
        "s_wait_tensorcnt 0",
    ),
    "tensor load past LDS": (
        "bounds",
        f"{tensor(10)}; s_add_co_u32 s13, s13, {{}}; {TENSOR_LOAD}",
        260,
        256,
    ),
    "tensor load past its array": (
        "bounds",
        f"{tensor(10)}; s_add_nc_u64 s[14:15], s[14:15], {{}}; {TENSOR_LOAD}",
        3844,
        3840,
    ),
    "unwritten tensor descriptor": (
        "undefined",
        f"{tensor(10)}; s_and_b32 s13, s13, {{}}; {TENSOR_LOAD}",
        "s30",
        -1,
    ),
    "LDS address that masks": (
        "bounds",
        "v_mov_b32 v3, {}; ds_store_b32 v3, v0",
        327680,
        0x7FFFFFFF,
    ),
    "buffer length": (
        "bounds",
        "{}; buffer_store_b32 v0, v1, s[12:15], null offen offset:4000",
        buffer(4100),
        buffer(4096),
    ),
    "buffer type": (
        "bounds",
        f"{buffer(4096)}; s_mov_b32 s15, {{}}; buffer_load_b32 v2, v1, s[12:15], null offen",
        1 << 30,
        0,
    ),
    "bank past the allocation": ("register", "s_set_vgpr_msb {}; v_mov_b32 v2, v0", 0x80, 0x40),
    "load in another bank": (
        "wait",
        f"s_set_vgpr_msb 0x40; {LOAD}; s_set_vgpr_msb {{}}; v_mov_b32 v3, v2",
        1,
        0,
    ),
    "WMMA's result": ("hazard", f"{BF16}; {{}}; v_mov_b32 v2, v8", f"{nops(3)}; s_nop 7", nops(4)),
    "fast WMMA's result": ("hazard", f"{FP8}; {{}}; v_mov_b32 v8, 0", "", nops(1)),
    "slow WMMA's source": ("hazard", f"{INT8}; {{}}; v_mov_b32 v24, 0", nops(7), nops(8)),
    "WMMA of a WMMA": ("hazard", f"{BF16}; {{}}; {OF_RESULT}", nops(4), nops(5)),
    "transcendental's result": ("hazard", "v_exp_f32 v2, v0; {}; v_mov_b32 v3, v2", "", nops(1)),
    "transcendental's source": ("hazard", "v_exp_f32 v2, v0; {}; v_mov_b32 v0, 0", "", nops(1)),
    "replayed address": ("hazard", f"{REPLAY}; {LOAD}; {{}}; v_mov_b32 v1, 0", "", "s_wait_xcnt 0"),
    "replay that a load's wait ends": (
        "hazard",
        f"{REPLAY}; {STORE}; {LOAD}; {{}}; v_mov_b32 v0, 0",
        "s_wait_dscnt 0",
        "s_wait_loadcnt 0",
    ),
    "replayed scalar load": (
        "hazard",
        f"{REPLAY}; s_load_b32 s12, s[10:11], 0; s_wait_xcnt {{}}; s_mov_b32 s10, 0",
        1,
        0,
    ),
    "replay is off": ("hazard", f"{{}}; {STORE}; s_mov_b32 exec_lo, 1", REPLAY, ""),
    "expert: result": (
        "hazard",
        f"{EXPERT}; v_mov_b32 v0, 1; v_mov_b32 v2, 1; s_wait_alu depctr_va_vdst({{}}); {STORE}",
        2,
        1,
    ),
    "expert: pipes overtake": (
        "hazard",
        f"{EXPERT}; v_exp_f32 v0, 1.0; {{}}; s_wait_alu depctr_va_vdst(1); {FILL}",
        "v_mov_b32 v2, 1",
        "v_exp_f32 v2, 1.0",
    ),
    "expert: only a register's last result counts": (
        "hazard",
        f"{EXPERT}; v_mov_b32 v0, 1; v_exp_f32 {{}}, 1.0; v_exp_f32 v3, 1.0; "
        f"s_wait_alu depctr_va_vdst(1); {FILL}",
        "v2",
        "v0",
    ),
    "expert: the rest of a result still counts": (
        "hazard",
        f"{EXPERT}; v_mov_b64 v[2:3], 1; v_exp_f32 v2, 1.0; v_exp_f32 v4, 1.0; "
        "s_wait_alu depctr_va_vdst(1); ds_store_b32 v1, {}",
        "v3",
        "v2",
    ),
    "expert: a scaled WMMA counts twice": (
        "hazard",
        f"{EXPERT}; {BF16}; {SCALED}; s_wait_alu depctr_va_vdst({{}}); ds_store_b32 v1, v8",
        3,
        2,
    ),
    "expert: source": (
        "hazard",
        f"{EXPERT}; {FILL}; {{}}; v_mov_b32 v0, 0",
        "s_wait_loadcnt 0",
        "s_wait_alu depctr_vm_vsrc(0)",
    ),
    "expert mode is off": ("hazard", f"{{}}; {FILL}; v_mov_b32 v0, 0", EXPERT, ""),
}


@pytest.mark.parametrize("name", CASES)
def test_mutant(name):
    kind, body, faulty, mended = CASES[name]
    found = [
        assembly.kinds(body.format(gap), "gfx1250", lds=512, vgprs=512) for gap in (faulty, mended)
    ]
    assert found == [{kind}, set()]


def test_a_register_keeps_its_bank_across_a_branch_and_in_a_finding():
    body = f"s_set_vgpr_msb 0xc0; {LOAD}; s_set_vgpr_msb 0x0c; s_branch on; on: "
    body += "global_store_b32 v1, v2, s[8:9]"
    report, stored = assembly.run(body, "gfx1250", vgprs=1024)
    assert (stored[:64] == np.arange(64)).all()
    assert [finding.message.split()[1] for finding in report.findings] == ["v770"]


def test_a_scaled_offset_is_signed():
    body = "v_sub_nc_u32 v3, 0, v0; global_store_b32 v3, v0, s[8:9] offset:252 scale_offset"
    report, stored = assembly.run(body, "gfx1250")
    assert not report.findings
    assert (stored[:64] == np.arange(64)[::-1]).all()


@pytest.mark.parametrize(
    ("arch", "cluster", "message"),
    [("gfx1250", 3, "no multiple"), ("gfx1250", (4, 8), "1 to 16"), ("gfx1201", 2, "1 to 1 ")],
)
def test_a_cluster_must_fit(arch, cluster, message):
    with pytest.raises(Error, match=message):
        assembly.run("", arch, grid=(4, 8), options={"cluster": cluster})


LONG = [
    "tensor_load_to_lds s[0:3], s[4:11]",
    "tensor_store_from_lds s[0:3], s[4:11], s[12:15], s[16:19] th:TH_STORE_NT scope:SCOPE_DEV nv",
    "v_mov_b32_e32 v0, 0xd0310000",  # its literal looks like a tensor load
    SCALED.replace(
        "v0, v0", "s1, 1.0 matrix_a_scale:MATRIX_SCALE_ROW1 matrix_b_reuse neg_lo:[0,0,1]"
    ),
    "v_wmma_scale16_f32_32x16x128_f4 v[0:15], v[16:31], v[32:39], v[0:15], v[40:41], v[42:43] "
    "matrix_b_scale:MATRIX_SCALE_ROW1 matrix_a_scale_fmt:MATRIX_SCALE_FMT_E5M3 "
    "matrix_b_scale_fmt:MATRIX_SCALE_FMT_E5M3 matrix_a_reuse",
    "s_set_vgpr_msb 64",
    "v_mov_b32_e32 v0, v1",
]


@pytest.mark.parametrize(
    "disassemble", [toolchain.disassemble, pytest.param(disassemble_with_objdump, marks=needs_llvm)]
)
def test_long_instructions_come_back_as_they_were_written(disassemble):
    code_object = emulator.assemble(assembly.source("; ".join(LONG), "gfx1250"), "gfx1250")
    listing = disassemble(toolchain.read_code_object(code_object))
    assert [each.text for each in listing[3 : 3 + len(LONG)]] == LONG
