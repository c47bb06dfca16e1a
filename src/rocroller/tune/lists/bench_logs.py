"""Finds the GEMMs in a log, among whatever else a program printed."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from rocroller import files, logs
from rocroller.errors import Error
from rocroller.tune.lists import hipblaslt, rocblas, sheets, tunable_op
from rocroller.tune.lists.fields import Row

_BENCHES = {"hipblaslt": hipblaslt.BENCH, "rocblas": rocblas.BENCH}
_BENCH = re.compile(r"""(hipblaslt|rocblas)-bench(?:\.exe)?["']?(?=\s+--?[a-z])""", re.IGNORECASE)
_END_OF_COMMAND = re.compile(r"\s\d>|\s#|[|;&>`]")
_FLAG = re.compile(r"\s--?(?!(?:inf|nan)\b)([a-zA-Z][\w-]*)=?")
_NO_PROBLEM = {"h", "help", "version"}
_FUNCTION = re.compile(r"""function["']?\s*:\s*["']?(?:matmul|gemm|rocblas_)""", re.IGNORECASE)
_WHOLE_ENTRY = re.compile(r"[^{]*(\{.*\})")
_RESULTS = re.compile(r"grouped_gemm|compute_type|bias_vector|(hipblaslt|rocblas)-gflops")
_TRANSPOSES = re.compile(r"[NTC]\W+[NTC]\W+\d")
# The problem's columns come first, and any of these starts the measurements.
_MEASUREMENT = re.compile(r"us$|hipblaslt-g|cpu-|norm_error|[ar]tol|.*freq|.*mclk|total_gran")


def rows(lines: list[str], path: str) -> Iterator[Row]:
    """A model's log repeats a few lines very often, and each is read once."""
    seen: set[str] = set()
    chip: dict[str, str] = {}
    table: _Results | None = None
    for number, line in _joined(lines):
        if line in seen or line.lstrip().startswith("#"):
            continue
        if _BENCH.search(line):
            seen.add(line)
            yield from _commands(line, number)
        elif match := tunable_op.LINE.search(line):
            yield Row(number, tunable_op.DIALECT, tunable_op.fields(*match.groups()) | chip)
        elif match := tunable_op.CHIP_LINE.match(line):
            chip = {"gcn_arch_name": match[1]}
        elif _FUNCTION.search(line):
            if not (match := _WHOLE_ENTRY.match(line)):
                yield from _document(lines, path)
                return
            seen.add(line)
            yield _entry(files.parse_yaml(match[1], f"{path}:{number}"), number, path)
        elif found := _Results.headed_by(line, number, path):
            table = found
        elif table:
            yield from table.rows(line, number, path)


class _Results(NamedTuple):
    """A table that hipblaslt-bench printed. Other output may stand between its rows."""

    columns: list[str]
    separator: str

    @staticmethod
    def headed_by(line: str, number: int, path: str) -> _Results | None:
        if not _RESULTS.search(line.lower()):
            return None
        found = sheets.header(re.sub(r"\[\d+\]:", "", line), path)
        if found and "rocblas-gflops" in found[0]:
            raise Error(
                f"{path}:{number}: rocBLAS's results do not name their function and types; "
                "give the rocblas-bench lines alone"
            )
        if found:
            sheets.check_distinct(filter(None, found[0]), f"{path}:{number}")
        return _Results(*found) if found else None

    def rows(self, line: str, number: int, path: str) -> Iterator[Row]:
        columns = self.columns
        ((_, cells),) = sheets.cells([line], self.separator, path)
        fits = len(cells) >= len(columns) and not any(cells[len(columns) :])
        if not fits and _TRANSPOSES.match(line.strip(' "|')):
            raise Error(
                f"{path}:{number}: {len(cells)} cells under {len(columns)} columns; check it"
            )
        if fits and not sheets.is_filler(cells):
            stated = itertools.takewhile(lambda name: not _MEASUREMENT.match(name), columns)
            read = {*stated, *hipblaslt.RECORD.rules} - {""}
            pairs = zip(columns, cells, strict=False)
            yield Row(number, hipblaslt.RECORD, {name: its for name, its in pairs if name in read})


def _joined(lines: list[str]) -> Iterator[tuple[int, str]]:
    """A command may go on after a backslash. It has the number of its first line."""
    parts: list[str] = []
    for number, line in enumerate([*lines, ""], 1):
        parts.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            yield number - len(parts) + 1, " ".join(parts)
            parts = []


def _commands(line: str, number: int) -> Iterator[Row]:
    _, *parts = _BENCH.split(line)
    for library, words in zip(parts[::2], parts[1::2], strict=True):
        _, *flags = _FLAG.split(_END_OF_COMMAND.split(words)[0])
        given = defaultdict(list)
        for name, text in zip(flags[::2], flags[1::2], strict=True):
            given[name.lower()].append(text.strip(" \t\"',") or "true")
        # Only a harmless flag accepts several values.
        fields = {name: " ".join(dict.fromkeys(values)) for name, values in given.items()}
        if other_file := fields.get("yaml") or fields.get("data"):
            logs.notice(f"a command's problems are in {other_file!r:.100}; give that file too")
        elif not _NO_PROBLEM & fields.keys():
            yield Row(number, _BENCHES[library.lower()], fields)


def _entry(entry: Any, place: int | str, path: str) -> Row:
    if not isinstance(entry, dict):
        raise Error(f"{path}:{place}: this is not a YAML mapping; give one like {{function: ...}}")
    fields = {str(key).lower(): str(value) for key, value in entry.items()}
    is_matmul = fields.get("function", "").lower().startswith("matmul")
    return Row(place, hipblaslt.RECORD if is_matmul else rocblas.RECORD, fields)


def _document(lines: list[str], path: str) -> Iterator[Row]:
    """Where an entry has several lines, the whole file must be YAML."""
    document = files.parse_yaml("\n".join(lines), path)
    entries = document.get("Tests", document) if isinstance(document, dict) else document
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        yield _entry(entry, f"entry {number}", path)
