"""A Program as a graph: its steps in order, beside the places that its data passes through.

A step's node is named by its `id`, so it is the same node after every pass. Each node and edge has
a line of its own, and no line has a `;`, which the assembler would take for a comment.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from rocroller.amd.steps import Step, Steps

# Where each kind of step takes data from, and where it puts it.
_MOVES = {
    "fetch": ("{} in memory", "{} in registers"),
    "stage": ("{} in registers", "{} in LDS"),
    "copy": ("{} in memory", "{} in LDS"),
    "read": ("{} in LDS", "fragments of {}"),
    "load": ("{} in memory", "fragments of {}"),
    "multiply": ("fragments of {}", "accumulators"),
    "store": ("accumulators", "outputs"),
}


def to_dot(program: Steps, title: str, link_data: bool = False) -> str:
    """`link_data` joins each step to the places that it reads and writes."""
    moves = list(_moves(program))
    lines = [
        f'graph [label={_quoted(title)}, labelloc=t, fontname="Helvetica", ranksep=0.22]',
        'node [shape=box, fontname="Helvetica", fontsize=11, height=0.3]',
        "edge [arrowsize=0.6]",
        *_cluster("CF", "steps", _steps(program.ops)),
        *_cluster("Data", "data", _places(program, moves)),
    ]
    if link_data:
        links = [pair for op, source, end in moves for pair in ((source, op.id), (op.id, end))]
        style = "style=dotted, constraint=false"
        lines += [_edge(*link, style) for link in dict.fromkeys(links)]
    return "\n".join(["digraph {", *lines, "}"]) + "\n"


def to_data(program: Steps) -> dict[str, Any]:
    """The same graph as plain data."""

    def step(op: Step) -> dict[str, Any]:
        body = {"body": [step(inner) for inner in op.body]} if op.body else {}
        return {"id": op.id, "step": str(op), **body}

    lds = {stream: list(offsets) for stream, offsets in program.lds.items()}
    return {"steps": [step(op) for op in program.ops], "lds": lds, "lds_bytes": program.lds_bytes}


def _moves(program: Steps) -> Iterator[tuple[Step, str, str]]:
    ops = [op for _, op in program.walk()]
    streams = sorted({op.stream for op in ops} - {""})
    for op in ops:
        if op.kind in _MOVES:
            source, end = _MOVES[op.kind]
            for stream in [op.stream] if op.stream else streams:
                yield op, source.format(stream), end.format(stream)


def _places(program: Steps, moves: list[tuple[Step, str, str]]) -> Iterator[str]:
    edges = dict.fromkeys((source, end) for _, source, end in moves)
    offsets = {f"{name} in LDS": at for name, at in program.lds.items()}
    for place in dict.fromkeys(itertools.chain(*edges)):
        where = f" at {', '.join(map(str, offsets[place]))}" if place in offsets else ""
        yield f"{_quoted(place)} [label={_quoted(place + where)}, shape=ellipse]"
    yield from itertools.starmap(_edge, edges)


def _steps(ops: tuple[Step, ...]) -> Iterator[str]:
    for op in ops:
        node = f"{_quoted(op.id)} [label={_quoted(str(op))}]"
        if op.body:
            entry = _edge(op.id, op.body[0].id)
            yield from _cluster(f"_{op.id}", "", iter([node, *_steps(op.body), entry]))
        else:
            yield node
        if op.kind == "loop":
            yield _edge(_last(op).id, op.id, "style=dashed, constraint=false")
    for earlier, later in itertools.pairwise(ops):
        yield _edge(_last(earlier).id, later.id)


def _last(op: Step) -> Step:
    return _last(op.body[-1]) if op.body else op


def _cluster(name: str, label: str, lines: Iterator[str]) -> list[str]:
    return [
        f"subgraph cluster{name} {{",
        f"graph [label={_quoted(label)}, color=gray]",
        *lines,
        "}",
    ]


def _edge(source: str, end: str, style: str = "") -> str:
    return f"{_quoted(source)} -> {_quoted(end)}" + (f" [{style}]" if style else "")


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
