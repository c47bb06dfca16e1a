"""Findings that an author has accepted: whole kinds, or the causes in a baseline file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rocroller import files
from rocroller.emulator.causes import Cause, by_cause, count_places
from rocroller.errors import Error
from rocroller.formats import Format, malformed

if TYPE_CHECKING:
    from rocroller.emulator.report import Finding

FORMAT = Format()
KINDS = ("wait", "hazard", "erratum", "lds-race", "global-race", "bounds", "register", "undefined")
_MARK = "rocroller_baseline"

Entry = dict[str, Any]  # a cause's fields, its `places`, and any notes that a reviewer has added
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "kernel": (lambda name: isinstance(name, str), "a name"),
    "kind": (KINDS.__contains__, f"one of {', '.join(KINDS)}"),
    "code": (
        lambda code: isinstance(code, list) and all(isinstance(line, str) for line in code),
        "a list of strings",
    ),
    "places": (lambda count: type(count) is int, "a whole number"),
}


class Accepted:
    """With `update`, whatever is found and not ignored joins the file at `path`."""

    def __init__(
        self, ignore: str | Iterable[str], path: files.StrPath | None, update: bool
    ) -> None:
        self._ignored, self._path, self._update = _kinds(ignore), path, update
        if not (path is None or isinstance(path, str | os.PathLike)):
            raise Error(f"baseline must be the path of a file, not {path!r:.40}")
        if update and path is None:
            raise Error("there is no baseline to update; name its file too")
        self._entries: dict[Cause, Entry] = {}
        if path is not None and os.path.exists(path):
            self._entries = read(path)
        elif path is not None and not update:
            raise Error(
                f"the baseline {path} does not exist; "
                "make it with --update-baseline, or update_baseline=True"
            )

    def new(self, findings: list[Finding]) -> list[Finding]:
        """The rest. A cause that has spread to more places is new at all of them."""
        groups = by_cause(each for each in findings if each.kind not in self._ignored)
        found = {cause: count_places(group) for cause, group in groups.items()}
        known = {cause: entry["places"] for cause, entry in self._entries.items()}
        grown = {cause: n for cause, n in found.items() if n > known.get(cause, 0)}
        if self._update and self._path is not None:
            for cause, count in grown.items():
                self._entries.setdefault(cause, cause._asdict())["places"] = count
            _write(self._path, self._entries)
            return []
        return [finding for cause in grown for finding in groups[cause]]


def _kinds(names: str | Iterable[str]) -> set[str]:
    try:
        words = names if isinstance(names, str) else ",".join(names)
    except TypeError:
        raise Error(
            f"ignore must list kinds of finding, such as ['hazard'], not {names!r:.40}"
        ) from None
    kinds = set(words.lower().replace("_", "-").replace(",", " ").split())
    if unknown := kinds - set(KINDS):
        raise Error(f"{min(unknown)!r:.40} is no kind of finding; the kinds are {', '.join(KINDS)}")
    return kinds


def read(path: files.StrPath) -> dict[Cause, Entry]:
    with malformed(f"the baseline {path}"):
        document = json.loads(files.read_text(path))
        if not isinstance(document, dict) or _MARK not in document:
            raise Error(f"{path} is not a baseline of findings; name another file")
        entries = FORMAT.migrated(document, document[_MARK], path)["accepted"]
        found = [(_cause(each, f"entry {n} of {path}"), each) for n, each in enumerate(entries, 1)]
    # A merge of two branches can leave a cause twice. The entry with more places counts.
    return dict(sorted(found, key=lambda pair: pair[1]["places"]))


def _cause(entry: Entry, origin: str) -> Cause:
    for field, (is_right, wanted) in _FIELDS.items():
        if not is_right(entry[field]):
            raise Error(f"in {origin}, a field has the wrong form: {field} must be {wanted}")
    return Cause(entry["kernel"], entry["kind"], tuple(sorted(entry["code"])))


def _write(path: files.StrPath, entries: dict[Cause, Entry]) -> None:
    accepted = [entries[cause] for cause in sorted(entries)]
    files.write(path, json.dumps({_MARK: FORMAT.version, "accepted": accepted}, indent=2) + "\n")
