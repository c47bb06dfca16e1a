"""A score function, rewritten to cost less for each score.

A score goes into an exponential, so only its absolute error counts. That allows a shorter tanh
under a soft cap, and lets factors that a whole row shares be multiplied together first.
"""

from __future__ import annotations

import math

from rocroller.command import Node, node
from rocroller.command.attention import SCORE, position
from rocroller.command.shorthand import add, fma, known, mul, op

_LARGEST_CAP = 128  # under which the short tanh moves a score by less than 2^-14
_SAFE_FACTORS = 2.0**-20, 2.0**20  # constants whose product with a scale stays a normal float


def cheapened(score: Node, scale: Node) -> Node:
    """The same, with SCORE standing for the product of query and key before its `scale`."""

    def scaled(old: Node, args: tuple[Node, ...]) -> Node:
        if old is SCORE:
            return mul(SCORE, scale)
        return _gathered(node.node(old.op, old.dtype, args, old.source))

    return node.rebuild([_with_short_caps(score)], scaled)[0]


def is_capped(score: Node) -> bool:
    """Whether it is a small constant times a tanh."""
    return _cap_and_argument(score) is not None


def _with_short_caps(score: Node) -> Node:
    """Only where nothing that follows would enlarge the error."""
    if found := _cap_and_argument(score):
        cap, x = found
        return fma(op("rcp", add(op("exp2", mul(x, 2 * math.log2(math.e))), 1)), -2 * cap, cap)
    if score.op not in ("add", "sub", "select"):
        return score
    return node.node(score.op, score.dtype, tuple(map(_with_short_caps, score.args)))


def _cap_and_argument(score: Node) -> tuple[float, Node] | None:
    for factor, tanh in (score.args, score.args[::-1]) if score.op == "mul" else ():
        cap = known(factor)
        if tanh.op == "tanh" and cap is not None and abs(cap) <= _LARGEST_CAP:
            return cap, tanh.args[0]
    return None


def _gathered(value: Node) -> Node:
    """(x * shared) * constant, or over a constant, as x * (shared * constant)."""
    if value.op not in ("mul", "div") or value.dtype is not SCORE.dtype:
        return value
    for product, constant in (value.args, value.args[::-1])[: 2 if value.op == "mul" else 1]:
        factor = known(constant) or 0
        if product.op == "mul" and _SAFE_FACTORS[0] <= abs(factor) <= _SAFE_FACTORS[1]:
            x, shared = product.args
            if {SCORE, position("j")}.isdisjoint(node.in_order([shared])):
                return mul(x, mul(shared, factor if value.op == "mul" else 1 / factor))
    return value
