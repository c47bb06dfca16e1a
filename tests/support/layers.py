"""Row kernels and several products, each beside plain NumPy in f64. Any chip can run these."""

import numpy as np

import rocroller as rr


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rms_norm(x, w, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w


def layer_norm(x, w):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + w


def with_residual(x, w, norm):
    return norm(x + w, w), x + w, abs(x).max(-1), x.min(-1, keepdims=True)


# Name -> a function of rows x and a vector w, as we trace it and as NumPy computes it.
ROWS = {
    "softmax": (lambda x, w: rr.softmax(x * w), lambda x, w: softmax(x * w)),
    "rms_norm": (rr.rms_norm, rms_norm),
    "layer_norm": (lambda x, w: rr.layer_norm(x, w, w), layer_norm),
    "sum": (lambda x, w: (x * w).sum(-1),) * 2,
    "several": (
        lambda x, w: with_residual(x, w, rr.rms_norm),
        lambda x, w: with_residual(x, w, rms_norm),
    ),
}


def silu(x):
    return x / (1 + np.exp(-x))


# Name -> a function of x [M, K] and two weights [N, K].
PRODUCTS = {
    "swiglu": (
        lambda x, g, u: rr.silu(x @ g.T) * (x @ u.T),
        lambda x, g, u: silu(x @ g.T) * (x @ u.T),
    ),
    "two outputs": (lambda x, g, u: (x @ g.T + 1, (u @ x.T).T),) * 2,
    "shared columns": (lambda x, g, u: g @ x.T - 2 * (u @ x.T),) * 2,
}


def normal(*shape, dtype=rr.f32, scale=1.0):
    values = np.random.default_rng(shape).normal(size=shape) * scale
    return values.astype(dtype.numpy)


def weights(m, n, k, dtype):
    x = normal(m, k, dtype=dtype)
    return x, *normal(2, n, k, dtype=dtype, scale=max(k, 1) ** -0.5)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_close(results, exact, *args):
    """Each result is the exact one, to the rounding of its type and of a sum in f32."""
    import ml_dtypes

    expected = exact(*(arg.astype(np.float64) for arg in args))
    for result, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert result.shape == wanted.shape
        info = ml_dtypes.finfo(result.dtype)
        slack = 1e-5 * np.abs(wanted).max(initial=0) + float(info.smallest_subnormal)
        np.testing.assert_allclose(result.astype(np.float64), wanted, float(info.eps), slack)


def run(kernel, *args):
    """The kernel's results, with no finding if it is emulated."""
    launch = kernel.bind(*args)
    report = launch.run()
    assert not (report and report.findings)
    return launch.outputs if len(launch.outputs) > 1 else launch.outputs[0]


def whole_numbers(*shape, dtype=rr.f16):
    """So small that sums of their products are exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype.numpy)


def _gated_lora(x, w, t, b):
    fused = (x @ w.T + 2 * (t @ b.T)).astype(np.float32)
    return fused[:, ::2] - 3 * fused[:, 1::2]


# Name -> a function of x [M, K], w [N, K], t [M, R] and b [N, R].
LORAS = {
    "plain": lambda x, w, t, b: (x @ w.T + t @ b.T).astype(np.float32),
    "scaled, among other terms": lambda x, w, t, b: (
        0.5 * (t @ b.T) - (t[:, :1] + x @ w.T) + 1
    ).astype(np.float32),
    "not linear": lambda x, w, t, b: (x @ w.T - abs(b @ t.T).T).astype(np.float32),
    "two halves": _gated_lora,
}


def take(table, ids):
    """`table[ids]`, with 0 for an index that is out of range."""
    if not isinstance(table, np.ndarray):
        return table[ids]
    is_inside = (ids >= 0) & (ids < len(table))
    padded = np.concatenate([table, np.zeros_like(table, shape=(1, *table.shape[1:]))])
    return padded[np.where(is_inside, ids, len(table))]


def rotate_half(x):
    half = x.shape[-1] // 2
    return np.concatenate([-x[..., half:], x[..., :half]], -1)


def _rotary(q, k, cos, sin, positions):
    cos, sin = (take(table, positions)[:, None] for table in (cos, sin))
    return tuple(x * cos + rotate_half(x) * sin for x in (q, k))


def _halves(x, w):
    both = (x @ w.T).astype(np.float32)
    return rr.relu(both[:, : len(w) // 2]) * both[:, len(w) // 2 :]


def _margin(x, ids):
    return x.max(-1) - np.take_along_axis(x, ids[:, None], -1)[:, 0]


def _ids(rows, low, high, dtype="i8"):
    return np.random.default_rng(rows).integers(low, high, rows).astype(dtype)


_x = whole_numbers
# Name -> a function that NumPy also computes exactly, and its arguments for a number of rows.
VIEWS = {
    "rotary": (
        _rotary,
        lambda m: (_x(m, 8, 128), _x(m, 2, 128), *_x(2, 50, 128), _ids(m, -2, 53)),
    ),
    "interleaved": (lambda x: x[:, ::2] * x[:, 1::2], lambda m: (_x(m, 512),)),
    "split": (
        lambda x: (x[:, :256] + 1, x[:, 256:320], -x[:, 320:]),
        lambda m: (_x(m, 384),),
    ),
    "reversed": (lambda x: x[:, ::-1] - x, lambda m: (_x(m, 100),)),
    "joined and summed": (
        lambda x, y: np.concatenate([x, 2 * y], -1).astype(np.float32).sum(-1),
        lambda m: (_x(m, 256), _x(m, 24)),
    ),
    "embedding": (
        lambda table, ids: 3 * take(table, ids),
        lambda m: (_x(70, 1024), _ids(m, -3, 75)),
    ),
    "narrow table": (take, lambda m: (_x(70, 3), _ids(m, -3, 75, "i4"))),
    "one of each row": (_margin, lambda m: (_x(m, 3000), _ids(m, 0, 3000))),
    "halves of a product": (_halves, lambda m: (_x(m, 128), _x(2 * 144, 128))),
}
