"""The setting batch_invariant on the card, and what it assumes of the matrix units."""

import numpy as np
import pytest
from support import invariance, invariant_attention
from support.attention_calls import assert_close, expected
from support.invariance import BF16, FORMATS, Place, bits, noise
from support.invariant_attention import Heads
from support.on_gpu import here, there

import rocroller as rr
from rocroller.runtime import default_arch
from rocroller.target import lookup

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

N, K = 512, 4224
# Between them, wgmma's rows run along m and n, with 8 to 256 columns. So weights of 4 bits come
# from registers in some, and from shared memory in others.
HOPPER_DESIGNS = [
    rr.Solution(tile=(8, 64, 256), waves=(1, 1), stages=2),
    rr.Solution(tile=(64, 8, 128), waves=(1, 1), stages=2),
    rr.Solution(tile=(48, 128, 128), waves=(1, 2), stages=3),
    rr.Solution(tile=(128, 96, 128), waves=(2, 1), stages=2),
    rr.Solution(tile=(128, 128, 128), waves=(1, 2), stages=2),
    rr.Solution(tile=(64, 256, 128), waves=(1, 2), stages=2),
]
HEADS = [Heads(8, 2, 128), Heads(3, 3, 64), Heads(4, 1, 256)]


@pytest.fixture
def place():
    with rr.settings.override(batch_invariant=True):
        yield Place(default_arch("gfx942"), noise, there, here)


def needs_its_types(place, kind):
    if "fp8" in kind and not lookup(place.arch).fp8_types:
        pytest.skip(f"{place.arch} has no 8-bit floats")


# What neither the emulator nor the simulator can show


@pytest.mark.parametrize("kind", ["bf16", "f16", "fp8_rows", "int4"])
def test_an_element_has_the_same_bits_at_any_place_in_an_instruction(place, kind):
    needs_its_types(place, kind)
    for seed in range(8):
        x, w = (
            side.of(place, 2, K, seed=seed, rows=np.full(256, row))
            for row, side in enumerate(FORMATS[kind])
        )
        result = here(rr.jit(invariance.product)(x, w))
        assert len({*result.view(np.uint32).flat}) == 1


@pytest.mark.parametrize("kind", ["bf16", "f16", "fp8_rows", "int4", "mxfp4_weights"])
def test_wgmma_gives_the_same_bits_in_any_shape_and_either_way_round(place, kind):
    if lookup(place.arch).is_amd:
        pytest.skip("needs Hopper")
    args = [side.of(place, 300, K, seed=seed) for seed, side in enumerate(FORMATS[kind])]
    results = [rr.jit(invariance.product, solution=each)(*args) for each in HOPPER_DESIGNS]
    first, *others = map(here, results)
    assert [int((each != first).sum()) for each in others] == [0] * len(others)


def test_other_rows_may_hold_anything(place):
    x, w = noise(16, K), there(noise(N, K, seed=1))
    wild = x.copy()
    wild[1:4] = np.float32([np.nan, np.inf, 3e38])[:, None]
    usual, beside = (here(rr.jit(invariance.product)(there(each), w)) for each in (x, wild))
    assert bits(usual[[0, *range(4, 16)]]) == bits(beside[[0, *range(4, 16)]])


# The guarantee


def test_these_inputs_show_the_order(place):
    with rr.settings.override(batch_invariant=False):
        assert len(invariance.product_bits(place, "int4", N, K, 300)) > 1
        assert len(invariant_attention.paged_bits(place, HEADS[0], 1100, 0, 20)) > 1


@pytest.mark.parametrize("kind", FORMATS)
def test_products(place, kind):
    needs_its_types(place, kind)
    assert len(invariance.product_bits(place, kind, N, K, 300)) == 1


@pytest.mark.parametrize("kind", ["bf16", "int4", "fp8_blocks"])
def test_products_in_other_commands(place, kind):
    needs_its_types(place, kind)
    assert len(invariance.other_commands_bits(place, kind, N, K)) == 1


@pytest.mark.parametrize("function", [invariance.product, invariance.rms_norm])
def test_one_row_against_a_hundred_thousand(place, function):
    torch.manual_seed(0)
    w = there(noise(256, 2048) if function is invariance.product else noise(2048))
    x, jitted = torch.randn(100_000, 2048, device=w.device, dtype=w.dtype), rr.jit(function)
    whole = jitted(x, w)
    for row in (0, 54_321, 99_999):
        assert bits(here(jitted(x[row : row + 1], w))) == bits(here(whole[row]))


def test_a_second_depth(place):
    assert len(invariance.lora_bits(place, N, K, 300)) == 1


def test_batched_products(place):
    assert len(invariance.batched_bits(place, 64, K, 20)) == 1


@pytest.mark.parametrize("kind", ["bf16", "int4", "fp8_blocks"])
def test_grouped_products(place, kind):
    needs_its_types(place, kind)
    assert len(invariance.grouped_bits(place, kind, 256, K, 300)) == 1


@pytest.mark.parametrize("kind", ["bf16", "mxfp4_weights", "fp8_blocks"])
def test_experts(place, kind):
    needs_its_types(place, kind)
    assert len(invariance.moe_bits(place, BF16, FORMATS[kind][1], 2048, 256, (1, 7, 300))) == 1


@pytest.mark.parametrize("width", [128, 1001, 4096, 12288, 151936])
def test_rows(place, width):
    for function in (invariance.softmax, invariance.layer_norm):
        assert len(invariance.rows_bits(place, function, width, 20)) == 1


def test_sums_in_other_commands(place):
    assert len(invariance.other_reductions_bits(place, 1000, 8192)) == 1


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (1, 1100)])
def test_attention(place, heads, queries, keys):
    assert (
        len(invariant_attention.attention_bits(place, heads, queries, keys, 20, causal=True)) == 1
    )


@pytest.mark.parametrize(
    ("length", "queries", "window"),
    [(1100, 0, None), (4500, 0, None), (400, 90, None), (400, 90, 200)],
)
def test_pages(place, length, queries, window):
    heads = Heads(2, 1, 128)
    assert (
        len(invariant_attention.paged_bits(place, heads, length, queries, 40, window=window)) == 1
    )


def test_a_step_with_query_starts_against_its_prompt(place):
    assert len(invariant_attention.paged_chunk_bits(place, HEADS[0], 1104)) == 1


@pytest.mark.parametrize("causal", [False, True])
def test_padding_on_the_right(place, causal):
    assert len(invariant_attention.padded_bits(place, HEADS[0], 300, 700, causal)) == 1


def test_padding_after_the_keys_of_a_decode_step(place):
    assert len(invariant_attention.padded_decode_bits(place, HEADS[1], 1100, 1700)) == 1


@pytest.mark.parametrize("window", [None, 300])
def test_chunks_of_a_prompt(place, window):
    assert len(invariant_attention.chunked_bits(place, HEADS[1], 700, window=window)) == 1


@pytest.mark.parametrize(("queries", "window"), [(700, None), (700, 400), (1, None), (1, 1200)])
def test_attention_that_runs_backwards_is_right(place, queries, window):
    q, k, v = (each[:1] for each in HEADS[0].operands(1500 if queries == 1 else queries))
    q, options = q[:, :, -queries:].copy(), {"causal": True, "window": window}
    assert_close(here(rr.attention(*there([q, k, v]), **options)), expected(q, k, v, **options))
