"""Random graphs under the back end, against eager PyTorch."""

import pytest

torch = pytest.importorskip("torch")
from support.compiled import check  # noqa: E402
from support.random_graphs import random_graph  # noqa: E402

GRAPHS = 6  # in one test


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(6))
def test_random_graphs_give_pytorchs_results(batch, device):
    kernels = left = 0
    for seed in range(batch * GRAPHS, (batch + 1) * GRAPHS):
        source, function, args = random_graph(seed)
        print(source)
        plans = check(function, *args, device=device, tolerance=1e-4, dynamic=seed % 6 == 5)
        kernels, left = kernels + len(plans.kernels), left + len(plans.left)
    assert kernels >= max(2 * GRAPHS, 2 * left)
