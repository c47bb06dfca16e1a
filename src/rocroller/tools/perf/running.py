"""Runs cases one after another, each in its own process, into a new run folder."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocroller import files, runtime
from rocroller.errors import Error, UnsupportedError
from rocroller.tools.perf import git, guideposts, results
from rocroller.tools.perf.cases import Case
from rocroller.tools.perf.results import FAILED, OK, SKIPPED, WRONG, Result

GENERATION_SAMPLES = 5  # the fewest for which Mood's test can give p < 0.05, and one more
CASE_SECONDS = 3600
_STATUS = {0: OK, 2: WRONG, 3: SKIPPED}  # by the client's exit code
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Checkout:
    """The folder that holds a `rocroller` package, and the commit that it is."""

    path: Path
    commit: str = ""

    @staticmethod
    def running() -> Checkout:
        path = _HERE.parents[2]
        return Checkout(path, git.head_of_source(path))


def new_folder(rundir: files.StrPath, source: Checkout, suite: str) -> Path:
    """`<date>-<commit>-<number>`, with the notes that say what ran where."""
    stem = f"{time.strftime('%Y-%m-%d')}-{source.commit[:7] or 'NO_COMMIT'}"
    files.make_folder(rundir)
    for number in itertools.count():
        folder = Path(rundir, f"{stem}-{number:03}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    notes = {"git-commit": source.commit or "NO_COMMIT", "timestamp": time.time(), "suite": suite}
    for name, value in (notes | {"machine-specs": _machine(source)}).items():
        files.write(folder / f"{name}.txt", f"{value}\n".encode(errors="replace"))
    return folder


def run(
    cases: Sequence[Case], folder: Path, source: Checkout, launch: bool = True
) -> Iterator[Result]:
    """Yields each result as it is written. Without `launch`, kernels are only generated."""
    for number, case in enumerate(cases):
        stem = folder.absolute() / f"{case.kind}-{number:06}"
        fields = _guidepost(case, stem) if case.foreign else _in_worker(case, stem, source, launch)
        yield results.record(stem, case, **fields)


def _guidepost(case: Case, stem: Path) -> dict[str, Any]:
    try:
        fields = guideposts.run(case, stem.with_suffix(".yaml"))
    except Error as error:
        status = SKIPPED if isinstance(error, UnsupportedError) else FAILED
        fields = {"status": status, "message": str(error)}
    files.write(stem.with_suffix(".log"), f"# token: {case.token}\n{fields['message']}\n")
    return fields


def _in_worker(case: Case, stem: Path, source: Checkout, launch: bool) -> dict[str, Any]:
    if case.kind == "codegen":
        generate = [*case.words, "--num_warmup=0", "--num_runs=1"]
    elif case.kind == "attention":
        generate = [*case.words, "--generate"]
    else:
        generate = [*case.words, "generate", "--visualize=False"]
    words = [*case.words, f"--yaml={stem}.yaml"] if launch else generate
    paths = filter(None, (str(source.path), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        job = {"run": words, "generate": generate, "samples": GENERATION_SAMPLES}
        command = [sys.executable, "-P", str(_HERE / "worker.py")]
        command.append(json.dumps(job | {"answer": str(answer)}))
        maps_go_to = stem.parent if case.flags.get("visualize") else None
        code, output = _output(command, maps_go_to, environment)
        timed = json.loads(answer.read_text()) if code == 0 else {}
    own = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("ROCROLLER_")]
    head = f"# env: {shlex.join(own)}\n# command: rocroller {shlex.join(words)}\n"
    log = f"{head}# token: {case.token}\n{output}"
    files.write(stem.with_suffix(".log"), log.encode(errors="replace"))
    arch = re.search(r"^Generating for architecture: (\S+)", output, re.MULTILINE)
    reason = output.strip().rpartition("\n")[2].removeprefix("rocroller: error: ") if code else ""
    status = _STATUS.get(code, FAILED)
    return {"status": status, "message": reason, "arch": arch[1] if arch else "", **timed}


def _output(
    command: list[str], folder: Path | None, environment: dict[str, str]
) -> tuple[int, str]:
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, timeout=CASE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return 1, f"stopped after {CASE_SECONDS} s"
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")


def _machine(source: Checkout) -> str:
    model = hashlib.sha256()
    for path in sorted(source.path.glob("rocroller/emulator/timing/*.*")):
        model.update(path.read_bytes())
    return "\n".join(
        [
            f"host: {platform.node()}",
            f"system: {platform.platform()}, {os.cpu_count()} CPUs",
            f"python: {platform.python_version()}",
            f"gpu: {runtime.local_gpu() or 'none'}",
            f"timing model: {model.hexdigest()[:12]}",
        ]
    )
