"""The chooser's kernels against the tuner's best, both in the timing model. Nothing is measured.

python benchmarks/chooser_vs_tuner.py [--seed 0] [--count 30] [--budget 64] [--jobs 2]
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

from rocroller import Solution
from rocroller.client import arguments, kernels, problem
from rocroller.target import lookup
from rocroller.tune import workers
from rocroller.tune.gemm import Gemm
from rocroller.tune.search import Search
from rocroller.tune.store import TuningStore

COMMON = "--arch=gfx950 --beta=0 --trans_A=T --trans_B=N --type_C=bf16 --type_D=bf16"
TYPES = (
    "--type_A=bf16 --type_B=bf16",
    "--type_A=fp8 --type_B=fp8",
    "--type_A=fp4 --type_B=fp4 --scale_A=Separate --scale_B=Separate"
    " --scaleSkipPermlane=PreSwizzleScaleGFX950",
)


def drawn(rng, types):
    """M is log-uniform from 1 to 8,192, and N and K likewise from 512 to 8,192."""
    m = round(2 ** rng.uniform(0, 13))
    n, k = (256 * round(2 ** rng.uniform(1, 5)) for _ in "nk")
    words = f"{COMMON} {types} --M={m} --N={n} --K={k}".split()
    return kernels.completed(arguments.parse(words).given)


def choosing_ms(options):
    target = lookup(options["arch"])
    command, start = problem.command(options, target, {}), time.process_time()
    Solution.choose(command, target, problem.sizes(options))
    return 1000 * (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("seed", 0), ("count", 30), ("budget", 64), ("jobs", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    rng = random.Random(flags.seed)
    shapes = [drawn(rng, TYPES[i % len(TYPES)]) for i in range(flags.count)]
    searches = [Search(Gemm(options)) for options in shapes]
    times = [choosing_ms(options) for options in shapes]
    print(f"Choosing takes {median(times):.1f} ms of CPU time, and at most {max(times):.1f}")
    ratios = []
    with tempfile.TemporaryDirectory() as folder, workers.pool(flags.jobs, None) as pool:
        store = TuningStore(Path(folder, "table.json"))
        for search in searches:
            found = search.run(pool, store, flags.budget, lambda: None)
            ratios.append(found.chooser_microseconds / found.entry.microseconds)
            print(f"{search}: {ratios[-1]:.3f} of {found.entry.microseconds} us", flush=True)
            print(f"    {found.entry.solution}", flush=True)
    print(
        f"The chooser's time over the tuner's: geometric mean {geometric_mean(ratios):.3f}, "
        f"worst {max(ratios):.3f} (modelled)"
    )


if __name__ == "__main__":
    main()
