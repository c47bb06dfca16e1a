"""Goes through a thread's runs of a tile, with the loads some runs ahead of their use.

So memory's latency is paid about once. The code is emitted once too, since edges are masks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from rocroller.command import Node
from rocroller.compute.budget import MOST_LOADED_WORDS, REGISTERS_PER_LOADED_WORD
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element
from rocroller.expr import ceil_div
from rocroller.program.runs import Run, runs_of
from rocroller.program.values import axes_of

Prepare: TypeAlias = Callable[[Run], None] | None  # defines a run's elements just before their use

_KEPT_CONSTANTS = 16  # with more in an expression, each batch makes its own
_LEAST_BATCH = 4  # elements, so that an instruction seldom follows the one that feeds it


def evaluated(
    values: Evaluator, roots: Sequence[Node], runs: Sequence[Run], prepare: Prepare = None
) -> Iterator[tuple[Run, list[list[Element]]]]:
    """Each run in turn, with each root's elements there."""
    length, constants = runs[0].length, values.recipe(roots).constants
    count = max(_LEAST_BATCH // length, 1)
    batches = [runs[i : i + count] for i in range(0, len(runs), count)]
    for number, batch in enumerate(loaded_ahead(values, roots, batches, prepare)):
        to_come = (len(batches) - 1 - number) * count * length
        with values.machine.scope(constants > _KEPT_CONSTANTS):
            results = values.evaluate(roots, batch, to_come)
        for i, run in enumerate(batch):
            yield run, [elements[i * length : (i + 1) * length] for elements in results]


def loaded_ahead(
    values: Evaluator, roots: Sequence[Node], batches: Sequence[Sequence[Run]], prepare: Prepare
) -> Iterator[Sequence[Run]]:
    """Each batch in turn, when all that the roots need there is defined or on its way."""
    recipe = values.recipe(roots)
    words = sum(loaded_words(load, run) for load in recipe.loads for run in batches[0])
    lead = max(words_in_flight(values) // max(words, 1), 1)

    def load(batches: Sequence[Sequence[Run]]) -> None:
        for run in (run for batch in batches for run in batch):
            for load in recipe.loads:
                values.load(load, run)

    load(batches[:lead])
    for number, batch in enumerate(batches):
        for run in batch if prepare else ():
            prepare(run)  # type: ignore[misc]
        yield batch
        load(batches[number + lead : number + lead + 1])


def start_loads(values: Evaluator, roots: Sequence[Node]) -> None:
    """Puts each load under `roots` on its way now, as far as registers allow."""
    room = words_in_flight(values)
    for load in values.recipe(roots).loads:
        runs = runs_of(values.layout, axes_of(load))
        room -= len(runs) * loaded_words(load, runs[0])
        for run in runs if room >= 0 else ():
            values.load(load, run)


def words_in_flight(values: Evaluator) -> int:
    return min(values.machine.registers // REGISTERS_PER_LOADED_WORD, MOST_LOADED_WORDS)


def loaded_words(load: Node, run: Run) -> int:
    """The registers that one run's loads fill."""
    window, length = load.source, run.length if run.axis in load.source.axes else 1
    per_access = min(window.access_length(run.axis), length) if length > 1 else 1
    return length // per_access * ceil_div(per_access * load.dtype.bits, 32)
