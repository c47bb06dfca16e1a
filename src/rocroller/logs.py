"""The log, in the original's format (`[rr/debug] text`), and notices for the user."""

from __future__ import annotations

import sys
import threading
from typing import TextIO

from rocroller import files, settings
from rocroller.errors import Error

_RANKS = {level.lower(): rank for rank, level in enumerate(settings.LOG_LEVELS)}
_lock = threading.Lock()
_started_files: set[str] = set()
_noticed: set[str] = set()


def enabled(level: str) -> bool:
    """Whether some sink takes `level`. Ask before building a costly message."""
    return _console_takes(level) or _file_takes(level)


def write(level: str, text: str) -> None:
    """Log `text` at one of `settings.LOG_LEVELS`, in lower case."""
    if _console_takes(level):
        _print(sys.stdout, f"[rr/{level}] {text}")
    _to_file(level, text)


def info(text: str) -> None:
    write("info", text)


def debug(text: str) -> None:
    write("debug", text)


def notice(text: str) -> None:
    """Tell the user something once, on standard error. A level of Error or Critical hides it."""
    if text not in _noticed:
        _noticed.add(text)
        if _takes("log_console_level", "warning"):
            _print(sys.stderr, f"rocroller: {text}")
        _to_file("warning", text)


def _takes(sink_level: str, level: str) -> bool:
    limits = (settings.get(sink_level), settings.get("log_level"), "Info")
    return _RANKS[level] <= _RANKS[next(limit for limit in limits if limit != "None").lower()]


def _console_takes(level: str) -> bool:
    return settings.get("log_console") and _takes("log_console_level", level)


def _file_takes(level: str) -> bool:
    return bool(settings.get("log_file")) and _takes("log_file_level", level)


def _print(stream: TextIO, line: str) -> None:
    with _lock:
        stream.write(line + "\n")


def _mode(path: str) -> str:
    """A log file starts empty, but not one that the shell opened as /dev/stderr."""
    return "w" if path not in _started_files and files.is_replaceable(path) else "a"


def _to_file(level: str, text: str) -> None:
    if not _file_takes(level):
        return
    path = settings.get("log_file")
    try:
        with _lock, open(path, _mode(path), encoding="utf-8") as file:
            _started_files.add(path)
            file.write(f"[rr/{level}] {text}\n")
    except OSError as error:
        reason = (error.strerror or "").lower()
        raise Error(f"cannot write the log {path}: {reason}; change ROCROLLER_LOG_FILE") from None
