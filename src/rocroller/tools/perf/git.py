"""Reads commits and the working tree out of a repository. Nothing is written to it."""

from __future__ import annotations

import io
import os
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

from rocroller.errors import Error

MAX_COMMITS = 200
PACKAGE = "src/rocroller"


def top(folder: Path) -> Path:
    return Path(_text(folder, "rev-parse", "--show-toplevel"))


def resolve(repository: Path, name: str) -> str:
    try:
        return _text(repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except Error:
        raise Error(f"{repository} has no commit {name!r}; check its spelling") from None


def subject(repository: Path, commit: str) -> str:
    """The first line of its message."""
    return _text(repository, "log", "-1", "--no-show-signature", "--format=%s", commit)


def head_of_source(source: Path) -> str:
    """The commit of a checkout's `src`, or nothing for an installed package."""
    try:
        return resolve(source, "HEAD") if (source.parent / ".git").exists() else ""
    except Error:
        return ""


def between(repository: Path, commits: Sequence[str]) -> list[str]:
    """The first of `commits`, then each one on the way to the last."""
    span = f"{commits[0]}..{commits[-1]}"
    later = _text(repository, "rev-list", "--reverse", "--ancestry-path", span).split()
    if commits[-1] not in (commits[0], *later):
        raise Error(f"{commits[0]:.7} is no ancestor of {commits[-1]:.7}; give the oldest first")
    if len(later) >= MAX_COMMITS:
        raise Error(f"--ancestral would run {len(later) + 1} commits; the limit is {MAX_COMMITS}")
    return [commits[0], *later]


def export(repository: Path, commit: str, folder: Path) -> None:
    try:
        archive = _git(repository, "archive", "--format=tar", commit, PACKAGE)
    except Error:
        raise Error(
            f"commit {commit:.7} has no {PACKAGE}; run in a checkout of rocroller"
        ) from None
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            content = tar.extractfile(member) if member.isfile() else None
            if content and ".." not in Path(member.name).parts:
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(content.read())


def export_working_tree(repository: Path, folder: Path) -> None:
    if not (repository / PACKAGE).is_dir():
        raise Error(f"{repository} has no {PACKAGE}; run in a checkout of rocroller")
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(repository / PACKAGE, folder / PACKAGE, ignore=skipped)


def _text(folder: Path, *words: str) -> str:
    return os.fsdecode(_git(folder, *words)).strip()


def _git(folder: Path, *words: str) -> bytes:
    try:
        done = subprocess.run(["git", "-C", str(folder), *words], capture_output=True)
    except FileNotFoundError:
        raise Error("git is not on PATH; install it") from None
    if done.returncode:
        raise Error(f"git {words[0]}: {done.stderr.decode(errors='replace').strip():.200}")
    return done.stdout
