"""`rr.grouped_matmul` while tracing.

It is a `matmul` with one argument, a `groups` node. That has the offsets and, if x is gathered, the
rows to take. Its source is the Extent of the product's rows.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rocroller.api.language import operations, product
from rocroller.api.language.terms import GROUP, SOURCE_ROW, Extent, Term, tracer_of
from rocroller.command import Node, node
from rocroller.command.groups import INDEX_TYPES
from rocroller.command.tensor import TABLE
from rocroller.errors import Error

_AXES = {
    "x": ("rows", "K"),
    "w": ("groups", "K", "N"),
    "offsets": ("groups",),
    "bias": ("groups", "N"),
}


def grouped_product(x: Any, w: Any, offsets: Any, bias: Any = None) -> Term:
    given = {"x": x, "w": w, "offsets": offsets} | ({} if bias is None else {"bias": bias})
    for name, term in given.items():
        _check_operand(name, term)
    tracer_of(given.values())
    if offsets.dtype not in INDEX_TYPES:
        raise Error(f"offsets must be int32 or int64, not {offsets.dtype}; convert them")
    if x.shape[1] != w.shape[1]:
        raise Error(f"cannot multiply {x.shape} by {w.shape}: their K differs; is a .mT missing?")
    if not w.shape[0]:
        raise Error("w has no matrix; give at least one group")
    ends = _for_each_group(offsets, "offsets", w)
    rows, operand = _gathered_rows(x)
    result = product.matmul(operand, _for_each_group(w, "w", w))
    groups = node.node("groups", ends.dtype, (ends.node, *rows), x.extents[0])
    grouped = node.node("matmul", result.node.dtype, (groups,), result.node.source)
    result = replace(result, node=grouped)
    return result if bias is None else _with_bias(result, _for_each_group(bias, "bias", w))


def _check_operand(name: str, term: Any) -> None:
    wanted = f"{name} must be an array [{', '.join(_AXES[name])}]"
    if not isinstance(term, Term):
        raise Error(f"{wanted} that is an argument of the kernel, not {type(term).__name__}")
    if len(term.extents) != len(_AXES[name]):
        raise Error(f"{wanted}, not of shape {term.shape}; reshape it before the call")
    if term.node.op != "argument" and (name, term.node.op) != ("x", "gather"):
        gathered = ", or its rows x[ids]" if name == "x" else ""
        raise Error(
            f"{name} of a grouped product must be an argument, a slice or a transpose of one"
            f"{gathered}; compute this one in a kernel of its own"
        )


def _for_each_group(term: Term, name: str, w: Term) -> Term:
    """Without its first dimension, which each row then takes its own group's part of."""
    count, matrices = term.extents[0], w.extents[0]
    if count.example != matrices.example:
        way = "give each group's end, with no leading 0" if name == "offsets" else "give one each"
        raise Error(f"{name} is for {count.example} groups, and w has {matrices.example}; {way}")
    if count.is_added:
        raise Error(f"{name} has one group by a subscript; take that subscript before the call")
    return replace(term.moved({-len(term.extents): GROUP}), extents=term.extents[1:])


def _gathered_rows(x: Term) -> tuple[tuple[Node, ...], Term]:
    """The positions, if it is a gather; and the argument that it reads."""
    if x.node.op == "argument":
        return (), x
    (placement,), leaves = x.node.source, node.in_order(x.node.args)
    if any(each.op in ("gather", "concatenate", "random") for each in leaves):
        raise Error("the rows to gather must come from arguments by arithmetic; pass them in")
    placed = [each.source[0] for each in leaves if each.op in ("argument", "position")]
    if -2 in placement.places or any(-1 in each.places for each in placed):
        raise Error("a grouped product gathers only whole rows, as x[ids]; gather before the call")
    operand = node.node("argument", x.node.dtype, (), (placement.moved({TABLE: SOURCE_ROW}),))
    return x.node.args, replace(x, node=operand)


def _with_bias(result: Term, bias: Term) -> Term:
    if bias.shape != result.shape[1:]:
        raise Error(f"bias has {bias.shape[0]} columns, and w has {result.shape[1]}; give one each")
    if result.dtype.kind == "float":  # whose type a wider bias leaves as it is
        wide = operations.as_node(bias, result.dtype.wide)
        bias = replace(result, node=wide, extents=(Extent(1), *bias.extents))
    return operations.apply("add", result, bias)
