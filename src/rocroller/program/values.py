"""The values of a tile program, and the spans and windows that they are over.

A value is a Node over named axes, and values broadcast by name. Besides a Command's constants,
scalars and primitives there are these, with their `source`:

| op              | source    | is                                                              |
|-----------------|-----------|-----------------------------------------------------------------|
| `load`          | Window    | a tensor's elements, and 0 outside it                           |
| `iota`          | Span      | each element's position along the span's axis                   |
| `integer`       | Int       | an index expression                                             |
| `dot`           | Span      | of (c, a, b) and perhaps two scales: c + the sum of a * b       |
| `reduce`        | Reduction | a value's elements along a span, combined                       |
| `reduce_blocks` | Reduction | the same for each block of the span, which all its elements get |
| `state`         | Carried   | what a loop's last trip left                                    |
| `result`        | Carried   | the same, after the loop                                        |
| `left`, `right` | Carried   | the states of two parts of a loop, which its `merge` combines   |

Dots and reductions leave out what lies past their span's limit. Nothing here says where a value is
held, or when it is computed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from rocroller import expr
from rocroller.command import Node, Tensor
from rocroller.command.node import in_order
from rocroller.command.tensor import size
from rocroller.errors import Error
from rocroller.expr import Int

Place: TypeAlias = Mapping[str, Int]  # a position along each axis
GROUP, GROUP_END = "group", "group_end"  # what the item of a Program with groups also has


class Start(NamedTuple):
    """Names the symbol for where the present item, or the present trip, starts along an axis."""

    axis: str


class FromMemory(NamedTuple):
    """Names the symbol for an integer that a tensor holds. It may have any value."""

    window: Window


class Holder(NamedTuple):
    """Names the symbol for the group that holds one of the blocks in which groups are cut up.

    `starts` has the i32 position at which each group starts. Group g's blocks are numbered from
    `starts[g] // block + g`, which leaves it room for all. The symbol is the last group whose
    blocks start no later than `number`, or 0. It is found by bisection, whatever `starts` holds.
    """

    starts: Tensor
    block: int
    number: Int

    @property
    def window(self) -> Window:
        return Window(self.starts, (self.number,))


@dataclass(frozen=True)
class Span:
    """The `extent` positions of an axis from `start`. Those from `limit` on do not exist.

    `edge` tells a loop's body whether it is being traced for the trips that need its own masks.
    """

    axis: str
    extent: int
    start: Int
    limit: Int
    edge: bool = field(default=False, compare=False)

    @property
    def stop(self) -> Int:
        return self.start + self.extent

    @property
    def is_moved(self) -> bool:
        """Whether `at` made it."""
        return self.start != 0 and getattr(self.start, "args", ()) != (Start(self.axis),)

    def at(self, start: Int) -> Span:
        """The same elements, where a tensor has them at another position: in a page, say."""
        return replace(self, start=start, limit=self.limit - self.start + start)

    def through(self, positions: Node) -> Through:
        return Through(self, positions)

    def __floordiv__(self, block: int) -> Blocks:
        return Blocks(self, block)

    def __mod__(self, block: int) -> InBlocks:
        return InBlocks(self, block)


class Blocks(NamedTuple):
    """A span, of a tensor that has one element for each `block` of its positions."""

    span: Span
    block: int


@dataclass(frozen=True)
class InBlocks:
    """A span, as each position's place in its block: the slots of pages, say."""

    span: Span
    block: int


@dataclass(frozen=True)
class Through:
    """A span, of a tensor that has its elements at these positions: gathered rows of an operand."""

    span: Span
    positions: Node


# A point, a span, or an integer value that gives each element's position (a gather or a scatter).
Subscript: TypeAlias = Int | Span | Blocks | InBlocks | Through | Node


