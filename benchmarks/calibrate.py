"""Fits the timing model to measured times, and reports its error on shapes and makes held out.

    python benchmarks/calibrate.py assembly.json others.json --cache traces --write

The files are measurements, as `aiter_launches.py` and `rocroller doctor --compare` write them.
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
from collections import Counter
from pathlib import Path

import numba
import numpy as np

from rocroller import files
from rocroller.emulator.timing import measurements, replay
from rocroller.emulator.timing.hardware import FITTED, Parameters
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
    "shared_line_hits": (0.02, 1),
    "drift_overlap": (0.02, 1),
    "write_efficiency": (0.4, 1),
    "memory_efficiency": (0.4, 0.95),
    "fabric_bandwidth": (0.7, 3.3),
    "l2_bytes_per_cycle": (32, 64),
}
_compiled = numba.njit(replay.replay)


def compiled_replay(steps, costs, waves):
    exposed = np.zeros(len(steps))
    return *_compiled(steps, costs, waves, exposed), exposed


class Case:
    def __init__(self, row, cache):
        works = [traced(launch, row.cus, cache) for launch in row.launches]
        self.row, self.group = row, f"{row.make}, {row.kind}"
        self.inputs = {name for work in works for name in work.inputs}
        self._schedules, self._hardware = [*map(Schedule, works)], works[0].hardware

    def microseconds(self, p):
        """As it was timed: with the memset that comes before some split-K kernels."""
        timings = [schedule.timing(p, compiled_replay) for schedule in self._schedules]
        time = sum(sum(timing.breakdown.values()) for timing in timings)
        if cleared := self.row.cleared_bytes:
            bytes_per_us = 1e6 * self._hardware.peak_terabytes_per_s * p.memory_efficiency
            time += p.launch_us + cleared / bytes_per_us
        return time


class TraceReader(pickle.Unpickler):
    """Builds arrays and the model's records, and calls nothing else."""

    ALLOWED = frozenset(["Workload", "Streams", "Reuse", "dtype", "scalar", "_frombuffer"])

    def find_class(self, module, name):
        if name not in self.ALLOWED or not module.startswith(("numpy", "rocroller.emulator")):
            raise pickle.UnpicklingError(f"{module}.{name} does not belong in a cache of traces")
        return super().find_class(module, name)


def traced(launch, cus, cache):
    """The launch's workload, from the folder `cache` if it is there."""
    stored = repr((measurements.stored_launch(launch), cus))
    path = cache and cache / f"{hashlib.sha256(stored.encode()).hexdigest()[:16]}.trace"
    if path and path.exists():
        return TraceReader(io.BytesIO(zlib.decompress(path.read_bytes()))).load()
    with np.errstate(all="ignore"):
        work = workload_of(*prepared(*launch), cus)
    if path:
        cache.mkdir(parents=True, exist_ok=True)
        files.write(path, zlib.compress(pickle.dumps(work, protocol=5), 1))
    return work


def log_errors(cases, logs):
    p = Parameters(*np.exp(logs).tolist())
    return np.log([case.microseconds(p) / case.row.microseconds for case in cases])


def fit(cases, omissions):
    """Damped Gauss-Newton on the logarithms: a fit to all cases, and one without each omission.

    An omission is a mask of cases. To save time, the fits share the model's slopes.
    """
    sizes = Counter(case.group for case in cases)
    balance = np.array([(len(cases) / sizes[case.group]) ** 0.5 for case in cases])
    start = np.log(Parameters())
    low, high = np.log([LIMITS.get(n, (x / 8, x * 8)) for n, x in Parameters()._asdict().items()]).T
    kept = [np.arange(len(cases)), *(np.flatnonzero(~omitted) for omitted in omissions)]
    fits = np.tile(start, (len(kept), 1))
    for _ in range(ITERATIONS):
        errors = log_errors(cases, fits[0])
        moved = [log_errors(cases, fits[0] + step) for step in 0.05 * np.eye(len(start))]
        slopes = (np.array(moved) - errors).T / 0.05
        for used, logs in zip(kept, fits, strict=True):
            own = errors if used is kept[0] else log_errors([cases[i] for i in used], logs)
            weights = balance[used] / np.hypot(1, own / OUTLIER)
            weighted = slopes[used].T * weights
            curvature = weighted @ slopes[used] + 2 * PRIOR_WEIGHT * np.eye(len(start))
            gradient = weighted @ own + PRIOR_WEIGHT * (logs - start)
            free = ~((logs <= low) & (gradient > 0) | (logs >= high) & (gradient < 0))
            step = np.linalg.solve(curvature[free][:, free], gradient[free])
            logs[free] = np.clip(logs[free] - np.clip(step, -0.4, 0.4), low[free], high[free])
    return fits


