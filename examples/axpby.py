"""An elementwise kernel with run-time scalars, for vectors of any length, updating in place."""

import numpy as np

import rocroller as rr


def axpby(alpha, x, beta, y):
    return alpha * x + beta * y


vector = rr.spec(1 << 20, rr.f32)
kernel = rr.compile(axpby, 1.0, vector, 1.0, vector, align=1)

x, y = np.random.default_rng(0).normal(size=(2, 10_001)).astype(np.float32)
expected = axpby(2.5, x, -0.5, y)
kernel(2.5, x, -0.5, y, out=y)

np.testing.assert_allclose(y, expected, atol=1e-6)
print(f"{kernel} matches NumPy")
