"""Named ranges of time, for profilers, timers and trace files. Off by default, and nearly free."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

from rocroller import files, logs, settings
from rocroller.errors import Error

__all__ = ["mark", "pop", "push", "range", "timers"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_FILE_EVENTS = 1_000_000

# Setting -> the libraries that have <setting>RangePushA, RangePop and MarkA, newest first.
_PROFILER_LIBRARIES = {
    "roctx": (
        "librocprofiler-sdk-roctx.so.1",
        "librocprofiler-sdk-roctx.so",
        "libroctx64.so.4",
        "libroctx64.so",
    ),
    "nvtx": ("libnvtx3interop.so.1", "libnvToolsExt.so.1"),
}


class _Sink:
    """Receives ranges and marks. Times are in nanoseconds."""

    def begin(self, name: str) -> None: ...
    def end(self, name: str, start: int, stop: int) -> None: ...
    def mark(self, name: str) -> None: ...


class _Profiler(_Sink):
    def __init__(self, library: Any, prefix: str) -> None:
        self._push, self._pop, self._mark = (
            library[prefix + name] for name in ("RangePushA", "RangePop", "MarkA")
        )

    def begin(self, name: str) -> None:
        self._push(name.encode(errors="replace"))

    def end(self, name: str, start: int, stop: int) -> None:
        self._pop()

    def mark(self, name: str) -> None:
        self._mark(name.encode(errors="replace"))


class _Timers(_Sink):
    def __init__(self) -> None:
        self.nanoseconds: dict[str, int] = {}
        self._adding = threading.Lock()

    def end(self, name: str, start: int, stop: int) -> None:
        with self._adding:
            self.nanoseconds[name] = self.nanoseconds.get(name, 0) + stop - start


class _TraceFile(_Sink):
    """Chrome's Trace Event format, written when tracing to this file stops or Python exits."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._events: list[dict[str, Any]] = []

    def end(self, name: str, start: int, stop: int) -> None:
        self._add(name=name, ph="X", ts=start / 1000, dur=(stop - start) / 1000)

    def mark(self, name: str) -> None:
        self._add(name=name, ph="i", s="t", ts=time.perf_counter_ns() / 1000)

    def _add(self, **event: Any) -> None:
        if len(self._events) < _MAX_FILE_EVENTS:
            self._events.append(event | {"pid": os.getpid(), "tid": threading.get_native_id()})
        else:
            logs.notice(f"{self._path} keeps only the first {_MAX_FILE_EVENTS:,} ranges")

    def save(self) -> None:
        import json

        events = sorted(self._events, key=lambda event: event["ts"])
        try:
            files.write(self._path, json.dumps({"traceEvents": events}))
        except Error as error:
            logs.notice(str(error))


active = True  # whether anything may be listening; the first range finds out
_sinks: tuple[_Sink, ...] | None = None
_timers: list[_Timers] = []
_trace_files: dict[str, _TraceFile] = {}
_stacks: dict[int, list[tuple[str, int, tuple[_Sink, ...]]]] = {}  # open ranges, by thread


def push(name: str) -> None:
    """Open a range on this thread."""
    if active and (sinks := _listening()):
        for sink in sinks:
            sink.begin(str(name))
        opened = (str(name), time.perf_counter_ns(), sinks)
        _stacks.setdefault(threading.get_ident(), []).append(opened)


def pop() -> None:
    """Close the range that this thread opened last, if there is one."""
    if _stacks and (stack := _stacks.get(threading.get_ident())):
        stop = time.perf_counter_ns()
        name, start, sinks = stack.pop()
        if not stack:
            del _stacks[threading.get_ident()]
        for sink in sinks:
            sink.end(name, start, stop)


def mark(name: str) -> None:
    """Note an instant."""
    if active:
        for sink in _listening():
            sink.mark(str(name))


class _Range:
    # Holds no state but its name, so that `range` can hand out the same one again.
    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        push(self._name)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pop()

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def ranged(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(_Function, ranged)


_ENTER_AND_EXIT = (_Range.__enter__, _Range.__exit__)
_DO_NOTHING = "".format  # takes any arguments and returns a false value, with no Python frame


def _switch(on: bool) -> None:
    global active
    active = on
    methods = _ENTER_AND_EXIT if on else (_DO_NOTHING, _DO_NOTHING)
    _Range.__enter__, _Range.__exit__ = methods  # type: ignore[method-assign, assignment]


@functools.lru_cache(maxsize=4096)
def range(name: str) -> _Range:
    """A range around a `with` block, or, as a decorator, around each call."""
    return _Range(name)


@contextmanager
def timers() -> Iterator[dict[str, int]]:
    """Yield a dict that adds up the nanoseconds of each range name inside the `with` block."""
    sink = _Timers()
    _timers.append(sink)
    _reconsider()
    try:
        yield sink.nanoseconds
    finally:
        _timers.remove(sink)
        _reconsider()


def _listening() -> tuple[_Sink, ...]:
    global _sinks
    if (sinks := _sinks) is None:
        found = [_profiler(name) for name in _PROFILER_LIBRARIES if settings.get(name)]
        if path := settings.get("trace_file"):
            found.append(_trace_files.setdefault(path, _TraceFile(path)))
        sinks = _sinks = (*filter(None, found), *_timers)
        _switch(bool(sinks))
    return sinks


def _reconsider() -> None:
    global _sinks
    _sinks = None
    _switch(True)
    _save_trace_files(but=settings.get("trace_file"))


def _save_trace_files(but: str = "") -> None:
    for path in _trace_files.keys() - {but}:
        _trace_files.pop(path).save()


@functools.cache
def _profiler(name: str) -> _Sink | None:
    import ctypes

    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    wheels = [os.path.join(p, "nvidia", name, "lib") for p in sys.path for name in ("cu13", "nvtx")]
    for folder in ("", rocm, *wheels):
        for library in _PROFILER_LIBRARIES[name]:
            with suppress(OSError, AttributeError):
                return _Profiler(ctypes.CDLL(os.path.join(folder, library)), name)
    wanted = _PROFILER_LIBRARIES[name][0]
    logs.notice(f"{settings.variable(name)} is set, but {wanted} is not on LD_LIBRARY_PATH")
    return None


settings.listeners.append(_reconsider)
atexit.register(_save_trace_files)
