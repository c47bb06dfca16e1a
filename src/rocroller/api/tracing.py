"""Running a user's function on Values, to get the graph of its results."""

from __future__ import annotations

import inspect
import os
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller.api.parts import Part, Parts
from rocroller.api.value import Access, Tracer, Value, number_type
from rocroller.command import node
from rocroller.dtypes import DType, bool_, f32, f64, i32, u32
from rocroller.errors import Error

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def identifier(text: str, fallback: str) -> str:
    """`text` as a name that assembly, PTX and C all allow."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII).strip("_")[:200]
    return name if name[:1].isalpha() else fallback


def parameter_names(function: Callable[..., Any], count: int) -> tuple[str, ...]:
    """The names that the function gives its first `count` arguments."""
    if not callable(function):
        raise Error(f"rr.compile takes a function or a Command, not a {type(function).__name__}")
    try:
        signature = inspect.signature(function)
        signature.bind(*range(count))
    except TypeError as error:
        raise Error(f"give one example for each argument of the function: {error}") from None
    except ValueError:  # a built-in
        signature = inspect.Signature()
    named = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    return tuple(named[index] if index < len(named) else f"arg{index}" for index in range(count))


def trace(
    function: Callable[..., Any], examples: Sequence[Parts]
) -> tuple[tuple[Value, ...], bool]:
    """The function's results, and whether it returned them as a tuple."""
    arrays = [part for parts in examples for part in parts.values() if isinstance(part, Part)]
    float_type = f64 if any(part.view.dtype is f64 and part.view.shape for part in arrays) else f32
    tracer = Tracer()
    values = [_value(index, parts, tracer, float_type) for index, parts in enumerate(examples)]
    try:
        returned = function(*values)
    except Error as error:
        error.args = (f"{_users_line(error)}{error}",)
        raise
    except TypeError as error:
        if "Value" not in str(error):
            raise
        reason = str(error).splitlines()[0]
        raise Error(f"{_users_line(error)}{reason}; use rr's functions in a kernel") from error
    several = isinstance(returned, tuple | list)
    results = tuple(returned) if several else (returned,)
    if not results or not all(isinstance(x, Value) and x._tracer is tracer for x in results):
        raise Error("the function must return values that it computes from its arguments")
    if len(shapes := {result.shape for result in results}) > 1:
        shown = " and ".join(map(str, sorted(shapes)))
        raise Error(f"one kernel's results have one shape, not {shown}; compile a kernel for each")
    return results, several


def _value(index: int, parts: Parts, tracer: Tracer, float_type: DType) -> Value | None:
    if not parts:
        return None
    data = parts["data"]
    if not isinstance(data, Part):
        dtype = number_type(data)
        if dtype is i32 and (data >= 2**31 or isinstance(data, np.uint32)):
            dtype = u32
        passed = {f32: float_type, bool_: i32}.get(dtype, dtype)
        number = node.node("number", passed, (), index)
        dtype = bool_ if dtype is bool_ else passed
        return Value(node.convert(number, dtype), dtype, (), tracer)
    if "scales" in parts or data.blocking:
        known = [part.k_dim for part in parts.values() if isinstance(part, Part)]
        tracer.k_dims[index] = next((dim for dim in known if dim is not None), None)
    access = Access(index, tuple(range(-len(data.view.shape), 0)))
    leaf = node.node("argument", data.view.dtype, (), (access,))
    return Value(leaf, data.view.dtype, data.view.shape, tracer)


def _users_line(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    return f"{os.path.basename(outside[-1].filename)}:{outside[-1].lineno}: " if outside else ""
