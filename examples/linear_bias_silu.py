"""A linear layer with its bias and activation, as one kernel."""

import numpy as np

import rocroller as rr


def layer(x, w, bias):
    return rr.silu(x @ w.T + bias)


rng = np.random.default_rng(0)
x, w, bias = (rng.normal(size=shape).astype(np.float16) for shape in ((48, 128), (96, 128), 96))

kernel = rr.compile(layer, x, w, bias)
y = kernel(x, w, bias)

z = x.astype(np.float64) @ w.T + bias
np.testing.assert_allclose(y, z / (1 + np.exp(-z)), rtol=1e-3, atol=1e-3)
np.testing.assert_array_equal(kernel(x[:5], w, bias), y[:5])  # sizes are run-time arguments
print(f"{kernel} matches NumPy")
