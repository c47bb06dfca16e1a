"""Residual add, RMSNorm and FP8 with a scale for each token, in one pass over the rows."""

import numpy as np

import rocroller as rr

FP8_MAX = 448


def add_norm_quantize(x, residual, weight):
    total = x + residual
    normed = rr.rms_norm(total.astype(rr.f32), weight)
    scale = rr.maximum(abs(normed).max(-1, keepdims=True), 1e-12) / FP8_MAX  # a row may be all 0
    return total, (normed / scale).astype(rr.fp8), scale


rng = np.random.default_rng(0)
x, residual = rng.normal(size=(2, 24, 512)).astype(np.float16)
weight = rng.normal(size=512).astype(np.float16)

layer = rr.jit(add_norm_quantize, arch="gfx950")  # gfx942 would need rr.fp8_fnuz, up to 240
total, codes, scale = layer(x, residual, weight)

exact = x.astype(float) + residual
expected = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-6) * weight
np.testing.assert_array_equal(total, x + residual)
np.testing.assert_allclose(scale[:, 0], abs(expected).max(-1) / FP8_MAX, rtol=1e-5)
np.testing.assert_allclose(codes.astype(float), expected / scale, rtol=1 / 16, atol=2**-10)
print(f"{layer.kernel(x, residual, weight)} matches NumPy")
