"""Rows that a team of workgroups shares, against NumPy."""

import numpy as np
import pytest
from support.layers import ROWS, assert_close, normal, run, whole_numbers
from support.waves import AMD, needs_mlir

import rocroller as rr

slow = pytest.mark.slow


def check(name, example, calls, **options):
    traced, exact = ROWS[name]
    kernel = rr.compile(traced, rr.spec(example, rr.f32), rr.spec(example[-1:], rr.f32), **options)
    for rows, width in calls:
        args = normal(rows, width), normal(width)
        assert_close(run(kernel, *args), exact, *args)
    return kernel


def test_rows_that_fit_the_team_and_shorter_and_longer_ones(arch):
    check("softmax", (2, 4096), [(2, 4096), (1, 8), (3, 9000)], arch=arch, solution={"split_k": 4})


@slow
@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=needs_mlir)])
@pytest.mark.parametrize(
    ("chip", "name"), [(chip, [*ROWS][i % len(ROWS)]) for i, chip in enumerate(AMD)]
)
def test_on_each_chip(chip, name, backend):
    kernel = check(name, (2, 2**17), [(1, 2**17), (2, 1000)], arch=chip, backend=backend)
    assert kernel.solution.split_k >= 8


def test_a_team_takes_row_after_row():
    check("layer_norm", (2, 2048), [(7, 2048)], solution={"split_k": 2, "workgroups": 4})


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("in_cluster", [False, True])
@pytest.mark.parametrize("members", [2, 8])
@pytest.mark.parametrize("name", ROWS)
def test_on_hopper(name, members, in_cluster):
    if not rr.runtime.local_gpu("sm_90a"):
        pytest.skip("needs such a GPU")
    solution = {"split_k": members, "split_in_cluster": in_cluster}
    check(name, (4, 2**16), [(4, 2**16), (1, 8), (300, 70000)] * 2, solution=solution)


def test_long_columns_are_shared_too(arch):
    x = whole_numbers(20000, 8, dtype=rr.f32)
    kernel = rr.compile(lambda x: (x.T.sum(-1), x.T.max(-1)), x, arch=arch)
    assert kernel.solution.split_k > 1
    np.testing.assert_array_equal(run(kernel, x), (x.sum(0), x.max(0)))


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "sm_90a"])
def test_one_row_of_a_million_has_a_large_team_and_many_short_rows_have_none(chip):
    def members(*shape):
        return rr.compile(rr.softmax, rr.spec(shape, rr.bf16), arch=chip).solution.split_k

    assert (members(1, 2**20), members(8192, 4096)) == (64, 1)


def test_a_team_that_cannot_be_is_refused():
    x = normal(2, 4096)
    for members in (3, 128):
        with pytest.raises(rr.Error, match="split_k"):
            rr.compile(rr.softmax, x, solution={"split_k": members})
    with pytest.raises(rr.Error, match="to hold a team at once"):
        rr.compile(rr.softmax, x, solution={"split_k": 8, "workgroups": 4})(x)
