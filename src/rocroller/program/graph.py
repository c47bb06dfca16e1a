"""A Program as a graph of its values and stores, in DOT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocroller import dot_text
from rocroller.command import Node
from rocroller.command.node import in_order
from rocroller.program.ir import Loop, Program, Store, roots_of
from rocroller.program.listing import Listing, is_inline
from rocroller.program.values import Carried


def to_dot(program: Program) -> str:
    graph = _Graph(program)
    return dot_text.digraph(f"program: {graph.names.items()}", [*graph.boxes(), *graph.edges])


class _Graph:
    """A box for each value, in the cluster of the first loop that computes it, if any."""

    def __init__(self, program: Program) -> None:
        self._program, self.names = program, Listing(program)
        self._drawn: set[Node] = set()
        self.edges: list[str] = []

    def boxes(self) -> Iterator[str]:
        for number, statement in enumerate(self._program.statements):
            if isinstance(statement, Loop):
                yield from self._values([*statement.init, *statement.invariants])
                title = self.names.loop(statement)
                yield from dot_text.cluster(f"_loop{number}", title, self._loop(statement))
            else:
                yield from self._stores([statement])

    def _loop(self, loop: Loop) -> Iterator[str]:
        for state, init in zip(loop.state, loop.init, strict=True):
            yield dot_text.box(self.names.name(state), self.names.typed(state), "shape=ellipse")
            self._join([init], self.names.name(state))
        for trip in loop.trips:
            yield from self._values(trip.next)
            yield from self._stores(trip.stores)
            for state, value in zip(loop.state, trip.next, strict=True):
                self._join([value], self.names.name(state), "style=dashed, constraint=false")

    def _stores(self, stores: Sequence[Store]) -> Iterator[str]:
        for store in stores:
            yield from self._values(roots_of([store]))
            yield dot_text.box(text := self.names.store(store), text, "style=bold")
            self._join(roots_of([store]), text)

    def _values(self, roots: Sequence[Node]) -> Iterator[str]:
        for node in in_order(roots):
            if node not in self._drawn and not is_inline(node):
                self._drawn.add(node)
                yield dot_text.box(self.names.name(node), self.names.value(node))
                self._join(node.args, self.names.name(node))

    def _join(self, sources: Sequence[Node], end: str, style: str = "") -> None:
        for source in dict.fromkeys(sources):
            if isinstance(source.source, Carried) or not is_inline(source):
                self.edges.append(dot_text.edge(self.names.name(source), end, style))
