"""A stable sort of (token, choice) pairs by their groups.

A pair's slot is the number of pairs that come before it, so nothing is atomic. One kernel compares
each pair with all others. Many pairs are cut in chunks instead: a first kernel counts each chunk's
groups, and the second compares a pair only with those of its own chunk.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from rocroller.command import Family, Tensor
from rocroller.command.family import check_tensor
from rocroller.command.groups import INDEX_TYPES
from rocroller.command.tensor import USUAL_SIZE, size
from rocroller.dtypes import i32, u32
from rocroller.errors import Error
from rocroller.expr import INDEX_MAX, Int, at_most, ceil_div, less, maximum
from rocroller.program import build
from rocroller.program.build import Builder, Tile, add, apply, full, iota, load, reduce, window
from rocroller.program.ir import Program
from rocroller.program.values import Span
from rocroller.solution import Solution
from rocroller.target import Target

NO_SLOT = INDEX_MAX
CHUNK_STEP = 256  # a chunk's length is a multiple of it
CHUNK_LENGTH = CHUNK_STEP * maximum(ceil_div(size("p"), maximum(size("c"), 1) * CHUNK_STEP), 1)
_THREADS = 256
_MOST_IN_ONE_CHUNK = 4096  # above which comparing all pairs takes longer than a second launch


def chunk_count(pairs: int) -> int:
    """How many chunks suit so many pairs. With 1 there is nothing to count first.

    A pair is compared with its chunk's, and loads a count for each chunk, which costs more.
    """
    if pairs <= _MOST_IN_ONE_CHUNK:
        return 1
    return ceil_div(pairs, ceil_div(4 * math.isqrt(pairs), CHUNK_STEP) * CHUNK_STEP)


@dataclass(frozen=True)
class Sorting(Family):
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

    kind: ClassVar[str] = "sorting"

    def __post_init__(self) -> None:
        placed = {bool(each) for each in (self.ends, self.slots, self.sources)}
        if len(placed) > 1 or not (self.ends or self.counts) or self.choices < 1:
            raise Error("a sort writes either its counts, or its ends, slots and sources")
        check_tensor(self.keys, "p", INDEX_TYPES)
        for role, axes in {"counts": "gc", "ends": "g", "slots": "p", "sources": "p"}.items():
            check_tensor(getattr(self, role), axes, [i32])

    @property
    def written(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("ends", "slots", "sources") if self.ends else ("counts",)

    @property
    def usual_sizes(self) -> dict[str, int]:
        pairs = 8 * USUAL_SIZE if self.counts else USUAL_SIZE // 8
        return dict(zip(self.sizes, (pairs, 128, chunk_count(pairs)), strict=False))

    @property
    def needs(self) -> dict[str, Int]:
        ranks = (size("g") + 1) * (CHUNK_LENGTH if self.counts else size("p"))
        found = {"under 2^30 pairs": less(size("p"), 2**30)}
        found["under 2^30 pairs in a chunk, times the groups"] = less(ranks, 2**30)
        chunks = less(0, size("c")) * at_most(size("c"), 2**20)
        return found | ({"1 to 2^20 chunks": chunks} if self.counts else {})


def candidates(command: Sorting, target: Target, sizes: Mapping[str, int]) -> list[Solution]:
    """A sort is over in microseconds, so items are small and many."""
    tile = (64, CHUNK_STEP // 2, 16) if command.counts and command.ends else (8, 2 * CHUNK_STEP, 1)
    return [Solution(tile, (_THREADS // target.wave_size, 1), launch_next=target.overlaps_launches)]


def program(command: Sorting, tile_pairs: int, step: int, chunk_step: int) -> Program:
    """An item has `tile_pairs` pairs or groups. A trip has `step` pairs or `chunk_step` chunks."""
    if CHUNK_STEP % tile_pairs:
        raise Error(f"a sort's tile must start with a number that divides {CHUNK_STEP}")
    builder = Builder()
    if command.ends:
        _place(builder, command, tile_pairs, step, chunk_step)
    else:
        _count(builder, command, tile_pairs, step)
    return builder.finish()


def _count(builder: Builder, command: Sorting, tile_groups: int, step: int) -> None:
    assert command.counts
    c, g = builder.items(c=None, g=tile_groups)

    def trip(q: Span, so_far: Tile) -> list[Tile]:
        return [so_far + _count_below(_keys(command.keys, q), iota(g) + 1, q)]

    (total,) = builder.loop(trip, [full(0, i32, g)], "q", step, merge=add, **_chunk(c))
    builder.store(window(command.counts, g, c), total)


def _place(builder: Builder, command: Sorting, tile_pairs: int, step: int, chunk_step: int) -> None:
    """An item also has the ends of the groups that have its pairs' numbers."""
    assert command.ends and command.slots and command.sources
    (p,) = builder.items_until({"p": maximum(size("p"), size("g"))}, p=tile_pairs)
    key, zero, counts = _keys(command.keys, p), full(0, i32, p), command.counts
    own = p.start // CHUNK_LENGTH if counts else 0
    length = CHUNK_LENGTH if counts else size("p")

    def rank(keys: Tile, pairs: Span) -> Tile:
        """One number that orders a chunk's pairs by their groups, and then by their positions."""
        return keys * length + (iota(pairs) - own * length)

    def among_pairs(q: Span, before: Tile, *end: Tile) -> list[Tile]:
        others = _keys(command.keys, q)
        ends = [each + _count_below(others, iota(p) + 1, q) for each in end]
        return [before + _count_below(rank(others, q), rank(key, p), q), *ends]

    def among_chunks(c: Span, before: Tile, end: Tile) -> list[Tile]:
        assert counts
        group = key - (iota(c) > own).astype(i32)
        in_others = build.where(apply("ne", iota(c), own), load(window(counts, group, c)), 0)
        up_to = load(window(counts, p, c))
        return [before + reduce("add", in_others, c), end + reduce("add", up_to, c)]

    if counts:
        (near,) = builder.loop(among_pairs, [zero], "q", step, merge=add, **_chunk(own))
        far, end = builder.loop(among_chunks, [zero, zero], "c", chunk_step, merge=add)
        before = near + far
    else:
        before, end = builder.loop(among_pairs, [zero, zero], "q", step, merge=add, over="p")
    is_placed = (key < size("g")) & (iota(p) < size("p"))
    slot = build.where(is_placed, before, NO_SLOT)
    builder.store(window(command.slots, p), slot)
    builder.store(window(command.ends, p), end)
    builder.store(window(command.sources, slot), apply("floor_divide", iota(p), command.choices))


def _chunk(number: Int) -> dict[str, Any]:
    """The bounds of a loop over a chunk's pairs."""
    first = number * CHUNK_LENGTH
    return {"over": "p", "first": first, "stop": first + CHUNK_LENGTH}


def _keys(keys: Tensor, pairs: Span) -> Tile:
    """One that is no group becomes the number of groups, and so comes after them all."""
    given = build.saturated(load(window(keys, pairs)))
    return apply("minimum", given.astype(u32), size("g")).astype(i32)


def _count_below(values: Tile, bounds: Tile, span: Span) -> Tile:
    """Neither is negative, so the sign of their difference says it in two instructions."""
    return reduce("add", apply("shr", (values - bounds).astype(u32), 31).astype(i32), span)
