"""`rr.moe` on host arrays. tests/runtime and tests/pytorch have it on devices."""

import contextlib
import functools
import mmap

import numpy as np
import pytest
from support import experts
from support.experts import BF16, assert_close, clamped_swiglu, layer, matrices, moe, normal, values
from support.ptx import simulated_hopper

import rocroller as rr
from rocroller.api.experts import plan

NUMBERS = np.random.default_rng(0)
ARGS = X, W_IN, W_OUT, EXPERTS, WEIGHTS = layer()
NAMED = dict(zip(("x", "w_in", "w_out", "experts", "weights"), ARGS, strict=True))


def test_random_cases():
    assert experts.count_of_passed(experts.check_random_layer, range(5), "gfx942") == 5


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_random_cases_on_each_chip(arch):
    assert experts.count_of_passed(experts.check_random_layer, range(5, 11), arch) >= 5


@pytest.mark.slow
def test_random_cases_on_hopper():
    with simulated_hopper(compute_units=4):
        assert experts.count_of_passed(experts.check_random_layer, range(2), "sm_90a", 6) == 2


def test_an_expert_of_minus_one_adds_nothing(arch):
    x, w_in, w_out, _, _ = layer(2)
    w_in[-1], w_out[-1] = np.nan, np.nan
    chosen, weights = np.int64([[0, -1], [-1, -1]]), np.float32([[1, np.nan], [np.inf, 1]])
    found = rr.moe(x, w_in, w_out, chosen, weights, arch=arch)
    assert_close(found, moe(x, w_in, w_out, chosen, weights))
    assert values(found[0]).all() and not values(found[1]).any()


def test_the_choices_are_added_in_their_order_in_f32():
    x, w_in, w_out, _, _ = layer(1, choices=3)
    chosen = np.int64([[1, 1, 1]])
    found = [
        rr.moe(x, w_in, w_out, chosen, np.float32([w]))
        for w in ([2**40, -(2**40), 1], [2**40, 1, -(2**40)])
    ]
    assert_close(found[0], moe(x, w_in, w_out, chosen[:, :1], np.ones((1, 1))))
    assert not values(found[1]).any()


def test_experts_that_lie_gigabytes_apart():
    memory = np.frombuffer(mmap.mmap(-1, 2**32 + 2**16), np.uint16)  # untouched pages cost nothing
    args = layer(count=3)
    for at in (1, 2):
        strides = (2**31, *args[at].strides[1:])
        far = np.lib.stride_tricks.as_strided(memory[2**13 * at :], args[at].shape, strides)
        far.view(BF16)[...] = args[at]
        args[at] = far.view(BF16)
    assert_close(rr.moe(*args), moe(*args))


def test_no_tokens_and_one_with_no_axis():
    assert rr.moe(X[:0], W_IN, W_OUT, EXPERTS[:0], WEIGHTS[:0]).shape == (0, 64)
    args = X[3], W_IN, W_OUT, EXPERTS[3], WEIGHTS[3]
    assert_close(rr.moe(*args), moe(*args))


def test_arrays_of_any_layout_and_an_out_that_is_x():
    x, chosen, weights = (np.asfortranarray(np.stack([a, a[::-1]])) for a in (X, EXPERTS, WEIGHTS))
    wanted = moe(x, W_IN, W_OUT, chosen, weights)
    assert rr.moe(x, W_IN, np.asfortranarray(W_OUT), chosen, weights, out=x) is x
    assert_close(x, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 600, "choices": 8, "count": 512},
        {"tokens": 40, "count": 1500},
        {"tokens": 3, "choices": 32, "count": 40},
        {"dtype": np.float32},
        {"hidden": 33, "inner": 7},
    ],
    ids=str,
)
def test_sizes_and_types(sizes):
    args = layer(**{"hidden": 32, "inner": 16} | sizes)
    assert_close(rr.moe(*args), moe(*args))


