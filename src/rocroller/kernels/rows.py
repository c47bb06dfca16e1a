"""Reductions along rows, and any function of them and of the rows: softmax and the norms.

The head of each row is loaded once, and stays in registers. What does not fit there is the row's
tail, which loops read again for each round of reductions and for the results. Most rows have no
tail, so those loops take no trip, and yet one kernel serves every width.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from rocroller.command import Command, Node
from rocroller.command.node import identity, in_order
from rocroller.kernels.translate import Subscripts, items, store_outputs, values_at
from rocroller.program.build import Builder, Tile, apply, reduce, whole
from rocroller.program.ir import Program
from rocroller.program.values import Span


def program(command: Command, tile_m: int, head_width: int, tail_step: int) -> Program:
    builder = Builder()
    tile = items(builder, command, m=tile_m)
    head = {**tile, "n": whole("n", head_width)}
    over_tail = partial(builder.loop, axis="tail", extent=tail_step, over="n", first=head_width)
    spread = ("m",) if "m" in tile else ()
    totals: dict[Node, Tile] = {}

    def reduce_round(reductions: Sequence[Node]) -> list[Tile]:
        def combine(left: Sequence[Tile], right: Sequence[Tile]) -> list[Tile]:
            return [*map(apply, (each.source for each in reductions), left, right)]

        def step(tail: Span, *so_far: Tile) -> list[Tile]:
            return combine(so_far, _reduced(reductions, {**tile, "n": tail}, totals))

        nothing = [Tile(identity(each.source, each.dtype), spread) for each in reductions]
        of_tail = over_tail(step, nothing, merge=combine)
        return combine(_reduced(reductions, head, totals), of_tail)

    for reductions in _rounds(command):
        totals |= zip(reductions, reduce_round(reductions), strict=True)

    store_outputs(builder, command.outputs, head, totals)
    if whole_rows := [(out, value) for out, value in command.outputs if "n" in out.axes]:

        def store_tail(tail: Span) -> None:
            store_outputs(builder, whole_rows, {**tile, "n": tail}, totals)

        over_tail(store_tail, [])
    return builder.finish()


def _reduced(reductions: Sequence[Node], at: Subscripts, totals: Mapping[Node, Tile]) -> list[Tile]:
    values = values_at((each.args[0] for each in reductions), at, totals)
    return [reduce(each.source, x, at["n"]) for each, x in zip(reductions, values, strict=True)]


def _rounds(command: Command) -> Iterator[list[Node]]:
    """The reductions, in groups that need only those of earlier groups."""
    left = list(command.reductions)
    while left:
        ready = [each for each in left if {*left}.isdisjoint(in_order(each.args))]
        yield ready
        left = [each for each in left if each not in ready]
