"""Whole values in a thread's registers. Each list of elements is in the order of `places_of`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rocroller.command import Node
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element, Elements
from rocroller.compute.merge import places_of
from rocroller.compute.streaming import evaluated
from rocroller.program.runs import runs_of
from rocroller.program.values import axes_of


def elements_of(values: Evaluator, root: Node, like: Node) -> list[Element]:
    """All of the thread's elements of a value, over the axes of another."""
    runs = runs_of(values.layout, axes_of(like))
    return [x for _, (some,) in evaluated(values, [root], runs) for x in some]


def define(values: Evaluator, nodes: Sequence[Node], parts: Sequence[Elements]) -> None:
    for node, elements in zip(nodes, parts, strict=True):
        values.define(node, places_of(values.layout, node), elements)


def keep(values: Evaluator, nodes: Iterable[Node]) -> None:
    """Loads or computes each, so that later uses find it."""
    for node in nodes:
        if node.op == "load":
            for run in runs_of(values.layout, axes_of(node)):
                values.load(node, run)
        elif not values.holds(node):
            define(values, [node], [elements_of(values, node, like=node)])
