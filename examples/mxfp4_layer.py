"""A layer with 4-bit block-scaled weights and activations, made from float ones. For gfx950."""

import numpy as np

import rocroller as rr


def layer(x, w, bias):
    return x @ w.T + bias


rng = np.random.default_rng(0)
x, w, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((32, 512), (64, 512), 64))

w4 = rr.shuffle(rr.quantize(w, rr.fp4))  # once; rr.scaled wraps a checkpoint's bytes instead
x4 = rr.quantize(x, rr.fp4)
kernel = rr.compile(layer, x4, w4, bias, arch="gfx950")
y = kernel(x4, w4, bias)

np.testing.assert_allclose(y, layer(x4.dequantize(), w4.dequantize(), bias), atol=1e-3)
loss = np.linalg.norm(y - layer(x, w, bias)) / np.linalg.norm(y)
print(f"{kernel} matches NumPy; quantizing changed the result by {loss:.0%}")
