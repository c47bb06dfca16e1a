"""Suites are data: those of suites.yaml, which explains the format, and users' files."""

from __future__ import annotations

import difflib
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from rocroller import files
from rocroller.errors import Error
from rocroller.formats import Format
from rocroller.tools.perf.cases import Case, checked

FORMAT = Format()
MAX_CASES, MAX_DEPTH = 10_000, 32
_STRUCTURE = ("from", "each", "name", "kind", "guidepost")


def load(name: str) -> list[Case]:
    """A built-in suite, all of a user's file, or `file.yaml:suite`. No case comes twice."""
    path, _, chosen = name.rpartition(":")
    if os.path.isfile(name) or name.lower().endswith((".yaml", ".yml")):
        path, chosen = name, ""
    if not path:
        return _built_in().cases(name)
    book = _Book(files.read_text(path), path, _built_in())
    return book.cases(chosen) if chosen else unique([c for n in book.names for c in book.cases(n)])


def names() -> list[str]:
    return _built_in().names


def unique(cases: list[Case]) -> list[Case]:
    found = list({case.token: case for case in cases}.values())
    _check_count(len(found))
    return found


@cache
def _built_in() -> _Book:
    text = resources.files(__package__).joinpath("suites.yaml").read_text(encoding="utf-8")
    return _Book(text, "the built-in suites")


class _Book:
    """The suites of one file. Names that it lacks are looked up in `outer`."""

    def __init__(self, text: str, origin: str, outer: _Book | None = None) -> None:
        document = _mapping(files.parse_yaml(text, origin), origin, "the file")
        version = document.pop("format", 1)
        document = FORMAT.migrated(document, version, origin)
        self._suites = document.pop("suites", None)
        self._endings = _mapping(document.pop("endings", {}), origin, "endings")
        self._absent = _mapping(document.pop("absent", {}), origin, "absent")
        if document or not isinstance(self._suites, dict):
            raise Error(f"{origin} needs the key `suites`, with a list of cases under each name")
        self._suites = {str(name): entries for name, entries in self._suites.items()}
        self.names = [name for name in self._suites if not name.startswith("_")]
        self._origin, self._outer = origin, outer
        self._expanded: dict[str, list[Case]] = {}
        self._work = 0

    def cases(self, name: str, depth: int = 0) -> list[Case]:
        if depth > MAX_DEPTH:
            raise Error(
                f"{self._origin}: the suite {name!r:.60} comes from itself; break the cycle"
            )
        if name not in self._expanded:
            self._expanded[name] = unique(self._expand(name, depth + 1))
        return self._expanded[name]

    def _expand(self, name: str, depth: int) -> list[Case]:
        spellings = {own.lower(): own for own in self._suites}
        if name in self._suites or name.lower() in spellings:
            entries = _listed(self._suites.get(name) or self._suites[spellings[name.lower()]])
            return [case for entry in entries for case in self._entry(entry, name, depth)]
        stem, _, ending = name.rpartition("_")
        if stem and ending.lower() in self._endings:
            entry = {"from": stem, "each": self._endings[ending.lower()]}
            return list(self._entry(entry, name, depth))
        if name.lower() in self._absent:
            raise Error(f"there is no suite {name}: {self._absent[name.lower()]}")
        if self._outer:
            return self._outer.cases(name)
        close = difflib.get_close_matches(name[:100], self.names, 1)
        way_out = f"did you mean {close[0]}?" if close else "`rrperf ls` lists them"
        raise Error(f"there is no suite {name!r:.60}; {way_out}")

    def _entry(self, entry: Any, suite: str, depth: int) -> Iterator[Case]:
        where = f"{self._origin}, suite {suite!r:.60}"
        entry = _mapping({"from": entry} if isinstance(entry, str) else entry, where, "a case")
        kind = str(entry.get("kind", "gemm")).lower()
        if kind not in ("gemm", "attention", "codegen"):
            raise Error(f"{where}: kind cannot be {kind!r:.60}; give gemm, attention or codegen")
        if kind != "gemm" and "guidepost" in entry:
            raise Error(f"{where}: only a gemm case can have a guidepost; leave it out")
        sources = [self.cases(str(name), depth) for name in _listed(entry.get("from", []))]
        variants = [_mapping(each, where, "each") for each in _listed(entry.get("each", {}))]
        shared = {key: value for key, value in entry.items() if key not in _STRUCTURE}
        for variant in variants:
            swept = {key: _listed(value) for key, value in (shared | variant).items()}
            count = math.prod(map(len, swept.values())) * (sum(map(len, sources)) or 1)
            self._work += count
            _check_count(max(count, self._work // 10))
            bases = itertools.chain(*sources) if sources else [Case(kind, {})]
            for base, *values in itertools.product(bases, *swept.values()):
                flags = checked(base.kind, dict(zip(swept, values, strict=True)), where)
                name = str(entry.get("name", base.name))
                case = replace(base, flags={**base.flags, **flags}, name=name)
                yield from self._with_guidepost(case, entry.get("guidepost"), where)

    def _with_guidepost(self, case: Case, foreign: Any, where: str) -> Iterator[Case]:
        yield case
        if foreign is not None and case.kind == "gemm":
            foreign = _mapping(foreign, where, "guidepost")
            folder = Path(self._origin).parent.absolute() if self._outer else Path()
            name = str(foreign.pop("name", Path(str(foreign.get("code_object"))).stem))
            yield Case("guidepost", case.flags, name, foreign | {"folder": folder})


def _mapping(value: Any, origin: str, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"{origin}: {what} must be keys with values, not {value!r:.60}")
    return {str(key).lower(): its for key, its in value.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _check_count(count: int) -> None:
    if count > MAX_CASES:
        raise Error(f"the suite has over {MAX_CASES:,} cases, which is the limit; sweep less")
