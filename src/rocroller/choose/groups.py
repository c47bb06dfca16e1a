"""What to expect of groups whose sizes only the device knows: that rows were dealt at random."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

_LARGE = 64  # rows to a group, from which on their number is normally distributed
_SPREAD = 6  # standard deviations, beyond which no group is expected


class GroupSizes(NamedTuple):
    """So many rows in so many groups."""

    groups: int
    rows: int

    @property
    def used(self) -> float:
        """The groups that have a row."""
        return self.blocks(max(self.rows, 1))

    def blocks(self, height: int) -> float:
        """The tiles along m, of all groups together."""
        return max(self.groups * _blocks_of_one(self, height), 1)


@functools.lru_cache(4096)
def _blocks_of_one(sizes: GroupSizes, height: int) -> float:
    """The sum of the chances that a group reaches past each multiple of `height`."""
    share = 1 / max(sizes.groups, 1)
    mean, deviation = sizes.rows * share, math.sqrt(sizes.rows * share * (1 - share))
    if not deviation:
        return math.ceil(mean / height)
    certain = max(math.floor((mean - _SPREAD * deviation) / height), 0)
    edges = range(certain * height, min(math.ceil(mean + _SPREAD * deviation), sizes.rows), height)
    if mean >= _LARGE:
        return certain + sum(math.erfc((x + 0.5 - mean) / deviation / 2**0.5) / 2 for x in edges)
    chances = [(1 - share) ** sizes.rows]
    for count in range(edges.stop):
        chances.append(chances[-1] * (sizes.rows - count) / (count + 1) * share / (1 - share))
    return certain + sum(1 - sum(chances[: x + 1]) for x in edges)
