"""Attention whose sequences must have the same bits in any batch, on any device."""

from typing import NamedTuple

import numpy as np

import rocroller as rr
from support.invariance import bits, in_each_batch, run


class Heads(NamedTuple):
    count: int = 4
    of_keys: int = 2
    size: int = 64

    def operands(self, length):
        """Those of 21 sequences. Unlike `noise`, they give many keys some weight."""
        rng = np.random.default_rng(0)
        shapes = ((21, heads, length, self.size) for heads in (self.count, *[self.of_keys] * 2))
        return [rng.standard_normal(shape, np.float32).astype(rr.bf16.numpy) for shape in shapes]


def attended(place, arrays, typical, **options):
    """The results with their log-sum-exps, as [batch, heads, queries, 1 + head size]."""

    def attend(q, k, v, mask=None):
        return rr.attention(q, k, v, mask=mask, return_lse=True, **options)

    args = [place.there(np.ascontiguousarray(each)) for each in arrays]
    out, lse = run(place, attend, args, **typical)
    return np.concatenate([lse[..., None], out.astype(np.float32)], -1)


def attention_bits(place, heads, queries, keys, most_sequences, **options):
    q, k, v = heads.operands(keys)

    def outcome(rows, batch):
        return attended(place, (q[rows, :, -queries:], k[rows], v[rows]), {"b": batch}, **options)

    return in_each_batch(outcome, most_sequences, (1, 7, 300))


def padded_bits(place, heads, length, padded, causal):
    """A prompt alone, and padded on the right with other tokens that a mask hides."""
    q, k, v = (each[:1] for each in heads.operands(padded))
    i, j = np.ogrid[:padded, :padded]
    mask = (j < length) & ((j <= i) | (not causal))
    results = [
        attended(place, [each[:, :, :length] for each in (q, k, v)], {}, causal=causal),
        attended(place, (q, k, v, mask), {"b": 7}),
        attended(place, (q, k, v, mask), {"b": 300, "i": 2048, "j": 2048}, causal=causal),
    ]
    return {bits(each[:, :, :length]) for each in results}


def padded_decode_bits(place, heads, length, padded):
    q, k, v = (each[:1] for each in heads.operands(padded))
    alone = attended(place, (q[:, :, :1], k[:, :, :length], v[:, :, :length]), {})
    masked = attended(place, (q[:, :, :1], k, v, np.arange(padded) < length), {"b": 7})
    return {bits(alone), bits(masked)}


def paged_bits(place, heads, length, queries, most_sequences, slots=16, **options):
    """Beside sequences of other lengths, and with a table that is as wide as the longest needs.
    Without a number of `queries`, each sequence has one and there are no starts."""
    q, *cache = heads.operands(-(-2 * length // slots) * slots)
    shape = -1, slots, heads.of_keys, heads.size
    pages = [place.there(each.swapaxes(1, 2).reshape(shape)) for each in cache]
    table = np.arange(len(pages[0]), dtype=np.int32).reshape(21, -1)
    lengths = np.int32([length, *np.linspace(length // 3, 2 * length, 20)])

    def attend(*args):
        return rr.paged_attention(*args, return_lse=True, **options)

    def outcome(rows, batch):
        counts = np.where(rows, 1 + rows % 3 * 10, queries) if queries else np.ones_like(rows)
        tokens = np.concatenate(
            [q[r, :, :n].swapaxes(0, 1) for r, n in zip(rows, counts, strict=True)]
        )
        starts = np.int32([0, *counts.cumsum()])
        tables = table[rows, : -(-lengths[rows].max() // slots)].copy(), lengths[rows]
        others = map(place.there, (*tables, starts) if queries else tables)
        typical = {"b": batch, "i": batch * len(tokens) // len(rows)}
        out, lse = run(place, attend, (place.there(tokens), *pages, *others), **typical)
        return np.split(np.concatenate([lse[..., None], out.astype(np.float32)], -1), starts[1:])

    return in_each_batch(outcome, most_sequences, (1, 7, 300))


def paged_chunk_bits(place, heads, length, slots=16):
    """The last token's result with `query_starts`: in its whole prompt, and as a decode step."""
    q, *cache = (each[0].swapaxes(0, 1).copy() for each in heads.operands(length))
    pages = [each.reshape(-1, slots, heads.of_keys, heads.size) for each in cache]
    tables = np.arange(length // slots, dtype=np.int32)[None], np.int32([length])

    def attend(*args):
        return rr.paged_attention(*args, return_lse=True)

    def last(count, **typical):
        args = map(place.there, (q[-count:], *pages, *tables, np.int32([0, count])))
        return b"".join(bits(each[-1]) for each in run(place, attend, [*args], **typical))

    return {last(length, b=300, i=300 * length), last(1)}


def chunked_bits(place, heads, length, **options):
    """The last tokens' results: in the whole prompt, and in shorter chunks of it."""
    q, k, v = (each[:1] for each in heads.operands(length))
    chunks = (q[:, :, -count:] for count in (length, 237, 100))
    results = (attended(place, (x, k, v), {}, causal=True, **options) for x in chunks)
    return {bits(each[:, :, -100:]) for each in results}
