"""From portions, whose elements read at any positions, to a Command, whose tensors have axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rocroller.command import Command, Node, Tensor, node
from rocroller.command.expand import call
from rocroller.command.shorthand import op
from rocroller.command.tensor import TABLE
from rocroller.dtypes import i32, i64
from rocroller.torch.compiler import elements, words
from rocroller.torch.compiler.indexing import Affine
from rocroller.torch.compiler.loops import Merged, Portion, common_stride
from rocroller.torch.compiler.sizes import Size, largest, quotient, tidy, volume, whole_factor
from rocroller.torch.compiler.steps import Along, KernelStep, StepBuilder
from rocroller.torch.compiler.values import Address, element_type


def covering(portions: Sequence[Portion]) -> dict[str, Size]:
    """The sizes of a launch that has them all."""
    used = [axis for axis in "bmn" if any(axis in portion.extents for portion in portions)]
    return {axis: largest(portion.extents.get(axis, 1) for portion in portions) for axis in used}


def step_of(portions: Sequence[Portion]) -> KernelStep:
    """One launch for portions that have no product."""
    builder = StepBuilder(cover := covering(portions))
    outputs = []
    for portion in portions:
        axes = {axis: portion.axes.get(axis, []) for axis in cover}
        outputs += Translator(builder, portion, axes).outputs()
    operators = (name for portion in portions for name in portion.operators)
    return builder.finish(Command(tuple(outputs)), operators)


class Translator:
    """For one portion, whose loops run along these `axes`. `done` may be given its products."""

    def __init__(
        self, builder: StepBuilder, portion: Portion, axes: Mapping[str, Sequence[Merged]]
    ) -> None:
        self._builder, self._portion, self._axes = builder, portion, axes
        self._extents = {axis: volume(x.extent for x in loops) for axis, loops in axes.items()}
        self.done: dict[Node, Any] = {}

    def outputs(self) -> list[tuple[Tensor, Node]]:
        return [each for to, value in self._portion.stores for each in self._stored(to, value)]

    def translated(self, root: Node) -> Any:
        """A Node, or for an i64 its WordPair."""
        for old in node.in_order([root], self.done.__contains__):
            if old not in self.done:
                self.done[old] = self._made(old, tuple(self.done[arg] for arg in old.args))
        return self.done[root]

    def _made(self, old: Node, args: tuple[Any, ...]) -> Any:
        if old.op == "read":
            loaded = self._loaded(old.source)
            return words.WordPair(*node.words(loaded)) if old.dtype is i64 else loaded
        if old.op == "position":
            counted = self._position(old.source)
            return words.extended(counted) if old.dtype is i64 else counted
        if old.op == "number":
            return self._builder.number(old.source, old.dtype)
        if old.op == "reduction":
            return self._reduced(old.source.op, self._portion.reduced[old].extent, *args)
        if words.has_words(old):
            return words.in_words(old, args)
        return node.node(old.op, old.dtype, args, old.source)

    def _reduced(self, how: str, width: Size, value: Node) -> Node:
        """A Command reduces along all of n, so a shorter row is filled with the identity."""
        if width != self._builder.sizes["n"]:
            is_inside = op("lt", _counter("n"), self._builder.number(width, i32))
            value = node.select(is_inside, value, node.identity(how, value.dtype))
        return node.reduce(how, value)

    def _loaded(self, address: Address) -> Node:
        axes, position = self._placed(address)
        if address.storage in self._portion.writes:  # only the thread that overwrites it may read
            axes = self._on_all(axes)
        dtype, offset = element_type(address.storage.dtype), address.index.offset
        tensor = self._builder.input(
            address.storage, dtype, offset, axes, is_wide=self._is_wide(axes)
        )
        return node.gather(tensor, position) if position else node.load(tensor)

    def _stored(self, to: Address, value: Node) -> list[tuple[Tensor, Node]]:
        own, position = self._placed(to)
        axes = self._on_all(own)
        if self._portion.reductions and not self._axes["n"]:
            del axes["n"]
        result, offset = self.translated(value), to.index.offset
        parts = [(offset, result)]
        if isinstance(result, words.WordPair):
            axes = {axis: Along(extent, tidy(2 * step)) for axis, (extent, step) in axes.items()}
            parts = [(tidy(2 * offset + number), word) for number, word in enumerate(result)]
        outputs = []
        for start, part in parts:
            where = self._builder.name("out"), to.storage, part.dtype, start, axes
            tensor = self._builder.tensor(*where, is_wide=self._is_wide(axes))
            outputs.append((tensor, node.scatter(part, position) if position else part))
        return outputs

    def _on_all(self, own: Mapping[str, Along]) -> dict[str, Along]:
        return {axis: Along(extent, 0) for axis, extent in self._extents.items()} | {**own}

    def _is_wide(self, axes: Mapping[str, Along]) -> bool:
        """Beside reductions, a number for each row is too little traffic for wide accesses."""
        return "n" in axes or not self._portion.reductions

    def _placed(self, address: Address) -> tuple[dict[str, Along], Node | None]:
        """How it lies along each axis. What is no stride of one is a position in a table."""
        axes, digits = self._strides(address.index)
        lookups = [
            (self.translated(lookup.position), Along(lookup.extent, stride))
            for lookup, stride in address.index.lookups
        ]
        terms = [*lookups, *digits]
        if len(terms) < 2:
            return (axes | {TABLE: terms[0][1]}, terms[0][0]) if terms else (axes, None)
        unit = math.gcd(*(whole_factor(along.stride) for _, along in terms))
        weights = [quotient(along.stride, unit) for _, along in terms]
        position = self._sum([(x, weight) for (x, _), weight in zip(terms, weights, strict=True)])
        for x, along in lookups:
            is_inside = op("and", op("le", 0, x), op("lt", x, self._integer(along.extent)))
            position = node.select(is_inside, position, node.constant(-1, i32))
        last = sum((x.extent - 1) * weight for (_, x), weight in zip(terms, weights, strict=True))
        return axes | {TABLE: Along(tidy(last + 1), unit)}, position

    def _strides(self, index: Affine) -> tuple[dict[str, Along], list[tuple[Node, Along]]]:
        """Along the axes that `index` walks with one stride, and along each loop of the others."""
        axes, digits = {}, []
        for axis, loops in self._axes.items():
            if (stride := common_stride(loops, index)) is None:
                digits += self._digits(axis, loops, index)
            elif stride != 0:
                axes[axis] = Along(self._extents[axis], stride)
        for loop in self._portion.reduced.values():
            if loop.stride(index) != 0:
                axes["n"] = Along(loop.extent, loop.stride(index))
        return axes, digits

    def _digits(self, axis: str, loops: Sequence[Merged], at: Affine) -> list[tuple[Node, Along]]:
        found, rest = [], _counter(axis)
        for loop in loops[::-1]:
            extent = self._integer(loop.extent)
            if loop.stride(at) != 0:
                found.append((call("remainder", rest, extent), Along(loop.extent, loop.stride(at))))
            rest = call("floor_divide", rest, extent)
        return found

    def _position(self, index: Affine) -> Node:
        self._builder.positions += elements.extremes(index)
        axes, digits = self._strides(index)
        counters = [*((_counter(axis), along) for axis, along in axes.items()), *digits]
        return self._sum([(x, along.stride) for x, along in counters], index.offset)

    def _sum(self, terms: Sequence[tuple[Node, Size]], offset: Size = 0) -> Node:
        products = [
            x if factor == 1 else op("mul", x, self._integer(factor)) for x, factor in terms
        ]
        if offset != 0 or not products:
            products.append(self._integer(offset))
        return functools.reduce(functools.partial(op, "add"), products)

    def _integer(self, size: Size) -> Node:
        return self._builder.number(size, i32)


def _counter(axis: str) -> Node:
    return node.bitcast(node.index(axis), i32)
