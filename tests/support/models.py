"""Small models of Hugging Face's, and how near their logits come to those in float32."""

import copy

import pytest
import torch
import transformers

_SIZES = {"vocab_size": 203, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "initializer_range": 0.06, "pad_token_id": 0}
_DECODER = {"num_key_value_heads": 2, "head_dim": 32, "bos_token_id": 1, "eos_token_id": None}
_EXPERTS = {"num_experts_per_tok": 2}
CONFIGURATIONS = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "gemma2": _DECODER | {"sliding_window": 8},
    "mixtral": _DECODER | _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _DECODER | _EXPERTS | {"num_experts": 12, "moe_intermediate_size": 64},
    "bert": {},
}
PRETRAINED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
# Long, since a few large channels make most of a token's error, which so varies widely.
PROMPT = (
    "The ferry leaves the harbour at seven, and on most mornings it is half empty. A few people "
    "read, one or two sleep, and the rest watch the town grow small behind them. By the time it "
    "reaches the island the fog has lifted, the shops along the quay are open, and somebody is "
    "always waiting there with a van, a dog, or a list of things that were forgotten."
)


def random_model(name, device="cpu", **sizes):
    config = transformers.AutoConfig.for_model(name, **_SIZES | CONFIGURATIONS[name] | sizes)
    kind = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    return kind.from_config(config, dtype=torch.bfloat16).to(device).eval()


def pretrained_model(name, device="cpu", **sizes):
    """With its tokens for the PROMPT. `sizes` may cut it down."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            PRETRAINED[name], dtype=torch.bfloat16, **sizes
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED[name])
    except OSError:
        pytest.skip(f"needs {PRETRAINED[name]} from a model hub")
    return model.to(device).eval(), tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)


def in_float32(model):
    """With the plainest code for its experts, since not all have float32."""
    wide = copy.deepcopy(model).float()
    wide.config._experts_implementation = "eager"
    return wide


def error(found, exact):
    """That of a usual token. A rounding can send any one token to another expert."""
    distances = (found.double() - exact).norm(dim=-1) / exact.double().norm(dim=-1)
    return distances.median().item()
