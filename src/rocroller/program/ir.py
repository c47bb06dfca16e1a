"""The tile program: what one workgroup computes for one item of work, as loops and stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from rocroller import expr
from rocroller.command import Groups, Node, Tensor
from rocroller.command.node import in_order
from rocroller.command.node import node as make_node
from rocroller.command.tensor import size
from rocroller.dtypes import DType
from rocroller.expr import Int
from rocroller.program.values import (
    GROUP,
    FromMemory,
    Holder,
    Reduction,
    Span,
    Start,
    Window,
    integers_of,
    spans_of,
    start,
    symbols_of,
)


class Store(NamedTuple):
    """Elements outside the tensor are dropped."""

    window: Window
    value: Node


class Trip(NamedTuple):
    next: tuple[Node, ...]  # the state that it leaves
    stores: tuple[Store, ...]

    @property
    def roots(self) -> list[Node]:
        return [*self.next, *roots_of(self.stores)]


@dataclass(frozen=True)
class Loop:
    """Trips along an axis, from `first` to its span's limit.

    Trips that start before `plain_from` or reach past `plain_until` run `edge_trip`, and run
    first. It must be right for the others too. With a `merge`, the axis's elements may be dealt to
    any number of parts, each of which starts from `init`.
    """

    span: Span
    first: Int
    state: tuple[Node, ...]
    init: tuple[Node, ...]
    trip: Trip
    edge_trip: Trip | None = None
    plain_until: Int = 0
    merge: tuple[Node, ...] = ()
    plain_from: Int = 0

    def carried(self, op: str) -> tuple[Node, ...]:
        """Its state as "result", "left" or "right"."""
        return tuple(make_node(op, each.dtype, (), each.source) for each in self.state)

    @property
    def trip_count(self) -> Int:
        return expr.ceil_div(expr.maximum(self.span.limit - self.first, 0), self.span.extent)

    def stretches(self) -> list[tuple[Trip, Int, Int]]:
        """Each kind of trip in turn, with the number of its first and how many there are."""
        if self.edge_trip is None:
            return [(self.trip, 0, self.trip_count)]
        first, stop = self.plain_trips
        early = [(self.edge_trip, 0, first)] if first != 0 else []
        late = self.edge_trip, stop, self.trip_count - stop
        return [*early, late, (self.trip, first, stop - first)]

    @property
    def plain_trips(self) -> tuple[Int, Int]:
        """The number of the first that needs no `edge_trip`, and of the one after the last."""
        extent = self.span.extent
        whole = expr.maximum(self.plain_until - self.first, 0) // extent
        early = expr.ceil_div(expr.maximum(self.plain_from - self.first, 0), extent)
        stop = expr.minimum(whole, self.trip_count)
        return expr.minimum(early, stop), stop

    @property
    def integers(self) -> list[Int]:
        return [self.first, self.span.limit, self.plain_from, self.plain_until]

    @property
    def trips(self) -> list[Trip]:
        return [self.trip, self.edge_trip] if self.edge_trip else [self.trip]

    @cached_property
    def invariants(self) -> list[Node]:
        """The largest values of its trips that are the same in each."""
        roots = [root for trip in self.trips for root in trip.roots]
        varying = set(self.state)
        for node in in_order(roots):
            moves = any(Start(self.span.axis) in symbols_of(x) for x in integers_of(node))
            if moves or not varying.isdisjoint(node.args):
                varying.add(node)
        largest = in_order(roots, lambda node: node not in varying)
        return [node for node in largest if node not in varying]

    @property
    def roots(self) -> list[Node]:
        return [*self.init, *(root for trip in self.trips for root in trip.roots), *self.merge]


Statement: TypeAlias = Loop | Store


@dataclass(frozen=True)
class Program:
    """Its statements run once for each item, and items run in any order.

    `items` gives a tile's extent along each axis that items are dealt along, the slowest first,
    or None where an item has a single position. They end at the axis's size, unless `ends` has a
    number that the host computes.

    With `groups`, tiles along m are cut from each group's rows. An item then also has its GROUP and
    that group's end. If the rows after the last are filled, they are one more group, in which no
    loop takes a trip.
    """

    items: Mapping[str, int | None]
    statements: tuple[Statement, ...]
    ends: Mapping[str, Int] = field(default_factory=dict)
    groups: Groups | None = None

    @cached_property
    def loops(self) -> list[Loop]:
        return [each for each in self.statements if isinstance(each, Loop)]

    @cached_property
    def stores(self) -> list[Store]:
        """Those inside loops too."""
        found: list[Store] = []
        for each in self.statements:
            found += [each] if isinstance(each, Store) else _stores_in(each)
        return found

    @cached_property
    def nodes(self) -> list[Node]:
        """Every value, after its arguments."""
        return in_order(roots_of(self.statements))

    @cached_property
    def windows(self) -> list[Window]:
        """Those that are stored, then those that are loaded, then those that hold indices."""
        found = [store.window for store in self.stores]
        found += [node.source for node in self.nodes if node.op == "load"]
        integers = [x for node in self.nodes for x in integers_of(node)]
        integers += [x for store in self.stores for x in store.window.integers]
        integers += [x for loop in self.loops for x in loop.integers]
        names = sorted(set().union(*map(symbols_of, set(integers))), key=str)
        found += [name.window for name in names if isinstance(name, FromMemory | Holder)]
        found += [Window(self.groups.ends, (start(GROUP),))] if self.groups else []
        return list(dict.fromkeys(found))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(window.tensor for window in self.windows))

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        """Those that a launch gives."""
        own = [axis for axis in self.items if axis not in self.ends]
        return tuple(dict.fromkeys([*own, *(x for t in self.tensors for x in t.sizes)]))

    @cached_property
    def types(self) -> dict[DType, str]:
        """Each type that the chip must know, with what to call its first value in a message."""
        unnamed = dict.fromkeys((x.dtype for x in self.nodes if x.op != "encode"), "a value")
        encoded = {store.window.tensor for store in self.stores if store.value.op == "encode"}
        return unnamed | {x.dtype: x.name for x in self.tensors[::-1] if x not in encoded}

    @cached_property
    def block_reductions(self) -> list[Reduction]:
        return [node.source for node in self.nodes if node.op == "reduce_blocks"]

    @cached_property
    def packed_stores(self) -> list[Window]:
        """Those whose elements share bytes."""
        return [store.window for store in self.stores if store.value.dtype.bits < 8]

    def extent(self, tensor: Tensor, axis: str) -> Int:
        return next(window for window in self.windows if window.tensor == tensor).extent(axis)

    @cached_property
    def spans(self) -> list[Span]:
        found = [loop.span for loop in self.loops]
        found += [span for window in self.windows for span in window.spans.values()]
        return list(dict.fromkeys([*found, *(x for node in self.nodes for x in spans_of(node))]))

    @cached_property
    def extents(self) -> dict[str, int]:
        """Of a tile, along each axis that a value may have."""
        tiled = {axis: extent for axis, extent in self.items.items() if extent}
        return tiled | {span.axis: span.extent for span in self.spans}

    def alignment(self, span: Span) -> int:
        """A number that divides both ends of a span, as some tensor's alignment promises."""
        lengths = (
            window.access_length(span.axis)
            for window in self.windows
            for dimension, own in window.spans.items()
            if own == span and window.tensor.size(dimension) is size(dimension)
            if window.is_elementwise
        )
        return max(lengths, default=1)

    @cached_property
    def fast_axis(self) -> str | None:
        """The axis that accesses should run along: as in the first store of the widest tile.

        Blocks and packed elements come before that, since they need neighbours to be near.
        """
        if self.block_reductions:
            return self.block_reductions[0].span.axis
        window = max(self.packed_stores or self.windows, key=lambda window: len(window.axes))
        return window.contiguous or (window.axes[-1] if window.axes else None)


def roots_of(statements: tuple[Statement, ...] | list[Store]) -> list[Node]:
    roots: list[Node] = []
    for each in statements:
        roots += each.roots if isinstance(each, Loop) else [*each.window.gathers, each.value]
    return roots


def _stores_in(loop: Loop) -> list[Store]:
    return [store for trip in loop.trips for store in trip.stores]
