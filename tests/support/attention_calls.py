"""What the public calls of attention should give, in float64 NumPy, and operands for them."""

import numpy as np

import rocroller as rr


def operands(
    batch=1, heads=2, kv_heads=1, queries=9, keys=21, depths=(32, 32), dtype=rr.f16, seed=0
):
    numbers = np.random.default_rng(seed)
    shapes = [(heads, queries, depths[0]), (kv_heads, keys, depths[0]), (kv_heads, keys, depths[1])]
    return [numbers.normal(size=(batch, *shape)).astype(dtype.numpy) for shape in shapes]


def paged(queries, keys, heads=2, kv_heads=1, depth=32, slots=16, dtype=rr.f16, cache=None, seed=0):
    """The positional arguments of `rr.paged_attention`. Slots that hold no key are NaN."""
    numbers, entries = np.random.default_rng(seed), max(keys) // slots + 2
    table = numbers.permutation(len(keys) * entries).reshape(-1, entries).astype(np.int32)
    q = numbers.normal(size=(sum(queries), heads, depth)).astype(dtype.numpy)
    k, v = np.full((2, table.size, slots, kv_heads, depth), np.nan, (cache or dtype).numpy)
    for pages, count in zip(table, keys, strict=True):
        used = pages[np.arange(count) // slots], np.arange(count) % slots
        k[used], v[used] = numbers.normal(size=(2, count, kv_heads, depth)).astype(k.dtype)
    starts = None if {*queries} == {1} else np.cumsum([0, *queries], dtype=np.int32)
    return [q, k, v, table, np.array(keys, np.int32), starts]


def expected(
    q, k, v, causal=False, scale=None, window=None, mask=None, score=None, sinks=None, first=(0, 0)
):
    """The result and the log-sum-exp. `first` is the b and the i that functions get for row 0."""
    q, k, v = (np.asarray(x).astype(float) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else np.reshape(scale, (-1, 1, 1)).astype(float)
    s = q @ k.mT * scale
    b, h, i, j = np.indices(s.shape)
    ahead = j - (i + k.shape[2] - q.shape[2])
    seen = (abs(ahead) < (window or np.inf)) & ((ahead <= 0) | (not causal))
    positions = b + first[0], h, i + first[1], j
    if score:
        s = np.broadcast_to(score(s, *positions), s.shape).astype(float)
    mask = np.asarray(mask(*positions) if callable(mask) else True if mask is None else mask)
    s = (
        np.where(seen & mask, s, -np.inf)
        if mask.dtype == bool
        else np.where(seen, s + mask, -np.inf)
    )
    lse = np.logaddexp.reduce(s, -1)
    if sinks is not None:
        lse = np.logaddexp(lse, np.asarray(sinks).astype(float)[:, None])
    return np.exp(s - np.where(np.isfinite(lse), lse, 0)[..., None]) @ v, lse


def expected_of_pages(q, k, v, table, lengths, starts=None, k_scale=1.0, v_scale=1.0, **options):
    out, lse = np.zeros((*q.shape[:2], v.shape[-1])), np.full(q.shape[:2], -np.inf)
    starts, slots = range(len(q) + 1) if starts is None else starts, k.shape[1]
    for b, length in enumerate(lengths):
        rows, j = slice(starts[b], starts[b + 1]), np.arange(length)
        keys, values = (
            x[table[b, j // slots], j % slots].astype(float) * np.reshape(factor, (-1, 1))
            for x, factor in ((k, k_scale), (v, v_scale))
        )
        dense = (x.swapaxes(0, 1)[None] for x in (q[rows], keys, values))
        found = expected(*dense, True, first=(b, length - len(q[rows])), **options)
        out[rows], lse[rows] = (x[0].swapaxes(0, 1) for x in found)
    return out, lse


def assert_close(found, wanted):
    """But for the rounding of the weights and of the result. `found` may lack the log-sum-exp."""
    out, *lse = found if isinstance(found, tuple) else (found,)
    step = 2.0 ** -(11 if out.dtype == np.float16 else 8)
    assert out.shape == wanted[0].shape
    np.testing.assert_allclose(out.astype(float), wanted[0], 2 * step, 4 * step)
    for each in lse:
        assert each.dtype == np.float32
        np.testing.assert_allclose(each, wanted[1], 1e-4, 1e-4)
