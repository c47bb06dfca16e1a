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


def assert_close(results, exact, *args):
    """Each result is the exact one, to the rounding of its type and of a sum in f32."""
    import ml_dtypes

    expected = exact(*(arg.astype(np.float64) for arg in args))
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (results, expected)), strict=True)
    for result, wanted in pairs:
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
