"""Places in a tile, and runs of neighbours: what one thread loads, computes or stores at once."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rocroller.layout import Layout, largest_power_of_two
from rocroller.program.values import Place


def moved(place: Place, steps: Place) -> Place:
    return {axis: index + steps.get(axis, 0) for axis, index in place.items()}


class Run(NamedTuple):
    """`length` neighbours along `axis`. The first one's index there is a multiple of that."""

    start: Place
    axis: str | None = None
    length: int = 1

    def places(self) -> list[Place]:
        start, axis = self.start, self.axis
        if axis is None:
            return [start]
        return [{**start, axis: start[axis] + i} for i in range(self.length)]

    def cut(self, most: int) -> Iterator[Run]:
        """In equal parts that are no longer than a power of two."""
        length = min(most, self.length)
        return (Run(place, self.axis, length) for place in self.places()[::length])


def runs_of(layout: Layout, axes: Collection[str], most: int = 16) -> list[Run]:
    """A thread's elements of a value over `axes`, from its first.

    They run along the one that the layout names first, which also changes fastest.
    """
    if not axes:
        return [Run({})]
    fast = next(axis for axis in layout.digits if axis in axes)
    length = largest_power_of_two(layout.run_length(fast), most)
    slow = [axis for axis in axes if axis != fast]
    offsets = [*map(layout.offsets, slow), layout.offsets(fast)[::length]]
    return [
        Run(dict(zip([*slow, fast], place, strict=True)), fast, length)
        for place in itertools.product(*offsets)
    ]
