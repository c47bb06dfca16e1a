"""An int8 layer with a scale for each token and for each output channel."""

import numpy as np

import rocroller as rr


def layer(x, w, x_scale, w_scale):
    return (x @ w.T * x_scale[:, None] * w_scale).astype(rr.f16)


def quantize_rows(values):
    scale = np.abs(values).max(axis=1) / 127
    return np.round(values / scale[:, None]).astype(np.int8), scale.astype(np.float32)


rng = np.random.default_rng(0)
x, x_scale = quantize_rows(rng.normal(size=(40, 256)))
w, w_scale = quantize_rows(rng.normal(size=(64, 256)))

kernel = rr.compile(layer, x, w, x_scale, w_scale)
y = kernel(x, w, x_scale, w_scale)

np.testing.assert_allclose(y, x.astype(int) @ w.T * np.outer(x_scale, w_scale), rtol=1e-3)
print(f"{kernel} matches NumPy")
