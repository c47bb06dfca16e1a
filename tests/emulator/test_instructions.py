"""Instructions that plain C does not reach, against values worked out from AMD's manuals."""

import ml_dtypes
import numpy as np
import pytest
from support import assembly

LANE = np.arange(64)
ALL = "row_mask:0xf bank_mask:0xf"
IN_LDS = "ds_write_b32 v1, v0; "

# fmt: off
CASES = [
    ("v_mov_b32_dpp v2, v0 quad_perm:[1,0,3,2] " + ALL, LANE ^ 1),
    ("v_mov_b32_dpp v2, v0 row_shr:1 " + ALL, np.where(LANE % 16, LANE - 1, 99)),
    (f"v_mov_b32_dpp v2, v0 row_shl:2 {ALL} bound_ctrl:1", np.where(LANE % 16 < 14, LANE + 2, 0)),
    ("v_add_u32_dpp v2, v0, v0 row_bcast:31 row_mask:0xc", np.where(LANE > 31, LANE + 31, 99)),
    ("v_mov_b32 v3, v0; s_nop 1; v_permlane32_swap_b32 v2, v3", np.where(LANE > 31, LANE - 32, 99)),
    ("v_mov_b32 v3, v0; s_nop 1; v_permlane16_swap_b32 v3, v2", np.where(LANE & 16, 99, LANE + 16)),
    ("ds_bpermute_b32 v2, v1, v0 offset:12", (LANE + 3) % 64),
    ("ds_permute_b32 v2, v1, v0 offset:12", (LANE - 3) % 64),
    ("ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,16)", LANE ^ 16),
    ('ds_swizzle_b32 v2, v0 offset:swizzle(BITMASK_PERM,"01pip")', LANE & 39 ^ 10),
    ("v_readlane_b32 s12, v1, 5; s_nop 1; v_writelane_b32 v2, s12, 7", np.where(LANE == 7, 20, 99)),
    ("v_mbcnt_lo_u32_b32 v2, -1, 0; v_mbcnt_hi_u32_b32 v2, -1, v2", LANE),
    ("v_bitop3_b32 v2, v0, v1, v2 bitop3:0x6c", (LANE & 99) ^ 4 * LANE),
    ("v_lshlrev_b32 v2, 26, v0; v_prng_b32 v2, v2", (LANE << 27) % 2**32 ^ 197 * (LANE > 31)),
    ("v_mov_b32_sdwa v2, v0 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE", LANE << 16 | 99),
    ("v_mov_b32_sdwa v2, sext(v1) src0_sel:BYTE_0", (4 * LANE).astype("i1").astype("u4")),
    ("s_mov_b32 s12, 0x0d0c0004; v_perm_b32 v2, v0, v2, s12", 0xFF006300 | LANE),
    ("v_alignbit_b32 v2, v0, v2, 4", (LANE << 28) % 2**32 | 6),
    ("v_dot4_i32_i8 v2, v1, -1, v2; s_nop 2", (99 - (4 * LANE).astype("i1").astype(int)) % 2**32),
    ("v_lshlrev_b32 v3, 8, v0; v_cvt_scalef32_pk_f16_fp4 v2, v3, 2.0 op_sel:[1,0,0]; s_nop 0;"
     "v_cvt_scalef32_pk_fp4_f16 v2, v2, 2.0 op_sel:[0,0,0,1]; s_nop 0; v_bfe_u32 v2, v2, 16, 8",
     LANE),
    (IN_LDS + "ds_add_rtn_u32 v3, v1, v2; ds_read_b32 v2, v1", LANE + 99),
    (IN_LDS + "ds_read_u16_d16_hi v2, v1", LANE << 16),  # with ECC the low half is lost
    (IN_LDS + "v_mov_b32 v3, 0; ds_read2_b32 v[2:3], v3 offset0:5 offset1:9", 0 * LANE + 5),
    ("v_mov_b32 v3, 0; v_mov_b32 v4, 9; global_atomic_inc v2, v3, v4, s[10:11] sc0", LANE % 10),
    ("v_mov_b32 v4, 7; s_set_gpr_idx_on 2, gpr_idx(SRC0); v_mov_b32 v2, v2; s_set_gpr_idx_off",
     0 * LANE + 7),
    ("v_add_co_u32 v3, vcc, -9, v0; v_addc_co_u32 v2, vcc, 0, v2, vcc", 99 + (LANE > 8)),
    ("v_cvt_off_f32_i4 v2, v0", (((LANE & 15 ^ 8) - 8) / 16).astype("f4").view("u4")),
    ("v_cvt_f32_u32 v3, v0; v_mul_f32 v3, 4.5, v3; v_cvt_pk_u8_f32 v2, v3, 2, v2",
     np.rint(4.5 * LANE).clip(0, 255).astype(int) << 16 | 99),
    ("s_setvskip 6, 1; v_mov_b32 v2, 1; ds_read_b32 v2, v1; s_setvskip 6, 3; v_add_u32 v2, v0, v2",
     LANE + 99),
    ("s_memtime s[12:13]; s_nop 0; s_memtime s[14:15]; s_waitcnt lgkmcnt(0);"
     "s_sub_u32 s12, s14, s12; v_mov_b32 v2, s12", 0 * LANE + 8),
]
# fmt: on


