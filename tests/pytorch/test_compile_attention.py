"""Attention in a compiled graph: what is read from its mask, and that the result is PyTorch's."""

import math

import pytest

from rocroller.command import Attention

torch = pytest.importorskip("torch")
from support.compiled import check  # noqa: E402

attention = torch.nn.functional.scaled_dot_product_attention
pytestmark = pytest.mark.slow
BATCH, HEADS, QUERIES, KEYS = 2, 4, 5, 40


def operands(queries=QUERIES, kv_heads=HEADS, dtype=torch.bfloat16):
    q = torch.randn(BATCH, queries, HEADS, 32).transpose(1, 2)
    return [x.to(dtype) for x in (q, *torch.randn(2, BATCH, kv_heads, KEYS, 32))]


def only_attention(plans):
    assert not plans.left
    (step,) = [each for each in plans.kernels if isinstance(each.command, Attention)]
    return step


# Name -> a mask of (i, j, an offset in memory, padding), and (causal, window, shift, array).
MASKS = {
    "aligned with the last key": (lambda i, j, at, pad: j <= i + 35, (True, 0, False, False)),
    "a static cache": (lambda i, j, at, pad: j <= i + at, (True, 0, True, False)),
    "strictly before": (lambda i, j, at, pad: i + at > j - 2, (True, 0, True, False)),
    "negated": (lambda i, j, at, pad: ~(j > i + at), (True, 0, True, False)),
    "a window": (
        lambda i, j, at, pad: (j > i + at - 6) & (j <= i + at),
        (True, 6, True, False),
    ),
    "padding": (lambda i, j, at, pad: (j <= i + at) & pad[:, None, None], (True, 0, True, True)),
    "an offset for each sequence": (
        lambda i, j, at, pad: j <= i + pad.long()[:, 1, None, None, None] + 9,
        (True, 0, True, False),
    ),
    "no query sees anything": (lambda i, j, at, pad: j <= i - at - 9, (True, 0, True, False)),
    "far beyond the keys": (lambda i, j, at, pad: j <= i + (at + 2**40), (False, 0, False, True)),
    "only a lower limit": (lambda i, j, at, pad: j >= i + at, (False, 0, False, True)),
    "either": (lambda i, j, at, pad: (j <= i + at) | (j == 39), (False, 0, False, True)),
    "twice as fast": (lambda i, j, at, pad: j <= 2 * i, (False, 0, False, True)),
    "added infinities": (
        lambda i, j, at, pad: torch.where(j <= i + at, 0.0, -math.inf).bfloat16(),
        (True, 0, True, False),
    ),
    "a triangle": (
        lambda i, j, at, pad: pad.new_ones(QUERIES, KEYS).tril(35),
        (True, 0, False, False),
    ),
    "a bias": (lambda i, j, at, pad: ((i - j).abs() / -8).bfloat16(), (False, 0, False, True)),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name, device):
    make, wanted = MASKS[name]

    def function(q, k, v, at, pad):
        i, j = (torch.arange(n, device=q.device) for n in (QUERIES, KEYS))
        return attention(q, k, v, make(i[:, None], j[None], at, pad))

    pad = torch.rand(BATCH, KEYS) > 0.3
    pad[:, 0], pad[0, 1], pad[1, 1] = True, True, False
    if name == "no query sees anything" and device != "cpu":
        pytest.skip("PyTorch's kernels differ among themselves there")
    plans = check(function, *operands(), torch.tensor(11), pad, device=device)
    command = only_attention(plans).command
    assert (command.causal, command.window, bool(command.shift), bool(command.looked_up)) == wanted


@pytest.mark.parametrize("queries", [1, QUERIES, KEYS])
def test_is_causal_aligns_the_first_query_and_key(queries, device):
    plans = check(lambda *a: attention(*a, is_causal=True), *operands(queries), device=device)
    assert only_attention(plans).command.causal


@pytest.mark.parametrize("dynamic", [False, True])
def test_repeated_keys_are_read_once(dynamic, device):
    def function(q, k, v, mask):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return attention(q, k, v, mask, scale=0.3).transpose(1, 2).flatten(2)

    args = *operands(kv_heads=2), torch.rand(BATCH, 1, QUERIES, KEYS) > 0.2
    plans = check(function, *args, device=device, dynamic=dynamic)
    sizes = only_attention(plans).sizes
    assert sizes["h"] == 2 * sizes["kv"]


def test_shared_heads_and_keys_that_are_transposed(device):
    q, k, v = operands(kv_heads=1)
    plans = check(
        lambda *a: attention(*a, enable_gqa=True), q, k.mT.contiguous().mT, v, device=device
    )
    assert only_attention(plans).sizes["kv"] == 1


def test_other_types_are_left_to_pytorch(device):
    plans = check(lambda *a: attention(*a) * 2, *operands(dtype=torch.float32), device=device)
    assert plans.left == ["attention"]
