"""`rr.grouped_matmul` and `rr.moe` on the card. tests/pytorch has more, marked `gpu`."""

import numpy as np
import pytest
from support import experts
from support.experts import assert_close, clamped_swiglu, grouped, layer, mapped, moe
from support.on_gpu import DEVICE, here, there

import rocroller as rr

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture
def chip():
    return rr.runtime.local_gpu().arch.partition(":")[0]


@pytest.mark.parametrize("seed", range(24))
def test_random_products(seed, chip):
    experts.check_random_product(seed, chip, 500, there, here)


@pytest.mark.parametrize("seed", range(16))
def test_random_layers(seed, chip):
    experts.check_random_layer(seed, chip, 1200, there, here)


@pytest.mark.parametrize("form", experts.FORMATS)
def test_each_format(form, chip):
    args = layer(70, 384, 256, 8, form=form, arch=chip)
    fp8 = args[1].dtype if form == "fp8" and rr.target.lookup(chip).fp8_types else None
    found = here(rr.moe(*mapped(there, args)))
    assert_close(found, moe(*args, fp8=fp8), 2**-5 if fp8 else 2**-6)


@pytest.mark.parametrize("routing", ["even", "all to one"])
@pytest.mark.parametrize("tokens", [1, 100_000])
def test_one_token_or_many_and_512_experts(tokens, routing):
    args = layer(tokens, 64, 32, 512, 4)
    if routing == "all to one":
        args[3][...] = 300
    assert_close(here(rr.moe(*mapped(there, args))), moe(*args))


@pytest.mark.parametrize("sizes", [(0, 5, 0, 17, 0), (0, 0, 0, 0, 0)])
def test_empty_and_unaligned_groups(sizes):
    x = torch.ones(32, 16, dtype=torch.bfloat16, device=DEVICE)
    w = x[:16] * torch.arange(1, 6, device=DEVICE)[:, None, None]
    out = rr.grouped_matmul(x, w, there(np.cumsum(sizes)), out=torch.full_like(x, torch.nan))
    rows = [32] * sizes[1] + [64] * sizes[3] + [0] * (32 - sum(sizes))
    assert out.tolist() == [[row] * 16 for row in rows]


@pytest.mark.parametrize("warm_ups", [0, 2])
def test_one_graph_serves_any_routing(warm_ups):
    args = layer(2)
    args[1][-1], args[2][-1], args[3][...] = np.nan, np.nan, [[0, -1], [-1, -1]]
    tensors, graph, activation = mapped(there, args), torch.cuda.CUDAGraph(), clamped_swiglu(1.0)
    for _ in range(warm_ups):
        rr.moe(*tensors, activation)
    with torch.cuda.graph(graph):
        out = rr.moe(*tensors, activation)
    for args[3][...] in ([[0, -1], [-1, -1]], [[-1, -1], [0, -1]], [[2, 1], [1, 1]]):
        tensors[3].copy_(there(args[3]))
        graph.replay()
        assert_close(here(out), moe(*args, activation))


def test_all_is_queued_on_the_stream_and_nothing_waits():
    args, stream = layer(300), torch.cuda.Stream()
    x, *others = mapped(there, args)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    rr.moe(late, *others, stream=stream)  # which compiles, and gives the stream its memory
    stream.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        late.copy_(x)
    out = rr.moe(late, *others, stream=stream)
    assert not stream.query()
    stream.synchronize()
    assert_close(here(out), moe(*args))


def test_no_tokens():
    assert rr.moe(*mapped(there, layer(0))).shape == (0, 64)


def test_hostile_indices_touch_nothing_outside_the_arrays():
    def between_nans(array):
        whole = there(np.stack([array * np.nan, array, array * np.nan]).astype(array.dtype))
        return whole, whole[1]

    args = layer(200)
    args[3][:5, 0] = [4, -2, 2**32, -(2**63), 2**31 - 1]
    (_, x), (_, w_in), (_, w_out), (around, out) = map(between_nans, [*args[:3], args[0]])
    rr.moe(x, w_in, w_out, *mapped(there, args[3:]), out=out)
    assert_close(here(out), moe(*args))
    for ends in ([150, 2, -7, 90], [2**31 - 1] * 4, [2**40, 0, 2**32 + 1, -(2**63)]):
        rr.grouped_matmul(x, w_in, there(np.int64(ends)), out=out)
        assert out.isfinite().all() and around[::2].isnan().all()


def test_experts_that_lie_gigabytes_apart():
    args = layer(40, count=3)
    tensors, offsets = mapped(there, args), np.int32([3, 20, 38])
    memory = tensors[0].new_empty(2**31 + 2**15)
    for at in (1, 2):
        strides = (2**30, *tensors[at].stride()[1:])
        tensors[at] = memory.as_strided(args[at].shape, strides, 2**13 * at).copy_(tensors[at])
    assert_close(here(rr.moe(*tensors)), moe(*args))
    found = rr.grouped_matmul(tensors[0], tensors[1].mT, there(offsets))
    assert_close(here(found), grouped(args[0], args[1].mT, offsets))


def test_results_of_over_4_gib_are_made_in_parts():
    args = layer(1000, 4096, 64, 4, 8)
    x, w_in, w_out, chosen, weights = mapped(there, args)
    x, chosen, weights = (each.repeat(70, 1, 1) for each in (x, chosen, weights))
    out, wanted = (
        rr.moe(x, w_in, w_out, chosen, weights),
        moe(args[0][:50], *args[1:3], args[3][:50], args[4][:50]),
    )
    assert (out - out[0]).abs().max() <= out[0].abs().max() / 64
    assert_close(here(out[-1, :50]), wanted)
