"""`rr.nn.convert` on Hugging Face's models, against their own code."""

import copy
import pickle

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

from support.converted import assert_near, converted, small_model, tokens, with_twin  # noqa: E402

CASES = [("llama", "int4"), ("gpt2", None), ("gpt2", "int4"), ("mixtral", "fp8")]
CASES += [("qwen3_moe", "int4"), ("gpt_oss", None), ("gpt_oss", "mxfp4")]


def experts_of(name, device):
    return small_model(name, device).model.layers[0].mlp.experts


def routed(device):
    weights, experts = torch.rand(12, 4, device=device).topk(2)
    return torch.randn(12, 64, device=device).bfloat16(), experts, weights.bfloat16()


def calls_in_graph(model, *args):
    """The result, and the family of each of our operators in the one graph."""
    families = []

    def backend(graph, inputs):
        calls = [x for x in graph.graph.nodes if "rocroller" in str(x.target)]
        families.extend(x.args[0].split("'")[1] for x in calls)
        return graph

    return torch.compile(model, backend=backend, fullgraph=True, dynamic=True)(*args), families


@pytest.mark.parametrize(("name", "weights"), CASES)
@torch.no_grad()
def test_logits_and_save_pretrained(device, name, weights, tmp_path):
    from safetensors.torch import load_file

    model, twin = with_twin(small_model(name, device), weights)
    logits = model(tokens(device)).logits
    assert_near(logits, twin(tokens(device)).logits)
    assert torch.equal(pickle.loads(pickle.dumps(model))(tokens(device)).logits, logits)

    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    if weights:
        assert repr(loaded) == repr(model)
        by_hand = converted(small_model(name, device))
        report = by_hand.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
        assert set(report.missing_keys) <= {"lm_head.weight"} and not report.unexpected_keys
        assert torch.equal(by_hand(tokens(device)).logits, logits)
        assert by_hand.config.quantization_config == model.config.quantization_config
    loaded = loaded.to(device, torch.bfloat16)  # as the model's rotary frequencies are
    loaded = loaded if weights else converted(loaded)
    assert_near(loaded(tokens(device)).logits, logits, 0 if weights else 0.01)


@pytest.mark.parametrize(("name", "weights"), [CASES[2], *CASES[-2:]])
@torch.no_grad()
def test_each_layer_is_one_operator_in_a_graph(device, name, weights):
    model = converted(small_model(name, device), weights)
    if name == "gpt2":
        module, args, wanted = model.transformer.h[0].mlp, routed(device)[:1], ["linear"] * 2
    else:
        module, args, wanted = model.model.layers[0].mlp.experts, routed(device), ["moe"]
    result, families = calls_in_graph(module, *args)
    assert torch.equal(result, module(*args)) and families == wanted


def test_gpt_oss_is_transposed_once_and_its_state_dict_stays(device):
    original = experts_of("gpt_oss", device)
    ours = rr.nn.convert(copy.deepcopy(original))
    for assign in (False, True):
        ours.load_state_dict(copy.deepcopy(original.state_dict()), assign=assign)
        assert ours.gate_up_proj.mT.is_contiguous()
    torch.testing.assert_close(ours.state_dict(), original.state_dict(), rtol=0, atol=0)
    x, experts, weights = routed(device)
    found = ours(x, routing_weights=weights, router_indices=experts)
    assert_near(found, original.float()(x.float(), experts, weights.float()), 0.01)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_experts_in_f32_follow_autocast(device, weights):
    ours, twin = with_twin(experts_of("mixtral", device).float(), weights)
    x, experts, shares = routed(device)
    for rows, is_on in ((x.float(), False), (x.float(), True), (x, True)):
        with torch.autocast(device, torch.bfloat16, enabled=is_on):
            found, wanted = ours(rows, experts, shares), twin(rows, experts, shares)
        assert found.dtype == wanted.dtype
        assert_near(found, wanted, 0.02)


CHANGES = {
    "another activation": lambda base: {"act_fn": property(lambda _: torch.nn.Mish())},
    "a limit under no telling name": lambda base: {
        "act_fn": property(lambda _: lambda gate: torch.nn.functional.silu(gate.clamp(max=500)))
    },
    "a factor": lambda base: {"forward": lambda self, x, e, w: base.forward(self, x, e, w) * 1.01},
    "a choice that passes the token on": lambda base: {
        "forward": lambda own, x, e, w: base.forward(own, x, e % 4, w) + x * (e > 3).any(-1, True)
    },
    "dropout": lambda base: {
        "forward": lambda own, x, e, w: torch.dropout(base.forward(own, x, e, w), 0.1, own.training)
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_experts_that_compute_something_else_are_left(change):
    experts = experts_of("mixtral", "cpu")
    experts.__class__ = changed = type("Changed", (type(experts),), CHANGES[change](type(experts)))
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="other than rr.moe|experts with no weights"):
        rr.nn.convert(experts, "int4")
    assert type(experts) is changed and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "relu"])
def test_the_activation_is_found_by_its_values(activation):
    model = small_model("mixtral", "cpu", torch.float32, hidden_act=activation)
    ours, twin = with_twin(model.model.layers[0].mlp.experts)
    x, experts, weights = routed("cpu")
    assert hasattr(ours, "arch")
    with rr.settings.override(emulate=True):
        assert_near(*(each(x.float(), experts, weights.float()) for each in (ours, twin)), 1e-5)
