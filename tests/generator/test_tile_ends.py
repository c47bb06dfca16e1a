"""What comes before and after a tile's loop: arguments, the first products, and the stores."""

import re

import numpy as np
import pytest
from support import gemms
from support.gemms import Blocks, Gemm
from support.layers import run, whole_numbers
from support.waves import BACKENDS, ONE_OF_EACH_FAMILY

import rocroller as rr

CHIPS = [
    chip if chip in ("gfx950", "gfx1100") else pytest.param(chip, marks=pytest.mark.slow)
    for chip in ONE_OF_EACH_FAMILY
    if rr.target.lookup(chip).has_matrix_unit
]
OVERLAPPING = {"persistent": True, "overlap_tiles": True, "workgroups": 2}
PIPELINE = {"tile": (96, 128, 16), "stages": 2, "prefetch": 1}


def pipeline(chip):
    return PIPELINE | ({"tile": (96, 128, 32)} if chip == "gfx1250" else {})


def stores(text):
    return re.findall(r"buffer_store_(\w+)", text)


def test_arguments_come_in_a_few_loads_at_the_start():
    kernel = gemms.generate(Gemm("gfx950", (99, 99, 99), solution=PIPELINE | OVERLAPPING))
    start, _, rest = kernel.assembly.partition("----")
    assert start.count("s_load") <= 5 and "s_load" not in rest


def test_more_arguments_than_sgprs_are_loaded_where_they_are_used():
    def total(x, w, *terms):
        return sum(terms, x @ w.T)

    x = whole_numbers(16, 64, dtype=rr.f32)
    arguments = x, x, *map(float, range(72))
    kernel = rr.compile(total, *arguments, arch="gfx942", solution=rr.Solution(tile=(32, 32, 32)))
    np.testing.assert_array_equal(run(kernel, *arguments), total(*arguments))
    assert "s_load_dwordx16" not in kernel.assembly


@pytest.mark.parametrize("chip", CHIPS)
def test_overlapping_tiles_start_from_a_zero_c(chip):
    case = Gemm(chip, (200, 70, 50), solution=pipeline(chip) | OVERLAPPING)
    kernel = gemms.generate(case)
    gemms.check(case, kernel)
    assert len(re.findall(r"(v_mov_b32|v_accvgpr_write_b32) \w+, 0\n", kernel.assembly)) < 16


def test_scaled_sums_start_from_zero_too():
    scales = Blocks((1, 128)), Blocks((128, 128))
    solution = {"tile": (32, 32, 256), **OVERLAPPING}
    gemms.check(Gemm("gfx950", (70, 40, 600), "fp8", scales=scales, solution=solution))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("output", ["f32", "bf16"])  # f32 may be stored straight from the sums
def test_deferred_stores_are_all_made_however_short_the_loop(output, chip, backend):
    def product(x, w):
        return (x @ w.T).astype(getattr(rr, output))

    solution = rr.Solution(**pipeline(chip), **OVERLAPPING, deferred_stores=6, wide_stores=True)
    shapes = whole_numbers(200, 8), whole_numbers(136, 8)
    kernel = rr.compile(product, *shapes, arch=chip, backend=backend, solution=solution)
    for k in (8, 48, 104):
        x, w = whole_numbers(200, k), whole_numbers(136, k)
        expected = x.astype(np.float32) @ w.astype(np.float32).T
        np.testing.assert_array_equal(run(kernel, x, w), expected.astype(getattr(rr, output).numpy))
    if backend == "asm":
        loop = re.search(r"_again:(.*?)_end:", kernel.assembly, re.S)[1]
        assert len(stores(loop)) == 6


def test_deferred_stores_of_shared_tiles():
    schedule = {"stream_k": "TwoTile", "overlap_tiles": True, "workgroups": 4, "deferred_stores": 4}
    gemms.check(Gemm("gfx942", (200, 260, 72), solution=PIPELINE | schedule))


def test_deferred_results_take_spare_agprs():
    fields = {"tile": (192, 256, 64), "waves": (2, 2), "prefetch": 2, "lds_prefetch": 1}
    fields |= OVERLAPPING | {"workgroups": 1, "wide_stores": True, "deferred_stores": 12}
    case = Gemm("gfx950", (200, 256, 200), d="f16", beta=0, solution=fields)
    kernel = gemms.generate(case)
    assert "buffer_store_dwordx4 a[" in kernel.assembly
    gemms.check(case, kernel)


def test_stores_are_deferred_only_to_a_next_tile():
    with pytest.raises(rr.Error, match="set overlap_tiles too"):
        gemms.generate(Gemm("gfx950", (64, 64, 64), solution={"deferred_stores": 2}))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
def test_lines_of_odd_length_are_stored_widely_up_to_their_ends(chip, backend):
    def case(n):
        solution = pipeline(chip) | {"wide_stores": True}
        return Gemm(chip, (20, n, 32), d="f16", output_unit="n", align=2, solution=solution)

    kernel = gemms.generate(case(77), backend)
    assert {"dwordx4", "b128"} & set(stores(kernel.assembly))
    for n in (1, 7, 31, 32, 33, 63, 65, 141):
        gemms.check(case(n), kernel)


@pytest.mark.parametrize("store_lds", [False, True])
def test_gfx11_stores_16_bytes_from_one_instruction_s_results(store_lds):
    solution = {"tile": (32, 32, 32), "wide_stores": True, "swizzle": True, "store_lds": store_lds}
    case = Gemm("gfx1100", (40, 48, 64), d="f16", solution=solution)
    kernel = gemms.generate(case)
    report = gemms.check(case, kernel)
    assert set(stores(kernel.assembly)) == {"dwordx4"}
    assert store_lds or not report.bank_conflicts
