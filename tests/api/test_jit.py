"""`rr.jit`: each call gets a kernel that is right for it, and few kernels are built."""

import copy
import enum
import inspect
import math
import numbers
import pickle
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rocroller as rr
from rocroller.api import dispatch
from rocroller.runtime import tuning_table

RNG = np.random.default_rng(5)
GAIN = 2.0


def whole(*shape, dtype=np.float32):
    """Small integers, so that every result is exact."""
    return RNG.integers(-3, 4, shape).astype(dtype)


def bf16(*shape):
    return rr.spec(shape, rr.bf16)


def ranges_of(work):
    with rr.trace.timers() as seen:
        work()
    return {name for name in seen if not name.startswith("launch")}


@rr.jit
def affine(x, scale=2.0, bias=None, *, negate=False):
    """Scales and shifts."""
    y = x * scale if bias is None else x * scale + bias
    return -y if negate else y


def down(x, w, r):
    return x @ w.T + r


@pytest.fixture
def one_kernel_for_all(monkeypatch):
    """Nothing is generated. Gives the Commands and Solutions that were asked for."""
    asked, stand_ins = set(), {}

    def note(problem, arch, build, given, typical):
        tuned = rr.runtime.choosing.tuned(problem.command, rr.target.lookup(arch), problem.sizes)
        chosen = rr.runtime.choosing.chosen(problem.command, rr.target.lookup(arch), typical, {})
        asked.add(key := (problem.command, next(tuned, None) or next(chosen)))
        return stand_ins.setdefault(key, copy.copy(real))

    real = affine.kernel(whole(8))._launcher
    monkeypatch.setattr(dispatch, "choose_kernel", note)
    return asked


def test_it_is_called_as_the_function_is(arch):
    x, bias = whole(4, 8), whole(8)
    assert (affine.__name__, affine.__doc__) == ("affine", "Scales and shifts.")
    assert list(inspect.signature(affine).parameters) == ["x", "scale", "bias", "negate"]
    assert_array_equal(affine(x), 2 * x)
    assert_array_equal(affine(x, 3.0, None), 3 * x)
    assert_array_equal(affine(bias=bias, x=x, scale=0.5), x / 2 + bias)
    assert_array_equal(affine(x, 0.5, bias, negate=True), -(x / 2 + bias))
    assert_array_equal(affine(x, 0.5, bias, negate=False), x / 2 + bias)
    expected = 3 * x
    assert affine(x, 3.0, out=x) is x
    assert_array_equal(x, expected)


def test_types_ranks_layouts_and_broadcasts_each_get_their_kernel(arch):
    add = rr.jit(lambda x, y: x + y)
    block = whole(6, 16)
    for x, y in [
        (block, block),
        (block, block[:1]),
        (block[:, :1], block),
        (block[:, 1:8], block[:, 2:9]),
        (block.T, block.T),
        (block.astype(np.int32), whole(2, 6, 16, dtype=np.int32)),
        (block[:0], block[:0]),
    ]:
        assert_array_equal(add(x, y), x + y, strict=True)


def test_a_size_that_python_needs_is_never_taken_for_another(arch):
    scaled = rr.jit(lambda x: x / math.sqrt(x.shape[-1]) if x.shape[0] > 2 else x + 0.0)
    for shape, expected in [((4, 16), 0.25), ((4, 64), 0.125), ((2, 64), 1), ((4, 16), 0.25)]:
        assert_array_equal(scaled(np.ones(shape, np.float32)), np.full(shape, expected))


