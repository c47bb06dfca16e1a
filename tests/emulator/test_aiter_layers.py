"""AITER's attention, paged attention and experts. docs/emulator.md explains their findings."""

from functools import partial

import numpy as np
import pytest
from support import foreign_aiter, foreign_aiter_layers

from rocroller import emulator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not foreign_aiter.find("gfx9*"), reason="set ROCROLLER_AITER_DIR to hsa/"),
]

PLAIN, CAUSAL = (partial(foreign_aiter_layers.attention, is_causal=each) for each in (False, True))
INT8_EXPERTS = partial(foreign_aiter_layers.experts, element=np.int8)
# A kind of finding, and how the two mnemonics start: that of the instruction, then the other's.
MASK = "hazard", "v_cndmask", "v_cmp"
SCORES = "hazard", "v_", "v_mfma"
SWAPS = "hazard", "v_permlane16_swap", "v_permlane32_swap"
NEXT_TILE = "lds-race", "", "buffer_load"
KERNELS = {  # the launch, the error allowed, and the findings
    "gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_rtna": (PLAIN, 0.003, [MASK, SCORES]),
    "gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_causal_rtna": (CAUSAL, 0.01, [MASK, SCORES]),
    "gfx950/fmha_v3_fwd/fwd_hd128_bf16": (PLAIN, 0.003, [SWAPS]),
    "gfx950/fmha_v3_fwd/fwd_hd128_bf16_causal": (CAUSAL, 0.01, [MASK, SWAPS, NEXT_TILE]),
}
for arch in ("gfx942", "gfx950"):
    KERNELS[f"{arch}/pa/pa_bf16_noquant_gqa8_1tg_4w"] = (
        foreign_aiter_layers.paged_attention,
        0.004,
        [MASK, ("wait", "v_mov_b32_dpp", "buffer_load")],
    )
    KERNELS[f"{arch}/fmoe/silu/fmoe_bf16_noquantBf16_g1u0_vs_atm_inlv_silu_1tg_32x512"] = (
        foreign_aiter_layers.experts,
        0.02,
        [MASK, ("wait", "v_mfma", "buffer_load"), ("lds-race", "ds_read", "ds_write")],
    )
    KERNELS[f"{arch}/fmoe/silu/fmoe_bf16_pertokenInt8_g1u0_vs_atm_opt_silu_1tg_32x512"] = (
        INT8_EXPERTS,
        0.1,  # it rounds the hidden layer to int8
        [MASK, ("hazard", "v_mul_f32_dpp", "v_pk_mul"), ("wait", "global_atomic", "ds_read")],
    )


def assert_explained(report, explanations):
    def explanation(finding):
        for kind, own, other in explanations:
            texts = finding.instruction.text, finding.other.text if finding.other else ""
            if kind == finding.kind and texts[0].startswith(own) and texts[1].startswith(other):
                return kind, own, other
        return str(finding)

    assert set(map(explanation, report.findings)) == set(explanations)


@pytest.mark.parametrize("name", KERNELS)
def test_layer_equals_numpy(name):
    launch, allowed, explanations = KERNELS[name]
    if not (paths := foreign_aiter.find(f"{name}.co")):
        pytest.skip("this copy of AITER lacks it")
    report, got, expected = launch(paths[0].read_bytes())
    np.testing.assert_allclose(got.astype(float), expected, atol=allowed, rtol=0)
    assert_explained(report, explanations)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_three_splits_into_bf16(arch):
    (path,) = foreign_aiter.find(f"{arch}/bf16gemm/bf16gemm_fp32bf16_tn_48x64_splitk_clean.co")
    report, got, expected = foreign_aiter.run_gemm(path, out=foreign_aiter.BF16, slices=3)
    np.testing.assert_allclose(got.astype(float), expected, atol=4)  # each part rounds, up to 512
    assert_explained(report, [MASK])


def test_every_instruction_is_known():
    """One file in twenty. `rocroller check --instructions` does them all."""
    paths = foreign_aiter.find("gfx9*/**/*.co")[::20]
    assert [path for path in paths if emulator.unknown_instructions(path.read_bytes())] == []
