"""The form of a row in the tables of scalar and vector instructions.

A signature such as `u32 b32@scc = u32 u32` lists results, then sources. A plain type takes the
instruction's next operand. `type@place` is an operand that the text leaves out: `scc`, `vcc`,
`exec`, `mode`, `lane` (the lane's number), or `dst` for a destination that is also a source.
The type `mask` has one bit for each lane.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple


class Slot(NamedTuple):
    type: str
    place: str


class Formula(NamedTuple):
    results: tuple[Slot, ...]
    sources: tuple[Slot, ...]
    compute: Callable[..., Any]


class Table(dict[str, Formula]):
    def define(self, names: str, signature: str, compute: Callable[..., Any]) -> None:
        """Add an instruction under each of its names: chips spell the same one differently."""
        formula = Formula(*_slots(signature), compute)
        self.update(dict.fromkeys(names.split(), formula))


@cache
def _slots(signature: str) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    results, sources = (
        tuple(Slot(*word.partition("@")[::2]) for word in side.split())
        for side in signature.split("=")
    )
    return results, sources
