"""A layer of experts with MXFP4 weights, each token choosing two of eight."""

import numpy as np

import rocroller as rr

TOKENS, HIDDEN, INNER, EXPERTS, CHOSEN = 12, 128, 64, 8, 2

rng = np.random.default_rng(0)
x = rng.normal(size=(TOKENS, HIDDEN)).astype(np.float16)
w_in = rr.quantize(rng.normal(size=(EXPERTS, 2 * INNER, HIDDEN)) / HIDDEN**0.5, rr.fp4)
w_out = rr.quantize(rng.normal(size=(EXPERTS, HIDDEN, INNER)) / INNER**0.5, rr.fp4)

scores = rr.softmax(rng.normal(size=(TOKENS, EXPERTS)).astype(np.float32))
experts = np.argsort(-scores)[:, :CHOSEN]
weights = np.take_along_axis(scores, experts, 1)

y = rr.moe(x, w_in, w_out, experts, weights)

gate, up = np.split(np.einsum("tjnh,th->tjn", w_in.dequantize()[experts], x), 2, -1)
results = np.einsum("tjhi,tji->tjh", w_out.dequantize()[experts], gate / (1 + np.exp(-gate)) * up)
np.testing.assert_allclose(y, np.einsum("tj,tjh->th", weights, results), atol=3e-3)
print("the layer matches NumPy")
