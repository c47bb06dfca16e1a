"""Keeps what a search has found, so that a kill loses nothing and two runs can share a table."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from rocroller import files
from rocroller.errors import Error
from rocroller.runtime import tuning_file, tuning_table
from rocroller.runtime.tuning_table import Entry, Key
from rocroller.solution import Solution
from rocroller.version import __version__


class TuningStore:
    """Beside the table lies a folder with a journal for each unfinished shape."""

    def __init__(self, path: Path) -> None:
        if not files.is_replaceable(path):
            raise Error(f"the table {path} must be a plain file; name another")
        self.path, self._journals = path, path.with_name(f"{path.name}.partial")
        real = Path(os.path.realpath(path))  # so that all links to one table share its lock
        self._lock = FileLock(real.with_name(f".{real.name}.lock"))
        try:
            self._journals.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(
                f"cannot write beside {path}: {error.strerror}; name another table"
            ) from None

    def entries(self) -> Mapping[Key, Entry]:
        return tuning_table.TuningTable(self.path) if self.path.exists() else {}

    def tried(self, key: Key, timing: str) -> dict[Solution, float]:
        """Microseconds of the candidates so far; infinite for those that cannot be used."""
        found, journal = {}, self._journal(key, timing)
        for line in files.read_bytes(journal).splitlines() if journal.exists() else ():
            with suppress(ValueError, TypeError, Error):  # a kill can cut the last line short
                fields, microseconds = json.loads(line)
                found[Solution.from_dict(fields)] = (
                    math.inf if microseconds is None else float(microseconds)
                )
        return found

    def note(self, key: Key, timing: str, solution: Solution, microseconds: float) -> None:
        line = json.dumps(
            [solution.to_dict(), microseconds if math.isfinite(microseconds) else None]
        )
        self._journals.mkdir(exist_ok=True)
        with self._journal(key, timing).open("a") as journal:
            journal.write(f"\n{line}")

    def finish(self, key: Key, entry: Entry) -> None:
        with self._lock:
            tuning_file.add(self.path, tuning_table.as_row(key, entry))
        self._journal(key, entry.timing).unlink(missing_ok=True)

    def drop_replaced(self) -> None:
        """Rewrites the table without the rows that others have replaced."""
        with self._lock:
            files.write(self.path, tuning_table.dumps(tuning_table.read(self.path)))

    def close(self) -> None:
        with suppress(OSError):  # it still holds journals
            self._journals.rmdir()

    def _journal(self, key: Key, timing: str) -> Path:
        digest = hashlib.sha256(repr((key, timing, __version__)).encode()).hexdigest()
        return self._journals / f"{digest[:24]}.jsonl"
