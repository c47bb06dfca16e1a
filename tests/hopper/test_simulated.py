"""Hopper kernels on the simulator, and faults that it must catch."""

import re

import numpy as np
import pytest
from support import gemms
from support.hopper import ELEMENTWISE, SHARED_DESIGNS, VARIANTS, samples
from support.layers import LORAS, ROWS, VIEWS, as_tuple, assert_close, normal, silu, whole_numbers
from support.ptx import Fault, simulated_hopper
from support.random_gemms import hopper_gemm

import rocroller as rr
from rocroller.command.reference import cast, reference
from rocroller.contract import Argument, Contract

slow = pytest.mark.slow


def cases(names, quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in names]


def check_variant(name, shape, launches=1, **options):
    """Sums of whole numbers are exact, so only the fused epilogue needs any slack."""
    variant, arrays = VARIANTS[name], []
    for extents, dtype, is_turned in variant.layouts(*shape):
        array = whole_numbers(*extents, dtype=dtype)
        arrays.append(array.mT.copy().mT if is_turned else array)
    *inputs, y = arrays
    y[...] = 77
    with simulated_hopper(**options):
        kernel = variant.compile()
        for _ in range(launches):
            kernel(*inputs, out=y)
    x, w, bias, r = (each.astype(float) for each in inputs)
    exact = silu(np.maximum(x @ w.mT + bias, -200)) * r if variant.fused else x @ w.mT
    slack = max(2.0**-variant.out.mantissa, 1e-5) if variant.fused else 0
    wanted = cast(exact, variant.out).astype(float)
    np.testing.assert_allclose(y.astype(float), wanted, slack, slack / 16)


def check_rows(name, in_cluster, **options):
    traced, exact = ROWS[name]
    solution = {"split_k": 4, "split_in_cluster": in_cluster}
    solution |= {} if in_cluster else {"workgroups": 8}
    with simulated_hopper(**options):
        kernel = rr.compile(traced, normal(2, 4096), normal(4096), solution=solution)
        for rows, width in ((3, 5000), (1, 8)):
            args = normal(rows, width), normal(width)
            assert_close(kernel(*args), exact, *args)


# These kernels pass on a card, and so vouch for the simulator


@pytest.mark.parametrize("name", cases(VARIANTS, ("fused", "split_and_multicast", "int8")))
def test_variant(name):
    is_slow = VARIANTS[name].dtype is rr.f32  # with an instruction for each product
    check_variant(name, (48, 32, 16) if is_slow else (144, 80, 208))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("unaligned", (67, 35, 331)),
        pytest.param("unaligned_transposed", (70, 134, 138), marks=slow),
        pytest.param("unaligned_bytes", (35, 51, 523), marks=slow),
        pytest.param("unaligned_float", (19, 37, 71), marks=slow),
        ("padded", (67, 35, 331)),
        pytest.param("one_padded_split", (131, 35, 267), marks=slow),
        pytest.param("padded_transposed", (70, 134, 138), marks=slow),
        pytest.param("padded_bytes", (35, 51, 523), marks=slow),
    ],
)
def test_lines_that_start_anywhere(name, shape):
    way = "pad the operands" if "padded" in name else "cp.async.cg"
    assert way in VARIANTS[name].compile().assembly
    check_variant(name, shape)


@slow
@pytest.mark.parametrize("name", ["ping_pong_buffers", "stream_k_whole_first"])
def test_many_tiles_each_and_a_second_launch(name):
    check_variant(name, (400, 272, 208), launches=2, seed=1)


@slow
@pytest.mark.parametrize("seed", [0, 2, 4, 5])
def test_random_gemm(seed):
    with simulated_hopper(seed=seed) as gpu:
        gemms.check(hopper_gemm(seed), gpu=gpu)


