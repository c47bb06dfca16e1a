"""Prefill a prompt with a soft cap, then decode its last token again from a cache of pages."""

import numpy as np

import rocroller as rr

TOKENS, HEADS, KV_HEADS, DEPTH, PAGE = 40, 4, 2, 64, 16
CAP = 5.0


def capped(s, b, h, i, j):
    return CAP * rr.tanh(s / CAP)


rng = np.random.default_rng(0)
q = rng.normal(size=(TOKENS, HEADS, DEPTH)).astype(np.float16)
k, v = rng.normal(size=(2, TOKENS, KV_HEADS, DEPTH)).astype(np.float16)

by_head = [x.swapaxes(0, 1)[None] for x in (q, k, v)]  # views, which are used as they are
prefill = rr.attention(*by_head, causal=True, score=capped)

page_table, lengths = np.int32([[5, 0, 3]]), np.int32([TOKENS])
k_pages, v_pages = np.full((2, 8, PAGE, KV_HEADS, DEPTH), np.nan, np.float16)
token = np.arange(TOKENS)
slots = page_table[0, token // PAGE], token % PAGE
k_pages[slots], v_pages[slots] = k, v
decoded = rr.paged_attention(q[-1:], k_pages, v_pages, page_table, lengths, score=capped)

keys, values = (np.repeat(x.astype(float), HEADS // KV_HEADS, 1) for x in (k, v))
scores = np.einsum("hd,jhd->hj", q[-1], keys) / np.sqrt(DEPTH)
weights = np.exp(CAP * np.tanh(scores / CAP))
exact = np.einsum("hj,jhd->hd", weights / weights.sum(1, keepdims=True), values)
for last in (prefill[0, :, -1], decoded[0]):
    np.testing.assert_allclose(last, exact, atol=2e-3)
print("the last token matches NumPy, from prefill and from pages")
