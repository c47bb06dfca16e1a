"""`rr.grouped_matmul`: on arrays, in traced functions, and as a Kernel."""

import mmap
from pathlib import Path

import numpy as np
import pytest
from support import experts
from support.experts import BF16, assert_close, grouped, matrices, normal, taken, values
from support.on_numpy import evaluate
from support.ptx import simulated_hopper

import rocroller as rr
from rocroller.runtime import tuning_table

SAMPLE = Path(__file__).parents[1] / "samples" / "kernel-3-grouped.co"
NUMBERS = np.random.default_rng(0)
X, W, BIAS = normal(NUMBERS, 12, 32), matrices(NUMBERS, 3, 16, 32).mT, normal(NUMBERS, 3, 16)
OFFSETS, IDS = np.int32([4, 4, 10]), np.int64([3, -1, 0, 11, 12, 2**32, 5, 5, 1, 7, 9, 2])
WANTED, GATHERED = grouped(X, W, OFFSETS), grouped(taken(X, IDS), W, OFFSETS)
SQUARE = matrices(NUMBERS, 3, 12, 32).mT
gmm = rr.grouped_matmul


def swiglu(x, w, offsets, ids):
    gate, up = gmm(x[ids], w[:, :, 0::2], offsets), gmm(x[ids], w[:, :, 1::2], offsets)
    return rr.silu(gate) * up


def swiglu_of(product):
    return experts.ACTIVATIONS["silu"](product[:, 0::2]) * product[:, 1::2]


def test_random_cases():
    assert experts.count_of_passed(experts.check_random_product, range(8), "gfx942") == 8


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx950", "gfx1100", "gfx1201"])
def test_random_cases_on_each_chip(arch):
    assert experts.count_of_passed(experts.check_random_product, range(8, 18), arch) >= 8


@pytest.mark.slow
def test_random_cases_on_hopper():
    with simulated_hopper():
        assert experts.count_of_passed(experts.check_random_product, range(5), "sm_90a", 40) == 5


@pytest.mark.parametrize("sizes", [(0, 5, 0, 17, 0), (0, 0, 0, 0, 0)])
def test_empty_and_unaligned_groups(arch, sizes):
    x, out = np.ones((32, 16), BF16), np.full((32, 24), np.nan, BF16)
    w = np.ones((5, 16, 24), BF16) * np.arange(1, 6).astype(BF16)[:, None, None]
    assert gmm(x, w, np.cumsum(sizes), out=out, arch=arch) is out
    rows = [32] * sizes[1] + [64] * sizes[3] + [0] * (32 - sum(sizes))
    np.testing.assert_array_equal(values(out), np.tile(np.c_[rows], 24))


def test_matrices_that_lie_gigabytes_apart():
    memory = np.frombuffer(mmap.mmap(-1, 2**32 + 2**12), np.uint16)  # untouched pages cost nothing
    w = np.lib.stride_tricks.as_strided(memory, W.shape, (2**31, 2, 64)).view(BF16)
    w[...] = W
    assert_close(gmm(X, w, OFFSETS), WANTED)


def test_no_rows_no_columns_and_no_depth():
    assert gmm(X[:0], W, OFFSETS * 0).shape == (0, 16)
    assert gmm(X, W[:, :, :0], OFFSETS).shape == (12, 0)
    only_bias = grouped(X[:, :0], W[:, :0], OFFSETS, BIAS)
    assert_close(gmm(X[:, :0], W[:, :0], OFFSETS, BIAS), only_bias)
    from_nothing = rr.jit(lambda x, w, offsets, ids: gmm(x[ids], w, offsets))
    assert not values(from_nothing(X[:0], W, OFFSETS, IDS)).any()


def test_the_type_of_the_result():
    assert gmm(X, W, OFFSETS, BIAS.astype("f4")).dtype == BF16
    out = gmm(X, W, OFFSETS, BIAS, np.empty((12, 16), "f4"))
    np.testing.assert_allclose(out, grouped(X, W, OFFSETS, BIAS), atol=1e-5)
    x, w = (NUMBERS.integers(-128, 128, each.shape, np.int8) for each in (X, W))
    np.testing.assert_array_equal(
        gmm(x, w, OFFSETS), grouped(x, w, OFFSETS).astype("i4"), strict=True
    )


def test_a_scale_of_a_row_after_the_last_group_may_be_anything():
    x, w = rr.quantize(X, rr.i8, block=(1, None)), rr.quantize(W.mT, rr.i8, block=(1, None)).mT
    x.scales[10:] = np.nan
    assert_close(gmm(x, w, OFFSETS), grouped(x, w, OFFSETS))


