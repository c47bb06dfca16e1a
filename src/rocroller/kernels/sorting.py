"""Sorting pairs by their groups, by counting those that come before each."""

from __future__ import annotations

from typing import Any

from rocroller.command import Sorting, Tensor
from rocroller.command.sorting import CHUNK_STEP, NO_SLOT
from rocroller.command.tensor import size
from rocroller.dtypes import i32, u32
from rocroller.errors import Error
from rocroller.expr import Int, ceil_div, maximum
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
        return [so_far + _how_many(_keys(command.keys, q) <= iota(g).astype(u32), q)]

    (total,) = program.loop(trip, [full(0, i32, g)], "q", step, merge=add, **_chunk(c))
    program.store(window(command.counts, g, c), total)


def _place(program: Builder, command: Sorting, tile_pairs: int, step: int, chunk_step: int) -> None:
    """An item also has the ends of the groups that have its pairs' numbers."""
    assert command.ends and command.slots and command.sources
    (p,) = program.items_until({"p": maximum(size("p"), size("g"))}, p=tile_pairs)
    key, zero, counts = _keys(command.keys, p), full(0, i32, p), command.counts
    own = p.start // _chunk_length() if counts else 0

    def among_pairs(q: Span, before: Tile, *end: Tile) -> list[Tile]:
        other = _keys(command.keys, q)
        is_before = other < key + (iota(q) < iota(p)).astype(u32)
        ends = [each + _how_many(other <= iota(p).astype(u32), q) for each in end]
        return [before + _how_many(is_before, q), *ends]

    def among_chunks(c: Span, before: Tile, end: Tile) -> list[Tile]:
        assert counts
        group = key.astype(i32) - (iota(c) > own).astype(i32)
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


def _chunk_length() -> Int:
    return maximum(ceil_div(size("p"), maximum(size("c"), 1) * CHUNK_STEP), 1) * CHUNK_STEP


def _chunk(number: Int) -> dict[str, Any]:
    """The bounds of a loop over a chunk's pairs."""
    first = number * _chunk_length()
    return {"over": "p", "first": first, "stop": first + _chunk_length()}


def _keys(keys: Tensor, pairs: Span) -> Tile:
    """Unsigned, so that a negative one comes after all groups."""
    return saturated(load(window(keys, pairs))).astype(u32)


def _how_many(holds: Tile, span: Span) -> Tile:
    return reduce("add", holds.astype(i32), span)
