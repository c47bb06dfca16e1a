"""Fits the timing model to AITER's measured times, and reports its error on shapes held out.

    python benchmarks/calibrate.py aiter_times.csv aiter/hsa --cache traces --write

It needs Numba, and Matplotlib for --write. Tracing takes minutes, so --cache keeps the traces.
Empty that folder when the tracer changes.
"""

import argparse
import hashlib
import io
import json
import pickle
import random
import zlib
from pathlib import Path

import aiter_launches
import numba
import numpy as np

from rocroller import files
from rocroller.emulator.timing import replay
from rocroller.emulator.timing.hardware import FITTED, HARDWARE, Parameters
from rocroller.emulator.timing.model import Schedule
from rocroller.emulator.timing.workload import prepared, workload_of

PLOT = Path(__file__).parents[1] / "docs" / "timing-model.png"
FOLDS, ITERATIONS = 5, 8
LEAST_ROWS = 30  # of an input type, for it to count as calibrated
OUTLIER = 0.06  # errors beyond this share count less than by their square
PRIOR_WEIGHT = 0.3  # of a parameter's logarithmic distance from its default, against a row's error
# What is physically possible. Other parameters stay within a factor of 8 of their defaults.
LIMITS = {
    "loaded_clock": (0.4, 1),
    "throttle_onset": (0.02, 0.9),
    "memory_efficiency": (0.4, 0.95),
    "fabric_bandwidth": (0.7, 3.3),
    "l2_bytes_per_cycle": (36, 64),
}
_compiled = numba.njit(replay.replay)


def compiled_replay(steps, costs, waves):
    stalls, exposed = np.zeros((2, len(steps)))
    return *_compiled(steps, costs, waves, stalls, exposed), stalls, exposed


class Case:
    def __init__(self, row, work):
        self.row, self.inputs, self._schedule = row, work.inputs, Schedule(work)
        self._peak_bytes_per_us = HARDWARE[work.family].peak_terabytes_per_s * 1e6

    def microseconds(self, p):
        """As AITER's timer counts it: with the memset that comes before some split-K kernels."""
        time = sum(self._schedule.timing(p, compiled_replay).breakdown.values())
        if cleared := self.row.cleared_bytes:
            time += p.launch_us + cleared / (self._peak_bytes_per_us * p.memory_efficiency)
        return time


class TraceReader(pickle.Unpickler):
    """Builds arrays and the model's records, and calls nothing else."""

    ALLOWED = frozenset(["Workload", "Streams", "Reuse", "dtype", "scalar", "_frombuffer"])

    def find_class(self, module, name):
        if name not in self.ALLOWED or not module.startswith(("numpy", "rocroller.emulator")):
            raise pickle.UnpicklingError(f"{module}.{name} does not belong in a cache of traces")
        return super().find_class(module, name)


def traced(row, binaries, cache):
    """The row's workload, from the folder `cache` if it is there."""
    path = cache and cache / f"{hashlib.sha256(repr(row[:-1]).encode()).hexdigest()[:16]}.trace"
    if path and path.exists():
        return TraceReader(io.BytesIO(zlib.decompress(path.read_bytes()))).load()
    with np.errstate(all="ignore"):
        work = workload_of(*prepared(*aiter_launches.launch(row, binaries), None, 0), row.cus)
    if path:
        cache.mkdir(parents=True, exist_ok=True)
        files.write(path, zlib.compress(pickle.dumps(work, protocol=5), 1))
    return work


def log_errors(cases, logs):
    p = Parameters(*np.exp(logs).tolist())
    return np.log([case.microseconds(p) / case.row.us for case in cases])