@pytest.mark.parametrize("out", ["new", "given", "with gaps", "shifted x"])
def test_many_tokens_are_split(monkeypatch, out):
    """Here a little stands for 4 GiB."""
    monkeypatch.setattr(plan, "_MOST_GATHERED_BYTES", 1200)
    monkeypatch.setattr("rocroller.api.experts.layer._plans", plans := {})
    memory = np.stack([X[:5], X[4:], X[:5]])
    args = memory[:2], W_IN, W_OUT, *(np.stack([a[:5], a[4:]]) for a in (EXPERTS, WEIGHTS))
    outs = {"given": np.empty_like(args[0]), "with gaps": np.empty((2, 7, 64), BF16)[:, :5]}
    given, wanted = (outs | {"shifted x": memory[1:]}).get(out), moe(*args)
    found = rr.moe(*args, out=given)
    assert (given is None or found is given) and max(each.parts for each in plans.values()) == 3
    assert_close(found, wanted)


@pytest.mark.slow
def test_tokens_that_lie_gigabytes_apart_are_split():
    memory = np.frombuffer(mmap.mmap(-1, 2**32 + 2**12), np.uint16)
    x = np.lib.stride_tricks.as_strided(memory, X.shape, (2**29, 2)).view(BF16)
    x[...] = X
    assert_close(rr.moe(x, *ARGS[1:]), moe(*ARGS))


