"""The report's first section: where the modelled time goes, and what may win it back."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from rocroller.driver.listing import Line
from rocroller.emulator.timing import Estimate
from rocroller.tools import html, liveness
from rocroller.tools.html import Html, tag
from rocroller.tools.report.subject import Subject

_MOST_STALLS = 6
_SMALL_LOSS, _SMALL_STALL = 0.10, 0.005  # shares of the time
_WAITS = ("lds", "memory", "barriers")  # the causes that instructions' stalls add up to
_OF_A_MASK = (
    "A mask skips no work: every score is computed, and then masked. Where causal= or window= can "
    "say the same, whole blocks of keys are skipped."
)


class _Cause(NamedTuple):
    """`fields` are those of a GEMM's Solution that act on this cause."""

    words: str
    advice: str = ""
    fields: tuple[str, ...] = ()


_CAUSES = {
    "matrix": _Cause("the matrix pipe works"),
    "issue": _Cause(
        "other instructions issue",
        "Arithmetic and addresses take this time, so only fewer instructions shorten it.",
        ("tile", "interleave", "ping_pong"),
    ),
    "lds": _Cause(
        "waves wait for LDS",
        "Remove any bank conflicts first. Then read less from LDS, or read it earlier.",
        ("swizzle", "lds_prefetch", "tile"),
    ),
    "memory": _Cause(
        "waves wait for memory",
        "If the traffic under Roofline is near the peak, only moving fewer bytes helps. "
        "If it is not, load earlier, or use what is loaded more often.",
        ("tile", "prefetch", "stages", "group_size", "xcds"),
    ),
    "barriers": _Cause(
        "waves wait for each other",
        "More work between two barriers hides such waits.",
        ("stages", "tile"),
    ),
    "launch": _Cause(
        "the kernel and its workgroups start",
        "The launch is short. Fuse it with its neighbours, or give it more work.",
    ),
    "idle": _Cause(
        "compute units have no workgroup",
        "The work does not divide evenly among them. Smaller pieces would.",
        ("tile", "split_k", "stream_k"),
    ),
}


def losses(subject: Subject) -> Html:
    estimate = subject.estimate
    if not estimate:
        return html.note(subject.why_not)
    shares = {
        name: time / (estimate.microseconds or 1) for name, time in estimate.breakdown.items()
    }
    causes = [
        (_CAUSES[name].words, f"{time:,.2f}", _bar(shares[name]))
        for name, time in estimate.breakdown.items()
    ]
    tables = [html.table(("While", "µs", "Share"), causes), _stalls(subject, _waiting(shares))]
    verdict = tag("p", _verdict(subject, shares)) if estimate.microseconds else None
    return html.join(_headline(subject, estimate), verdict, tag("div", tables, class_="row"))


def _headline(subject: Subject, estimate: Estimate) -> Html:
    sizes = ", ".join(f"{axis} = {size}" for axis, size in subject.sizes.items())
    words = f" at {sizes}" if sizes else ""
    words += ": modelled, not measured."
    if not estimate.calibrated:
        words += " The model is not calibrated for this chip and these types."
    return tag("p", tag("b", f"{estimate.microseconds:,.2f} µs"), words)


def _verdict(subject: Subject, shares: dict[str, float]) -> Html:
    name = max((name for name in shares if name != "matrix"), key=shares.__getitem__)
    cause, generated = _CAUSES[name], subject.generated
    if shares[name] < _SMALL_LOSS:
        busy = f"The matrix pipe works for {shares['matrix']:.0%} of the time"
        return html.join(tag("b", busy), f", and no one loss reaches {_SMALL_LOSS:.0%}.")
    largest = tag("b", f"The largest loss, {shares[name]:.0%}, is while {cause.words}.")
    if generated and getattr(generated.command, "mask", None):
        return html.join(largest, f" {cause.advice} {_OF_A_MASK}")
    if not (generated and generated.command.product and cause.fields):
        return html.join(largest, f" {cause.advice}")
    values = (tag("code", f"{each}={getattr(generated.solution, each)}") for each in cause.fields)
    fields = Html(", ".join(values))
    return html.join(largest, f" {cause.advice} The Solution's fields for that are ", fields, ".")


def _waiting(shares: dict[str, float]) -> float:
    """The share of the time that all stalls take together, on a CU that has work."""
    waits = sum(shares[name] for name in _WAITS)
    return (1 - shares["launch"]) * waits / (waits + shares["matrix"] + shares["issue"] or 1)


def _stalls(subject: Subject, waiting: float) -> Html:
    costs = [subject.cost(line) for line in subject.lines]
    share_per_cycle = waiting / (sum(cost.stall_cycles for cost in costs) or 1)
    found = []
    for (section, kind), lines in _alike(subject).items():
        share = share_per_cycle * sum(subject.cost(line).stall_cycles for line in lines)
        worst = max(lines, key=lambda line: subject.cost(line).stall_cycles).number
        link = tag("a", worst, href=f"#L{worst}")
        others = f" and {len(lines) - 1} more" if lines[1:] else ""
        found.append((share, [tag("code", kind), section, html.join(link, others), f"{share:.1%}"]))
    found.sort(key=lambda pair: -pair[0])
    rows = [row for share, row in found[:_MOST_STALLS] if share >= _SMALL_STALL]
    table = (
        html.table(("Waves wait at", "In", "Line", "Of a busy CU's time"), rows) if rows else None
    )
    conflicts = sum(cost.bank_conflict_cycles for cost in costs)
    return tag(
        "div", table, html.note(f"LDS bank conflicts cost each wave {conflicts:,.0f} cycles.")
    )


def _alike(subject: Subject) -> dict[tuple[str, str], list[Line]]:
    """The lines that stall, by section and kind, since unrolling spreads one cause over many."""
    titles, section = dict(liveness.sections(subject.lines)), ""
    groups = defaultdict(list)
    for at, line in enumerate(subject.lines):
        section = titles.get(at, section)
        if (cost := subject.cost(line)).stall_cycles:
            mnemonic, counters = cost.text.split()[0], re.findall(r"(\w+cnt)\(", cost.text)
            groups[section, " ".join([mnemonic, *counters])].append(line)
    return groups


def _bar(share: float) -> Html:
    return html.join(tag("span", class_="bar", style=f"width:{share * 160:.0f}px"), f" {share:.0%}")
