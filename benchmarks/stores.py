"""How the tuning table and the disk cache slow down as they grow. Times are measured on the host.

python benchmarks/stores.py [--entries 1000 10000] [--repeats 1500]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rocroller as rr
from rocroller.driver import cache, saved
from rocroller.runtime import tuning_table
from rocroller.tune.store import TuningStore

SAMPLES = Path(__file__).parents[1] / "tests" / "samples"
KEY, ENTRY = next(iter(tuning_table.read(SAMPLES / "tuning-1.json").items()))
KERNEL, _ = saved.loads((SAMPLES / "kernel-1.co").read_bytes())
FIRST_LOOK_UP = """
import json, sys, time
from rocroller.runtime import tuning_table
start = time.perf_counter()
tuning_table.TuningTable(sys.argv[1])[tuning_table.Key(*json.loads(sys.argv[2]))]
print(time.perf_counter() - start)
"""


def mean_seconds(action, repeats):
    """The mean, not the median, so that the rare slow calls count."""
    start = time.perf_counter()
    for number in range(repeats):
        action(number)
    return (time.perf_counter() - start) / repeats


def table_of(folder, entries):
    path = folder / "table.json"
    path.write_text(tuning_table.dumps({KEY._replace(m=m): ENTRY for m in range(entries)}))
    return path


def storing_a_shape(folder, entries, repeats):
    path = table_of(folder, entries)
    return mean_seconds(lambda n: TuningStore(path).finish(KEY._replace(n=n), ENTRY), repeats)


def missing_a_full_cache(folder, entries, repeats):
    """The look-up, the store and the evictions: all of a miss but generating the kernel."""
    size = len(saved.dumps(KERNEL, {"key": 40 * "0"}))
    for number in range(entries):
        with open(folder / f"{number:040x}.kernel", "wb") as file:
            file.truncate(size)

    def miss(number):
        key = cache.key(number)
        assert cache.fetch(key) is None
        cache.store(key, KERNEL)

    with rr.settings.override(cache_dir=str(folder), cache_megabytes=entries * size >> 20):
        return mean_seconds(miss, repeats)


def first_look_up(folder, entries, repeats):
    command = [sys.executable, "-c", FIRST_LOOK_UP, table_of(folder, entries), json.dumps(KEY)]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, nargs=2, default=(1000, 10_000))
    parser.add_argument("--repeats", type=int, default=1500)
    flags = parser.parse_args()
    for measure in (storing_a_shape, missing_a_full_cache, first_look_up):
        times = []
        for entries in flags.entries:
            with tempfile.TemporaryDirectory() as folder:
                times.append(1000 * measure(Path(folder), entries, flags.repeats))
        each = ", ".join(f"{t:.2f} ms at {n:,}" for t, n in zip(times, flags.entries, strict=True))
        print(f"{measure.__name__.replace('_', ' ')}: {each}; ratio {times[1] / times[0]:.2f}")


if __name__ == "__main__":
    main()
