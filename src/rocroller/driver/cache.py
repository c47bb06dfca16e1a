"""The disk cache: one saved kernel per file, named by a hash of all that decides its code.

Files appear by rename and carry a checksum, so reading takes no lock. Writers keep a tally of the
folder's bytes, and list the folder only when that passes the limit. Any trouble is a miss.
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

from rocroller import files, logs, settings
from rocroller.driver import saved
from rocroller.errors import Error
from rocroller.generated import Generated

_ENTRY, _DRAFT = re.compile(r"[0-9a-f]{40}\.kernel"), re.compile(files.DRAFT.format(r"\w+"))
_TALLY, _LOCK = ".bytes", ".lock"
_ABANDONED_SECONDS = 3600
_LOCK_SECONDS, _POLL_SECONDS = 20, 0.002
_SHARE_KEPT = 0.9  # of the limit, so that the larger a cache is, the more rarely it is listed
_MAKES_NO_CODE = {
    *"__pycache__ api choose cli client emulator mlir runtime tools torch tune verify".split()
}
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
    from filelock import FileLock

    data, limit = saved.dumps(generated, {"key": key}), settings.get("cache_megabytes") * 2**20
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder() / _LOCK).acquire(_LOCK_SECONDS, _POLL_SECONDS):
            tally = _tally() + len(data)
            files.write(folder() / _TALLY, str(tally))  # first, so that a kill leaves it too high
            files.write(folder() / f"{key}.kernel", data)
            if tally > limit:
                files.write(folder() / _TALLY, str(_trim(int(limit * _SHARE_KEPT))))
    except (OSError, Error):
        logs.notice(f"cannot write to {folder()}, so kernels are not kept; set ROCROLLER_CACHE_DIR")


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


def _tally() -> int:
    """At least the bytes that the kernels take."""
    with suppress(OSError, ValueError):
        return int((folder() / _TALLY).read_bytes())
    return sum(size for pattern in (_ENTRY, _DRAFT) for _, size, _ in entries(pattern))


def _trim(most_bytes: int) -> int:
    """Removes the least recently used kernels, and gives the bytes of the rest."""
    kernels = entries()
    left = sum(size for _, size, _ in kernels)
    for _, size, path in kernels:
        if left <= most_bytes:
            break
        path.unlink(missing_ok=True)
        left -= size
    for written, _, path in entries(_DRAFT):  # what killed writers left
        if time.time() - written > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    return left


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
