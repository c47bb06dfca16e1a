"""`rr.from_checkpoint` on layers that their makers' own packages quantise, pack and decode."""

from types import SimpleNamespace

import pytest

import rocroller as rr

pytestmark = pytest.mark.slow  # each package takes seconds to import
torch = pytest.importorskip("torch")
N, K = 160, 256


def maker(module):
    return pytest.importorskip(module, reason="needs the [peers] extra")


def some_weights(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.rand(shape[-1], generator=generator)


def check(tensors, formats, expected, rtol=1e-6):
    for format in formats:
        values = rr.from_checkpoint(tensors, format).dequantize()
        torch.testing.assert_close(values, expected.float(), rtol=rtol, atol=0)


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
INT8 = {"num_bits": 8, "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float"}
SCHEMES = [
    ("pack-quantized", INT4),
    ("pack-quantized", INT4 | {"symmetric": False}),
    ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
    ("pack-quantized", INT8),
    ("pack-quantized", INT8 | {"symmetric": False}),
    ("int-quantized", INT8),
    ("int-quantized", INT8 | {"symmetric": False}),
    ("float-quantized", FP8 | {"strategy": "tensor"}),
    ("float-quantized", FP8 | {"strategy": "channel"}),
    ("float-quantized", FP8 | {"strategy": "block", "block_structure": [128, 128]}),
    ("nvfp4-pack-quantized", "NVFP4A16"),
    ("mxfp4-pack-quantized", "MXFP4A16"),
    ("mxfp6-pack-quantized", "MXFP6A16"),
    ("mxfp8-quantized", "MXFP8A16"),
]


@pytest.mark.parametrize(("format", "weights"), SCHEMES)
def test_compressed_tensors(format, weights):
    quantization = maker("compressed_tensors.quantization")
    if isinstance(weights, str):
        scheme = quantization.preset_name_to_scheme(weights, ["Linear"])
    else:
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    layer = torch.nn.Linear(K, N)
    quantization.initialize_module_for_quantization(layer, scheme)
    state = {name: x.detach() for name, x in layer.state_dict().items()}
    state["weight"] = some_weights(N, K)
    shape, generator = state["weight_scale"].shape, torch.Generator().manual_seed(1)
    state["weight_scale"] = 2.0 ** torch.randint(-4, 0, shape, generator=generator)
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, shape, generator=generator).to(torch.int8)
    elif "weight_zero_point" in state:
        state["weight_zero_point"].zero_()
    if "weight_global_scale" in state:
        state["weight_global_scale"].fill_(0.25)

    compressor = maker("compressed_tensors.compressors").BaseCompressor
    compressor = compressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, format=format)
    wrapped = maker("transformers").CompressedTensorsConfig(**config.model_dump())
    expected = compressor.decompress(tensors, scheme)["weight"]
    assert expected.unique().numel() > 8
    check(tensors, ["compressed-tensors", config, wrapped], expected)


def test_modelopt_nvfp4():
    quantize = maker("modelopt.torch.quantization.qtensor").NVFP4QTensor.quantize
    codes, scales, factor = quantize(some_weights(N, K), 16)
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    expected = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    in_model = maker("modelopt.torch.export.convert_hf_config").convert_hf_quant_config_format
    check(tensors, ["nvfp4", config, in_model(config)], expected)


def test_modelopt_mxfp4():
    quantize = maker("modelopt.torch.quantization.qtensor").MXFP4QTensor.quantize
    codes, scales = quantize(some_weights(N, K), 32)
    tensors = {"weight": codes._quantized_data, "weight_scale": scales.reshape(N, -1)}
    expected = codes.dequantize(dtype=torch.float32, scale=scales, block_sizes={-1: 32})
    check(tensors, ["mxfp4", {"quantization": {"quant_algo": "W4A8_MXFP4_FP8"}}], expected)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_transformers_fp8(scale_format):
    config = maker("transformers").FineGrainedFP8Config(scale_fmt=scale_format)
    fp8 = maker("transformers.integrations.finegrained_fp8")
    owner = SimpleNamespace(quantization_config=config)
    tensors = fp8.Fp8Quantize(owner).convert({"up.weight": some_weights(256, 384)})
    expected = fp8.Fp8Dequantize(owner)._dequantize_one(*tensors.values(), torch.float32)
    check(tensors, ["fp8", config], expected)


def test_transformers_gpt_oss():
    decode = maker("transformers.integrations.mxfp4").convert_moe_packed_tensors
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(0, 256, (2, 8, 90, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(118, 130, (2, 8, 90), dtype=torch.uint8, generator=generator)
    tensors = {"experts.gate_up_proj_blocks": blocks, "experts.gate_up_proj_scales": scales}
    check(tensors, ["mxfp4", maker("transformers").Mxfp4Config()], decode(blocks, scales).mT)


def test_autoawq():
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 16, (N, K // 64, 64), generator=generator)
    zeros = torch.randint(0, 16, (N, K // 64), generator=generator)
    scales = torch.randint(1, 16, zeros.shape, generator=generator) / 16
    layer = torch.nn.Linear(K, N)
    layer.weight.data = ((codes - zeros[..., None]) * scales[..., None]).reshape(N, K)
    pack = maker("awq.modules.linear.gemm").WQLinear_GEMM.from_linear
    tensors = pack(layer, 4, 64, scales=scales.T, zeros=zeros.T).state_dict()
    check(tensors, ["awq", maker("transformers").AwqConfig(group_size=64)], layer.weight.data)
