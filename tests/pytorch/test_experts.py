"""Experts on PyTorch's tensors: against Hugging Face's layers, under its compiler, in autograd."""

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
bf16 = torch.bfloat16


def operands(device, *lead):
    x = torch.randn(*lead, 64, device=device)
    w_in, w_out = torch.randn(4, 64, 64, device=device) / 8, torch.randn(4, 64, 32, device=device)
    weights, experts = torch.rand(*lead, 4, device=device).topk(2)
    return [x.to(bf16), w_in.to(bf16), w_out.to(bf16), experts, weights]


def offsets_for(rows, device):
    return torch.tensor([1, 1, rows // 2, rows - 1], dtype=torch.int32, device=device)


def assert_close(found, wanted):
    torch.testing.assert_close(found.float(), wanted, rtol=0, atol=wanted.abs().max().item() / 64)


def clipped(gate, up):
    return gate.clamp(max=0.5) * up


def as_it_is(layer, x, experts, weights):
    return rr.moe(x, layer.gate_up_proj, layer.down_proj, experts, weights, layer.config.hidden_act)


def with_its_own_activation(layer, x, experts, weights):
    matrices = layer.gate_up_proj, layer.down_proj
    return rr.moe(x, *matrices, experts, weights, lambda gate, up: layer.act_fn(gate) * up)


def as_gpt_oss(layer, x, experts, weights):
    def activation(gate, up):
        gate, up = gate.clamp(max=layer.limit), up.clamp(-layer.limit, layer.limit)
        return (up + 1) * gate * torch.sigmoid(gate * layer.alpha)

    w, b = layer.gate_up_proj.mT, layer.gate_up_proj_bias
    w_in, bias_in = (w[:, 0::2], w[:, 1::2]), (b[:, 0::2], b[:, 1::2])
    w_out, bias_out = layer.down_proj.mT, layer.down_proj_bias
    return rr.moe(x, w_in, w_out, experts, weights, activation, bias_in, bias_out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "block", "sizes", "ours"),
    [
        ("Mixtral", "SparseMoeBlock", {"num_local_experts": 8}, as_it_is),
        ("Qwen3Moe", "SparseMoeBlock", {"num_experts": 16}, with_its_own_activation),
        ("GptOss", "MLP", {"num_local_experts": 8}, as_gpt_oss),
    ],
)
@torch.no_grad()
def test_hugging_faces_layers(device, model, block, sizes, ours):
    """Theirs runs in f32 on the same weights, and its router chooses for both."""
    transformers = pytest.importorskip("transformers")
    sizes |= {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 48}
    config = getattr(transformers, f"{model}Config")(**sizes, num_experts_per_tok=3)
    config._experts_implementation = "eager"
    module = __import__(getattr(transformers, f"{model}Model").__module__, fromlist=[model])
    layer, routed = getattr(module, model + block)(config).to(device).eval(), []
    for parameter in layer.parameters():
        parameter.copy_((torch.randn_like(parameter) / 2).to(bf16))
    layer.experts.register_forward_pre_hook(lambda _, args: routed.extend(args))
    wanted = layer(torch.randn(2, 7, 64, device=device).to(bf16).float())
    wanted = wanted[0] if isinstance(wanted, tuple) else wanted
    x, experts, weights = (each.view(2, 7, -1) for each in routed)
    assert_close(ours(layer.experts.to(bf16), x.to(bf16), experts, weights), wanted)


def test_the_product_equals_pytorchs(device):
    (x, w, *_), offsets = operands(device, 10), offsets_for(10, device)
    found = rr.grouped_matmul(x, w.mT, offsets)
    assert (found.dtype, found.device) == (bf16, x.device) and not found[9].any()
    assert_close(found[:9], torch._grouped_mm(x, w.mT, offsets)[:9].float())


@pytest.mark.parametrize("function", [torch.nn.SiLU(), torch.nn.functional.silu, torch.relu])
def test_a_function_of_the_gate_alone_is_refused(function):
    with pytest.raises(rr.Error, match=r"function of \(gate, up\)"):
        rr.moe(*operands("cpu", 5), function)


def test_a_backward_pass_raises(device):
    x, w, *others = operands(device, 5)
    w.requires_grad_()
    for result in (rr.moe(x, w, *others, clipped), rr.grouped_matmul(x, w, offsets_for(5, device))):
        with pytest.raises(rr.Error, match="no backward pass"):
            result.sum().backward()
    with pytest.raises(rr.Error, match="no backward pass"):
        rr.moe(x, w, *others, out=torch.empty_like(x))
    with pytest.raises(rr.Error, match="no backward pass"):
        rr.moe(x, w.detach(), *others[:2], others[2].requires_grad_(), clipped).sum().backward()


@pytest.mark.slow
def test_a_backward_pass_through_a_graph_raises(device):
    x, *others = operands(device, 5)
    offsets = offsets_for(5, device)
    for function in (
        lambda x: rr.moe(x, *others, clipped),
        lambda x: rr.grouped_matmul(x, others[0], offsets),
    ):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        with pytest.raises(rr.Error, match="no backward pass"):
            compiled(x.requires_grad_()).sum().backward()


@pytest.mark.slow
def test_one_compiled_graph_serves_any_number_of_tokens(device):
    jitted = rr.jit(lambda x, w, offsets, ids: rr.relu(rr.grouped_matmul(x[ids], w.mT, offsets)))

    def model(x, w_in, w_out, experts, weights, offsets, codes):
        y = rr.moe(x, (codes[:, 0::2], codes[:, 1::2]), w_out, experts, weights, "GELU") + 1
        rr.moe(y, w_in, w_out, experts, weights, clipped, w_in[:, 0], out=y)
        rows = rr.grouped_matmul(y[0], w_in.mT, offsets, w_in[:, 1], out_dtype=torch.float32)
        return rows * 2, jitted(y[1], w_in, offsets, experts.flatten()) * 2

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (11, "fail_on_recompile")):
        args = operands(device, 3, tokens)
        args += [offsets_for(tokens, device), rr.quantize(args[1].cpu(), rr.fp4).to(device)]
        with torch.compiler.set_stance(stance):
            found = compiled(*args)
        assert all(map(torch.equal, found, model(*args)))


@pytest.mark.slow
def test_a_closure_breaks_the_graph_unless_it_is_jitted(device):
    def limited(limit):
        return lambda gate, up: gate.clamp(max=limit) * up

    def model(activation):
        return rr.moe(*args, activation) * 2

    args, broken = operands(device, 5), torch.compile(model, backend="aot_eager")
    whole = torch.compile(lambda f: model(f), fullgraph=True, backend="aot_eager")
    for limit in (0.5, 0.1):
        wanted = model(limited(limit))
        assert torch.equal(whole(rr.jit(limited(limit))), wanted)
    torch.compiler.reset()
    for limit in (0.5, 0.1):
        assert torch.equal(broken(limited(limit)), model(limited(limit)))
    inside = torch.compile(
        lambda: model(lambda gate, up: gate * up), fullgraph=True, backend="eager"
    )
    assert torch.equal(inside(), model(limited(float("inf"))))


@pytest.mark.slow
def test_an_exported_layer_is_saved_and_loaded(device, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, *args):
            return rr.moe(*args, "relu")

    args = tuple(operands(device, 5))
    torch.export.save(torch.export.export(Layer(), args), tmp_path / "layer.pt2")
    assert torch.equal(torch.export.load(tmp_path / "layer.pt2").module()(*args), Layer()(*args))
