"""Rotary embedding of queries and keys in one kernel, which looks up each token's angles."""

import numpy as np

import rocroller as rr


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return rr.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def rotary(q, k, cos_table, sin_table, positions):
    cos, sin = cos_table[positions][:, None], sin_table[positions][:, None]
    return rotate(q, cos, sin).astype(q.dtype), rotate(k, cos, sin).astype(k.dtype)


rng = np.random.default_rng(0)
q = rng.normal(size=(12, 8, 64)).astype(np.float16)  # tokens, heads, features
k = rng.normal(size=(12, 2, 64)).astype(np.float16)  # four query heads share each of these
angles = np.outer(np.arange(256), 10000 ** (-np.arange(32) / 32)).astype(np.float32)
args = q, k, np.cos(angles), np.sin(angles), rng.integers(0, 256, 12)

kernel = rr.compile(rotary, *args)
for result, expected in zip(kernel(*args), rotary(*args), strict=True):  # its own reference
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-6)
print(f"{kernel} matches NumPy")
