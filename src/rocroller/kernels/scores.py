"""Attention's functions of positions and scores, as values of a tile.

A score goes into an exponential, so only its absolute error counts. That allows a shorter tanh
under a soft cap, and lets factors that a whole row shares be multiplied together first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rocroller.command import Node, node
from rocroller.command.attention import LARGEST_CAP, SCORE, position, small_cap
from rocroller.command.expand import expand
from rocroller.command.shorthand import add, fma, known, mul, op
from rocroller.dtypes import f32
from rocroller.program import build
from rocroller.program.build import Tile, iota, load
from rocroller.program.values import Span


def value_at(root: Node, positions: dict[str, Any], score: Tile | None = None) -> Tile:
    """`positions` has a Span, a point or a Tile for each axis."""

    def translated(old: Node, args: tuple[Node, ...]) -> Node:
        if old is SCORE and score:
            return score.node
        if old.op == "index":
            at = positions[old.source]
            if isinstance(at, Tile):
                return at.node
            return (iota(at) if isinstance(at, Span) else build.integer(at)).node
        if old.op == "gather":
            return load(build.window(old.source, *_subscripts(args))).node
        return node.node(old.op, old.dtype, args, old.source)

    return Tile(node.rebuild(expand([root]), translated)[0])


def cheapened(score: Node, scale: Node) -> Node:
    """The same, with SCORE standing for the product of query and key before its `scale`."""

    def scaled(old: Node, args: tuple[Node, ...]) -> Node:
        if old is SCORE:
            return mul(SCORE, scale)
        return _gathered(node.node(old.op, old.dtype, args, old.source))

    return node.rebuild([_with_short_caps(score)], scaled)[0]


def is_capped(score: Node) -> bool:
    """Whether it is a small number times a tanh."""
    return _cap_and_argument(score) is not None


def _subscripts(positions: Sequence[Node]) -> list[Any]:
    """Spans and points where that is what they are, since those need no address for each lane."""
    found: list[Any] = []
    for each in positions:
        is_plain = each.op == "integer" or (each.op == "iota" and each.source not in found)
        found.append(each.source if is_plain else each)
    return found


def _with_short_caps(score: Node) -> Node:
    """That moves a score by under 2^-14, so it is done only where nothing enlarges the error."""
    if found := _cap_and_argument(score):
        cap, x = found
        return fma(op("rcp", add(op("exp2", mul(x, 2 * math.log2(math.e))), 1)), mul(cap, -2), cap)
    if score.op not in ("add", "sub", "select"):
        return score
    return node.node(score.op, score.dtype, tuple(map(_with_short_caps, score.args)))


def _cap_and_argument(score: Node) -> tuple[Node, Node] | None:
    for cap, tanh in (score.args, score.args[::-1]) if score.op == "mul" else ():
        if tanh.op == "tanh" and _is_small(cap):
            return cap, tanh.args[0]
    return None


def _is_small(cap: Node) -> bool:
    if (value := known(cap)) is not None:
        return abs(value) <= LARGEST_CAP
    return any(cap is small_cap(x) for inner in cap.args for x in inner.args if x.dtype is f32)


def _gathered(value: Node) -> Node:
    """(x * a) * b as x * (a * b), where a and b are the same for all of a row's scores."""
    for product, b in (value.args, value.args[::-1]) if value.op == "mul" else ():
        if product.op == "mul" and value.dtype is f32 and _are_shared(product.args[1], b):
            return mul(product.args[0], mul(product.args[1], b))
    return value


def _are_shared(*factors: Node) -> bool:
    return {SCORE, position("j")}.isdisjoint(node.in_order(factors))
