"""Between an opening loop of dots and the main one."""

from __future__ import annotations

from rocroller.compute.evaluate import Evaluator
from rocroller.compute.indices import Indices
from rocroller.compute.machine import Elements, Machine
from rocroller.layout import Layout
from rocroller.program.dots import Opening
from rocroller.program.runs import Run


def start_from(machine: Machine, opening: Opening, number: int, sums: Elements) -> None:
    """Overwrites some of an accumulator's sums with what the main loop starts from."""
    result, start = opening.dots.results[number], opening.starts[number]
    if start is result:
        return
    # Nothing but scalars meets the sums, so where they lie in the tile does not matter.
    values = Evaluator(machine, Layout({}), Indices(machine, {}))
    run = Run(dict.fromkeys(opening.dots.axes, 0), opening.dots.axes[0], len(sums))
    values.define(result, run.places(), sums)
    (elements,) = values.evaluate([start], [run])
    machine.alu.compute("copy", start.dtype, elements, into=sums)
