"""The part of a Solution that decides in which order each sum is added up, and so its bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rocroller.solution import Solution


class Order(NamedTuple):
    """All Solutions that keep one give the same bits.

    Attributes:
        fields: Those that have only one value.
        tile: For some of the tile's entries, by their index, the values that each may have.
    """

    fields: Mapping[str, Any]
    tile: Mapping[int, tuple[int, ...]]

    def entry(self, index: int, otherwise: int) -> int:
        """The usual value of one of the tile's entries, if it is settled."""
        return self.tile.get(index, (otherwise,))[0]

    def needs(self, stated: Mapping[str, Any]) -> list[str]:
        """In words, what would have to change among some fields."""
        found = [f"{name}={x!r}" for name, x in self.fields.items() if stated.get(name, x) != x]
        for index, values in self.tile.items():
            if "tile" in stated and stated["tile"][index] not in values:
                found.append(f"tile[{index}]={' or '.join(map(str, values))}")
        return found

    def allows_tile(self, solution: Solution) -> bool:
        return not self.needs({"tile": solution.tile})


FREE = Order({}, {})
UNSPLIT = {"split_k": 1, "stream_k": "None"}  # since a split that suits few rows suits no others
