"""A comparison as a page: a table for each run, and a plot for each case."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rocroller.tools import html
from rocroller.tools.html import Html, tag
from rocroller.tools.perf import comparison, tables
from rocroller.tools.perf.comparison import FASTER, METRICS, Change
from rocroller.tools.perf.results import OK, PerfRun, Times
from rocroller.tools.plot import COLOURS, Axis, Plot

Series = dict[int, Times]  # by the run's place


@dataclass(frozen=True)
class Style:
    """The plot flags of `compare` and `autoperf`."""

    normalize: bool = False
    y_zero: bool = False
    plot_median: bool = False
    plot_min: bool = False
    exclude_boxplot: bool = False
    group_results: bool = False
    x_value: str | None = None


def page(runs: Sequence[PerfRun], style: Style | None) -> str:
    """Without a style it has only the tables, which is what mail programs can show."""
    parts = [html.note(tables.LEGEND)]
    for run in runs[1:]:
        changes = tables.by_weight(comparison.changes(runs[0], run))
        parts += [
            tag("h2", tables.heading(runs[0], run)),
            tag("p", " ".join([tables.summary(changes), *comparison.caveats(runs[0], run)])),
            html.table(tables.CHANGE_HEAD, map(_row, changes), class_="changes"),
        ]
    if style:
        parts.append(html.section("Plots", tag("div", _plots(runs, style), class_="row")))
    return html.page("Performance comparison", *parts, script=False)


def _row(change: Change) -> list[str]:
    verdict, *rest = tables.change_row(change)
    weight = "slower" if change.is_bad else "faster" if change.verdict == FASTER else None
    return [tag("span", verdict, class_=weight), *rest]


def _plots(runs: Sequence[PerfRun], style: Style) -> Iterator[Html]:
    """Measured and modelled times never share a plot."""
    groups: dict[tuple[str, str], dict[str, Series]] = defaultdict(lambda: defaultdict(dict))
    for label, row in comparison.aligned(runs).items():
        for (at, result), metric in itertools.product(enumerate(row), METRICS):
            if result and result.status == OK and (times := getattr(result, metric)):
                title = result.case.problem if style.group_results else label
                groups[title, f"{metric}, {times.how}"][label][at] = times
    x = _runs_axis(runs, style.x_value)
    for (title, quantity), series in groups.items():
        coloured = zip(series, itertools.cycle(COLOURS))
        key = [tag("div", f"● {label}", style=f"color:{colour}") for label, colour in coloured]
        plot = _plot(series, x, quantity, style)
        yield tag("figure", tag("h3", title), plot, key if style.group_results else None)


def _runs_axis(runs: Sequence[PerfRun], x_value: str | None) -> Axis:
    commits_differ = len({run.commit for run in runs if run.commit}) == len(runs)
    x_value = x_value or ("commit" if commits_differ else "timestamp")
    names = [run.commit[:7] if x_value == "commit" else _date(run.timestamp) for run in runs]
    return Axis(x_value, -0.5, len(runs) - 0.5, names=names)


def _plot(series: dict[str, Series], x: Axis, quantity: str, style: Style) -> Html:
    firsts = {label: next(iter(its.values())).median for label, its in series.items()}
    unit, size = tables.unit(max(firsts.values()))
    scaled = {
        label: {
            at: np.divide(times.samples, firsts[label] if style.normalize else size)
            for at, times in its.items()
        }
        for label, its in series.items()
    }
    everything = np.concatenate([values for its in scaled.values() for values in its.values()])
    low, high = float(everything.min()), float(everything.max())
    margin = max(high - low, high / 10) / 10
    title = f"{quantity} ({'share of the first' if style.normalize else unit})"
    plot = Plot(x, Axis(title, 0 if style.y_zero else max(low - margin, 0), high + margin))
    for (label, its), colour in zip(scaled.items(), itertools.cycle(COLOURS)):
        if style.plot_median or style.group_results:
            plot.line([(at, np.median(values)) for at, values in its.items()], colour)
        if style.plot_min:
            plot.line([(at, min(values)) for at, values in its.items()], colour, stroke_dasharray=4)
        for at, values in its.items():
            least, lower, median, upper, most = np.percentile(values, [0, 25, 50, 75, 100])
            hint = f"{label}: {tables.duration(series[label][at])}, {len(values)} sample(s)"
            if len(values) > 1 and not (style.exclude_boxplot or style.group_results):
                plot.line([(at, least), (at, most)], colour)
                plot.box((at - 0.15, lower), (at + 0.15, upper), colour, hint)
            plot.dot((at, median), colour, hint)
    return plot.svg()


def _date(timestamp: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(timestamp))
