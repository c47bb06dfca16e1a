"""Static slices and concatenation of Terms. Neither costs an instruction.

A slice of a computed value is that value of slices, so it is pushed down to the arguments, where it
only moves an address. A concatenation is a placeholder until the value is reduced or returned. It
is then split into pieces that have none, and each piece is stored to its own part of the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rocroller.api.language.terms import (
    NO_ROW_SLICES,
    Cut,
    Extent,
    Joint,
    Placement,
    Term,
    TraceState,
    users_line,
)
from rocroller.command import Node, node
from rocroller.dtypes import i32
from rocroller.errors import Error
from rocroller.runtime.formulas import formula, literal

MAX_PIECES = 64


class Stretch(NamedTuple):
    """A piece of a value, and for each dimension where it lies in that: None if it spans it."""

    term: Term
    cuts: tuple[Cut | None, ...]


def sliced(x: Term, place: int, kept: range) -> Term:
    """Those positions, which rise, along the dimension at `place`."""
    _fix(x.tracer, x.extents[place])
    value, double = _cut([x.node, x.double or x.node], place, kept, x.tracer)
    extents = list(x.extents)
    extents[place] = Extent(len(kept), fixed=len(kept))
    result = replace(x, node=value, double=x.double and double, extents=tuple(extents))
    return result.moved({place: None}) if len(kept) == 1 else result


def joined(pieces: Sequence[Node], lengths: Sequence[int], place: int) -> Node:
    """Values of one type, one after the other."""
    if len(pieces) == 1:
        return pieces[0]
    return node.node("concatenate", pieces[0].dtype, tuple(pieces), (Joint(place, tuple(lengths)),))


def split(x: Term, places: Sequence[int]) -> list[Stretch]:
    """In pieces that no concatenation along one of `places` runs through."""
    parts = [Stretch(x, (None,) * len(x.extents))]
    for place in places:
        parts = [finer for part in parts for finer in _split(part, place)]
        if len(parts) > MAX_PIECES:
            raise Error(f"a value has over {MAX_PIECES} concatenated pieces; join fewer at once")
    return parts


def _split(part: Stretch, place: int) -> Iterator[Stretch]:
    x = part.term
    ends = sorted(_ends([x.node, x.double or x.node], place))
    if not ends:
        yield part
    for start, stop in itertools.pairwise([0, *ends]):
        cuts = list(part.cuts)
        cuts[place] = Cut(x.shape[place], start, stop - start)
        yield Stretch(sliced(x, place, range(start, stop)), tuple(cuts))


def _ends(roots: Sequence[Node], place: int) -> set[int]:
    """Where each piece of a concatenation along `place` ends."""
    ends: set[int] = set()
    for each in node.in_order(roots, lambda each: is_joined(each, place)):
        if is_joined(each, place):
            for piece, start, length in _pieces(each):
                ends |= {start + end for end in (length, *_ends([piece], place))}
    return ends


def is_joined(value: Node, place: int) -> bool:
    return value.op == "concatenate" and value.source[0].place == place


def has_grouped_rows(value: Node, place: int) -> bool:
    """Whether it is a grouped product, and its rows follow each other along `place`."""
    return value.op == "matmul" and bool(value.args) and place in value.source[0].own


def _pieces(concatenation: Node) -> Iterator[tuple[Node, int, int]]:
    """Each with its start and its length."""
    lengths = concatenation.source[0].lengths
    starts = itertools.accumulate(lengths, initial=0)
    return zip(concatenation.args, starts, lengths, strict=False)


def _fix(tracer: TraceState, extent: Extent) -> None:
    """Positions were counted for the examples, so calls must have the same extent."""
    for parameter, dim in sorted(extent.origins):
        example = tracer.shapes[parameter][dim]
        holds = formula("eq", formula("size", source=(parameter, dim)), literal(example))
        name, line = f"{tracer.names[parameter]}.shape[{dim}]", users_line() or "the function"
        tracer.guards.setdefault(holds, f"{name} to be {example}, as {line} slices or joins it")


def _cut(roots: Sequence[Node], place: int, kept: range, tracer: TraceState) -> list[Node]:
    new: dict[Node, Node] = {}
    for each in node.in_order(roots, lambda each: is_joined(each, place)):
        if is_joined(each, place):
            new[each] = _cut_pieces(each, place, kept, tracer)
            continue
        if has_grouped_rows(each, place) and kept != range(each.args[0].source.example):
            raise Error(NO_ROW_SLICES)
        source = each.source
        if each.op in ("argument", "gather", "matmul"):
            source = tuple(_cut_placement(one, place, kept, tracer) for one in source)
        elif each.op == "random" and place in source[0].places:
            raise Error("random numbers cannot be sliced or joined; draw them for the whole result")
        new[each] = node.node(each.op, each.dtype, tuple(new[arg] for arg in each.args), source)
        if each.op == "position" and source[0].place == place:
            new[each] = stepped(new[each], kept)
    return [new[root] for root in roots]


def stepped(position: Node, kept: range) -> Node:
    """The one of `kept` at an i32 position."""
    if kept.step != 1:
        position = node.apply("mul", position, node.constant(kept.step, i32))
    return node.apply("add", position, node.constant(kept.start, i32)) if kept.start else position


def _cut_pieces(concatenation: Node, place: int, kept: range, tracer: TraceState) -> Node:
    pieces, lengths = [], []
    for piece, start, length in _pieces(concatenation):
        before, through = (
            len(range(kept.start, end, kept.step)) for end in (start, start + length)
        )
        if inside := kept[before:through]:
            own = range(inside.start - start, inside.stop - start, inside.step)
            pieces += _cut([piece], place, own, tracer)
            lengths.append(len(own))
    if not pieces:
        return _cut(concatenation.args[:1], place, range(0), tracer)[0]
    return joined(pieces, lengths, place)


def _cut_placement(placement: Placement, place: int, kept: range, tracer: TraceState) -> Placement:
    if place not in placement.places:
        return placement
    dim, shape = placement.places.index(place), tracer.shapes[placement.parameter]
    cuts = list(placement.cuts or [None] * len(shape))
    whole = (cuts[dim] or Cut(shape[dim], 0, shape[dim])).positions
    if len(whole) == 1 or kept == range(len(whole)):  # one that is broadcast stays whole
        return placement
    own = whole[kept.start : kept.stop : kept.step]
    cut = cuts[dim] = Cut(shape[dim], own.start if own else 0, len(own), own.step)
    multiple = tracer.slice_steps.get((placement.parameter, dim), 1)
    if multiple is None or cut.start % multiple or (multiple > 1 and cut.step > 1):
        name = tracer.names[placement.parameter]
        allowed = f"in whole blocks of {multiple} rows" if multiple else "along its rows"
        raise Error(
            f"{name} is packed, scaled or shuffled, and can be sliced only {allowed}; pass the "
            "part as an argument of its own"
        )
    return placement._replace(cuts=tuple(cuts))
