"""Writing a Program in Python.

builder = Builder()
m, n = builder.items(m=128, n=128)

def step(k, total):
    return [dot(load(window(a, m, k)), load(window(b, n, k)), k, total)]

(total,) = builder.loop(step, [full(0, f32, m, n)], "k", 64, merge=add)
builder.store(window(out, m, n), total.astype(bf16))
builder.finish()
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rocroller import expr
from rocroller.command import Groups, Node, Scalar, Tensor, node
from rocroller.command.expand import call, expand
from rocroller.command.tensor import size
from rocroller.dtypes import DType, e8m0, i32, i64
from rocroller.expr import Expr, Int
from rocroller.program.check import check
from rocroller.program.ir import Loop, Program, Statement, Store, Trip
from rocroller.program.values import (
    GROUP,
    GROUP_END,
    Carried,
    FromMemory,
    Holder,
    Reduction,
    Span,
    Window,
    axes_of,
    start,
)


def _operator(op: str, swapped: bool = False) -> Callable[[Tile, Any], Tile]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


@dataclass(frozen=True)
class Tile:
    """A value, with Python's operators. It is held along `spread` even if it does not vary so."""

    node: Node
    spread: tuple[str, ...] = ()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__ = _operator("and")

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def astype(self, dtype: DType) -> Tile:
        return Tile(node.convert(self.node, dtype))


def window(tensor: Tensor, *subscripts: Any) -> Window:
    return Window(tensor, tuple(x.node if isinstance(x, Tile) else x for x in subscripts))


def whole(axis: str, extent: int, over: str | None = None) -> Span:
    """The first `extent` positions of an axis, which has the size named `over` or its own."""
    return Span(axis, extent, 0, size(over or axis))


def load(source: Window, unless_zero: Tile | None = None) -> Tile:
    gate = (unless_zero.node,) if unless_zero else ()
    return Tile(node.node("load", source.tensor.dtype, (*source.gathers, *gate), source))


def index(source: Window) -> Int:
    """An i32 in memory, at a single point, for use in subscripts and limits."""
    return expr.symbol(FromMemory(source), expr.INDEX_MAX, -expr.INDEX_MAX)


def holder(starts: Tensor, block: int, number: Int) -> Int:
    """The group that a block belongs to, as `Holder` explains."""
    return expr.symbol(Holder(starts, block, number), expr.INDEX_MAX)


def scalar(argument: Scalar) -> Tile:
    return Tile(node.scalar(argument))


def full(value: float, dtype: DType, *spans: Span) -> Tile:
    return Tile(node.constant(value, dtype), tuple(span.axis for span in spans))


def iota(span: Span) -> Tile:
    return Tile(node.node("iota", i32, (), span))


def integer(x: Int) -> Tile:
    return Tile(node.node("integer", i32, (), x) if isinstance(x, Expr) else node.constant(x, i32))


def apply(op: str, *operands: Any) -> Tile:
    """A primitive or a function. Numbers and index expressions take the type of the tiles."""
    (expanded,) = expand([call(op, *_nodes(operands))])
    return Tile(expanded)


def where(test: Tile, a: Any, b: Any) -> Tile:
    return Tile(node.select(test.node, *_nodes((a, b))))


def saturated(index: Tile) -> Tile:
    """An i32 or an i64 as the nearest i32."""
    if index.dtype is not i64:
        return index
    low, high = map(Tile, node.words(index.node))
    sign = apply("shr", high, 31)
    fits = apply("eq", high, apply("shr", low, 31))
    return where(fits, low, apply("xor", sign, expr.INDEX_MAX))


def clamped(index: Tile, most: Int) -> Tile:
    """The same, from 0 to `most`."""
    return apply("minimum", apply("maximum", saturated(index), 0), most)


def dot(
    a: Tile, b: Tile, span: Span, addend: Tile, scales: Sequence[Tile | None] = (None, None)
) -> Tile:
    """`addend` plus the sum over `span` of a * b, each times its scale if it has one."""
    factors = [(x or full(1, e8m0)).node for x in scales] if any(scales) else []
    args = (addend.node, a.node, b.node, *factors)
    return Tile(node.node("dot", addend.dtype, args, span))


def reduce(op: str, value: Tile, span: Span) -> Tile:
    return Tile(node.node("reduce", value.dtype, (value.node,), Reduction(op, span)))


def reduce_blocks(op: str, value: Tile, span: Span, block: int) -> Tile:
    return Tile(node.node("reduce_blocks", value.dtype, (value.node,), Reduction(op, span, block)))


def add(left: Sequence[Tile], right: Sequence[Tile]) -> list[Tile]:
    """The merge of loops that sum."""
    return [_sum(a, b) for a, b in zip(left, right, strict=True)]


