"""Checkpoints' layers multiplied on the emulator, and faults that other libraries have shipped."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from support import checkpoints as packed
from support.checkpoints import E4M3

import rocroller as rr

CT = "compressed-tensors"
CHIPS = [
    "gfx942",
    pytest.param("gfx950", marks=pytest.mark.slow),
    pytest.param("gfx1201", marks=pytest.mark.slow),
]
SAMPLES = {
    "awq": packed.awq,
    "gptq reordered": partial(packed.gptq, reordered=True),
    "gptq symmetric": partial(packed.gptq, (24, 192), group=128, symmetric=True),
    "gptq one group": partial(packed.gptq, group=128),
    "gptq_v2 8 bits": partial(packed.gptq, bits=8, version=2),
    "fp8 blocks": packed.fp8,
    "fp8 exponents": packed.fp8_with_exponents,
    "fp8 tensor": partial(packed.fp8, (24, 160), (24, 160), "weight_scale", ()),
    "fp8 rows": partial(packed.fp8, (24, 160), (1, 160), "weight_scale"),
    "mxfp4": packed.mxfp4,
    "nvfp4": packed.nvfp4,
    "nvfp4 experts": partial(packed.nvfp4, (2, 24, 128), CT),
    "ct int4": partial(packed.pack_quantized, reordered=True),
    "ct int4 ragged rows": partial(packed.pack_quantized, (20, 100), group=100, symmetric=True),
    "ct int8": packed.int_quantized,
    "ct int8 groups": partial(packed.int_quantized, group=32, symmetric=False),
}


@pytest.fixture(autouse=True)
def _on_the_emulator():
    with rr.settings.override(emulate=True):
        yield


def product(x, tensors, format, chip):
    weights = rr.from_checkpoint(tensors, format, chip)
    return rr.matmul(x, weights.mT, out_dtype=rr.f32, arch=chip)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_layer_multiplies_as_its_matrix(name, chip):
    tensors, format, matrix = SAMPLES[name]()
    x = np.random.default_rng(0).integers(-3, 4, (5, matrix.shape[-1])).astype(np.float16)
    weights = matrix.astype(np.float16).astype(np.float64).mT
    error = product(x, tensors, format, chip) - x @ weights
    assert (abs(error) <= 1e-6 * (abs(x) @ abs(weights))).all()


@pytest.mark.parametrize("chip", CHIPS)
def test_the_last_block_of_scales_may_be_partial(chip):
    scales = np.array([[3, 4], [5, 6]], np.float32)
    tensors = {"weight": np.ones((192, 192), E4M3), "weight_scale_inv": scales}
    x = rr.scaled(np.ones((3, 192), E4M3), np.array([[1, 2]] * 3, np.float32), block=(1, 128))
    result = product(rr.convert_fp8(x, chip)[0], tensors, "fp8", chip)
    assert (result[:, :128] == 896).all() and (result[:, 128:] == 1408).all()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("format", "stored_zero", "expected"), [("awq", 0, 576), ("gptq", 7, 64), ("gptq_v2", 8, 64)]
)
def test_each_format_has_its_own_zero_point(format, stored_zero, expected, chip):
    parts = np.full((8, 128), 9), np.full((8, 1), stored_zero), np.full((8, 1), 0.5, np.float16)
    tensors = packed.awq_tensors(*parts) if format == "awq" else packed.gptq_tensors(*parts, 4)
    assert (product(np.ones((1, 128), np.float16), tensors, format, chip) == expected).all()


@pytest.mark.parametrize("chip", CHIPS)
def test_nvfp4s_global_scale_multiplies_for_one_maker_and_divides_for_the_other(chip):
    ones, scales = np.full((8, 16), 0x22, np.uint8), {"weight_scale": np.full((8, 2), 1.5, E4M3)}
    layers = {
        "nvfp4": {"weight": ones, "weight_scale_2": np.float32(0.25)},
        CT: {"weight_packed": ones, "weight_global_scale": np.array([4], np.float32)},
    }
    for format, tensors in layers.items():
        assert (product(np.ones((1, 32), np.float16), tensors | scales, format, chip) == 12).all()


@pytest.mark.parametrize("chip", CHIPS)
def test_gpt_oss_experts_keep_their_gate_and_up_rows_interleaved(chip):
    names = ("gate_up_proj_blocks", "gate_up_proj_scales")
    tensors, format, matrix = packed.mxfp4((2, 16, 2880), names)
    assert tensors[names[0]].shape == (2, 16, 90, 16)
    x = np.random.default_rng(0).integers(-1, 2, (3, 2880)).astype(ml_dtypes.bfloat16)
    expert = rr.from_checkpoint(tensors, format)[1]
    result = rr.matmul(x, expert.T, out_dtype=rr.f32, arch=chip)
    np.testing.assert_array_equal(result, x.astype(np.float32) @ matrix[1].T)
