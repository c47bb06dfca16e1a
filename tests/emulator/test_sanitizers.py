"""Each sanitizer on a kernel with one fault, and on the same kernel with the fault mended."""

import numpy as np
import pytest
from support.assembly import kinds, run

from rocroller.errors import Error

STORE = "global_store_dword v1, v2, s[8:9]"
LOAD = "global_load_dword v2, v1, s[10:11]"
BUFFER = "s_mov_b64 s[12:13], s[10:11]; s_mov_b32 s14, 256; s_mov_b32 s15, 0x20000"
NEIGHBOUR = "v_xor_b32 v3, 256, v1"  # the same lane of the other wave
MFMA = "v_mfma_f32_16x16x16_f16 v[4:7], v[8:9], v[8:9], 0"
TWO_WAVES = {"block": 128, "lds": 512}
RDNA4 = {"arch": "gfx1201", "lds": 256}


def case(name, kind, body, faulty, mended, **options):
    return pytest.param(kind, body, faulty, mended, options, id=name)


# fmt: off
CASES = [
    case("used before its wait", "wait", f"{LOAD}; {{}}; {STORE}", "", "s_waitcnt vmcnt(0)"),
    case("count too high", "wait",
         f"{LOAD}; global_load_dword v3, v1, s[10:11]; s_waitcnt vmcnt({{}}); {STORE}", 2, 1),
    case("overwritten before its wait", "wait",
         f"{LOAD}; {{}}; v_mov_b32 v2, 0", "", "s_waitcnt vmcnt(0)"),
    case("overwritten from another counter", "wait",
         f"{LOAD}; {{}}", "ds_read_b32 v2, v1", LOAD, lds=256),
    case("scalar loads out of order", "wait",
         "s_load_dword s12, s[10:11], 0; s_load_dword s13, s[10:11], 4; s_waitcnt lgkmcnt({});"
         "v_mov_b32 v2, s12", 1, 0),
    case("scalar load among LDS reads", "wait",
         "ds_read_b32 v2, v1; {}; s_waitcnt lgkmcnt(1); v_mov_b32 v3, v2",
         "s_load_dword s12, s[10:11], 0", "ds_read_b32 v4, v1", lds=256),
    case("split counters", "wait",
         "ds_load_b32 v2, v1; s_wait_{} 0; v_mov_b32 v3, v2", "loadcnt", "dscnt", **RDNA4),
    case("own load to LDS", "wait",
         f"{BUFFER}; s_mov_b32 m0, 0; buffer_load_dword v1, s[12:15], 0 offen lds; {{}};"
         "ds_read_b32 v2, v1", "", "s_waitcnt vmcnt(0)", lds=256),
    case("no barrier", "lds-race",
         f"{NEIGHBOUR}; ds_write_b32 v1, v0; s_waitcnt lgkmcnt(0); {{}}; ds_read_b32 v2, v3",
         "", "s_barrier", **TWO_WAVES),
    case("barrier before the read has finished", "lds-race",
         f"{NEIGHBOUR}; ds_read_b32 v2, v3; {{}}; s_barrier; ds_write_b32 v1, v0",
         "", "s_waitcnt lgkmcnt(0)", **TWO_WAVES),
    case("barrier before a load to LDS has landed", "lds-race",
         f"{BUFFER}; {NEIGHBOUR}; v_readfirstlane_b32 s16, v1; s_mov_b32 m0, s16;"
         "buffer_load_dword v1, s[12:15], 0 offen lds; {}; s_barrier; ds_read_b32 v2, v3",
         "s_waitcnt lgkmcnt(0)", "s_waitcnt vmcnt(0)", **TWO_WAVES),
    case("waves on different paths", "lds-race",
         "v_and_b32 v3, 255, v1; v_readfirstlane_b32 s16, v0; s_cmp_eq_u32 s16, 0;"
         "s_cbranch_scc1 first; {0}; ds_read_b32 v2, v3; s_endpgm;"
         "first: ds_write_b32 v3, v0; s_waitcnt lgkmcnt(0); {0}", "", "s_barrier", **TWO_WAVES),
    case("two values in one place", "lds-race",
         "v_and_b32 v3, 255, v1; ds_write_b32 v3, {}", "v0", "v3", **TWO_WAVES),
    case("between signal and wait", "lds-race",
         "v_xor_b32 v3, 128, v1; {0[0]}; {0[1]}; s_barrier_wait -1; ds_load_b32 v2, v3",
         ("s_barrier_signal -1", "ds_store_b32 v1, v0; s_wait_dscnt 0"),
         ("ds_store_b32 v1, v0; s_wait_dscnt 0", "s_barrier_signal -1"), **RDNA4),
    case("matrix result", "hazard", f"{MFMA}; s_nop {{}}; v_mov_b32 v2, v4", 5, 6),
    case("another opcode on the accumulator", "hazard",
         f"{MFMA}; v_mfma_f32_16x16x16_{{}} v[4:7], v[8:9], v[8:9], v[4:7]", "bf16", "f16"),
    case("C overwritten while it is read", "hazard",
         "v_mfma_f32_16x16x16_f16 v[12:15], v[8:9], v[8:9], v[16:19]; {}; v_mov_b32 v16, 0",
         "s_nop 0", MFMA),
    case("across a back edge", "hazard",
         f"s_mov_b32 s12, 0; again: v_mov_b32 v2, v4; s_add_u32 s12, s12, 1; s_cmp_lt_u32 s12, 2;"
         f"{MFMA}; s_nop {{}}; s_cbranch_scc1 again", 4, 5),
    case("vector result as a buffer's offset", "hazard",
         f"{BUFFER}; v_readfirstlane_b32 s16, v1; s_nop {{}};"
         "buffer_load_dword v2, v1, s[12:15], s16 offen", 3, 4),
    case("m0", "hazard",
         "s_mov_b32 m0, 0; {}; global_load_lds_dword v1, s[10:11]", "", "s_nop 0", lds=256),
    case("WMMA result as a factor", "hazard",
         "v_wmma_f16_16x16x16_f16 v[4:7], v[8:11], v[8:11], 0; {};"
         "v_wmma_f16_16x16x16_f16 v[12:15], v[4:7], v[8:11], 0", "s_nop 0", "v_nop", **RDNA4),
    case("scalar that a vector instruction has read", "hazard",
         "v_mov_b32 v2, s8; s_mov_b32 s8, 1; {}; v_mov_b32 v2, s8",
         "", "s_wait_alu depctr_sa_sdst(0)", **RDNA4),
    case("transcendental result", "hazard",
         "v_rcp_f32 v2, v0; {}; v_mov_b32 v3, v2", "", "s_waitcnt_depctr 0xfff", arch="gfx1100"),
    case("past an array", "bounds", f"{LOAD} offset:{{}}", 3841, 3840),
    case("before an array", "bounds", f"{LOAD} offset:{{}}", -1, 0),
    case("past LDS", "bounds", "ds_write_b32 v1, v0 offset:{}", 4, 0, lds=256),
    case("range check of soffset", "bounds",
         f"{BUFFER}; buffer_load_dword v2, v1, s[12:15], {{}}", "4 offen", "0 offen offset:4"),
    case("buffer with no format", "bounds",
         f"{BUFFER}; s_mov_b32 s15, {{}}; buffer_load_dword v2, v1, s[12:15], 0 offen", 0, 0x20000),
    case("carry dropped from an address", "bounds",
         "s_add_u32 s10, s10, 3000; {}; " + LOAD, "", "s_addc_u32 s11, s11, 0"),
    case("vector register", "register", "v_mov_b32 v{}, 0", 64, 63),
    case("one register under two names", "register",
         "v_mov_b32 v50, 0; v_accvgpr_write_b32 a{}, 0", 2, 3),
    case("a carry read as a constant", "hazard",
         "v_add_co_u32 v2, s[12:13], 1, v0; {}",
         "v_add_u32 v3, s12, v0", "v_addc_co_u32 v3, vcc, 0, v0, s[12:13]"),
    case("accumulation register", "register", "v_accvgpr_write_b32 a{}, 0", 16, 15),
    case("scalar register", "register", "s_mov_b32 s{}, 0", 60, 31),
    case("never written, stored", "undefined", f"v_and_b32 v2, {{}}, v9; {STORE}", 1, 0),
    case("never written, times zero", "undefined",
         f"v_cmp_lt_u32 vcc, 99, v0; s_nop 1; {{}}; {STORE}",
         "v_mul_f32 v2, 0, v9", "v_cndmask_b32 v2, 0, v9, vcc"),
    case("never written in some lanes", "undefined",
         f"s_mov_b32 exec_hi, 0; v_mov_b32 v2, 1; s_mov_b32 exec_hi, {{}}; {STORE}", 1, 0),
    case("never written, in LDS", "undefined",
         f"ds_write_b16 v1, v0; ds_read_{{}} v2, v1; s_waitcnt lgkmcnt(0); {STORE}",
         "b32", "u16", lds=256),
    case("never written, through LDS", "undefined",
         f"ds_write_b32 v1, {{}}; ds_read_b32 v2, v1; s_waitcnt lgkmcnt(0); {STORE}",
         "v9", "v0", lds=256),
    case("never written, in an address", "undefined",
         "v_and_b32 v3, 4, {}; global_load_dword v2, v3, s[10:11]", "v9", "v0"),
    case("never written, in a branch", "undefined",
         "s_cmp_eq_u32 {}, 0; s_cbranch_scc1 end; end:", "s20", "s2"),
    case("waves that have parted store alike", "lds-race",
         "v_cmp_eq_u32 vcc, 0, v0; s_cbranch_vccz on; s_nop 0; on: v_and_b32 v3, 252, v1;"
         "ds_write_b32 v3, {}", "v0", "v3", **TWO_WAVES),
    case("a plain load before an atomic", "global-race",
         "global_load_dword v3, v1, s[8:9]; s_waitcnt vmcnt(0); v_add_u32 v2, 1, v3;"
         "global_atomic_{}, s[8:9] sc0", "swap v4, v1, v2", "cmpswap v4, v1, v[2:3]", grid=3),
    case("a plain load beside a compare-and-swap", "global-race",
         "global_load_dword v3, v1, s[8:9] offset:{}; s_waitcnt vmcnt(0); v_mov_b32 v2, 1;"
         "global_atomic_cmpswap v1, v[2:3], s[8:9]", 4, 0, grid=3),
    case("all waves load what the first updates", "global-race",
         "v_and_b32 v3, 252, v1; global_load_dword v2, v3, s[8:9]; s_waitcnt vmcnt(0); {};"
         f"v_cmpx_gt_u32 vcc, 64, v0; s_nop 4; {STORE}",
         "global_store_dword v1, v2, s[10:11]", "", block=128),
    case("a skipped load is not counted", "wait",
         f"{LOAD}; s_setvskip {{}}, 0; global_load_dword v3, v1, s[10:11]; s_setvskip 0, 0;"
         f"s_waitcnt vmcnt(1); {STORE}", 1, 0),
    case("the clock is read as memory is", "wait",
         "s_memtime s[12:13]; {}; v_mov_b32 v2, s12", "", "s_waitcnt lgkmcnt(0)"),
    case("two workgroups store", "global-race",
         f"v_mov_b32 v2, 0; v_lshl_add_u32 v1, s2, {{}}, v1; {STORE}", 7, 8, grid=2),
    case("reads what another workgroup will store", "global-race",
         "v_lshl_add_u32 v1, s2, 8, v1; global_load_dword v2, v1, s[8:9] offset:{};"
         f"s_waitcnt vmcnt(0); {STORE}", 4, 0, grid=2),
    case("reads another wave's store", "global-race",
         f"{NEIGHBOUR}; global_store_dword v1, v0, s[8:9]; s_waitcnt vmcnt(0); {{}};"
         "global_load_dword v2, v3, s[8:9]", "", "s_barrier", block=128),
    case("stores in a later batch", "global-race",
         f"s_and_b32 s2, s2, {{}}; v_mov_b32 v2, 0; v_lshl_add_u32 v1, s2, 2, v1; {STORE}",
         127, 255, grid=129, block=1),
]
# fmt: on


