"""Small Hugging Face models, and PyTorch's twin of one that `rr.nn.convert` has converted."""

import copy
import warnings

import torch

import rocroller as rr

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 0}
DECODER = {"num_key_value_heads": 4, "head_dim": 16, "bos_token_id": 1, "eos_token_id": None}
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 4}  # so no choice is close
MODELS = {
    "llama": DECODER,
    "gpt2": {"n_inner": 96, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    | {"bos_token_id": 1, "eos_token_id": None},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 128},
    "gpt_oss": EXPERTS | {"swiglu_limit": 1.5},
}


def config_of(name, **changes):
    import transformers

    return transformers.AutoConfig.for_model(name, **SIZES | MODELS[name] | changes)


def small_model(name, device, dtype=torch.bfloat16, **changes):
    import transformers

    config = config_of(name, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(device, dtype).eval()


def converted(model, weights=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rr.nn.convert left")
        return rr.nn.convert(model, weights, **options)


def with_twin(model, weights=None):
    """The model converted, and a plain one in f32 whose weights have the same values."""
    twin = copy.deepcopy(model).float()
    converted(model, weights)
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, rr.Scaled):
                twin.get_submodule(path).get_parameter(name).data = value.dequantize()
    return model, twin


def assert_near(found, wanted, share=0.03):
    assert found.shape == wanted.shape
    assert (found.float() - wanted.float()).norm() <= share * wanted.float().norm()
    assert wanted.any()


def tokens(device):
    return torch.arange(1, 13, device=device).view(2, 6)
