"""Results and changes as rows of text: for the console, Markdown and CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from rocroller.client.options import DEFAULTS
from rocroller.tools.perf import comparison
from rocroller.tools.perf.cases import labels
from rocroller.tools.perf.comparison import FASTER, SLOWER, Change
from rocroller.tools.perf.results import OK, PerfRun, Result, Times

CHANGE_HEAD = ("Verdict", "Change", "Before", "After", "p", "Time of", "Case")
LEGEND = "+ is faster. Generation is timed without the assembler."
_UNITS = (("s", 1e9), ("ms", 1e6), ("µs", 1e3), ("ns", 1))
_FRAME = {  # the original's columns, and the options in each
    "PREC": "{type_A}/{type_B}/{type_C}/{type_D}/{type_acc}",
    "AB": "{trans_A}{trans_B}",
    **{size: f"{{{size}}}" for size in "MNK"},
    **{f"mac{axis.upper()}": f"{{mac_{axis}}}" for axis in "mnk"},
    "SCH": "{scheduler:.1}",
    "LDS": "{loadLDS_A!s:.1}{loadLDS_B!s:.1}{storeLDS_D!s:.1}",
    "WG": "{workgroup_size_x}/{workgroup_size_y}",
}


def unit(nanoseconds: float) -> tuple[str, float]:
    return next((pair for pair in _UNITS if nanoseconds >= pair[1]), _UNITS[-1])


def duration(times: Times | None) -> str:
    if times is None:
        return ""
    name, size = unit(times.median)
    return f"{times.median / size:.4g} {name} {times.how}"


def outcome(result: Result) -> str:
    """One line on a case that has just run."""
    times = {"kernel": result.kernel, "generation": result.generation}
    parts = [f"{name} {duration(its)}" for name, its in times.items() if its]
    parts = parts if result.status == OK else [result.status.upper()]
    return printable("; ".join([*parts, *filter(None, [result.message])]))


def against_guideposts(results: Sequence[Result]) -> Iterator[str]:
    ours = {tuple(r.case.flags.items()): r for r in results if r.case.kind == "gemm"}
    for theirs in (r for r in results if r.case.kind == "guidepost"):
        own = ours.get(tuple(theirs.case.flags.items()))
        if own and own.status == theirs.status == OK and own.kernel and theirs.kernel:
            share = f"{theirs.kernel.median / own.kernel.median:.2f}× the speed of"
            yield printable(f"{own.case.problem}: {share} {theirs.case.name} ({own.kernel.how})")


def heading(baseline: PerfRun, run: PerfRun) -> str:
    suite = f"Suite {run.suite}: " if run.suite else ""
    return f"{suite}{run.name} against {baseline.name}"


def summary(changes: Sequence[Change]) -> str:
    slower, faster = (sum(c.verdict == verdict for c in changes) for verdict in (SLOWER, FASTER))
    broken = sum(change.is_bad for change in changes) - slower
    compared = sum(change.gain is not None for change in changes)
    counts = f"Of {compared} times compared, {slower} slower and {faster} faster."
    return f"{counts} {broken} case(s) failed or gave a wrong result." if broken else counts


def by_weight(changes: Iterable[Change]) -> list[Change]:
    """The bad first, then the good, each with the largest change on top."""

    def weight(change: Change) -> tuple[bool, bool, bool, float]:
        kinds = not change.is_bad, change.verdict != FASTER, change.metric != "kernel"
        return *kinds, -abs(change.gain or 0)

    return sorted(changes, key=weight)


def change_row(change: Change) -> list[str]:
    gain = "" if change.gain is None else f"{change.gain:+.1%}"
    p = "" if change.p is None else f"{change.p:.2g}"
    times = map(duration, (change.before, change.after))
    return [change.verdict, gain, *times, p, change.metric, change.label]


def console(runs: Sequence[PerfRun]) -> str:
    lines = []
    for run, changes in _compared(runs):
        lines += [heading(runs[0], run), *_columns([CHANGE_HEAD, *map(change_row, changes)])]
        lines += [*comparison.caveats(runs[0], run), summary(changes), ""]
    return "\n".join(map(printable, [*lines, LEGEND])) + "\n"


def markdown(runs: Sequence[PerfRun]) -> str:
    lines = []
    for run, changes in _compared(runs):
        rows = [f"| {' | '.join(map(_as_markdown, change_row(c)))} |" for c in changes]
        head = [f"| {' | '.join(CHANGE_HEAD)} |", "|---" * len(CHANGE_HEAD) + "|"]
        notes = " ".join([summary(changes), *comparison.caveats(runs[0], run)])
        lines += [f"## {_as_markdown(heading(runs[0], run))}", "", notes, "", *head, *rows, ""]
    return "\n".join([*lines, _as_markdown(LEGEND).replace("+", "\\+")]) + "\n"


def gemm_frame(runs: Sequence[PerfRun]) -> str:
    """The original's `gemmdf` columns."""
    times = ["medianA(ns)", "medianB(ns)", "genA(ns)", "genB(ns)"]
    rows = [[*_FRAME, "reldiff", "pval", *times, "timing"]]
    for _, changes in _compared(runs):
        generations = {c.label: c for c in changes if c.metric == "generation"}
        for change in changes:
            if change.metric == "kernel" and change.gain is not None:
                assert change.result and change.after
                if change.result.case.kind == "attention":  # it has none of these columns
                    continue
                options = {**DEFAULTS, **change.result.settled.flags}
                generation = generations.get(change.label, Change("", "", ""))
                pairs = (change.before, change.after, generation.before, generation.after)
                row = [template.format(**options) for template in _FRAME.values()]
                row += [f"{change.gain:+.2%}", change_row(change)[4] or "-"]
                row += [f"{its.median:.0f}" if its else "-" for its in pairs]
                rows.append([*row, change.after.how])
    return "\n".join(_columns(rows)) + "\n"


def results_csv(results: Sequence[Result], suite: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    head = "suite case arch status kernel_ns kernel_timing generation_ns generation_timing token"
    writer.writerow(head.split())
    for label, result in zip(labels([r.case for r in results]), results, strict=True):
        row: list[object] = [*map(_as_cell, (suite, label, result.arch)), result.status]
        for times in (result.kernel, result.generation):
            row += [round(times.median), times.how] if times else ["", ""]
        writer.writerow([*row, result.case.token])
    return text.getvalue()


def printable(text: str) -> str:
    """Without the characters that would steer a terminal or end a line."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _compared(runs: Sequence[PerfRun]) -> Iterator[tuple[PerfRun, list[Change]]]:
    return ((run, by_weight(comparison.changes(runs[0], run))) for run in runs[1:])


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _as_markdown(text: str) -> str:
    """Character references, which every dialect shows as text. `_` inside a word needs none."""
    special = r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(text))


def _as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
