"""Grouped products and sorts on the simulator of Hopper, and what the chooser picks for them."""

import pytest
from support.groups import Grouped, check_random_sort
from support.hopper import run_random_groups
from support.ptx import simulated_hopper

import rocroller as rr
from rocroller.choose.hopper.shapes import plan_of
from rocroller.target import lookup

SLOW = [pytest.param(first, marks=pytest.mark.slow) for first in range(5, 45, 5)]


@pytest.mark.parametrize("first", [0, *SLOW])
def test_random_groups_are_exact(first):
    with simulated_hopper(seed=first) as gpu:
        assert sum(run_random_groups(seed, gpu, 100, 6) for seed in range(first, first + 5)) >= 2


def test_random_sorts_equal_numpy():
    with simulated_hopper() as gpu:
        for seed in range(3):
            check_random_sort(seed, "sm_90a", 300, gpu=gpu)


def test_a_group_with_no_rows_costs_no_read_of_its_weights(monkeypatch):
    from support.ptx.copies import TensorMap

    read, groups = TensorMap.read, set()

    def noted(tensor_map, memory, corner):
        if len(corner) == 3 and tensor_map.in_global(corner)[0].any():
            groups.add(corner[2])
        return read(tensor_map, memory, corner)

    monkeypatch.setattr(TensorMap, "read", noted)
    with simulated_hopper() as gpu:
        Grouped.of("sm_90a", (40, 64, 128), [0, 5, 5, 22, 22]).check(gpu=gpu)
    assert groups == {1, 3}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stream_k": "Standard"}, "use split_k"),
        ({"group_axis": "n", "group_size": 4}, "bands along m"),
        ({"cluster": (1, 2)}, "cannot share A"),
    ],
)
def test_what_groups_rule_out_is_refused(fields, message):
    solution = rr.Solution((64, 64, 64), (1, 1), **fields)
    with pytest.raises(rr.Error, match=message):
        Grouped.of("sm_90a", (64, 64, 64), [9, 64], sources=5, solution=solution).generate()


@pytest.mark.parametrize("rows", [8, 512, 4096, 32768, 800_000])
@pytest.mark.parametrize("weights", ["int4", "mxfp4"])
def test_consumers_dequantise_the_codes_of_a_gate_and_an_up(weights, rows):
    case = Grouped.of("sm_90a", (rows, 768, 2048), [0] * 128, weights, sources=9, gated=True)
    solution = rr.Solution.choose(case.command(), "sm_90a", case.extents)
    assert plan_of(case.command(), solution, lookup("sm_90a")).takes_codes


@pytest.mark.parametrize("rows", [48, 192, 512, 1024])
def test_they_do_so_without_groups_too(rows):
    codes, scales = rr.spec((14336, 2048), rr.u8), rr.spec((14336, 32), rr.bf16)
    w, x = rr.scaled(codes, scales, rr.i4, block=(1, 128)), rr.spec((rows, 4096), rr.bf16)
    kernel = rr.compile(lambda x, g, u: rr.silu(x @ g.T) * (x @ u.T), x, w, w, arch="sm_90a")
    assert plan_of(kernel.command, kernel.solution, lookup("sm_90a")).takes_codes


def test_a_tile_is_about_as_tall_as_a_group():
    for groups, rows, least, most in [(128, 512, 8, 16), (32, 4096, 136, 176)]:
        case = Grouped.of("sm_90a", (rows, 4096, 7168), [0] * groups, d="bf16")
        assert least <= rr.Solution.choose(case.command(), "sm_90a", case.extents).tile[0] <= most


@pytest.mark.parametrize("weights", ["bf16", "fp8", "int4"])
def test_a_residual_follows_gathered_rows_through_the_ring(weights):
    solution = rr.Solution((64, 64, 128), (1, 1), stages=2, persistent=True, workgroups=1)
    options = {"sources": 9, "residual": True, "solution": solution}
    case = Grouped.of("sm_90a", (70, 64, 128), [5, 5, 68], weights, "bf16", **options)
    assert plan_of(case.command(), solution, lookup("sm_90a")).staged_loads
    with simulated_hopper() as gpu:
        case.check(gpu=gpu)


def test_a_few_rows_get_a_thin_tile_that_is_chosen_for_so_few():
    """The band of 16 rows would read most of the groups, and so fill the chip with wider tiles."""
    x, w, ends = (
        rr.spec((2, 14336), rr.bf16),
        rr.spec((8, 4096, 14336), rr.bf16),
        rr.spec(8, rr.i32),
    )
    product = rr.jit(lambda x, w, ends: rr.grouped_matmul(x, w.mT, ends), arch="sm_90a")
    solution = product.kernel(x, w, ends).solution
    assert solution.tile[0] <= 16
    assert 2 * 4096 // solution.tile[1] * solution.split_k >= 128
