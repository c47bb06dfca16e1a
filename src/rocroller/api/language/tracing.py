"""Running a user's function on Values, to get the graph of its results."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import os
import re
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from rocroller.api.arguments import Argument, Array
from rocroller.api.language import attended, numbers, operations, slices
from rocroller.api.language.frames import Frame
from rocroller.api.language.promotion import known_to_numpy
from rocroller.api.language.quantized import Quantized
from rocroller.api.language.terms import (
    Cut,
    Extent,
    LocatedError,
    Placement,
    Term,
    TraceState,
    users_line,
)
from rocroller.api.language.value import Value
from rocroller.api.results import ScaledResult
from rocroller.command import node
from rocroller.dtypes import f32, f64
from rocroller.errors import Error
from rocroller.runtime.formulas import Guard


class Piece(NamedTuple):
    """Which of a function's results an output is, and which part of it along each dimension."""

    result: int
    cuts: tuple[Cut | None, ...]


class Traced(NamedTuple):
    """A function's results as they are stored, and what must hold of a call to get the same."""

    frame: Frame
    pieces: list[Piece]  # for each of the frame's outputs
    returns_tuple: bool
    guards: list[Guard]
    scaled: tuple[ScaledResult, ...]


def identifier(text: str, fallback: str) -> str:
    """`text` as a name that assembly, PTX and C all allow."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII).strip("_")[:200]
    return name if name[:1].isalpha() else fallback


def unused_name(base: str, taken: Container[str | None]) -> str:
    """`base`, or else the first of `base_2`, `base_3` and so on that is not taken."""
    names = itertools.chain([base], (f"{base}_{count}" for count in itertools.count(2)))
    return next(name for name in names if name not in taken)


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
    function: Callable[..., Any], names: Sequence[str], examples: Sequence[Argument]
) -> Traced | attended.AttentionCall:
    arrays = [part for parts in examples for part in parts.values() if isinstance(part, Array)]
    has_doubles = any(part.view.dtype is f64 and part.view.shape for part in arrays)
    tracer = TraceState(names, f64 if has_doubles else f32)
    values = [parameter(index, parts, tracer) for index, parts in enumerate(examples)]
    with refusing_at(function):
        returned = function(*values)
        return (attended.finished if tracer.attention else _finished)(returned, tracer)


@contextlib.contextmanager
def refusing_at(function: Callable[..., Any]) -> Iterator[None]:
    """Puts the place in the user's function before each refusal."""
    try:
        yield
    except LocatedError as error:
        raise Error(*error.args) from None
    except Error as error:
        error.args = (f"{_place(function, error)}{error}",)
        raise
    except TypeError as error:
        if re.search("torch.dtype, not DType|=DType", str(error)):
            way = "name the type itself, as in torch.bfloat16, or use .to(x.dtype)"
            raise Error(f"{_place(function, error)}x.dtype is no torch.dtype; {way}") from error
        if not re.search("'(Value|Size|module)'|not (Value|Size)", str(error)):
            raise
        reason = str(error).splitlines()[0]
        raise Error(f"{_place(function, error)}{reason}; use rr's functions in a kernel") from error


def parameter(index: int, parts: Argument, tracer: TraceState) -> Value | None:
    if not parts:
        return None
    data = parts["data"]
    if not isinstance(data, Array):
        return Value(numbers.parameter(tracer, index, data))
    if parts.keys() & {"scales", "global_scale"}:
        tracer.with_scales.add(index)
    if len(parts) > 1 or data.blocking:
        known = [part.k_dim for part in parts.values() if isinstance(part, Array)]
        tracer.k_dims[index] = next((dim for dim in known if dim is not None), None)
    shape, dtype = data.view.shape, data.view.dtype
    tracer.shapes[index] = shape
    tracer.slice_steps |= {(index, dim): step for dim, step in enumerate(_slice_steps(parts))}
    leaf = node.node("argument", dtype, (), (Placement(index, tuple(range(-len(shape), 0))),))
    extents = tuple(Extent(size, frozenset({(index, dim)})) for dim, size in enumerate(shape))
    return Value(Term(leaf, dtype, extents, tracer, known_to_numpy(dtype)))


def _slice_steps(parts: Argument) -> list[int | None]:
    """For each dimension, what a slice must start at a multiple of. Packed ones take none."""
    view = parts["data"].view
    steps: list[int | None] = [
        None if view.dtype.bits < 8 and stride == 1 else 1 for stride in view.strides
    ]
    arrays = [part for part in parts.values() if isinstance(part, Array)]
    for k_dim in {part.k_dim for part in arrays if part.k_dim is not None}:
        row_dim = -2 if k_dim == len(steps) - 1 else -1
        blocks = [part.blocking.rows for part in arrays if part.blocking]
        if len(steps) > 1:
            varying = [part for part in arrays if part.shares and part.view.shape[row_dim] > 1]
            blocks += [share for part in varying if (share := part.shares[row_dim] or 1) > 1]
        if blocks:
            steps[row_dim] = math.lcm(*blocks)
        steps[k_dim] = None
    return steps


def _finished(returned: Any, tracer: TraceState) -> Traced:
    several = isinstance(returned, tuple | list)
    values = tuple(returned) if several else (returned,)
    if not values or not all(isinstance(x, Value) and x._held.tracer is tracer for x in values):
        raise Error("the function must return values that it computes from its arguments")
    terms, scaled = list[Term](), dict[ScaledResult, str]()
    for value in values:
        if isinstance(value, Quantized):
            form = ScaledResult(len(terms), value.dtype.name, value._depth, value._transposed)
            scaled[form] = value._line
        terms += [value._codes, value._scales] if isinstance(value, Quantized) else [value._term]
    storable = [guard for term in terms for guard in _storable(term)]
    terms = [operations.cast(term, term.dtype) for term in terms]
    parts = [slices.split(term, range(-len(term.extents), 0)) for term in terms]
    frame = Frame([part.term for own in parts for part in own])
    pieces = [Piece(result, part.cuts) for result, own in enumerate(parts) for part in own]
    for form, line in scaled.items():
        own = (
            x for x, piece in zip(frame.outputs, pieces, strict=True) if piece.result == form.codes
        )
        if any(output.dims[-1] != output.shape[-1] for output in own):
            raise LocatedError(
                f"{line}: this is quantized along another axis than the kernel's reductions run "
                "along; return it, and call rr.quantize on that"
            )
    guards = [Guard(*each) for each in tracer.guards.items()] + storable
    nodes = node.in_order(output.value for output in frame.outputs)
    guards += [guard for each in nodes if each.op == "number" for guard in each.source.guards]
    return Traced(frame, pieces, several, list(dict.fromkeys(guards)), tuple(scaled))


def _storable(term: Term) -> Iterator[Guard]:
    """As NumPy does, refuses `x + 300` as a u8 result."""
    for scalar, line in term.if_stored:
        if isinstance(scalar, Term):
            yield numbers.fits(scalar, term.dtype, line)
        elif not operations.fits(scalar, term.dtype):
            way = "convert the other operand with .astype"
            raise LocatedError(f"{line}: {scalar} does not fit {term.dtype}; {way}")


def _place(function: Callable[..., Any], error: Exception) -> str:
    """The user's line that raised `error`, else the first line of the user's function."""
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    code = getattr(function, "__code__", None)
    if not line and code and not str(function.__module__).startswith("rocroller."):
        line = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return line and f"{line}: "
