"""A kernel line by line, with the state of each register; and the `.live` file that shows it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from rocroller import toolchain
from rocroller.emulator import liveness
from rocroller.emulator.liveness import LiveSet
from rocroller.generated import Holding

COLUMNS = {"a": "ACCVGPR", "v": "VGPR", "s": "SGPR"}
FREE, DEAD, LIVE, READ, WRITTEN, BOTH = " _:v^x"


class Line(NamedTuple):
    """`registers` has one symbol for each register of each file in use, by the file's title.

    `step` is None for a label or a comment.
    """

    number: int
    text: str
    registers: dict[str, str]
    step: LiveSet | None = None


def listing(
    code_object: bytes, name: str | None, assembly: str = "", holdings: Sequence[Holding] = ()
) -> list[Line]:
    """The lines of `assembly`, or of the disassembly. Only `holdings` can show a dead register."""
    parsed = toolchain.read_code_object(code_object)
    kernel = parsed.kernel(name)
    steps = liveness.steps(parsed, kernel)
    if assembly:
        numbers = _line_numbers(assembly, parsed.target, kernel.name)
        texts = assembly.split("\n")
    else:
        numbers = {step.address - kernel.address: at for at, step in enumerate(steps, 1)}
        texts = [step.text for step in steps]
    held = _held(holdings, len(steps)) if holdings else [0] * len(steps)
    widths = _widths(steps, held)
    lines: list[Line] = []
    for at, step in enumerate(steps):
        number = numbers.get(step.address - kernel.address)
        if number is None:  # padding that the assembler added
            continue
        if holdings:  # a register that is first written in part has no life before that
            step = step._replace(live=step.live & held[at])
        through = step._replace(reads=0, writes=0, live=step.live & ~step.writes | step.reads)
        for earlier in range(lines[-1].number + 1 if lines else number, number):
            if text := texts[earlier - 1].strip():
                symbols = _symbols(through, held[at] & held[at - 1], widths)
                lines.append(Line(earlier, text, symbols))
        symbols = _symbols(step, held[at], widths)
        lines.append(Line(number, texts[number - 1].strip(), symbols, step))
    return lines


def live_file(lines: Sequence[Line]) -> str:
    widths = {title: max(len(title), len(row)) for title, row in lines[0].registers.items()}
    rows = ["".join(f"{title:<{width}}|" for title, width in widths.items()) + "Instruction"]
    for line in lines:
        columns = "".join(f"{line.registers[title]:<{width}}|" for title, width in widths.items())
        rows.append(f"{columns} {line.number}. {line.text}")
    return "\n".join(rows) + "\n"


def _line_numbers(assembly: str, arch: str, name: str) -> dict[int, int]:
    """The line of each instruction, by its distance from the kernel's start."""
    # A compiler's own line directives would point at its source, not at this text.
    text = re.sub(r"(?m)^[ \t]*\.(loc|file)[ \t].*", "", assembly)
    data = toolchain.assemble(text, arch, line_info=True)
    start = toolchain.read_code_object(data).kernel(name).address
    return {address - start: line for address, line in toolchain.source_lines(data).items()}


def _held(holdings: Sequence[Holding], count: int) -> list[int]:
    held = [0] * count
    for holding in holdings:
        members = (1 << holding.size) - 1 << liveness.FILES[holding.file][0] + holding.first
        for at in range(holding.start, min(holding.end + 1, count)):
            held[at] |= members
    return held


def _widths(steps: Sequence[LiveSet], held: Sequence[int]) -> dict[str, int]:
    used = 0
    for step, its in zip(steps, held, strict=True):
        used |= step.reads | step.writes | its
    widths = {file: liveness.in_file(used, file).bit_length() for file in COLUMNS}
    return {file: width for file, width in widths.items() if width}


def _symbols(step: LiveSet, held: int, widths: dict[str, int]) -> dict[str, str]:
    touched = step.reads | step.writes
    # Each register gets one hexadecimal digit, which is the place of its symbol in `_BY_DIGIT`.
    planes = (
        step.reads | held & ~step.live & ~touched,
        step.writes | step.live & ~touched,
        touched,
    )
    rows = {}
    for file, width in widths.items():
        digits = sum(
            int(f"{liveness.in_file(plane, file):b}", 16) << bit for bit, plane in enumerate(planes)
        )
        rows[COLUMNS[file]] = f"{digits:0{width}x}"[::-1].translate(_BY_DIGIT)
    return rows


_BY_DIGIT = str.maketrans("012567", FREE + DEAD + LIVE + READ + WRITTEN + BOTH)
