"""Reading the tools' input files, each up to a stated size."""

import os
from contextlib import suppress

from rocroller import files
from rocroller.errors import Error

MAX_BYTES = 2**28


def read_bytes(path: files.StrPath) -> bytes:
    _check_size(path)
    return files.read_bytes(path)


def read_text(path: files.StrPath) -> str:
    _check_size(path)
    return files.read_text(path)


def _check_size(path: files.StrPath) -> None:
    with suppress(OSError, ValueError):  # reading it will name the cause
        if (size := os.path.getsize(path)) > MAX_BYTES:
            raise Error(f"{path} has {size >> 20:,} MiB; the limit is {MAX_BYTES >> 20}")
