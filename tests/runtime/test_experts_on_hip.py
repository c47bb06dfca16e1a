"""Grouped products and layers of experts on CuPy's arrays and from C, on the stand-in for HIP."""

import ctypes
import sys

import numpy as np
import pytest
from support.experts import BF16, assert_close, clamped_swiglu, grouped, layer, mapped, moe, values
from support.stand_in_hip import compile_library

import rocroller as rr

CALLER = """
#include "product.h"
int call(void** arrays, int groups, int rows, int tokens) {
    product_args args = {.b = groups, .m = rows, .m0 = tokens, .n = 64, .k = 64};
    args.x_data = arrays[0], args.w_data = arrays[1], args.offsets_data = arrays[2];
    args.ids_data = arrays[3], args.out_data = arrays[4];
    args.x_stride_m = args.w_stride_n = args.out_stride_m = 64, args.w_stride_b = 64 * 64;
    args.offsets_stride_b = 1;
    return product_supports(&args) ? (int)product_launch(&args, 0, 0) : -1;
}
"""


@pytest.fixture
def cupy(stand_in):
    stand_in.launches.clear()
    return sys.modules["cupy"]


def on_device(args):
    """CuPy copies no FP8."""
    asarray = sys.modules["cupy"].asarray
    return mapped(lambda x: asarray(x.view(f"u{x.itemsize}")).view(x.dtype), args)


@pytest.mark.parametrize(
    ("sizes", "launches"),
    [
        ({}, 4),
        ({"hidden": 128, "inner": 128, "form": "fp8", "arch": "gfx942"}, 5),
        pytest.param({"tokens": 520, "choices": 8, "hidden": 16}, 5, marks=pytest.mark.slow),
    ],
    ids=["plain", "fp8", "counted"],
)
def test_a_repeated_call_only_launches(stand_in, cupy, monkeypatch, sizes, launches):
    """With other arrays and numbers each time. The first gives one array for two arguments."""
    fp8 = rr.fp8_fnuz if "form" in sizes else None
    for seed, limit in enumerate([1.0, 0.5, 2.0]):
        x, w_in, w_out, *routing = layer(**sizes, seed=seed)
        half, there = w_out.shape[2], on_device([x, w_out, *routing])
        pair = w_in[:, :half], w_in[:, half * bool(seed) :][:, :half]
        gate, up = on_device(pair)
        there.insert(1, (gate, up if seed else gate))
        found = rr.moe(*there, clamped_swiglu(limit), stream=7)
        wanted = moe(x, pair, w_out, *routing, clamped_swiglu(limit), fp8=fp8)
        assert_close(found.get(), wanted, 2**-5)
        monkeypatch.setattr(rr.api.dispatch.Dispatcher, "run", None)
    assert [launch.stream for launch in stand_in.launches] == [7] * (3 * launches)


def test_a_repeated_call_copies_again_what_the_first_copied(cupy):
    for seed in range(2):
        x, w_in, w_out, experts, weights = args = layer(choices=4, seed=seed)
        there = on_device(args)
        there[3:] = (each[:, :2] for each in there[3:])
        assert_close(rr.moe(*there).get(), moe(x, w_in, w_out, experts[:, :2], weights[:, :2]))


def test_an_out_that_comes_to_overlap_the_weights(cupy):
    x, w_in, w_out, experts, weights = layer(2)
    memory, spare = cupy.empty((2, 64), BF16), cupy.empty((2, 64), BF16)
    there = [*on_device([x, w_in, w_out, experts]), memory[:, :2]]
    for out in (spare, spare, memory):
        memory.array[:, :2] = weights
        rr.moe(*there, out=out)
        assert_close(out.get(), moe(x, w_in, w_out, experts, weights.astype(BF16)))


def test_a_captured_layer_serves_any_routing(stand_in, cupy):
    """The launches are recorded once, and replayed after the experts have changed in place."""
    x, w_in, w_out, _, weights = layer(2)
    w_in[-1], w_out[-1] = np.nan, np.nan
    there = mapped(
        cupy.asarray, [x[[0, 0]], w_in, w_out, np.int64([[0, -1], [-1, -1]]), weights[[0, 0]]]
    )
    graph, queue = [], rr.runtime.launcher.PreparedLaunch.queue
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rr.runtime.launcher.PreparedLaunch, "queue", lambda *call: graph.append(call))
        stand_in.variable("capturing").value = 1
        try:
            out = rr.moe(*there, stream=7)
        finally:
            stand_in.variable("capturing").value = 0
    for _ in range(2):
        for launch in graph:
            queue(*launch)
        assert_close(out.get(), moe(*mapped(cupy.ndarray.get, there)))
        there[3].array[...] = there[3].get()[::-1]
    assert values(out.get()[1]).all() and len(stand_in.launches) == 8


def test_hostile_indices_touch_nothing_outside_the_arrays(cupy):
    """The emulator would report it."""
    x, w_in, w_out, experts, weights = layer()
    experts[::2, 0] = [4, -2, 2**32, -(2**63), 2**31 - 1]
    there = on_device([x, w_in, w_out, experts, weights])
    assert_close(rr.moe(*there).get(), moe(x, w_in, w_out, experts, weights))
    found = rr.grouped_matmul(*there[:2], cupy.asarray(np.int64([-5, 3, 2**32, 2**33])))
    assert_close(found.get(), grouped(x, w_in, [0, 3, 9, 9]))


def test_arrays_on_the_host_and_on_a_device_are_refused(cupy):
    args = layer()
    with pytest.raises(rr.Error, match=r"weights is on the host.*one device"):
        rr.moe(*on_device(args[:4]), args[4])


@pytest.mark.slow
def test_a_c_caller_launches_a_gathered_product(stand_in, cupy, tmp_path):
    def product(x, w, offsets, ids):
        return rr.grouped_matmul(x[ids], w.mT, offsets)

    x, w = layer()[:2]
    offsets, ids = np.int32([1, 1, 4, 6]), np.int32([8, 0, 3, 3, 5, 1, 2])
    header = rr.compile(product, x, w, offsets, ids).export_c(tmp_path)
    header.with_name("caller.c").write_text(CALLER)
    strict = ("-std=c99", "-Wall", "-Wextra", "-Werror", stand_in.path)
    caller = compile_library(header.with_name("caller.c"), tmp_path / "caller.so", *strict)
    there = [*map(cupy.asarray, (x, w, offsets, ids)), cupy.empty((7, 64), BF16)]
    pointers = (ctypes.c_void_p * 5)(*(each.data.ptr for each in there))
    assert ctypes.CDLL(str(caller)).call(pointers, 4, 7, 9) == 0
    assert_close(there[4].get(), grouped(x[ids], w.mT, offsets))
