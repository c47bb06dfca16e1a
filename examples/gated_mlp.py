"""The first half of a gated MLP: the gate's product, its SiLU and the gating are one kernel."""

import numpy as np

import rocroller as rr


def gate(x, w, up):
    return rr.silu(x @ w.T) * up


rng = np.random.default_rng(0)
x = rng.normal(size=(2, 24, 64)).astype(rr.bf16.numpy)  # batch, sequence, features
w_gate, w_up = rng.normal(scale=0.125, size=(2, 160, 64)).astype(rr.bf16.numpy)

up = rr.matmul(x, w_up.T)
kernel = rr.compile(gate, x, w_gate, up)
hidden = kernel(x, w_gate, up)

z = x.astype(float) @ w_gate.T.astype(float)
expected = z / (1 + np.exp(-z)) * (x.astype(float) @ w_up.T.astype(float))
np.testing.assert_allclose(hidden.astype(float), expected, rtol=1e-2, atol=1e-4)
print(f"{kernel} matches NumPy")
