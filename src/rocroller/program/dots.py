"""A loop of dots, as both makers' pipeliners take it.

They keep the loop's loads in flight on their way to the matrix unit, so they need to know which
windows meet in which dot. Any number of dots may share operands, or add to one accumulator.
An *opening* loop may come first, with other operands of the same kinds and the same accumulators.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from rocroller.command import Node
from rocroller.command.node import constant, in_order
from rocroller.command.product import MX_BLOCK, ProductTypes, ScaleFormat, Scaling, scale_format
from rocroller.dtypes import DType, bf16, e5m3, e8m0, xf32
from rocroller.errors import UnsupportedError
from rocroller.program.ir import Loop, Program, Store, roots_of
from rocroller.program.values import GROUP, GROUP_END, Window, axes_of, gate_of, start
from rocroller.target import Target


class Factor(NamedTuple):
    """One side of a dot. Its scale is a window, one scalar for it all, or None.

    A factor that is `dequantised` takes its zero points and scales first, and is rounded to that
    type. Any other goes to the matrix unit as it is stored, which reads less of one `in_xf32`.
    """

    window: Window
    scale: Window | Node | None
    zero: Window | None = None
    dequantised: DType | None = None
    in_xf32: bool = False

    @property
    def dtype(self) -> DType:
        """Of what is multiplied."""
        return xf32 if self.in_xf32 else self.dequantised or self.window.tensor.dtype

    @property
    def windows(self) -> dict[str, Window]:
        """By their roles. The small ones come first."""
        roles = {"scale": self.scale, "zero": self.zero, "data": self.window}
        return {role: x for role, x in roles.items() if isinstance(x, Window)}

    @property
    def rows(self) -> Node | None:
        """If they are gathered: where it, its scales and its zero points have each."""
        return next(iter(self.window.gathers), None)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and the k that share a scale."""
        if not isinstance(self.scale, Window):
            return MX_BLOCK
        rows, depth = map(self.scale.block, self.scale.spans)
        return rows, depth

    @property
    def scaling(self) -> Scaling:
        codes, scale = self.window.tensor.dtype, self.scale
        if isinstance(scale, Window):
            return Scaling(codes, scale.tensor.dtype, self.block)
        return Scaling(codes, scale.dtype if scale else e8m0, None)

    @property
    def is_mx(self) -> bool:
        """Whether it is a microscaling format of OCP's, or plain elements of one."""
        return scale_format([self.scaling], [self.scaling]) == ScaleFormat()


class Dot(NamedTuple):
    """Adds to the loop's state number `accumulator`. Its factors run along the two `axes`."""

    factors: tuple[Factor, Factor]
    accumulator: int


class Opening(NamedTuple):
    """A loop that is never split. The first part of the main loop starts from `starts`."""

    dots: DotLoop
    starts: tuple[Node, ...]  # each a function of scalars, and of the result with its number
    totals: tuple[Node, ...]  # what the accumulators hold after both loops

    @property
    def only_scales(self) -> bool:
        """Whether the starts of a sum's parts add up to the start of the sum."""
        varying = (node for node in in_order(self.starts) if axes_of(node))
        return all(node.op in ("result", "neg", "mul") for node in varying)