@pytest.mark.parametrize("name", cases(ELEMENTWISE, ["from_f32"]))
def test_elementwise(name):
    function, dtype = ELEMENTWISE[name]
    x, y = samples(dtype, 333, 1), samples(dtype, 333, 2)
    with simulated_hopper():
        kernel = rr.compile(function, x, y)
        results = kernel(x, y)
    expected = reference(kernel.command, {"x": x, "y": y}, dict.fromkeys(kernel.command.axes, 333))
    slack = 2.0 ** (3 - dtype.mantissa) if name.startswith("functions") else 0
    for result, wanted in zip(results, expected.values(), strict=True):
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), slack, slack)


@pytest.mark.parametrize("in_cluster", [False, True])
@pytest.mark.parametrize("name", cases(ROWS, ["softmax"]))
def test_rows_that_a_team_shares(name, in_cluster):
    check_rows(name, in_cluster)


@pytest.mark.parametrize("name", cases(VIEWS, ["embedding"]))
def test_views(name):
    function, arguments = VIEWS[name]
    args = arguments(9)
    with simulated_hopper():
        results = rr.compile(function, *args)(*args)
    for result, wanted in zip(as_tuple(results), as_tuple(function(*args)), strict=True):
        np.testing.assert_array_equal(result, wanted)


@slow
@pytest.mark.parametrize(("name", "design"), [*zip(LORAS, SHARED_DESIGNS, strict=False)], ids=str)
def test_lora(name, design):
    args = [whole_numbers(rows, depth) for depth in (200, 16) for rows in (150, 96)]
    with simulated_hopper():
        result = rr.compile(LORAS[name], *args, solution=design)(*args)
    np.testing.assert_array_equal(result, LORAS[name](*(x.astype(float) for x in args)))


@slow
@pytest.mark.parametrize(("k", "rank", "design"), [(203, 16, 1), (200, 13, 2), (131, 77, 3)])
def test_lora_with_an_odd_k_or_rank(k, rank, design):
    args = [whole_numbers(rows, depth) for depth in (k, rank) for rows in (150, 96)]
    with simulated_hopper():
        result = rr.compile(LORAS["plain"], *args, solution=SHARED_DESIGNS[design])(*args)
    np.testing.assert_array_equal(result, LORAS["plain"](*(x.astype(float) for x in args)))


@pytest.mark.parametrize(
    ("dtype", "block"), [(rr.fp8, (1, 128)), (rr.i8, (1, None)), (rr.fp4, None)], ids=str
)
def test_quantizing(dtype, block):
    x = normal(5, 320, dtype=rr.bf16)
    with simulated_hopper():
        found = rr.quantize(x, dtype, block=block, arch="sm_90a")
    expected = rr.quantize(x, dtype, block=block)
    assert found.data.tobytes() == expected.data.tobytes()
    assert found.scales.tobytes() == expected.scales.tobytes()


# Mutants


def replacing(pattern, replacement):
    def edit(text):
        if not re.search(pattern, text):
            pytest.fail(f"the kernel has no {pattern}")
        return re.sub(pattern, replacement, text)

    return edit


WRONG = "Not equal to tolerance"
# Name -> a variant, a pattern in its text, what replaces that, and how the fault shows.
MUTANTS = {
    "early release": ("plain", r"(wgmma.wait_group\S+) 1", r"\1 2", "changed under"),
    "no last wait": ("plain", r"wgmma.wait_group\S+ 0;", "", "in flight"),
    "other swizzle": ("plain", str(64 | 1 << 30), str(64 | 2 << 30), WRONG),
    "no wait for a stage": (
        "plain",
        r"mbarrier.try\S+ (%p\d+).*",
        r"mov.pred \1, 1;",
        "mbarrier|under",
    ),
    "no release": ("plain", r".*mbarrier.arrive.shared.*", "", "deadlock"),
    "no wgmma fence": ("plain", r"wgmma.fence.*", "", "wgmma.fence"),
    "no proxy fence": ("plain", r"fence.proxy.*", "", "fence.proxy"),
    "no wait for stores": ("plain", r"cp.async.bulk.wait.*", "", "in flight"),
    "no cluster barrier": ("plain", r"barrier.cluster.*", "", "not have started|not initialised"),
    "no wait for the last kernel": ("plain", r"griddepcontrol.wait;", "", "griddepcontrol"),
    "no mask": ("one_tile_each", r"@%p\d+ (st.global)", r"\1", "out of bounds"),
    "misaligned": ("one_tile_each", r"(st.global\S+ \[%d\d+)\+0", r"\1+1", "misaligned"),
    "sums not cleared": ("plain", r"(mov.b32 %r\d+, 0;\s+){64}", "", WRONG),
    "unknown modifier": ("fused", r"add.rn.f32", "add.rz.f32", "unknown instruction"),
}


