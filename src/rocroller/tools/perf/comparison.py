"""Decides, case by case, whether a run is slower or faster than the first one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocroller.tools.perf.cases import labels
from rocroller.tools.perf.results import (
    FAILED,
    MODELLED,
    OK,
    SKIPPED,
    WRONG,
    PerfRun,
    Result,
    Times,
)

SIGNIFICANCE = 0.05
MODELLED_STEP = 0.01  # a modelled time has no noise, so only the size of a change counts
# A busy machine slows all of a process's samples alike, which no test of them can tell. So a
# generation must also change by this much, with more or fewer calls to show for it, or by far more.
GENERATION_STEP, CALLS_STEP, BEYOND_NOISE = 0.10, 0.02, 3.0

SLOWER, FASTER, SAME, NOISE, UNLIKE = "slower", "faster", "same", "noise", "not comparable"
NOT_RUN, NOT_TIMED, NOW_SKIPPED = "not run", "not timed", "now skipped"
METRICS = ("kernel", "generation")


@dataclass(frozen=True)
class Change:
    """`verdict` is one of the five above, or says why the later run has no time."""

    label: str
    metric: str
    verdict: str
    before: Times | None = None
    after: Times | None = None
    p: float | None = None
    result: Result | None = None

    @property
    def gain(self) -> float | None:
        """The share of the time that was saved."""
        if self.before and self.after and self.verdict != UNLIKE:
            return 1 - self.after.median / self.before.median
        return None

    @property
    def is_bad(self) -> bool:
        """Also true where the baseline has a time and nothing can be held against it."""
        if self.verdict == UNLIKE:
            return self.metric == "kernel"
        return self.verdict in (SLOWER, WRONG, FAILED, NOT_RUN, NOT_TIMED, NOW_SKIPPED)


def aligned(runs: Sequence[PerfRun]) -> dict[str, list[Result | None]]:
    """Each case's result in every run, by a label for the case."""
    as_asked = all(run.recorded for run in runs)
    rows: dict[str, list[Result | None]] = {}
    cases = {}
    for at, run in enumerate(runs):
        for result in run.results:
            case = result.case if as_asked else result.settled
            cases[case.token] = case
            rows.setdefault(case.token, [None] * len(runs))[at] = result
    named: dict[str, list[Result | None]] = {}
    for label, row in zip(labels(list(cases.values())), rows.values(), strict=True):
        named[f"{label} #{len(named)}" if label in named else label] = row
    return named


def changes(baseline: PerfRun, run: PerfRun) -> list[Change]:
    found = []
    for label, (old, new) in aligned([baseline, run]).items():
        if verdict := _without_times(old, new):
            found.append(Change(label, "kernel", verdict))
            continue
        for metric in METRICS:
            before, after = getattr(old, metric), getattr(new, metric)
            if before and after:
                verdict, p = _judge(metric, before, after)
                found.append(Change(label, metric, verdict, before, after, p, new))
            elif before:
                found.append(Change(label, metric, NOT_TIMED))
    return found


def objections(runs: Sequence[PerfRun]) -> list[str]:
    """Each reason to doubt that the later runs are as fast as the first."""
    found = [_unfinished(run) for run in runs if not run.finished]
    for run in runs[1:]:
        its = changes(runs[0], run)
        found += [f"{run.name}: {each.label}: {each.verdict}" for each in its if each.is_bad]
        if all(each.gain is None for each in its):
            found.append(f"{run.name} has no time that can be compared with one of {runs[0].name}")
    return found


def caveats(baseline: PerfRun, run: PerfRun) -> list[str]:
    found = [f"{_unfinished(each)}." for each in (baseline, run) if not each.finished]
    modelled = any(r.kernel and r.kernel.how == MODELLED for r in run.results)
    if modelled and baseline.model and baseline.model != run.model:
        found.append(
            "The timing model differs between these runs, so a modelled change may be its own."
        )
    return found


def mood_test(a: Sequence[float], b: Sequence[float]) -> float:
    """The p-value of Mood's median test, with Yates's correction, and ties counted as below."""
    middle, total = np.median([*a, *b]), len(a) + len(b)
    above_a, above_b = (int(np.sum(np.asarray(samples) > middle)) for samples in (a, b))
    above = above_a + above_b
    if not above:
        return 1.0
    excess = max(abs(above_a * len(b) - above_b * len(a)) - total / 2, 0)
    chi_squared = total * excess**2 / (len(a) * len(b) * above * (total - above))
    return math.erfc(math.sqrt(chi_squared / 2))


def _unfinished(run: PerfRun) -> str:
    return f"The run {run.name} did not finish"


def _without_times(old: Result | None, new: Result | None) -> str | None:
    """The verdict on a case that did not run well both times."""
    if new is None:
        return NOT_RUN
    if old and (old.status, new.status) == (OK, SKIPPED):
        return NOW_SKIPPED
    if new.status != OK:
        return new.status
    if old is None:
        return "new"
    return None if old.status == OK else f"was {old.status}"


def _judge(metric: str, before: Times, after: Times) -> tuple[str, float | None]:
    if before.how != after.how or bool(before.calls) != bool(after.calls):
        return UNLIKE, None
    ratio = after.median / before.median
    direction = SLOWER if ratio > 1 else FASTER
    if before.how == MODELLED:
        return direction if abs(ratio - 1) >= MODELLED_STEP else SAME, None
    p = mood_test(before.samples, after.samples)
    is_real = p < SIGNIFICANCE and ratio != 1
    if metric == "generation":
        calls = after.calls / before.calls - 1 if before.calls else ratio - 1
        explained = abs(calls) >= CALLS_STEP and (calls > 0) == (ratio > 1)
        is_real &= abs(ratio - 1) >= GENERATION_STEP
        is_real &= explained or max(ratio, 1 / ratio) >= BEYOND_NOISE
    if is_real:
        return direction, p
    return NOISE if abs(ratio - 1) >= GENERATION_STEP else SAME, p
