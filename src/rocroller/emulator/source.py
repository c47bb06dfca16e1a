"""The source line of each instruction, from a code object's DWARF."""

import io
import linecache
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from rocroller.emulator.report import Finding, Site, SourceLine

# An author cannot change these, so what is inlined from them counts as the line that calls it.
_LIBRARY = re.compile(r"/triton/(language|experimental)/|/(usr|lib|rocm[^/]*)/(.*/)?include/")
_ASSEMBLED_TEXT = "<stdin>"


class _LineSpan(NamedTuple):
    """The addresses from `start` to `end` come from this line. Line 0 is no line."""

    start: int
    end: int
    file: str
    number: int


class Source:
    """With `text`, the code object must have been assembled from it with `line_info`."""

    def __init__(self, file: str, code_object: bytes, text: str = "") -> None:
        self._file, self._code_object, self._text = file, code_object, text.split("\n")

    def line(self, site: Site) -> SourceLine | None:
        rows, calls = self._tables
        row = bisect_right(rows, site.address, key=lambda each: each.start)
        # The instruction's own line, then the calls that it is inlined by, from the inside out.
        frames = [*rows[max(0, row - 1) : row], *reversed(calls)]
        frames = [each for each in frames if each.start <= site.address < each.end and each.number]
        if not frames:
            return None
        _, _, file, number = next((f for f in frames if not _LIBRARY.search(f.file)), frames[0])
        if os.path.basename(file) == _ASSEMBLED_TEXT:
            text = "".join(self._text[number - 1 : number]).strip()
            return SourceLine(self._file or _ASSEMBLED_TEXT, number, text)
        return SourceLine(file, number, _text_of(file, number))

    def locate(self, findings: Iterable[Finding]) -> None:
        """Fill in their lines."""
        for finding in findings:
            finding.line = self.line(finding.instruction)
            finding.other_line = finding.other and self.line(finding.other)

    @cached_property
    def _tables(self) -> tuple[list[_LineSpan], list[_LineSpan]]:
        """The line table by address, and the inlined calls with each before those inside it."""
        if b".debug_line" not in self._code_object:
            return [], []
        from elftools.elf.elffile import ELFFile

        rows: list[_LineSpan] = []
        calls: list[_LineSpan] = []
        try:
            dwarf = ELFFile(io.BytesIO(self._code_object)).get_dwarf_info()
            for unit in dwarf.iter_CUs():
                if program := dwarf.line_program_for_CU(unit):
                    paths = _paths(unit, program)
                    rows += _rows(program, paths)
                    calls += _inlined_calls(dwarf, unit, paths)
        except Exception:  # damaged DWARF fails in many ways, and must not hide the findings
            return [], []
        return sorted(rows), calls


def _text_of(file: str, number: int) -> str:
    """Empty if the file is not on this machine. A notebook keeps its cells in `linecache`."""
    if not os.path.isfile(file) and file not in linecache.cache:
        return ""
    linecache.checkcache(file)
    return linecache.getline(file, number).strip()


def _paths(unit: Any, program: Any) -> dict[int, str]:
    """The files by their numbers. Folders and files count from 0 only since DWARF 5."""
    base = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
    first = 0 if program["version"] >= 5 else 1
    folders = dict(enumerate(program["include_directory"], first))
    return {
        number: os.fsdecode(
            os.path.join(base.value if base else b"", folders.get(file.dir_index, b""), file.name)
        )
        for number, file in enumerate(program["file_entry"], first)
    }


def _rows(program: Any, paths: dict[int, str]) -> Iterator[_LineSpan]:
    states = [entry.state for entry in program.get_entries() if entry.state]
    for state, following in pairwise(states):
        if not state.end_sequence and state.address < following.address:
            yield _LineSpan(state.address, following.address, paths[state.file], state.line)


def _inlined_calls(dwarf: Any, unit: Any, paths: dict[int, str]) -> Iterator[_LineSpan]:
    for entry in unit.iter_DIEs():
        fields = {name.removeprefix("DW_AT_"): at.value for name, at in entry.attributes.items()}
        if entry.tag == "DW_TAG_inlined_subroutine" and fields.get("call_file") in paths:
            for start, end in _ranges(dwarf, unit, fields):
                yield _LineSpan(start, end, paths[fields["call_file"]], fields.get("call_line", 0))


def _ranges(dwarf: Any, unit: Any, fields: dict[str, Any]) -> Iterator[tuple[int, int]]:
    if "ranges" not in fields:
        start = fields.get("low_pc", 0)
        yield start, start + fields.get("high_pc", 0)
        return
    lowest = unit.get_top_DIE().attributes.get("DW_AT_low_pc")
    base = lowest.value if lowest else 0
    for each in dwarf.range_lists().get_range_list_at_offset(fields["ranges"], unit):
        if hasattr(each, "base_address"):
            base = each.base_address
        else:
            shift = 0 if each.is_absolute else base
            yield shift + each.begin_offset, shift + each.end_offset
