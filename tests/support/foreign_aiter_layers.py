"""Launching AITER's attention, paged attention and expert binaries, as its host code does.

Each function gives the report, the result, and the result that NumPy gives.
"""

import numpy as np

from rocroller import emulator
from support.foreign_aiter import BF16, in_slots, shuffled

HEAD_SIZE = 128


def _attended(q, k, v, visible=True):
    """For arrays of [..., position, head size]."""
    q, k, v = (each.astype(float) for each in (q, k, v))
    weights = np.exp(q @ k.swapaxes(-1, -2) / HEAD_SIZE**0.5) * visible
    return weights @ v / weights.sum(-1, keepdims=True)


def attention(code_object, is_causal, length=512, heads=2):
    """Arrays are [batch, position, head, head size], and all heads share one of keys."""
    random, tile = np.random.default_rng(0), 256
    q, k, v = (random.normal(size=(1, length, h, HEAD_SIZE)).astype(BF16) for h in (heads, 1, 1))
    out = np.zeros_like(q)
    (q_batch, q_row, q_head, _), (k_batch, k_row, k_head, _) = q.strides, k.strides
    q_steps, k_steps = [q_row, q_head, q_batch], [k_row, k_head, k_batch]
    fields = [out, q, k, v, None, HEAD_SIZE**-0.5, length, q_row, tile * q_row, q_head, q_batch]
    fields += [heads, *k_steps, 3 if is_causal else 5, 0, length, HEAD_SIZE, HEAD_SIZE, heads]
    fields += [*k_steps, *q_steps, None, None, 4 * length, None, None]
    fields += [None] * 9  # the host's struct goes on, with fields for other kernels
    grid = length // tile // (2 if is_causal else 1), heads, 1  # causal tiles go in pairs
    report = emulator.run(code_object, grid, 512, in_slots(fields))
    visible = np.tri(length) if is_causal else True
    expected = _attended(*(each.swapaxes(1, 2) for each in (q, k, v)), visible)
    return report, out.swapaxes(1, 2), expected


def paged_attention(code_object, lengths=(37, 300, 700), kv_heads=2, group=8, page=16):
    random, most = np.random.default_rng(0), -(-max(lengths) // page)
    q = random.normal(size=(len(lengths), kv_heads, group, HEAD_SIZE)).astype(BF16)
    k, v = random.normal(size=(2, len(lengths) * most, kv_heads, page, HEAD_SIZE)).astype(BF16)
    table = random.permutation(len(k)).astype(np.int32).reshape(len(lengths), most)
    # In a page, 16 bytes of K run along the head, and 16 bytes of V along the positions.
    k_pages = k.reshape(len(k), kv_heads, page, -1, 8).swapaxes(2, 3).copy()
    v_pages = v.reshape(len(v), kv_heads, -1, 8, HEAD_SIZE).swapaxes(3, 4).copy()
    out, scale = np.zeros_like(q), float(np.log2(np.e) / HEAD_SIZE**0.5)
    fields = [out, q, k_pages, v_pages, table, np.array(lengths, np.int32), None, None, scale]
    fields += [most, kv_heads, q.strides[0], *k.strides[:2], 0, group, None]
    report = emulator.run(code_object, (kv_heads, len(lengths)), 256, in_slots(fields))

    def cached(pages, sequence):
        rows = pages[table[sequence]].swapaxes(0, 1).reshape(kv_heads, -1, HEAD_SIZE)
        return rows[:, : lengths[sequence]]

    expected = [_attended(q[each], cached(k, each), cached(v, each)) for each in range(len(q))]
    return report, out, np.array(expected)


def _operand(values, element):
    """The codes, each row's scale if they are int8, and the values that they stand for."""
    if element is BF16:
        return values.astype(BF16), None, values.astype(BF16).astype(float)
    scales = (abs(values).max(-1, keepdims=True) / 127).astype(np.float32)
    codes = np.rint(values / scales).astype(element)
    return codes, scales, codes * scales.astype(float)


def experts(code_object, element=BF16, tokens=45, count=3, top=2, hidden=1024, inner=512):
    """A layer with SiLU and no gate. Each expert's tokens come in tiles of 32."""
    random, tile = np.random.default_rng(0), 32
    x_codes, for_x, x = _operand(random.normal(size=(tokens, hidden)), element)
    ups, for_ups, w_in = _operand(random.normal(0, hidden**-0.5, (count, inner, hidden)), element)
    downs, for_downs, w_out = _operand(random.normal(0, 0.04, (count, hidden, inner)), element)
    chosen, weights = (
        random.random((tokens, count)).argsort()[:, :top],
        random.random((tokens, top)),
    )
    slots, slot_weights, tile_experts, expected = [], [], [], np.zeros(x.shape)
    for expert in range(count):
        rows, choices = np.nonzero(chosen == expert)
        padding = -len(rows) % tile
        slots += [*(choices << 24 | rows), *[top << 24 | tokens] * padding]
        slot_weights += [*weights[rows, choices], *[0] * padding]
        tile_experts += [expert] * ((len(rows) + padding) // tile)
        h = x[rows] @ w_in[expert].T
        result = h / (1 + np.exp(-h)) @ w_out[expert].T
        expected[rows] += weights[rows, choices, None] * result

    if for_x is not None:  # a token is smoothed and quantised anew for each of its experts
        x_codes, for_x = (np.tile(each, (top, 1)) for each in (x_codes, for_x))
    out, smoothing = np.zeros(x.shape, BF16), np.ones((count, inner), np.float32)
    fields = [out, x_codes, shuffled(np.concatenate(ups)), np.int32([len(slots), tokens])]
    fields += [shuffled(np.concatenate(downs)), for_x, for_ups, for_downs, smoothing]
    fields += [np.int32(slots), np.float32(slot_weights), np.int32(tile_experts)]
    fields += [hidden, inner, tokens, count, *(a.strides[-2] for a in (x_codes, ups, downs, out))]
    fields += [
        ups[0].nbytes,
        downs[0].nbytes,
        4 * inner,
        4 * hidden,
        4 * inner,
        top,
        0,
        inner // 512,
    ]
    report = emulator.run(code_object, (inner // 512, len(tile_experts)), 256, in_slots(fields))
    return report, out, expected
