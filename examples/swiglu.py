"""The first half of a gated MLP, from one weight that holds the gate's rows and then the rest."""

import numpy as np

import rocroller as rr


@rr.jit
def swiglu(x, gate_up):
    both = x @ gate_up.T  # never stored: each tile computes its columns of both halves
    half = both.shape[-1] // 2
    return rr.silu(both[..., :half]) * both[..., half:]


rng = np.random.default_rng(0)
x = rng.normal(size=(2, 24, 64)).astype(rr.bf16.numpy)  # batch, sequence, features
gate_up = rng.normal(scale=0.125, size=(2 * 160, 64)).astype(rr.bf16.numpy)

hidden = swiglu(x, gate_up)

gate, up = np.split(x.astype(float) @ gate_up.T.astype(float), 2, axis=-1)
expected = gate / (1 + np.exp(-gate)) * up
np.testing.assert_allclose(hidden.astype(float), expected, rtol=1e-2, atol=1e-4)
print(f"{swiglu.kernel(x, gate_up)} matches NumPy")
