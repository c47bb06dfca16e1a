"""The variables outside a function that it reads: those of its closure and its module."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

_LIBRARIES = ("rocroller", "numpy", "torch")
_UNSET = object()


class Variable(NamedTuple):
    name: str
    read: Callable[[], Any]


class Captured:
    """What some functions' variables hold, and those of the functions that they name."""

    def __init__(self, *functions: Any) -> None:
        self._seen: list[tuple[Callable[[], Any], Any]] = []
        pending, done = [each for each in functions if callable(each)], set()
        while pending:
            each = inspect.unwrap(pending.pop())
            if isinstance(each, functools.partial):
                pending.append(each.func)
            elif is_users_function(each) and each not in done:
                done.add(each)
                for variable in variables_of(each):
                    self._seen.append((variable.read, value := variable.read()))
                    pending += [value] if callable(value) else []

    def is_stale(self) -> bool:
        for read, value in self._seen:  # noqa: SIM110 (a generator would slow every call)
            if read() is not value:
                return True
        return False


def is_library_name(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def is_from_a_library(value: Any) -> bool:
    return is_library_name(getattr(value, "__module__", ""))


def is_users_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and not is_from_a_library(value)


def variables_of(function: FunctionType) -> Iterator[Variable]:
    """Without the built-in names."""
    code, namespace = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield Variable(name, functools.partial(_contents, cell))
    for name in dict.fromkeys(global_names(code)):
        if name in namespace:
            yield Variable(name, functools.partial(namespace.get, name, _UNSET))


def global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


def is_set(cell: CellType) -> bool:
    return _contents(cell) is not _UNSET


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET
