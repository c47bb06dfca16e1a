"""A Program as text for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rocroller import expr
from rocroller.command import Node
from rocroller.command.node import in_order
from rocroller.command.reference import operate
from rocroller.expr import Int
from rocroller.program.ir import Loop, Program, Store, Trip, roots_of
from rocroller.program.values import (
    GROUP,
    GROUP_END,
    Blocks,
    Carried,
    FromMemory,
    Holder,
    InBlocks,
    Reduction,
    Span,
    Start,
    Through,
    Window,
    axes_of,
)

_CARRIED_NAMES = {"state": "%state{}", "result": "%state{}", "left": "%left{}", "right": "%right{}"}


def listing(program: Program) -> str:
    """A value stands before the first statement that uses it, and in a loop if it depends on it."""
    return "\n".join(Listing(program).lines())


class Listing:
    """Names a Program's values, and spells its parts."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._states = [state.source for loop in program.loops for state in loop.state]
        computed = (node for node in program.nodes if not is_inline(node))
        self._numbers = {node: number for number, node in enumerate(computed)}

    def lines(self) -> Iterator[str]:
        yield self.items()
        shown: set[Node] = set()
        for statement in self._program.statements:
            if isinstance(statement, Loop):
                yield from _indented(self._loop(statement, shown))
            else:
                yield from _indented(self._statements([statement], shown))

    def items(self) -> str:
        tiles = [f"{a} by {extent}" if extent else a for a, extent in self._program.items.items()]
        numbered = [f"{a} below {self._integer(end)}" for a, end in self._program.ends.items()]
        groups = [f"group of {self._program.groups.ends.name}"] if self._program.groups else []
        return f"for each {', '.join([*groups, *(numbered or tiles)]) or 'launch'}:"

    def name(self, node: Node) -> str:
        if node.op == "constant":
            return str(operate(node))
        if node.op == "scalar":
            return str(node.source.name)
        if isinstance(node.source, Carried):
            return _CARRIED_NAMES[node.op].format(self._states.index(node.source))
        return f"%{self._numbers[node]}"

    def value(self, node: Node) -> str:
        """Its definition."""
        operands = [*map(self.name, node.args)]
        if node.op == "load":
            operands[: len(node.source.gathers)] = [self._window(node.source)]
        elif isinstance(node.source, Reduction):
            op, span, block = node.source
            operands = [op, *operands, f"over {span.axis}" + (f" by {block}" if block else "")]
        elif node.op == "dot":
            operands.append(f"over {node.source.axis}")
        elif node.op in ("iota", "integer"):
            operands.append(self._subscript(node.source))
        return f"{self.typed(node)} = {node.op} {', '.join(operands)}"

    def typed(self, node: Node) -> str:
        return f"{self.name(node)}: {node.dtype}[{', '.join(axes_of(node))}]"

    def store(self, store: Store) -> str:
        return f"store {self._window(store.window)} = {self.name(store.value)}"

    def loop(self, loop: Loop) -> str:
        first, stop = self._integer(loop.first), self._integer(loop.span.limit)
        return f"loop {loop.span.axis} from {first} to {stop} by {loop.span.extent}:"

    def _loop(self, loop: Loop, shown: set[Node]) -> Iterator[str]:
        yield from self._values([*loop.init, *loop.invariants], shown)
        for state, init in zip(loop.state, loop.init, strict=True):
            yield f"{self.typed(state)} = {self.name(init)}"
        yield self.loop(loop)
        if loop.edge_trip:
            start = self._integer(loop.plain_from)
            early = f"starts before {start} or " if loop.plain_from != 0 else ""
            yield f"  first, each trip that {early}reaches past {self._integer(loop.plain_until)}:"
            yield from _indented(_indented(self._trip(loop, loop.edge_trip, set(shown))))
        yield from _indented(self._trip(loop, loop.trip, set(shown)))
        if loop.merge:
            yield "merge its parts:"
            yield from _indented(self._trip(loop, Trip(loop.merge, ()), set(shown)))

    def _trip(self, loop: Loop, trip: Trip, shown: set[Node]) -> Iterator[str]:
        yield from self._statements(trip.stores, shown)
        yield from self._values(trip.next, shown)
        if loop.state:
            names = (", ".join(map(self.name, values)) for values in (loop.state, trip.next))
            yield " = ".join(names)

    def _statements(self, stores: Sequence[Store], shown: set[Node]) -> Iterator[str]:
        for store in stores:
            yield from self._values(roots_of([store]), shown)
            yield self.store(store)

    def _values(self, roots: Sequence[Node], shown: set[Node]) -> Iterator[str]:
        for node in in_order(roots):
            if node not in shown and not is_inline(node):
                shown.add(node)
                yield self.value(node)

    def _window(self, window: Window) -> str:
        return f"{window.tensor.name}[{', '.join(map(self._subscript, window.subscripts))}]"

    def _subscript(self, x: Any) -> str:
        if isinstance(x, Blocks):
            return f"{self._subscript(x.span)} // {x.block}"
        if isinstance(x, InBlocks):
            return f"{self._subscript(x.span)} % {x.block}"
        if isinstance(x, Through):
            return self.name(x.positions)
        if isinstance(x, Span):
            return f"{x.axis} at {self._integer(x.start)}" if x.is_moved else x.axis
        return self.name(x) if isinstance(x, Node) else self._integer(x)

    def _integer(self, x: Int) -> str:
        return expr.render(x, self._symbol, "python")

    def _symbol(self, name: Any) -> str:
        if isinstance(name, FromMemory):
            return self._window(name.window)
        if isinstance(name, Holder):
            return f"holder({name.starts.name}, {self._integer(name.number)})"
        if isinstance(name, Start):
            extent = self._program.items.get(name.axis, 0)
            is_numbered = extent == 1 and name.axis in self._program.ends
            is_point = extent is None or is_numbered or name.axis in (GROUP, GROUP_END)
            return name.axis if is_point else f"{name.axis}.start"
        return f"size({name})"


def is_inline(node: Node) -> bool:
    """Whether it is spelled where it is used, and has no line of its own."""
    return node.op in ("constant", "scalar") or isinstance(node.source, Carried)


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
