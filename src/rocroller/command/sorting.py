"""A stable sort of (token, choice) pairs by their groups. It stands wherever a Command does.

A pair's slot is the number of pairs that come before it, so nothing is atomic. One kernel compares
each pair with all others. Many pairs are cut in chunks instead: a first kernel counts each chunk's
groups, and the second compares a pair only with those of its own chunk.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from rocroller import expr
from rocroller.command.family import OwnFamily
from rocroller.command.groups import INDEX_TYPES
from rocroller.command.node import Node
from rocroller.command.tensor import USUAL_SIZE, Tensor, size
from rocroller.dtypes import i32
from rocroller.errors import Error

NO_SLOT = expr.INDEX_MAX
CHUNK_STEP = 256  # a chunk's length is a multiple of it
CHUNK_LENGTH = CHUNK_STEP * expr.maximum(
    expr.ceil_div(size("p"), expr.maximum(size("c"), 1) * CHUNK_STEP), 1
)
_MOST_IN_ONE_CHUNK = 4096  # above which comparing all pairs takes longer than a second launch
_AXES = {"keys": "p", "counts": "gc", "ends": "g", "slots": "p", "sources": "p"}


def chunk_count(pairs: int) -> int:
    """How many chunks suit so many pairs. With 1 there is nothing to count first.

    A pair is compared with its chunk's, and loads a count for each chunk, which costs more.
    """
    if pairs <= _MOST_IN_ONE_CHUNK:
        return 1
    return expr.ceil_div(pairs, expr.ceil_div(4 * math.isqrt(pairs), CHUNK_STEP) * CHUNK_STEP)


@dataclass(frozen=True)
class Sorting(OwnFamily):
    """Without `ends` it writes `counts`. With them it writes the last three, and reads any counts.

    Attributes:
        keys: [p], each pair's group. A pair whose key is no group is left out.
        counts: [g, c], the pairs of each chunk whose group is no later than g.
        ends: [g], the slot at which each group ends.
        slots: [p], each pair's slot, or NO_SLOT.
        sources: [p], each slot's token. Slots after the last group's are not written.
        choices: The pairs of one token, which are adjacent.
    """

    keys: Tensor
    counts: Tensor | None = None
    ends: Tensor | None = None
    slots: Tensor | None = None
    sources: Tensor | None = None
    choices: int = 1

    nodes: ClassVar[tuple[Node, ...]] = ()
    kind: ClassVar[str] = "sorting"

    def __post_init__(self) -> None:
        placed = {bool(each) for each in (self.ends, self.slots, self.sources)}
        if len(placed) > 1 or not (self.ends or self.counts) or self.choices < 1:
            raise Error("a sort writes either its counts, or its ends, slots and sources")
        for role, tensor in self.stated.items():
            types = INDEX_TYPES if role == "keys" else (i32,)
            if role in _AXES and (tensor.axes != tuple(_AXES[role]) or tensor.dtype not in types):
                raise Error(f"{tensor.name} must be {types[0]}, with the axes {_AXES[role]}")

    @property
    def stated(self) -> dict[str, Any]:
        """The fields that are set."""
        return {field.name: x for field in fields(self) if (x := getattr(self, field.name))}

    @property
    def outputs(self) -> tuple[tuple[Tensor, None], ...]:
        """As a Command's, with no graph of their values."""
        written = (self.ends, self.slots, self.sources) if self.ends else (self.counts,)
        return tuple((tensor, None) for tensor in written if tensor)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.keys, self.counts) if self.counts and self.ends else (self.keys,)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *(tensor for tensor, _ in self.outputs))

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return self.tensors

    @property
    def sizes(self) -> tuple[str, ...]:
        """Those that a launch gives."""
        return ("p", "g", "c") if self.counts else ("p", "g")

    @property
    def usual_sizes(self) -> dict[str, int]:
        """What it is reported on, if nobody names any."""
        pairs = 8 * USUAL_SIZE if self.counts else USUAL_SIZE // 8
        return dict(zip(self.sizes, (pairs, 128, chunk_count(pairs)), strict=False))

    def block(self, tensor: Tensor, axis: str) -> int:
        return 1

    def extent(self, tensor: Tensor, axis: str) -> expr.Int:
        return tensor.size(axis)

    @property
    def needs(self) -> dict[str, expr.Int]:
        """What the sizes of a launch must be, in words and as a test."""
        ranks = (size("g") + 1) * (CHUNK_LENGTH if self.counts else size("p"))
        found = {"under 2^30 pairs": expr.less(size("p"), 2**30)}
        found["under 2^30 pairs in a chunk, times the groups"] = expr.less(ranks, 2**30)
        chunks = expr.less(0, size("c")) * expr.at_most(size("c"), 2**20)
        return found | ({"1 to 2^20 chunks": chunks} if self.counts else {})