def test_numbers_are_arguments_unless_python_needs_them(arch):
    @rr.jit
    def blend(x, scale, n, axis):
        return (x * scale if n > 3 else x - scale).sum(axis)

    x = whole(4, 8)
    assert_array_equal(blend(x, 2.0, 4, -1), 2 * x.sum(-1))
    assert not ranges_of(lambda: assert_array_equal(blend(x, 5.0, 4, -1), 5 * x.sum(-1)))
    assert_array_equal(blend(x, 2.0, 3, -1), (x - 2).sum(-1))
    assert_array_equal(blend.kernel(x, 2.0, 4, -1)(x, 3.0), 3 * x.sum(-1))
    with pytest.raises(rr.Error, match=r"test_jit.py:\d+: .*last axis"):
        blend(x, 2.0, 4, 0)


def test_an_axis_is_not_taken_for_an_operand(arch):
    x = whole(4, 8)
    assert_array_equal(rr.jit(lambda x, axis: x.max(axis))(x, -1), x.max(-1), strict=True)


def test_a_number_may_be_needed_only_on_some_paths(arch):
    pick = rr.jit(lambda x, n, index: x * (10, 20)[index] if n else x + index)
    x = whole(8)
    for n, index, expected in [(0, 1, x + 1), (1, 1, 20 * x), (1, 0, 10 * x), (0, 1, x + 1)]:
        assert_array_equal(pick(x, n, index), expected)


