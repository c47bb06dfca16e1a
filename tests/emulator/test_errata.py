"""Each hardware bug is reported on a chip that has it, and LLVM lists none that we pass over."""

import re
from pathlib import Path

import pytest
from support import assembly
from support.machine_ir import needs_llvm, tool

from rocroller import emulator
from rocroller.emulator.isa.chips import CHIPS
from rocroller.emulator.isa.errata import ERRATA

LOAD = "global_load_dword v2, v1, s[10:11]"
SCRATCH = {"directives": ["private_segment_fixed_size 64"]}
NOPS = "; ".join(["s_nop 0"] * 62)


def case(name, arch, body, faulty, mended, **options):
    return pytest.param(name, arch, body, faulty, mended, options, id=name)


# fmt: off
CASES = [
    case("cvt-fp8-vop1-bug", "gfx942", "v_cvt_f32_fp8{}",
         " v2, v0", "_sdwa v2, v0 src0_sel:BYTE_0"),
    # The assembler refuses this one, so here are the words of an MFMA whose C is 0, or a[0:3].
    case("mfma-inline-literal-bug", "gfx908", ".long 0xd3c50000, {}", 0x02020100, 0x04020100),
    case("no-back-off-barrier", "gfx908", f"{LOAD}; {{}}; s_barrier", "", "s_waitcnt vmcnt(0)"),
    case("shift64-high-reg-bug", "gfx90a", "v_lshlrev_b64 v[2:3], v{}, v[0:1]", 47, 39),
    case("negative-scratch-offset-bug", "gfx942",
         "s_mov_b32 s12, 8; scratch_store_dword off, v0, s12 offset:{}", -4, 4, **SCRATCH),
    case("negative-unaligned-scratch-offset-bug", "gfx1012",
         "v_mov_b32 v2, 9; scratch_store_dword v2, v0, off offset:{}", -1, -4, **SCRATCH),
    case("flat-scratch-svs-swizzle-bug", "gfx1151",
         "v_mov_b32 v2, 2; s_mov_b32 s12, {}; scratch_store_b8 v2, v0, s12", 2, 1, **SCRATCH),
    case("flat-segment-offset-bug", "gfx1012",
         "v_mov_b32 v2, s10; v_mov_b32 v3, s11; flat_load_dword v4, v[2:3] offset:{}", 4, 0),
    case("inst-fwd-prefetch-bug", "gfx1012", "{} 1", "s_inst_prefetch", "s_nop"),
    # Given a label, the assembler mends the distance itself.
    case("offset-3f-bug", "gfx1012", f"s_branch {{}}; {NOPS}; s_nop 0; far:", 63, "far"),
    case("lds-misaligned-bug", "gfx1012",
         "v_lshlrev_b32 v4, 4, v0; ds_write_b64 v4, v[0:1] offset:{}", 4, 8, lds=1024),
    case("lds-branch-vmem-war-hazard", "gfx1012",
         f"ds_write_b32 v1, v0; s_branch on; on: {{}}; {LOAD}",
         "", "s_waitcnt_vscnt null, 0", lds=256),
    case("lds-branch-vmem-war-hazard", "gfx1012",
         f"{LOAD}; s_branch on; on: {{}}; ds_write_b32 v1, v0", "", "buffer_gl0_inv", lds=256),
    case("smem-to-vector-write-hazard", "gfx1012",
         "s_load_dword s12, s[10:11], 0; {}; v_readfirstlane_b32 s10, v0",
         "s_nop 0", "s_mov_b32 null, 0"),
    case("vmem-to-scalar-write-hazard", "gfx1012",
         f"{LOAD}; {{}}; s_mov_b32 s10, 0", "s_nop 0", "s_waitcnt_depctr 0xffe3"),
    case("vcmpx-exec-war-hazard", "gfx1012",
         "s_mov_b32 s12, exec_lo; {}; v_cmpx_eq_u32 0, v0", "", "s_waitcnt_depctr 0xfffe"),
    case("vcmpx-permlane-hazard", "gfx1201",
         "v_cmpx_eq_u32 v0, v0; {}; v_permlane16_b32 v1, v0, 0, 0", "v_nop", "v_mov_b32 v0, v0"),
    case("fp-atomic-to-denorm-mode-hazard", "gfx1030",
         "global_atomic_fmax v1, v0, s[8:9]; s_nop {}; s_denorm_mode 0", 1, 2),
    case("max-hard-clause-length-63", "gfx1030", "s_clause {}", 63, 62),
    case("max-hard-clause-length-32", "gfx1201", "s_clause {}", 32, 31),
    case("mad-intra-fwd-bug", "gfx1100", "v_mad_u64_u32 v[{}], null, v0, v1, 0", "1:2", "2:3"),
    case("valu-trans-use-hazard", "gfx1100",
         "v_rcp_f32 v2, v0; {}; v_mov_b32 v3, v2", "", "s_waitcnt_depctr 0xfff"),
    case("valu-read-sgpr-hazard", "gfx1201",
         "v_mov_b32 v2, s8; s_mov_b32 s8, 1; {}; v_mov_b32 v2, s8", "", "s_wait_alu 0xfffe"),
    case("valu-read-sgpr-hazard", "gfx1201",
         "v_mov_b32 v2, s8; v_cmp_eq_u32 s8, v0, v2; s_mov_b32 s12, {}; v_mov_b32 v2, s8", 0, "s0"),
    case("valu-read-sgpr-hazard", "gfx1201",
         "s_mov_b32 vcc_lo, 0; v_mov_b32 v2, vcc_lo; v_cmp_eq_u32 vcc_lo, v0, v2; s_mov_b32 {}, 0;"
         " s_wait_alu 0xfffe; v_mov_b32 v2, vcc_lo", "s12", "vcc_hi"),
]
# fmt: on


