"""`rr.attention` and `rr.paged_attention` on the card. tests/pytorch has more, marked `gpu`."""

import random

import numpy as np
import pytest
from support.attention_calls import assert_close, expected, expected_of_pages, operands, paged
from support.on_gpu import DEVICE, here, there

import rocroller as rr

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def functions(kind, heads, move):
    """Options whose arrays have gone through `move`."""
    numbers = np.random.default_rng(1)
    slopes = move(numbers.uniform(0, 0.02, heads).astype(np.float32))
    document = move(np.sort(numbers.integers(0, 4, 4000)))
    relative = move(numbers.normal(size=(heads, 33)).astype(np.float32))
    return {
        "": {},
        "cap": {"score": lambda s, b, h, i, j: 3 * rr.tanh(s / 3)},
        "alibi": {"score": lambda s, b, h, i, j: s - slopes[h] * abs(j - i)},
        "relative": {"score": lambda s, b, h, i, j: s + relative[h, rr.clip(j - i, -16, 16)]},
        "documents": {"mask": lambda b, h, i, j: document[i] == document[j]},
    }[kind]


def random_options(pick, heads):
    """And the kind of function to add."""
    sinks = np.random.default_rng(2).normal(size=heads).astype(np.float32)
    options = {"window": pick.choice([None, None, 1, 37, 300]), "sinks": pick.choice([None, sinks])}
    options["scale"] = pick.choice([None, None, 0.05, -0.05])
    return options, pick.choice(["", "", "", "cap", "alibi", "relative", "documents"])


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_equal_float64(seed):
    pick = random.Random(seed)
    kv_heads, depth = pick.randint(1, 2), pick.choice([8, 40, 64, 96, 128, 128, 192, 256])
    heads, batch = kv_heads * pick.choice([1, 3, 4]), pick.randint(1, 2)
    queries, keys = (pick.choice([1, pick.randint(2, 500), 384]) for _ in range(2))
    depths, dtype = (depth, pick.choice([depth, depth, 128])), pick.choice([rr.f16, rr.bf16])
    args = operands(batch, heads, kv_heads, queries, keys, depths, dtype, seed)
    options, kind = random_options(pick, heads)
    options["causal"] = pick.random() < 0.5
    if not kind and seed % 2:
        bias = np.random.default_rng(seed).normal(size=(batch, 1, queries, keys))
        options["mask"] = pick.choice([bias > -0.5, bias.astype(dtype.numpy)])
    tensors = there(args)
    if pick.random() < 0.5:
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    given = {name: there(x) for name, x in options.items()} | functions(kind, heads, there)
    found = rr.attention(*tensors, **given, return_lse=True)
    assert_close(here(found), expected(*args, **options, **functions(kind, heads, np.asarray)))
    assert all(map(torch.equal, found, rr.attention(*tensors, **given, return_lse=True)))