@pytest.mark.parametrize(("kind", "body", "faulty", "mended", "options"), CASES)
def test_fault_is_found_and_its_mend_is_clean(kind, body, faulty, mended, options):
    assert kinds(body.format(faulty), **options) == {kind}
    assert kinds(body.format(mended), **options) == set()


def test_finding_names_the_instruction_the_wave_and_the_other_party():
    body = f"{NEIGHBOUR}; ds_write_b32 v1, v0; ds_read_b32 v2, v3"
    (finding,) = run(body, **TWO_WAVES)[0].findings
    assert (finding.instruction.text, finding.other.text) == (
        "ds_read_b32 v2, v3",
        "ds_write_b32 v1, v0",
    )
    assert "in wave 0 of workgroup (0, 0, 0): reads LDS byte 256, which wave 1 writes" in str(
        finding
    )


# Each workgroup stores a row and counts itself in. The last to arrive reads the first row.
HAND_OVER = """
    v_lshl_add_u32 v3, s2, 8, v1; global_store_dword v3, v0, s[8:9] {store}; {release}
    s_mov_b64 exec, 1; v_mov_b32 v4, 1; global_atomic_add v5, v1, v4, s[10:11] {returning}
    s_waitcnt vmcnt(0); v_readfirstlane_b32 s12, v5; s_mov_b64 exec, -1
    s_cmp_eq_u32 s12, 1; s_cbranch_scc0 end; {acquire}; global_load_dword v2, v1, s[8:9] {load}
    end:
"""
WAIT, WRITE_BACK = "s_waitcnt vmcnt(0)", "buffer_wbl2 sc1; s_waitcnt vmcnt(0)"


