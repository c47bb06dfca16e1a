"""A loop of two chained dots, as each maker's pipeliner takes it.

In each trip, a tile that the item holds is multiplied by one that streams past. What is computed
from that product, the weights, is multiplied by a second stream and added to an accumulator:

    scores = dot(held, keys), over the depth
    accumulator = accumulator * fade + dot(weights, values), over the loop's axis

Its edge trip must give no weight to what lies past the loop's limit, and take every trip that
reaches there. So no back end masks a reduction, though each must read zeros for such values.
The accumulator starts from zero, and weights are narrowed from an f32 that is under 4.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from rocroller.command import Node, Tensor
from rocroller.command.node import in_order, rebuild
from rocroller.command.node import node as make_node
from rocroller.dtypes import DType, f32
from rocroller.errors import UnsupportedError
from rocroller.expr import Int, ceil_div, less, maximum, minimum, select
from rocroller.program.ir import Loop, Program, Store, Trip
from rocroller.program.values import InBlocks, Span, Window, axes_of

LEAST_SHARE = 256  # positions of the loop that are worth a workgroup of their own
FIXED_SHARE = 512  # the same in a fixed order, where even a large batch has to be split


class Paging(NamedTuple):
    """Position p of a stream lies at `p % slots` along `slot_axis`, in the page that `table` has
    for `p // slots`. A page that the tensor lacks reads as zeros."""

    table: Window
    slots: int
    page_axis: str
    slot_axis: str


class Stream(NamedTuple):
    """A tile for each trip. Its tensor may have a narrower type than the dots take."""

    window: Window
    across: Span  # its axis beside the loop's
    paging: Paging | None

    @property
    def tensor(self) -> Tensor:
        return self.window.tensor


class Link(NamedTuple):
    """What one kind of trip computes between its two dots."""

    scores: Node
    weights: Node  # in the dots' type
    fade: Node  # over the rows alone
    next: dict[Node, Node]  # for each state but the accumulator


@dataclass(frozen=True)
class Chain:
    """`rows` are the spans of the held tile but for its depth. The first should vary fastest."""

    program: Program
    loop: Loop
    held: Window
    rows: tuple[Span, ...]
    keys: Stream
    values: Stream
    accumulator: Node
    plain: Link
    edge: Link

    @property
    def dtype(self) -> DType:
        return self.held.tensor.dtype

    @property
    def stores(self) -> list[Store]:
        return self.program.stores

    @cached_property
    def masked(self) -> tuple[Node, Node]:
        """A value of the plain trip, and all that the edge trip has in its place."""
        roots = [[x.weights, x.fade, *x.next.values()] for x in (self.plain, self.edge)]
        reduced = [[x.args[0] for x in in_order(its) if x.op == "reduce"] for its in roots]
        _need(all(reduced), "a reduction of its scores, such as their maximum")
        old, new = (its[0] for its in reduced)

        def swapped(each: Node, args: tuple[Node, ...]) -> Node:
            return new if each is old else make_node(each.op, each.dtype, args, each.source)

        _need(rebuild(roots[0], swapped) == roots[1], "an edge trip that masks what it reduces")
        return old, new

    @cached_property
    def sums(self) -> list[Node]:
        """The states that only fade and grow by a sum. Lanes may keep their own parts of one."""
        return [x for x in self.plain.next if _is_sum(self.plain, x) and _is_sum(self.edge, x)]


@dataclass(frozen=True)
class Trips:
    """Some adjacent trips of a loop. In their running order, the edge trips come first."""

    first: Int  # the position at which the earliest starts
    count: Int
    early: Int  # edge trips that lie before the plain ones
    plain: Int
    extent: int
    is_backwards: bool = False  # then none is early

    @property
    def edge(self) -> Int:
        return self.count - self.plain

    def computed(self, materialize: Callable[[Int], Int]) -> Trips:
        """With its numbers worked out here, and not again in each trip."""
        first, count, early, plain = map(
            materialize, (self.first, self.count, self.early, self.plain)
        )
        return replace(self, first=first, count=count, early=early, plain=plain)

    def start(self, turn: Int) -> Int:
        """Where along the loop's axis the trip starts that runs in this turn."""
        if self.is_backwards:
            return self.first + maximum(self.count - 1 - turn, 0) * self.extent
        late = select(less(turn, self.edge), turn + self.plain, turn - self.edge + self.early)
        return self.first + maximum(select(less(turn, self.early), turn, late), 0) * self.extent