@pytest.mark.parametrize("seed", range(16))
def test_random_paged_calls_equal_float64(seed):
    pick = random.Random(seed)
    kv_heads, batch = pick.randint(1, 2), pick.randint(1, 4)
    heads, counts = kv_heads * pick.choice([1, 4, 7]), pick.choice([[1], [0, 1, 3, 150]])
    queries = [1, *(pick.choice(counts) for _ in range(batch - 1))]
    keys = [count + pick.choice([0, 20, pick.randint(0, 3000)]) for count in queries]
    layout = pick.choice([64, 128, 128, 256]), pick.choice([16, 16, 48, 256])
    options, kind = random_options(pick, heads)
    cache = None
    if (fp8_types := rr.runtime.target_for(rr.runtime.default_arch()).fp8_types) and seed % 3 == 0:
        cache = fp8_types[0]
        options |= {
            "k_scale": pick.choice([0.5, np.float32([0.5, 0.75][:kv_heads])]),
            "v_scale": 0.5,
        }
    args = paged(queries, keys, heads, kv_heads, *layout, rr.bf16, cache, seed)
    given = {name: there(x) for name, x in options.items()} | functions(kind, heads, there)
    found = rr.paged_attention(*there(args), **given, return_lse=True)
    wanted = expected_of_pages(*args, **options, **functions(kind, heads, np.asarray))
    assert_close(here(found), wanted)
    assert all(map(torch.equal, found, rr.paged_attention(*there(args), **given, return_lse=True)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("queries", "depth", "causal"), [(2048, 128, False), (2048, 64, True), (1, 128, False)]
)
def test_the_error_is_that_of_flash_attention(queries, depth, causal, dtype):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.manual_seed(0)
    q, k, v = (randn(2, 8, n, depth, dtype=getattr(torch, dtype)) for n in (queries, 2048, 2048))
    theirs = torch.nn.functional.scaled_dot_product_attention
    exact = theirs(q.double(), k.double(), v.double(), is_causal=causal)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = theirs(q, k, v, is_causal=causal)
    assert (rr.attention(q, k, v, causal) - exact).norm() <= 1.1 * (flash - exact).norm()


@pytest.mark.parametrize("size", ["batch", "heads", "queries", "keys"])
def test_empty_sizes(size):
    q, k, v = there(operands(**{size: 0}))
    out, lse = rr.attention(q, k, v, return_lse=True)
    assert out.shape == q.shape and not out.any() and lse.isneginf().all()


def test_one_graph_serves_any_lengths_tables_and_starts():
    args = paged([30, 1, 9], [3000, 3000, 3000], 8, 2, 128, dtype=rr.bf16)
    tensors, graph = there(args), torch.cuda.CUDAGraph()
    rr.paged_attention(*tensors)
    with torch.cuda.graph(graph):
        out = rr.paged_attention(*tensors)
    for lengths, starts in [([3000, 17, 900], [0, 30, 31, 40]), ([1, 2999, 0], [0, 1, 35, 35])]:
        args[3:] = args[3][::-1].copy(), np.int32(lengths), np.int32(starts)
        for tensor, array in zip(tensors[3:], args[3:], strict=True):
            tensor.copy_(there(array))
        graph.replay()
        assert_close(here(out), expected_of_pages(*args))


def test_a_first_call_with_a_function_may_be_captured():
    args, slopes = operands(depths=(72, 72)), np.float32([0.1, 0.2])
    tensors, on_device, graph = there(args), there(slopes), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rr.attention(*tensors, score=lambda s, b, h, i, j: s + on_device[h] * j)
    on_device.neg_()
    graph.replay()
    assert_close(here(out), expected(*args, score=lambda s, b, h, i, j: s - slopes[h] * j))


@pytest.mark.parametrize("has_starts", [False, True])
def test_hostile_tables_touch_nothing_outside_the_arrays(has_starts):
    def between_nans(*shape):
        whole = torch.full((3, *shape), torch.nan, device=DEVICE, dtype=torch.bfloat16)
        whole[1] = randn(*shape)
        return whole

    tokens, pick = 70 if has_starts else 4, random.Random(0)
    q, out = (between_nans(tokens, 8, 128) for _ in range(2))
    k, v = (between_nans(50, 16, 2, 128) for _ in range(2))
    values = [-(2**31), -50, -1, 0, 1, 3, 49, 50, 51, 70, 99, 700, 1025, 2**24, 2**31 - 1]
    for _ in range(30):
        shapes = [(4, 64), (4,), (5,)][: 2 + has_starts]
        tables = [np.int32(pick.choices(values, k=int(np.prod(x)))).reshape(x) for x in shapes]
        rr.paged_attention(q[1], k[1], v[1], *there(tables), out=out[1])
        assert out[1].isfinite().all() and out[::2].isnan().all()


def test_pages_and_sequences_that_start_past_4_gib():
    pages = torch.empty((140_000, 16, 8, 128), device=DEVICE, dtype=torch.bfloat16)
    numbers = [139_999, 5, 131_072, 65_536]
    near, q = randn(4, 16, 8, 128), randn(1, 8, 128)
    pages[numbers] = near
    tables = there([np.int32([numbers]), np.int32([60])])
    wanted = expected_of_pages(here(q), here(near), here(near), np.int32([range(4)]), [60])
    assert_close(here(rr.paged_attention(q, pages, pages, *tables)), wanted)
    far = pages[5::139_994].transpose(1, 2)
    assert_close(here(rr.attention(far, far, far)), expected(*[here(far)] * 3))


def test_streams_run_at_once_and_in_order():
    args = there(paged([1], [20_000], 8, 2, 128, dtype=rr.bf16))
    wanted = [rr.paged_attention(args[0] * sign, *args[1:]) for sign in (1, -1)]
    streams, found = [torch.cuda.Stream() for _ in wanted], []
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, sign in zip(streams, (1, -1), strict=True):
            with torch.cuda.stream(stream):
                q = args[0] * sign
                found.append(rr.paged_attention(q, *args[1:]))
            found.append(rr.paged_attention(q, *args[1:], stream=stream))
    torch.cuda.synchronize()
    assert all(torch.equal(x, wanted[index // 2 % 2]) for index, x in enumerate(found))


def test_a_call_allocates_only_its_result_and_never_synchronises():
    q, k = randn(1, 8192, 8, 64).transpose(1, 2), randn(1, 8192, 2, 64).transpose(1, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = rr.attention(q, k, k, causal=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 1.2 * out.nbytes


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_under_inductor(mode):
    def layer(qkv):
        q, k, v = (qkv * 2).permute(2, 0, 3, 1, 4)
        return rr.attention(q, k, v, causal=True).transpose(1, 2).flatten(2) * 2

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    for _ in range(3):
        qkv = randn(2, 200, 3, 4, 64)
        assert torch.equal(compiled(qkv), layer(qkv))


def test_a_hugging_face_model_generates_as_with_its_own_attention():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, pad_token_id=0, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="rocroller")
    model.to(DEVICE, torch.float16).eval()
    ids = torch.randint(1, 99, (2, 300), device=DEVICE)
    ids[1, :170] = 0
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True}
    found = model.generate(ids, attention_mask=(ids > 0).long(), output_logits=True, **options)
    model.set_attn_implementation("eager")
    mask = torch.nn.functional.pad((ids > 0).long(), (0, 3), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        wanted = model.float()(found.sequences[:, :-1], mask, position_ids=positions).logits
    torch.testing.assert_close(
        torch.stack(found.logits, 1).float(), wanted[:, -4:], rtol=0, atol=0.02
    )
