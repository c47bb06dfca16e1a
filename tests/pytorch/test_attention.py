"""Attention on PyTorch's tensors: against its own, under its compiler, and in autograd."""

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def operands(device, queries=12, keys=12, batch=2):
    """As a model has them: [batch, tokens, heads, head size] in memory."""
    shapes = [(batch, queries, 4, 32), (batch, keys, 2, 32), (batch, keys, 2, 32)]
    return [torch.randn(shape, device=device).half().transpose(1, 2) for shape in shapes]


def exact(q, k, v, **options):
    wide = (x.double() for x in (q, k, v))
    return functional.scaled_dot_product_attention(*wide, enable_gqa=True, **options)


def assert_close(found, wanted):
    torch.testing.assert_close(found.double(), wanted.double(), rtol=2e-3, atol=2e-3)


def test_it_equals_pytorchs_and_has_the_strides_of_q(device):
    q, k, v = operands(device)
    out = rr.attention(q, k, v, causal=True)
    assert (out.dtype, out.device, out.stride()) == (q.dtype, q.device, q.stride())
    assert_close(out, exact(q, k, v, is_causal=True))


@pytest.mark.slow
def test_masks_broadcast_as_pytorchs(device):
    q, k, v = operands(device, keys=20)
    bias = torch.randn(2, 1, 1, 20, device=device).double()
    assert_close(
        rr.attention(q, k, v, mask=bias.half()), exact(q, k, v, attn_mask=bias.half().double())
    )
    seen = (bias > -1).expand(2, 4, 12, 20)
    assert_close(rr.attention(q, k, v, mask=seen), exact(q, k, v, attn_mask=seen))


def test_mods_of_flex_attention(device):
    from torch.nn.attention.flex_attention import and_masks, create_mask, noop_mask

    q, k, v = operands(device)
    document = torch.tensor([0] * 5 + [1] * 7, device=device)

    def same_document(b, h, q_idx, kv_idx):
        return document[q_idx] == document[kv_idx]

    def score(score, b, h, q_idx, kv_idx):
        slope = torch.exp2(-((h + 1) * 8.0 / 4))
        return 2 * torch.tanh(score / 2) + (kv_idx - q_idx) * slope

    mask = and_masks(same_document, noop_mask, lambda b, h, i, j: i >= j)
    h, i, j = torch.meshgrid(*(torch.arange(n, device=device) for n in (4, 12, 12)), indexing="ij")
    for _ in range(2):
        s = score(q.double() @ k.double().repeat_interleave(2, 1).mT * 32**-0.5, 0, h, i, j)
        s = s.masked_fill(~create_mask(mask, 2, 4, 12, 12, device), -torch.inf)
        wanted = s.softmax(-1) @ v.double().repeat_interleave(2, 1)
        assert_close(rr.attention(q, k, v, mask=mask, score=score), wanted)
        document = torch.arange(12, device=device) // 3


class RelativeBias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 4)

    def forward(self, s, b, h, i, j):
        return s + self.table((j - i).clamp(-4, 4) + 4)[h]


@pytest.mark.slow
def test_a_module_as_the_score_function(device):
    (q, k, v), bias = operands(device), RelativeBias().to(device)
    positions = torch.arange(12, device=device)
    for _ in range(2):
        added = bias.table((positions - positions[:, None]).clamp(-4, 4) + 4).permute(2, 0, 1)
        out = rr.attention(q, k, v, score=bias)
        assert_close(out, exact(q, k, v, attn_mask=added.double()))
        bias.table = torch.nn.Embedding(9, 4, device=device)
    with pytest.raises(rr.Error, match="no backward pass"):
        out.sum().backward()


def test_a_backward_pass_raises(device):
    q, k, v = operands(device)
    v.requires_grad_()
    out = rr.attention(q, k, v, causal=True)
    assert_close(out, exact(q, k, v, is_causal=True))
    with pytest.raises(rr.Error, match="no backward pass"):
        (out.sum() + v.sum()).backward()
    with pytest.raises(rr.Error, match="out= would hide"):
        rr.attention(q, k, v, causal=True, out=torch.empty_like(q))
    with torch.no_grad():
        assert not rr.attention(q, k, v, causal=True, out=torch.empty_like(q)).requires_grad


