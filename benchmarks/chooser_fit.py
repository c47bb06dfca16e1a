"""What the choosers' fits share: the CSV of timed Solutions, the robust fit, and regret.

A problem is a NamedTuple of words and whole numbers, and constants are one of positive numbers.
"""

import csv
import io
import json
import math
import random
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from rocroller import Solution, files

REACH = 4  # every constant stays within this factor of its start
FOLDS = 4
OUTLIER = 0.03  # errors beyond this share count less than by their square
LEVEL_WEIGHT = 0.1  # of the error that a problem's Solutions share, which changes no rank


def read_times(path, problem_type, column):
    """For each problem, the microseconds of each Solution."""
    times = {}
    for row in csv.DictReader(io.StringIO(files.read_text(path))):
        problem = problem_type(*(_parsed(row.pop(name)) for name in problem_type._fields))
        microseconds = float(row.pop(column))
        fields = {name: _parsed(text) for name, text in row.items() if text}
        times.setdefault(problem, {})[Solution(**fields)] = microseconds
    return times


def write_times(path, times, column):
    """A Solution's field that has its default is left empty."""
    rows = [
        problem._asdict()
        | {column: microseconds}
        | {name: _text(getattr(solution, name)) for name in solution.changed()}
        for problem, own in sorted(times.items())
        for solution, microseconds in own.items()
    ]
    fields = [name for name in Solution().to_dict() if any(name in row for row in rows)]
    header = [*next(iter(times))._fields, *fields, column]
    text = io.StringIO()
    writer = csv.DictWriter(text, header, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    files.write(path, text.getvalue())


def _text(value):
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return int(value) if isinstance(value, bool) else value


def _parsed(text):
    if not text[:1].isdigit():
        return text
    return tuple(map(int, text.split("x"))) if "x" in text else int(text)


class Case:
    """One problem's timed Solutions. `estimate` gives a row of cycles for each set of constants."""

    def __init__(self, estimate, cycles):
        self._estimate, self._cycles = estimate, cycles
        self._weights = (cycles.min() / cycles) ** 2  # a slow Solution need only lose

    def errors(self, constants):
        """Logarithmic, with a row for each set of constants."""
        errors = np.log(self._estimate(constants) / self._cycles)
        level = np.average(errors, axis=1, weights=self._weights**2, keepdims=True)
        return self._weights * (errors - (1 - LEVEL_WEIGHT) * level)


class Search(NamedTuple):
    """Where the constants start, and how far they may go."""

    start: tuple
    most: dict  # limits of those that are shares
    prior_weight: float  # of a constant's logarithmic distance from its start, against an error

    def scattered(self, rng, deviation):
        """The start, with normal noise on each logarithm."""
        logs = np.log(self.start) + [rng.gauss(0, deviation) for _ in self.start]
        return self.start._make(np.exp(np.clip(logs, *self._log_bounds())).tolist())

    def fitted(self, cases):
        """Robust least squares on the constants' logarithms, to three figures."""
        from scipy.optimize import least_squares

        start, bounds = np.log(self.start), self._log_bounds()

        def residuals(logs):
            """For each row of `logs`."""
            constants = self.start._make(np.exp(logs).T[:, :, None])
            errors = np.hstack([case.errors(constants) for case in cases])
            softened = errors / (1 + (errors / OUTLIER) ** 2) ** 0.25
            return np.hstack([softened, self.prior_weight * (logs - start)])

        def slopes(logs, step=1e-6):
            here, *moved = residuals(np.vstack([logs, logs + step * np.eye(len(logs))]))
            return (moved - here).T / step

        found = least_squares(lambda logs: residuals(logs[None])[0], start, slopes, bounds)
        return self.start._make(float(f"{value:.3g}") for value in np.exp(found.x))

    def _log_bounds(self):
        starts = self.start._asdict().items()
        high = [min(value * REACH, self.most.get(name, math.inf)) for name, value in starts]
        return np.log(self.start) - math.log(REACH), np.log(high)


def held_out(times, fitted):
    """For each problem, constants that were fitted without it."""
    shuffled = list(times)
    random.Random(0).shuffle(shuffled)
    found = {}
    for fold in (shuffled[first::FOLDS] for first in range(FOLDS)):
        others = {problem: own for problem, own in times.items() if problem not in fold}
        found |= dict.fromkeys(fold, fitted(others))
    return found


def print_regrets(picks, times, source):
    """Regret is a pick's time over the best known. `picks` has each problem's, by a label."""
    print(f"Regret on {len(times)} problems ({source}):")
    for label, each in picks.items():
        regrets = [times[p][solution] / min(times[p].values()) for p, solution in each.items()]
        print(f"  {label}: geometric mean {geometric_mean(regrets):.3f}, worst {max(regrets):.3f}")


def print_constants(start, stored, fitted):
    print(f"{'':20}{'start':>10}{'stored':>10}{'fitted':>10}")
    for name, *values in zip(start._fields, start, stored, fitted, strict=True):
        print(f"{name:20}" + "".join(f"{value:10.4g}" for value in values))


def store(path, constants):
    files.write(path, json.dumps(constants._asdict(), indent=2) + "\n")
