"""The report's sections. Each gives None if the kernel has nothing for it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from rocroller.amd.access_map import loaders
from rocroller.amd.lower import plan_of
from rocroller.driver.listing import Line
from rocroller.emulator.timing import InstructionCost
from rocroller.kernels import program_for
from rocroller.program.listing import listing
from rocroller.target import lookup
from rocroller.tools import html, liveness
from rocroller.tools.html import Html, tag
from rocroller.tools.report.roofline import roofline
from rocroller.tools.report.subject import Subject

_WORST_LINES = 6
_STALL_RGB, _CONFLICT_RGB = "213 94 0", "160 60 200"
_NO_COST = InstructionCost("", 0, 0)
_CAUSES = {
    "matrix": "the matrix pipe works",
    "issue": "other instructions issue",
    "lds": "waves wait for LDS",
    "memory": "waves wait for memory",
    "barriers": "waves wait for each other",
    "launch": "the kernel and its workgroups start",
    "idle": "compute units have no workgroup",
}
_RESOURCES = {
    ".vgpr_count": "VGPRs and AGPRs, as allocated",
    ".agpr_count": "AGPRs",
    ".sgpr_count": "SGPRs",
    ".max_flat_workgroup_size": "threads in a workgroup, at most",
}


def page(subject: Subject) -> str:
    contents = {title: make(subject) for title, make in _SECTIONS.items()}
    shown = {title: content for title, content in contents.items() if content}
    links = [tag("a", title, href=f"#{html.anchor(title)}") for title in shown]
    parts = [html.section(title, content) for title, content in shown.items()]
    return html.page(f"{subject.name} for {subject.arch}", tag("nav", links), parts)


def _time(subject: Subject) -> Html:
    estimate = subject.estimate
    if not estimate:
        return html.note(subject.why_not)
    total = estimate.microseconds or 1
    causes = [
        (_CAUSES.get(cause, cause), f"{time:,.2f}", _bar(time / total))
        for cause, time in estimate.breakdown.items()
    ]
    sizes = ", ".join(f"{axis} = {size}" for axis, size in subject.sizes.items())
    headline = [tag("b", f"{estimate.microseconds:,.2f} µs"), f" at {sizes}" * bool(sizes)]
    headline.append(": modelled, not measured.")
    if not estimate.calibrated:
        headline.append(" The model is not calibrated for this chip and these types.")
    tables = [html.table(("While", "µs", "Share"), causes), _worst_lines(subject)]
    return html.join(tag("p", headline), tag("div", tables, class_="row"))


def _worst_lines(subject: Subject) -> Html:
    costs = [(_cost(subject, line), line) for line in subject.lines]
    total = sum(cost.stall_cycles for cost, _ in costs)
    worst = sorted(costs, key=lambda pair: -pair[0].stall_cycles)[:_WORST_LINES]
    rows = [
        (
            tag("a", line.number, href=f"#L{line.number}"),
            f"{cost.stall_cycles / total:.0%}",
            tag("code", textwrap.shorten(cost.text, 52, placeholder=" …")),
        )
        for cost, line in worst
        if cost.stall_cycles
    ]
    conflicts = sum(cost.bank_conflict_cycles for cost, _ in costs)
    lost = html.note(f"LDS bank conflicts cost each wave {conflicts:,.0f} cycles.")
    return tag("div", html.table(("Line", "Of all stalls", "Instruction"), rows), lost)


def _solution(subject: Subject) -> Html | None:
    if not subject.generated:
        return None
    solution = subject.generated.solution
    names = dict.fromkeys(["tile", "waves", *solution.changed()])
    fields = html.table((), [(name, str(getattr(solution, name))) for name in names])
    return tag("div", fields, tag("pre", str(subject.generated.command)), class_="row")


def _program(subject: Subject) -> Html | None:
    if not (generated := subject.generated):
        return None
    text = listing(program_for(generated.command, generated.solution.tile))
    return html.join(html.note("What a workgroup computes for one tile."), tag("pre", text))


def _resources(subject: Subject) -> Html | None:
    kernel, estimate = subject.kernel, subject.estimate
    if not kernel:
        return None
    rows = [
        (what, kernel.metadata[key]) for key, what in _RESOURCES.items() if key in kernel.metadata
    ]
    rows.append(("bytes of LDS", f"{kernel.descriptor.lds_bytes + subject.dynamic_lds:,}"))
    rows.append(("bytes of private memory", f"{kernel.descriptor.private_bytes:,}"))
    rows.append(("bytes of code", f"{len(kernel.code):,}"))
    occupancy = []
    if estimate:
        occupancy = [
            ("workgroups that fit a CU (on RDNA, a pair)", f"{estimate.workgroups_per_cu}"),
            ("waves on a SIMD then", f"{estimate.waves_per_simd:g}"),
            ("times that the launch fills the chip", f"{estimate.rounds:.2f}"),
            ("clock under this load, modelled", f"{estimate.clock_ghz:.2f} GHz"),
        ]
    return tag("div", html.table((), rows), html.table((), occupancy), class_="row")


def _liveness(subject: Subject) -> Html | None:
    return liveness.chart(subject.lines, ["live"]) if subject.lines else None


def _accesses(subject: Subject) -> Html | None:
    generated = subject.generated
    if not generated or not generated.command.product or not subject.kernel:
        return None
    target, figures = lookup(generated.arch), []
    plan = plan_of(
        program_for(generated.command, generated.solution.tile), generated.solution, target
    )
    for buffering in plan.bufferings.values() if plan else ():
        operand = buffering.operand
        if operand.block[0] > 1:  # a tile has a scale or two for blocks of rows: nothing to draw
            continue
        owners = loaders(buffering)
        axis, (rows, depth) = operand.split.axis, owners.thread.shape
        data = {"threads": owners.thread.tolist(), "elements": owners.element.tolist()}
        data |= {"lanes": target.wave_size, "down": axis, "across": "k"}
        title = f"{operand.tensor.name}: {rows} along {axis} (down) × {depth} along k"
        title += f", {operand.tensor.unit} contiguous"
        figures.append(tag("figure", tag("h3", title), html.widget("accesses", data)))
    legend = "The thread that loads each element of one K tile. Each wave has a hue, and its lanes"
    legend += " go from dark to light. Point at an element to see its thread."
    return html.join(html.note(legend), tag("div", figures, class_="row"))


def _assembly(subject: Subject) -> Html | None:
    if not subject.lines:
        text = subject.generated.assembly if subject.generated else ""
        return tag("pre", text, class_="scroll") if text else None
    head = tag("tr", (tag("th", title) for title in ("line", "stall", "bank conflict", "")))
    legend = "Modelled cycles of one wave, over the whole launch: held up at an instruction, and"
    legend += " lost there in LDS."
    table = tag("table", head, _listing_rows(subject), class_="listing")
    return html.join(subject.estimate and html.note(legend), tag("div", table, class_="scroll"))


def _listing_rows(subject: Subject) -> Iterator[Html]:
    costs = [_cost(subject, line) for line in subject.lines]
    worst = max(max(cost.stall_cycles, cost.bank_conflict_cycles) for cost in costs)
    for line, cost in zip(subject.lines, costs, strict=True):
        cells = [
            _shaded(cost.stall_cycles, worst, _STALL_RGB),
            _shaded(cost.bank_conflict_cycles, worst, _CONFLICT_RGB),
        ]
        text = tag("td", "  " * bool(line.step), line.text, class_=None if line.step else "remark")
        yield tag("tr", tag("td", line.number), cells, text, id=f"L{line.number}")


def _shaded(cycles: float, worst: float, rgb: str) -> Html:
    if cycles < 0.5:
        return tag("td")
    opacity = 0.1 + cycles / worst / 2
    return tag("td", f"{cycles:,.0f}", style=f"background:rgb({rgb} / {opacity:.2f})")


def _cost(subject: Subject, line: Line) -> InstructionCost:
    if subject.estimate and line.step:
        return subject.estimate.instructions.get(line.step.address, _NO_COST)
    return _NO_COST


def _bar(share: float) -> Html:
    return html.join(tag("span", class_="bar", style=f"width:{share * 160:.0f}px"), f" {share:.0%}")


_SECTIONS = {
    "Time": _time,
    "Solution": _solution,
    "Program": _program,
    "Registers and occupancy": _resources,
    "Roofline": roofline,
    "Liveness": _liveness,
    "Access maps": _accesses,
    "Assembly": _assembly,
}
