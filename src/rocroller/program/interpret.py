"""What a Program computes, tile by tile, in NumPy. Back ends are held to this."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocroller import expr
from rocroller.command import Node
from rocroller.command.node import identity, in_order
from rocroller.command.reference import cast, operate, reduced, reduced_in_blocks
from rocroller.expr import Expr, Int
from rocroller.program.ir import Loop, Program, Store, Trip, roots_of
from rocroller.program.values import (
    GROUP,
    GROUP_END,
    Blocks,
    FromMemory,
    Holder,
    InBlocks,
    Reduction,
    Span,
    Start,
    Through,
    Window,
    gate_of,
)

_Values = dict[Node, np.ndarray]  # each has a dimension for every axis of the Program


def interpret(
    program: Program, arguments: Mapping[str, Any], sizes: Mapping[str, int], parts: int = 1
) -> None:
    """Runs every item, and writes the outputs in place.

    `arguments` has each scalar, and each tensor as an array of its elements. A loop that may be
    split is run in so many `parts`.
    """
    counts = expr.evaluator(program.ends.values())(sizes)
    ends = {**sizes, **dict(zip(program.ends, counts, strict=True))}
    starts = {axis: range(0, ends[axis], extent or 1) for axis, extent in program.items.items()}
    with np.errstate(all="ignore"):
        for own in _groups(program, arguments, sizes) if program.groups else [{}]:
            for corner in itertools.product(*(starts | own).values()):
                place = dict(zip(starts | own, corner, strict=True))
                _Item(program, arguments, sizes, place, parts).run()


def _groups(
    program: Program, arguments: Mapping[str, Any], sizes: Mapping[str, int]
) -> Iterator[dict[str, range]]:
    """Where the items of each group start."""
    assert program.groups
    ends = np.clip(arguments[program.groups.ends.name], 0, sizes["m"]).tolist()
    edges = [0, *ends, *[sizes["m"]] * program.groups.fills]
    for group, (first, end) in enumerate(itertools.pairwise(edges)):
        rows = range(first, end, program.extents["m"])
        yield {"m": rows, GROUP: range(group, group + 1), GROUP_END: range(end, end + 1)}


class _Item:
    def __init__(
        self,
        program: Program,
        arguments: Mapping[str, Any],
        sizes: Mapping[str, int],
        starts: dict[str, int],
        parts: int,
    ) -> None:
        self._program, self._arguments, self._sizes = program, arguments, sizes
        self._starts, self._parts, self._axes = starts, parts, list(program.extents)

    def run(self) -> None:
        results: _Values = {}
        for _, alike in itertools.groupby(self._program.statements, type):
            statements = tuple(alike)
            # Adjacent stores follow all their loads, so that one may overwrite an input.
            stores = [each for each in statements if isinstance(each, Store)]
            found = self._evaluate(roots_of(stores), results)
            for statement in statements:
                if isinstance(statement, Loop):
                    state = self._loop(statement, results)
                    results |= zip(statement.carried("result"), state, strict=True)
                else:
                    self._store(statement, found)

    def _loop(self, loop: Loop, results: _Values) -> list[np.ndarray]:
        def values(roots: Sequence[Node], given: _Values) -> list[np.ndarray]:
            found = self._evaluate(roots, results | given)
            return [found[root] for root in roots]

        def run(trips: Sequence[tuple[Trip, int]]) -> list[np.ndarray]:
            state = values(loop.init, {})
            for trip, number in trips:
                self._starts[loop.span.axis] = self._number(loop.first) + number * loop.span.extent
                found = self._evaluate(
                    trip.roots, results | dict(zip(loop.state, state, strict=True))
                )
                for store in trip.stores:
                    self._store(store, found)
                state = [found[value] for value in trip.next]
            return state

        def merge(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
            sides = (*loop.carried("left"), *loop.carried("right"))
            return values(loop.merge, dict(zip(sides, left + right, strict=True)))

        trips = [
            (trip, self._number(first) + number)
            for trip, first, count in loop.stretches()
            for number in range(self._number(count))
            if GROUP not in self._starts or self._starts[GROUP] < self._sizes["b"]
        ]
        parts = self._parts if loop.merge else 1
        return functools.reduce(merge, (run(trips[part::parts]) for part in range(parts)))

    def _evaluate(self, roots: Sequence[Node], given: _Values) -> _Values:
        values = dict(given)
        for node in in_order(roots):
            if node not in values:
                values[node] = cast(self._node(node, values), node.dtype)
        return values

    def _node(self, node: Node, values: _Values) -> Any:
        args = [values[arg] for arg in node.args]
        if node.op == "load":
            gate = gate_of(node)
            return 0 if gate and values[gate] == 0 else self._load(node.source, values)
        if node.op == "scalar":
            return self._arguments[node.source.name]
        if node.op == "integer":
            return self._number(node.source)
        if node.op == "iota":
            return self._positions(node.source)
        if isinstance(node.source, Reduction):
            return self._reduction(node, *args)
        if node.op == "dot":
            return self._dot(node, *args)
        return operate(node, *args)

    def _reduction(self, node: Node, elements: np.ndarray) -> Any:
        op, span, block = node.source
        inside = np.where(self._exists(span), elements, operate(identity(op, node.dtype)))
        if node.op == "reduce":
            return reduced(op, inside, node.dtype, self._axes.index(span.axis))
        node.source.check_tile()
        return reduced_in_blocks(op, inside, node.dtype, self._axes.index(span.axis), block)

    def _dot(self, node: Node, addend: np.ndarray, *factors: np.ndarray) -> np.ndarray:
        exact = np.float64 if node.dtype.kind == "float" else np.int64
        terms = functools.reduce(np.multiply, (factor.astype(exact) for factor in factors))
        inside = np.where(self._exists(node.source), terms, 0)
        return addend.astype(exact) + inside.sum(self._axes.index(node.source.axis), keepdims=True)

    def _load(self, window: Window, values: _Values) -> np.ndarray:
        array = np.asarray(self._arguments[window.tensor.name])
        inside, *positions = self._elements(window, array, values)
        elements = np.zeros(inside.shape, array.dtype)
        elements[inside] = array[tuple(position[inside] for position in positions)]
        return elements

    def _store(self, store: Store, values: _Values) -> None:
        array = self._arguments[store.window.tensor.name]
        inside, *positions = self._elements(store.window, array, values)
        elements = np.broadcast_to(values[store.value], inside.shape)[inside]
        where = tuple(position[inside] for position in positions)
        array[where] = elements if where else elements.item()

    def _elements(self, window: Window, array: np.ndarray, values: _Values) -> Sequence[np.ndarray]:
        """Which elements of a window exist, then their positions along each of the array's axes."""
        inside = np.ones([1] * len(self._axes), bool)
        for span in window.masks:
            inside = inside & self._exists(span)
        positions = []
        for subscript, extent in zip(window.subscripts, array.shape, strict=True):
            x, block = subscript if isinstance(subscript, Blocks) else (subscript, 1)
            if isinstance(x, Span):
                position = self._positions(x) // block
            elif isinstance(x, Through):
                position = values[x.positions]
            elif isinstance(x, InBlocks):
                position = self._positions(x.span) % x.block
            else:
                position = values[x] if isinstance(x, Node) else np.array(self._number(x))
            inside = inside & (position >= 0) & (position < extent)
            positions.append(position)
        return np.broadcast_arrays(inside, *positions)

    def _positions(self, span: Span) -> np.ndarray:
        shape = [span.extent if axis == span.axis else 1 for axis in self._axes]
        return (self._number(span.start) + np.arange(span.extent)).reshape(shape)

    def _exists(self, span: Span) -> np.ndarray:
        return self._positions(span) < self._number(span.limit)

    def _number(self, x: Int) -> int:
        number = expr.substitute(x, self._symbol)
        assert isinstance(number, int)
        return number

    def _symbol(self, x: Expr) -> int | None:
        if x.op != "symbol":
            return None
        (name,) = x.args
        if isinstance(name, FromMemory):
            return int(self._load(name.window, {}).item())
        if isinstance(name, Holder):
            return self._holder(name)
        return self._starts[name.axis] if isinstance(name, Start) else self._sizes[name]

    def _holder(self, name: Holder) -> int:
        starts, number = self._arguments[name.starts.name], self._number(name.number)
        low, count = 0, len(starts)
        while count > 1:
            middle = low + count // 2
            if max(int(starts[middle]), 0) // name.block <= number - middle:
                low = middle
            count -= count // 2
        return low
