"""Computes and stores a thread's part of a tile, a few runs at a time.

With reductions over blocks, it goes a block at a time. A block stays inside a wave, so that needs
no LDS and no barrier, and what is reduced is kept only until the block is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rocroller.command import Node
from rocroller.command.codes import code_of
from rocroller.command.node import in_order
from rocroller.compute.coarse import takes_codes
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element
from rocroller.compute.merge import block_lanes, within_blocks
from rocroller.compute.streaming import Prepare, evaluated, loaded_ahead
from rocroller.program.build import Tile, integer, iota, where
from rocroller.program.ir import Program, Store
from rocroller.program.runs import Run
from rocroller.program.values import axes_of


def store_all(
    values: Evaluator,
    program: Program,
    stores: Sequence[Store],
    runs: Sequence[Run],
    prepare: Prepare = None,
) -> None:
    """The stores are the Program's, and have the same axes."""
    stores = [_as_the_chip_can(values, store) for store in stores]
    roots = [store.value for store in stores]
    if not any(node.op == "reduce_blocks" for node in in_order(roots, values.holds)):
        _store_runs(values, stores, runs, prepare)
        return
    blocks = _Blocks(values, program, stores)
    for batch in loaded_ahead(values, roots, blocks.batches(runs), prepare):
        _load_positions(values, stores, batch)
        blocks.store(batch)


def _store_runs(
    values: Evaluator, stores: Sequence[Store], runs: Sequence[Run], prepare: Prepare = None
) -> None:
    for run, elements in evaluated(values, [store.value for store in stores], runs, prepare):
        _load_positions(values, stores, [run])
        for store, its in zip(stores, elements, strict=True):
            values.store(store.window, run, its)


def _load_positions(values: Evaluator, stores: Sequence[Store], runs: Sequence[Run]) -> None:
    """Before any of the stores, since one of them may overwrite what a scatter's come from."""
    for load in values.recipe([x for store in stores for x in store.window.gathers]).loads:
        for run in runs:
            values.load(load, run)


def _as_the_chip_can(values: Evaluator, store: Store) -> Store:
    """With codes in place of a type that the chip lacks. Those that pad a line's end are 0."""
    window, dtype = store.window, store.value.dtype
    if not takes_codes(values.machine, dtype):
        return store
    codes = Tile(code_of(store.value.args[0], dtype))
    if dtype.group > 1 and window.tensor.align == 1:
        span = window.spans["n"]
        codes = where(iota(span) < integer(window.limit(span.axis)), codes, 0)
    return Store(window, codes.node)


class _Blocks:
    """Stores that depend on reductions over blocks, and any others that go with them."""

    def __init__(self, values: Evaluator, program: Program, stores: Sequence[Store]) -> None:
        self._values, nodes = values, in_order((store.value for store in stores), values.holds)
        self._reductions = [node for node in nodes if node.op == "reduce_blocks"]
        span = self._reductions[0].source.span
        self._axis, self._aligned_to = span.axis, program.alignment(span)
        for reduction in self._reductions:
            block_lanes(values, reduction)  # refuses a layout that cuts a block
        after, uniform = set(self._reductions), set(self._reductions)
        for node in (node for node in nodes if node not in after):
            if not after.isdisjoint(node.args):
                after.add(node)
                if all(arg in uniform or span.axis not in axes_of(arg) for arg in node.args):
                    uniform.add(node)
        self._early = [store for store in stores if store.value not in after]
        self._per_block = [store for store in stores if store.window.tensor.block > 1]
        self._late = [x for x in stores if x.value in after and x not in self._per_block]
        # What is the same for a whole block is computed once for it, and nothing twice.
        roots = [store.value for store in (*self._late, *self._per_block)]
        before = set(in_order(reduction.args[0] for reduction in self._reductions))
        used = in_order(roots, lambda node: node in before or node in uniform)
        self._uniform = [node for node in used if node in uniform]
        self._shared = [x for x in used if x in before and x.args and x.op != "load"]

    def batches(self, runs: Sequence[Run]) -> list[list[Run]]:
        """The runs that share each of the longest blocks."""
        block, found = max(each.source.block for each in self._reductions), defaultdict(list)
        for run in runs:
            place = {**run.start, self._axis: run.start[self._axis] // block}
            found[tuple(place.values())].append(run)
        return list(found.values())

    def store(self, batch: Sequence[Run]) -> None:
        values, places = self._values, [place for run in batch for place in run.places()]
        shared = [node for node in self._shared if not values.holds(node)]
        operands = [each.args[0] for each in self._reductions]
        found = self._store_early(batch, [*shared, *operands])
        for node in shared:
            values.define(node, places, found[node])
        for each, operand in zip(self._reductions, operands, strict=True):
            values.define(
                each, places, within_blocks(values, each, batch, found[operand], self._aligned_to)
            )
        uniform = [node for node in self._uniform if not values.holds(node)]
        self._define_uniform(uniform, batch)
        for window, value in self._per_block:
            for run in self._firsts(batch, window.tensor.block):
                values.store(window, run, values.evaluate([value], [run])[0])
        if self._late:
            _store_runs(values, self._late, batch)
        values.forget([*shared, *self._reductions, *uniform])

    def _store_early(self, batch: Sequence[Run], kept: Sequence[Node]) -> dict[Node, list[Element]]:
        """Gives the elements of `kept`, which are computed with those stores' values."""
        found: dict[Node, list[Element]] = {node: [] for node in kept}
        roots = [*(store.value for store in self._early), *found]
        for run, results in evaluated(self._values, roots, batch):
            for store, elements in zip(self._early, results, strict=False):
                self._values.store(store.window, run, elements)
            for so_far, elements in zip(found.values(), results[len(self._early) :], strict=True):
                so_far += elements
        return found

    def _define_uniform(self, nodes: Sequence[Node], batch: Sequence[Run]) -> None:
        block = min(each.source.block for each in self._reductions)
        firsts = self._firsts(batch, block)
        results = self._values.evaluate(nodes, firsts)
        places = [place for run in batch for place in run.places()]
        count = len(places) // len(firsts)
        for node, elements in zip(nodes, results, strict=True):
            self._values.define(node, places, [x for x in elements for _ in range(count)])

    def _firsts(self, batch: Sequence[Run], block: int) -> list[Run]:
        """The thread's first element in each block."""
        places = (place for run in batch for place in run.places())
        return [Run(place) for place in places if place[self._axis] % block == 0]
