"""What a layer of experts makes of its gate and up values: a graph over those two."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from rocroller.api import closures, forms, linear
from rocroller.api.experts.gating import gating_of
from rocroller.api.language import operations
from rocroller.api.language.terms import Term, TraceState, broadcast
from rocroller.api.language.value import Value
from rocroller.command import Node, node
from rocroller.dtypes import f32
from rocroller.errors import Error

# The arguments of the first product. The numbers that a function reads follow them.
OPERANDS = ("x", "sources", "ends", "w_in", "w_up", "bias_in", "bias_up")
_GATE, _UP = node.node("gate", f32), node.node("up", f32)

Activation: TypeAlias = str | closures.Closures  # the former is the text of a Gating


def name_of(activation: Any) -> str:
    name = activation.strip().lower()
    if name not in linear.ACTIVATIONS:
        raise Error(
            f"activation cannot be {activation!r:.40}; give one of {', '.join(linear.ACTIVATIONS)}"
            ", or a function of (gate, up)"
        )
    return name


def opened(activation: Any) -> tuple[Activation, tuple[Any, ...]]:
    """Equal for all that compute the same, and the numbers that it now reads."""
    if isinstance(activation, str):
        return activation, ()
    if not callable(activation):
        _check("activation", activation)
    return closures.opened(_ROLES, activation)


def numbers_of(activation: Activation) -> tuple[str, ...]:
    """The names of those that it reads."""
    return () if isinstance(activation, str) else activation.names[len(OPERANDS) :]


def applied(activation: Activation, gate: Value, up: Value) -> Value:
    if isinstance(activation, str):
        return gating_of(activation)(gate, up)
    (graph,), leaves = activation.graphs, {_GATE: gate._term.node, _UP: up._term.node}
    assert graph

    def substituted(each: Node, args: tuple[Node, ...]) -> Node:
        return leaves.get(each) or node.node(each.op, each.dtype, args, each.source)

    extents = broadcast(gate._term.extents, up._term.extents)
    return Value(replace(gate._term, node=node.rebuild([graph], substituted)[0], extents=extents))


def _check(role: str, function: Any) -> None:
    if not _needs_two(function.forward if forms.is_module(function) else function):
        raise Error(
            f"{role} must be a name such as 'silu', or a function of (gate, up) such as "
            "lambda gate, up: rr.silu(gate) * up"
        )


def _needs_two(function: Any) -> bool:
    """One that can do without a second, as `rr.leaky_relu`, would take up for its option."""
    try:
        signature = inspect.signature(function)
        given = signature.bind("gate", "up").arguments
    except (TypeError, ValueError):  # the latter for a built-in, which a lambda can call
        return False
    return all(signature.parameters[name].default is inspect.Parameter.empty for name in given)


def _graph_of(role: str, function: Callable[..., Any], tracer: TraceState) -> Node:
    result = function(*(Value(Term(leaf, f32, (), tracer, f32.numpy)) for leaf in (_GATE, _UP)))
    if not isinstance(result, Value) or result._held.tracer is not tracer:
        raise Error(f"{role} must return one value that it computes, not {result!r:.40}")
    graph = operations.as_node(result._term, f32)
    nodes = node.in_order([graph])
    if result.ndim or any(each.op in ("argument", "gather", "matmul", "random") for each in nodes):
        raise Error(
            f"{role} works on one element of gate and up, with numbers; for arrays or random "
            "numbers, write the layer with rr.grouped_matmul"
        )
    if _GATE not in nodes and _UP not in nodes:
        raise Error(f"{role} uses neither gate nor up; compute its result from them")
    return graph


_ROLES = closures.Roles(("activation",), OPERANDS, _check, _graph_of)