def folds_of(cases):
    """Shapes that differ only in their number of rows fall in the same fold."""
    shapes = sorted({case.row.shape[1:] for case in cases})
    random.Random(0).shuffle(shapes)
    folds = np.array([shapes.index(case.row.shape[1:]) % FOLDS for case in cases])
    return [folds == fold for fold in range(FOLDS)]


def makes_of(cases):
    makes = np.array([case.row.make for case in cases])
    return [makes == make for make in np.unique(makes)] if len(set(makes)) > 1 else []


def held_out(cases, omissions, fits):
    """Each case's error under the fit that left it out."""
    errors = np.zeros(len(cases))
    for omitted, logs in zip(omissions, fits, strict=True):
        errors[omitted] = log_errors([cases[i] for i in np.flatnonzero(omitted)], logs)
    return np.expm1(errors)


def summary(cases, errors):
    groups, found = np.array([case.group for case in cases]), {}
    makes = np.array([case.row.make for case in cases])
    masks = {str(group): groups == group for group in np.unique(groups)}
    for name, own in (masks | {str(make): makes == make for make in np.unique(makes)}).items():
        median, p90 = np.percentile(abs(errors[own]), [50, 90]).round(4).tolist()
        found[name] = {"rows": int(own.sum()), "median": median, "p90": p90}
    return found


def calibrated(cases):
    """A chip's entry in the file of parameters, and each case's error with its shape held out."""
    folds, makes = folds_of(cases), makes_of(cases)
    whole, *fits = fit(cases, folds + makes)
    errors = held_out(cases, folds, fits[:FOLDS])
    counts = Counter(name for case in cases for name in case.inputs)
    entry = {
        "parameters": Parameters(*(float(f"{x:.4g}") for x in np.exp(whole)))._asdict(),
        "inputs": sorted(name for name, count in counts.items() if count >= LEAST_ROWS),
        "errors_with_shape_held_out": summary(cases, errors),
    }
    if makes:
        entry["errors_with_make_held_out"] = summary(cases, held_out(cases, makes, fits[FOLDS:]))
    return entry, errors


def plot(points):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = figure.subplots(1, len(points), squeeze=False)[0]
    for axes, (arch, pairs) in zip(panels, points.items(), strict=True):
        for group in sorted({case.group for case, _ in pairs}):
            own = [(case.row.microseconds, error) for case, error in pairs if case.group == group]
            measured, errors = np.array(own).T
            axes.loglog(measured, measured * (1 + errors), ".", markersize=3, label=group)
        ends = np.array([3, 5e4])
        for factor, style in ((1, "-"), (0.75, ":"), (1.25, ":")):
            axes.plot(ends, factor * ends, style, color="grey", linewidth=0.7)
        axes.set(title=arch, xlabel="measured, µs", ylabel="modelled, held out, µs")
        axes.legend(markerscale=3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", type=Path, nargs="+", help="files of measured times")
    parser.add_argument("--cache", type=Path, help="a folder for the traces")
    parser.add_argument("--write", action="store_true", help="store the parameters and the plot")
    options = parser.parse_args()
    rows = [row for path in options.measurements for row in measurements.read(path)]
    rows.sort(key=lambda row: row.launches[0].code_object)  # so that each is decoded once
    stored, points = json.loads(FITTED.read_text()), {}
    for arch in sorted({row.arch for row in rows}):
        cases = [Case(row, options.cache) for row in rows if row.arch == arch]
        stored["chips"][arch], errors = calibrated(cases)
        points[arch] = list(zip(cases, errors, strict=True))
        print(arch, json.dumps(stored["chips"][arch], indent=2), flush=True)
    if options.write:
        files.write(FITTED, json.dumps(stored, indent=2) + "\n")
        files.write(PLOT, plot(points))


if __name__ == "__main__":
    main()
