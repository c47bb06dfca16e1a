"""Each row's cross-entropy, without storing the probabilities."""

import numpy as np

import rocroller as rr


def cross_entropy(logits, targets):
    wide = logits.astype(rr.f32)
    peak = wide.max(-1, keepdims=True)
    log_total = rr.log(rr.exp(wide - peak).sum(-1, keepdims=True)) + peak
    return (log_total - np.take_along_axis(wide, targets[:, None], axis=-1))[:, 0]


rng = np.random.default_rng(0)
logits = rng.normal(scale=4, size=(6, 5003)).astype(np.float16)
targets = rng.integers(0, 5003, 6)

kernel = rr.compile(cross_entropy, logits, targets)
losses = kernel(logits, targets)

powers = np.exp(logits.astype(float))
expected = -np.log(powers[range(6), targets] / powers.sum(-1))
np.testing.assert_allclose(losses, expected, rtol=1e-5)
print(f"{kernel} matches NumPy")
