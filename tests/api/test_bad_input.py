"""A call with one thing wrong is accepted, or else refused in one line.

`support.bad_calls` tries every such call. These tests try a seeded few.
"""

import functools
import itertools
import random

import numpy as np
import pytest
from support import bad_calls, checkpoints
from support.bad_calls import normal, outcome

import rocroller as rr

CALLS = bad_calls.calls()
GOOD = {"accepted", "refused"}


def is_cheap(label):
    """With no limit on its memory, a large machine might really compute with 2**31 rows."""
    return not any(str(extent) in label.split() for extent in (2**31, 2**40))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_call_with_one_thing_wrong(name):
    function, arguments = CALLS[name]
    assert bad_calls.outcome_of_call(function, arguments.copy) == "accepted"
    wrong = [each for each in bad_calls.wrong_calls(arguments) if is_cheap(each[0])]
    for label, make in random.Random(name).sample(wrong, 20):
        assert bad_calls.outcome_of_call(function, make) in GOOD, label


VAST = np.broadcast_to(np.float16(1), (2**56, 32))
X = normal(3, 32)
EXPERT = normal(1, 16, 32), normal(1, 32, 8)
CHOICES = np.broadcast_to(np.int32(0), (len(VAST), 1))
REFUSALS = {
    "endless m": (lambda: rr.precompile(X, X.T, m=itertools.count()), "over 1,048,576 sizes"),
    "endless shape": (lambda: rr.spec(range(2**70), rr.f16), "over 64 sizes"),
    "vast quantize": (lambda: rr.quantize(VAST), "do not fit in memory"),
    "vast softmax": (lambda: rr.softmax(VAST), "too big"),
    "record": (lambda: rr.erf(np.zeros((), "i4,i4")[()]), "expected a number"),
    "axis": (lambda: rr.compile(lambda x: x.sum("a"), X), "axis cannot be 'a'"),
    "keepdims": (lambda: rr.compile(lambda x: x.sum(1, keepdims="no"), X), "keepdim"),
    "block": (lambda: rr.quantize(X, rr.i8, block=(1, np.ones(2, int))), "block cannot be"),
    "vast moe": (lambda: rr.moe(VAST, *EXPERT, CHOICES, VAST[:, :1]), "tokens times k is"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(name):
    action, message = REFUSALS[name]
    with pytest.raises(rr.Error, match=message):
        action()


@pytest.mark.parametrize("block", [(128, 128), (1, 512)])
@pytest.mark.parametrize("format", ["fp8", {"quant_method": "fp8", "weight_block_size": [128] * 2}])
def test_transposed_scales_are_not_taken_for_other_blocks(block, format):
    tensors = checkpoints.fp8((256 if block[0] > 1 else 32, 512), block).tensors
    with pytest.raises(rr.Error, match=r"transposed|config's blocks"):
        rr.from_checkpoint(tensors | {"weight_scale_inv": tensors["weight_scale_inv"].T}, format)


def test_zero_points_that_the_config_promises_cannot_be_empty():
    tensors = checkpoints.int_quantized(group=32, symmetric=False).tensors
    scheme = {"weights": {"group_size": 32, "symmetric": False}}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    with pytest.raises(rr.Error, match="weight_zero_point is empty"):
        rr.from_checkpoint(tensors | {"weight_zero_point": np.zeros(0, np.int8)}, config)


def test_any_value_in_a_config_gives_the_right_weights_or_is_refused():
    tensors, _, matrix = checkpoints.gptq()
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "meta": {}}

    def load(changed):
        assert np.array_equal(rr.from_checkpoint(tensors, changed).dequantize(), matrix)

    for key, make in itertools.product(config, bad_calls.ANYTHING.values()):
        assert outcome(functools.partial(load, config | {key: make()})) in GOOD, key