@dataclass(frozen=True)
class DotLoop:
    """A loop that sums dots, in a Program that then stores functions of the sums."""

    program: Program
    loop: Loop
    axes: tuple[str, str]  # of the accumulators; a Solution calls them m and n
    dots: tuple[Dot, ...]
    opening: Opening | None = None

    @property
    def depth_axis(self) -> str:
        """The one that is summed over, which a Solution calls k."""
        return self.loop.span.axis

    @property
    def dtype(self) -> DType:
        """Of the accumulators."""
        return self.loop.state[0].dtype

    @cached_property
    def types(self) -> ProductTypes:
        a, b = (factor.dtype for factor in self.dots[0].factors)
        scaled = [x for x in self.all_factors if x.scale and not x.dequantised]
        if not scaled:
            return ProductTypes(a, b, self.dtype, is_scaled=False)
        if format_ := scale_format(*([x.scaling for x in self.factors(side)] for side in (0, 1))):
            return ProductTypes(a, b, self.dtype, True, scale_format=format_)
        return ProductTypes(a, b, self.dtype, False, math.gcd(*(x.block[1] for x in scaled)))

    @property
    def all_factors(self) -> list[Factor]:
        return [*self.factors(0), *self.factors(1)]

    def dequantised(self, dtype: DType) -> DotLoop:
        """The same, with every factor made `dtype` first. That type must hold them exactly."""
        return self.with_factors(lambda factor: factor._replace(dequantised=dtype))

    def with_factors(self, new: Callable[[Factor], Factor]) -> DotLoop:
        dots = tuple(Dot((new(a), new(b)), accumulator) for (a, b), accumulator in self.dots)
        first = self.opening and self.opening._replace(dots=self.opening.dots.with_factors(new))
        return replace(self, dots=dots, opening=first)

    @property
    def tile(self) -> dict[str, int]:
        """Its extent along the two axes and the depth."""
        return {axis: self.program.extents[axis] for axis in (*self.axes, self.depth_axis)}

    @cached_property
    def epilogue_windows(self) -> list[Window]:
        """Those that are stored, and those that are loaded after the loop."""
        loaded = (node.source for node in in_order(roots_of(self.stores)) if node.op == "load")
        own = {*loaded, *(store.window for store in self.stores)}
        return [each for each in self.program.windows if each in own]

    @cached_property
    def results(self) -> tuple[Node, ...]:
        return self.opening.totals if self.opening else self.loop.carried("result")

    @cached_property
    def form(self) -> list[object]:
        """All that decides how its operands lie in LDS, and which of them each dot takes."""
        sides = [self.factors(0), self.factors(1)]
        return [
            (dot.accumulator, side.index(factor), factor.window.contiguous)
            for dot in self.dots
            for side, factor in zip(sides, dot.factors, strict=True)
        ]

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
    count = len(program.loops)
    are_first = all(isinstance(each, Loop) for each in program.statements[:count])
    _need(count in (1, 2) and are_first, "one loop and perhaps an opening one, before all stores")
    *earlier, main = loops = [_dot_loop(program, loop) for loop in program.loops]
    _need(_merges_by_adding(main.loop), "parts that merge by adding")
    in_loops = sum(len(each.dots) for each in loops)
    _need(in_loops == sum(node.op == "dot" for node in program.nodes), "no dot outside it")
    _need(not any(node.op == "reduce" for node in program.nodes), "no reduction")
    _need(all(map(_is_plain, program.windows)), "plain windows")
    kinds = {
        (each.loop.state[dot.accumulator].dtype, *(x.dtype for x in dot.factors))
        for each in loops
        for dot in each.dots
    }
    if len(kinds) > 1 or len({each.types for each in loops}) > 1:
        raise UnsupportedError("one kernel's products must have the same types; compile two")
    return replace(main, opening=_opening(earlier[0], main)) if earlier else main


def dot_loop_on(target: Target, program: Program) -> DotLoop | None:
    """The same, with MX operands dequantised if the chip cannot multiply them as they are."""
    dots = dot_loop(program)
    return dots.dequantised(bf16) if dots and lacks_mx(dots.types, target) else dots


def lacks_mx(types: ProductTypes, target: Target) -> bool:
    """Whether these are MX or NVFP4 operands that no instruction takes. bf16 holds them.

    Nothing but an instruction decodes e5m3, so that is refused.
    """
    is_mx = types.is_scaled or min(types.a.bits, types.b.bits) < 8
    is_ocp = types.scale_format == ScaleFormat()
    takers = (x.scaled if is_ocp else x.takes_whole_scales for x in target.instructions)
    lacks = is_mx and not any(takers)
    if lacks and e5m3 in types.scale_format:
        raise UnsupportedError(f"{target.name} takes no scales in e5m3; use e4m3 or e8m0")
    return lacks


def needed_types(program: Program, dots: DotLoop | None) -> dict[DType, str]:
    """Those of `Program.types` that the chip works in. A loop of dots decodes the others."""
    if not dots:
        return program.types
    needed = {node.dtype for node in in_order(roots_of(program.stores)) if node.op != "encode"}
    needed |= {factor.dtype for factor in dots.all_factors}
    return {dtype: name for dtype, name in program.types.items() if dtype in needed}