@pytest.mark.parametrize("name", cases(MUTANTS, ("early release", "other swizzle", "no release")))
def test_a_mutant_of_a_product_is_caught(name):
    variant, pattern, replacement, symptom = MUTANTS[name]
    with pytest.raises((Fault, AssertionError), match=symptom):
        check_variant(variant, (144, 80, 400), edit=replacing(pattern, replacement))


@slow
@pytest.mark.parametrize("pattern", [r"cp.async.mbarrier.*", r"bar.sync \S+, 256;"])
def test_a_use_of_lines_that_are_not_in_place_is_caught(pattern):
    with pytest.raises((Fault, AssertionError), match=f"{WRONG}|in flight|under|fence"):
        check_variant("unaligned", (67, 35, 331), edit=replacing(pattern, ""))


def check_narrow_weights(**options):
    """With scales that go by `cp.async`, and activations that are interleaved."""
    x, w = whole_numbers(9, 640, dtype=rr.bf16), rr.quantize(whole_numbers(72, 640), rr.fp4)
    solution = {
        "tile": (16, 64, 128),
        "waves": (1, 1),
        "cluster": (1, 1),
        "split_k": 1,
        "stages": 2,
    }
    with simulated_hopper(**options):
        found = rr.compile(lambda x, w: (x @ w.T).astype(rr.f32), x, w, solution=solution)(x, w)
    np.testing.assert_allclose(found, x.astype(float) @ w.dequantize().T)


def test_narrow_weights():
    check_narrow_weights()


@pytest.mark.parametrize(
    ("pattern", "symptom"),
    [(r"cp.async.mbarrier.*", WRONG), (r"fence.proxy.*", "fence.proxy"), (r"stmatrix.*", WRONG)],
)
def test_a_mutant_of_narrow_weights_is_caught(pattern, symptom):
    with pytest.raises((Fault, AssertionError), match=symptom):
        check_narrow_weights(edit=replacing(pattern, ""))


@slow
@pytest.mark.parametrize(
    ("in_cluster", "pattern", "symptom"),
    [
        (False, r"bar.sync 0;", WRONG),
        (False, r"@%p\d+ bra meet.*", WRONG),
        (False, r".*red.release.*", "deadlock"),
        (True, r"barrier.cluster.(arrive.relaxed|wait);", "not have started"),
        (True, r"@!%p\d+ bra wait.*|.*mbarrier.try_wait.*", f"{WRONG}|has ended|more arrivals"),
    ],
)
def test_a_mutant_of_a_team_is_caught(in_cluster, pattern, symptom):
    with pytest.raises((Fault, AssertionError), match=symptom):
        check_rows("softmax", in_cluster, edit=replacing(pattern, ""))


# Single instructions

BY_HAND = """.version 8.3
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 $shared[];
.visible .entry by_hand(
.param .b64 words
)
.reqntid 128, 1, 1
{
.reg .b32 %r<16>; .reg .b64 %d<2>;
griddepcontrol.wait;
mov.u32 %r8, %tid.x; ld.param.b64 %d0, [words]; mad.wide.u32 %d0, %r8, 32, %d0;
ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0]; ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%d0+16];
BODY
st.global.v4.b32 [%d0], {%r0, %r1, %r2, %r3};
ret;
}"""


