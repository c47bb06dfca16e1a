"""Small random models with `attn_implementation="rocroller"`, against their own eager attention."""

import copy
import subprocess
import sys

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 0}
DECODER = {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": None}
MODELS = {
    "llama": DECODER,
    "gemma2": DECODER
    | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": {},
}


def models(name, device):
    """Ours in f16, and the same weights in f32 with eager attention."""
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    maker = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    config._experts_implementation = "eager"
    ours = maker.from_config(copy.deepcopy(config), attn_implementation="rocroller")
    for key, parameter in ours.named_parameters():
        if key.endswith("sinks"):
            torch.nn.init.normal_(parameter, 1.0)
    eager = maker.from_config(config, attn_implementation="eager")
    eager.load_state_dict(ours.half().state_dict())
    return ours.to(device).eval(), eager.float().to(device).eval()


def prompts(device, padding):
    ids = torch.randint(1, 64, (2, 11), device=device)
    mask = torch.ones_like(ids)
    mask[1, padding] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_close(found, wanted):
    assert wanted.std() > 0.5
    torch.testing.assert_close(found.float(), wanted, rtol=0, atol=0.05)


@pytest.mark.parametrize("padding", [slice(0), slice(4)], ids=["whole", "padded"])
@pytest.mark.parametrize("name", MODELS)
def test_a_forward_pass(name, padding, device):
    inputs = prompts(device, padding)
    with torch.inference_mode():
        found, wanted = (model(**inputs).logits for model in models(name, device))
    real = inputs["attention_mask"].bool()
    assert_close(found[real], wanted[real])


@pytest.mark.parametrize(
    ("name", "cache", "padding"),
    [
        ("llama", "dynamic", slice(4)),
        ("llama", "static", slice(0)),
        ("llama", "static", slice(4)),
        ("gemma2", "static", slice(4)),
        ("gpt_oss", "dynamic", slice(9)),
    ],
)
def test_generate(name, cache, padding, device):
    (ours, eager), inputs = models(name, device), prompts(device, padding)
    options = {"max_new_tokens": 3, "do_sample": False, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True}
    found = ours.generate(**inputs, **options, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        wanted = eager(found.sequences[:, :-1], mask, position_ids=positions).logits[:, -3:]
    assert_close(torch.stack(found.logits, 1), wanted)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_a_prompt_in_two_chunks(cache, device):
    (ours, eager), ids = models("gemma2", device), prompts(device, slice(0))["input_ids"]
    sizes = {"max_cache_len": 16} if cache == "StaticCache" else {}
    past = getattr(transformers, cache)(config=ours.config, **sizes)
    with torch.no_grad():
        found = [ours(chunk, past_key_values=past).logits for chunk in ids.split(7, 1)]
        assert_close(torch.cat(found, 1), eager(ids).logits)


def test_packed_sequences_do_not_see_each_other(device):
    (ours, eager), ids = models("llama", device), prompts(device, slice(0))["input_ids"]
    positions = torch.arange(11, device=device)[None] % 6
    with torch.no_grad():
        found = ours(ids, position_ids=positions, use_cache=False).logits
        assert_close(found[:, 6:], eager(ids[:, 6:]).logits)


def test_a_soft_cap_and_a_window_compile_with_no_break(device):
    (ours, eager), inputs = models("gemma2", device), prompts(device, slice(0))
    with torch.no_grad():
        found = torch.compile(ours, fullgraph=True, backend="aot_eager")(**inputs).logits
        assert_close(found, eager(**inputs).logits)


def test_its_attention_runs_under_vmap(device):
    attend = transformers.AttentionInterface()["rocroller"]
    batched = torch.vmap(lambda x: attend(None, x, x, x, None)[0])
    x = torch.randn(2, 1, 2, 9, 16, device=device).half()
    assert torch.equal(batched(x)[1], attend(None, x[1], x[1], x[1], None)[0])
    with pytest.raises(rr.Error, match="no backward pass"):
        batched(x.requires_grad_())


def test_a_position_bias(device):
    config = transformers.T5Config(
        vocab_size=64, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4
    )
    ours = transformers.T5Model._from_config(copy.deepcopy(config), attn_implementation="rocroller")
    eager = transformers.T5Model._from_config(config, attn_implementation="eager")
    for key, parameter in ours.named_parameters():
        if "relative" in key:
            torch.nn.init.normal_(parameter)
    eager.load_state_dict(ours.half().state_dict())
    inputs = prompts(device, slice(8, None))
    with torch.no_grad():
        found, wanted = (
            model.to(device).eval()(**inputs, decoder_input_ids=inputs["input_ids"][:, :5])[0]
            for model in (ours, eager)
        )
    assert_close(found, wanted)


def test_what_it_cannot_do_is_refused(device):
    ours, inputs = models("bert", device)[0], prompts(device, slice(0))
    with pytest.raises(rr.Error, match="no output_attentions"):
        ours(**inputs, output_attentions=True)
    with pytest.raises(rr.Error, match="no backward pass"):
        ours(**inputs).logits.sum().backward()
    with pytest.raises(rr.Error, match=r"no dropout; call model.eval\(\)"):
        ours.train()(**inputs)
    config = transformers.BloomConfig(vocab_size=64, hidden_size=64, n_layer=1, n_head=4)
    bloom = transformers.AutoModel.from_config(config, attn_implementation="rocroller")
    with pytest.raises(rr.Error, match="cannot change its attention"):
        bloom.to(device)(**inputs)


def test_transformers_may_be_imported_first():
    """In this process, rocroller was."""
    lines = [
        "from transformers import AttentionInterface, AttentionMaskInterface",
        "import rocroller",
        "assert 'rocroller' in AttentionInterface() and 'rocroller' in AttentionMaskInterface()",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], check=True)