@pytest.mark.slow
@pytest.mark.parametrize("score", [None, lambda s, b, h, i, j: s / 2])
def test_other_derivatives_raise(device, score):
    q, k, v = operands(device)
    with pytest.raises(rr.Error, match="no backward pass"):
        torch.func.grad(lambda q: rr.attention(q, k, v, score=score).sum())(q)
    with pytest.raises(rr.Error, match="no backward pass"):
        torch.func.jvp(lambda q: rr.attention(q, k, v, score=score), (q,), (q,))
    compiled = torch.compile(lambda q: rr.attention(q, k, v, score=score) + q, backend="aot_eager")
    with pytest.raises(rr.Error, match="no backward pass"):
        compiled(q.requires_grad_()).sum().backward()


@pytest.mark.slow
def test_one_compiled_graph_serves_all_sizes(device):
    def layer(q, k, v, mask, sinks, scale, window):
        out, lse = rr.attention(q, k, v, True, scale, window, mask, sinks=sinks, return_lse=True)
        return out.transpose(1, 2).view(q.shape[0], q.shape[2], -1) + 1, lse

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in (((12, 20, 3), "default"), ((7, 31, 5), "fail_on_recompile")):
        mask = torch.rand(sizes[2], 1, *sizes[:2], device=device) > 0.2
        args = *operands(device, *sizes), mask, torch.randn(4, device=device), 0.2, 9
        with torch.compiler.set_stance(stance):
            found = compiled(*args)
        assert all(map(torch.equal, found, layer(*args)))


@pytest.mark.slow
def test_paged_attention_is_an_operator(device):
    def decode(q, pages, table, lengths, out):
        rr.paged_attention(q, pages[0], pages[1], table, lengths, v_scale=0.5, out=out)
        return out + rr.paged_attention(q, pages[0], pages[1], table, lengths)

    q, pages = torch.randn(2, 4, 32, device=device), torch.randn(2, 6, 16, 2, 32, device=device)
    table = torch.randperm(6, device=device).int().view(2, 3)
    args = q.half(), pages.half(), table, torch.tensor([40, 3], device=device).int()
    found = torch.compile(decode, fullgraph=True, backend="aot_eager")(
        *args, torch.empty_like(args[0])
    )
    k, v = args[1][:, table[0].long()].flatten(1, 2)[:, None, :40].transpose(2, 3)
    assert_close(found[0], 1.5 * exact(args[0][:1, :, None], k, v)[0, :, 0])
    assert torch.equal(found, decode(*args, torch.empty_like(found)))


@pytest.mark.slow
def test_a_function_breaks_the_graph_unless_the_call_is_jitted(device):
    def alibi(q, k, v, slopes):
        return rr.attention(q, k, v, score=lambda s, b, h, i, j: s + slopes[h] * (j - i))

    jitted, args = rr.jit(alibi), operands(device)
    broken = torch.compile(lambda *args: alibi(*args) * 2, backend="aot_eager")
    whole = torch.compile(lambda *args: jitted(*args) * 2, fullgraph=True, backend="aot_eager")
    for slopes in torch.rand(2, 4, device=device):
        wanted = alibi(*args, slopes) * 2
        assert torch.equal(broken(*args, slopes), wanted)
        assert torch.equal(whole(*args, slopes), wanted)


@pytest.mark.slow
def test_export_and_vmap(device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return rr.attention(q, k, v, causal=True)

    q, k, v = args = tuple(operands(device))
    assert_close(torch.export.export(Layer(), args).module()(*args), exact(*args, is_causal=True))
    both = torch.vmap(lambda q: Layer()(q, k, v))(torch.stack([q, -q]))
    assert_close(both[1], exact(-q, k, v, is_causal=True))


def test_vmap_refuses_a_call_with_a_function(device):
    q, k, v = operands(device)
    with pytest.raises(rr.Error, match="inside vmap"):
        torch.vmap(lambda q: rr.attention(q, k, v, mask=lambda b, h, i, j: i > j))(q[None])


def test_a_tensor_that_a_function_makes_is_refused_with_the_way_out(device):
    with pytest.raises(rr.Error, match="or a Python number"):
        rr.attention(*operands(device), score=lambda s, b, h, i, j: s.maximum(torch.tensor(0.0)))
