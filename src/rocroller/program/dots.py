"""A loop of dots, as both makers' pipeliners take it.

They keep the loop's loads in flight on their way to the matrix unit, so they need to know which
windows meet in which dot. Any number of dots may share operands, or add to one accumulator.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rocroller.command import Node
from rocroller.command.node import ProductTypes
from rocroller.command.tensor import size
from rocroller.dtypes import DType
from rocroller.errors import UnsupportedError
from rocroller.program.ir import Loop, Program, Store, Window, axes_of, start


class Factor(NamedTuple):
    """One side of a dot. Its scale is a window, one scalar or constant for it all, or None."""

    window: Window
    scale: Window | Node | None


class Dot(NamedTuple):
    """Adds to the loop's state number `accumulator`. Its factors run along the two `axes`."""

    factors: tuple[Factor, Factor]
    accumulator: int


@dataclass(frozen=True)
class DotLoop:
    """A Program that sums dots from zero in one loop, and then stores functions of the sums."""

    program: Program
    loop: Loop
    axes: tuple[str, str]  # of the accumulators; a Solution calls them m and n
    dots: tuple[Dot, ...]

    @property
    def depth_axis(self) -> str:
        """The one that is summed over, which a Solution calls k."""
        return self.loop.span.axis

    @property
    def dtype(self) -> DType:
        """Of the accumulators."""
        return self.loop.state[0].dtype

    @property
    def types(self) -> ProductTypes:
        a, b = (factor.window.tensor.dtype for factor in self.dots[0].factors)
        is_scaled = any(factor.scale for dot in self.dots for factor in dot.factors)
        return ProductTypes(a, b, self.dtype, is_scaled)

    @property
    def tile(self) -> dict[str, int]:
        """Its extent along the two axes and the depth."""
        return {axis: self.program.extents[axis] for axis in (*self.axes, self.depth_axis)}

    @cached_property
    def epilogue_windows(self) -> list[Window]:
        """Those that are stored, and those that are loaded after the loop."""
        return [each for each in self.program.windows if self.depth_axis not in each.axes]

    @cached_property
    def results(self) -> tuple[Node, ...]:
        return self.loop.carried("result")

    @property
    def stores(self) -> list[Store]:
        return self.program.stores

    def factors(self, side: int) -> list[Factor]:
        """The different ones that run along the first axis, or the second."""
        return list(dict.fromkeys(dot.factors[side] for dot in self.dots))

    def other_axis(self, axis: str) -> str:
        return self.axes[1 - self.axes.index(axis)]


def dot_loop(program: Program) -> DotLoop | None:
    """The Program's loop of dots, if it has a dot. What no pipeliner takes is refused."""
    if not any(node.op == "dot" for node in program.nodes):
        return None
    loop = program.statements[0]
    axes = [axis for axis, extent in program.items.items() if extent]
    _need(isinstance(loop, Loop) and len(program.loops) == 1, "one loop, before all stores")
    assert isinstance(loop, Loop)
    _need(len(axes) == 2, "a tile of two axes")
    _need(loop.first == 0 and not loop.edge_trip and not loop.trip.stores, "trips that are alike")
    _need(all(map(_is_zero, loop.init)), "accumulators that start at zero")
    _need(_merges_by_adding(loop), "parts that merge by adding")
    dots = [dot for number in range(len(loop.state)) for dot in _dots_of(loop, number, axes)]
    _need(len(dots) == sum(node.op == "dot" for node in program.nodes), "no dot outside it")
    _need(not any(node.op == "reduce" for node in program.nodes), "no reduction")
    _need(all(map(_is_plain, program.windows)), "plain windows")
    kinds = {
        (loop.state[dot.accumulator].dtype, *(side.window.tensor.dtype for side in dot.factors))
        for dot in dots
    }
    if len(kinds) > 1:
        raise UnsupportedError("one kernel's products must have the same types; compile two")
    return DotLoop(program, loop, (axes[0], axes[1]), tuple(dots))


def _dots_of(loop: Loop, number: int, axes: list[str]) -> list[Dot]:
    """Those that one trip adds to an accumulator, in order."""
    dots: list[Dot] = []
    value = loop.trip.next[number]
    while value.op == "dot" and value.source == loop.span:
        value, a, b, *scales = value.args
        pairs = zip((a, b), scales or (None, None), strict=True)
        found = {axes_of(data): (data, scale) for data, scale in pairs}
        wanted = [tuple(sorted((axis, loop.span.axis))) for axis in axes]
        _need(found.keys() == {*wanted}, "an operand along each axis of the tile")
        first, second = (_factor(*found[its]) for its in wanted)
        dots.insert(0, Dot((first, second), number))
    _need(bool(dots) and value is loop.state[number], "only dots in its trips")
    return dots


def _factor(data: Node, scale: Node | None) -> Factor:
    _need(data.op == "load" and not data.args, "operands that are plain loads")
    _need(data.source.contiguous is not None, "operands that are contiguous along an axis")
    if scale is None or scale.op in ("scalar", "constant"):
        return Factor(data.source, scale)
    _need(scale.op == "load" and axes_of(scale) == axes_of(data), "a scale for each row")
    return Factor(data.source, scale.source)


def _is_plain(window: Window) -> bool:
    """Whether it is the item's own part of a tensor, whole and in place."""
    is_own = all(point is start(axis) for axis, point in window.points.items())
    is_whole = all(span.limit is size(axis) for axis, span in window.spans.items())
    is_moved = any(span.is_moved for span in window.spans.values())
    return is_own and is_whole and not is_moved and not window.gathers


def _merges_by_adding(loop: Loop) -> bool:
    pairs = zip(loop.carried("left"), loop.carried("right"), strict=True)
    sums = map(_unconverted, loop.merge)
    return bool(loop.merge) and all(
        total.op == "add" and {*map(_unconverted, total.args)} == {*pair}
        for total, pair in zip(sums, pairs, strict=True)
    )


def _unconverted(value: Node) -> Node:
    return value.args[0] if value.op == "convert" else value


def _is_zero(value: Node) -> bool:
    return value.op == "constant" and value.source == 0


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise UnsupportedError(f"a loop of dots is compiled only if it has {what}")
