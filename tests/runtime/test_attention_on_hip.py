"""Attention on CuPy's arrays and from C, on the stand-in for HIP."""

import ctypes
import sys

import numpy as np
import pytest
from support.attention_calls import assert_close, expected, expected_of_pages, operands, paged
from support.stand_in_hip import compile_library

import rocroller as rr

CALLER = """
#include "decode.h"
int call(void** arrays, void* workspace, int batch, int entries, int pages, int heads, double cap) {
    decode_args args = {.b = batch, .i = batch, .h = heads, .kv = 1, .d = 32, .e = 32,
                        .page = pages, .slot = 16, .j = 16 * entries, .cap_value = cap};
    args.q_data = arrays[0], args.k_data = arrays[1], args.v_data = arrays[2];
    args.table_data = arrays[3], args.lengths_data = arrays[4], args.out_data = arrays[5];
    args.q_stride_i = args.out_stride_i = 32 * heads, args.q_stride_h = args.out_stride_h = 32;
    args.k_stride_page = args.v_stride_page = 16 * 32, args.k_stride_slot = args.v_stride_slot = 32;
    args.table_stride_b = entries, args.lengths_stride_b = 1;
    if (!decode_supports(&args) || decode_workspace_bytes(&args) > 1 << 22) return -1;
    return (int)decode_launch(&args, workspace, 0);
}
"""


@pytest.fixture
def cupy(stand_in):
    stand_in.launches.clear()
    return sys.modules["cupy"]


def test_a_repeated_call_takes_the_short_path_with_what_its_function_now_reads(
    stand_in, cupy, monkeypatch
):
    args = operands()
    there = list(map(cupy.asarray, args))

    def scorer(slopes, gain):
        return lambda s, b, h, i, j: s * gain + slopes[h] * (j - i)

    for slopes, gain, scale in [([0.1, 0.2], 1.0, 0.2), ([0.3, 0.0], 0.5, 0.2), ([0, 0], 2.0, 0.1)]:
        score = scorer(cupy.asarray(np.float32(slopes)), gain)
        out = rr.attention(*there, scale=scale, score=score, stream=7)
        wanted = expected(*args, scale=scale, score=scorer(np.float32(slopes), gain))
        assert_close(out.get(), wanted)
        monkeypatch.setattr(rr.Kernel, "_run_anew", None)
    assert [launch.stream for launch in stand_in.launches] == [7] * 3


@pytest.mark.slow
def test_a_scale_that_changes_its_sign_changes_the_kernel(cupy):
    args = operands()
    there = list(map(cupy.asarray, args))
    for scale in (0.3, -0.3, 0.2, 0.0):
        assert_close(rr.attention(*there, scale=scale).get(), expected(*args, scale=scale))


def test_one_launch_serves_any_lengths_and_can_be_captured(stand_in, cupy):
    args = paged([1, 1], [700, 40])[:5]
    there, out = list(map(cupy.asarray, args)), cupy.empty((2, 2, 32), np.float16)
    for lengths in ([700, 40], [3, 0]):
        there[4].array[...] = args[4][...] = lengths
        stand_in.variable("capturing").value = 1
        try:
            rr.paged_attention(*there, out=out, stream=7)
        finally:
            stand_in.variable("capturing").value = 0
        assert_close(out.get(), expected_of_pages(*args))
    first, second = stand_in.launches
    assert (first.grid, first.arguments) == (second.grid, second.arguments)


@pytest.mark.slow
def test_a_c_caller_launches_paged_attention(stand_in, cupy, tmp_path):
    def capped(cap):
        return lambda s, b, h, i, j: cap * np.tanh(s / cap)

    def decode(q, k, v, table, lengths, cap):
        return rr.paged_attention(q, k, v, table, lengths, score=capped(cap))

    header = rr.compile(decode, *paged([1], [900])[:5], 1.0).export_c(tmp_path)
    header.with_name("caller.c").write_text(CALLER)
    strict = ("-std=c99", "-Wall", "-Wextra", "-Werror", stand_in.path, "-lm")
    caller = compile_library(header.with_name("caller.c"), tmp_path / "caller.so", *strict)
    args = paged([1, 1, 1], [600, 1, 40])[:5]
    there = [*map(cupy.asarray, args), cupy.empty((3, 2, 32), np.float16)]
    pointers = (ctypes.c_void_p * 6)(*(each.data.ptr for each in there))
    workspace = ctypes.c_void_p(cupy.asarray(np.zeros(2**22, np.uint8)).data.ptr)
    call, sizes = ctypes.CDLL(str(caller)).call, (*args[3].shape, len(args[1]))
    assert call(pointers, workspace, *sizes, 2, ctypes.c_double(2)) == 0
    assert_close(there[5].get(), expected_of_pages(*args, score=capped(2)))
    assert call(pointers, workspace, *sizes, -2, ctypes.c_double(2)) == -1
