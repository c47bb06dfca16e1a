"""`nontemporal_a`, `nontemporal_b` and `prefetch_vectors`, and when the chooser sets them."""

import re

import numpy as np
import pytest
from support.layers import run, whole_numbers
from support.waves import BACKENDS, ONE_OF_EACH_FAMILY

import rocroller as rr

# What LLVM makes of __builtin_nontemporal_load.
HINTS = {"gfx908": "glc slc", "gfx90a": "glc slc", "gfx942": "nt", "gfx950": "nt"}
HINTS |= {"gfx1100": "slc dlc", "gfx1200": "th:TH_LOAD_NT", "gfx1250": "th:TH_LOAD_NT"}
CHIPS = [
    chip if chip == "gfx950" else pytest.param(chip, marks=pytest.mark.slow)
    for chip in ONE_OF_EACH_FAMILY
    if rr.target.lookup(chip).has_matrix_unit
]
X, W = whole_numbers(35, 200), whole_numbers(41, 200)
VECTORS = whole_numbers(35, dtype=rr.f32), whole_numbers(41, dtype=rr.f32), whole_numbers(41)


def product(x, w):
    return (x @ w.T).astype(np.float32)


def layer(x, w, row_scales, column_scales, bias):
    return (x @ w.T).astype(np.float32) * row_scales[:, None] * column_scales + bias


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("path", ["lds", "direct", "registers"])
def test_only_the_named_operand_has_the_hint(path, chip, backend):
    if path == "direct" and not rr.target.lookup(chip).direct_load_bytes:
        pytest.skip("has no buffer loads that write LDS")

    def hinted(**hints):
        solution = rr.Solution(tile=(32, 64, 64), load_a=path, load_b=path, **hints)
        kernel = rr.compile(product, X, W, arch=chip, backend=backend, solution=solution)
        np.testing.assert_array_equal(run(kernel, X, W), product(X, W))
        loads = re.findall(r"buffer_load[^;\n]*", kernel.assembly)
        return sum(f" {HINTS[chip]}" in load for load in loads) / len(loads)

    assert hinted(nontemporal_b=True) == pytest.approx(2 / 3)  # its tile has twice the rows
    assert hinted(nontemporal_a=True) == pytest.approx(1 / 3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"load_a": "registers", "load_b": "registers", "waves": (1, 1), "k_waves": 2},
        {"stream_k": "Standard", "workgroups": 3, "stages": 2, "prefetch": 1},
        {"persistent": True, "overlap_tiles": True, "workgroups": 3, "deferred_stores": 1},
    ],
    ids=["plain", "waves along k", "stream-K", "overlapping tiles"],
)
def test_prefetched_vectors_give_the_same_results(fields, chip, backend):
    solution = rr.Solution(tile=(32, 32, 64), prefetch_vectors=True, **fields)
    kernel = rr.compile(layer, X, W, *VECTORS, arch=chip, backend=backend, solution=solution)
    np.testing.assert_array_equal(run(kernel, X, W, *VECTORS), layer(X, W, *VECTORS))
    if backend == "asm":
        epilogue = kernel.assembly.partition("---- epilogue")[2]
        assert "buffer_load" not in epilogue.partition("buffer_store")[0]


def test_vectors_cannot_be_prefetched_for_another_layout():
    solution = rr.Solution(prefetch_vectors=True, store_lds=True)
    with pytest.raises(rr.Error, match="prefetch_vectors conflicts"):
        rr.compile(layer, X, W, *VECTORS, arch="gfx942", solution=solution)


@pytest.mark.parametrize(
    ("m", "n", "streamed"),
    [(16, 8192, "b"), (16384, 16, "a"), (4096, 8192, ""), (16, 128, "")],
    ids=["weights", "activations", "read often", "small"],
)
def test_the_chooser_streams_a_large_operand_that_is_read_once(m, n, streamed):
    command = rr.compile(product, X, W, arch="gfx950").command
    solution = rr.Solution.choose(command, "gfx950", {"m": m, "n": n, "k": 8192})
    assert (solution.nontemporal_a, solution.nontemporal_b) == (streamed == "a", streamed == "b")


def test_the_chooser_prefetches_vectors_only_where_there_are_some():
    assert rr.compile(layer, X, W, *VECTORS, arch="gfx950").solution.prefetch_vectors
    assert not rr.compile(product, X, W, arch="gfx950").solution.prefetch_vectors
