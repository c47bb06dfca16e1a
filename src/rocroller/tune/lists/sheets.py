"""The rows of a CSV file, as spreadsheets save it and people type it."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rocroller import logs
from rocroller.errors import Error
from rocroller.tune.lists import aiter, plain
from rocroller.tune.lists.fields import Row

_MAX_TITLE_LINES = 1000
_MAX_COLUMNS = 1000
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #DIV/0!
_NOT_A_SHAPE = re.compile(r"```|:?---|(grand )?totals?:?$", re.IGNORECASE)  # Markdown, sums
_SEPARATORS = ",;\t| "


def rows(lines: list[str], path: str) -> Iterator[Row]:
    """Whatever stands above the line that names M, N and K is a title."""
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if found := header(line, path):
            return _under(*found, lines, start + 1, path)
        if "inter_dim" in line:
            raise Error(f"{path} lists AITER's fused MoE layers, not GEMMs; give a list of GEMMs")
    raise Error(
        f"{path} has no header with the columns M, N and K, "
        "and no line of hipBLASLt's, rocBLAS's or TunableOp's"
    )


def header(line: str, path: str) -> tuple[list[str], str] | None:
    """The columns in lower case and their separator, if the line names M, N and K."""
    for separator in _SEPARATORS:
        columns = [cell.lower() for _, row in cells([line], separator, path) for cell in row]
        if {"m", "n", "k"} <= set(columns):
            if sum(map(bool, columns)) > _MAX_COLUMNS:
                raise Error(f"{path} has over {_MAX_COLUMNS:,} columns; keep those of the problem")
            return columns, separator
    return None


def cells(
    lines: list[str], separator: str, path: str, above: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row and the number of its last line: a quoted cell may have several."""
    kept = ("" if _COMMENT.match(line) and above else line.strip(" ") for line in lines)
    reader = csv.reader(kept, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield above + reader.line_num, [_plain_number(cell.strip()) for cell in row]
    except csv.Error as error:
        raise Error(f"{path} is not a CSV file: {error}; check its quotes") from None


def is_filler(row: list[str]) -> bool:
    first = next(filter(None, row), "")
    return not first or bool(_COMMENT.match(first) or _NOT_A_SHAPE.match(first))


def check_distinct(columns: Iterable[str], origin: str) -> None:
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise Error(f"{origin}: the column {twice[0]:.60} stands twice; remove one")


def _under(
    columns: list[str], separator: str, lines: list[str], first: int, path: str
) -> Iterator[Row]:
    labels: list[str] = []
    if not (dialect := aiter.dialect(Path(path).name, columns)):
        dialect, labels = plain.dialect(filter(None, columns))
    check_distinct((name for name in columns if name and name not in labels), f"{path}:{first}")
    if labels:
        logs.notice(f"{path}: these columns are not used: {', '.join(labels):.200}")
    for number, row in cells(lines[first:], separator, path, first):
        if is_filler(row) or [cell.lower() for cell in row] == columns:
            continue
        if any(row[len(columns) :]):
            raise Error(f"{path}:{number}: {len(row)} cells under {len(columns)} columns; check it")
        pairs = zip(columns, row, strict=False)
        yield Row(number, dialect, {name: cell for name, cell in pairs if name and cell})


def _plain_number(cell: str) -> str:
    """A spreadsheet may write 4096 as 4096.0 or 4,096."""
    if cell.isalnum():
        return cell
    if re.fullmatch(r"[1-9]\d{0,2}([,'\s]\d{3})+", cell):
        return re.sub(r"\D", "", cell)
    return re.sub(r"^(\d+)[.,]00?$", r"\1", cell)