def test_subscripts_mean_what_they_do_in_python(arch):
    def pieces(x, row, stop):
        return x[row - 1, : x.shape[-1] // 2], x[row, :stop]

    jitted = rr.jit(pieces)
    for width, row, stop in [(8, 1, 3), (8, -1, 3), (8, 0, 2), (12, 0, 2)]:
        x = RNG.normal(size=(3, width)).astype(np.float32)
        for actual, expected in zip(jitted(x, row, stop), pieces(x, row, stop), strict=True):
            assert_array_equal(actual, expected, strict=True)


def test_a_number_keeps_its_python_type(arch):
    @rr.jit
    def by_kind(x, n):
        return x * n if isinstance(n, float) else x + n if isinstance(n, numbers.Integral) else x

    x = whole(8)
    assert_array_equal(by_kind(x, 2.0), 2 * x)
    assert_array_equal(by_kind(x, 2), x + 2)
    assert not ranges_of(lambda: assert_array_equal(by_kind(x, 3.0), 3 * x))


def test_constants_that_are_equal_but_not_the_same(arch):
    times, x = rr.jit(lambda x, factors: x * factors[0]), np.ones(4, np.int32)
    assert [times(x, (one,)).dtype for one in (1, 1.0)] == [np.int32, np.float32]
    assert [np.signbit(times(x, (zero,))[0]) for zero in (0.0, -0.0)] == [False, True]


def test_a_number_that_the_first_kernel_refuses_gets_another(arch):
    shift, x = rr.jit(lambda x, n: x * 2**n), np.full(4, 8, np.int32)
    for n in (1, -1, 2):
        assert_array_equal(shift(x, n), x * 2.0**n)
    assert not ranges_of(lambda: shift(x, -1))
    with pytest.raises(rr.Error, match="fit u8"):
        rr.jit(lambda x, n: x + n)(x.astype(np.uint8), 300)


def test_other_values_are_constants_and_containers_hold_arrays(arch):
    Pair, Mode = namedtuple("Pair", "cos sin"), enum.IntEnum("Mode", "FIRST SECOND")

    @rr.jit
    def mixed(pair, extra, mode, how, activation, dtype):
        y = (pair.cos if mode is Mode.FIRST else pair.sin) + extra["bias"][0]
        return (activation(y) if how == "after" else y).astype(dtype)

    a, b, c = whole(8), whole(8), whole(8)
    first = mixed(Pair(a, b), {"bias": [c]}, Mode.FIRST, "after", rr.relu, rr.f16)
    assert_array_equal(first, np.maximum(a + c, 0).astype(np.float16), strict=True)
    assert_array_equal(
        mixed(Pair(a, b), {"bias": [c]}, Mode.SECOND, "after", abs, "f32"), abs(b + c)
    )


def test_a_method_sees_its_objects_attributes_as_they_now_are(arch):
    @dataclass
    class Layer:
        weight: np.ndarray
        shift: float

        @rr.jit
        def apply(self, x):
            """Weighs and shifts."""
            return x * self.weight + self.shift

        def __call__(self, x):
            return self.apply(x)

    x, layer = whole(4, 8), Layer(whole(8), 1.0)
    assert (layer.apply.__name__, layer.apply.__doc__) == ("apply", "Weighs and shifts.")
    for call in (layer.apply, rr.jit(layer), rr.jit(layer.__call__)):
        for layer.weight, layer.shift in [(whole(8), 1.0), (whole(8), 2.0)]:
            assert_array_equal(call(x), x * layer.weight + layer.shift)
    assert_array_equal(layer.apply.kernel(x)(layer.weight, x), layer.apply(x))
    assert len(layer.apply.precompile(x)) == 1


def amplified(x):
    return x * GAIN


def test_a_variable_that_is_assigned_anew_is_seen(arch, monkeypatch):
    x, shift = whole(8), 1.0
    function = rr.jit(lambda x: amplified(x) + shift)
    assert_array_equal(function(x), 2 * x + 1)
    shift = 5.0
    assert_array_equal(function(x), 2 * x + 5)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_array_equal(function(x), 3 * x + 5)
    through = rr.jit(lambda x, step: step(x))
    for gain in (3.0, 2.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_array_equal(through(x, amplified), gain * x)


def test_inside_a_trace_it_is_inlined(arch):
    x = whole(4, 8)
    assert_array_equal(rr.compile(lambda x: affine(x, negate=True) + 1, x)(x), 1 - 2 * x)
    assert_array_equal(rr.jit(lambda x, s: affine(affine(x, s)))(x, 3.0), 6 * x)
    with pytest.raises(rr.Error, match="give them to the outer call"):
        rr.compile(lambda x: affine(x, out=x), x)


def test_products_and_rows_at_other_sizes(arch):
    product, norm, w = rr.jit(down), rr.jit(rr.rms_norm), whole(16, 32, dtype=np.float16)
    for m in (1, 40):
        x, r = whole(m, 32, dtype=np.float16), whole(m, 16, dtype=np.float16)
        assert_array_equal(product(x, w, r), down(x, w, r))
    for x in (whole(3, 8), whole(2, 1000)):
        assert_allclose(norm(x), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), rtol=1e-5)


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90a"])
def test_sixteen_kernels_serve_every_m(one_kernel_for_all, target):
    function, w = rr.jit(down, arch=target), bf16(4096, 4096)
    for m in [*range(1, 40, 3), *range(40, 1000, 31), *range(1000, 8193, 248)]:
        function.kernel(bf16(m, 4096), w, bf16(m, 4096))
    assert 8 <= len(one_kernel_for_all) <= 16


def test_a_row_kernel_suits_the_width_and_the_number_of_rows(one_kernel_for_all):
    softmax, shapes = rr.jit(rr.softmax, arch="gfx942"), [(8192, 64), (8192, 4096), (2, 4096)]
    for shape in shapes:
        softmax.kernel(bf16(*shape))
    commands = {command for command, _ in one_kernel_for_all}
    assert len(one_kernel_for_all) == 3
    assert one_kernel_for_all <= {
        (command, rr.Solution.choose(command, "gfx942", {"m": m, "n": n}))
        for command in commands
        for m, n in shapes
    }


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (down, lambda m: (bf16(m, 64), bf16(64, 64), bf16(m, 64))),
        (down, lambda m: (bf16(3, m, 64), bf16(64, 64), bf16(64))),
        (down, lambda m: (bf16(64, m).T, bf16(64, 64), bf16(m, 1))),
        (
            lambda x, s: x * s[:, None] if x.shape[0] > 21 else x + s[:, None],
            lambda m: (bf16(m, 3), bf16(m)),
        ),
        (lambda table, ids: table[ids], lambda m: (bf16(64, 64), rr.spec(m, rr.i32))),
        (lambda x: (x[..., :8], x.sum(-1)), lambda m: (bf16(2, m, 64),)),
        (rr.rms_norm, lambda m: (bf16(m, 64), bf16(64))),
    ],
)
def test_precompile_finds_each_kernel_that_a_call_needs(one_kernel_for_all, function, specs):
    jitted = rr.jit(function, arch="gfx942")
    kernels = jitted.precompile(*specs(64), m=range(2, 50))
    prepared = set(one_kernel_for_all)
    one_kernel_for_all.clear()
    for m in range(2, 50):
        jitted.kernel(*specs(m))
    assert prepared == one_kernel_for_all and len(kernels) == len(prepared)