def _sum(a: Tile, b: Tile) -> Tile:
    return (a.astype(a.dtype.wide) + b.astype(a.dtype.wide)).astype(a.dtype)


def _nodes(operands: Sequence[Any]) -> list[Node]:
    dtype = next(x.dtype for x in operands if isinstance(x, Tile))
    tiles = (integer(x).astype(dtype) if isinstance(x, Expr) else x for x in operands)
    return [x.node if isinstance(x, Tile) else node.constant(x, dtype) for x in tiles]


class Builder:
    """Collects a Program's statements."""

    def __init__(self) -> None:
        self._items: dict[str, int | None] = {}
        self._ends: dict[str, Int] = {}
        self._groups: Groups | None = None
        self._statements: list[Statement] = []

    def items(self, limits: Mapping[str, Int] | None = None, **extents: int | None) -> list[Any]:
        """For each axis, the present item's Span, or with an extent of None its position."""
        self._items = extents
        return [
            Span(axis, extent, start(axis, extent), _limit(axis, (limits or {}).get(axis)))
            if extent
            else start(axis)
            for axis, extent in extents.items()
        ]

    def items_until(self, ends: Mapping[str, Int], **extents: int) -> list[Span]:
        """In place of `items`, along axes that end where the host says."""
        self._items, self._ends = dict(extents), dict(ends)
        return [Span(a, extent, start(a, extent), ends[a]) for a, extent in extents.items()]

    def grouped_items(self, groups: Groups, m: int, n: int) -> tuple[Int, Span, Span]:
        """In place of `items`: the present item's group and its spans. That of m is the group's."""
        self._groups, (_, columns) = groups, self.items(m=m, n=n)
        return start(GROUP), Span("m", m, start("m"), start(GROUP_END)), columns

    def numbered_items(self, **counts: Int) -> list[Int]:
        """In place of `items`: the present item's number along axes that no tensor has."""
        self._items, self._ends = dict.fromkeys(counts, 1), counts
        return [*map(start, counts)]

    def store(self, destination: Window, value: Tile) -> None:
        self._statements.append(Store(destination, value.node))

    def loop(
        self,
        step: Callable[..., Sequence[Tile] | None],
        init: Sequence[Tile],
        axis: str,
        extent: int,
        *,
        over: str | None = None,
        first: Int = 0,
        stop: Int | None = None,
        plain_from: Int = 0,
        plain_until: Int | None = None,
        merge: Callable[[Sequence[Tile], Sequence[Tile]], Sequence[Tile]] | None = None,
    ) -> list[Tile]:
        """The state after `step(span, *state)` has run for each `extent` positions of an axis.

        The axis has the size named `over`, by default its own. `Loop` explains the rest.
        """
        here = start(axis, math.gcd(extent, expr.divisor(first)))
        span = Span(axis, extent, here, _limit(over or axis, stop))
        number = sum(isinstance(each, Loop) for each in self._statements)
        state = tuple(_state(number, i, value) for i, value in enumerate(init))
        loop = Loop(span, first, state, _unwrapped(init), self._trip(step, span, state))
        if plain_until is not None:
            edge_trip = self._trip(step, replace(span, edge=True), state)
            loop = replace(
                loop, edge_trip=edge_trip, plain_from=plain_from, plain_until=plain_until
            )
        if merge:
            left, right = ([*map(Tile, loop.carried(side))] for side in ("left", "right"))
            loop = replace(loop, merge=_unwrapped(merge(left, right)))
        self._statements.append(loop)
        return [*map(Tile, loop.carried("result"))]

    def finish(self) -> Program:
        program = Program(self._items, tuple(self._statements), self._ends, self._groups)
        check(program)
        return program

    def _trip(self, step: Callable[..., Any], span: Span, state: tuple[Node, ...]) -> Trip:
        outer, self._statements = self._statements, []
        following = step(span, *map(Tile, state)) or ()
        inner, self._statements = self._statements, outer
        stores = tuple(each for each in inner if isinstance(each, Store))
        assert len(stores) == len(inner), "loops do not nest"
        return Trip(_unwrapped(following), stores)


def _limit(axis: str, stop: Int | None) -> Int:
    return size(axis) if stop is None else expr.minimum(stop, size(axis))


def _state(loop: int, number: int, init: Tile) -> Node:
    axes = tuple(sorted({*axes_of(init.node), *init.spread}))
    return node.node("state", init.dtype, (), Carried(loop, number, axes))


def _unwrapped(tiles: Sequence[Tile]) -> tuple[Node, ...]:
    return tuple(tile.node for tile in tiles)
