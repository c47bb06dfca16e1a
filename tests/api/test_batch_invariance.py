"""The setting batch_invariant, on the emulator and on the simulator of Hopper."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from support import invariance, invariant_attention
from support.attention_calls import assert_close, expected
from support.invariance import F32, Place, noise, stepped
from support.invariant_attention import Heads
from support.ptx import simulated_hopper

import rocroller as rr
from rocroller.runtime import tuning_table

HOPPER, HEADS = "sm_90a", Heads()
X, W = rr.spec((16, 4096), rr.bf16), rr.spec((1024, 4096), rr.bf16)


def product(kind, n=32):
    return partial(invariance.product_bits, kind=kind, n=n, k=1152, most_rows=9)


def other_commands(kind, n=32, k=1152):
    return partial(invariance.other_commands_bits, kind=kind, n=n, k=k)


def attention(function, **arguments):
    return partial(function, heads=HEADS, **arguments)


# Each gives the distinct bits of one row, and is run on these chips.
CASES = {
    "bf16": (product("bf16"), "gfx942 gfx908 gfx1100 gfx1201 gfx1250"),
    "f32": (product("f32"), "gfx90a"),
    "int4": (product("int4"), "gfx950 sm_90a"),
    "fp8_blocks": (product("fp8_blocks", 128), "gfx942 gfx1201 gfx1250"),
    "mxfp4": (product("mxfp4"), "gfx950"),
    "other_commands": (other_commands("bf16", k=1000), "gfx90a sm_90a"),
    "lora": (partial(invariance.lora_bits, n=32, k=1000, most_rows=9), "gfx942"),
    "batched": (partial(invariance.batched_bits, n=32, k=1000, most_matrices=2), "gfx950 sm_90a"),
    "grouped": (partial(invariance.grouped_bits, kind="bf16", n=32, k=1000, most_rows=9), "gfx942"),
    "moe": (
        partial(invariance.moe_bits, of_x=F32, of_w=F32, hidden=512, inner=64, batches=(1, 7, 300)),
        "gfx950",
    ),
    "layer_norm": (
        partial(invariance.rows_bits, function=invariance.layer_norm, width=768, most_rows=5),
        "gfx942 gfx1201 gfx1250 sm_90a",
    ),
    "long_rows": (
        partial(invariance.rows_bits, function=invariance.softmax, width=40001, most_rows=2),
        "gfx950",
    ),
    "other_reductions": (
        partial(invariance.other_reductions_bits, width=1000, padded=4500),
        "gfx942 gfx1030 sm_90a",
    ),
    "prefill": (
        attention(
            invariant_attention.attention_bits, queries=200, keys=200, most_sequences=2, causal=True
        ),
        "gfx950",
    ),
    "decode": (
        attention(invariant_attention.attention_bits, queries=1, keys=1100, most_sequences=2),
        "gfx908",
    ),
    "paged_decode": (
        attention(invariant_attention.paged_bits, length=1100, queries=0, most_sequences=3),
        "gfx942",
    ),
    "paged_window": (
        attention(
            invariant_attention.paged_bits, length=400, queries=90, most_sequences=1, window=200
        ),
        "sm_90a",
    ),
    "paged_chunk": (
        attention(invariant_attention.paged_bits, length=300, queries=50, most_sequences=3),
        "gfx90a",
    ),
    "paged_step": (
        partial(invariant_attention.paged_chunk_bits, heads=Heads(1, 1), length=528),
        "gfx942",
    ),
    "padded": (
        attention(invariant_attention.padded_bits, length=150, padded=280, causal=True),
        "gfx942",
    ),
    "padded_encoder": (
        attention(invariant_attention.padded_bits, length=150, padded=280, causal=False),
        "gfx1100",
    ),
    "padded_decode": (
        attention(invariant_attention.padded_decode_bits, length=1100, padded=1700),
        "gfx950 sm_90a",
    ),
    "chunks": (
        partial(invariant_attention.chunked_bits, heads=Heads(1, 1), length=400, window=300),
        "gfx950 sm_90a",
    ),
}
QUICK = {(name, "gfx942") for name in ("bf16", "layer_norm", "other_reductions")}


@pytest.fixture
def invariant():
    with rr.settings.override(batch_invariant=True):
        yield


def linear(x, w):
    return x @ w.T


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=() if (name, arch) in QUICK else pytest.mark.slow)
        for name, (_, chips) in CASES.items()
        for arch in chips.split()
    ],
)
def test_a_row_has_one_set_of_bits_just_with_the_setting(name, arch):
    distinct_bits, place = CASES[name][0], Place(arch, noise if arch == HOPPER else stepped)
    with simulated_hopper() if arch == HOPPER else nullcontext():
        assert len(distinct_bits(place)) > 1, "these inputs do not show the order"
        with rr.settings.override(batch_invariant=True):
            assert len(distinct_bits(place)) == 1


@pytest.mark.parametrize(
    ("arch", "queries", "keys"),
    [
        ("gfx942", 1, 1300),
        pytest.param("gfx950", 300, 700, marks=pytest.mark.slow),
        pytest.param(HOPPER, 40, 700, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("window", [None, 600])
def test_attention_that_runs_backwards_is_right(invariant, arch, queries, keys, window):
    q, k, v = (each[:1] for each in Heads(2, 1).operands(keys))
    q, options = q[:, :, -queries:], {"causal": True, "window": window}
    with simulated_hopper() if arch == HOPPER else nullcontext():
        result = rr.attention(q, k, v, arch=arch, **options)
    assert_close(result, expected(q, k, v, **options))


@pytest.mark.parametrize("width", [5, 3000, pytest.param(140_000, marks=pytest.mark.slow)])
def test_sums_in_a_fixed_order_are_right(invariant, width):
    x = np.random.default_rng(0).integers(-9, 9, (3, width)).astype(np.float32)
    for layout in (x, np.asfortranarray(x)):
        np.testing.assert_array_equal(rr.jit(lambda x: x.sum(-1))(layout), x.sum(-1))


def test_a_jitted_function_follows_the_setting():
    x, w, jitted = stepped(3, 1152), stepped(32, 1152), rr.jit(invariance.product)
    usual = [jitted(x, w) for _ in range(2)]
    with rr.settings.override(batch_invariant=True):
        assert jitted.kernel(x, w).solution.fixed_order
        assert (jitted(x, w) != usual[0]).any()
    assert jitted(x, w).tobytes() == usual[0].tobytes()


@pytest.mark.parametrize("arch", ["gfx950", HOPPER])
def test_the_rest_of_a_solution_still_follows_the_batch(invariant, arch):
    command = rr.compile(linear, X, W, arch=arch).command
    few, many = (
        rr.Solution.choose(command, arch, {"m": m, "n": 4096, "k": 4096}) for m in (1, 8192)
    )
    assert few.fixed_order
    assert many.fixed_order
    assert few.tile[0] * few.tile[1] * 8 < many.tile[0] * many.tile[1]


def test_what_is_exact_in_any_order_is_chosen_as_ever(invariant):
    integers = (rr.spec(each.shape, rr.i8) for each in (X, W))
    kernels = rr.compile(linear, *integers), rr.compile(lambda x: x.max(-1), X)
    assert not any(kernel.solution.fixed_order for kernel in kernels)


def test_a_stated_solution_is_put_in_order(invariant):
    kernel = rr.compile(linear, X, W, solution=rr.Solution(tile=(32, 96, 64)))
    assert (kernel.solution.tile, kernel.solution.fixed_order) == ((32, 96, 64), True)
    assert rr.compile(linear, X, W, solution={"waves": (1, 2)}).solution.waves == (1, 2)


@pytest.mark.parametrize(
    ("arch", "solution", "need"),
    [
        ("gfx942", {"split_k": 2}, "split_k=1"),
        ("gfx942", rr.Solution(tile=(64, 64, 32)), r"tile\[2\]=64"),
        ("gfx950", rr.Solution(stagger=8, k_waves=2), "k_waves=1, stagger=1"),
        (HOPPER, {"stream_k": "Standard"}, "stream_k='None'"),
        (HOPPER, {"fixed_order": False}, "fixed_order"),
    ],
)
def test_a_solution_with_another_order_is_refused(invariant, arch, solution, need):
    with pytest.raises(rr.Error, match=f"batch.invarian.* needs {need}"):
        rr.compile(linear, X, W, arch=arch, solution=solution)


def test_products_of_two_formats_cannot_share_a_kernel(invariant):
    w = stepped(32, 256)
    with pytest.raises(rr.Error, match="compile a kernel for each"):
        rr.compile(lambda x, g, u: (x @ g.T) * (x @ u.T), w, w, rr.quantize(w, rr.fp4))


@pytest.mark.parametrize(("split_k", "is_taken"), [(1, True), (2, False)])
def test_a_tuned_solution_is_taken_only_if_it_keeps_the_order(tmp_path, split_k, is_taken):
    solution = rr.Solution(tile=(32, 96, 64), split_k=split_k)
    sizes = {"m": 16, "n": 1024, "k": 4096}
    key = tuning_table.key_of(rr.compile(linear, X, W).command, "gfx942", sizes)
    path = tmp_path / "table.json"
    path.write_text(tuning_table.dumps({key: tuning_table.Entry(solution, 1.0, "measured")}))
    with rr.settings.override(tuning_table=str(path), batch_invariant=True):
        chosen = rr.compile(linear, X, W).solution
    assert (chosen.tile == solution.tile) == is_taken
    assert (chosen.fixed_order, chosen.split_k) == (True, 1)
