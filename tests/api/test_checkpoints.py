"""`rr.from_checkpoint` against layers that were packed independently."""

import copy
import enum
import warnings
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support import checkpoints as packed
from support.checkpoints import E4M3

import rocroller as rr
from rocroller.api.checkpoints import repack

CT = "compressed-tensors"
EXPERTS = (3, 24, 128)
SAMPLES = {
    "awq": packed.awq,
    "awq symmetric": partial(packed.awq, symmetric=True),
    "awq groups of 96": partial(packed.awq, (8, 192), 96),
    "awq experts": partial(packed.awq, EXPERTS),
    "gptq": packed.gptq,
    "gptq symmetric": partial(packed.gptq, symmetric=True),
    "gptq one group": partial(packed.gptq, group=128),
    "gptq reordered": partial(packed.gptq, reordered=True),
    "gptq partial group": partial(packed.gptq, (24, 192), group=128, reordered=True),
    "gptq 8 bits": partial(packed.gptq, bits=8, reordered=True),
    "gptq 8 bits symmetric": partial(packed.gptq, bits=8, symmetric=True),
    "gptq experts": partial(packed.gptq, EXPERTS, symmetric=True, reordered=True),
    "gptq_v2": partial(packed.gptq, (20, 128), version=2),
    "gptq_v2 8 bits": partial(packed.gptq, bits=8, version=2),
    "fp8 blocks": packed.fp8,
    "fp8 one row of blocks": partial(packed.fp8, (24, 288)),
    "fp8 blocks of 64": partial(packed.fp8, (160, 288), (64, 64)),
    "fp8 experts": partial(packed.fp8, (2, 160, 160)),
    "fp8 exponent bytes": packed.fp8_with_exponents,
    "fp8 exponents": partial(packed.fp8_with_exponents, dtype=ml_dtypes.float8_e8m0fnu),
    "mxfp8": partial(packed.fp8_with_exponents, (24, 128), (1, 32)),
    "fp8 tensor": partial(packed.fp8, (24, 160), (24, 160), "weight_scale", ()),
    "fp8 rows": partial(packed.fp8, (24, 160), (1, 160), "weight_scale"),
    "fp8 flat rows": partial(packed.fp8, (32, 32), (1, 32), "weight_scale", (32,)),
    "fp8 each expert": partial(packed.fp8, EXPERTS, (24, 128), "weight_scale", (3,)),
    "fp8 experts' rows": partial(packed.fp8, EXPERTS, (1, 128), "weight_scale", (3, 24)),
    "fp8 ModelOpt blocks": partial(
        packed.fp8, (256, 256), (128, 128), "weight_scale", (2, 1, 2, 1)
    ),
    "mxfp4 gpt-oss": partial(packed.mxfp4, (2, 8, 2880), ("a.up_blocks", "a.up_scales")),
    "mxfp4 Quark": partial(packed.mxfp4, names=("weight", "weight_scale")),
    "nvfp4": packed.nvfp4,
    "nvfp4 experts": partial(packed.nvfp4, EXPERTS),
    "ct int4": packed.pack_quantized,
    "ct int4 symmetric": partial(packed.pack_quantized, symmetric=True),
    "ct int4 reordered": partial(packed.pack_quantized, reordered=True),
    "ct int4 ragged rows": partial(packed.pack_quantized, (20, 101), group=101),
    "ct int4 experts": partial(packed.pack_quantized, EXPERTS),
    "ct packed int8": partial(packed.pack_quantized, (22, 128), 8, reordered=True),
    "ct packed int8 symmetric": partial(packed.pack_quantized, (8, 126), 8, 126, True),
    "ct int8": packed.int_quantized,
    "ct int8 groups": partial(packed.int_quantized, group=32, symmetric=False, reordered=True),
    "ct fp8": partial(packed.fp8, name="weight_scale", format=CT),
    "ct nvfp4": partial(packed.nvfp4, format=CT),
    "ct nvfp4 experts": partial(packed.nvfp4, EXPERTS, CT),
    "ct mxfp4": partial(packed.mxfp4, names=("weight_packed", "weight_scale"), format=CT),
}


def check(sample, format=None, **options):
    weights = rr.from_checkpoint(sample.tensors, format or sample.format, **options)
    assert weights.shape == sample.matrix.shape
    np.testing.assert_array_equal(np.asarray(weights.dequantize()), sample.matrix)
    return weights


