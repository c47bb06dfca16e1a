"""The ROCDL back end fills the gaps that LLVM leaves too short on gfx1250."""

import ml_dtypes
import numpy as np
import pytest
from support.attention import random_problem

import rocroller as rr
from rocroller.amd.rocdl import compiler, hazards
from rocroller.target import lookup

needs_mlir = pytest.mark.skipif(not compiler.is_installed(), reason="needs the mlir extra")
COPY = "global_load_async_to_lds_b128 v1, v2, s[0:1]"
EXP = "v_exp_f32_e32 v0, v1"
WMMA = "v_wmma_f32_16x16x32_bf16 v[0:7], v[8:15], v[16:23], v[24:31]"
FP4_WMMA = (
    "v_wmma_scale_f32_16x16x128_f8f6f4 v[0:7] /*v[256:263]*/, v[8:15], v[16:23], 0, v24, s0 "
    "matrix_a_fmt:MATRIX_FMT_FP4 matrix_b_fmt:MATRIX_FMT_FP4"
)
THREE = "v_nop; v_mov_b32 v40, 0; v_mov_b32 v41, 0"
GAP = "PAD; PAD; PAD; PAD"
LISTINGS = {
    "a tensor load": f"{WMMA}; {THREE}; tensor_load_to_lds s[0:3], s[4:11]; PAD; v_mov_b32 v40, v7",
    "a clause stays whole": f"{WMMA}; {THREE}; s_clause 0x1; {COPY}; {COPY}; PAD; v_mov_b32 v8, 0",
    "a whole gap": f"{WMMA}; {THREE}; v_nop; {COPY}; v_mov_b32 v8, 0",
    "an overwritten C": f"{WMMA}; v_mov_b32 v40, v31; PAD; PAD; PAD; v_mov_b32 v31, 0",
    "several branches": (
        f"{WMMA}; s_cbranch_scc1 .LBB0_1; {THREE}; v_nop; .LBB0_1:; s_branch .LBB0_3; "
        f".LBB0_2:; v_mov_b32 v0, 0; .LBB0_3:; {GAP}; v_mov_b32 v0, 0"
    ),
    "a far branch back": (
        f".LBB0_1:; {GAP}; v_mov_b32 v0, 0; {WMMA}; s_add_pc_i64 .LBB0_1-.Lpost_addpc0"
    ),
    "another bank": f"{FP4_WMMA}; v_mov_b32 v0, 0; PAD; PAD; PAD; v_mov_b32 v0 /*v256*/, 0",
    "a pair": f"{EXP}; s_nop 0; PAD; v_dual_mov_b32 v2, 0 :: v_dual_mov_b32 v1, 0",
    "a swap": f"{EXP}; PAD; v_permlane16_swap_b32_e32 v2, v1",
    "a range": f"{EXP}; PAD; v_dual_add_f64 v[0:1], 0, v[4:5] :: v_dual_mov_b32 v3, 0",
    "a branch": f"{EXP}; s_cbranch_scc1 .LBB0_1; v_nop; .LBB0_1:; PAD; v_swap_b32 v2, v1",
    "other registers": f"{EXP}; v_dual_mov_b32 v2, 0 :: v_dual_mov_b32 v11, 0",
}


@pytest.mark.parametrize("name", LISTINGS)
def test_where_the_padding_goes(name):
    lines = [line if line.endswith(":") else f"\t{line}" for line in LISTINGS[name].split("; ")]
    bare = "\n".join(line for line in lines if line != "\tPAD")
    assert hazards.padded(bare, lookup("gfx1250")) == "\n".join(lines).replace("PAD", "v_nop")
    assert hazards.padded(bare, lookup("gfx1201")) == bare


@pytest.mark.slow
@needs_mlir
def test_a_tensor_load_after_a_wmma():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(22, 384)).astype(ml_dtypes.bfloat16)
    gate, up = (rr.quantize(rng.normal(size=(35, 384)), rr.u4, block=(1, 32)) for _ in range(2))

    def gated(x, gate, up):
        return rr.silu(x @ gate.T) * (x @ up.T)

    found, expected = (
        rr.compile(gated, x, gate, up, arch="gfx1250", backend=backend)(x, gate, up)
        for backend in ("rocdl", "asm")
    )
    np.testing.assert_allclose(np.float32(found), np.float32(expected), rtol=0.02, atol=0.02)


@pytest.mark.slow
@needs_mlir
def test_a_pair_after_a_transcendental():
    solution = rr.Solution(
        tile=(128, 128, 1),
        waves=(8, 1),
        stages=2,
        lds_prefetch=2,
        ping_pong=True,
        scheduler="Random",
        group_axis="n",
        group_size=1,
        xcds=8,
        persistent=True,
        workgroups=3,
    )
    random_problem(7022, 70).launch(solution, "gfx1250", "rocdl").run()


def paired(source, count):
    pair = f"v_dual_add_f64 v[0:1], v[2:3], v[62:63] :: v_dual_mov_b32 v63, v{source}"
    return f"\t{pair}\n\t.amdhsa_next_free_vgpr {count}\n    .vgpr_count:     {count}\n"


@pytest.mark.parametrize(
    ("source", "count", "needed"), [(63, 64, 65), (62, 64, 64), (47, 64, 64), (63, 70, 70)]
)
def test_no_pair_with_f64_reads_the_last_vgpr(source, count, needed):
    assert hazards.with_spare_vgpr(paired(source, count), 128) == paired(source, needed)


def test_a_kernel_with_no_vgpr_to_spare_is_refused():
    with pytest.raises(rr.Error, match="needs 129 registers"):
        hazards.with_spare_vgpr(paired(127, 128), 128)