def result(body, arch="gfx950", lanes=64, **options):
    store = "global_store_b32" if arch.startswith("gfx1") else "global_store_dword"
    text = f"v_mov_b32 v2, 99; s_nop 1; {body}; s_waitcnt 0; {store} v1, v2, s[8:9]"
    report, out = assembly.run(text, arch, block=lanes, lds=1024, **options)
    assert not report.findings, report.findings[0]
    return out[:lanes]


@pytest.mark.parametrize(("body", "expected"), CASES, ids=[body for body, _ in CASES])
def test_instruction(body, expected):
    assert result(body).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "v_dual_mov_b32 v2, v0 :: v_dual_add_nc_u32 v3, v2, v1; v_add_nc_u32 v2, v2, v3",
            5 * LANE + 99,
        ),
        ("s_mov_b32 s12, 0x76543210; v_permlanex16_b32 v2, v0, s12, 0xfedcba98", LANE ^ 16),
        ("s_mov_b32 m0, 1; v_movrels_b32 v2, v0", 4 * LANE),
        ("v_mov_b32_dpp v2, v0 dpp8:[7,6,5,4,3,2,1,0]", LANE ^ 7),
        ("v_add_nc_u16 v2.h, v0.l, v1.l", 5 * LANE << 16 | 99),
    ],
)
def test_rdna_instruction(body, expected):
    assert result(body, "gfx1100", 32).tolist() == expected[:32].tolist()


@pytest.mark.parametrize(("directive", "expected"), [(0, 0), (3, 99)])
def test_denormals_follow_the_descriptor(directive, expected):
    out = result("v_mul_f32 v2, 1.0, v2", directives=[f"float_denorm_mode_32 {directive}"])
    assert (out == expected).all()


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx942", ml_dtypes.float8_e4m3fnuz), ("gfx950", ml_dtypes.float8_e4m3fn)]
)
def test_fp8_conversions(arch, dtype):
    values = np.linspace(-600, 600, 64, dtype="f4")
    load = "global_load_dword v3, v1, s[10:11]; s_waitcnt 0;"

    def convert(body):
        return result(load + body, arch, args=[np.zeros(64, "u4"), values])

    back = "; s_nop 0; v_cvt_f32_fp8_sdwa v2, v2 src0_sel:BYTE_3"
    pack = "v_cvt_pk_fp8_f32 v2, 0, v3 op_sel:[0,0,1]" + back
    np.testing.assert_array_equal(convert(pack).view("f4"), values.astype(dtype).astype("f4"))
    limit = float(ml_dtypes.finfo(dtype).max)
    saturate = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1;"
    nearest = values.clip(-limit, limit).astype(dtype).astype("f4")
    np.testing.assert_array_equal(convert(saturate + pack).view("f4"), nearest)
    down, up = (
        convert(f"{saturate} v_cvt_sr_fp8_f32 v2, v3, {random} op_sel:[0,0,1,1]{back}").view("f4")
        for random in (0, -1)
    )
    inside = abs(values) < limit
    assert ((abs(down) < abs(values)) & (abs(values) < abs(up)))[inside].all()
    assert ((nearest == down) | (nearest == up)).all()


@pytest.mark.parametrize("bits", [4, 6, 8, 16])
def test_transposing_reads(bits):
    size = 12 if bits == 6 else 8
    count, last = 8 * size // bits, 3 + size // 4
    given = np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8)
    body = f"""
        v_lshlrev_b32 v1, 4, v0; global_load_dwordx4 v[4:7], v1, s[10:11]; s_waitcnt 0
        ds_write_b128 v1, v[4:7]; ds_read_b{8 * size}_tr_b{bits} v[4:{last}], v1; s_waitcnt 0
        global_store_dwordx4 v1, v[4:7], s[8:9]
    """
    _, out = assembly.run(body, "gfx950", args=[np.zeros_like(given), given], lds=1024)

    def element(data, lane, index):
        return int.from_bytes(data[lane].tobytes(), "little") >> bits * index & 2**bits - 1

    for lane, index in np.ndindex(64, count):
        source = lane & ~15 | index * (16 // count) + lane % 16 // count
        assert element(out, lane, index) == element(given, source, lane % count)


def test_workgroups_are_dealt_to_the_xcds_in_turn():
    body = "s_getreg_b32 s12, hwreg(HW_REG_XCC_ID, 0, 4); v_mov_b32 v2, s12; v_mov_b32 v1, s2;"
    report, out = assembly.run(f"{body} global_store_byte v1, v2, s[8:9]", grid=10, block=1)
    assert not report.findings and out.view("u1")[:10].tolist() == [*range(8), 0, 1]


def test_rdna_reads_its_clocks():
    body = "s_sendmsg_rtn_b64 s[12:13], sendmsg(MSG_RTN_GET_REALTIME); s_waitcnt lgkmcnt(0);"
    body += "s_getreg_b32 s14, hwreg(HW_REG_SHADER_CYCLES, 0, 20); s_sub_u32 s12, s14, s12;"
    assert (result(f"{body} v_mov_b32 v2, s12", "gfx1100", 32) == 8).all()
