"""What a product prefetches before it waits for the last kernel, on the simulator."""

import itertools
import re

import numpy as np
import pytest
from support.hopper import VARIANTS, tiled
from support.layers import whole_numbers
from support.ptx import Fault, copies, simulated_hopper

import rocroller as rr
from rocroller.hopper import prefetching

THIN = tiled(16, 64, 128, (1, 1), stages=3, persistent=False, stream_k="None")
SCHEDULES = [
    {},
    {"split_k": 3},
    {"split_k": 4, "split_in_cluster": True},
    {"persistent": True, "workgroups": 2, "ping_pong": True},
    {"persistent": True, "workgroups": 5, "stream_k": "Standard"},
    {"cluster": (2, 1)},
]
# Name -> the weights, from a matrix of whole numbers.
WEIGHTS = {
    "plain": lambda w: w.astype(rr.bf16.numpy),
    "transposed": lambda w: w.astype(rr.bf16.numpy).T.copy().T,
    "fp4": lambda w: rr.quantize(w, rr.fp4),
}
CASES = [*itertools.product(["plain", "fp4"], SCHEDULES), ("transposed", {"cluster": (2, 1)})]


def check(weights, schedule, **options):
    """Two products share their rows."""
    x, numbers = whole_numbers(20, 640, dtype=rr.bf16), whole_numbers(144, 640)
    g, u = WEIGHTS[weights](numbers[:72]), WEIGHTS[weights](numbers[72:])

    def both(x, g, u):
        return rr.maximum(x @ g.T, x @ u.T).astype(rr.f32)

    with simulated_hopper(**options):
        kernel = rr.compile(both, x, g, u, solution=THIN | schedule)
        found = kernel(x, g, u)
    g, u = (w.dequantize() if weights == "fp4" else w.astype(float) for w in (g, u))
    np.testing.assert_allclose(found, np.maximum(x.astype(float) @ g.T, x.astype(float) @ u.T))
    return kernel


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "schedule"), CASES, ids=str)
def test_schedules_and_kinds_of_weights(weights, schedule):
    before_wait, *_ = check(weights, schedule).assembly.split("griddepcontrol.wait")
    assert "prefetch.tensor." in before_wait
    assert ("prefetch.global.L2" in before_wait) == (weights == "fp4")


def test_the_first_steps_of_each_part_of_k_are_prefetched(monkeypatch):
    early, named_box = set(), copies._named_box

    def recorded(warp, box):
        tensor_map, corner = named_box(warp, box)
        if not warp.has_awaited_earlier_kernels:
            early.add(tuple(corner[:2]))
        return tensor_map, corner

    monkeypatch.setattr(copies, "_named_box", recorded)
    monkeypatch.setattr(prefetching, "PREFETCHED_BYTES", 2 * 64 * 128 * 2)  # one step of both
    check("plain", {"split_k": 2, "stages": 2})
    assert early == {(k, n) for k in (0, 64, 384, 448) for n in (0, 64)}


@pytest.mark.slow
def test_a_load_in_the_place_of_a_prefetch_is_caught():
    def edit(text):
        return re.sub(r"prefetch.global.L2", "ld.global.u8 %r0,", text)

    with pytest.raises(Fault, match=r"before griddepcontrol\.wait"):
        check("fp4", {}, edit=edit)


def test_tall_tiles_do_not_prefetch():
    assert "prefetch the first weights" not in VARIANTS["plain"].compile().assembly