def fit(cases):
    """Damped Gauss-Newton on the logarithms. Gives the parameters, and each row's held-out error.

    Each fold has parameters of its own, which never see the times of its (N, K) groups. To save
    time, the folds share the model's slopes.
    """
    groups = sorted({(case.row.n, case.row.k) for case in cases})
    random.Random(0).shuffle(groups)
    folds = np.array([groups.index((case.row.n, case.row.k)) % FOLDS for case in cases])
    types = [case.row.dtype for case in cases]
    balance = np.array([(len(cases) / types.count(each)) ** 0.5 for each in types])
    start = np.log(Parameters())
    low, high = np.log([LIMITS.get(n, (x / 8, x * 8)) for n, x in Parameters()._asdict().items()]).T
    fits = np.tile(start, (FOLDS + 1, 1))  # the last holds nothing out
    for _ in range(ITERATIONS):
        errors = log_errors(cases, fits[-1])
        moved = [log_errors(cases, fits[-1] + step) for step in 0.05 * np.eye(len(start))]
        slopes = (np.array(moved) - errors).T / 0.05
        for fold, logs in enumerate(fits):
            used = np.flatnonzero(folds != fold)
            own = errors if fold == FOLDS else log_errors([cases[i] for i in used], logs)
            weights = balance[used] / np.hypot(1, own / OUTLIER)
            weighted = slopes[used].T * weights
            curvature = weighted @ slopes[used] + 2 * PRIOR_WEIGHT * np.eye(len(start))
            gradient = weighted @ own + PRIOR_WEIGHT * (logs - start)
            free = ~((logs <= low) & (gradient > 0) | (logs >= high) & (gradient < 0))
            step = np.linalg.solve(curvature[free][:, free], gradient[free])
            logs[free] = np.clip(logs[free] - np.clip(step, -0.4, 0.4), low[free], high[free])
    held_out = np.zeros(len(cases))
    for fold in range(FOLDS):
        own = np.flatnonzero(folds == fold)
        held_out[own] = log_errors([cases[i] for i in own], fits[fold])
    return Parameters(*(float(f"{x:.4g}") for x in np.exp(fits[-1]))), np.expm1(held_out)


def record(cases, parameters, errors):
    summary, inputs = {}, set()
    for dtype in sorted({case.row.dtype for case in cases}):
        own = [i for i, case in enumerate(cases) if case.row.dtype == dtype]
        median, p90 = np.percentile(abs(errors[own]), [50, 90]).round(4).tolist()
        summary[dtype] = {"rows": len(own), "median": median, "p90": p90}
        if len(own) >= LEAST_ROWS:
            inputs.update(*(cases[i].inputs for i in own))
    return {
        "parameters": parameters._asdict(),
        "inputs": sorted(inputs),
        "held_out_errors": summary,
    }


def plot(points):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, (arch, pairs) in zip(figure.subplots(1, len(points)), points.items(), strict=True):
        for dtype in sorted({row.dtype for row, _ in pairs}):
            times = [(row.us, row.us * (1 + error)) for row, error in pairs if row.dtype == dtype]
            axes.loglog(*zip(*times, strict=True), ".", markersize=3, label=dtype)
        ends = np.array([3, 5e4])
        for factor, style in ((1, "-"), (0.75, ":"), (1.25, ":")):
            axes.plot(ends, factor * ends, style, color="grey", linewidth=0.7)
        axes.set(title=arch, xlabel="measured by AMD, µs", ylabel="modelled, held out, µs")
        axes.legend(markerscale=3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    aiter_launches.add_arguments(parser)
    parser.add_argument("--cache", type=Path, help="a folder for the traces")
    parser.add_argument("--write", action="store_true", help="replace the parameters and the plot")
    options = parser.parse_args()
    rows = aiter_launches.read_rows(options.times)
    chips, points = {}, {}
    for arch in sorted({row.arch for row in rows}):
        own = sorted((row for row in rows if row.arch == arch), key=lambda row: row.kernel)
        cases = [Case(row, traced(row, options.binaries, options.cache)) for row in own]
        parameters, errors = fit(cases)
        chips[arch] = record(cases, parameters, errors)
        points[arch] = list(zip(own, errors, strict=True))
        print(arch, json.dumps(chips[arch], indent=2), flush=True)
    if options.write:
        files.write(FITTED, json.dumps({"format": 1, "chips": chips}, indent=2) + "\n")
        files.write(PLOT, plot(points))


if __name__ == "__main__":
    main()
