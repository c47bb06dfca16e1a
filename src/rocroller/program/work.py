"""The work schedule: which tiles, and which part of K, a workgroup computes.

Tiles are numbered, and the first `streamed` of them are laid end to end as K steps, `span` to a
tile. Workgroup w takes the w-th `run` of those steps, and every `grid`-th of the other tiles
whole. A plain grid, split-K, persistent tiles and stream-K differ only in these numbers.

Everything here is index arithmetic. `host` names a value that the host computes at launch, and
returns the symbol by which the kernel knows it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rocroller import expr
from rocroller.command.tensor import size
from rocroller.contract import Predicate
from rocroller.expr import Int, ceil_div, less, maximum, minimum, select
from rocroller.solution.solution import Solution, loops_over_tiles, shares_tiles

Host = Callable[[str, Int], Int]


class Item(NamedTuple):
    """One tile's share of a workgroup's work. `k_count` is at least 1, even for an empty K."""

    tile: Int
    k_first: Int
    k_count: Int


class WorkSchedule:
    """`extents` gives a tile's size along each axis that the Command has: b, m, n and k."""

    def __init__(
        self, solution: Solution, extents: Mapping[str, int], compute_units: int, host: Host
    ) -> None:
        self._solution, self._host = solution, host
        self.launch_parameters: dict[str, int] = {}
        self._counts = {
            axis: ceil_div(size(axis), extents[axis]) if axis in extents else 1 for axis in "bmnk"
        }
        self._k_tiles = maximum(self._counts["k"], 1)
        self.loops, self.shares_tiles = loops_over_tiles(solution), shares_tiles(solution)
        if solution.group_size:
            self._group_size = self._launch_parameter("group_size", solution.group_size)

        tiles: Int = math.prod(self._counts[axis] for axis in "bmn")  # type: ignore[misc]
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
            most = self._launch_parameter("workgroups", solution.workgroups or compute_units)
            left_over = tiles % most
            two_rounds = select(left_over, minimum(tiles, left_over + most), 0)
            by_mode = {"None": 0, "Standard": tiles}
            self._streamed = by_mode.get(solution.stream_k, two_rounds)
            self._run = maximum(ceil_div(self._streamed * self._span, most), 1)
            self.grid = minimum(most, tiles * self._span if self.shares_tiles else tiles)
        self._whole = tiles - self._streamed
        steps = tiles * (self._span if self.shares_tiles else 1)
        self.predicates = [Predicate(less(steps, 2**30), "under 2^30 tiles and shared K steps")]

    def worker(self, workgroup: Int) -> Int:
        """A workgroup's place in the schedule. Hardware deals workgroups to the XCDs in turn."""
        xcds = self._solution.xcds
        if xcds < 2:
            return workgroup
        grid, xcd = self._host("workgroups", self.grid), workgroup % xcds
        place = xcd * (grid // xcds) + minimum(xcd, grid % xcds) + workgroup // xcds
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
    def usual_peers(self) -> int:
        """How many workers a shared tile most often has."""
        return 2 if self.loops else self._solution.split_k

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

    def coordinates(self, tile: Int) -> dict[str, Int]:
        """A tile's position along b, m and n, in tiles."""
        place: dict[str, Int] = {"b": 0}
        if self._counts["b"] != 1:
            area = self._counts["m"] * self._counts["n"]
            place["b"], tile = self._divide(tile, "tiles_per_batch", area)
        across = self._solution.group_axis
        along = "n" if across == "m" else "m"
        if self._counts[along] == 1:
            place[along], place[across] = 0, tile
        elif self._solution.group_size:
            place[along], place[across] = self._in_groups(tile, across, along)
        else:
            count = self._counts[across]
            place[along], place[across] = self._divide(tile, f"tiles_{across}", count)
        return place

    def _in_groups(self, tile: Int, across: str, along: str) -> tuple[Int, Int]:
        width = minimum(self._group_size, self._counts[across])
        group, within = self._divide(tile, "group_tiles", width * self._counts[along])
        is_full = less(group, self._host("full_groups", self._counts[across] // maximum(width, 1)))
        full = self._divide(within, "group_width", width)
        last = self._divide(within, "last_group_width", self._counts[across] % maximum(width, 1))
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
        """Quotient and remainder by a value that only the host knows."""
        if isinstance(divisor, int):
            return x // max(divisor, 1), x % max(divisor, 1)
        multiplier, shift = expr.magic(maximum(divisor, 1))
        quotient = expr.divide_by_magic(
            x, self._host(f"{name}_magic", multiplier), self._host(f"{name}_shift", shift)
        )
        return quotient, x - quotient * self._host(name, divisor)

    def _launch_parameter(self, name: str, default: int) -> Int:
        self.launch_parameters[name] = default
        return maximum(expr.symbol(name), 1)
