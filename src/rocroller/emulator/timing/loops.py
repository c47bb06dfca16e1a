"""Skipping the trips of a loop.

Three trips show which registers and which comparisons move in equal steps. Those comparisons say
how many more trips will go the same way, and those registers are moved on by that many steps.
"""

from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa.registers import Array, Registers

TRIPS_SEEN = 3
# A loop that is still traced after this many trips is skipped by its branches alone.
_PATIENCE = 10
_NEVER = np.iinfo(np.int64).max


class Snapshot(NamedTuple):
    """The state of all waves at the end of a trip that `waves` made."""

    waves: Array  # as a mask
    visits: int  # the length of the trace
    instructions: Array
    scalars: Array
    vectors: dict[int, Array]
    margins: dict[tuple[int, bool], Array]  # by address, and whether it decides a branch


def _step(first: Array, second: Array, third: Array) -> Array:
    """The step between three values, or 0 where the two steps differ."""
    step = third - second
    return step * (step == second - first)


def skippable(trips: list[Snapshot], traced: int) -> Array:
    """For each wave, how many more trips will be like the last, after `traced` in all."""
    first, second, third = trips
    is_patient = traced < _PATIENCE
    counts = np.full(len(third.waves), _NEVER)
    for key, margin in third.margins.items():
        if key in first.margins and margin is not second.margins[key] and (is_patient or key[1]):
            step = _step(first.margins[key], second.margins[key], margin).view(np.int32)
            step, left = step.astype(np.int64), margin.view(np.int32).astype(np.int64)
            closes = (step != 0) & (left * step <= 0)
            until = np.maximum(abs(left) - 1, 0) // np.maximum(abs(step), 1)
            counts = np.minimum(counts, np.where(closes, until, _NEVER).min(1))
    is_steady = first.waves & second.waves & third.waves & (counts != _NEVER)
    if is_patient:
        is_steady &= _step(*(trip.instructions for trip in trips)) > 0
    return counts * is_steady


def skip(trips: list[Snapshot], counts: Array, r: Registers) -> None:
    times = counts.astype(np.uint32)[:, None]
    r.s += _step(*(trip.scalars for trip in trips)) * times
    for row in set.intersection(*(set(trip.vectors) for trip in trips)):
        r.v[row] += _step(*(trip.vectors[row] for trip in trips)) * times
    r.exec_changed()
