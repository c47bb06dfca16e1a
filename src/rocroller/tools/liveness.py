"""Register counts along a kernel, from a `.live` file or a listing, as a page or a picture."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from rocroller import files
from rocroller.driver.listing import BOTH, DEAD, FREE, LIVE, READ, WRITTEN, Line
from rocroller.errors import Error
from rocroller.tools import html
from rocroller.tools.pictures import picture

MAX_LINES = 500_000
_MOST_FILES = 8
_SYMBOLS = FREE + DEAD + LIVE + READ + WRITTEN + BOTH
_SECTION = "; ---- "
_COLOURS = {"highest allocated": "#999999", "allocated": "#e69f00", "live": "#0072b2"}


def read(path: str) -> list[Line]:
    """The rows of a `.live` file, which may have any of the register files."""
    rows = [row for row in files.read_text(path).split("\n") if row.strip()]
    *titles, last = (title.strip() for title in (rows[0] if rows else "").split("|"))
    if not 0 < len(titles) <= _MOST_FILES or last.lower() != "instruction" or len(rows) < 2:
        raise Error(f"{path} is not a .live file; write one with ROCROLLER_KERNEL_ANALYSIS=1")
    if len(rows) > MAX_LINES:
        raise Error(f"{path} has {len(rows):,} rows; the limit is {MAX_LINES:,}")
    lines = []
    for at, row in enumerate(rows[1:], 2):
        *columns, rest = row.split("|", len(titles))
        found = re.fullmatch(r"\s*([0-9]{1,9})\.(.*)", rest)
        if len(columns) < len(titles) or not found or "".join(columns).strip(_SYMBOLS):
            raise Error(f"{path}: row {at} is damaged or cut short; write the file again")
        registers = dict(zip(titles, columns, strict=True))
        lines.append(Line(int(found[1]), found[2].strip(), registers))
    return lines


def without_comments(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line.text and not line.text.startswith((";", "//"))]


def counts(lines: Sequence[Line]) -> dict[str, dict[str, list[int]]]:
    """For each register file, three counts for each line."""
    if not lines:
        raise Error("there is no instruction to plot; leave --filter_comments out")

    def of_file(rows: list[str]) -> dict[str, list[int]]:
        allocated = [len(row) - row.count(FREE) for row in rows]
        return {
            "highest allocated": [len(row.rstrip(FREE)) for row in rows],
            "allocated": allocated,
            "live": [count - row.count(DEAD) for count, row in zip(allocated, rows, strict=True)],
        }

    return {file: of_file([line.registers[file] for line in lines]) for file in lines[0].registers}


def chart(lines: Sequence[Line], series: Sequence[str] = tuple(_COLOURS)) -> html.Html:
    data: dict[str, Any] = {
        "lines": [(line.number, " ".join(line.text.split())) for line in lines],
        "files": counts(lines),
        "colours": {name: _COLOURS[name] for name in series},
        "sections": sections(lines),
    }
    usage = "Point at a place to see its instruction. Drag to zoom; double-click to see all."
    return html.join(html.note(usage), html.widget("liveness", data))


def page(lines: Sequence[Line], name: str) -> str:
    return html.page(f"Registers along {name}", chart(lines))


def draw(lines: Sequence[Line], name: str, path: str) -> None:
    by_file, numbers = counts(lines), [line.number for line in lines]
    shown = name if len(name) <= 100 else f"{name[:70]}…{name[-29:]}"
    with picture(path, f"Registers along {shown}", 12, 2.2 * len(by_file) + 1) as figure:
        panels = figure.subplots(len(by_file), sharex=True, squeeze=False)[:, 0]
        for axes, (file, series) in zip(panels, by_file.items(), strict=True):
            for label, values in series.items():
                axes.step(numbers, values, where="mid", label=label, color=_COLOURS[label], lw=1.2)
            for at, _ in sections(lines):
                axes.axvline(numbers[at], color="0.8", lw=0.8, zorder=0)
            axes.set(ylabel=file, ylim=(0, None), xmargin=0)
        for at, title in sections(lines):
            place = {"xy": (numbers[at], 0.04), "xycoords": ("data", "axes fraction")}
            panels[0].annotate(title, **place, rotation=90, ha="left", size=8, color="0.3")
        panels[-1].set_xlabel("line of the assembly")
        figure.legend(handles=panels[0].lines[: len(_COLOURS)], loc="outside lower center", ncols=3)


def sections(lines: Sequence[Line]) -> list[tuple[int, str]]:
    """Where each titled part of our assembly starts among `lines`."""
    texts = enumerate(line.text for line in lines)
    return [(at, text.removeprefix(_SECTION)) for at, text in texts if text.startswith(_SECTION)]
