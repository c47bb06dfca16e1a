"""A linear layer with a LoRA adapter. The adapter's second product joins the layer's own kernel."""

import numpy as np

import rocroller as rr


@rr.jit
def adapted(x, w, t, b, scale):
    return x @ w.T + scale * (t @ b.T)


rng = np.random.default_rng(0)
x = rng.normal(size=(24, 256)).astype(np.float16)
w, a, b = (
    rng.normal(scale=1 / 16, size=shape).astype(np.float16)
    for shape in ((96, 256), (16, 256), (96, 16))  # the adapter has rank 16
)

t = rr.matmul(x, a.T)  # a product's result is no operand of another in the same kernel
y = adapted(x, w, t, b, 2.0)

merged = w.astype(float) + 2 * b.astype(float) @ a
np.testing.assert_allclose(y, x @ merged.T, rtol=2e-3, atol=2e-3)
print(f"{adapted.kernel(x, w, t, b, 2.0)} matches NumPy")
