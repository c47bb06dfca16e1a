"""`rr.nn.convert` on checkpoints that are already quantised. Their makers' code packs them."""

import copy
import pickle

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

from support.converted import assert_near, converted, small_model, tokens  # noqa: E402

bf16 = torch.bfloat16
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}
SQUARE = {"intermediate_size": 64, "moe_intermediate_size": 64}


def by_the_recipe(config, tensors, device):
    """As docs/convert.md has it."""
    accelerate = pytest.importorskip("accelerate")
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=bf16)
    rr.nn.convert(model)
    model.load_state_dict(tensors, assign=True)
    return model.to(device).eval()


def assert_logits(model, twin, device):
    with torch.no_grad():
        assert_near(model(tokens(device)).logits, twin.to(device)(tokens(device)).logits)


def fp8_blocks(weight):
    """DeepSeek's format. The weight becomes what that stands for."""
    *stack, rows, depth = weight.shape
    blocks = weight.detach().view(*stack, rows // 32, 32, depth // 32, 32)
    scales = blocks.abs().amax((-1, -3), keepdim=True).float() / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    blocks.copy_(codes.float() * scales)
    return codes.view(weight.shape), scales.squeeze((-1, -3))


@pytest.fixture
def fp8_folder(tmp_path):
    """A Qwen3-MoE with a layer for each expert, as its makers store it, and its twin."""
    from safetensors.torch import save_file

    twin, tensors = small_model("qwen3_moe", "cpu", **SQUARE), {}
    for key, weight in twin.state_dict().items():
        stem, _, last = key.rpartition(".")
        names = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(last, [])
        layers = {stem: weight} if key.endswith("_proj.weight") else {}
        for index, expert in enumerate(weight if names else []):
            layers |= zip(
                [f"{stem}.{index}.{x}" for x in names], expert.chunk(len(names)), strict=True
            )
        for name, matrix in layers.items():
            tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"] = fp8_blocks(matrix)
        tensors |= {} if layers else {key: weight}
    config = copy.deepcopy(twin.config)
    config.quantization_config = FP8
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path, twin.float()


def test_fp8_with_a_layer_for_each_expert_is_loaded_and_saved_again(device, fp8_folder):
    from safetensors.torch import load_file

    folder, twin = fp8_folder
    config, tensors = (
        transformers.AutoConfig.from_pretrained(folder),
        load_file(folder / "model.safetensors"),
    )
    model = by_the_recipe(config, tensors, device)
    assert model.model.layers[0].mlp.experts.gate_up_proj.block == (32, 32)
    assert_logits(model, twin, device)
    model.save_pretrained(folder / "again")
    assert_logits(
        by_the_recipe(config, load_file(folder / "again/model.safetensors"), device), twin, device
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "again")
    torch.testing.assert_close(loaded.to(device).state_dict(), model.state_dict(), rtol=0, atol=0)

    key = "model.layers.0.self_attn.q_proj.weight"
    tensors[key], tensors[f"{key}_scale_inv"] = tensors[key][:32], tensors[f"{key}_scale_inv"][:1]
    with pytest.raises(rr.Error, match=rf"{key}: it has shape \(32, 64\)"):
        by_the_recipe(config, tensors, device)


def test_fp8_that_transformers_has_loaded(device, fp8_folder, monkeypatch):
    pytest.importorskip("accelerate")
    folder, twin = fp8_folder
    # Without a GPU, it would dequantise them.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **options: None)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=bf16, device_map=device)
    layer = model.model.layers[0]
    addresses = [x.data_ptr() for x in (layer.self_attn.q_proj.weight, layer.mlp.experts.down_proj)]
    rr.nn.convert(model, arch=None if device == "cuda" else "gfx950")
    found = layer.self_attn.q_proj.weight, layer.mlp.experts.down_proj
    assert [each.data.data_ptr() for each in found] == addresses
    assert_logits(model, twin, device)


def test_gpt_oss_in_mxfp4(device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    twin = small_model("gpt_oss", "cpu")
    tensors = twin.state_dict()
    for key in [key for key in tensors if key.endswith("_proj")]:
        weight = tensors.pop(key)
        count, depth, rows = weight.shape
        blocks = torch.randint(256, (count, rows, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    config = copy.deepcopy(twin.config)
    config.quantization_config = {"quant_method": "mxfp4"}
    model = by_the_recipe(config, tensors, device)
    assert_logits(model, copy.deepcopy(twin).float(), device)


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
def test_compressed_tensors_by_either_way(device, scheme, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from safetensors.torch import load_file

    model = small_model("llama", "cpu", hidden_size=128, intermediate_size=128, head_dim=32)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.uniform_(0.03, 0.06)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    twin = small_model(
        "llama", "cpu", torch.float32, hidden_size=128, intermediate_size=128, head_dim=32
    )
    assert not twin.load_state_dict(model.state_dict(), strict=False).missing_keys

    loaded = rr.nn.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device))
    stated = transformers.AutoConfig.from_pretrained(tmp_path)
    for each in (loaded, by_the_recipe(stated, load_file(tmp_path / "model.safetensors"), device)):
        assert_logits(each, twin, device)
        assert isinstance(each.model.layers[0].mlp.up_proj.weight, rr.Scaled)
    assert_logits(pickle.loads(pickle.dumps(loaded)), twin, device)
    loaded.save_pretrained(tmp_path / "ours")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").to(device)
    torch.testing.assert_close(again.state_dict(), loaded.state_dict(), rtol=0, atol=0)


class GptqLinear(torch.nn.Module):
    """Every code is 9. It adds `shift` to a stored zero of 7, where version 1 adds 1."""

    def __init__(self, shift):
        super().__init__()
        self.qweight = torch.nn.Buffer(torch.full((16, 32), 0x99999999 - 2**32, dtype=torch.int32))
        self.qzeros = torch.nn.Buffer(torch.full((1, 4), 0x77777777, dtype=torch.int32))
        self.scales = torch.nn.Buffer(torch.full((1, 32), 0.5).half())
        self.bias, self.shift = torch.nn.Buffer(torch.ones(32).half()), shift

    def forward(self, x):
        return x.sum(-1, keepdim=True) * (9 - 7 - self.shift) * self.scales + self.bias


def test_a_librarys_layer_is_taken_only_if_it_means_what_its_config_says(device):
    model = torch.nn.ModuleList([GptqLinear(1), GptqLinear(0)]).to(device)
    with pytest.warns(UserWarning, match="0, 1: not converted.*no config.quantization_config"):
        rr.nn.convert(model)
    model.config = transformers.LlamaConfig(quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.warns(UserWarning, match=" 1: not converted, since its library has repacked"):
        rr.nn.convert(model)
    assert [isinstance(layer, rr.nn.Linear) for layer in model] == [True, False]
    assert (converted(model)[0](torch.ones(2, 128, device=device).half()) == 65).all()


def test_a_plain_layer_loads_gptq(device):
    model = torch.nn.Sequential(torch.nn.Linear(128, 32, device=device, dtype=torch.float16))
    model.config = transformers.LlamaConfig(quantization_config={"quant_method": "gptq", "bits": 4})
    rr.nn.convert(model)[0].load_state_dict(GptqLinear(1).state_dict())
    assert (model(torch.ones(2, 128, device=device).half()) == 65).all()