def run_by_hand(body, words):
    """Each of 128 threads starts with 8 `words` in %r0 to %r7, and gives %r0 to %r3 back."""
    words = np.broadcast_to(np.array(words, np.uint32), (128, 8)).copy()
    arguments = (Argument("words", "pointer", 0, None),)
    contract = Contract("by_hand", arguments, (1, 1, 1), (128, 1, 1), (), dynamic_lds=512)
    with simulated_hopper() as gpu:
        copy = rr.runtime.upload(gpu, words)
        function = gpu.load(BY_HAND.replace("BODY", body).encode(), contract)
        gpu.prepare(function, (1, 1, 1), copy.address.to_bytes(8, "little"), ())(0)
        return rr.runtime.download(copy, words)[:, :4]


@pytest.mark.parametrize(
    ("text", "a", "b", "c", "wanted"),
    [
        ("lop3.b32 %r0, %r0, %r1, %r2, 0xEA", 0x12345678, 0x000F000F, 0x64006400, 0x64046408),
        ("prmt.b32 %r0, %r0, %r1, %r2", 0x33221100, 0x77E65544, 0xFFFF9E52, 0x00FF5522),
        ("sub.f16x2 %r0, %r0, %r1", 0x64046408, 0x64086400, 0, 0xC4004800),
        ("mul.rn.f16x2 %r0, %r0, %r1", 0x00030001, 0x38007800, 0, 0x00021800),  # subnormals
        ("mul.rn.bf16x2 %r0, %r0, %r1", 0x7F800001, 0x00007F00, 0, 0x7FFF3C80),
        # The product is a tie, which only a single rounding lets the tiny addend break.
        ("fma.rn.bf16x2 %r0, %r0, %r1, %r2", 0x3F813F81, 0x3FC03FC0, 0x00008001, 0x3FC23FC1),
        ("fma.rn.f32 %r0, %r0, %r1, %r2", 0x3F800001, 0x3FC00000, 0x80000001, 0x3FC00001),
        ("max.f32 %r0, %r0, %r1", 0x80000000, 0, 0, 0),
        ("mov.b32 %r0, %r15", 0, 0, 0, 0xFFFFFFFF),
    ],
)
def test_an_instruction(text, a, b, c, wanted):
    assert (run_by_hand(f"{text};", [a, b, c, 0, 0, 0, 0, 0])[:, 0] == wanted).all()


# B is in the threads' %r0, in core matrices of 8 by 16 bytes with no swizzle. A is in %r4 to %r7.
A_IN_REGISTERS = """
mov.u32 %r9, $shared; mad.lo.s32 %r10, %r8, 4, %r9; st.shared.b32 [%r10], %r0;
fence.proxy.async.shared::cta; bar.sync 0;
shr.u32 %r9, %r9, 4; or.b32 %r9, %r9, 0x80000; mov.b64 %d1, {%r9, 0};
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
    {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, %d1, 0, 1, 1, 0;
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0;
"""


def test_wgmma_with_a_in_registers():
    a, b = whole_numbers(64, 16), whole_numbers(8, 16)
    thread, value = np.indices((128, 8))
    places = (  # CuTe's ALayout_64x16, whose first half is the layout of D
        thread // 32 * 16 + thread // 4 % 8 + value // 2 % 2 * 8,
        thread % 4 * 2 + value % 2 + value // 4 * 8,
    )
    words = np.zeros((128, 8), np.uint32)
    words[:64, 0] = np.vstack([b[:, :8], b[:, 8:]]).view(np.uint32).ravel()
    words[:, 4:] = a[places].view(np.uint32)
    sums = run_by_hand(A_IN_REGISTERS, words).view(np.float32)
    np.testing.assert_array_equal(sums, (a @ b.T)[places[0][:, :4], places[1][:, :4]])
    for before, symptom in (("wgmma.wait", "in flight"), ("wgmma.mma", "after the last")):
        with pytest.raises(Fault, match=symptom):
            run_by_hand(A_IN_REGISTERS.replace(before, f"mov.b32 %r4, 0; {before}"), words)
