"""Sorting pairs by their groups, by counting those that come before each."""

from __future__ import annotations

from typing import Any

from rocroller.command import Sorting, Tensor
from rocroller.command.sorting import CHUNK_LENGTH, CHUNK_STEP, NO_SLOT
from rocroller.command.tensor import size
from rocroller.dtypes import i32, u32
from rocroller.errors import Error
from rocroller.expr import Int, maximum
from rocroller.program.build import (
    Builder,
    Tile,
    add,
    apply,
    full,
    iota,
    load,
    reduce,
    saturated,
    where,
    window,
)
from rocroller.program.ir import Program, Span


def sorting(command: Sorting, tile_pairs: int, step: int, chunk_step: int) -> Program:
    """An item has `tile_pairs` pairs or groups. A trip has `step` pairs or `chunk_step` chunks."""
    if CHUNK_STEP % tile_pairs:
        raise Error(f"a sort's tile must start with a number that divides {CHUNK_STEP}")
    program = Builder()
    if command.ends:
        _place(program, command, tile_pairs, step, chunk_step)
    else:
        _count(program, command, tile_pairs, step)
    return program.finish()


def _count(program: Builder, command: Sorting, tile_groups: int, step: int) -> None:
    assert command.counts
    c, g = program.items(c=None, g=tile_groups)

    def trip(q: Span, so_far: Tile) -> list[Tile]:
        return [so_far + _count_below(_keys(command.keys, q), iota(g) + 1, q)]

    (total,) = program.loop(trip, [full(0, i32, g)], "q", step, merge=add, **_chunk(c))
    program.store(window(command.counts, g, c), total)


def _place(program: Builder, command: Sorting, tile_pairs: int, step: int, chunk_step: int) -> None:
    """An item also has the ends of the groups that have its pairs' numbers."""
    assert command.ends and command.slots and command.sources
    (p,) = program.items_until({"p": maximum(size("p"), size("g"))}, p=tile_pairs)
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
        in_others = where(apply("ne", iota(c), own), load(window(counts, group, c)), 0)
        up_to = load(window(counts, p, c))
        return [before + reduce("add", in_others, c), end + reduce("add", up_to, c)]

    if counts:
        (near,) = program.loop(among_pairs, [zero], "q", step, merge=add, **_chunk(own))
        far, end = program.loop(among_chunks, [zero, zero], "c", chunk_step, merge=add)
        before = near + far
    else:
        before, end = program.loop(among_pairs, [zero, zero], "q", step, merge=add, over="p")
    is_placed = (key < size("g")) & (iota(p) < size("p"))
    slot = where(is_placed, before, NO_SLOT)
    program.store(window(command.slots, p), slot)
    program.store(window(command.ends, p), end)
    program.store(window(command.sources, slot), apply("floor_divide", iota(p), command.choices))


def _chunk(number: Int) -> dict[str, Any]:
    """The bounds of a loop over a chunk's pairs."""
    first = number * CHUNK_LENGTH
    return {"over": "p", "first": first, "stop": first + CHUNK_LENGTH}


def _keys(keys: Tensor, pairs: Span) -> Tile:
    """One that is no group becomes the number of groups, and so comes after them all."""
    return apply("minimum", saturated(load(window(keys, pairs))).astype(u32), size("g")).astype(i32)


def _count_below(values: Tile, bounds: Tile, span: Span) -> Tile:
    """Neither is negative, so the sign of their difference says it in two instructions."""
    return reduce("add", apply("shr", (values - bounds).astype(u32), 31).astype(i32), span)
