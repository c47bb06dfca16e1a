"""Computations whose rows must have the same bits in any batch, on any device.

Results are f32 wherever they can be, since rounding to 16 bits would hide most changes of order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import rocroller as rr
from rocroller import driver
from rocroller.api.defaults import choose_kernel
from rocroller.api.problem import state
from rocroller.runtime.launcher import Launcher
from rocroller.target import lookup

BATCHES = (1, 7, 300, 100_000)
CHIPS_FP8 = "the chip's E4M3"


def noise(*shape, dtype=rr.bf16, seed=0):
    """Magnitudes vary so widely that nearly every addition rounds."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape, np.float32)
    return np.ldexp(values, rng.integers(-6, 3, shape, np.int8)).astype(dtype.numpy)


def stepped(*shape, dtype=rr.bf16, seed=0):
    """Operands whose products add up exactly within a matrix instruction, and round between two.

    The emulator leaves an instruction's own sum to the host's BLAS, whose rounding changes with an
    element's place in it. So here only every 256 of k have a magnitude of their own.
    """
    values = np.random.default_rng([seed, *shape]).integers(-7, 8, shape, np.int8)
    values[..., ::16] = 7  # so that each block's scale is a power of two times the same number
    exponents = np.where(np.arange(shape[-1]) // 256 == 1, 1, -9)
    return np.ldexp(values.astype(np.float32), exponents).astype(dtype.numpy)


def bits(array):
    assert np.isfinite(array.astype(np.float32)).all() and array.any()
    return np.ascontiguousarray(array).tobytes()


class Place(NamedTuple):
    """A chip, how arrays get to it and back, and what a product's operands hold."""

    arch: str
    operand: Callable = noise
    there: Callable = lambda x: x
    here: Callable = lambda x: x


class Format(NamedTuple):
    dtype: object = rr.bf16
    block: tuple | None = None
    is_quantised: bool = True

    def of(self, place, *shape, seed=0, rows=slice(None)):
        if not self.is_quantised:
            return place.there(place.operand(*shape, dtype=self.dtype, seed=seed)[rows])
        dtype = self.dtype
        if dtype is CHIPS_FP8:
            dtype = max(lookup(place.arch).fp8_types, key=lambda each: each.mantissa)
        return rr.quantize(
            place.there(place.operand(*shape, seed=seed)[rows]), dtype, block=self.block
        )


BF16, F16, F32 = (Format(dtype, is_quantised=False) for dtype in (rr.bf16, rr.f16, rr.f32))
FORMATS = {
    "bf16": (BF16, BF16),
    "f16": (F16, F16),
    "f32": (F32, F32),
    "int4": (BF16, Format(rr.u4, (1, 128))),
    "int8_weights": (F16, Format(rr.i8, (1, 128))),
    "mxfp4_weights": (BF16, Format(rr.fp4)),
    "nvfp4_weights": (BF16, Format(rr.fp4, (1, 16))),
    "fp8_rows": (Format(CHIPS_FP8, (1, None)), Format(CHIPS_FP8, (1, None))),
    "fp8_blocks": (Format(CHIPS_FP8, (1, 128)), Format(CHIPS_FP8, (128, 128))),
    "int8_blocks": (Format(rr.i8, (1, 64)), Format(rr.i8, (1, 64))),
    "mxfp4": (Format(rr.fp4), Format(rr.fp4)),
}


def product(x, w):
    return (x @ w.mT).astype(rr.f32)


def softmax(x, weight):
    return rr.softmax(x.astype(rr.f32))


def rms_norm(x, weight):
    return rr.rms_norm(x.astype(rr.f32), weight, 1e-6)


def layer_norm(x, weight):
    return rr.layer_norm(x.astype(rr.f32), weight, weight, 1e-6)


def kernel_for(place, function, args, align=None, **typical):
    """The kernel that the library would pick if the problem had the `typical` sizes.

    It takes any size, so a large batch's kernel can be run on a few rows.
    """
    problem = state(function, args, align=align)

    def build(solution):
        return Launcher(driver.build(problem.command, solution, place.arch, "invariant"))

    launcher = choose_kernel(problem, place.arch, build, {}, {**problem.sizes, **typical})
    return rr.Kernel(launcher, problem.signature)


def run(place, function, args, align=None, **typical):
    return place.here(kernel_for(place, function, args, align, **typical)(*args))


def batch_around(row, count, seed):
    """The indices of a batch that has row 0 at this place, among rows that differ by seed."""
    indices = 1 + (np.arange(count) + seed) % 20
    indices[row] = 0
    return indices


def in_each_batch(outcome, most_rows, batches=BATCHES):
    """The distinct bits of one row. `outcome(indices, batch)` computes those of 21 rows."""
    found = set()
    for batch in batches:
        count = min(batch, most_rows)
        row = count * 2 // 3
        found.add(bits(outcome(batch_around(row, count, batch), batch)[row]))
    return found


def product_bits(place, kind, n, k, most_rows, batches=BATCHES, typical_n=4096):
    of_x, of_w = FORMATS[kind]
    w = of_w.of(place, n, k, seed=1)

    def outcome(rows, batch):
        return run(place, product, (of_x.of(place, 21, k, rows=rows), w), m=batch, n=typical_n)

    return in_each_batch(outcome, most_rows, batches)


def other_commands_bits(place, kind, n, k):
    """One product, in the Commands that a model's graph may make of it."""
    of_x, of_w = FORMATS[kind]
    x, w, other = of_x.of(place, 6, k), of_w.of(place, n, k, seed=1), of_w.of(place, n, k, seed=2)
    stacked = of_x.of(place, 6, k, rows=np.arange(6).reshape(2, 3))

    def gated(x, w, other):
        return product(x, w), rr.silu(x @ other.T) * (x @ w.T)

    results = [
        run(place, product, (x, w), m=1)[0],
        run(place, product, (stacked, w), m=300, n=4096)[0, 0],
        run(place, product, (x, w), align=1, m=7)[0],
        run(place, lambda x, w: product(w, x), (x, w), m=4096, n=7)[:, 0],
        run(place, gated, (x, w, other), m=300, n=4096)[0][0],
    ]
    if not of_x.is_quantised:
        results.append(run(place, lambda x, w: (x @ w.T).astype(rr.f32), (x[0], w)))
    return set(map(bits, results))


def lora_bits(place, n, k, most_rows):
    def lora(x, w, t, b):
        return (x @ w.T + 0.3 * (t @ b.T)).astype(rr.f32)

    w, b = BF16.of(place, n, k, seed=1), BF16.of(place, n, 48, seed=1)

    def outcome(rows, batch):
        x, t = (BF16.of(place, 21, depth, rows=rows) for depth in (k, 48))
        return run(place, lora, (x, w, t, b), m=batch, n=4096)

    return in_each_batch(outcome, most_rows)


def batched_bits(place, n, k, most_matrices):
    def outcome(rows, batch):
        x, w = (BF16.of(place, 21, count, k, rows=rows) for count in (5, n))
        return run(place, product, (x, w), b=batch)

    return in_each_batch(outcome, most_matrices, (1, 7, 300))


def grouped_bits(place, kind, n, k, most_rows):
    """The row always meets the second matrix, in groups of other sizes."""
    of_x, of_w = FORMATS[kind]
    w = of_w.of(place, 3, n, k, seed=1)

    def grouped(x, w, ends):
        return rr.grouped_matmul(x, w.mT, ends, out_dtype=rr.f32)

    def outcome(rows, batch):
        ends = place.there(np.int32([len(rows) // 4, len(rows) * 2 // 3 + 1, len(rows)]))
        return run(place, grouped, (of_x.of(place, 21, k, rows=rows), w, ends), m=batch, n=2048)

    return in_each_batch(outcome, most_rows)


def moe_bits(place, of_x, of_w, hidden, inner, batches):
    experts = 4
    w_in, w_out = (
        of_w.of(place, experts, *shape, seed=1) for shape in ((2 * inner, hidden), (hidden, inner))
    )
    choices = np.random.default_rng(0).random((21, experts)).argsort()[:, :2].astype(np.int32)

    def outcome(rows, _):
        x, weights = of_x.of(place, 21, hidden, rows=rows), F32.of(place, 21, 2, rows=rows)
        routing = place.there(np.ascontiguousarray(choices[rows]))
        return place.here(rr.moe(x, w_in, w_out, routing, weights / 64, arch=place.arch))

    return in_each_batch(outcome, max(batches), batches)


def rows_bits(place, function, width, most_rows):
    x, weight = noise(21, width), place.there(noise(width))

    def outcome(rows, batch):
        return run(place, function, (place.there(x[rows]), weight), m=batch)

    return in_each_batch(outcome, most_rows)


def other_reductions_bits(place, width, padded):
    """Sums of the same rows, in the Commands that a model's graph may make of them."""
    values = noise(6, width)
    x, wide = place.there(values), place.there(values.astype(np.float32))
    with_zeros = place.there(np.pad(values, ((0, 0), (0, padded - width))))

    def total(x):
        return (x.astype(rr.f32) * 0.7).sum(-1)

    def with_more(x, wide):
        return total(x), (x + wide) / total(x)[:, None]

    results = [
        run(place, total, (x,)),
        run(place, total, (wide,), m=4096),
        run(place, total, (x,), align=1),
        run(place, total, (x,), align=4),
        run(place, total, (x.reshape(2, 3, width),), m=300),
        run(place, total, (place.there(values.T.copy()).T,)),
        run(place, total, (with_zeros,), m=300),
        run(place, with_more, (x, wide), m=300)[0],
        np.stack([run(place, total, (row,)) for row in x]),
    ]
    return set(map(bits, results))
