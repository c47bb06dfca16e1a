"""Runs random kernels of every family for a while, and prints each fault with its seed.

    python tests/soak.py --minutes 60

Chips take turns: AMD's on the emulator with every sanitizer, and Hopper on the tests' simulator.
With `--arch`, only that chip is tried, on its GPU if the machine has one.
"""

import argparse
import contextlib
import io
import itertools
import sys
import time
from collections import Counter, defaultdict

from support.client import gemm
from support.ptx import simulated_hopper
from support.random_flags import random_flags
from support.random_kernels import FAMILIES

import rocroller as rr
from rocroller.target import CHIPS

OUTCOMES = ("right", "refused", "failed")


def client_flags(seed, arch):
    """The flags name a chip of their own."""
    outcome = gemm("generate validate", *random_flags(seed))
    assert outcome.correct or outcome.is_refusal, outcome.err
    return outcome.correct


def outcome_of(family, seed, arch):
    is_simulated = not CHIPS[arch].is_amd and not rr.runtime.local_gpu(arch)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            if is_simulated:
                stack.enter_context(simulated_hopper())
            return "right" if family(seed, arch) else "refused"
    except rr.UnsupportedError:
        return "refused"
    except Exception as error:
        print(f"{family.__name__}({seed}, {arch!r}): {error!r:.400}", flush=True)
        return "failed"


def soak(seeds, arch=None):
    """For each family, how often each outcome came."""
    counts, chips = defaultdict(Counter), [arch] if arch else list(CHIPS)
    for seed in seeds:
        for number, family in enumerate(FAMILIES if arch else [*FAMILIES, client_flags]):
            # Families choose by a seed's lowest bit, so that must not decide the chip too.
            chip = chips[(seed // 2 + number) % len(chips)]
            counts[family.__name__][outcome_of(family, seed, chip)] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--seeds", type=int, default=2**30, help="the most to try")
    parser.add_argument("--arch", choices=CHIPS)
    options = parser.parse_args()
    rr.settings.set("cache", False)
    rr.settings.set("enforce_graph_constraints", True)
    end = time.monotonic() + 60 * options.minutes
    every = range(options.seed, options.seed + options.seeds)
    seeds = itertools.takewhile(lambda _: time.monotonic() < end, every)
    counts = soak(seeds, options.arch)
    counts["all"] = sum(counts.values(), Counter())
    for name, own in counts.items():
        print(f"{name}: " + ", ".join(f"{own[outcome]} {outcome}" for outcome in OUTCOMES))
    return counts["all"]["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
