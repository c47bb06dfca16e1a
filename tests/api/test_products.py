"""Several products in one kernel, against NumPy."""

import numpy as np
import pytest
from support.hopper import SHARED_DESIGNS, tiled
from support.layers import PRODUCTS, assert_close, normal, run, weights
from support.waves import needs_mlir

import rocroller as rr

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
slow = pytest.mark.slow
SWIGLU = PRODUCTS["swiglu"][0]


def check(name, example, calls, dtype=rr.bf16, **options):
    (traced, exact), (m, n, k) = PRODUCTS[name], example
    specs = [rr.spec((rows, k), dtype) for rows in (m, n, n)]
    kernel = rr.compile(traced, *specs, **options)
    for sizes in calls:
        args = weights(*sizes, dtype)
        assert_close(run(kernel, *args), exact, *args)
    return kernel


@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=[needs_mlir, slow])])
@pytest.mark.parametrize("m", [16, pytest.param(4096, marks=slow)])
@pytest.mark.parametrize("arch", CHIPS)
def test_swiglu_as_a_model_has_it(arch, m, backend):
    kernel = check(
        "swiglu", (m, 14336, 4096), [(min(m, 150), 200, 328)], arch=arch, backend=backend
    )
    assert [tensor.name for tensor in kernel.command.tensors] == ["x", "g", "u", "out"]


@pytest.mark.parametrize("name", ["two outputs", "shared columns"])
@pytest.mark.parametrize("solution", [None, {"split_k": 3}])
def test_other_ways_to_share(name, solution):
    check(name, (48, 80, 200), [(48, 80, 200), (8, 8, 0)], rr.f16, arch="gfx942", solution=solution)


def test_block_scaled_weights_of_two_layouts():
    x, g, u = (rr.quantize(each, rr.fp4) for each in weights(40, 96, 512, rr.f32))
    kernel = rr.compile(lambda *args: SWIGLU(*args).astype(rr.f32), x, g, rr.shuffle(u))
    exact = (each.dequantize() for each in (x, g, u))
    assert_close(run(kernel, x, g, rr.shuffle(u)), PRODUCTS["swiglu"][1], *exact)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, w, v: x @ w.T + x.T @ x, "broadcast"),
        (lambda x, w, v: x @ x.T + (x @ v)[:, None], "one shape"),
        (lambda x, w, v: (x.T @ x, w.T @ w), "one K, unless"),
        (lambda x, w, v: (x.T @ x) * (w.T @ w), "one K, unless"),
        (lambda x, w, v: x.T @ x * v + w.T @ w, "one K, unless"),
        (lambda x, w, v: x.T @ x + w.T @ w + w[:4].T @ w[:4], "two depths"),
    ],
)
def test_products_that_cannot_share_a_loop_are_refused(function, words):
    with pytest.raises(rr.Error, match=words):
        rr.compile(function, normal(8, 16), normal(24, 16), normal(16))


def test_products_of_different_types_are_refused():
    x, y = normal(16, 16), normal(16, 16, dtype=rr.f16)
    with pytest.raises(rr.UnsupportedError, match="same types"):
        rr.compile(lambda x, y: x @ x + y @ y, x, y)


def test_hopper_joins_products_that_share_their_rows():
    x, w = rr.spec((4096, 4096), rr.bf16), rr.spec((14336, 4096), rr.bf16)
    kernel = rr.compile(SWIGLU, x, w, w, arch="sm_90a", solution=tiled(128, 128, 64, (2, 1)))
    assert kernel.assembly.count("m64n256k16") == kernel.assembly.count("wgmma.mma_async") == 4


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("design", [16, 300, 4096, *SHARED_DESIGNS], ids=str)
def test_on_the_gpu(name, design):
    is_chosen = isinstance(design, int)
    if not rr.runtime.local_gpu(None if is_chosen else "sm_90a"):
        pytest.skip("needs such a GPU")
    example = (design if is_chosen else 512, 14336, 4096)
    calls = [(16, 512, 1024), (336, 1040, 200), (8, 8, 0)]
    check(name, example, calls, solution=None if is_chosen else design)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [rr.f32, rr.f16])
def test_other_types_on_the_gpu(dtype):
    if not rr.runtime.local_gpu():
        pytest.skip("needs a GPU")
    check("swiglu", (200, 300, 333), [(200, 300, 333)], dtype)
    x, g, u = (np.asfortranarray(each) for each in weights(208, 304, 336, dtype))
    assert_close(run(rr.compile(SWIGLU, x, g, u), x, g, u), PRODUCTS["swiglu"][1], x, g, u)


def int4_weights(count):
    parts = rr.spec((1024, 2048), rr.u8), rr.spec((1024, 32), rr.bf16)
    return [rr.scaled(*parts, rr.i4, block=(1, 128))] * count


@pytest.mark.slow
def test_four_int4_products_of_many_rows_fall_back_to_a_small_tile():
    x = rr.spec((2048, 4096), rr.bf16)
    kernel = rr.compile(
        lambda x, *w: [x @ each.T for each in w], x, *int4_weights(4), arch="sm_90a"
    )
    assert kernel.supports(x, *int4_weights(4))


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["gfx942", "sm_90a"])
def test_too_many_products_are_refused_with_a_way_out_that_names_no_solution(chip):
    x = rr.spec((1, 4096), rr.bf16)
    with pytest.raises(
        rr.Error, match=r"no tile .*; (split the function|compile a kernel for each)"
    ):
        rr.compile(lambda x, *w: [x @ each.T for each in w], x, *int4_weights(16), arch=chip)