def findings(body, arch, **options):
    return [str(finding) for finding in assembly.run(body, arch, **options)[0].findings]


@pytest.mark.parametrize(("name", "arch", "body", "faulty", "mended", "options"), CASES)
def test_a_bug_is_reported_until_it_is_avoided(name, arch, body, faulty, mended, options):
    (finding,) = findings(body.format(faulty), arch, **options)
    assert f"({name} of {arch})" in finding
    assert not findings(body.format(mended), arch, **options)


def test_a_chip_without_the_bug_has_no_finding():
    assert not findings("v_cvt_f32_fp8 v2, v0", "gfx950")
    assert not findings(f"{LOAD}; s_barrier", "gfx90a")


def test_too_few_scalar_registers_at_the_start():
    text = assembly.source("", "gfx1100").replace("user_sgpr_count 15", "user_sgpr_count 14")
    code_object = emulator.assemble(text, "gfx1100")
    (finding,) = emulator.run(code_object, 1, 32, [None, None]).findings
    assert finding.kind == "erratum" and "user-sgpr-init16-bug" in finding.message


def test_loads_to_one_register_are_unordered_only_on_gfx12():
    assert assembly.kinds(f"{LOAD}; {LOAD}", "gfx1201") == {"wait"}
    assert not assembly.kinds(f"{LOAD}; {LOAD}", "gfx1100")


def test_every_reported_bug_has_a_test_and_is_in_the_manual():
    own_tests = {"user-sgpr-init16-bug", "no-vmem-write-vgpr-in-order"}
    assert {each.id for each in CASES} | own_tests == set(ERRATA) <= documented()


def documented():
    manual = (Path(__file__).parents[2] / "docs" / "emulator.md").read_text()
    return set(re.findall(r"`([\w-]+)`", manual.partition("## Hardware bugs")[2]))


def llvms_features():
    """The chips of each feature. LLVM inlines a function only if the caller has its features."""
    listing = tool("sh", "-c", "llc-22 -mtriple=amdgcn -mattr=help 2>&1", feed="")
    features = dict(re.findall(r"^  (\S+) +- (.*)", listing.partition("features")[2], re.M))
    module = "".join(
        f'define void @"{chip} {name}"() "target-cpu"="{chip}" "target-features"="+{name}" '
        f'{{ ret void }}\ndefine void @"to {chip} {name}"() "target-cpu"="{chip}" '
        f'{{ call void @"{chip} {name}"()\nret void }}\n'
        for name in features
        for chip in CHIPS
        if name in ERRATA or f"no-{name}" in ERRATA or is_a_bug(name, features[name])
    )
    left = tool("opt-22", "-mtriple=amdgcn-amd-amdhsa", "-passes=inline", "-S", feed=module)
    asked = set(re.findall(r'call void @"(\w+) (\S+)"', module))
    found = {name: set() for _, name in asked}
    for chip, name in asked - set(re.findall(r'call void @"(\w+) (\S+)"', left)):
        found[name].add(chip)
    return found


def is_a_bug(name, description):
    # The inliner ignores sgpr-init-bug, which only gfx8 has. The other says that a hazard is gone.
    if name in ("sgpr-init-bug", "no-data-dep-hazard"):
        return False
    words = r"\bbug\b|hazard|requires|required|must|fixup|unreliable|potentially"
    return bool(re.search(words, f"{name} {description}", re.I))


@needs_llvm
def test_llvms_bugs_are_accounted_for_on_the_same_chips():
    features = llvms_features()
    assert features["cvt-fp8-vop1-bug"] == {"gfx942"}
    features["max-hard-clause-length-32"] -= features["max-hard-clause-length-63"]  # LLVM's choice
    features["back-off-barrier"].add("gfx1250")  # it has only split barriers, which need not
    known = {name.removeprefix("no-") for name in documented()}
    assert not {name for name, chips in features.items() if chips} - known
    for name, chips in features.items():
        for ours, expected in ((name, chips), (f"no-{name}", set(CHIPS) - chips)):
            if ours in ERRATA:
                assert {chip for chip in CHIPS if ours in CHIPS[chip].errata} == expected, ours
