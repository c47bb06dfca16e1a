"""Names by which a graph, which holds only text, refers to a jitted function and its constants.

PyTorch keeps compiled graphs on disk, and exported ones go to other processes. So a name ends in a
digest of what its object does, and is the same in each process that defines the same object.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import threading
import uuid
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from rocroller import dtypes
from rocroller.api import captured, jit
from rocroller.errors import Error

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, np.generic, enum.Enum)
_TYPES = (dtypes.DType, np.dtype, torch.dtype, torch.device)
_TWIN = "'"  # follows the name of an object that does what an earlier one does

_objects: dict[str, Any] = {}  # kept for good, since a graph may outlive every other use
_names: dict[int, str] = {}
_naming = threading.Lock()


def name_of(value: Any) -> str:
    with _naming:
        if id(value) not in _names:
            name = f"{_place(value)}@{_digest(value)}"
            while name in _objects:
                name += _TWIN
            _objects[name], _names[id(value)] = value, name
        return _names[id(value)]


def find(name: str) -> Any:
    """The object of that name. Nothing is imported to find it."""
    if name in _objects:
        return _objects[name]
    place = name.partition("@")[0]
    for candidate in (*_objects.values(), *_defined(place)):
        if _place(candidate) == place and name_of(candidate).rstrip(_TWIN) == name.rstrip(_TWIN):
            return candidate
    raise Error(
        f"this graph uses {place}, which the process lacks or defines otherwise; import the same "
        "code and apply rr.jit to it first, or export a Kernel from rr.compile"
    )


def _defined(place: str) -> Iterator[Any]:
    yield from list(jit.living)
    yield from dtypes.ALL
    module, _, path = place.partition(":")
    found = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    yield found


def _place(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return str(value).replace(".", ":")
    if isinstance(value, enum.Enum):
        return f"{_place(type(value))}.{value.name}"
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(_described(value, set())).encode()).hexdigest()[:16]


def _described(value: Any, seen: set[int]) -> Any:
    """What has no description gets a random one, so that nothing else is ever taken for it."""

    def each(values: Any) -> list[Any]:
        return [_described(item, seen) for item in values]

    if isinstance(value, (*_PLAIN, *_TYPES)):
        return repr(value)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, tuple):
        return each(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, each(value)))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, each(value.co_consts)
    if isinstance(value, jit.Jitted):
        return _described(value._function, seen), value._arch, repr(value._solution)
    if isinstance(value, functools.partial):
        return each((value.func, value.args, *value.keywords.items()))
    if isinstance(value, np.ufunc):
        return value.__name__
    if not isinstance(value, type | FunctionType | BuiltinFunctionType):
        return uuid.uuid4().hex
    is_shared = captured.is_from_a_library(value) and "<locals>" not in value.__qualname__
    if is_shared or id(value) in seen or value is object or isinstance(value, BuiltinFunctionType):
        return _place(value)
    seen.add(id(value))
    if isinstance(value, type):
        members = {name: getattr(x, "fget", x) for name, x in vars(value).items()}
        members = {name: getattr(x, "__func__", x) for name, x in members.items()}
        kinds = (*_PLAIN, *_TYPES, tuple, FunctionType, jit.Jitted)
        read = [item for item in members.items() if isinstance(item[1], kinds)]
        return each((*value.__bases__, *(item for item in read if item[0] != "__init__")))
    variables = [(variable.name, variable.read()) for variable in captured.variables_of(value)]
    defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).items())
    return each((value.__code__, defaults, *variables))