@pytest.mark.parametrize(
    ("arch", "store", "release", "acquire", "load", "complaint"),
    [
        ("gfx942", "", WRITE_BACK, "buffer_inv sc1", "", None),
        ("gfx942", "sc1", WAIT, "", "sc1", None),
        ("gfx942", "sc1", "", "", "sc1", "no wait and flag"),
        ("gfx942", "", "buffer_wbl2 sc1", "buffer_inv sc1", "", "no wait and flag"),
        ("gfx942", "", WAIT, "buffer_inv sc1", "", "another XCD's L2"),
        ("gfx942", "", WRITE_BACK, "", "", "stale"),
        ("gfx942", "", WRITE_BACK, "buffer_inv sc0", "", "stale"),
        ("gfx90a", "", WAIT, "buffer_wbinvl1_vol", "", None),
        ("gfx90a", "", WAIT, "", "glc", None),
        ("gfx90a", "", WAIT, "", "", "stale"),
    ],
)
def test_hand_over_between_workgroups(arch, store, release, acquire, load, complaint):
    returning = "sc0" if arch == "gfx942" else "glc"
    body = HAND_OVER.format(
        store=store, release=release, acquire=acquire, load=load, returning=returning
    )
    report, _ = run(body, arch, grid=2)
    assert [complaint in finding.message for finding in report.findings] == [True] * bool(complaint)


