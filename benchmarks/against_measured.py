"""Our modelled time on gfx950 beside the best that AMD has measured, with any of its back ends.

    python benchmarks/against_measured.py AITER... [--per-band 20] [--seed 0] [--each]

Each AITER is a checkout of https://github.com/ROCm/aiter, whose tuning tables give the times. Where
tables time the same problem, the fastest counts. Our operands are shuffled where the winner's are.
"""

import argparse
import csv
import random
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

import rocroller as rr
from rocroller import emulator

ARCH, COMPUTE_UNITS, SMALL_M = "gfx950", "256", 256
BLOCK_SCALED, BLOCK = "fp8 in blocks of 128", 128
BANDS = ((1, 16), (17, 64), (65, 256), (257, 2048), (2049, 2**31))
# What a table's name has -> its operands, and whether all its kernels take B shuffled.
TABLES = {
    "bf16_tuned_gemm": ("bf16", False),
    "a8w8_tuned_gemm": ("fp8", False),
    "a8w8_bpreshuffle_tuned_gemm": ("fp8", True),
    "a8w8_blockscale_tuned_gemm": (BLOCK_SCALED, False),
    "a8w8_blockscale_bpreshuffle_tuned_gemm": (BLOCK_SCALED, True),
    "a4w4_blockscale_tuned_gemm": ("mxfp4", True),
}


class Problem(NamedTuple):
    operands: str
    m: int
    n: int
    k: int
    has_bias: bool


class Winner(NamedTuple):
    microseconds: float
    is_shuffled: bool


def timed_rows(checkout):
    """The rows for a whole gfx950 with a bf16 result. Older tables name only its CU count."""
    for name, (operands, is_shuffled) in TABLES.items():
        for path in sorted(checkout.glob(f"aiter/configs/**/*{name}*.csv")):
            with open(path, newline="", encoding="utf-8-sig") as file:
                rows = list(csv.DictReader(file))
            for row in rows:
                is_ours = (row.get("gfx", ARCH), row["cu_num"]) == (ARCH, COMPUTE_UNITS)
                types = row.get("dtype", "bfloat16"), row.get("outdtype", "bfloat16")
                has_types = all("bfloat16" in each for each in types)
                is_int8 = operands == "fp8" and "float8" not in row.get("q_dtype_w", "")
                if is_ours and has_types and not is_int8 and float(row["us"] or 0) > 0:
                    sizes = (int(row[axis]) for axis in "MNK")
                    shuffled = is_shuffled or row.get("bpreshuffle") == "True"
                    problem = Problem(operands, *sizes, row.get("bias") == "True")
                    yield problem, Winner(float(row["us"]), shuffled), row.get("libtype")


def families(checkouts):
    """The winner of each problem, by family. hipBLASLt competes in only some of the tables."""
    winners, contested = {}, set()
    for checkout in checkouts:
        rows = list(timed_rows(checkout))
        if any(backend == "hipblaslt" for _, _, backend in rows):
            contested |= {problem for problem, _, _ in rows if problem.operands == "bf16"}
        for problem, winner, _ in rows:
            winners[problem] = min(winner, winners.get(problem, winner))
    found = {}
    for problem, winner in sorted(winners.items()):
        name = problem.operands + (", where hipBLASLt competed" if problem in contested else "")
        found.setdefault(name, {})[problem] = winner
    return found


def drawn(problems, per_band, seed):
    rng = random.Random(seed)
    bands = [[each for each in problems if low <= each.m <= high] for low, high in BANDS]
    return [each for band in bands for each in rng.sample(band, min(per_band, len(band)))]


def operand(problem, rows, is_shuffled, scales_block):
    """Memory of the right shape that is never touched, since the model reads no data."""
    k, stored_rows = problem.k, rows + -rows % 16 if is_shuffled else rows
    if problem.operands == "mxfp4":
        data = np.empty((stored_rows, k // 2), np.uint8)
        scales = np.empty((rows + -rows % 256, (k + -k % 256) // 32), np.uint8)
        return rr.scaled(data, scales, rr.fp4, (rows, k), "both" if is_shuffled else "scales")
    if problem.operands == BLOCK_SCALED:
        data = np.empty((stored_rows, k), rr.fp8.numpy)
        scales = np.empty((-(-rows // scales_block[0]), -(-k // BLOCK)), np.float32)
        shuffled = "data" if is_shuffled else None
        return rr.scaled(data, scales, shape=(rows, k), shuffled=shuffled, block=scales_block)
    data = np.empty((stored_rows, k), getattr(rr, problem.operands).numpy)
    return rr.scaled(data, None, shape=(rows, k), shuffled="data") if is_shuffled else data


def layer(x, w, x_scale, w_scale, bias):
    y = x @ w.T if x_scale is None else x @ w.T * x_scale[:, None] * w_scale
    return (y if bias is None else y + bias).astype(rr.bf16)


def modelled_microseconds(problem, is_shuffled):
    has_scales = problem.operands == "fp8"  # one for each row, and one for each column
    arguments = [
        operand(problem, problem.m, False, (1, BLOCK)),
        operand(problem, problem.n, is_shuffled, (BLOCK, BLOCK)),
    ]
    arguments += [np.empty(n, np.float32) if has_scales else None for n in (problem.m, problem.n)]
    arguments.append(np.empty(problem.n, rr.bf16.numpy) if problem.has_bias else None)
    kernel = rr.compile(layer, *arguments, arch=ARCH)
    launch = kernel.bind(*arguments)
    geometry = (launch.grid, launch.block, launch.args)
    estimate = emulator.estimate(kernel.code_object, *geometry, dynamic_lds=launch.dynamic_lds)
    return estimate.microseconds


def summary(speeds):
    small = [speed for problem, speed in speeds.items() if problem.m <= SMALL_M]
    large = [speed for problem, speed in speeds.items() if problem.m > SMALL_M]
    means = [f"{geometric_mean(each):.2f}" if each else "none" for each in (small, large)]
    worst = min(speeds, key=speeds.get)
    return (
        f"M <= {SMALL_M}: {means[0]}, larger: {means[1]}, behind on "
        f"{sum(speed < 1 for speed in speeds.values())} of {len(speeds)}, "
        f"worst {speeds[worst]:.2f} at {worst.m}×{worst.n}×{worst.k}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkouts", nargs="+", type=Path, metavar="AITER")
    parser.add_argument("--per-band", type=int, default=20, help="shapes from each of 5 bands of M")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the families whose names have this text")
    parser.add_argument("--each", action="store_true", help="print every shape")
    options = parser.parse_args()
    if not (found := families(options.checkouts)):
        sys.exit("found no tuning table under aiter/configs; name a checkout of AITER")
    rr.settings.set("emulate", True)  # the whole chip, whichever GPU this machine has
    print("AMD's measured time over our modelled time. Above 1, ours is faster.")
    for name, winners in sorted(found.items()):
        if options.only not in name:
            continue
        speeds = {}
        for problem in drawn(winners, options.per_band, options.seed):
            theirs, is_shuffled = winners[problem]
            speeds[problem] = theirs / modelled_microseconds(problem, is_shuffled)
            if options.each:
                print(f"  {problem}: {theirs:.1f} µs, {speeds[problem]:.2f}", flush=True)
        print(f"{name} ({len(winners)} timed): {summary(speeds)}", flush=True)


if __name__ == "__main__":
    main()
