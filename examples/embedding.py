"""An embedding look-up with a scale. A token that is not in the table, such as -1, gives zeros."""

import numpy as np

import rocroller as rr


@rr.jit
def embed(table, tokens):
    return table[tokens] * table.shape[-1] ** 0.5


table = np.random.default_rng(0).normal(size=(1000, 256)).astype(np.float16)
tokens = np.array([[5, 999, 0, 42], [7, 7, -1, -1]])  # the second sequence is padded

expected = np.where(tokens[..., None] >= 0, table[tokens] * 16, 0)
np.testing.assert_array_equal(embed(table, tokens), expected)
print(f"{embed.kernel(table, tokens)} matches NumPy")
