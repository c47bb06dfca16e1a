"""Mask and score functions that are given outside a trace, and so read real arrays and numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocroller.api.attention import functions
from rocroller.api.attention.stand_ins import Reader
from rocroller.api.attention.traced import Operands
from rocroller.api.language import tracing
from rocroller.api.language.terms import Term, TraceState
from rocroller.api.language.value import Value
from rocroller.api.source import FunctionSource, listed
from rocroller.api.specs import is_number
from rocroller.command import Node, node
from rocroller.dtypes import f32
from rocroller.errors import Error
from rocroller.runtime import formulas

_MAX_KINDS, _MAX_RECENT = 1024, 128
_known: dict[Any, tuple[Closures, ...]] = {}  # by the functions' code, the newest first


@dataclass(frozen=True, eq=False)
class Closures:
    """The graphs of a mask and a score function. Their arguments follow the Operands.

    Attributes:
        names: Of the Operands and those arguments.
        read: Gives the arguments of two functions that have the same graphs, and else None.
    """

    graphs: tuple[Node | None, ...]
    names: tuple[str, ...]
    read: Callable[[Any, Any], tuple[Any, ...] | None]

    def functions(self, tracer: TraceState) -> list[Any]:
        return [x and functools.partial(_as_value, x, tracer) for x in self.graphs]


def opened(mask: Any, score: Any) -> tuple[Closures, tuple[Any, ...]]:
    """The functions' graphs, and the arrays and numbers that they now read."""
    key = getattr(mask, "__code__", type(mask)), getattr(score, "__code__", type(score))
    for each in (recent := _known.get(key, ())):
        try:
            if (arguments := each.read(mask, score)) is not None:
                return each, arguments
        except (AttributeError, LookupError, TypeError, ValueError, Error):  # what it read is gone
            continue
    new, arguments = _traced(mask, score)
    if len(_known) >= _MAX_KINDS:
        _known.clear()
    _known[key] = (new, *recent)[:_MAX_RECENT]
    return new, arguments


def _traced(mask: Any, score: Any) -> tuple[Closures, tuple[Any, ...]]:
    source, names = FunctionSource("mask, score"), list(Operands._fields)
    tracer = TraceState(names, f32)
    reader, graphs = Reader(source, tracer, names), list[Node | None]()
    for role, function in (("mask", mask), ("score", score)):
        stand_in = reader.opened(function, role, role)
        if function is None:
            graphs.append(None)
            continue
        functions.check(role, function)
        with tracing.refusing_at(function):
            graphs.append(functions.graph_of(role, stand_in, tracer))
    nodes = node.in_order(filter(None, graphs))
    placements = [each.source[0] for each in nodes if each.op in ("argument", "element")]
    for index in sorted({each.parameter for each in placements if any(each.cuts)}):
        reader.fixed(reader.arguments[index]["data"].view.shape, f"{reader.variables[index]}.shape")
    if tracer.guards:  # Python has asked for the value of a number or a size
        tests = node.in_order(tracer.guards)
        holds = functools.partial(_all_hold, tests, tuple(tracer.guards))
        values = (
            f"{source.constant(leaf)}: {reader.variables[leaf.source[0]]}"
            + (f".shape[{leaf.source[1]}]" if leaf.op == "size" else "")
            for leaf in formulas.inputs(tests)
        )
        source.require(f"{source.constant(holds)}({{{listed(values)}}})")
    read = source.returning(f"({listed(reader.variables.values())})")
    found = [parts["data"] for parts in reader.arguments.values()]
    arguments = tuple(x if is_number(x) else x.array for x in found)
    return Closures(tuple(graphs), tuple(names), read), arguments


def _all_hold(nodes: list[Node], tests: tuple[Node, ...], inputs: dict[Node, Any]) -> bool:
    values = formulas.evaluate(nodes, lambda leaf: formulas.as_python(inputs[leaf]))
    return all(values[test] for test in tests)


def _as_value(graph: Node, tracer: TraceState, *positions: Value) -> Value:
    return Value(Term(graph, graph.dtype, (), tracer, graph.dtype.numpy))
