"""A loop's steps as a graph: in their order, beside the places that their data passes through.

A step's node is named by its `id`, so it is the same node after every pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from rocroller import dot_text
from rocroller.amd.steps import Action, Step, Steps

# Where each action takes data from, and where it puts it.
_MOVES = {
    Action.GLOBAL_LOAD: ("{} in memory", "{} in registers"),
    Action.LDS_WRITE: ("{} in registers", "{} in LDS"),
    Action.LOAD_TO_LDS: ("{} in memory", "{} in LDS"),
    Action.LDS_READ: ("{} in LDS", "fragments of {}"),
    Action.LOAD_FRAGMENTS: ("{} in memory", "fragments of {}"),
    Action.MULTIPLY: ("fragments of {}", "accumulators"),
    Action.STORE: ("accumulators", "outputs"),
}


def to_dot(steps: Steps, title: str, link_data: bool = False) -> str:
    """`link_data` joins each step to the places that it reads and writes."""
    moves = list(_moves(steps))
    lines = dot_text.cluster("CF", "steps", _in_order(steps))
    lines += dot_text.cluster("Data", "data", _places(steps, moves))
    if link_data:
        links = [
            pair for step, source, end in moves for pair in ((source, step.id), (step.id, end))
        ]
        style = "style=dotted, constraint=false"
        lines += [dot_text.edge(*link, style) for link in dict.fromkeys(links)]
    return dot_text.digraph(title, lines)


def to_data(steps: Steps) -> dict[str, Any]:
    """The same graph as plain data."""
    sections = {
        title: [{"id": step.id, "step": str(step)} for step in its]
        for title, its in steps.sections().items()
    }
    lds = {operand: list(offsets) for operand, offsets in steps.lds.items()}
    return {"steps": sections, "lds": lds, "lds_bytes": steps.lds_bytes}


def _all(steps: Steps) -> list[Step]:
    return [step for section in steps.sections().values() for step in section]


def _moves(steps: Steps) -> Iterator[tuple[Step, str, str]]:
    operands = sorted({step.operand for step in steps.loop} - {""})
    for step in _all(steps):
        if step.action in _MOVES:
            source, end = _MOVES[step.action]
            for operand in [step.operand] if step.operand else operands:
                yield step, source.format(operand), end.format(operand)


def _places(steps: Steps, moves: list[tuple[Step, str, str]]) -> Iterator[str]:
    edges = dict.fromkeys((source, end) for _, source, end in moves)
    offsets = {f"{name} in LDS": at for name, at in steps.lds.items()}
    for place in dict.fromkeys(itertools.chain(*edges)):
        where = f" at {', '.join(map(str, offsets[place]))}" if place in offsets else ""
        yield dot_text.box(place, place + where, "shape=ellipse")
    yield from itertools.starmap(dot_text.edge, edges)


def _in_order(steps: Steps) -> Iterator[str]:
    for title, section in steps.sections().items():
        boxes = (dot_text.box(step.id, str(step)) for step in section)
        yield from dot_text.cluster(f"_{title.replace(' ', '_')}", title, boxes)
    for earlier, later in itertools.pairwise(_all(steps)):
        yield dot_text.edge(earlier.id, later.id)
    yield dot_text.edge(steps.loop[-1].id, steps.loop[0].id, "style=dashed, constraint=false")
