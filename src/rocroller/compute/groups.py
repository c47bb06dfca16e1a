"""The work schedule of a Program with groups, whose ends only the device knows.

Each group is cut in blocks of a tile's rows, and blocks are numbered without gaps, so that an empty
group costs nothing and every worker gets as many tiles. A wave finds a block by itself, with no LDS
and no barrier: each lane loads the ends of a few groups, and the lanes sum their blocks. That
covers one *stretch* of groups. A worker's tiles only go forward, so it returns to no earlier one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rocroller import expr
from rocroller.command.codes import f32_bits
from rocroller.command.tensor import size
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.indices import Indices
from rocroller.compute.machine import Element, Machine
from rocroller.contract import Predicate
from rocroller.dtypes import f32, i32, u32
from rocroller.errors import Error
from rocroller.expr import Int, ceil_div, less, maximum, minimum, select
from rocroller.layout import LANE, REGISTER, Digit, Layout
from rocroller.program import build
from rocroller.program.ir import Program
from rocroller.program.runs import Run
from rocroller.program.values import GROUP, GROUP_END, Place, Span, start
from rocroller.program.work import Item, WorkSchedule
from rocroller.solution import Solution

_LANE_GROUPS = 4
_EXACT_QUOTIENTS = 2**20  # below which a reciprocal in f32 divides whole numbers rightly


def work_of(
    machine: Machine,
    program: Program,
    solution: Solution,
    items: Mapping[str, int | None],
    k_tiles: Int,
    compute_units: int,
    together: int = 1,
) -> WorkSchedule:
    """For a loop of dots. `items` are the Program's, with the extents that one worker takes."""
    if program.groups:
        return GroupedWork(machine, program, solution, items, k_tiles, compute_units, together)
    return WorkSchedule(solution, items, k_tiles, compute_units, machine.host, together)


class _Block(NamedTuple):
    group: Int
    start: Int  # of the group
    end: Int
    number: Int  # in the group


class _Stretch(NamedTuple):
    """A lane's groups. `edges` has the first one's start, and then each one's end."""

    edges: list[Element]
    blocks: list[Element]
    earlier: Element  # the blocks of the lanes before
    total: Int


