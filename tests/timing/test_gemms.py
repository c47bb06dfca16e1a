"""The model on whole GEMMs: ours, and AITER's if its binaries and times are at hand."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import gemms, shared

import rocroller as rr
from rocroller import Solution, driver, emulator, runtime

BASE = {"tile": (128, 128, 64), "instruction": (16, 16, 32), "stages": 2, "prefetch": 1}


def estimate(m, n, k, **fields):
    case = gemms.Gemm("gfx950", (m, n, k), "bf16", d="bf16", output_unit="n")
    kernel = driver.build(case.command(), Solution(**BASE | fields), "gfx950", cached=False)
    arrays = {
        tensor.name: np.empty([case.extents[axis] for axis in tensor.axes], tensor.dtype.numpy)
        for tensor in kernel.command.tensors
    }
    launch = runtime.bind(kernel, arrays | {"alpha": 1, "beta": 0})
    return emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)


@pytest.mark.parametrize(
    "schedule",
    [{}, {"persistent": True}, {"split_k": 4}, {"stream_k": "TwoTile"}, {"stream_k": "Standard"}],
    ids=str,
)
def test_every_schedule_does_the_products_work(schedule):
    m, n, k = 4224, 8192, 16384
    result = estimate(m, n, k, **schedule)
    cycles = 1000 * result.breakdown["matrix"] * result.clock_ghz
    assert cycles * 256 * 4096 == pytest.approx(2 * m * n * k, rel=0.04)


@pytest.mark.slow
def test_short_loops_of_streamed_tiles_do_not_pass_for_the_loop_over_tiles():
    m, n, k = 8192, 201088, 2880
    x, w = (np.empty((rows, k), rr.bf16.numpy) for rows in (m, n))
    fields = {"tile": (256, 256, 64), "stream_k": "TwoTile", "overlap_tiles": False}
    kernel = rr.compile(lambda x, w: x @ w.T, x, w, arch="gfx950", solution=fields)
    launch = kernel.bind(x, w)
    result = emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
    cycles = 1000 * result.breakdown["matrix"] * result.clock_ghz
    assert cycles * 256 * 4096 == pytest.approx(2 * m * n * k, rel=0.04)


@pytest.mark.slow
def test_a_loop_over_tiles_that_branches_back_twice_is_skipped_once():
    m, n, k = 540544, 7552, 1024
    x, w = (
        rr.scaled(np.empty((rows, k // 2), "u1"), np.empty((rows + -rows % 256, 32), "u1"), *form)
        for rows, form in ((m, (rr.fp4, (m, k), "scales")), (n, (rr.fp4, (n, k), "both")))
    )
    fields = {"tile": (256, 256, 256), "persistent": True, "overlap_tiles": True}
    kernel = rr.compile(
        lambda x, w: (x @ w.T).astype(rr.bf16), x, w, arch="gfx950", solution=fields
    )
    launch = kernel.bind(x, w)
    result = emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
    cycles = 1000 * result.breakdown["matrix"] * result.clock_ghz
    assert cycles * 256 * 16384 == pytest.approx(2 * m * n * k, rel=0.04)


def test_tile_order_changes_what_misses_l2():
    plain, banded = (estimate(65536, 4096, 4096, **x) for x in ({}, {"xcds": 8, "group_size": 8}))
    assert banded.l2_bytes == plain.l2_bytes
    assert banded.fabric_bytes < 0.7 * plain.fabric_bytes


def test_splitting_k_helps_until_the_sum_costs_more():
    whole, some, too_many = (estimate(128, 256, 16384, split_k=n).microseconds for n in (1, 8, 128))
    assert some < 0.5 * whole
    assert some < too_many


@pytest.mark.slow
@pytest.mark.skipif("ROCROLLER_AITER_DIR" not in os.environ, reason="needs AITER's binaries")
@pytest.mark.parametrize("dtype", ["bf16", "mxfp4"])
def test_it_matches_aiters_measured_times(dtype):
    aiter = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "aiter_launches.py"))
    rows = aiter["read_rows"](shared.path("data/aiter_times.csv"))
    rows = [row for row in rows if (row.arch, row.dtype) == ("gfx950", dtype)]
    errors = []
    for row in rows[:: len(rows) // 50]:
        result = emulator.estimate(*aiter["launch"](row, Path(os.environ["ROCROLLER_AITER_DIR"])))
        assert result.calibrated
        errors.append(abs(result.microseconds / row.us - 1))
    assert np.median(errors) <= 0.10 and np.percentile(errors, 90) <= 0.25
