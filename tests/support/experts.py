"""What `rr.grouped_matmul` and `rr.moe` should give, in float64 NumPy, and operands for them."""

import math
import random

import numpy as np

import rocroller as rr
from rocroller.target import lookup

BF16 = rr.bf16.numpy
# The type and the block of each format of weights. "fp8" stands for the chip's own.
FORMATS = {
    "plain": None,
    "fp8": (rr.fp8, (128, 128)),
    "fp8 by rows": (rr.fp8, (1, None)),
    "fp8 by experts": (rr.fp8, (None, None)),
    "int8": (rr.i8, (1, None)),
    "int4": (rr.u4, (1, 128)),
    "mxfp4": (rr.fp4, None),
    "nvfp4": (rr.fp4, (1, 16)),
}
ACTIVATIONS = {
    "silu": lambda g: g / (1 + np.exp(-g)),
    "relu": lambda g: np.maximum(g, 0),
    "gelu": lambda g: g * (1 + np.vectorize(math.erf, otypes=[float])(g / 2**0.5)) / 2,
    "gelu_tanh": lambda g: g * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2,
}


def clamped_swiglu(limit, alpha=1.702):
    """gpt-oss's. It works on NumPy's arrays and on traced values alike."""

    def activation(gate, up):
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        return (up + 1) * gate / (1 + np.exp(-alpha * gate))

    return activation


def values(x):
    return np.asarray(x.dequantize() if isinstance(x, rr.Scaled) else x).astype(float)


def normal(numbers, *shape, dtype=BF16):
    return numbers.standard_normal(shape, np.float32).astype(dtype)


def matrices(numbers, count, rows, k, form="plain", dtype=BF16, arch="sm_90a"):
    """[count, rows, k], whose products with normal rows are normal too."""
    w = (numbers.standard_normal((count, rows, k), np.float32) / max(k, 1) ** 0.5).astype(dtype)
    if FORMATS[form] is None:
        return w
    codes, block = FORMATS[form]
    codes = (lookup(arch).fp8_types or [codes])[0] if codes is rr.fp8 else codes
    return rr.quantize(w, codes, block=block)


def layer(tokens=9, hidden=64, inner=32, count=4, choices=2, seed=0, dtype=BF16, **formats):
    """The positional arguments of `rr.moe`. Some choices are -1."""
    numbers = np.random.default_rng(seed)
    w_in = matrices(numbers, count, 2 * inner, hidden, dtype=dtype, **formats)
    w_out = matrices(numbers, count, hidden, inner, dtype=dtype, **formats)
    experts = numbers.integers(-1, count, (tokens, choices))
    weights = numbers.uniform(0.2, 1, experts.shape).astype(np.float32)
    return [normal(numbers, tokens, hidden, dtype=dtype), w_in, w_out, experts, weights]


def grouped(x, w, offsets, bias=None):
    x, w = values(x), values(w)
    result = np.zeros((len(x), w.shape[-1]))
    for group, (start, end) in enumerate(zip([0, *offsets], offsets, strict=False)):
        result[start:end] = x[start:end] @ w[group] + (0 if bias is None else values(bias[group]))
    return result


def taken(x, ids):
    """`x[ids]` as a kernel means it."""
    is_row = (ids >= 0) & (ids < x.shape[0])
    return np.where(is_row[:, None], values(x)[np.where(is_row, ids, 0)], 0)


def moe(x, w_in, w_out, experts, weights, activation="silu", bias_in=None, bias_out=None, fp8=None):
    """With `fp8`, what enters each product is rounded to that type in blocks of 128."""

    def halves(given):
        return (
            list(map(values, given)) if isinstance(given, tuple) else np.split(values(given), 2, 1)
        )

    def entering(rows):
        return rows if fp8 is None else _in_blocks(rows, fp8)

    w_out, shape = values(w_out), x.shape
    biases = halves(np.zeros((len(w_out), 2 * w_out.shape[2])) if bias_in is None else bias_in)
    x, experts, weights = (values(a).reshape(-1, a.shape[-1]) for a in (x, experts, weights))
    result, w_in = np.zeros(x.shape), halves(w_in)
    for e in range(len(w_out)):
        tokens, choices = np.nonzero(experts == e)
        gate, up = (entering(x[tokens]) @ w[e].T + b[e] for w, b in zip(w_in, biases, strict=True))
        is_named = isinstance(activation, str)
        hidden = ACTIVATIONS[activation.lower()](gate) * up if is_named else activation(gate, up)
        y = entering(hidden) @ w_out[e].T + (0 if bias_out is None else values(bias_out[e]))
        np.add.at(result, tokens, weights[tokens, choices, None] * y)
    return result.reshape(shape)


def _in_blocks(rows, dtype):
    blocks = np.split(rows, range(128, rows.shape[1], 128), 1)
    largest = 448 if dtype is rr.fp8 else 240
    scales = [np.maximum(abs(x).max(1, keepdims=True), 1e-30) / largest for x in blocks]
    pairs = zip(blocks, scales, strict=True)
    return np.hstack([(x / scale).astype(dtype.numpy).astype(float) * scale for x, scale in pairs])


def assert_close(found, wanted, tolerance=2**-6):
    """Each row by its largest element, but for one that is small by chance. Zeros are exact."""
    assert found.shape == wanted.shape
    largest = abs(wanted).max(-1, keepdims=True, initial=0)
    allowed = tolerance * np.maximum(largest, largest.max(initial=0) / 4) * (largest > 0)
    wrong = ~(abs(values(found) - wanted) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} elements, from {np.argwhere(wrong)[0]} on, are wrong"


def mapped(function, value):
    """With a function of each array in it."""
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, each) for each in value)
    if isinstance(value, rr.Scaled):
        return value._mapped(function)
    return function(value) if hasattr(value, "shape") else value