TRACED = {
    "residual": (lambda x, w, o, i: gmm(x, w, o) + x[:, :16], WANTED + values(X)[:, :16]),
    "transposed": (lambda x, w, o, i: gmm(x, w, o).T, WANTED.T),
    "columns": (lambda x, w, o, i: gmm(x, w, o)[:, 3:9], WANTED[:, 3:9]),
    "a column": (lambda x, w, o, i: gmm(x, w, o)[:, 3], WANTED[:, 3]),
    "one column": (lambda x, w, o, i: gmm(x, w, o)[:, 3:4] + x, WANTED[:, 3:4] + values(X)),
    "new axis": (lambda x, w, o, i: gmm(x, w, o)[None], WANTED[None]),
    "joined": (lambda x, w, o, i: rr.concatenate([gmm(x, w, o)] * 2, 0), np.r_[WANTED, WANTED]),
    "later groups": (lambda x, w, o, i: gmm(x, w[1:], o[1:]), grouped(X, W[1:], OFFSETS[1:])),
    "gathered": (lambda x, w, o, i: gmm(x[i], w, o), GATHERED),
    "swiglu": (swiglu, swiglu_of(GATHERED)),
    "computed rows": (
        lambda x, w, o, i: gmm(x[i.astype(rr.i32) // 2], w, o),
        grouped(taken(X, IDS.astype("i4") // 2), W, OFFSETS),
    ),
    "slices of a gather": (
        lambda x, w, o, i: gmm(x[:6][i][1:, :8], w[:, :8], o),
        grouped(taken(X[:6], IDS)[1:, :8], W[:, :8], OFFSETS),
    ),
    "reversed rows": (lambda x, w, o, i: gmm(x[::-1], w, o), grouped(X[::-1], W, OFFSETS)),
}


@pytest.mark.parametrize("case", TRACED)
def test_what_a_traced_function_means(case):
    function, wanted = TRACED[case]
    found, copied = evaluate(function, X, W, OFFSETS, IDS)
    assert_close(found, wanted)
    assert not copied


@pytest.mark.slow
@pytest.mark.parametrize("case", TRACED)
def test_the_kernel_of_a_traced_function(case, arch):
    function, wanted = TRACED[case]
    assert_close(rr.jit(function, arch=arch)(X, W, OFFSETS, IDS), wanted)


def test_an_x_of_any_layout_is_taken():
    assert_close(evaluate(gmm, np.asfortranarray(X), W, OFFSETS)[0], WANTED)


def test_two_slices_of_scaled_weights_share_a_loop_whose_result_is_quantised():
    def quantised(*args):
        return rr.quantize(swiglu(*args), rr.fp8_fnuz, block=(1, 128))

    x, w = normal(NUMBERS, 12, 128), matrices(NUMBERS, 3, 320, 128, "int4").mT
    kernel = rr.compile(quantised, x, w, OFFSETS, IDS)
    assert len(kernel.command.products) == 2 and len(kernel.command.operands) == 3
    wanted = swiglu_of(grouped(taken(x, IDS), w, OFFSETS))
    assert_close(kernel(x, w, OFFSETS, IDS).dequantize(), wanted, 2**-4)


def test_the_scales_of_gathered_rows_are_gathered():
    w = matrices(NUMBERS, 3, 16, 32, "fp8 by rows", arch="gfx942").mT
    rows = rr.quantize(X * np.c_[1:13].astype(BF16), rr.fp8_fnuz, block=(1, None))
    kernel = rr.compile(
        lambda x, *others: gmm(x[others[2]], *others[:2]), rows[:1], w, OFFSETS, IDS
    )
    for x in (rows[:1], rows):
        assert_close(kernel(x, w, OFFSETS, IDS), grouped(taken(x, IDS), w, OFFSETS))


def test_a_kernel_takes_any_number_of_rows_and_groups_and_is_saved(tmp_path):
    rr.compile(swiglu, X, W, OFFSETS, IDS).save(tmp_path / "k.co")
    for kernel in (rr.load(tmp_path / "k.co"), rr.load(SAMPLE)):
        assert_close(kernel(X, W, OFFSETS, IDS), swiglu_of(GATHERED))
        found = kernel(X[:4], W[:1], np.int32([2]), IDS[:3])
        assert_close(found, swiglu_of(grouped(taken(X[:4], IDS[:3]), W[:1], [2])))
        assert "shapes do not fit" in kernel.why_not(X, W[:1], OFFSETS, IDS)
        assert "shapes do not fit" in kernel.why_not(X, W, OFFSETS[:1], IDS)
    again = rr.Command.from_yaml(kernel.command.to_yaml())
    assert again == kernel.command and rr.compile(again).command == again


def test_a_call_cannot_broadcast_the_rows():
    kernel = rr.compile(lambda x, w, o, r: gmm(x, w, o) + r, X, W, OFFSETS, WANTED.astype(BF16))
    assert kernel.supports(X, W, OFFSETS, BIAS[:1])
    assert "all the rows" in kernel.why_not(X[:1], W, OFFSETS, WANTED.astype(BF16))


def test_a_bound_launch_follows_its_offsets():
    offsets = OFFSETS.copy()
    launch = rr.compile(gmm, X, W, offsets).bind(X, W, offsets)
    for offsets[:] in ([4, 4, 10], [0, 12, 12], [0, 0, 1]):
        launch.run()
        assert_close(launch.outputs[0], grouped(X, W, offsets))


@pytest.mark.parametrize("ends", [[9, 2, 12], [2**31 - 1, -7, 5], [2**40, -(2**63), 2**32 + 1]])
def test_offsets_that_nobody_checked_touch_nothing_outside_the_arrays(ends):
    """Groups that overlap write the same rows, and that is all."""
    offsets = OFFSETS.astype("i8")
    kernel = rr.compile(gmm, X, W, offsets)
    launch, offsets[:] = kernel.bind(X, W, offsets), ends
    report = rr.emulator.run(kernel.code_object, launch.grid, launch.block, launch.args)
    assert report.bytes_stored and {each.kind for each in report.findings} <= {"global-race"}


@pytest.mark.slow
def test_the_report_models_equal_groups(tmp_path):
    kernel, times = rr.compile(swiglu, X, W, OFFSETS, IDS), []
    for rows in (64, 2**18):
        x, ids = rr.spec((rows, 32), rr.bf16), rr.spec(rows, rr.i64)
        kernel.report(tmp_path / "k.html", x, W, OFFSETS, ids)
        page = (tmp_path / "k.html").read_text()
        assert "TFLOP/s" in page
        times.append(float(page.partition(" µs</b>")[0].rpartition(">")[2].replace(",", "")))
    assert times[1] > 2 * times[0]
    kernel.report(tmp_path / "k.html")
    assert "modelled, not measured" in (tmp_path / "k.html").read_text()


@pytest.mark.slow
def test_a_few_kernels_serve_a_range_of_rows(monkeypatch):
    jitted = rr.jit(swiglu)
    assert 0 < len(jitted.precompile(X, W, OFFSETS, IDS, m=range(1, 1025))) <= 10
    monkeypatch.setattr(rr.driver, "build", None)
    for rows in (1, 17, 100, 777):
        ids, offsets = NUMBERS.integers(0, 12, rows), np.int32([0, rows // 2, rows])
        assert_close(jitted(X, W, offsets, ids), swiglu_of(grouped(X[ids], W, offsets)))


def test_the_tuning_table_keeps_groups_apart(tmp_path):
    batch, sizes = np.stack([X] * 3), {"b": 3, "m": 12, "n": 16, "k": 32}
    functions = [
        (lambda x, w: x @ w, batch, W),
        (gmm, X, W, OFFSETS),
        (TRACED["gathered"][0], X, W, OFFSETS, IDS),
    ]
    commands = [rr.compile(*each).command for each in functions]
    solution = rr.Solution(tile=(64, 128, 32))
    for index, command in enumerate(commands):
        entry = tuning_table.Entry(solution, 1.0, "measured")
        table = tuning_table.dumps({tuning_table.key_of(command, "gfx942", sizes): entry})
        (path := tmp_path / f"{index}.json").write_text(table)
        with rr.settings.override(tuning_table=str(path)):
            is_taken = [rr.compile(*each).solution == solution for each in functions]
        assert is_taken == [each is command for each in commands]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": np.int32([4, 3, 10])}, r"offsets\[1\] is 3, which is below 4"),
        ({"offsets": np.int32([-1, 3, 10])}, r"offsets\[0\] is -1, which is below 0"),
        ({"offsets": np.int64([4, 4, 2**32])}, "past the 12 rows"),
        ({"offsets": np.int32([0, 4, 4, 10])}, "no leading 0"),
        ({"offsets": [4, 4, 10]}, "offsets is a list"),
        ({"offsets": None}, "offsets must be an array"),
        ({"offsets": np.float32([4, 4, 10])}, "int32 or int64"),
        ({"x": X[None]}, r"x must be an array \[rows, K\]"),
        ({"w": W[0]}, r"w must be an array \[groups, K, N\]"),
        ({"w": W.mT}, "is a .mT missing"),
        ({"w": W[:0], "offsets": OFFSETS[:0]}, "at least one group"),
        ({"w": matrices(NUMBERS, 3, 32, 32, "mxfp4")}, "axis that is scaled"),
        ({"x": rr.quantize(np.r_[X, X], rr.i8, block=(16, 32)), "w": np.int8(W > 0)}, "no scales"),
        ({"bias": BIAS[0]}, r"bias must be an array \[groups, N\]"),
        ({"bias": BIAS[:2]}, "bias is for 2 groups"),
        ({"bias": BIAS[:, :8]}, "bias has 8 columns"),
        ({"out": np.empty((12, 8), BF16)}, "out must be"),
        ({"out_dtype": []}, "out_dtype must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(rr.Error, match=message):
        gmm(**{"x": X, "w": W, "offsets": OFFSETS} | changes)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w, o, i: gmm(x, w, o) + x @ w[0], "both rr.grouped_matmul and @"),
        (lambda x, w, o, i: gmm(x, w, o) + gmm(x, w, i[:3]), "the same offsets"),
        (lambda x, w, o, i: gmm(x, w, o) + gmm(x[i], w, o), "the same rows"),
        (lambda x, w, o, i: gmm(x[i], w, o) + gmm(x[:5][i], w, o), "the same rows"),
        (lambda x, w, o, i: gmm(x, w, o) + gmm(x, w, o).T, "the same rows"),
        (lambda x, w, o, i: np.roll(gmm(x, w, o), 3, 1), "pieces that it concatenates have one"),
        (lambda x, w, o, i: (y := gmm(x, w[..., :8], o), y.T), "results and the pieces"),
        (lambda x, w, o, i: gmm(x, w, o) + gmm(x[:, :8], w[:, :8], o), "the same K"),
        (lambda x, w, o, i: gmm(x, w, o)[2:], "offsets count all rows"),
        (lambda x, w, o, i: gmm(x[:1], w, o)[0], "offsets count all rows"),
        (lambda x, w, o, i: gmm(x[i], w, o)[::-1], "cannot gather from a product"),
        (lambda x, w, o, i: gmm(x[i], w, o)[i], "cannot gather from a product"),
        (lambda x, w, o, i: gmm(x[:1], w, o) + x[:, :12], "cannot be broadcast"),
        (lambda x, w, o, i: gmm(x, w, o) + w[:, :12], "over a batch"),
        (lambda x, w, o, i: gmm(x, w, o).sum(-1), "multiply matrices and reduce"),
        (lambda x, w, o, i: gmm(x * 2, w, o), "must be an argument"),
        (lambda x, w, o, i: gmm(x, w, o + 1), "must be an argument"),
        (lambda x, w, o, i: gmm(x[:, i], w[:, :12], o), "only whole rows"),
        (lambda x, w, o, i: gmm(x[i[i]], w, o), "by arithmetic"),
        (lambda x, w, o, i: gmm(x, w[:1], o[:1]), "one group by a subscript"),
        (lambda x, w, o, i: gmm(x, w, OFFSETS), "an argument of the kernel"),
        (lambda x, w, o, i: gmm(x, w, o, arch="gfx942"), "whole kernel"),
    ],
)
def test_what_no_kernel_can_do(function, message):
    with pytest.raises(rr.Error, match=message):
        rr.compile(function, X, SQUARE, OFFSETS, IDS)


def test_gathered_rows_of_a_scaled_are_only_for_a_grouped_product():
    x = rr.quantize(X, rr.i8, block=(1, 32))
    for function in (lambda x, i: x[i], lambda x, i: x[i] + 1, lambda x, i: x[i].astype(rr.f32)):
        with pytest.raises(rr.Error, match="dequantize it"):
            rr.compile(function, x, IDS)
    x = rr.scaled(x.data, x.scales, block=(1, 32), global_scale=np.ones((12, 1), "f4"))
    with pytest.raises(rr.Error, match="global scale for each row"):
        rr.compile(TRACED["gathered"][0], x, np.int8(W > 0), OFFSETS, IDS)


@pytest.mark.parametrize("form", [*experts.FORMATS][1:])
def test_rows_of_a_scaled_are_views(form):
    w = matrices(NUMBERS, 3, 300, 128, form)
    for rows in [slice(128, 290), slice(0), *[slice(1, None, 2)] * (form != "fp8")]:
        np.testing.assert_array_equal(w[:, rows].dequantize(), w.dequantize()[:, rows])
        np.testing.assert_array_equal(w.mT[1, ..., rows].dequantize(), w.dequantize()[1, rows].T)
    assert np.shares_memory(w[:, 128:].data, w.data)
    with pytest.raises(rr.Error, match="subscript its"):
        w[..., :64]
    with pytest.raises(rr.Error, match="share each scale" if form == "fp8" else "shuffled"):
        (w if form == "fp8" else rr.shuffle(w))[:, 1::2]
