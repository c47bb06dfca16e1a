"""Functions that are given to a call outside a trace, and so read real arrays and numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rocroller.api.language import tracing
from rocroller.api.language.terms import TraceState
from rocroller.api.source import FunctionSource, listed
from rocroller.api.specs import is_number
from rocroller.api.stand_ins import Reader
from rocroller.command import Node, node
from rocroller.dtypes import f32
from rocroller.errors import Error
from rocroller.runtime import formulas

_MAX_KINDS, _MAX_RECENT = 1024, 128
_known: dict[Any, tuple[Closures, ...]] = {}  # by the functions' code, the newest first


@dataclass(frozen=True, eq=False)
class Roles:
    """The functions that one family of calls takes.

    Attributes:
        operands: The names of the kernel's other arguments.
        check: Refuses what is no function for a role.
        graph_of: Runs a role's function on stand-ins for its parameters.
    """

    names: tuple[str, ...]
    operands: tuple[str, ...]
    check: Callable[[str, Any], None]
    graph_of: Callable[[str, Callable[..., Any], TraceState], Node]


@dataclass(frozen=True, eq=False)
class Closures:
    """The graph of each role's function. The arguments that they read follow the operands.

    Attributes:
        names: Of the operands and those arguments.
        read: Gives the arguments of functions that have the same graphs, and else None.
    """

    graphs: tuple[Node | None, ...]
    names: tuple[str, ...]
    read: Callable[..., tuple[Any, ...] | None]


def opened(roles: Roles, *functions: Any) -> tuple[Closures, tuple[Any, ...]]:
    """The functions' graphs, and the arrays and numbers that they now read."""
    key = (roles, *[getattr(each, "__code__", type(each)) for each in functions])
    for each in (recent := _known.get(key, ())):
        try:
            if (arguments := each.read(*functions)) is not None:
                return each, arguments
        except (AttributeError, LookupError, TypeError, ValueError, Error):  # what it read is gone
            continue
    new, arguments = _traced(roles, functions)
    if len(_known) >= _MAX_KINDS:
        _known.clear()
    _known[key] = (new, *recent)[:_MAX_RECENT]
    return new, arguments


def _traced(roles: Roles, functions: tuple[Any, ...]) -> tuple[Closures, tuple[Any, ...]]:
    source, names = FunctionSource(listed(roles.names)), list(roles.operands)
    tracer = TraceState(names, f32, fixes_numbers=True)
    reader, graphs = Reader(source, tracer, names), list[Node | None]()
    for role, function in zip(roles.names, functions, strict=True):
        stand_in = reader.opened(function, role, role)
        if function is None:
            graphs.append(None)
            continue
        roles.check(role, function)
        with tracing.refusing_at(function):
            graphs.append(roles.graph_of(role, stand_in, tracer))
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