# Workgroup 0 waits for the last one's flag.
SPIN = """
    s_mov_b64 exec, 1; s_cmp_eq_u32 s2, {setter}; s_cbranch_scc1 set; s_cmp_eq_u32 s2, 0
    s_cbranch_scc0 end; poll: global_load_dword v2, v1, s[8:9] {bypass}; s_waitcnt vmcnt(0)
    v_cmp_eq_u32 vcc, 0, v2; s_cbranch_vccnz poll; s_endpgm
    set: v_mov_b32 v2, 1; global_store_dword v1, v2, s[8:9] sc1; end:
"""


def test_spin_on_a_workgroup_that_has_not_started():
    assert kinds(SPIN.format(setter=299, bypass="sc1"), grid=300) == set()
    assert kinds(SPIN.format(setter=299, bypass=""), grid=300) == {"global-race"}


def test_deadlock_is_an_error():
    with pytest.raises(Error, match=r"deadlock: wave 0 of workgroup \(0, 0, 0\) spins"):
        run(SPIN.format(setter=9, bypass="sc1"), grid=2)


@pytest.mark.parametrize(
    "inside", ["", "s_barrier", f"{LOAD}; s_waitcnt vmcnt(0); v_xor_b32 v1, 4, v0"]
)
def test_endless_loop_is_an_error(inside):
    body = f"s_mov_b32 s12, 0; again: s_add_u32 s12, s12, 1; {inside}; s_branch again"
    with pytest.raises(Error, match="endless loop"):
        run(body, options={"patience": 1000})


def test_loop_that_cycles_through_memory_is_an_error():
    body = f"again: {LOAD}; s_waitcnt vmcnt(0); v_xor_b32 v1, 4, v1; s_branch again"
    with pytest.raises(Error, match="endless loop"):
        run(body, block=1, args=[None, np.zeros(2, np.uint32)], options={"patience": 1000})


@pytest.mark.parametrize(
    ("arch", "access", "stride", "lost"),
    [
        ("gfx942", "ds_read_b32 v2, v3", 4, 0),
        ("gfx942", "ds_read_b32 v2, v3", 0, 0),  # a broadcast
        ("gfx942", "ds_read_b32 v2, v3", 8, 2),
        ("gfx942", "ds_read_b32 v2, v3", 128, 62),
        ("gfx942", "ds_read_b128 v[4:7], v3", 16, 0),
        ("gfx942", "ds_read_b128 v[4:7], v3", 128, 56),
        ("gfx950", "ds_read_b128 v[4:7], v3", 128, 28),  # twice the banks, half the groups
        ("gfx950", "ds_write_b128 v3, v[4:7]", 128, 56),
    ],
)
def test_bank_conflicts(arch, access, stride, lost):
    report, _ = run(f"v_mul_u32_u24 v3, {stride}, v0; {access}", arch, lds=8192)
    assert [each.extra_cycles for each in report.bank_conflicts] == [lost] * bool(lost)


def test_sanitizers_can_be_turned_off():
    report, out = run(f"{LOAD}; {STORE}", options={"sanitize": False})
    assert not report.findings and (out[:64] == np.arange(64)).all()
    assert (report.bytes_loaded, report.bytes_stored) == (16 + 256, 256)