def _dot_loop(program: Program, loop: Loop) -> DotLoop:
    axes = [axis for axis, extent in program.items.items() if extent]
    _need(len(axes) == 2, "a tile of two axes")
    _need(loop.first == 0 and not loop.edge_trip and not loop.trip.stores, "trips that are alike")
    _need(all(map(_is_zero, loop.init)), "accumulators that start at zero")
    dots = [dot for number in range(len(loop.state)) for dot in _dots_of(loop, number, axes)]
    return DotLoop(program, loop, (axes[0], axes[1]), tuple(dots))


def _opening(first: DotLoop, main: DotLoop) -> Opening:
    if (first.depth_axis, first.form) != (main.depth_axis, main.form):
        raise UnsupportedError(
            "products that are added must share their operands alike, and lay them out alike; "
            "compile a kernel for each K"
        )
    roots = roots_of(main.stores)
    totals = {x.args[0]: x for x in in_order(roots) if x.op == "add" and x.args[0] in main.results}
    is_summed = len(totals) == len(main.results)
    rest = in_order(roots, lambda node: node in totals.values())
    _need(is_summed and not any(x.op == "result" for x in rest), "an opening loop added to it")
    ordered = tuple(totals[result] for result in main.results)
    for total, own in zip(ordered, first.results, strict=True):
        leaves = {x for x in in_order(total.args[1:]) if not x.args or x.op == "load"}
        is_own = {x for x in leaves if x.op not in ("constant", "scalar")} == {own}
        _need(is_own, "nothing but scalars between the two loops")
    return Opening(first, tuple(total.args[1] for total in ordered), ordered)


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
    """From a load, or from `((load - zero) * scale).astype(dtype)`, with or without those two."""
    in_xf32 = data.dtype is xf32
    dtype, zero = data.dtype if data.op == "convert" and not in_xf32 else None, None
    data = _unconverted(data)
    if dtype and data.op == "mul" and scale is None:
        data, scale = map(_unconverted, data.args)
    if dtype and data.op == "sub":
        data, zero = map(_unconverted, data.args)
    _need(data.op == "load" and not gate_of(data), "operands that are plain loads")
    _need(data.source.contiguous is not None, "operands that are contiguous along an axis")
    _need(not dtype or data.dtype.bits <= 8, "conversions only of narrow operands")
    if scale and scale.op == "constant":
        _need(scale is constant(1, scale.dtype), "no constant scale")
        scale = None
    per_block = [x for x in (scale, zero) if x and x.op != "scalar"]
    are_alike = all(x.op == "load" and axes_of(x) == axes_of(data) for x in per_block)
    _need(are_alike and (not zero or zero in per_block), "a scale for each row")
    window = scale.source if scale and scale in per_block else scale
    return Factor(data.source, window, zero.source if zero else None, dtype, in_xf32)


def _is_plain(window: Window) -> bool:
    """Whether it is the item's own part of a tensor: all of it, or all that its group has."""
    spans, size = window.spans, window.tensor.size
    is_own = all(point in (start(axis), start(GROUP)) for axis, point in window.points.items())
    is_whole = all(span.limit in (size(axis), start(GROUP_END)) for axis, span in spans.items())
    is_moved = any(span.is_moved for span in spans.values())
    return is_own and is_whole and not is_moved and window.gathered.keys() <= spans.keys()


def _merges_by_adding(loop: Loop) -> bool:
    pairs = zip(loop.carried("left"), loop.carried("right"), strict=True)
    sums = map(_unconverted, loop.merge)
    return bool(loop.merge) and all(
        total.op == "add" and {*map(_unconverted, total.args)} == {*pair}
        for total, pair in zip(sums, pairs, strict=True)
    )


def _unconverted(value: Node) -> Node:
    while value.op in ("convert", "bitcast"):
        value = value.args[0]
    return value


def _is_zero(value: Node) -> bool:
    return value.op == "constant" and value.source == 0


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise UnsupportedError(f"a loop of dots is compiled only if it has {what}")
