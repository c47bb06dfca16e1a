"""The disk cache: one saved kernel per file, named by a hash of all that decides its code.

Files appear by rename and carry a checksum, so processes share the folder without locks. Any
trouble with it is a miss.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocroller import files, log, settings
from rocroller.errors import Error
from rocroller.runtime import saved
from rocroller.tile.generated import Generated

_ENTRY, _DRAFT = re.compile(r"[0-9a-f]{40}\.kernel"), re.compile(files.DRAFT.format(r"\w+"))
_ABANDONED_SECONDS = 3600
_MAKES_NO_CODE = {"__pycache__", "api", "cli", "client", "emulator", "runtime", "tools", "tune"}
_CODE_SETTINGS = ("assembler", "debug_assembler_path", "random_seed")


def folder() -> Path:
    if named := settings.get("cache_dir"):
        return Path(os.path.expanduser(named))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rocroller")


def key(request: Any) -> str:
    """A hash of `request` (plain data), the generator, and the settings that reach the code."""
    chosen = [settings.get(name) for name in _CODE_SETTINGS]
    digest = hashlib.sha256(_generator_hash() + json.dumps([request, chosen]).encode())
    if records := settings.get("architecture_file"):
        digest.update(files.read_bytes(records))
    return digest.hexdigest()[:40]


def fetch(key: str) -> Generated | None:
    path = folder() / f"{key}.kernel"
    try:
        generated, extra = saved.loads(path.read_bytes())
    except (OSError, Error):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return generated if extra.get("key") == key else None


def store(key: str, generated: Generated) -> None:
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write(folder() / f"{key}.kernel", saved.dumps(generated, {"key": key}))
        _trim()
    except (OSError, Error):
        log.notice(f"cannot write to {folder()}, so kernels are not kept; set ROCROLLER_CACHE_DIR")


def entries(pattern: re.Pattern[str] = _ENTRY) -> list[tuple[float, int, Path]]:
    """The time of last use, size and path of each kernel, oldest first."""
    found = []
    with suppress(OSError):
        for path in folder().iterdir():
            if pattern.fullmatch(path.name):
                with suppress(OSError):  # another process may have just removed it
                    status = path.stat()
                    found.append((status.st_mtime, status.st_size, path))
    return sorted(found)


def _trim() -> None:
    kernels = entries()
    excess = sum(size for _, size, _ in kernels) - settings.get("cache_megabytes") * 2**20
    for _, size, path in kernels:
        if excess > 0:
            path.unlink(missing_ok=True)
        excess -= size
    for written, _, path in entries(_DRAFT):  # what killed writers left
        if time.time() - written > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)


@functools.cache
def _generator_hash() -> bytes:
    """Of the source itself, so that an edited checkout never gets an older one's kernels."""
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - _MAKES_NO_CODE)
        for name in sorted(name for name in names if name.endswith((".py", ".pyc"))):
            with open(os.path.join(parent, name), "rb", buffering=0) as source:
                digest.update(source.read())
    return digest.digest()