def test_after_precompile_no_call_builds_anything(arch):
    function = rr.jit(lambda x, s: x * s + 7)
    assert function.precompile(whole(2, 16), 1.0, m=range(1, 100))
    for x in (whole(1, 16), whole(37, 16)):
        seen = ranges_of(lambda x=x: assert_array_equal(function(x, 2.0), 2 * x + 7))
        assert not seen & {"generate", "cache", "load"}


def test_the_tuning_table_is_used_and_precompiled(one_kernel_for_all, tmp_path):
    function, specs = rr.jit(down, arch="gfx942"), (bf16(23, 64), bf16(48, 64), bf16(23, 48))
    function.kernel(*specs)
    ((command, chosen),), tuned = one_kernel_for_all, rr.Solution(tile=(96, 32, 64))
    key = tuning_table.key_of(command, "gfx942", {"m": 23, "n": 48, "k": 64})
    (tmp_path / "t.json").write_text(
        tuning_table.dumps({key: tuning_table.Entry(tuned, 1, "measured")})
    )
    with rr.settings.override(tuning_table=tmp_path / "t.json"):
        function.precompile(*specs, m=range(17, 33))
    assert {solution for _, solution in one_kernel_for_all} == {chosen, tuned}


def test_arch_and_solution_are_kept():
    @rr.jit(arch="gfx90a", solution={"tile": (1, 512, 1)})
    def double(x):
        return x * 2

    kernel = double.kernel(whole(8))
    assert (kernel.name, kernel.arch, kernel.solution.tile) == ("double", "gfx90a", (1, 512, 1))
    whole_solution = rr.jit(double, solution=kernel.solution).kernel(whole(1 << 22))
    assert (whole_solution.arch, whole_solution.solution) == ("gfx90a", kernel.solution)


def test_it_pickles():
    assert pickle.loads(pickle.dumps(affine)) is affine
    assert (
        pickle.loads(pickle.dumps(rr.jit(amplified, arch="gfx90a"))).kernel(whole(8)).arch
        == "gfx90a"
    )


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: rr.jit("gfx942"), "give arch and solution by name"),
        (lambda: rr.jit(arch="gfx1"), "gfx1"),
        (lambda: rr.jit(down, solution=3), "rr.Solution or a dict"),
        (lambda: rr.jit(lambda x, out: x), "rename that parameter"),
        (lambda: affine(), "missing a required argument: 'x'"),
        (lambda: affine(whole(8), factor=2), "unexpected keyword argument 'factor'"),
        (lambda: affine(whole(8), {1}), "a set can change"),
        (lambda: affine(whole(8), 2.0, whole(7)), "do not broadcast"),
        (lambda: affine(whole(8), out=whole(7)), "out must be"),
        (lambda: affine(rr.spec(8, rr.f32)), "a spec has no data"),
        (lambda: affine.precompile(whole(8), m=-1), "m cannot be"),
        (lambda: rr.jit(lambda x, n: x if x > n else -x)(whole(8), 1), "use rr.where"),
    ],
)
def test_mistakes_are_explained(mistake, words):
    with pytest.raises(rr.Error, match=words):
        mistake()
