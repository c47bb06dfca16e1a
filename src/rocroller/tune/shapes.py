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
_MAX_TITLE_LINES = 1000
_NOT_A_SHAPE = re.compile(r"#|```|:?---|(grand )?totals?:?$")  # comments, Markdown, sums
_SEPARATORS = ",;\t| "
_SHORTHANDS: dict[str, tuple[str, ...]] = {
    "dtype": ("type_A", "type_B"),
    "type": ("type_A", "type_B"),
    "out": ("type_C", "type_D"),
}
_SHORTHANDS |= {f"{x.lower()}_type": (f"type_{x}",) for x in "ABCD"}
_SHORTHANDS["precision"] = tuple(f"type_{x}" for x in "ABCD")
_OUTPUTS = {"int8": "int32"} | {name: name for name in ("half", "float", "double")}
_HIPBLASLT_TYPES = {"f8": "fp8", "f6": "fp6", "f4": "fp4", "xf32": "f32"}
_HIPBLASLT_FLAGS = ("m", "n", "k", "transa", "transb", "batch_count", *_SHORTHANDS)
_BLOCK_SCALES = "3"  # hipblaslt-bench's --scaleA: one E8M0 for each 32 elements


def read(path: str) -> list[Options]:
    """The client's options for each shape, in the file's order."""
    # Bytes that are not UTF-8 can only be in a title or a name, which are not used.
    lines = files.read_text(path, errors="replace").replace("\\\n", " ").split("\n")
    is_log = any(re.search(r"hipblaslt-bench\s+-", line) for line in lines)
    shapes: list[Options] = []
    for number, cells in _logged(lines) if is_log else _rows(lines, path):
        if len(shapes) == MAX_SHAPES:
            raise Error(f"{path} has over {MAX_SHAPES:,} shapes; split it")
        try:
            shapes.append(_options(cells))
        except ValueError as reason:
            raise Error(f"{path}:{number}: {reason}") from None
    if not shapes:
        raise Error(f"{path} has 0 shapes; give 1 to {MAX_SHAPES:,}")
    return shapes


def usual_output(shape: Options, flags: Options) -> Options:
    """If a list names only the inputs' type, the output has the type that `rr.matmul` gives it."""
    if "type_A" not in shape or {"type_C", "type_D"} & {*shape, *flags}:
        return {}
    return dict.fromkeys(("type_C", "type_D"), _OUTPUTS.get(shape["type_A"], "bf16"))


def _logged(lines: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """A model's log repeats a few lines very often, and each is read once."""
    seen = set()
    for number, line in enumerate(lines, 1):
        if "hipblaslt-bench" in line and line not in seen:
            seen.add(line)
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
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            header = [cell.lower() for _, row in _cells([line], separator, path) for cell in row]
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
    for number, cells in _cells(lines[first:], separator, path, first):
        lowered = [cell.lower() for cell in cells]
        if not any(cells) or _NOT_A_SHAPE.match(next(filter(None, lowered))) or lowered == header:
            continue
        if any(cells[len(header) :]):
            raise Error(
                f"{path}:{number}: {len(cells)} cells under {len(header)} columns; check it"
            )
        yield (
            number,
            {
                name: cell
                for name, cell in zip(header, cells, strict=False)
                if cell and name in used
            },
        )


def _cells(
    lines: list[str], separator: str, path: str, above: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row and the number of its last line: a quoted cell may have several."""
    kept = ("" if line.startswith("#") and above else line.strip(" ") for line in lines)
    reader = csv.reader(kept, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield above + reader.line_num, [cell.strip() for cell in row]
    except csv.Error as error:
        raise Error(f"{path} is not a CSV file: {error}; check its quotes") from None


def _plain_number(cell: str) -> str:
    """A spreadsheet may write 4096 as 4096.0 or 4,096."""
    if re.fullmatch(r"[1-9]\d{0,2}([,'\s]\d{3})+", cell):
        return re.sub(r"\D", "", cell)
    return re.sub(r"^(\d+)[.,]00?$", r"\1", cell)


def _option(name: str) -> table.Option | None:
    option = table.find(name.replace(" ", ""))
    return option if option and option.group in (PROBLEM, TYPES) else None


def _options(cells: Mapping[str, str]) -> Options:
    found: Options = {}
    for name, cell in cells.items():
        for option in filter(None, map(_option, _SHORTHANDS.get(name, (name,)))):
            try:
                found |= table.assigned(option, _plain_number(cell))
            except ValueError as wanted:
                raise ValueError(f"{name} cannot be {cell!r:.40}; give {wanted}") from None
    if missing := [axis for axis in "MNK" if axis not in found]:
        raise ValueError(f"{missing[0]} is missing")
    return {name: value for name, value in found.items() if (name, value) != ("batch", 1)}
