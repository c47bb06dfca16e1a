"""Backward passes, against PyTorch's own in a wider type."""

import copy
import functools

import pytest
from support.ptx.device import simulated_hopper

import rocroller as rr

torch = pytest.importorskip("torch")

from support.converted import assert_near, small_model, tokens, with_twin  # noqa: E402

functional, bf16, slow = torch.nn.functional, torch.bfloat16, pytest.mark.slow
ACTIVATIONS = {
    None: lambda y: y,
    **{
        name: getattr(functional, name) for name in "relu leaky_relu gelu silu sigmoid tanh".split()
    },
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def compiled(function, device):
    """Inductor needs a C++ compiler for CPU tensors."""
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def leaf(device, *shape, dtype=bf16):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def assert_same_gradients(ours, theirs, leaves, share=0.01):
    """Of two functions of the leaves. PyTorch's gets them in f64."""
    wide = [each.detach().double().requires_grad_() for each in leaves]
    result = ours(*leaves)
    given = torch.randn_like(result)
    found = torch.autograd.grad(result, leaves, given)
    wanted = torch.autograd.grad(theirs(*wide), wide, given.double())
    for each, own, exact in zip(leaves, found, wanted, strict=True):
        assert own.dtype == each.dtype
        assert_near(own, exact, share)


def assert_layer(layer, call, x, share=0.01):
    def theirs(x, weight, bias):
        return ACTIVATIONS[layer.activation](functional.linear(x, weight, bias))

    assert_same_gradients(lambda x, *_: call(x), theirs, [x, layer.weight, layer.bias], share)


@pytest.mark.parametrize(
    "activation", [x if x in (None, "gelu") else pytest.param(x, marks=slow) for x in ACTIVATIONS]
)
def test_a_layers_input_weight_and_bias(device, activation):
    layer = rr.nn.Linear(64, 48, device=device, activation=activation)
    assert_layer(layer, layer, 4 * leaf(device, 2, 5, 64, dtype=torch.float32), 1e-5)


@slow
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_layer_in_a_graph_and_with_odd_sizes(device, activation):
    layer = rr.nn.Linear(50, 21, device=device, dtype=bf16, activation=activation)
    assert_layer(layer, layer, leaf(device, 50))
    graph = compiled(layer, device)
    for rows, stance in ((7, "default"), (11, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_layer(layer, graph, leaf(device, 3, rows, 50))
    layer(leaf(device, 0, 50)).sum().backward()
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


def with_order(w):
    codes = rr.quantize(w, rr.u4, block=(1, 32))
    order = torch.randperm(w.shape[1], device=w.device).int()
    return rr.scaled(codes.data, codes.scales, rr.u4, block=(1, 32), zeros=codes.zeros, order=order)


FORMATS = {
    "int4": lambda w: rr.quantize(w, rr.i4, block=(1, 128)),
    "fp8 in blocks": lambda w: rr.quantize(w, rr.fp8, block=(32, 128)),
    "int8 with one scale": lambda w: rr.scaled((w * 20).to(torch.int8), 0.05),
    "mxfp4": lambda w: rr.quantize(w, rr.fp4),
    "nvfp4": lambda w: rr.quantize(w, rr.fp4, block=(1, 16)),
    "mxfp6": lambda w: rr.quantize(w, rr.fp6),
    "zeros and an order": with_order,
}


@pytest.mark.parametrize(
    "name", [x if x == "int4" else pytest.param(x, marks=slow) for x in FORMATS]
)
def test_through_quantised_weights(device, name, monkeypatch):
    monkeypatch.setattr("rocroller.torch.pieces._ELEMENTS_AT_ONCE", 192 * 32)
    layer = rr.nn.Linear(192, 48, bias=False, device="meta")
    layer.weight = FORMATS[name](torch.randn(48, 192, device=device))
    values = layer.weight.dequantize().double()
    monkeypatch.delattr(rr.Scaled, "_on_host")
    assert_same_gradients(layer, lambda x: x @ values.T, [leaf(device, 8, 192)])


@slow
def test_through_quantised_weights_and_an_activation_in_a_graph(device):
    layer = rr.nn.Linear(192, 48, device=device, dtype=bf16, activation="silu")
    layer.weight = FORMATS["int4"](layer.weight.detach())
    values, graph = layer.weight.dequantize().double(), compiled(layer, device)
    assert_same_gradients(
        lambda x, _: graph(x),
        lambda x, bias: functional.silu(x @ values.T + bias),
        [leaf(device, 8, 192), layer.bias],
    )


def test_a_frozen_layer_keeps_no_input(device):
    layer = rr.nn.Linear(64, 64, device=device).requires_grad_(False)

    def block(x, product):
        y = x * 1
        y += product(y)
        return y

    theirs = copy.deepcopy(layer).double()
    assert_same_gradients(
        lambda x: block(x, layer),
        lambda x: block(x, lambda y: functional.linear(y, theirs.weight, theirs.bias)),
        [leaf(device, 10, 64, dtype=torch.float32)],
    )


def test_second_derivatives_and_those_of_scales_raise(device):
    layer, x = rr.nn.Linear(192, 48, device=device, dtype=bf16), leaf(device, 8, 192)
    for call in (layer, lambda x: torch.vmap(layer)(x[None])):
        (first,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
        with pytest.raises(rr.Error, match="no backward pass"):
            first.sum().backward()
    layer.weight = FORMATS["int4"](layer.weight.detach())
    layer.weight.scales.requires_grad_()
    for call in (layer, lambda x: torch.vmap(layer)(x[None])):
        with pytest.raises(rr.Error, match="no backward pass"):
            call(x).sum().backward()


def plain_experts(x, gate, up, w_out, shares, b_gate, b_up, b_out, experts):
    def product(rows, w, bias):
        return (w[experts] @ rows[..., None])[..., 0] + bias[experts]

    rows = x[..., None, :]
    hidden = functional.gelu(product(rows, gate, b_gate)) * product(rows, up, b_up)
    return (product(hidden, w_out, b_out) * (shares * (experts >= 0))[..., None]).sum(-2)


@slow
@pytest.mark.parametrize("is_compiled", [False, True])
def test_every_argument_of_moe(device, is_compiled):
    experts = torch.tensor([[[0, 3], [3, -1], [1, 0]], [[-1, -1], [1, 3], [0, 1]]], device=device)
    shapes = [
        (2, 3, 64),
        (4, 32, 64),
        (4, 32, 64),
        (4, 64, 32),
        (2, 3, 2),
        (4, 32),
        (4, 32),
        (4, 64),
    ]

    def ours(x, gate, up, w_out, shares, b_gate, b_up, b_out):
        return rr.moe(x, (gate, up), w_out, experts, shares, "gelu", (b_gate, b_up), b_out)

    assert_same_gradients(
        compiled(ours, device) if is_compiled else ours,
        functools.partial(plain_experts, experts=experts),
        [leaf(device, *shape) for shape in shapes],
    )


@slow
def test_the_backward_kernels_on_hopper():
    layer = rr.nn.Linear(192, 48, dtype=bf16, activation="silu", arch="sm_90a")
    with simulated_hopper(compute_units=4):
        assert_layer(layer, layer, leaf("cpu", 5, 192))
        layer.weight = FORMATS["int4"](layer.weight.detach())
        values, bias = layer.weight.dequantize().double(), layer.bias.detach()
        assert_same_gradients(
            layer, lambda x: functional.silu(x @ values.T + bias), [leaf("cpu", 5, 192)]
        )


@slow
@pytest.mark.parametrize(
    ("name", "weights", "how"),
    [
        ("llama", None, "eager"),
        ("llama", "int4", "eager"),
        ("llama", "int4", "checkpointed"),
        ("llama", "int4", "reentrant"),
        ("llama", "int4", "compiled"),
        ("gpt2", "int4", "eager"),
        ("mixtral", None, "eager"),
        ("gpt_oss", "mxfp4", "eager"),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:`gradient_checkpointing")
def test_a_step_of_lora(device, name, weights, how):
    """Unquantised, Mixtral's experts get adapters too."""
    pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    targets = {"gpt2": ["c_attn", "c_proj"], "gpt_oss": ["q_proj", "v_proj"]}.get(
        name, "all-linear"
    )
    ours, theirs = (
        peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        ).train()
        for model in with_twin(small_model(name, device, initializer_range=0.08), weights)
    )
    peft.set_peft_model_state_dict(theirs, peft.get_peft_model_state_dict(ours))
    if how in ("checkpointed", "reentrant"):
        ours.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        ours.enable_input_require_grads()
    if how == "compiled":
        from rocroller.torch.compiler import backend

        ours.compile(backend=backend, fullgraph=True)
    for model in (ours, theirs):
        model(input_ids=tokens(device), labels=tokens(device), use_cache=False).loss.backward()
    trained = {key: each for key, each in theirs.named_parameters() if each.requires_grad}
    assert len(trained) >= 4
    for key, each in trained.items():
        assert_near(ours.get_parameter(key).grad, each.grad, 0.05)


@slow
def test_peft_may_not_train_a_quantised_head():
    pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.raises(rr.Error, match="cannot be trained"):
        peft.get_peft_model(rr.nn.convert(small_model("llama", "cpu"), "int4"), config)
