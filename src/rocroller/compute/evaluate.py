"""Evaluates a Program's values for the elements that one thread holds.

Each operation is applied to a few runs of elements before the next. What is loaded or `define`d
stays in registers. Anything else is computed again wherever it is used, which keeps few alive.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rocroller.command import Node, Scalar
from rocroller.command.node import in_order
from rocroller.compute import arithmetic
from rocroller.compute.budget import LIVE_WORDS
from rocroller.compute.coarse import BlockWriter, CodeWriter, takes_codes
from rocroller.compute.indices import Indices
from rocroller.compute.machine import (
    Element,
    Elements,
    Gathered,
    Machine,
    WindowAccess,
    Writer,
    first_offset,
)
from rocroller.contract import Argument
from rocroller.dtypes import bool_, u32
from rocroller.errors import UnsupportedError
from rocroller.expr import Int, bounds, less, select
from rocroller.layout import Layout
from rocroller.program.runs import Run
from rocroller.program.values import Place, Span, Window, axes_of, gate_of

_CONSTANT_COST = 4  # the most instructions that it takes to make a constant ready for use
_BUILT_IN_CONSTANTS = 16  # at most, in the recipes of the primitives


class Recipe(NamedTuple):
    """The nodes that give some roots from what a thread holds, each after its arguments."""

    nodes: list[Node]
    loads: list[Node]
    constants: int
    peak_words: int  # of one element's values at once


class Evaluator:
    """Places count from the thread's first element, as `layout` gives it.

    If `is_crowded`, there are too many tensors to keep their addressing, so each access makes it.
    """

    def __init__(
        self, machine: Machine, layout: Layout, indices: Indices, is_crowded: bool = False
    ) -> None:
        self.machine, self.layout, self.indices = machine, layout, indices
        self._is_crowded = is_crowded
        self._held: dict[Node, dict[tuple[Int, ...], Element]] = {}
        self._readers: dict[Node, WindowAccess] = {}
        self._writers: dict[Window, Writer] = {}
        self._recipes: dict[tuple[Node, ...], Recipe] = {}
        self._gathered: dict[Hashable, Gathered] = {}

    def inner(self, starts: Place | None = None) -> Evaluator:
        """For a branch or a loop's trip, whose registers mean nothing after it."""
        inner = copy.copy(self)
        inner.indices = self.indices.inner(starts or {})
        inner._held = {node: dict(elements) for node, elements in self._held.items()}
        inner._readers, inner._writers, inner._recipes = {}, {}, {}
        inner._gathered = dict(self._gathered)
        return inner

    def define(self, node: Node, places: Iterable[Place], elements: Elements) -> None:
        """Gives a node elements that were loaded or computed elsewhere."""
        if node not in self._held:
            self._held[node] = {}
            self._recipes.clear()
        self._held[node].update(zip(_keys(node, places), elements, strict=True))

    def forget(self, nodes: Iterable[Node]) -> None:
        """Undoes `define`, so that their other elements can be computed."""
        for node in nodes:
            del self._held[node]
        self._recipes.clear()

    def holds(self, node: Node, place: Place | None = None) -> bool:
        if node not in self._held:
            return False
        return place is None or _keys(node, [place])[0] in self._held[node]

    def recipe(self, roots: Sequence[Node]) -> Recipe:
        if (key := tuple(roots)) not in self._recipes:
            nodes = in_order(roots, lambda node: node.op == "load" or node in self._held)
            # A gather's positions come first, so that they are on their way before it waits.
            inner = in_order(x for node in nodes if node.op == "load" for x in node.source.gathers)
            loads = list(dict.fromkeys(node for node in (*inner, *nodes) if node.op == "load"))
            constants = sum(node.op in ("constant", "scalar") for node in nodes)
            self._recipes[key] = Recipe(nodes, loads, constants, _peak_words(nodes))
        return self._recipes[key]

    def load(self, node: Node, run: Run) -> None:
        """Starts the loads of a run's elements, unless the thread has them."""
        own = run if run.axis in node.source.axes else Run(run.start)
        held = self._held.get(node)
        if not held or not all(map(held.__contains__, _keys(node, own.places()))):
            with self._accessing(node.source):
                for part in _in_one_row(node.source, own):
                    rows = self._rows(node.source, part.start)
                    self.define(node, part.places(), self._reader(node).load(part, rows))

    def store(self, window: Window, run: Run, elements: Elements) -> None:
        """A window of blocks takes a run of one element, at a block's start. One of a type that
        the chip lacks takes codes."""
        with self._accessing(window):
            if window.gathers:
                self._scatter(window, run, elements)
                return
            if window not in self._writers:
                self._writers[window] = self._writer(window, run)
            stored = arithmetic.for_memory(self.machine.alu, window.tensor.dtype, elements)
            self._writers[window].store(run, stored)

    def evaluate(
        self, roots: Sequence[Node], runs: Sequence[Run], to_come: int = 0
    ) -> list[list[Element]]:
        """Each root's elements. The caller is going to ask for `to_come` more."""
        machine, recipe = self.machine, self.recipe(roots)
        for node in recipe.loads:
            for run in runs:
                self.load(node, run)
        places = [place for run in runs for place in run.places()]
        step = 1 << (len(places) - 1).bit_length()
        while step > 1 and step * recipe.peak_words > LIVE_WORDS:
            step //= 2
        results: list[list[Element]] = [[] for _ in roots]
        for first in range(0, len(places), step):
            some, values = places[first : first + step], dict[Node, Elements]()
            # Later slices may find the constants made, so those do not count towards their length.
            start = machine.length() + _CONSTANT_COST * (recipe.constants + _BUILT_IN_CONSTANTS)
            slices_left = (len(places) + to_come - first) // step - 1
            for node in recipe.nodes:
                values[node] = self._elements(node, some, values)
                machine.expect((machine.length() - start) * max(slices_left, 0))
            for result, root in zip(results, roots, strict=True):
                result += values[root]
        return results

    def first_position(self, span: Span) -> Int:
        """Where the thread's first element lies along a span's axis."""
        of_wave, in_wave = first_offset(self.machine, self.layout, span.axis)
        return self.indices.bind(span.start) + of_wave + in_wave

    def _elements(self, node: Node, places: list[Place], values: dict[Node, Elements]) -> Elements:
        machine, alu = self.machine, self.machine.alu
        if node in self._held:
            held = [self._held[node][key] for key in _keys(node, places)]
            return arithmetic.from_memory(alu, node.dtype, held) if node.op == "load" else held
        if node.args:
            return arithmetic.operate(alu, node, *(values[arg] for arg in node.args))
        if node.op == "iota":
            first = self.first_position(node.source)
            with machine.scope():
                return [alu.value(first + place[node.source.axis]) for place in places]
        if node.op == "scalar":
            word = alu.value(machine.declare(_argument(node.source)))
        elif node.op == "integer":
            word = alu.value(self.indices.bind(node.source))
        else:
            assert node.op == "constant", f"{node} has not been computed"
            word = node.source
        return arithmetic.from_bits(alu, node.dtype, [word] * len(places))

    @contextmanager
    def _accessing(self, window: Window) -> Iterator[None]:
        if not (self._is_crowded and window.is_elementwise):
            yield
            return
        with self.machine.section(f"access {window.tensor.name}"):
            yield
        self._readers.clear()
        self._writers.pop(window, None)

    def _rows(self, window: Window, place: Place) -> list[Gathered]:
        rows = []
        for dimension, positions in window.gathered.items():
            key = (positions, window.tensor.size(dimension), dimension, *_keys(positions, [place]))
            if key not in self._gathered:
                ((element,),) = self.evaluate([positions], [Run(place)])
                self._gathered[key] = self.indices.gathered(window, dimension, element, self.layout)
            rows.append(self._gathered[key])
        return rows

    def _scatter(self, window: Window, run: Run, elements: Elements) -> None:
        """Past the limit of their own spans, positions lead nowhere."""
        wanted = self.indices.is_first_holder(self.layout, window.axes)
        access = self._access(window, None, wanted, self.layout)
        stored = arithmetic.for_memory(self.machine.alu, window.tensor.dtype, elements)
        for i, part in enumerate(_in_one_row(window, run)):
            first, *others = self._rows(window, part.start)
            for span in (span for span in window.masks if span not in window.spans.values()):
                left = self.indices.bind(span.limit) - self.first_position(span)
                is_inside = less(part.start[span.axis], left)
                first = first._replace(exists=select(is_inside, first.exists, 0))
            access.store(part, stored[i * part.length : (i + 1) * part.length], [first, *others])

    def _reader(self, load: Node) -> WindowAccess:
        if load not in self._readers:
            wanted = self.indices.is_first_holder(self.layout, self.layout.digits)
            self._readers[load] = self._access(load.source, gate_of(load), wanted, self.layout)
        return self._readers[load]

    def _writer(self, window: Window, run: Run) -> Writer:
        machine, wanted = self.machine, self.indices.is_first_holder(self.layout, window.axes)

        def access(plain: Window, layout: Layout, is_first: Int) -> WindowAccess:
            return self._access(plain, None, select(wanted, is_first, 0), layout)

        if window.tensor.block > 1:
            return BlockWriter(machine, window, self.layout, access)
        if takes_codes(machine, window.tensor.dtype):
            return CodeWriter(machine, window, self.layout, access, run)
        return access(window, self.layout, 1)

    def _access(
        self, window: Window, gate: Node | None, wanted: Int, layout: Layout
    ) -> WindowAccess:
        may_start_early = any(bounds(span.start)[0] < 0 for span in window.spans.values())
        if window.is_blocked or may_start_early:
            raise UnsupportedError(f"no back end can reach the elements of {window.tensor.name}")
        exists = self.indices.exists(window, gate)
        return self.machine.access(window, layout, self.indices.bind, exists, wanted)


def _in_one_row(window: Window, run: Run) -> Iterable[Run]:
    """The parts of a run along which a gather's or a scatter's positions do not change."""
    return run.cut(1) if any(run.axis in axes_of(x) for x in window.gathers) else [run]


def _keys(node: Node, places: Iterable[Place]) -> list[tuple[Int, ...]]:
    axes = axes_of(node)
    return [tuple(map(place.__getitem__, axes)) for place in places]


def _argument(scalar: Scalar) -> Argument:
    type_ = scalar.dtype if scalar.dtype.bits >= 32 else u32
    return Argument(scalar.name, type_.name, scalar.bits)


def _peak_words(nodes: Sequence[Node]) -> int:
    last_use = {arg: node for node in nodes for arg in node.args}
    live: dict[Node, int] = {}
    peak = 1
    for node in nodes:
        if node.op not in ("constant", "scalar"):
            live[node] = 2 if node.dtype.bits == 64 or node.dtype is bool_ else 1
        peak = max(peak, sum(live.values()))
        for arg in node.args:
            if last_use[arg] is node:
                live.pop(arg, None)
    return peak
