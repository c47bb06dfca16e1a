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
LISTINGS = {
    "a tensor load": "v_mov_b32 v0, 0; PAD; tensor_load_to_lds s[0:3], s[4:11]",
    "a clause stays whole": f"v_mov_b32 v0, 0; PAD; PAD; s_clause 0x1; {COPY}; {COPY}",
    "in the copy's own block": f"v_mov_b32 v0, 0; .LBB0_1:; PAD; {COPY}; s_branch on; PAD; {COPY}",
    "a pair": f"{EXP}; PAD; s_nop 0; v_dual_mov_b32 v2, 0 :: v_dual_mov_b32 v1, 0",
    "a swap": f"{EXP}; PAD; v_permlane16_swap_b32_e32 v2, v1",
    "a range": f"{EXP}; PAD; v_dual_add_f64 v[0:1], 0, v[4:5] :: v_dual_mov_b32 v3, 0",
    "a branch": f"{EXP}; PAD; s_cbranch_scc1 .LBB0_1; v_mov_b32 v2, 0",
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
