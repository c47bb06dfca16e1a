"""A tuning table's file: one JSON document, to which a row is added without rewriting the rest."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rocroller import files
from rocroller.formats import Format, malformed

FORMAT = Format()
Row = Mapping[str, Any]  # its last field is the Solution, so its text ends with _ROW_END

_ROW_END, _CLOSING = "}}", "\n]}\n"
_FILLER = "\t"  # ends the file only while a row is being added
_EDGE_BYTES = 64


def read(place: Path) -> list[Row]:
    text = files.read_text(place)
    with malformed(f"the tuning table {place}"):
        while True:
            try:
                document = _parsed(text)
                break
            except json.JSONDecodeError:
                before, text = text, files.read_text(place)  # a row may have arrived meanwhile
                if text == before:
                    raise
        return list(FORMAT.migrated(document, document["format"], place)["entries"])


def dumps(rows: Iterable[Row]) -> str:
    opening = f'{{"format": {FORMAT.version}, "entries": [\n'
    return opening + ",\n".join(map(json.dumps, rows)) + _CLOSING


def add(place: Path, row: Row) -> None:
    """The caller holds the table's lock. A file of another layout or version is rewritten."""
    with files.failing_to("write", place):
        end = _end_of_rows(place) if place.exists() else None
        if end is None:
            files.write(place, dumps([*(read(place) if place.exists() else ()), row]))
            return
        text = f",\n{json.dumps(row)}{_CLOSING}".encode()
        with open(place, "r+b") as file:
            # White space first: a full disk then leaves valid JSON, and a kill leaves a sign.
            file.seek(0, os.SEEK_END)
            file.write(_FILLER.encode() * len(text))
            file.seek(end)
            file.write(text)
            file.truncate()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        if not text.endswith(_FILLER) or _ROW_END not in text:
            raise
    return json.loads(text[: text.rindex(_ROW_END)] + _ROW_END + _CLOSING)


def _end_of_rows(place: Path) -> int | None:
    with open(place, "rb") as file:
        head = file.read(_EDGE_BYTES)
        start = file.seek(max(file.seek(0, os.SEEK_END) - _EDGE_BYTES, 0))
        closing = re.search(rb"(?<=\}\})\s*\]\s*\}\s*\Z", file.read())
    opening = re.match(rb'\{"format": ?%d, ?"entries": ?\[' % FORMAT.version, head)
    return start + closing.start() if opening and closing else None
