"""What batch invariance costs: each kernel's time with the setting, over its time without.

    python benchmarks/batch_invariance.py [--arch ARCH] [--only WORD] [--solutions]

On a Hopper GPU the times are measured, in short turns and with inputs that L2 does not hold.
Otherwise, or with --arch, they come from the timing model of an AMD chip.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from quantised_kinds import BLOCK, int4

import rocroller as rr
from rocroller import emulator, runtime
from rocroller.target import lookup

HOPPER, MODELLED = "sm_90a", ("gfx942", "gfx950")
HEADS, KV_HEADS, HEAD_SIZE, SLOTS = 32, 8, 128, 16
TURN_SECONDS, MOST_SETS = 0.04, 32


class Arrays(NamedTuple):
    """`new` makes an array as quantised_kinds.py asks, and `move` takes one from NumPy."""

    arch: str
    new: Callable
    move: Callable


class Case(NamedTuple):
    name: str
    function: Callable
    arguments: Callable  # of the Arrays


def bf16(arrays, *shapes):
    return [arrays.new(shape, rr.bf16) for shape in shapes]


def block_fp8(arrays, m, n, k):
    dtype = max(lookup(arrays.arch).fp8_types, key=lambda each: each.mantissa)
    of_x = arrays.new((m, k // BLOCK), rr.f32, "F", values=(0.5, 1.5))
    of_w = arrays.new((n // BLOCK, k // BLOCK), rr.f32, values=(0.5, 1.5))
    x = rr.scaled(arrays.new((m, k), dtype), of_x, block=(1, BLOCK))
    return x, rr.scaled(arrays.new((n, k), dtype), of_w, block=(BLOCK, BLOCK))


OPERANDS = {
    "bf16": lambda arrays, m, n, k: bf16(arrays, (m, k), (n, k)),
    "int4": lambda arrays, m, n, k: int4(arrays.new, m, n, k),
    "block fp8": block_fp8,
}


def product(kind, m, n, k):
    def linear(x, w):
        return (x @ w.T).astype(rr.bf16)

    return Case(f"{kind} product, {m}×{n}×{k}", linear, lambda to: OPERANDS[kind](to, m, n, k))


def rms_norm(rows, width):
    name, shapes = f"RMSNorm, {rows}×{width}", ((rows, width), (width,))
    return Case(name, lambda x, w: rr.rms_norm(x, w, 1e-6), lambda to: bf16(to, *shapes))


def softmax(rows, width):
    return Case(
        f"Softmax, {rows}×{width}", lambda x: rr.softmax(x), lambda to: bf16(to, (rows, width))
    )


def prefill(batch, length):
    def attend(q, k, v):
        return rr.attention(q, k, v, causal=True)

    shapes = [(batch, heads, length, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return Case(f"Causal prefill, {batch}×{length}", attend, lambda to: bf16(to, *shapes))


def decode(batch, length):
    def attend(q, k, v, table, lengths):
        return rr.paged_attention(q, k, v, table, lengths)

    def arguments(arrays):
        cache = batch * length // SLOTS, SLOTS, KV_HEADS, HEAD_SIZE
        table = np.random.default_rng(0).permutation(cache[0]).astype(np.int32).reshape(batch, -1)
        tables = map(arrays.move, (table, np.full(batch, length, np.int32)))
        return *bf16(arrays, (batch, HEADS, HEAD_SIZE), cache, cache), *tables

    return Case(f"Paged decode, {batch}×{length}", attend, arguments)


def experts(groups, rows, n, k):
    def grouped(x, w, ends):
        return rr.grouped_matmul(x, w.mT, ends)

    def arguments(arrays):
        ends = np.random.default_rng(0).multinomial(rows, [1 / groups] * groups).cumsum()
        return *bf16(arrays, (rows, k), (groups, n, k)), arrays.move(ends.astype(np.int32))

    return Case(f"{groups} experts, {rows}×{n}×{k}", grouped, arguments)


CASES = [
    product("bf16", 1, 4096, 4096),
    product("bf16", 1, 28672, 4096),
    product("bf16", 16, 4096, 14336),
    product("bf16", 256, 4096, 4096),
    product("bf16", 4096, 4096, 4096),
    product("int4", 1, 4096, 14336),
    product("int4", 1, 28672, 4096),
    product("int4", 4096, 4096, 4096),
    product("block fp8", 16, 4096, 14336),
    product("block fp8", 4096, 4096, 4096),
    rms_norm(16, 4096),
    rms_norm(16384, 4096),
    softmax(16, 131072),
    softmax(512, 131072),
    prefill(1, 512),
    prefill(4, 4096),
    decode(1, 8192),
    decode(64, 2048),
    experts(128, 8, 1536, 2048),
    experts(128, 32768, 1536, 2048),
]


def kernels_of(case, args, arch):
    """Without the setting, and with it."""
    found = []
    for is_on in (False, True):
        with rr.settings.override(batch_invariant=is_on):
            found.append(rr.compile(case.function, *args, arch=arch))
    return found


def modelled(case, arch):
    def unread(shape, dtype, order="C", values=None):
        return np.empty(shape, dtype.numpy, order)

    def microseconds(kernel):
        launch = kernel.bind(*args)
        estimate = emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
        return estimate.microseconds

    with rr.settings.override(emulate=True):
        args = case.arguments(Arrays(arch, unread, np.asarray))
        kernels = kernels_of(case, args, arch)
        return kernels, [*map(microseconds, kernels)]


def measured(case, arch):
    import torch
    from hopper import COLD_BYTES
    from hopper_timing import in_turns
    from quantised_arrays import random_array

    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        arrays = Arrays(arch, random_array, lambda x: torch.from_numpy(x).cuda())
        inputs = [case.arguments(arrays)]
        size = sum(x.data.nbytes for x in inputs[0])
        count = min(math.ceil(COLD_BYTES / size), MOST_SETS)
        inputs += [case.arguments(arrays) for _ in range(count - 1)]
        kernels = kernels_of(case, inputs[0], arch)
        out = kernels[0](*inputs[0])
        functions = [functools.partial(kernel, out=out) for kernel in kernels]
        return kernels, in_turns(functions, inputs, TURN_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", action="append", choices=(HOPPER, *MODELLED))
    parser.add_argument("--only", default="", help="take the cases whose names have this")
    parser.add_argument("--solutions", action="store_true", help="print both Solutions too")
    options = parser.parse_args()
    has_card = runtime.local_gpu(HOPPER) is not None
    chips = options.arch or ([HOPPER] if has_card else MODELLED)
    if HOPPER in chips and not has_card:
        parser.error(f"{HOPPER} has no timing model, and this machine has no such GPU")
    timers = {arch: measured if arch == HOPPER else modelled for arch in chips}
    print("| Kernel |", *(f"{arch}, {x.__name__} µs | Cost |" for arch, x in timers.items()))
    print("|---|" + "--:|--:|" * len(timers))
    for case in (case for case in CASES if options.only in case.name):
        results = [timer(case, arch) for arch, timer in timers.items()]
        cells = (f"{off:,.1f} → {on:,.1f} | {on / off:.2f} |" for _, (off, on) in results)
        print(f"| {case.name} |", *cells, flush=True)
        for kernels, _ in results if options.solutions else ():
            print(*(f"    {kernel.solution}" for kernel in kernels), sep="\n")


if __name__ == "__main__":
    main()
