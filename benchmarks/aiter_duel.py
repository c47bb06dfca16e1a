"""The chooser's kernels against AITER's winners, both in the timing model. Nothing is measured.

python benchmarks/aiter_duel.py aiter_times.csv aiter/hsa [--seed 0] [--count 48]
"""

import argparse
import hashlib
import json
import random
from pathlib import Path
from statistics import geometric_mean

import aiter_launches
import numpy as np

from rocroller import Solution, driver, dtypes, emulator, files, runtime
from rocroller.command import Command, Tensor, node
from rocroller.command.tensor import SCALE_BLOCK, SHUFFLED_SCALES, Blocking
from rocroller.emulator.timing.hardware import FITTED

ARCH, SMALL_M = "gfx950", 256
TYPES = {"bf16": dtypes.bf16, "mxfp4": dtypes.fp4, "f32": dtypes.f32}


def command_for(row, shuffled):
    """AITER's problem. With `shuffled`, B and the scales are stored as its kernel takes them."""
    dtype, operands = TYPES[row.dtype], []
    for name, axis in (("A", "m"), ("B", "n")):
        blocking = Blocking.tiles(16, 128 // dtype.bits) if shuffled and name == "B" else None
        data = Tensor(name, dtype, (axis, "k"), "k", blocking=blocking)
        scale = None
        if row.dtype == "mxfp4":
            align = 16 if shuffled or row.k // SCALE_BLOCK % 16 == 0 else 8
            blocking = SHUFFLED_SCALES if shuffled else None
            scale = Tensor(f"scale_{name}", dtypes.e8m0, (axis, "k"), "k", align, blocking)
        operands.append(node.Operand(data, scale))
    total = node.product(*operands)
    if row.bias:
        bias = node.load(Tensor("bias", dtypes.bf16, ("n",), "n"))
        total = node.apply("add", total, node.convert(bias, dtypes.f32))
    d = Tensor("D", TYPES[row.out], ("m", "n"), "n")
    return Command(((d, node.convert(total, d.dtype)),))


def untouched_array(tensor, sizes):
    shape = [sizes[axis] for axis in tensor.axes]
    if tensor.dtype is dtypes.e8m0:
        shape[-1] //= SCALE_BLOCK
    if tensor.blocking:
        shape = [
            shape[0] + -shape[0] % tensor.blocking.rows,
            shape[1] + -shape[1] % tensor.blocking.k,
        ]
    shape[-1] = shape[-1] * tensor.dtype.bits // 8
    data = np.empty(shape, np.uint8)
    return data.view(tensor.dtype.numpy) if tensor.dtype.bits > 8 else data


def ours(row, shuffled, solution=None):
    """The Solution, by default the chooser's, and its estimate."""
    command, sizes = command_for(row, shuffled), {"m": row.m, "n": row.n, "k": row.k}
    solution = solution or Solution.choose(command, row.arch, sizes)
    kernel = driver.build(command, solution, row.arch)
    arrays = {tensor.name: untouched_array(tensor, sizes) for tensor in command.tensors}
    launch = runtime.bind(kernel, arrays, sizes, device=runtime.Emulator(row.arch, row.cus))
    geometry = launch.grid, launch.block, launch.args
    return solution, emulator.estimate(kernel.code_object, *geometry, cus=row.cus)


def theirs(rows, binaries, cache=None):
    """For each row, the modelled microseconds of AITER's kernel, and where they go."""
    sources = b"".join(path.read_bytes() for path in sorted(FITTED.parent.glob("*.*")))
    model = hashlib.sha256(sources).hexdigest()
    known = json.loads(cache.read_text()).get(model, {}) if cache and cache.exists() else {}
    for row in rows:
        if repr(row) not in known:
            result = emulator.estimate(*aiter_launches.launch(row, binaries), cus=row.cus)
            known[repr(row)] = result.microseconds, str(result)
    if cache:
        files.write(cache, json.dumps({model: known}))
    return [known[repr(row)] for row in rows]


def drawn(rows, seed, count):
    rows = [row for row in rows if row.arch == ARCH and row.dtype in ("bf16", "mxfp4")]
    return sorted(random.Random(seed).sample(rows, count), key=lambda row: row[2:6])


def summarize(label, rows, ratios):
    parts = []
    for name, is_small in ((f"M <= {SMALL_M}", True), (f"M > {SMALL_M}", False)):
        if own := [
            x for row, x in zip(rows, ratios, strict=True) if (row.m <= SMALL_M) == is_small
        ]:
            parts.append(f"{name}: {geometric_mean(own):.3f} ({len(own)} shapes)")
    print(f"{label}: geometric mean for {', '.join(parts)}; minimum {min(ratios):.3f} (modelled)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    aiter_launches.add_arguments(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=48, help="shapes to draw")
    parser.add_argument("--explain", action="store_true", help="say where each kernel's time goes")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps AITER's estimates")
    options = parser.parse_args()
    rows = drawn(aiter_launches.read_rows(options.times), options.seed, options.count)

    print("Times in us. Speed is AITER's modelled time over ours: above 1, ours is faster.")
    print(f"{'':28}{'AITER':>19}{'like inputs':>17}{'plain inputs':>17}")
    print(f"type {'M':>7}{'N':>8}{'K':>8} measured  modelled" + " modelled   speed" * 2)
    speeds = []
    rivals = theirs(rows, options.binaries, options.cache)
    for row, (rival_us, rival) in zip(rows, rivals, strict=True):
        solution, like = ours(row, row.is_shuffled)
        plain = ours(row, False)[1] if row.is_shuffled else like
        speeds.append([rival_us / each.microseconds for each in (like, plain)])
        print(
            f"{row.dtype:5}{row.m:7}{row.n:8}{row.k:8}{row.us:9.1f}{rival_us:10.1f}"
            f"{like.microseconds:9.1f}{speeds[-1][0]:8.3f}{plain.microseconds:9.1f}"
            f"{speeds[-1][1]:8.3f}",
            flush=True,
        )
        if options.explain:
            fields = ", ".join(f"{name}={getattr(solution, name)}" for name in solution.changed())
            print(f"    {row.kernel}, split {row.split}\n      {rival}\n    {fields}\n      {like}")
    like_speeds, plain_speeds = zip(*speeds, strict=True)
    summarize("Shuffled where AITER's inputs are", rows, like_speeds)
    summarize("Plain inputs", rows, plain_speeds)
    errors = json.loads(FITTED.read_text())["chips"].get(ARCH, {}).get("held_out_errors", {})
    for dtype in sorted({row.dtype for row in rows} & set(errors)):
        print(
            f"The model's error on AITER's {dtype} kernels, held out of the fit: "
            f"median {errors[dtype]['median']:.1%}, 90th percentile {errors[dtype]['p90']:.1%}"
        )


if __name__ == "__main__":
    main()