def changed(sample, **tensors):
    return sample._replace(tensors=sample.tensors | tensors)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_layer_means_its_matrix(name, library, monkeypatch):
    monkeypatch.setattr(repack, "_BYTES_AT_ONCE", 1000)
    sample = SAMPLES[name]()
    kind = np.ndarray
    if library == "torch":
        kind = pytest.importorskip("torch").Tensor
        sample = sample._replace(tensors=packed.in_torch(sample.tensors))
    assert isinstance(check(sample).data, kind)
    check(sample)  # the first call left the tensors as they were


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_a_layer_stays_on_its_gpu(name):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU that PyTorch can use")
    tensors, format, matrix = SAMPLES[name]()
    weights = rr.from_checkpoint({k: x.cuda() for k, x in packed.in_torch(tensors).items()}, format)
    assert weights.data.is_cuda and weights.scales.is_cuda
    np.testing.assert_array_equal(weights.dequantize().cpu().numpy(), matrix)


def test_symmetric_layers_lose_their_zeros_and_columns_in_order_their_order():
    for name in ("awq symmetric", "gptq symmetric", "ct int4 symmetric", "ct int8"):
        weights = check(SAMPLES[name]())
        assert weights.dtype in (rr.i4, rr.i8) and weights.zeros is None and weights.order is None


@pytest.mark.parametrize("name", ["awq", "gptq", "ct int4", "ct int8 groups"])
def test_neighbouring_rows_have_neighbouring_scales_and_zeros(name):
    weights = check(SAMPLES[name]())
    assert weights.data.flags.c_contiguous
    assert weights.scales.T.flags.c_contiguous and weights.zeros.strides[0] == 1


@pytest.mark.parametrize("name", ["fp8 blocks", "mxfp4 gpt-oss", "nvfp4", "ct int4", "ct int8"])
def test_what_needs_no_repacking_is_shared(name):
    sample = SAMPLES[name]()
    assert np.shares_memory(check(sample).data, next(iter(sample.tensors.values())))


def test_tensors_may_have_any_strides():
    for name in ("awq", "gptq reordered", "ct int4", "fp8 blocks"):
        sample = SAMPLES[name]()
        check(changed(sample, **{k: np.asfortranarray(x) for k, x in sample.tensors.items()}))


def test_a_modules_own_parameters_are_taken():
    torch = pytest.importorskip("torch")
    sample, layer = packed.awq(), torch.nn.Module()
    for name, tensor in packed.in_torch(sample.tensors).items():
        setattr(layer, name, torch.nn.Parameter(tensor, tensor.is_floating_point()))
    assert not check(sample._replace(tensors=dict(layer.named_parameters()))).scales.requires_grad


def test_prefixes_and_what_says_nothing_of_the_weights_are_passed_over():
    sample = packed.nvfp4()
    tensors = sample.tensors | {"bias": np.ones(24), "input_scale": 0.5, "g_idx": None}
    check(sample._replace(tensors={f"layers.0.up.{k}": x for k, x in tensors.items()}), " NVFP4")
    check(changed(sample, weight_scale_2=float(sample.tensors["weight_scale_2"])))
    check(changed(sample, weight_scale=sample.tensors["weight_scale"].view(np.uint8)))


def test_zero_points_that_are_not_packed():
    _, zeros, *_ = packed.grouped((20, 128), 4, 32, False, False)
    for dtype in (np.int8, np.float16):
        check(changed(packed.pack_quantized(), weight_zero_point=(zeros - 8).astype(dtype)))


def test_a_number_serves_as_a_scale_beside_tensors():
    pytest.importorskip("torch")
    sample = SAMPLES["fp8 tensor"]()
    scale = float(sample.tensors["weight_scale"])
    check(changed(sample, **packed.in_torch(sample.tensors) | {"weight_scale": scale}))


def test_gptqmodels_fp8_scales_divide():
    weight = np.ones((24, 32), E4M3)
    tensors = {"weight": weight, "weight_scale_inv": np.full(24, 4, np.float32)}
    config = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    check(packed.Sample(tensors, config, np.full(weight.shape, 0.25)))


