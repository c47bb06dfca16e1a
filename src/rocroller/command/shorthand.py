"""Short ways to write primitives, for the recipes of `expand`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from rocroller.command import node
from rocroller.command.node import Node
from rocroller.dtypes import f32

# Floats of this size are 1 apart. A sum with it rounds to a whole number, which is its low bits.
ROUNDER = 1.5 * 2.0**23


def op(name: str, *args: Node | float) -> Node:
    """A primitive. Python numbers take the type of the nodes beside them."""
    return node.apply(name, *_nodes(args))


add, sub, mul, fma = (partial(op, name) for name in ("add", "sub", "mul", "fma"))


def choose(test: Node, a: Node | float, b: Node | float) -> Node:
    return node.select(test, *_nodes((a, b)))


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = node.constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def reciprocal(x: Node) -> Node:
    return op("rcp", x) if x.dtype is f32 else op("div", 1, x)


def is_below(x: Node, limit: float) -> Node:
    """Whether its magnitude is. A NaN's is not."""
    return op("lt", op("abs", x), limit)


def known(x: Node) -> float | None:
    """Its value, if it is a constant."""
    if x.op != "constant":
        return None
    return float(np.array(x.source, f"u{x.dtype.numpy.itemsize}").view(x.dtype.numpy))


def _nodes(args: Sequence[Node | float]) -> list[Node]:
    dtype = next(arg.dtype for arg in args if isinstance(arg, Node))
    return [arg if isinstance(arg, Node) else node.constant(arg, dtype) for arg in args]
