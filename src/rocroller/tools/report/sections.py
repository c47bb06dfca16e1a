"""The report's sections. Each gives None if the kernel has nothing for it."""

from __future__ import annotations

from collections.abc import Iterator

from rocroller.amd.access_map import loaders
from rocroller.amd.asm.text import WINDOW, WINDOW_LEGEND
from rocroller.amd.lower import plan_of
from rocroller.kernels import program_for
from rocroller.program.listing import listing
from rocroller.target import lookup
from rocroller.tools import html, liveness
from rocroller.tools.html import Html, tag
from rocroller.tools.report.losses import losses
from rocroller.tools.report.roofline import roofline
from rocroller.tools.report.subject import Subject

_DARKEST = 0.05  # the least share of the time for which a line is shaded fully
_STALL_RGB, _CONFLICT_RGB = "213 94 0", "160 60 200"
_COST_LEGEND = (
    "Both columns are modelled cycles, over the whole launch. A stall is time in which the matrix "
    "pipe is idle while waves wait at that instruction. Bank conflicts are what one wave loses "
    "in LDS."
)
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


def _solution(subject: Subject) -> Html | None:
    if not subject.generated:
        return None
    solution = subject.generated.solution
    names = dict.fromkeys(["tile", "waves", *solution.changed()])
    fields = html.table((), [(name, str(getattr(solution, name))) for name in names])
    legend = "How the kernel works, beside what it computes. Other fields have their defaults."
    command = tag("pre", str(subject.generated.command))
    return html.join(html.note(legend), tag("div", fields, command, class_="row"))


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
    notes = [html.note(_COST_LEGEND)] if subject.estimate else []
    if any(WINDOW.search(line.text) for line in subject.lines):
        notes.append(
            html.note(f"A comment names the step that an instruction starts. {WINDOW_LEGEND}")
        )
    table = tag("table", head, _listing_rows(subject), class_="listing")
    return html.join(notes, tag("div", table, class_="scroll"))


def _listing_rows(subject: Subject) -> Iterator[Html]:
    costs = [subject.cost(line) for line in subject.lines]
    worst = max(max(cost.stall_cycles, cost.bank_conflict_cycles) for cost in costs)
    if estimate := subject.estimate:  # the worst line of a healthy kernel stays pale
        worst = max(worst, _DARKEST * 1e3 * estimate.microseconds * estimate.clock_ghz)
    for line, cost in zip(subject.lines, costs, strict=True):
        cells = [
            _shaded(cost.stall_cycles, worst, _STALL_RGB),
            _shaded(cost.bank_conflict_cycles, worst, _CONFLICT_RGB),
        ]
        text = tag("td", f"  {line.text}") if line.step else tag("td", line.text, class_="remark")
        yield tag("tr", tag("td", line.number), cells, text, id=f"L{line.number}")


def _shaded(cycles: float, worst: float, rgb: str) -> Html:
    if cycles < 0.5:
        return tag("td")
    opacity = 0.1 + cycles / worst / 2
    return tag("td", f"{cycles:,.0f}", style=f"background:rgb({rgb} / {opacity:.2f})")


_SECTIONS = {
    "Time": losses,
    "Solution": _solution,
    "Program": _program,
    "Registers and occupancy": _resources,
    "Roofline": roofline,
    "Liveness": _liveness,
    "Access maps": _accesses,
    "Assembly": _assembly,
}
