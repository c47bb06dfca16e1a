"""Residual add, RMSNorm and FP8 with a scale for each 128 values, in one pass over the rows."""

import numpy as np

import rocroller as rr

FP8_MAX, BLOCK = 448, 128


@rr.jit(arch="gfx950")  # gfx942 multiplies rr.fp8_fnuz, which goes up to 240
def add_norm_quantize(x, residual, weight):
    total = x + residual
    return total, rr.quantize(rr.rms_norm(total, weight), rr.fp8, block=(1, BLOCK))


rng = np.random.default_rng(0)
x, residual = rng.normal(size=(2, 24, 512)).astype(np.float16)
weight = rng.normal(size=512).astype(np.float16)
w8 = rr.quantize(rng.normal(size=(256, 512)), rr.fp8, block=(BLOCK, BLOCK))  # once, on the host

total, x8 = add_norm_quantize(x, residual, weight)
y = rr.matmul(x8, w8.T, out_dtype=rr.f32, arch="gfx950")  # reads the codes and scales as they are

exact = x.astype(float) + residual
normed = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-6) * weight
scales = abs(normed).reshape(24, -1, BLOCK).max(-1) / FP8_MAX
np.testing.assert_array_equal(total, x + residual)
np.testing.assert_allclose(x8.scales, scales, rtol=1e-5)
np.testing.assert_allclose(x8.dequantize(), normed, rtol=1 / 16, atol=scales.max() * 2**-10)
np.testing.assert_allclose(y, x8.dequantize() @ w8.dequantize().T, atol=1e-3)
print(f"{add_norm_quantize.kernel(x, residual, weight)} matches NumPy")
