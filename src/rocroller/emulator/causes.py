"""Findings grouped by what caused them, and worded as a compiler words its errors."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rocroller.emulator.report import Finding, Site, SourceLine

ASSEMBLY_SUFFIXES = (".s", ".asm", ".amdgcn")
_MOST_LISTED = 4  # of a cause's further places


class Cause(NamedTuple):
    """What stays the same when a kernel is edited elsewhere and compiled again.

    `code` is the text of the source lines involved, or in assembly the instructions' mnemonics.
    """

    kernel: str
    kind: str
    code: tuple[str, ...]


def by_cause(findings: Iterable[Finding]) -> dict[Cause, list[Finding]]:
    groups: dict[Cause, list[Finding]] = {}
    for finding in findings:
        code = sorted(_code(site, line) for site, line in _culprits(finding))
        groups.setdefault(Cause(finding.kernel, finding.kind, tuple(code)), []).append(finding)
    return groups


def count_places(findings: Iterable[Finding]) -> int:
    """A source line is one place, however many instructions a compiler makes of it."""
    return len({frozenset(line or site for site, line in _culprits(each)) for each in findings})


def _ends(finding: Finding) -> list[tuple[Site, SourceLine | None]]:
    other = [(finding.other, finding.other_line)] if finding.other else []
    return [(finding.instruction, finding.line), *other]


def _culprits(finding: Finding) -> list[tuple[Site, SourceLine | None]]:
    """A missing wait is the fault of the load, whatever uses it; a register, of the descriptor."""
    ends = _ends(finding)
    return {"wait": ends[-1:], "register": []}.get(finding.kind, ends)


def _code(site: Site, line: SourceLine | None) -> str:
    if line is None or line.file.lower().endswith((*ASSEMBLY_SUFFIXES, "<stdin>")):
        return site.text.split()[0].removesuffix("_e32").removesuffix("_e64")
    return " ".join(line.text.split()) or f"{os.path.basename(line.file)}:{line.number}"


def place(site: Site, line: SourceLine | None, file: str) -> str:
    return str(line) if line else f"{file}:{site.address:#x}"


def quoted(site: Site, line: SourceLine | None) -> str:
    if line and line.text:
        return f"{line.number:>8} | {line.text}"
    return f"{site.address:>#8x} | {site.text}"


def explained(findings: list[Finding], file: str = "") -> str:
    """The first finding of one cause beside its code, and where the others are.

    An instruction with no line is placed by its address in `file`, or else in its kernel.
    """
    first, file = findings[0], file or findings[0].kernel
    message = first.message
    if first.other:
        message = message.replace(str(first.other), place(first.other, first.other_line, file))
    here, *others = dict.fromkeys(place(each.instruction, each.line, file) for each in findings)
    times = f" ({first.count} times)" if first.count > 1 else ""
    ends = sorted(_ends(first), key=lambda end: (end[1].number if end[1] else 0, end[0]))
    lines = [f"{here}: {first.kind}: {first.wave}: {message}{times}"]
    lines += dict.fromkeys(quoted(*end) for end in ends)
    if others:
        more = f" and {len(others) - _MOST_LISTED:,} more" if others[_MOST_LISTED:] else ""
        lines.append(f"{'':8} = also at {', '.join(others[:_MOST_LISTED])}{more}")
    return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(findings: list[Finding], file: str = "") -> list[str]:
    return [explained(group, file) for group in by_cause(findings).values()]


def total(findings: list[Finding]) -> str:
    if not findings:
        return "No findings"
    causes = f" with {counted(len(by_cause(findings)), 'cause')}" if findings[1:] else ""
    return counted(len(findings), "finding") + causes