def test_fp4_experts_in_an_fp8_model():
    sample = packed.mxfp4(names=("weight", "scale"), format="fp8")
    check(changed(sample, weight=sample.tensors["weight"].view(np.int8)))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_gptq_zero_that_wrapped_around_is_read_as_its_writer_meant(bits):
    codes, zeros, scales, g_idx, _ = packed.grouped((24, 128), bits, 32, False, False)
    zeros[[2, 3, 7, 9]] = 0
    matrix = (codes - zeros[:, g_idx]).astype(np.float32) * scales[:, g_idx]
    by_field = packed.gptq_tensors(codes, (zeros - 1) % 2**bits, scales, bits)
    with pytest.warns(UserWarning, match="wrapped around"):
        check(packed.Sample(by_field, "gptq", matrix))

    by_word = packed.gptq_tensors(codes, zeros, scales, bits)
    by_word["qzeros"] -= packed.words(np.ones(32 // bits), bits)
    config = {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    with warnings.catch_warnings(action="error"):
        check(packed.Sample(by_word, config, matrix))


@pytest.mark.parametrize("name", ["fp8 blocks", "fp8 exponent bytes", "fp8 tensor", "ct fp8"])
def test_fp8_is_converted_exactly_for_a_chip_with_its_own(name):
    sample = SAMPLES[name]()
    types = {arch: check(sample, arch=arch).dtype for arch in ("gfx942", "gfx950", "gfx90a", None)}
    assert types == {"gfx942": rr.fp8_fnuz, "gfx950": rr.fp8, "gfx90a": rr.fp8, None: rr.fp8}


def ct_config(top=None, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": CT, "format": "pack-quantized", "config_groups": groups} | (top or {})


def gptq_config(**fields):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32} | fields


def quark_config(dtype):
    return {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": dtype}}}


def transformed(location):
    transform = {"config_groups": {"u": {"apply": [{"location": location}]}}}
    return ct_config({"transform_config": transform}, group_size=32)


Method = enum.Enum("Method", {"AWQ": "awq"}, type=str)
CONFIGS = [
    ("awq", {"quant_method": "AWQ", "bits": 4, "group_size": 32, "version": "GEMM"}),
    ("awq", SimpleNamespace(to_dict=lambda: {"quant_method": Method.AWQ})),
    ("gptq", {"model_type": "llama", "quantization_config": gptq_config()}),
    ("gptq one group", gptq_config(group_size=-1, desc_act=True)),
    ("gptq_v2", gptq_config(checkpoint_format="gptq_v2")),
    ("gptq_v2", gptq_config(format="gptq_v2")),
    ("gptq 8 bits", gptq_config(dynamic={"+:.*up": {"bits": 8}, "-:.*gate": {}})),
    ("fp8 blocks", {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    ("fp8 tensor", {"quant_method": "fp8", "weight_block_size": None}),
    ("fp8 rows", {"quant_method": "fbgemm_fp8"}),
    ("fp8 rows", quark_config("fp8_e4m3")),
    ("mxfp4 Quark", quark_config("fp4")),
    ("mxfp4 gpt-oss", {"quant_method": "mxfp4", "modules_to_not_convert": []}),
    ("nvfp4", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}),
    ("fp8 tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}),
    ("ct int4", ct_config(group_size=32, symmetric=False)),
    ("ct int4", transformed("weight_input")),
    ("ct fp8", ct_config(num_bits=8, block_structure="128x128")),
    ("ct nvfp4", {"quant_method": CT, "config_groups": {"NVFP4": ["Linear"]}}),
]


@pytest.mark.parametrize(("name", "config"), CONFIGS)
def test_a_models_config_serves_as_the_format(name, config):
    before = copy.deepcopy(config)
    check(SAMPLES[name](), config)
    assert config == before


def test_the_config_settles_what_shapes_cannot():
    check(packed.fp8((192, 192), (96, 96)), {"quant_method": "fp8", "weight_block_size": [96, 96]})
    for group in (96, 128):
        sample = changed(packed.gptq((8, 192), group=group), g_idx=None)
        check(sample, gptq_config(group_size=group))
        with pytest.raises(rr.Error, match="does not follow from 2 scales along 192"):
            check(sample)
    check(changed(packed.pack_quantized(), weight_shape=None), ct_config(group_size=32))


ONES = np.ones(4, np.float32)
REFUSALS = [
    ("awq", {}, "bitsandbytes", "'bitsandbytes' is not supported; the nearest is 'nvfp4'"),
    ("awq", {}, "q4", "use one of fp8, "),
    ("awq", {}, 4, "give a name or"),
    ("awq", {}, {"bits": 4}, "no quant_method"),
    ("awq", {}, {"quant_method": "awq", "bits": "four"}, "malformed"),
    ("awq", {}, {"quant_method": "awq", "version": "GEMV"}, "'gemv' is not .* nearest is 'awq'"),
    ("awq", {}, {"quant_method": "awq", "group_size": 128}, "config's blocks of 128"),
    ("awq", {}, "gptq", "not in GPTQ's packing"),
    ("awq", {}, "fp8", "needs weight, .* try 'awq' or 'gptq'"),
    ("awq", {"qzeros": None}, None, "needs qzeros"),
    ("awq", {"qzeros": np.ones((3, 3), np.int32)}, None, r"qzeros has shape \(3, 3\)"),
    ("awq", {"qweight": np.ones((6, 128), np.int16)}, None, "as i32, not i16"),
    ("awq", {"scales": [1.0]}, None, "scales is a list"),
    ("awq", {"scales": ONES}, None, "needs 2 axes"),
    ("awq", {"other.scales": ONES}, None, "different layers"),
    ("awq", {"lora_A": ONES}, None, "does not read 'lora_A'"),
    ("awq", {"weight.absmax": ONES}, None, "bitsandbytes"),
    ("awq", {"B": ONES}, None, "Marlin"),
    ("gptq", {}, "awq", "not in AWQ's 4-bit GEMM packing"),
    ("gptq", {}, gptq_config(bits=3), "3-bit .* nearest is 'gptq' with 4 bits"),
    ("gptq", {}, gptq_config(bits=8), "hold 4-bit codes, and the config says 8"),
    ("gptq", {}, gptq_config(checkpoint_format="marlin"), "nearest is 'gptq'"),
    ("gptq", {}, gptq_config(rotation="hadamard"), "transforms the activations"),
    ("gptq", {"qzeros": np.ones((4, 2), np.int32)}, None, "2-bit weights are not supported"),
    ("gptq", {"g_idx": None}, gptq_config(desc_act=True), "pass the layer's g_idx"),
    ("gptq", {"g_idx": np.arange(128) % 3}, None, "4 groups of one size"),
    ("gptq", {"g_idx": np.arange(128) // 32 * 2}, None, "4 groups of one size"),
    ("gptq", {"g_idx": np.arange(64)}, None, r"g_idx has shape \(64,\)"),
    ("gptq experts", {"g_idx": np.arange(384).reshape(3, 128) % 5}, None, "one at a time"),
    ("fp8 blocks", {"weight_scale": ONES}, None, "does not read 'weight_scale'"),
    ("fp8 rows", {"weight_scale": ONES}, None, "fused layers one at a time"),
    ("fp8 rows", {"weight_scale": np.ones((24, 20), np.float32)}, None, "each 8 weights"),
    ("fp8 rows", {"weight": np.ones((24, 160), np.float16)}, None, "needs weight as fp8"),
    ("fp8 rows", {"weight_zero_point": np.ones((24, 1), E4M3)}, CT, "with zero points"),
    ("fp8 rows", {}, quark_config("int4"), "Quark's int4"),
    ("mxfp4 Quark", {"weight_scale": np.ones((24, 8), np.uint8)}, None, r"need \(24, 4\)"),
    ("nvfp4", {"pre_quant_scale": ONES}, None, "scales the activations"),
    ("nvfp4", {"weight_scale_2": None}, None, "needs weight_scale_2"),
    ("nvfp4", {}, "mxfp4", "try 'nvfp4'"),
    ("nvfp4", {}, {"quantization": {"quant_algo": "W4A8_AWQ"}}, "nearest is 'awq'"),
    ("ct nvfp4", {}, "nvfp4", "try 'compressed-tensors'"),
    ("ct nvfp4", {"weight_global_scale": None}, None, "needs weight_global_scale"),
    ("ct int4", {"weight_shape": None}, None, "pass weight_shape"),
    ("ct int4", {"weight_shape": np.array([40, 128])}, None, "has 20 rows"),
    ("ct int4", {"weight_zero_point": None}, ct_config(group_size=32, symmetric=False), "needs w"),
    ("ct int4", {}, ct_config(group_size=32, actorder="group"), "pass the layer's weight_g_idx"),
    ("ct int4", {}, ct_config({"format": "marlin-24"}), "'marlin-24' is not supported"),
    ("ct int4", {}, ct_config({"sparsity_config": {"format": "sparse-bitmask"}}), "sparse"),
    ("ct int4", {}, transformed("input"), "transforms the activations"),
]


@pytest.mark.parametrize(("name", "changes", "format", "message"), REFUSALS)
def test_refusals(name, changes, format, message):
    with pytest.raises(rr.Error, match=message) as caught:
        check(changed(SAMPLES[name](), **changes), format)
    assert "\n" not in str(caught.value)


def test_other_arguments_are_checked():
    sample = packed.awq()
    with pytest.raises(rr.Error, match="map names to arrays"):
        rr.from_checkpoint(list(sample.tensors.values()), "awq")
    with pytest.raises(rr.Error, match="has nothing"):
        rr.from_checkpoint({}, "awq")
    with pytest.raises(rr.Error, match="gfx9999"):
        check(sample, arch="gfx9999")
    with pytest.raises(rr.Error, match="several libraries or devices"):
        check(changed(sample, scales=pytest.importorskip("torch").ones(4, 24)))