def share_of(
    loop: Loop, bind: Callable[[Int], Int], part: Int, parts: Int, fixed_order: bool = False
) -> tuple[Trips, Int]:
    """The trips of one of an item's `parts`, and how many of those take part. At least one does.

    The device alone may know the loop's length, so it is cut there. A part that takes part may
    still have no trip.

    In a `fixed_order` the trips run from the last to the first. A row then meets its own in the
    same order whichever of them are edge trips for its tile, and the others change no bit of it.
    """
    extent, count = loop.span.extent, bind(loop.trip_count)
    first: Int = 0
    sharers: Int = 1
    stop = count
    if parts != 1:
        least = ceil_div(FIXED_SHARE if fixed_order else LEAST_SHARE, extent)
        run = maximum((count + maximum(parts - 1, 0)) // parts, least)
        first = minimum(part * run, count)
        stop, sharers = minimum(first + run, count), minimum(parts, ceil_div(count, least))
    low, high = (minimum(maximum(bind(x), first), stop) for x in loop.plain_trips)
    own, early, plain = (maximum(x, 0) for x in (stop - first, low - first, high - low))
    if fixed_order:  # early edge trips now come last, so those between must be edge trips too
        early, plain = 0, select(less(0, early), 0, plain)
    start = bind(loop.first) + first * extent
    return Trips(start, own, early, plain, extent, fixed_order), maximum(sharers, 1)


def chain_of(program: Program) -> Chain | None:
    """The Program's chain, if any of its dots takes what another gave."""
    dots = [node for node in program.nodes if node.op == "dot"]
    if not any(each.op == "dot" for dot in dots for each in in_order(dot.args[1:])):
        return None
    loop = program.statements[0]
    _need(isinstance(loop, Loop) and len(program.loops) == 1, "one loop, before all stores")
    assert isinstance(loop, Loop)
    _need(loop.edge_trip is not None and not loop.trip.stores, "an edge trip, and no store in it")
    assert loop.edge_trip
    _need(all(state.dtype is f32 for state in loop.state), "states in f32")
    seconds = [(x, y) for x, y in zip(loop.state, loop.trip.next, strict=True) if y.op == "dot"]
    _need(len(seconds) == 1, "one accumulator")
    ((accumulator, second),) = seconds
    plain, edge = (_link(loop, trip, accumulator) for trip in loop.trips)
    _, held, keys = plain.scores.args
    _need(plain.scores is edge.scores and len(dots) == 3, "the same first dot in each trip")
    _need(held.op == "load" and held in loop.invariants, "a tile that is loaded once")
    rows = [span for span in held.source.spans.values() if span != plain.scores.source]
    rows.sort(key=lambda span: span.axis)
    streams = _stream(keys, loop), _stream(second.args[2], loop)
    return Chain(program, loop, held.source, tuple(rows), *streams, accumulator, plain, edge)


def _link(loop: Loop, trip: Trip, accumulator: Node) -> Link:
    following = dict(zip(loop.state, trip.next, strict=True))
    faded, weights, _ = following.pop(accumulator).args
    _need(faded.op == "mul" and faded.args[0] is accumulator, "an accumulator that fades")
    between = in_order([weights, faded.args[1], *following.values()])
    firsts = [node for node in between if node.op == "dot"]
    _need(len(firsts) == 1 and accumulator not in between, "weights from one dot")
    _need(firsts[0].args[0].op == "constant" and not firsts[0].args[0].source, "scores from zero")
    reductions = [node.source for node in between if node.op == "reduce"]
    _need(all(each.span == loop.span for each in reductions), "reductions along its own axis")
    return Link(firsts[0], weights, faded.args[1], following)


def _stream(value: Node, loop: Loop) -> Stream:
    while value.op == "convert":
        value = value.args[0]
    _need(value.op == "load" and len(axes_of(value)) == 2, "streams that are plain loads")
    window: Window = value.source
    (across,) = (span for span in window.spans.values() if span != loop.span)
    subscripts = dict(zip(window.tensor.axes, window.subscripts, strict=True))
    slots = {axis: x.block for axis, x in subscripts.items() if isinstance(x, InBlocks)}
    _need(len(slots) == len(window.gathered) < 2, "no gather but that of pages")
    if not slots:
        return Stream(window, across, None)
    ((slot_axis, count),), ((page_axis, page),) = slots.items(), window.gathered.items()
    return Stream(window, across, Paging(page.source, count, page_axis, slot_axis))


def _is_sum(link: Link, state: Node) -> bool:
    value = link.next[state]
    if value.op != "fma" or value.args[0] is not state or value.args[2].op != "reduce":
        return False
    others = [link.weights, link.fade, *value.args[1:], *link.next.values()]
    below = in_order(each for each in others if each is not value)
    return value.args[2].source.op == "add" and state not in below


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise UnsupportedError(f"a loop of chained dots is compiled only if it has {what}")
