"""The work schedule: which tiles, and which part of K, a workgroup computes.

Tiles are numbered, and the first `streamed` of them are laid end to end as K steps, `span` to a
tile. Workgroup w takes the w-th `run` of those steps, and every `grid`-th of the other tiles
whole. A plain grid, split-K, persistent tiles and stream-K differ only in these numbers.

Everything here is index arithmetic. `host` names a value that the host computes at launch, and
returns the symbol by which the kernel knows it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from rocroller import expr
from rocroller.command.tensor import size
from rocroller.contract import Predicate
from rocroller.expr import Int, ceil_div, less, maximum, minimum, select
from rocroller.program.values import Place
from rocroller.solution.solution import Solution, loops_over_tiles, shares_tiles

Host = Callable[[str, Int], Int]


class Item(NamedTuple):
    """One tile's share of a workgroup's work. `k_count` is at least 1, even for an empty K."""

    tile: Int
    k_first: Int
    k_count: Int


class WorkSchedule:
    """`items` and `ends` are a Program's. `k_tiles` counts the trips of a loop that may be split.

    A worker is one workgroup, or `together` adjacent ones that have the same items.
    """

    def __init__(
        self,
        solution: Solution,
        items: Mapping[str, int | None],
        k_tiles: Int,
        compute_units: int,
        host: Host,
        together: int = 1,
        ends: Mapping[str, Int] | None = None,
    ) -> None:
        self._solution, self._host, self._extents = solution, host, items
        self.launch_parameters: dict[str, int] = {}
        ends = {axis: size(axis) for axis in items} | dict(ends or {})
        self._counts = {axis: ceil_div(ends[axis], extent or 1) for axis, extent in items.items()}
        # The axes that a Solution calls m and n. Items walk these before any other.
        self._plane = [axis for axis, extent in items.items() if extent][-2:]
        self._k_tiles = maximum(k_tiles, 1)
        self.loops, self.shares_tiles = loops_over_tiles(solution), shares_tiles(solution)
        if solution.group_size:
            self._group_size = self._launch_parameter("group_size", solution.group_size)

        tiles = _product(self._counts.values())
        self._span: Int = self._k_tiles
        self._run: Int = self._k_tiles
        self._streamed: Int = 0
        self.grid = tiles
        if solution.split_k > 1:
            self._run = ceil_div(self._k_tiles, self._launch_parameter("splits", solution.split_k))
            self._splits = ceil_div(self._k_tiles, self._run)  # fewer than asked, if some are empty
            self._span, self._streamed = self._splits * self._run, tiles
            self.grid = tiles * self._splits
        elif self.loops:
            default = solution.workgroups or compute_units
            self.most_workgroups = self._launch_parameter("workgroups", default)
            most = maximum(self.most_workgroups // together, 1)
            left_over = tiles % most
            two_rounds = select(left_over, minimum(tiles, left_over + most), 0)
            by_mode = {"None": 0, "Standard": tiles}
            self._streamed = by_mode.get(solution.stream_k, two_rounds)
            self._run = maximum(ceil_div(self._streamed * self._span, most), 1)
            self.grid = minimum(most, tiles * self._span if self.shares_tiles else tiles)
        self._whole = tiles - self._streamed
        steps = tiles * (self._span if self.shares_tiles else 1)
        self.predicates = [Predicate(less(steps, 2**30), "under 2^30 tiles and shared K steps")]

    def begin(self) -> None:
        """Reads what the schedule needs from memory. Whole waves call it, before all else here."""

    def worker(self, workgroup: Int) -> Int:
        """A workgroup's place in the schedule."""
        if self._solution.xcds < 2:
            return workgroup
        place = self._by_xcds(workgroup, self._host("workgroups", self.grid))
        if self._solution.split_k == 1:
            return place
        # Splits of one tile share nothing, so an XCD gets the same split of adjacent tiles.
        split, tile = self._divide(place, "tiles", self._streamed)
        return tile * self._host("splits", self._splits) + split

    def item_count(self, worker: Int) -> Int:
        """How many items a worker has, perhaps none."""
        return self._streamed_count(worker) + self._whole_count(worker) if self.loops else 1

    def item(self, worker: Int, index: Int) -> Item:
        """A worker's `index`-th item."""
        k_tiles = self._host("k_tiles", self._k_tiles)
        if not self.shares_tiles:
            return Item(self._whole_tile(worker, index), 0, k_tiles)
        if not self.loops:
            tile, split = self._divide(worker, "splits", self._splits)
            run = self._host("run", self._run)
            return Item(tile, split * run, minimum(k_tiles - split * run, run))
        mode = self._solution.stream_k
        streamed_index, whole_index = index, index - self._streamed_count(worker)
        is_streamed = 1 if mode == "Standard" else less(whole_index, 0)
        if mode == "TwoTileDPFirst":
            streamed_index, whole_index = index - self._whole_count(worker), index
            is_streamed = less(-1, streamed_index)
        begin, end = self._steps(worker)
        tile = self._divide(begin, "k_tiles", self._span)[0] + streamed_index
        first = maximum(begin - tile * k_tiles, 0)
        count = minimum(end - tile * k_tiles, k_tiles) - first
        whole = (self._whole_tile(worker, whole_index), 0, k_tiles)
        return Item(*map(select, [is_streamed] * 3, (tile, first, count), whole))

    def is_shared(self, item: Item) -> Int:
        """Whether other workers add to this item's tile."""
        return less(item.k_count, self._host("k_tiles", self._k_tiles))

    def peers(self, tile: Int) -> tuple[Int, Int]:
        """The first of the adjacent workers that add to a shared tile, and their number."""
        if not self.loops:
            splits = self._host("splits", self._splits)
            return tile * splits, splits
        span = self._host("k_tiles", self._span)
        first = self._divide(tile * span, "run", self._run)[0]
        return first, self._divide(tile * span + span - 1, "run", self._run)[0] + 1 - first

    @property
    def usual_terms(self) -> int:
        """How many stored parts of a shared tile its last worker most often adds."""
        splits = self._solution.split_k
        return splits if splits > 2 else 1

    @property
    def slot_count(self) -> Int:
        """Partial sums that a launch may store. Only a run's two end tiles can be shared."""
        return self.grid * (2 if self.loops else 1)

    def slot(self, worker: Int, tile: Int) -> Int:
        """Where a worker stores its partial sum for a shared tile."""
        if not self.loops:
            return worker
        begin = worker * self._host("run", self._run)
        return worker * 2 + less(begin, tile * self._host("k_tiles", self._span))

    @property
    def counter_count(self) -> Int:
        return self.grid if self.loops else self._streamed

    def counter(self, tile: Int) -> Int:
        """Which counter counts the arrivals at a shared tile."""
        return self.peers(tile)[0] if self.loops else tile

    def placed(self, item: Item) -> tuple[Item, Place]:
        """The item as it is to be run, and where it starts along each axis."""
        tiles = self.coordinates(item.tile)
        return item, {axis: at * (self._extents[axis] or 1) for axis, at in tiles.items()}

    def last_place(self, item: Item) -> Place:
        """With `overlap_tiles`, that of the item which was placed last, even a trip before."""
        return self.placed(item)[1]

    def coordinates(self, tile: Int) -> dict[str, Int]:
        """A tile's position along each axis of the items, in tiles."""
        place: dict[str, Int] = {}
        outer = [axis for axis in self._counts if axis not in self._plane]
        for i, axis in enumerate(outer):
            inner = _product(self._counts[other] for other in (*outer[i + 1 :], *self._plane))
            place[axis], tile = self._divide(tile, f"tiles_per_{axis}", inner)
        if len(self._plane) < 2:
            return place | dict.fromkeys(self._plane, tile)
        fast, slow = self._plane if self._solution.group_axis == "m" else self._plane[::-1]
        if self._solution.group_size:
            place[slow], place[fast] = self._in_groups(tile, fast, slow)
        else:
            place[slow], place[fast] = self._divide(tile, f"tiles_{fast}", self._counts[fast])
        return place

    def _by_xcds(self, workgroup: Int, count: Int) -> Int:
        """Of `count` workgroups, which the hardware deals to the XCDs in turn."""
        xcds = self._solution.xcds
        xcd = workgroup % xcds
        return xcd * (count // xcds) + minimum(xcd, count % xcds) + workgroup // xcds

    def _in_groups(self, tile: Int, fast: str, slow: str) -> tuple[Int, Int]:
        width = minimum(self._group_size, self._counts[fast])
        group, within = self._divide(tile, "group_tiles", width * self._counts[slow])
        is_full = less(group, self._host("full_groups", self._counts[fast] // maximum(width, 1)))
        full = self._divide(within, "group_width", width)
        last = self._divide(within, "last_group_width", self._counts[fast] % maximum(width, 1))
        step, offset = map(select, [is_full] * 2, full, last)
        return step, group * self._host("group_width", width) + offset

    def _steps(self, worker: Int) -> tuple[Int, Int]:
        run = self._host("run", self._run)
        total = self._host("streamed_steps", self._streamed * self._span)
        return worker * run, minimum(worker * run + run, total)

    def _streamed_count(self, worker: Int) -> Int:
        if not self.shares_tiles:
            return 0
        begin, end = self._steps(worker)
        first, last = (self._divide(step, "k_tiles", self._span)[0] for step in (begin, end - 1))
        return select(less(begin, end), last + 1 - first, 0)

    def _whole_count(self, worker: Int) -> Int:
        if self._whole == 0:
            return 0
        padded = self._host("whole_tiles_padded", self._whole + maximum(self.grid - 1, 0))
        return self._divide(padded - worker, "workgroups", self.grid)[0]

    def _whole_tile(self, worker: Int, index: Int) -> Int:
        if not self.loops:
            return worker
        first = self._host("streamed_tiles", self._streamed)
        return first + worker + index * self._host("workgroups", self.grid)

    def _divide(self, x: Int, name: str, divisor: Int) -> tuple[Int, Int]:
        """Quotient and remainder by a value that only the host knows. Where `x` might be negative
        or the divisor 0, they are not used."""
        by = self._host(name, divisor)
        quotient = maximum(x, 0) // (by if by != 0 else 1)
        return quotient, x - quotient * by

    def _launch_parameter(self, name: str, default: int) -> Int:
        self.launch_parameters[name] = default
        return maximum(expr.symbol(name), 1)


def _product(factors: Iterable[Int]) -> Int:
    return functools.reduce(operator.mul, factors, 1)
