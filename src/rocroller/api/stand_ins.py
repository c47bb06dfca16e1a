"""Stand-ins for all that a function reads from outside itself, which note how it was reached.

An array or a number becomes an argument of the kernel. Any other object stands in for itself, and
notes each attribute, item or call. All of that is written as Python, which reads the same things
again before each launch, and gives up if anything but those arguments has changed.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rocroller.api import captured
from rocroller.api.arguments import Argument, parts_of
from rocroller.api.jit import JittedMethod
from rocroller.api.language import numbers, tracing
from rocroller.api.language.terms import TraceState
from rocroller.api.language.value import Size, Value
from rocroller.api.source import FunctionSource, listed
from rocroller.api.specs import is_array, is_number
from rocroller.api.variant import TracedNumber
from rocroller.dtypes import DType
from rocroller.errors import Error

_PLAIN = (type(None), type(...), bool, np.bool_, str, bytes, enum.Enum, np.dtype, DType, range)


class Reader:
    """Makes the stand-ins of one trace, and writes `source`.

    Attributes:
        variables: The variable of `source` that holds each argument, by its index.
        arguments: Its value in this call.
    """

    def __init__(self, source: FunctionSource, tracer: TraceState, names: list[str]) -> None:
        self.source, self._tracer, self._names = source, tracer, names
        self.variables: dict[int, str] = {}
        self.arguments: dict[int, Argument] = {}
        self._opened: dict[str, Any] = {}

    def opened(self, value: Any, expression: str, name: str) -> Any:
        """What stands in for the `value` that `expression` gives."""
        if expression not in self._opened:
            self._opened[expression] = self._stand_in(value, self.source.variable(expression), name)
        return self._opened[expression]

    def fixed(self, value: Any, expression: str) -> Any:
        """`value`, which `expression` must always give."""
        constant = self.source.constant(value)
        self.source.require(f"{expression} is {constant} or {expression} == {constant}")
        return value

    def _stand_in(self, value: Any, variable: str, name: str) -> Any:
        source = self.source
        source.require(f"type({variable}) is {source.constant(type(value))}")
        if _is_constant(value):
            return self.fixed(value, variable)
        if not is_number(value) and not is_array(value):
            return _StandIn(self, value, variable, name)
        index = len(self._names)
        self._names.append(name)
        self.variables[index], self.arguments[index] = variable, parts_of(value, name)
        traced = tracing.parameter(index, self.arguments[index], self._tracer)
        assert traced is not None
        if is_number(value):
            return _Number(traced, type(value))
        self.fixed((value.dtype, len(value.shape)), f"({variable}.dtype, len({variable}.shape))")
        return traced


class _Number(TracedNumber, Size):
    """Python may ask for its value, and the kernel is then compiled for that."""


class _StandIn:
    def __init__(self, reader: Reader, value: Any, variable: str, name: str) -> None:
        object.__setattr__(self, "_stands_for", (reader, value, variable, name))

    def __getattribute__(self, attribute: str) -> Any:
        reader, value, variable, name = _state(self)
        if attribute == "__class__":
            return type(value)
        expression = f"getattr({variable}, {reader.source.constant(attribute)})"
        if not hasattr(value, attribute):
            reader.source.require(f"not has{expression.removeprefix('get')}")
        return reader.opened(getattr(value, attribute), expression, attribute.strip("_") or name)

    def __setattr__(self, attribute: str, value: Any) -> None:
        raise Error(f"a traced function does not run at each call, so cannot set {attribute}")

    def __getitem__(self, key: Any) -> Any:
        return _call_again(self, "{}[{}]", lambda value, key: value[key], key)

    def __contains__(self, key: Any) -> bool:
        return _call_again(self, "({1} in {0})", lambda value, key: key in value, key)

    def __eq__(self, other: Any) -> Any:
        return _call_again(self, "({} == {})", lambda value, other: value == other, other)

    def __bool__(self) -> bool:
        return _call_again(self, "bool({})", bool)

    def __len__(self) -> int:
        reader, value, variable, _ = _state(self)
        return reader.fixed(len(value), f"len({variable})")

    def __iter__(self) -> Iterator[Any]:
        items = _call_again(self, "tuple({})", tuple)
        return (items[index] for index in range(len(items)))

    def __instancecheck__(self, instance: Any) -> bool:
        reader, value, variable, _ = _state(self)
        return isinstance(instance, reader.fixed(value, variable))

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        reader, value, variable, _ = _state(self)
        if isinstance(value, FunctionType):
            return _with_stand_ins(self)(*args, **named)
        if isinstance(value, MethodType | JittedMethod):
            return self.__func__(self.__self__, *args, **named)
        if isinstance(value, functools.partial):
            keywords = {str(key): self.keywords[key] for key in self.keywords}
            return self.func(*self.args, *args, **keywords | named)
        if hasattr(value, "__wrapped__") and captured.is_from_a_library(type(value)):  # as rr.jit
            return self.__wrapped__(*args, **named)
        if isinstance(method := type(value).__call__, FunctionType):
            own = reader.opened(method, f"type({variable}).__call__", "call")
            return own(self, *args, **named)
        if named or any(isinstance(x, Value) and not isinstance(x, Size) for x in args):
            return reader.fixed(value, variable)(*args, **named)
        template = f"{{}}({listed(['{}'] * len(args))})"
        return _call_again(self, template, lambda value, *args: value(*args), *args)


def _state(stand_in: _StandIn) -> tuple[Reader, Any, str, str]:
    return object.__getattribute__(stand_in, "_stands_for")


def _call_again(stand_in: _StandIn, template: str, function: Callable[..., Any], *args: Any) -> Any:
    """`function` of the object and `args`. `template` is the same as Python text."""
    reader, value, variable, name = _state(stand_in)
    values, texts = [value], [variable]
    for each in args:
        if type(each) is _StandIn:
            values.append(_state(each)[1])
            texts.append(_state(each)[2])
            continue
        if isinstance(each, Value) and not isinstance(each, Size):
            raise Error(
                f"{name} is a {type(value).__name__}, and a position needs an array; make one"
            )
        values.append(numbers.fixed(each._held) if isinstance(each, Size) else each)
        texts.append(reader.source.constant(values[-1]))
    return reader.opened(function(*values), template.format(*texts), name)


def _with_stand_ins(stand_in: Any) -> FunctionType:
    """The function with stand-ins in its closure, among its globals, and for its defaults."""
    reader, function, variable, _ = _state(stand_in)
    code, constant = function.__code__, reader.source.constant
    reader.fixed(code, f"{variable}.__code__")
    cells = list(function.__closure__ or ())
    for index, name in enumerate(code.co_freevars):
        if name != "__class__" and captured.is_set(cells[index]):  # super() reads that one
            expression = f"{variable}.__closure__[{index}].cell_contents"
            cells[index] = CellType(reader.opened(cells[index].cell_contents, expression, name))
    namespace = dict(function.__globals__)
    for name in captured.global_names(code) if captured.is_users_function(function) else ():
        if name in function.__globals__:
            expression = f"{variable}.__globals__[{constant(name)}]"
            namespace[name] = reader.opened(function.__globals__[name], expression, name)
    count, keywords = len(stand_in.__defaults__ or ()), stand_in.__kwdefaults__ or {}
    defaults = [
        reader.opened(function.__defaults__[index], f"{variable}.__defaults__[{index}]", name)
        for index, name in enumerate(code.co_varnames[code.co_argcount - count : code.co_argcount])
    ]
    twin = FunctionType(code, namespace, function.__name__, tuple(defaults), tuple(cells))
    twin.__kwdefaults__ = {key: keywords[key] for key in keywords}
    return twin


def _is_constant(value: Any) -> bool:
    """Whether it never changes, or is a library's own."""
    if isinstance(value, _PLAIN) or type(value).__name__ in ("dtype", "device"):
        return True
    if isinstance(value, ModuleType):
        return value is math or captured.is_library_name(value.__name__)
    if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
        return False
    if isinstance(value, type):
        return value.__module__ == "builtins" or captured.is_from_a_library(value)
    is_function = isinstance(value, FunctionType | type(len) | type(np.where) | np.ufunc)
    module = getattr(value, "__module__", None)
    return is_function and (
        isinstance(value, np.ufunc) or module == "math" or captured.is_library_name(module)
    )
