"""Hugging Face's models under the back end. On the CPU, a finding of the emulator would raise."""

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from support.compiled import compiled, planned  # noqa: E402
from support.models import (  # noqa: E402
    PRETRAINED,
    error,
    in_float32,
    pretrained_model,
    random_model,
)

pytestmark = pytest.mark.slow
NOISE = 1.1  # by which two ways of rounding to bf16 may differ in their errors
ARCHES = ["gfx942", "gfx950"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def padded(device, batch=2, length=13):
    ids = torch.randint(3, 200, (batch, length), device=device)
    mask = torch.ones_like(ids)
    mask[-1, :4] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_as_near_as_pytorch(model, inputs, device, arch):
    """Gives the Plans."""
    with planned() as plans:
        found = compiled(model, device, arch)(**inputs).logits
    seen = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    eager, exact = model(**inputs).logits[seen], in_float32(model)(**inputs).logits[seen]
    assert error(found[seen], exact) <= NOISE * error(eager, exact)
    return plans


def left_to_pytorch(plans, device):
    """On a GPU, but for the copies there of small tensors that a cache makes on the CPU."""
    return [x for x in plans.left if device == "cpu" or x not in ("_to_copy", "lift_fresh_copy")]


def on_each_chip(device, arch):
    if device != "cpu" and arch != ARCHES[0]:
        pytest.skip("a GPU is one chip")


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma2", "mixtral", "qwen3_moe", "bert"])
def test_small_models_are_as_near_to_float32_as_pytorchs_bf16(name, arch, device):
    on_each_chip(device, arch)
    plans = assert_as_near_as_pytorch(random_model(name, device), padded(device), device, arch)
    assert (len(plans), left_to_pytorch(plans, device)) == (1, [])


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("name", PRETRAINED)
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_so_are_the_first_layers_of_pretrained_ones(name, arch, device):
    model, ids = pretrained_model(name, device, num_hidden_layers=2)
    model.resize_token_embeddings(4099)
    plans = assert_as_near_as_pytorch(model, {"input_ids": ids % 4099}, device, arch)
    assert (len(plans), plans.left) == (1, [])


@pytest.mark.parametrize(
    ("name", "cache", "arch"),
    [
        ("llama", "static", "gfx950"),
        ("llama", "dynamic", "gfx942"),
        ("gemma2", "static", "gfx942"),
        ("mixtral", "dynamic", "gfx950"),
    ],
)
def test_generate(name, cache, arch, device):
    model, inputs = random_model(name, device, num_hidden_layers=1), padded(device, length=6)
    options = {"max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    exact, eager = in_float32(model), model.forward
    if name == "mixtral":  # as `generate` does for its steps, but only on a GPU
        model.set_experts_implementation("batched_mm")
    model.forward = compiled(eager, device, arch)
    with planned() as plans:
        made = model.generate(**inputs, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    again = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    wanted = exact(made.sequences[:, :-1], **again).logits[:, 5:]
    by_pytorch = eager(made.sequences[:, :-1], **again).logits[:, 5:]
    assert error(torch.stack(made.logits, 1), wanted) <= 1.25 * error(by_pytorch, wanted)
    assert 2 <= len(plans) <= 4
    assert not left_to_pytorch(plans, device)


def test_a_layer_of_llama_decodes_in_nine_launches(device):
    def launches(layers):
        torch.compiler.reset()
        model = random_model("llama", device, num_hidden_layers=layers)
        cache = transformers.StaticCache(config=model.config, max_cache_len=64)
        ids = torch.randint(200, (1, 9), device=device)
        model(ids[:, :8], past_key_values=cache)
        with planned() as plans:
            compiled(model, device)(ids[:, 8:], past_key_values=cache)
        assert not plans.left
        return len(plans.kernels), len({step.command for step in plans.kernels})

    (two, kinds), (three, more_kinds) = launches(2), launches(3)
    assert (three - two, more_kinds) == (9, kinds)


@pytest.mark.parametrize(
    ("name", "decodes"), [("llama", False), ("llama", True), ("qwen3_moe", False)]
)
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_prompt_has_the_same_bits_in_any_batch(name, decodes, device):
    """Only on a GPU, since the emulator's matrix instructions round as the host's BLAS does."""
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "head_dim": 128}
    model = random_model(name, device, **sizes, initializer_range=0.02, num_hidden_layers=1)
    ids = torch.randint(200, (300, 21), device=device)
    run = compiled(model, device, dynamic=False)

    def logits(batch):
        first = run(batch[:, :-1].clone())
        if not decodes:
            return first.logits
        return run(batch[:, -1:].clone(), past_key_values=first.past_key_values).logits

    with rr.settings.override(batch_invariant=True):
        alone, seven, many = (logits(batch) for batch in (ids[5:6], ids[:7], ids))
    assert torch.equal(alone[0], seven[5])
    assert torch.equal(seven, many[:7])
    assert decodes or not torch.equal(logits(ids[5:6])[0], logits(ids)[5])