@dataclass(frozen=True)
class Window:
    """A part of a tensor: one subscript for each of its axes."""

    tensor: Tensor
    subscripts: tuple[Subscript, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Kept, since a window is in the key of each fragment that a product asks for."""
        return hash((self.tensor, self.subscripts))

    @cached_property
    def spans(self) -> dict[str, Span]:
        """By the tensor's own axis, which need not have the span's name."""
        found = ((axis, getattr(x, "span", x)) for axis, x in self._by_axis())
        return {axis: x for axis, x in found if isinstance(x, Span)}

    @cached_property
    def points(self) -> dict[str, Int]:
        return {axis: x for axis, x in self._by_axis() if isinstance(x, Int)}

    @cached_property
    def gathered(self) -> dict[str, Node]:
        found = ((a, x.positions if isinstance(x, Through) else x) for a, x in self._by_axis())
        return {axis: x for axis, x in found if isinstance(x, Node)}

    @cached_property
    def gathers(self) -> tuple[Node, ...]:
        return tuple(self.gathered.values())

    @cached_property
    def span_axes(self) -> tuple[str, ...]:
        return tuple(span.axis for span in self.spans.values())

    @cached_property
    def masks(self) -> list[Span]:
        """The spans past whose limits it has no element: its own, and those of its gathers."""
        inner = (span for node in in_order(self.gathers) for span in spans_of(node))
        return [*self.spans.values(), *(span for span in inner if span.axis in self.axes)]

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """Those of the value that it holds."""
        return tuple(
            dict.fromkeys([*self.span_axes, *(a for x in self.gathers for a in axes_of(x))])
        )

    @cached_property
    def contiguous(self) -> str | None:
        """The one of those along which its elements are adjacent, if any."""
        span = self.spans.get(self.tensor.unit or "")
        return span.axis if span else None

    @cached_property
    def ragged(self) -> str | None:
        """The one along which it has only a group's part, which may start and end anywhere."""
        return next((x.axis for x in self.spans.values() if x.limit is start(GROUP_END)), None)

    @property
    def is_elementwise(self) -> bool:
        """Whether each position has an element of whole bytes to itself."""
        return not self.is_blocked and self.tensor.dtype.bits >= 8

    @property
    def is_blocked(self) -> bool:
        return any(isinstance(x, Blocks | InBlocks) for x in self.subscripts)

    @property
    def integers(self) -> list[Int]:
        ends = [x for span in self.spans.values() for x in (span.start, span.limit)]
        return [*self.points.values(), *ends]

    def dimension(self, axis: str) -> str:
        """The tensor's axis that one of the value's runs along."""
        return next(own for own, span in self.spans.items() if span.axis == axis)

    def block(self, dimension: str) -> int:
        subscript = self.subscripts[self.tensor.axes.index(dimension)]
        return subscript.block if isinstance(subscript, Blocks) else 1

    def extent(self, dimension: str) -> Int:
        """The elements that the tensor has along one of its axes."""
        return expr.ceil_div(self.tensor.size(dimension), self.block(dimension))

    def access_length(self, axis: str) -> int:
        """Elements along `axis` that one access may take: they lie all inside or all outside."""
        tensor = self.tensor
        if axis != self.contiguous or any(axis in axes_of(x) for x in self.gathers):
            return 1
        span = self.spans[dimension := self.dimension(axis)]
        aligned = max(tensor.align * 8 // tensor.dtype.bits, 1)
        ends = [span.start] if self.reaches_end(dimension) else [span.start, span.limit]
        return math.gcd(aligned, *map(expr.divisor, ends))

    def limit(self, axis: str) -> Int:
        """Along an axis of the value, the position at which its span or the tensor ends."""
        dimension = self.dimension(axis)
        limit, end = self.spans[dimension].limit, self.tensor.size(dimension)
        if dimension in self.gathered:
            return limit
        return end if self.reaches_end(dimension) else expr.minimum(limit, end)

    def reaches_end(self, dimension: str) -> bool:
        """Whether its span along one of the tensor's axes stops no earlier than the tensor."""
        limit = self.spans[dimension].limit
        return limit is size(dimension) or limit is self.tensor.size(dimension)

    def _by_axis(self) -> Iterator[tuple[str, Subscript]]:
        return zip(self.tensor.axes, self.subscripts, strict=True)


class Reduction(NamedTuple):
    op: str
    span: Span
    block: int = 0  # for `reduce_blocks`

    def check_tile(self) -> None:
        if self.span.extent % self.block or expr.divisor(self.span.start) % self.block:
            raise Error(
                f"the tile cuts blocks of {self.block} along n; make it a multiple of that there"
            )


class Carried(NamedTuple):
    """One of the values that a loop carries from trip to trip."""

    loop: int
    number: int
    axes: tuple[str, ...]


def start(axis: str, multiple_of: int = 1) -> Int:
    return expr.symbol(Start(axis), expr.INDEX_MAX, divisor=multiple_of)


def gate_of(load: Node) -> Node | None:
    """The scalar that must not be 0 if the tensor is to be read."""
    return load.args[-1] if len(load.args) > len(load.source.gathers) else None


def spans_of(node: Node) -> list[Span]:
    """Those that the node itself names."""
    if node.op == "load":
        return list(node.source.spans.values())
    if isinstance(node.source, Reduction):
        return [node.source.span]
    return [node.source] if node.op in ("iota", "dot") else []


def integers_of(node: Node) -> list[Int]:
    """The index expressions that the node itself has."""
    if node.op in ("load", "integer"):
        return node.source.integers if node.op == "load" else [node.source]
    return [x for span in spans_of(node) for x in (span.start, span.limit)]


def symbols_of(x: Int) -> frozenset[object]:
    """The unknowns of an index expression, and those that say where in memory its indices lie."""
    names = expr.symbols(x)
    windows = [name.window for name in names if isinstance(name, FromMemory | Holder)]
    return names.union(*[symbols_of(y) for window in windows for y in window.integers])


_axes: WeakKeyDictionary[Node, tuple[str, ...]] = WeakKeyDictionary()


def axes_of(value: Node) -> tuple[str, ...]:
    """The axes along which a value varies, in the order of their names."""
    if (known := _axes.get(value)) is not None:
        return known
    for node in in_order([value], _axes.__contains__):
        if node not in _axes:
            _axes[node] = tuple(sorted(_own_axes(node)))
    return _axes[value]


def _own_axes(node: Node) -> set[str]:
    if isinstance(node.source, Carried):
        return set(node.source.axes)
    inherited = {axis for arg in node.args for axis in _axes[arg]}
    named = {span.axis for span in spans_of(node)}
    return inherited - named if node.op in ("dot", "reduce") else inherited | named
