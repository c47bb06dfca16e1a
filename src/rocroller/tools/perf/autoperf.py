"""Checks out several commits, and the working tree, apart from the user's files."""

from __future__ import annotations

import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rocroller.tools.perf import git
from rocroller.tools.perf.running import Checkout

CURRENT = "current"
_SUBJECT_WIDTH = 60


def targets(repository: Path, names: Sequence[str], current: bool, ancestral: bool) -> list[str]:
    """Commits in order, then perhaps CURRENT. HEAD is added if there would be only one."""
    last = [CURRENT] if current else []
    if len(names) + len(last) <= 1:
        names = [*names, "HEAD"]
    commits = [git.resolve(repository, name) for name in names]
    return (git.between(repository, commits) if ancestral else commits) + last


def label(repository: Path, target: str) -> str:
    if target == CURRENT:
        return "the working tree"
    return f"{target:.7} ({textwrap.shorten(git.subject(repository, target), _SUBJECT_WIDTH)})"


@contextmanager
def checkouts(
    repository: Path, wanted: Sequence[str], clonedir: Path | None
) -> Iterator[list[Checkout]]:
    """All are made before any runs, so that edits during the runs do not reach them."""
    with tempfile.TemporaryDirectory(prefix="build_", dir=clonedir) as scratch:
        folders = {target: Path(scratch, target).absolute() for target in wanted}
        for target, folder in folders.items():
            if target == CURRENT:
                git.export_working_tree(repository, folder)
            else:
                git.export(repository, target, folder)
        yield [Checkout(folders[target] / "src", target) for target in wanted]
