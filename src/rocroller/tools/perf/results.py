"""A run's folder: for each case the client's YAML, and a JSON record of what that lacks."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rocroller import files
from rocroller.client import documents
from rocroller.client import options as table
from rocroller.client.options import DEFAULTS, PROBLEM, TUNING, TYPES
from rocroller.errors import Error
from rocroller.formats import Format
from rocroller.tools.perf.cases import Case, checked, from_token

FORMAT = Format()
MEASURED, MODELLED = "measured", "modelled"
OK, WRONG, FAILED, SKIPPED = "ok", "wrong", "failed", "skipped"
SUMMARY = "results.csv"  # the last file that a run writes
_CASE_FILE = re.compile(r"(gemm|attention|codegen|guidepost)-\d+\.(yaml|json)")


class Times(NamedTuple):
    """Nanoseconds, measured or modelled. `calls` counts a generation's function calls."""

    samples: tuple[float, ...]
    how: str = MEASURED
    calls: int = 0

    @property
    def median(self) -> float:
        return float(np.median(self.samples))


@dataclass(frozen=True)
class Result:
    """`case` is as it was asked for; `settled` as the client's YAML has it, with every choice."""

    case: Case
    settled: Case
    status: str
    kernel: Times | None
    generation: Times | None
    message: str = ""
    arch: str = ""


@dataclass(frozen=True)
class PerfRun:
    """`recorded` is false for a run of the original's rrperf, which has only YAML.
    `finished` is false for one of ours that was killed."""

    name: str
    suite: str
    commit: str
    timestamp: float
    model: str
    results: list[Result]
    recorded: bool
    finished: bool


def record(stem: Path, case: Case, **fields: Any) -> Result:
    """Write the JSON record of a case that has run, and read all of its result."""
    content = {"format": FORMAT.version, "token": case.token, "name": case.name, **fields}
    files.write(stem.with_suffix(".json"), json.dumps(content, indent=1) + "\n")
    return _result(stem)


def read(folder: files.StrPath) -> PerfRun:
    folder = Path(folder)
    try:
        found = [path for path in folder.iterdir() if _CASE_FILE.fullmatch(path.name)]
    except (OSError, ValueError):
        found = []
    stems = sorted({path.with_suffix("") for path in found})
    if not stems:
        raise Error(f"{folder} holds no results; give a folder that `rrperf run` made")
    timestamp = 0.0
    with suppress(ValueError):
        timestamp = min(max(0.0, float(_note(folder, "timestamp"))), 2**35)
    model = re.search(r"^timing model: (\w+)", _note(folder, "machine-specs"), re.MULTILINE)
    return PerfRun(
        name=folder.resolve().name,
        suite=_note(folder, "suite"),
        commit=_note(folder, "git-commit"),
        timestamp=timestamp,
        model=model[1] if model else "",
        results=list(map(_result, stems)),
        recorded=all(stem.with_suffix(".json") in found for stem in stems),
        finished=not model or (folder / SUMMARY).exists(),  # only our runs note a timing model
    )


def _note(folder: Path, name: str) -> str:
    path = folder / f"{name}.txt"
    return files.read_text(path).strip() if path.exists() else ""


def _result(stem: Path) -> Result:
    try:
        return _read_result(stem)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise Error(f"the result {stem} is damaged; run it again, or remove its files") from None


def _read_result(stem: Path) -> Result:
    kind, record_path = stem.name.partition("-")[0], stem.with_suffix(".json")
    own = json.loads(files.read_text(record_path)) if record_path.exists() else {}
    if own:
        own = FORMAT.migrated(own, own["format"], record_path)
    flags, outcome = _client_result(stem.with_suffix(".yaml"), kind)
    case = settled = Case(kind, flags)
    kernel = _times(outcome.get("kernelExecute"), MODELLED if "timing" in outcome else MEASURED)
    generation = _times([outcome.get("kernelGenerate", 0)])
    if kind == "codegen":  # its kernelExecute is the time to generate one instruction
        each = kernel.samples if kernel else ()
        kernel, generation = None, _times([ns * flags["instCount"] for ns in each])
    if own:
        asked = from_token(own["token"], str(record_path))
        case = Case(kind, asked.flags, str(own["name"]))
        generation = _times(own.get("generation"), MEASURED, int(own.get("calls", 0)))
    status = own.get("status", OK) if outcome.get("correct", True) else WRONG
    if status not in (OK, WRONG, FAILED, SKIPPED):
        raise ValueError
    notes = (str(own.get(key, "")) for key in ("message", "arch"))
    return Result(case, settled if flags else case, status, kernel, generation, *notes)


def _client_result(path: Path, kind: str) -> tuple[dict[str, Any], Mapping[str, Any]]:
    if not path.exists():
        return {}, {}
    text = files.read_text(path)
    document = files.parse_yaml(text, path)
    if kind == "codegen":
        stated = {key: document[key] for key in ("instCount", "instructions")}
    elif kind == "attention":
        stated = document["problem"]
    else:
        options = DEFAULTS | documents.parse(text, str(path)) | {"arch": None}
        groups = table.in_groups(options, PROBLEM, TYPES, TUNING)
        stated = {key: value for key, value in groups.items() if value != DEFAULTS[key]}
    return checked(kind, stated, str(path)), document.get("benchmark", document)


def _times(samples: Any, how: str = MEASURED, calls: int = 0) -> Times | None:
    numbers = tuple(map(float, samples or ()))
    if not all(0 <= number < 1e18 for number in numbers):
        raise ValueError
    times = Times(numbers, how, calls)
    return times if numbers and times.median else None
