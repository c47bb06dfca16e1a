"""Sums of products whose K differs, as LoRA's do, against NumPy."""

import pickle

import numpy as np
import pytest
from support.hopper import SHARED_DESIGNS
from support.layers import LORAS, run, whole_numbers
from support.on_numpy import evaluate
from support.waves import needs_mlir

import rocroller as rr
from rocroller.kernels import program_for
from rocroller.program.interpret import interpret

slow = pytest.mark.slow
CALLS = [(40, 200, 16), (150, 72, 136), (8, 0, 8), (8, 64, 0)]  # M, K and the second K


def operands(m, n, k, rank, dtype=rr.f16):
    shapes = (m, k), (n, k), (m, rank), (n, rank)
    return [whole_numbers(*shape, dtype=dtype) for shape in shapes]


def exact(function, args):
    return function(*(x.astype(np.float64) for x in args))


def check(name, example, calls=CALLS, dtype=rr.f16, **options):
    m, n, k, rank = example
    specs = [rr.spec(shape, dtype) for shape in ((m, k), (n, k), (m, rank), (n, rank))]
    kernel = rr.compile(LORAS[name], *specs, **options)
    is_sliced = kernel.predicates and "slices" in kernel.predicates[0]
    for rows, depth, second in calls:
        args = operands(rows, n, depth, rank if is_sliced else second, dtype)
        np.testing.assert_array_equal(run(kernel, *args), exact(LORAS[name], args))
    return kernel


@pytest.mark.parametrize("name", LORAS)
def test_each_form(name, arch):
    check(name, (64, 96, 512, 16), CALLS[:3], arch=arch)


@pytest.mark.parametrize("backend", ["asm", pytest.param("rocdl", marks=needs_mlir)])
@pytest.mark.parametrize("m", [16, 4096])
@pytest.mark.parametrize("chip", ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
@slow
def test_as_a_model_has_it(chip, m, backend):
    specs = [rr.spec(shape, rr.f16) for shape in ((m, 4096), (4096, 4096), (m, 16), (4096, 16))]
    function = lambda x, w, t, b: (x @ w.T + 2 * (t @ b.T)).astype(np.float32)  # noqa: E731
    kernel = rr.compile(function, *specs, arch=chip, backend=backend)
    for rows, depth, rank in CALLS:
        args = operands(rows, 280, depth, rank)
        np.testing.assert_array_equal(run(kernel, *args), exact(function, args))


DESIGNS = [
    {"split_k": 3},
    {"stream_k": "Standard", "workgroups": 5},
    {"persistent": True, "workgroups": 2, "store_lds": True},
    {"k_waves": 2, "tile": (32, 32, 64), "waves": (1, 1)},
    {"load_a": "direct", "load_b": "direct", "stages": 2},
    {"ping_pong": True, "tile": (128, 128, 64), "waves": (2, 4), "stages": 2, "lds_prefetch": 0},
]


@pytest.mark.parametrize(
    "solution", [DESIGNS[0], *(pytest.param(each, marks=slow) for each in DESIGNS[1:])], ids=str
)
def test_the_second_product_counts_once_however_k_is_shared(solution):
    for name in ("plain", "scaled, among other terms"):
        check(name, (128, 160, 1024, 16), arch="gfx950", solution=solution)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", LORAS)
@pytest.mark.parametrize("design", SHARED_DESIGNS, ids=str)
def test_on_hopper(name, design):
    if not rr.runtime.local_gpu("sm_90a"):
        pytest.skip("needs such a GPU")
    check(name, (512, 1040, 4096, 16), [*CALLS, (600, 1024, 64)], solution=design)


@pytest.mark.parametrize("dtype", [rr.f32, rr.i8, rr.bf16])
def test_other_types_and_a_rank_that_is_not_aligned(dtype, arch):
    check("plain", (48, 80, 256, 3), [(48, 256, 3), (5, 64, 1)], dtype, arch=arch)


def test_a_second_pair_that_lies_otherwise_is_copied(arch):
    x, w, t, b = operands(48, 80, 64, 8)
    args = x, w, t, np.asfortranarray(b)
    assert evaluate(LORAS["plain"], *args)[1]
    result = rr.compile(LORAS["plain"], *args, arch=arch)(*args)
    np.testing.assert_array_equal(result, exact(LORAS["plain"], args))


def test_it_takes_no_more_accumulators_than_one_product():
    x, w, t, b = (rr.spec((4096, k), rr.bf16) for k in (4096, 4096, 16, 16))
    fused = rr.compile(lambda x, w, t, b: x @ w.T + 2 * (t @ b.T), x, w, t, b, arch="gfx950")
    assert (
        fused.solution.tile == rr.compile(lambda x, w: x @ w.T, x, w, arch="gfx950").solution.tile
    )


def test_it_is_saved_and_its_program_may_be_split():
    args = operands(20, 24, 96, 8)
    kernel = pickle.loads(pickle.dumps(rr.compile(LORAS["not linear"], *args)))
    expected, command = exact(LORAS["not linear"], args), kernel.command
    np.testing.assert_array_equal(kernel(*args), expected)
    assert rr.Command.from_yaml(command.to_yaml()) == command
    arrays = dict(zip("xwtb", args, strict=True)) | {"out": np.zeros_like(expected)}
    interpret(
        program_for(command, (16, 16, 16)), arrays, {"m": 20, "n": 24, "k": 96, "k2": 8}, parts=3
    )
    np.testing.assert_array_equal(arrays["out"], expected)


def test_what_an_opening_loop_rules_out_is_refused():
    args, small = operands(64, 64, 256, 8), {"tile": (32, 32, 64), "waves": (1, 1)}
    with pytest.raises(rr.Error, match="use k_waves=1"):
        rr.compile(LORAS["not linear"], *args, solution=rr.Solution(**small, k_waves=2))
    overlapping = rr.Solution(**small, persistent=True, overlap_tiles=True)
    with pytest.raises(rr.Error, match="leave overlap_tiles out"):
        rr.compile(LORAS["plain"], *args, solution=overlapping)
    x, w, t, b = args
    with pytest.raises(rr.Error, match="same types"):
        rr.compile(LORAS["plain"], x, w, t.astype("f4"), b.astype("f4"))