def _twice(function, args, options, there, here):
    args, options = mapped(there, args), mapped(there, options)
    first, second = (here(function(*args, **options)) for _ in range(2))
    assert first.tobytes() == second.tobytes(), "the second call gave other bits"
    return first


def _skewed(pick, count, groups):
    """So many numbers of groups: even, uneven, or all the same."""
    used = pick.sample(range(groups), pick.choice([groups, groups, min(groups, 3), 1]))
    return np.array(pick.choices(used, [pick.choice([1, 1, 8]) for _ in used], k=count), int)


def _gated(x, w, offsets, bias, ids):
    rows = x if ids is None else x[ids]
    gate, up = (
        rr.grouped_matmul(rows, w[:, :, at::2], offsets, None if bias is None else bias[:, at::2])
        for at in (0, 1)
    )
    return rr.relu(gate) + up


def check_random_product(seed, arch, most=100, there=np.asarray, here=np.asarray, forms=FORMATS):
    """A plain call, or a jitted pair of products that may gather."""
    pick, numbers = random.Random(seed), np.random.default_rng(seed)
    form, dtype = pick.choice(["plain", *forms]), pick.choice([BF16, BF16, np.float16])
    rows, count = pick.randint(1, most), pick.choice([1, 2, 5, 9, 70])
    step = pick.choice([2, 8, 8]) if form == "plain" else 32
    n, k = (step * pick.randint(1, min(2 * most, 400) // step) for _ in range(2))
    w = matrices(numbers, count, n, k, form, dtype, arch).mT
    if form == "plain" and pick.random() < 0.4:
        w = np.ascontiguousarray(w)
    used = _skewed(pick, pick.choice([rows, pick.randint(0, rows)]), count)
    offsets = np.bincount(used, minlength=count).cumsum().astype(pick.choice(["i4", "i8"]))
    bias = normal(numbers, count, n, dtype=pick.choice([dtype, "f4"])) if seed % 2 else None
    is_jitted = form != "fp8" and pick.random() < 0.4
    ids = numbers.integers(-1, most + 1, rows) if is_jitted and pick.random() < 0.7 else None
    x = normal(numbers, rows if ids is None else most, k, dtype=dtype)
    if form.startswith("fp8") and w.dtype in lookup(arch).fp8_types and pick.random() < 0.6:
        x = rr.quantize(x, w.dtype, block=(1, w.block[1]))
    wanted = grouped(x if ids is None else taken(x, ids), w, offsets, bias)
    if is_jitted:
        found = _twice(rr.jit(_gated, arch=arch), [x, w, offsets, bias, ids], {}, there, here)
        assert_close(found, np.maximum(wanted[:, 0::2], 0) + wanted[:, 1::2])
    else:
        options = {"arch": arch, "out_dtype": pick.choice([None, rr.f32])}
        assert_close(_twice(rr.grouped_matmul, [x, w, offsets, bias], options, there, here), wanted)


def check_random_layer(seed, arch, most=24, there=np.asarray, here=np.asarray, forms=FORMATS):
    pick, numbers = random.Random(seed), np.random.default_rng(seed)
    form, dtype = pick.choice(["plain", *forms]), pick.choice([BF16, BF16, np.float16])
    lead = pick.choice([(pick.randint(1, most),), (1,), (2, pick.randint(1, most // 2))])
    count, choices = pick.choice([1, 3, 8, 40]), pick.choice([1, 2, 4, 8])
    step = pick.choice([2, 8, 8]) if form == "plain" else 32
    hidden, inner = (step * pick.randint(32 // step, 200 // step) for _ in range(2))
    make = {"form": form, "dtype": dtype, "arch": arch}
    is_pair = pick.random() < 0.4 or (form == "fp8" and inner % 128)
    w_in = matrices(numbers, count, 2 * inner, hidden, **make)
    bias_in = normal(numbers, count, 2 * inner, dtype=dtype)
    if is_pair and form == "fp8":
        w_in = tuple(matrices(numbers, count, inner, hidden, **make) for _ in range(2))
    elif is_pair:
        w_in, bias_in = ((each[:, 0::2], each[:, 1::2]) for each in (w_in, bias_in))
    experts = _skewed(pick, math.prod(lead) * choices, count).reshape(*lead, choices)
    experts = experts.astype(pick.choice(["i4", "i8"]))
    weights = numbers.uniform(0.2, 1, experts.shape).astype(pick.choice(["f4", "f4", "f8", dtype]))
    dropped = numbers.random(experts.shape) < pick.choice([0, 0.3])
    experts[dropped], weights[dropped] = -1, np.nan
    x, w_out = (
        normal(numbers, *lead, hidden, dtype=dtype),
        matrices(numbers, count, hidden, inner, **make),
    )
    options = {"activation": pick.choice([*ACTIVATIONS, clamped_swiglu(pick.uniform(1, 2))])}
    if pick.random() < 0.5:
        options |= {"bias_in": bias_in, "bias_out": normal(numbers, count, hidden, dtype=dtype)}
    args = [x, w_in, w_out, experts, weights]
    fp8 = w_out.dtype if form == "fp8" and w_out.dtype in lookup(arch).fp8_types else None
    found = _twice(rr.moe, args, options | {"arch": arch}, there, here)
    assert found.dtype == dtype
    assert_close(found, moe(*args, **options, fp8=fp8), 2**-4 if fp8 else 2**-5)


def count_of_passed(check, seeds, *args, **options):
    """A chip may lack a format, and says so. Any other refusal is a failure."""
    passed = 0
    for seed in seeds:
        try:
            check(seed, *args, **options)
            passed += 1
        except rr.UnsupportedError:
            continue
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    return passed
