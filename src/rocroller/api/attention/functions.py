"""Running a mask function or a score function on traced positions, to get its graph."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rocroller.api.language import operations
from rocroller.api.language.terms import Term, TraceState
from rocroller.api.language.value import Value
from rocroller.api.specs import is_number
from rocroller.command import Node, node
from rocroller.command.attention import SCORE, position
from rocroller.dtypes import bool_, f32, i32
from rocroller.errors import Error
from rocroller.runtime.formulas import formula, literal

_PARAMETERS = {"mask": "bhij", "score": "sbhij"}
_SAFE_DIVISORS = 1e-30, 1e30


def graph_of(role: str, function: Callable[..., Any], tracer: TraceState) -> Node:
    """The bool of a "mask" function, or the f32 of a "score" function."""
    # NumPy's own positions would be int64. As int32 they would be added to a score in f64.
    terms = {axis: Term(position(axis), i32, (), tracer, np.dtype("i8")) for axis in "bhij"}
    terms["s"] = Term(SCORE, f32, (), tracer, np.dtype("f4"))
    with _for_scores(tracer):
        result = function(*(Value(terms[name]) for name in _PARAMETERS[role]))
    if isinstance(result, Value) and result._held.tracer is tracer and not result.ndim:
        result = result._term
    elif not is_number(result):
        shown = repr(result) if isinstance(result, Value) else f"a {type(result).__name__}"
        raise Error(f"{role} must return one value that it computes, not {shown}")
    is_bool = (
        result.dtype is bool_ if isinstance(result, Term) else np.asarray(result).dtype == bool
    )
    if is_bool != (role == "mask"):
        raise Error("mask must return a bool, and score a number; are they swapped?")
    graph = node.rebuild([operations.as_node(result, bool_ if is_bool else f32)], _cheaper)[0]
    return graph if is_bool else _as_score(graph)


def check(role: str, function: Any) -> None:
    names = _PARAMETERS[role]
    try:
        inspect.signature(function).bind(*names)
    except (TypeError, ValueError):  # the latter for a built-in
        kinds = "an array or a function" if role == "mask" else "a function"
        raise Error(f"{role} must be {kinds} of ({', '.join(names)})") from None


@contextmanager
def _for_scores(tracer: TraceState) -> Iterator[None]:
    tracer.for_scores = tracer.fixes_numbers = True
    try:
        yield
    finally:
        tracer.for_scores = tracer.fixes_numbers = False


def _as_score(graph: Node) -> Node:
    """A kernel starts a function's loads before it has the scores, and always computes those."""
    nodes = node.in_order([graph])
    if SCORE in node.in_order(x for each in nodes if each.op == "element" for x in each.args):
        raise Error("a subscript cannot depend on s; use b, h, i and j, or choose with rr.where")
    if SCORE in nodes:
        return graph
    never = node.apply("lt", position("j"), node.constant(0, i32))
    return node.select(never, SCORE, graph)


def _cheaper(each: Node, args: tuple[Node, ...]) -> Node:
    """A score is divided by multiplying it, which costs an ulp and saves most of a soft cap."""
    if (each.op, each.dtype) == ("div", f32) and SCORE in node.in_order(args[:1]):
        if args[1].op == "number":
            passed = args[1].source
            inverse = passed._replace(formula=formula("div", literal(1), passed.formula))
            return node.apply("mul", args[0], node.node("number", f32, (), inverse))
        if args[1].op == "constant":
            divisor = float(np.uint32(args[1].source).view(np.float32))
            if _SAFE_DIVISORS[0] < math.fabs(divisor) < _SAFE_DIVISORS[1]:
                return node.apply("mul", args[0], node.constant(1 / divisor, f32))
    return node.node(each.op, each.dtype, args, each.source)
