"""A Program's index expressions, as those of a kernel at one item and one trip."""

from __future__ import annotations

from collections.abc import Collection

from rocroller import expr
from rocroller.command import Node
from rocroller.command.tensor import size
from rocroller.compute.machine import Element, Gathered, Machine
from rocroller.expr import Expr, Int
from rocroller.layout import LANE, THREAD, WORKGROUP, Layout
from rocroller.program.ir import Program
from rocroller.program.values import FromMemory, Holder, Place, Start, Window, axes_of, start


class Indices:
    """`starts` says where the item, and the trip if there is one, starts along each axis."""

    def __init__(self, machine: Machine, starts: Place) -> None:
        self._machine, self._starts = machine, starts
        self._loaded: dict[FromMemory | Holder, Int] = {}

    def inner(self, starts: Place) -> Indices:
        inner = Indices(self._machine, {**self._starts, **starts})
        inner._loaded = dict(self._loaded)
        return inner

    def bind(self, x: Int) -> Int:
        """What only the host knows becomes an argument, and an index in memory is loaded."""
        return expr.substitute(x, self._bound)

    def exists(self, window: Window, gate: Node | None = None) -> Int:
        """Whether a window's points lie inside its tensor, and its gate is not ±0."""
        tests = [self._is_open(gate)] if gate else []
        for axis, point in window.points.items():
            end = window.tensor.size(axis)
            if point is not start(axis) or end is not size(axis):  # an item's position always does
                tests += self._is_inside(self.bind(point), end)
        return _all(tests)

    def gathered(
        self, window: Window, dimension: str, element: Element, layout: Layout
    ) -> Gathered:
        """Where a thread's element of a gather's positions leads."""
        machine, positions = self._machine, window.gathered[dimension]
        owners = layout.owned_by(THREAD, axes_of(positions))
        is_common = all(digit.stride % machine.wave_size == 0 for digit in owners)
        is_common = is_common and not layout.owned_by(LANE, axes_of(positions))
        at = machine.integer(element, is_common)
        exists = _all(self._is_inside(at, window.tensor.size(dimension)))
        return Gathered(
            dimension, machine.materialize(expr.select(exists, at, 0)), exists, is_common
        )

    def is_first_holder(self, layout: Layout, axes: Collection[str]) -> Int:
        """Whether no earlier thread holds the same elements of a value over `axes`.

        Only threads that are dealt elements by number can hold copies, so others always do.
        """
        if layout.digits and not layout.owned_by(THREAD, layout.digits):
            return 1
        thread, tests, covered = self._machine.thread, [], 1
        for _, radix, stride in layout.owned_by(THREAD, axes):
            tests.append(expr.less(thread % stride, covered))
            covered = stride * radix
        for _, radix, _ in layout.owned_by(WORKGROUP, layout.digits):
            if not layout.owned_by(WORKGROUP, axes):
                tests.append(expr.less(self._machine.workgroup % radix, 1))
        return _all([*tests, expr.less(thread, covered)])

    def _is_inside(self, at: Int, end: Int) -> list[Int]:
        return [expr.less(-1, at), expr.less(at, self.bind(end))]

    def _bound(self, x: Expr) -> Int | None:
        names = expr.symbols(x)
        if x.low >= 0 and all(isinstance(name, str) for name in names):
            return self._machine.host("_".join(sorted(names)), x)
        if x.op != "symbol":
            return None
        (name,) = names
        if isinstance(name, Start):
            return self._starts[name.axis]
        if name not in self._loaded:
            is_searched = isinstance(name, Holder)
            self._loaded[name] = self._holder(name) if is_searched else self._index(name.window)
        return self._loaded[name]

    def _index(self, window: Window) -> Int:
        return self._machine.load_index(window, self.bind, self.exists(window))

    def _holder(self, name: Holder) -> Int:
        machine, groups = self._machine, name.starts.size(name.starts.axes[0])
        number = machine.materialize(self.bind(name.number))
        low, count = machine.variable(0), machine.variable(self.bind(groups))
        steps = self.bind(expr.maximum(expr.bit_length(expr.maximum(groups - 1, 0)), 1))
        with machine.repeat("bisect", steps):
            middle = machine.materialize(low + count // 2)
            start = machine.load_index(Window(name.starts, (middle,)), lambda x: x, 1)
            is_early = expr.at_most(expr.maximum(start, 0) // name.block, number - middle)
            following = machine.materialize(expr.select(is_early, middle, low))
            machine.assign(count, (count + 1) // 2)
            machine.assign(low, following)
        return machine.materialize(low)

    def _is_open(self, gate: Node) -> Int:
        bits, magnitude = gate.source.bits, 2 ** (31 if gate.dtype.kind == "float" else 32)
        if gate.dtype.bits == 64:
            nonzero = bits % 2**32 | bits // 2**32 % magnitude
        else:
            nonzero = bits % magnitude
        return self._machine.host(f"{gate.source.name}_is_set", expr.select(nonzero, 1, 0))


def item_indices(machine: Machine, program: Program, tile: Place) -> Indices:
    """Those of the item whose position, in tiles, is `tile`."""
    extents = program.items
    return Indices(machine, {a: machine.materialize(tile[a]) * (extents[a] or 1) for a in tile})


def _all(tests: list[Int]) -> Int:
    holds: Int = 1
    for test in tests:
        holds = expr.select(holds, test, 0)
    return holds