class GroupedWork(WorkSchedule):
    """The grid has room for the most blocks that any ends could make. Workers past the real ones
    have no item."""

    def __init__(
        self,
        machine: Machine,
        program: Program,
        solution: Solution,
        items: Mapping[str, int | None],
        k_tiles: Int,
        compute_units: int,
        together: int,
    ) -> None:
        assert program.groups
        _check(solution)
        self._machine, self._groups, self._past_k = machine, program.groups, _trip_past_k(program)
        self._rows, rows = int(items["m"] or 1), size("m")
        groups = size("b") + program.groups.fills
        self._most_blocks = minimum(rows, (rows + groups * (self._rows - 1)) // self._rows)
        self._stretch_count = maximum(ceil_div(groups, _LANE_GROUPS * machine.wave_size), 1)
        ends = {"m": self._most_blocks * self._rows}
        super().__init__(solution, items, k_tiles, compute_units, machine.host, together, ends)
        # Ends that go back and forth could make each group hold every row.
        fits = less(groups * ceil_div(rows, self._rows), 2**31)
        self.predicates += [
            Predicate(fits, "under 2^31 blocks of rows, times the groups"),
            Predicate(less(self._counts["n"], _EXACT_QUOTIENTS), "under 2^20 tiles along n"),
        ]

    def begin(self) -> None:
        machine = self._machine
        with machine.section("count the groups' tiles"):
            blocks, count = machine.variable(0), self._host("stretches", self._stretch_count)
            with machine.repeat("groups", count) as number:
                stretch = self._stretch(machine.materialize(count - 1 - number))
                machine.assign(blocks, blocks + stretch.total)
            # A worker with one item searches at once, so the registers can wait for it.
            self._first_stretch = None if self.loops else stretch
            blocks = minimum(blocks, self._host("most_blocks", self._most_blocks))
            self._tiles = machine.materialize(blocks * self._host("tiles_n", self._counts["n"]))
            self._passed, self._passed_blocks = machine.variable(0), machine.variable(0)
            kept = ("m", "n", GROUP, GROUP_END) if self._solution.overlap_tiles else ()
            self._last_place = {axis: machine.variable(0) for axis in kept}

    def worker(self, workgroup: Int) -> Int:
        if self._solution.xcds < 2:
            return workgroup
        busy = self._machine.materialize(self._busy_workers())
        return select(less(workgroup, busy), self._by_xcds(workgroup, busy), workgroup)

    def item_count(self, worker: Int) -> Int:
        if not self.loops:
            return less(worker, self._busy_workers())
        padded = self._tiles + self._host("other_workgroups", maximum(self.grid - 1, 0))
        return self._divide(padded - worker, "workgroups", self.grid)[0]

    def placed(self, item: Item) -> tuple[Item, Place]:
        """The item must lie in no earlier block than the last that was placed. It must exist,
        unless tiles overlap: then one past the worker's last gets no rows."""
        machine, across = self._machine, self._counts["n"]
        with machine.section("find the tile's group"):
            number, column = map(machine.materialize, self._divide(item.tile, "tiles_n", across))
            block = self._holder(number, less(item.tile, self._tiles) if self._last_place else 1)
            row, column = self._in_bands(
                block, block.number * self._host("tiles_n", across) + column
            )
            place = {
                "m": machine.materialize(block.start + row * self._rows),
                "n": machine.materialize(column) * int(self._extents["n"] or 1),
                GROUP: block.group,
                GROUP_END: block.end,
            }
            for axis, variable in self._last_place.items():
                machine.assign(variable, place[axis])
            if not self._groups.fills:
                return item, place
            # The rows after the last group take one trip well past K's end, which loads nothing.
            exists = less(block.group, self._host("b", size("b")))
            first = select(exists, item.k_first, self._host("past_k", self._past_k))
            trips = first, select(exists, item.k_count, 1)
            return Item(item.tile, *map(machine.materialize, trips)), place

    def last_place(self, item: Item) -> Place:
        return {axis: self._machine.materialize(at) for axis, at in self._last_place.items()}

    def _busy_workers(self) -> Int:
        if self.loops:
            return minimum(self._tiles, self._host("workgroups", self.grid))
        return self._tiles * (self._host("splits", self._splits) if self.shares_tiles else 1)

    def _in_bands(self, block: _Block, tile: Int) -> tuple[Int, Int]:
        """The row and column of a group's tile. Those that run together share its matrix.

        Each band reads the whole matrix, so a few blocks that are left over join the last.
        """
        solution, across, machine = self._solution, self._counts["n"], self._machine
        if solution.group_axis == "n":
            return self._divide(tile, "tiles_n", across)
        most = maximum(_EXACT_QUOTIENTS // 2 // maximum(across, 1), 1)
        height = minimum(self._group_size, most) if solution.group_size else most
        tile = machine.materialize(tile)
        blocks = machine.materialize(ceil_div(maximum(block.end - block.start, 0), self._rows))
        usual, tiles_n = self._host("band_height", height), self._host("tiles_n", across)
        first = self._divide(tile, "band_tiles", height * across)[0] * usual
        joins = select(less(0, first), less(2 * (blocks - first), usual), 0)
        first = machine.materialize(maximum(first - select(joins, usual, 0), 0))
        left = maximum(blocks - first, 1)
        rows = machine.materialize(select(less(2 * (left - usual), usual), left, usual))
        within = machine.materialize(maximum(tile - first * tiles_n, 0))
        column = self._quotient(within, rows)
        return first + within - column * rows, column

    def _quotient(self, x: Int, divisor: Int) -> Int:
        alu = self._machine.alu
        above, below = alu.convert(i32, f32, [alu.value(x), alu.value(divisor)])
        middle = alu.compute("add", f32, [above], [f32_bits(0.5)])
        quotient = alu.compute("mul", f32, middle, alu.compute("rcp", f32, [below]))
        return self._common(*alu.convert(f32, i32, quotient))

    def _holder(self, number: Int, exists: Int) -> _Block:
        machine, passed, passed_blocks = self._machine, self._passed, self._passed_blocks
        found = _Block(*(machine.variable(0) for _ in range(4)))
        is_sought = machine.variable(exists)

        def search(stretch: _Stretch, here: Int, wanted: Int) -> None:
            is_later = machine.materialize(expr.at_most(stretch.total, wanted))
            for variable, value in zip(found, self._block_in(stretch, here, wanted), strict=True):
                machine.assign(variable, value)
            machine.assign(is_sought, is_later)
            machine.assign(passed, here + is_later)
            machine.assign(passed_blocks, passed_blocks + select(is_later, stretch.total, 0))

        if self._first_stretch:
            search(self._first_stretch, 0, number)
        left = machine.materialize(self._host("stretches", self._stretch_count) - passed)
        with machine.repeat("groups", left), machine.when(machine.materialize(is_sought)):
            here, wanted = map(machine.materialize, (passed, number - passed_blocks))
            search(self._stretch(here), here, wanted)
        return _Block(*map(machine.materialize, found))

    def _stretch(self, number: Int) -> _Stretch:
        machine, alu, edges = self._machine, self._machine.alu, self._edges(number)
        lengths = alu.compute("sub", i32, edges[1:], edges[:-1])
        blocks = [
            alu.value(ceil_div(maximum(machine.integer(length, False), 0), self._rows))
            for length in lengths
        ]
        total, earlier = blocks[:1], [0]
        for each in blocks[1:]:
            total = alu.compute("add", i32, total, [each])
        for distance in self._distances():
            others = alu.exchange(total, distance)
            is_upper = alu.value(machine.lane // distance % 2)
            below = alu.choose("ne", i32, [is_upper], [0], others, [0], result=i32)
            earlier = alu.compute("add", i32, earlier, below)
            total = alu.compute("add", i32, total, others)
        return _Stretch(edges, blocks, earlier[0], self._common(*total))

    def _edges(self, stretch: Int) -> list[Element]:
        """Whatever the ends hold, these lie among the rows."""
        machine, ends, lanes = self._machine, self._groups.ends, self._machine.wave_size
        span = Span("b", _LANE_GROUPS * lanes, start("b"), size("b"))
        layout = Layout({"b": (Digit(REGISTER, _LANE_GROUPS), Digit(LANE, lanes))})
        values = Evaluator(machine, layout, Indices(machine, {"b": stretch * span.extent}))
        group = build.iota(span)
        before, end = (
            build.clamped(build.load(build.window(ends, at)), size("m")) for at in (group - 1, span)
        )
        if self._groups.fills:
            end = build.where(build.apply("eq", group, size("b")), size("m"), end)
        runs = [Run({"b": i}) for i in range(_LANE_GROUPS)]
        for node in values.recipe([end.node]).loads:  # so that both wait for memory together
            for run in runs:
                values.load(node, run)
        return [*values.evaluate([before.node], runs[:1])[0], *values.evaluate([end.node], runs)[0]]

    def _block_in(self, stretch: _Stretch, number: Int, wanted: Int) -> list[Int]:
        """A _Block's fields. One lane at most holds it, and the others give zeros."""
        machine, alu = self._machine, self._machine.alu
        first = (number * machine.wave_size + machine.lane) * _LANE_GROUPS
        left = alu.compute("sub", i32, [alu.value(wanted)], [stretch.earlier])
        found: Sequence[Element] = [0] * 4
        for i, blocks in enumerate(stretch.blocks):
            own = [alu.value(first + i), *stretch.edges[i : i + 2], *left]
            found = alu.choose("lt", u32, left * 4, [blocks] * 4, own, found, result=i32)
            left = alu.compute("sub", i32, left, [blocks])
        for distance in self._distances():
            found = alu.compute("or", i32, found, alu.exchange(found, distance))
        return [*map(self._common, found)]

    def _distances(self) -> list[int]:
        return [1 << bit for bit in range(self._machine.wave_size.bit_length() - 1)]

    def _common(self, element: Element) -> Int:
        return self._machine.materialize(maximum(self._machine.integer(element, True), 0))


def _trip_past_k(program: Program) -> Int:
    """One that lies past the end of K, and also past its last block of scales."""
    (loop,) = program.loops
    windows = (window for window in program.windows if loop.span.axis in window.span_axes)
    longest = max(window.block(window.dimension(loop.span.axis)) for window in windows)
    return loop.trip_count + ceil_div(longest, loop.span.extent)


def _check(solution: Solution) -> None:
    if solution.stream_k != "None":
        raise Error("stream_k needs the host to know the tiles; with groups, use split_k")
    if solution.group_size and solution.group_axis == "n":
        raise Error("a group's tiles are walked in bands along m; leave group_axis out")
