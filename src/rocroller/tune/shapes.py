"""Reads lists of shapes: CSV files, and the command lines that hipBLASLt logs."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Mapping

from rocroller import files, log
from rocroller.client import options as table
from rocroller.client.options import PROBLEM, TYPES, Options
from rocroller.errors import Error

MAX_SHAPES = 100_000
_SEPARATORS = ",;\t| "
_SHORTHANDS = {
    "dtype": ("type_A", "type_B"),
    "type": ("type_A", "type_B"),
    "out": ("type_C", "type_D"),
}
_SHORTHANDS |= {f"{x.lower()}_type": (f"type_{x}",) for x in "ABCD"}
_SHORTHANDS["precision"] = tuple(f"type_{x}" for x in "ABCD")
_HIPBLASLT_TYPES = {"f8": "fp8", "f6": "fp6", "f4": "fp4", "xf32": "f32"}
_HIPBLASLT_FLAGS = ("m", "n", "k", "transa", "transb", "batch_count", *_SHORTHANDS)
_BLOCK_SCALES = "3"  # hipblaslt-bench's --scaleA: one E8M0 for each 32 elements


def read(path: str) -> list[Options]:
    """The client's options for each shape, in the file's order."""
    lines = files.read_text(path).replace("\\\n", " ").split("\n")
    is_log = any(re.search(r"hipblaslt-bench\s+-", line) for line in lines)
    shapes = []
    for number, cells in _logged(lines) if is_log else _rows(lines, path):
        try:
            shapes.append(_options(cells))
        except ValueError as reason:
            raise Error(f"{path}:{number}: {reason}") from None
    if not 0 < len(shapes) <= MAX_SHAPES:
        raise Error(f"{path} has {len(shapes):,} shapes; give 1 to {MAX_SHAPES:,}")
    return shapes


def _logged(lines: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    for number, line in enumerate(lines, 1):
        if "hipblaslt-bench" in line:
            pairs = re.findall(r"\s--?(\w+)[ =]+(-?\w[\w.]*)", line.partition("hipblaslt-bench")[2])
            flags = {name.lower(): value for name, value in pairs}
            cells = {
                name: flags[name] for name in ("precision", *_HIPBLASLT_FLAGS[:-1]) if name in flags
            }
            for name in cells.keys() & _SHORTHANDS.keys():
                short = cells[name].removesuffix("_r").removesuffix("_fnuz")
                cells[name] = _HIPBLASLT_TYPES.get(short, short)
            scaled = [x for x in "ab" if flags.get(f"scale{x}") == _BLOCK_SCALES]
            yield number, cells | {f"scale_{x}": "Separate" for x in scaled}


def _rows(lines: list[str], path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Whatever stands above the line that names M, N and K is a title."""
    for start, line in enumerate(lines):
        for separator in _SEPARATORS:
            header = [cell.lower() for cell in _cells(line, separator)]
            if {"m", "n", "k"} <= set(header):
                yield from _under(header, separator, lines, start + 1, path)
                return
    raise Error(f"{path} has no header with the columns M, N and K, and no hipblaslt-bench line")


def _under(
    header: list[str], separator: str, lines: list[str], first: int, path: str
) -> Iterator[tuple[int, dict[str, str]]]:
    used = [name for name in header if name in _SHORTHANDS or _option(name)]
    if twice := [name for name in used if used.count(name) > 1]:
        raise Error(f"{path}:{first}: the column {twice[0]} stands twice; remove one")
    if unused := [name for name in header if name and name not in used]:
        log.notice(f"{path}: these columns are not used: {', '.join(unused):.200}")
    for number, line in enumerate(lines[first:], first + 1):
        cells = _cells(line, separator)
        if not any(cells) or cells[0].startswith("#") or [cell.lower() for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise Error(
                f"{path}:{number}: {len(cells)} cells under {len(header)} columns; check for stray separators"
            )
        yield (
            number,
            {
                name: cell
                for name, cell in zip(header, cells, strict=False)
                if cell and name in used
            },
        )


def _cells(line: str, separator: str) -> list[str]:
    try:
        row = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        row = [line]
    return [cell.strip() for cell in row]


def _option(name: str) -> table.Option | None:
    option = table.find(name.replace(" ", ""))
    return option if option and option.group in (PROBLEM, TYPES) else None


def _options(cells: Mapping[str, str]) -> Options:
    found: Options = {}
    for name, cell in cells.items():
        for option in filter(None, map(_option, _SHORTHANDS.get(name, (name,)))):
            try:  # a spreadsheet may write 4096 as 4096.0
                found |= table.assigned(option, re.sub(r"^(\d+)[.,]00?$", r"\1", cell))
            except ValueError as wanted:
                raise ValueError(f"{name} cannot be {cell!r:.40}; give {wanted}") from None
    if missing := [axis for axis in "MNK" if axis not in found]:
        raise ValueError(f"{missing[0]} is missing")
    return {name: value for name, value in found.items() if (name, value) != ("batch", 1)}
