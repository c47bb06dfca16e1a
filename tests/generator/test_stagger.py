"""`stagger`: adjacent tiles start at different places along K."""

import numpy as np
import pytest
from support import gemms
from support.gemms import Blocks, Gemm
from support.layers import run
from support.waves import BACKENDS

import rocroller as rr
from rocroller.target import lookup
from rocroller.tune.space import neighbours

SMALL = {"tile": (32, 32, 32), "stagger": 3, "stages": 2, "prefetch": 2}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "fields",
    [
        {"load_a": "direct", "load_b": "registers"},
        {"split_k": 2},
        {"stream_k": "Standard", "overlap_tiles": True, "workgroups": 2},
    ],
    ids=["paths", "split", "stream-K"],
)
def test_every_k_tile_is_added_once(fields, backend):
    cases = [Gemm("gfx950", (96, 32, k), trans="NN", solution=SMALL | fields) for k in (8, 96, 520)]
    kernel = gemms.generate(cases[0], backend)
    for case in cases:
        gemms.check(case, kernel)


def test_scales_that_serve_several_k_tiles_follow():
    scales = Blocks((1, 128)), Blocks((128, 128))
    gemms.check(Gemm("gfx942", (96, 32, 800), "i8", scales=scales, solution=SMALL))


def test_scales_that_are_fetched_in_batches_follow():
    paths = {"load_scale_a": "lds", "load_scale_b": "lds", "scale_tiles": 2}
    solution = SMALL | paths | {"tile": (32, 32, 128)}
    gemms.check(Gemm("gfx950", (96, 32, 1184), "fp4", scales=("separate",) * 2, solution=solution))


def test_the_tiles_add_in_different_orders():
    """2^24 absorbs the ones that come after it, and not those before."""
    x, w = np.zeros((96, 320), np.float32), np.ones((32, 320), np.float32)
    x[:, ::32], x[:, 0] = 1, 2**24
    kernel = rr.compile(lambda x, w: x @ w.T, x, w, arch="gfx942", solution=rr.Solution(**SMALL))
    assert len(set(run(kernel, x, w)[::32, 0])) > 1


def test_only_a_measured_tune_tries_it():
    def staggers(is_measured):
        return {s.stagger for s in neighbours(rr.Solution(), lookup("gfx950"), is_measured)}

    assert staggers(is_measured=False) == {1} < staggers(is_measured=True)