@pytest.mark.parametrize("arch", ["gfx950", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_activations_are_quantised_where_the_chip_has_the_weights_fp8(arch):
    args = layer(hidden=256, inner=128, form="fp8", arch="gfx950")
    found = values(rr.moe(*args, arch=arch))
    quantised, exact = (abs(found - moe(*args, fp8=fp8)).mean() for fp8 in (rr.fp8, None))
    assert quantised < exact / 3 if arch == "gfx950" else exact < quantised / 3


@pytest.mark.parametrize(("arch", "inner"), [("gfx1201", 128), ("gfx950", 16), ("sm_90a", 16)])
def test_hidden_values_that_are_hard_to_quantise(arch, inner):
    x, _, w_out, *routing = layer(3, 128, inner, count=2, form="fp8")
    w_in = tuple(matrices(NUMBERS, 2, inner, 128, "fp8") for _ in range(2))
    with simulated_hopper() if arch == "sm_90a" else contextlib.nullcontext():
        found = rr.moe(x, w_in, w_out, *routing, arch=arch)
    assert_close(found, moe(x, w_in, w_out, *routing, fp8=rr.fp8), 2**-4)


@pytest.mark.slow
def test_gpt_oss_as_its_checkpoint_stores_it():
    def stack(name, rows, k):
        blocks = NUMBERS.integers(0, 256, (2, rows, k // 32, 16), np.uint8)
        scales = NUMBERS.integers(118, 121, blocks.shape[:-1], np.uint8)
        return rr.from_checkpoint({f"{name}_blocks": blocks, f"{name}_scales": scales}, "mxfp4")

    for hidden, inner in ((2880, 32), (32, 2880)):
        x, _, _, chosen, weights = layer(3, hidden, count=2)
        w, b = stack("gate_up_proj", 2 * inner, hidden), normal(NUMBERS, 2, 2 * inner)
        args = x, (w[:, 0::2], w[:, 1::2]), stack("down_proj", hidden, inner), chosen, weights
        options = clamped_swiglu(7.0), (b[:, 0::2], b[:, 1::2]), normal(NUMBERS, 2, hidden)
        assert_close(rr.moe(*args, *options), moe(*args, *options))


def test_a_name_may_have_any_case():
    np.testing.assert_array_equal(rr.moe(*ARGS, "SiLU"), rr.moe(*ARGS))


def test_a_new_function_with_new_numbers_is_neither_compiled_again_nor_stale(monkeypatch):
    class Layer:
        def activation(self, gate, up):
            return np.minimum(gate, self.limit) * up

    owner = Layer()
    for owner.limit in (0.5, 0.1, 2.0):
        for activation in (clamped_swiglu(owner.limit), owner.activation):
            assert_close(rr.moe(*ARGS, activation), moe(*ARGS, activation))
        assert_close(rr.moe(*ARGS, rr.jit(owner.activation)), moe(*ARGS, owner.activation))
        monkeypatch.setattr(rr.api.experts.steps, "state", None)


@pytest.mark.slow
def test_a_function_may_branch_on_its_numbers_and_leave_a_value_out():
    def activation(gate, up, limit):
        return np.maximum(up, 0) ** 2 if 2 * limit > 3 else np.minimum(gate, limit) * up

    for limit in (1.0, 2.0, 0.5):
        function = functools.partial(activation, limit=limit)
        assert_close(rr.moe(*ARGS, function), moe(*ARGS, function))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts": EXPERTS + 1}, r"experts\[\d, \d\] is 4, and there are 4 experts"),
        ({"experts": EXPERTS - 2}, "is -2"),
        ({"experts": EXPERTS + 2**32}, "there are 4 experts"),
        ({"experts": WEIGHTS, "weights": EXPERTS}, "swapped"),
        ({"experts": EXPERTS[:, 0]}, r"experts must have shape \(9, k\)"),
        ({"experts": EXPERTS[:, :0], "weights": WEIGHTS[:, :0]}, "1 to 32 experts, not 0"),
        ({"experts": np.zeros((9, 33), int)}, "1 to 32 experts, not 33"),
        ({"experts": EXPERTS.tolist()}, "experts is a list"),
        ({"weights": WEIGHTS[:, :1]}, "weights must have the shape"),
        ({"weights": EXPERTS}, "weights must be floats"),
        ({"weights": 1.0}, "weights must be an array"),
        ({"x": None}, "x must be an array"),
        ({"x": X.astype("i4")}, "x must be"),
        ({"x": X.astype("f4")}, "w_in is bf16"),
        ({"x": rr.quantize(X, rr.fp8)}, "x must be an array, not Scaled"),
        ({"x": rr.spec(X.shape, rr.bf16)}, "has no data"),
        ({"w_in": W_IN[:, :32]}, r"w_in must have shape \(4, 64, 64\)"),
        ({"w_in": (W_IN,)}, "or a pair"),
        ({"w_in": (W_IN[:, :32], W_IN[:, 32:].mT)}, r"w_in\[1\] must .* is a .mT missing"),
        ({"w_in": matrices(NUMBERS, 4, 64, 64, "fp8")}, "gate and up share a block"),
        ({"w_in": matrices(NUMBERS, 4, 64, 64, "mxfp4").mT}, "is a .mT missing"),
        ({"w_out": W_OUT.mT}, "is a .mT missing"),
        ({"w_out": W_OUT[:0]}, "E at least 1"),
        ({"bias_in": X[:4, :32]}, r"bias_in must have shape \(4, 64\)"),
        ({"bias_out": X[0]}, r"bias_out must have shape \(4, 64\)"),
        ({"out": X.astype("f4")}, "out must be one array of x's shape"),
        ({"activation": "swish"}, "give one of .*silu"),
        ({"activation": None}, "activation must be a name"),
        ({"activation": rr.silu}, r"function of \(gate, up\)"),
        ({"activation": rr.leaky_relu}, r"function of \(gate, up\)"),
        ({"activation": lambda gate, up: 1}, "must return one value"),
        ({"activation": lambda gate, up: (gate, up)}, "must return one value"),
        ({"activation": lambda gate, up: gate * X[0, :32]}, "one element of gate and up"),
        ({"activation": lambda gate, up: gate if gate > 0 else up}, "test_moe.py.*rr.where"),
        ({"arch": 942}, "arch must be"),
        ({"stream": "fast"}, "stream cannot be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(rr.Error, match=message):
        rr.moe(**NAMED | changes)


def test_it_is_no_part_of_one_kernel():
    with pytest.raises(rr.Error, match="several kernels"):
        rr.compile(lambda *args: rr.moe(*args), *ARGS)
