"""Reductions: within a thread, then among lanes, among waves, and among a team's workgroups.

Every order of operations is fixed, so each run gives the same bits, and so does each thread.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from rocroller import expr
from rocroller.command import Node
from rocroller.command.node import identity
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element, Elements, Machine
from rocroller.compute.streaming import evaluated
from rocroller.compute.teams import Parts, Starts, Team, write_to_lds
from rocroller.dtypes import DType, i32
from rocroller.errors import Error
from rocroller.expr import Int
from rocroller.layout import LANE, REGISTER, THREAD, WAVE, WORKGROUP, Digit, Layout
from rocroller.program.runs import Run, runs_of
from rocroller.program.values import Place, axes_of

Merge: TypeAlias = Callable[[Parts, Parts], Parts]


def places_of(layout: Layout, value: Node) -> list[Place]:
    """All that a thread holds of a value, in the order that Parts have them."""
    return [place for run in runs_of(layout, axes_of(value)) for place in run.places()]


def within_thread(values: Evaluator, reductions: Sequence[Node], aligned_to: int) -> Parts:
    """Each reduction over the thread's own elements.

    All have one span and the same axes. `aligned_to` divides the span's start and its limit.
    """
    alu, span, kept = values.machine.alu, reductions[0].source.span, axes_of(reductions[0])
    runs = runs_of(values.layout, [*kept, span.axis])
    totals: list[dict[tuple[Int, ...], Element]] = [{} for _ in reductions]
    for run, results in evaluated(values, [each.args[0] for each in reductions], runs):
        places = run.places()
        keys = [tuple(place[axis] for axis in kept) for place in places]
        for reduction, total, elements in zip(reductions, totals, results, strict=True):
            combine = functools.partial(alu.compute, reduction.source.op, reduction.dtype)
            if run.axis != span.axis:
                elements = _masked(values, reduction, places, elements)
            else:
                elements = [
                    _combined(values, reduction, places, elements, min(aligned_to, run.length))
                ]
            own = keys[: len(elements)]
            if own[0] in total:
                elements = combine([total[key] for key in own], elements)
            total.update(zip(own, elements, strict=True))
    in_order = [tuple(place[a] for a in kept) for place in places_of(values.layout, reductions[0])]
    return [[total[key] for key in in_order] for total in totals]


def within_blocks(
    values: Evaluator, reduction: Node, runs: Sequence[Run], elements: Elements, aligned_to: int
) -> list[Element]:
    """A reduction over blocks, at each place of `runs`: the thread's share of some whole ones."""
    alu, (op, span, block) = values.machine.alu, reduction.source
    places = [place for run in runs for place in run.places()]
    share = sum(offset < block for offset in values.layout.offsets(span.axis))
    whole = min(aligned_to, runs[0].length, block)
    totals = [
        _combined(values, reduction, places[i : i + share], elements[i : i + share], whole)
        for i in range(0, len(places), share)
    ]
    for distance in block_lanes(values, reduction):
        totals = alu.compute(op, reduction.dtype, totals, alu.exchange(totals, distance))
    return [total for total in totals for _ in range(share)]


def block_lanes(values: Evaluator, reduction: Node) -> list[int]:
    """The distances between the lanes that share a block. No other thread may have a part of it."""
    reduction.source.check_tile()
    _, span, block = reduction.source
    try:
        digits, _ = values.layout.divided(span.axis, block)
        threads = [digit for digit in digits if digit.owner != REGISTER]
        if any(x.owner not in (LANE, THREAD) for x in threads):
            raise ValueError
        distances = lane_distances(threads)
        if max(distances, default=0) >= values.machine.wave_size:
            raise ValueError
    except ValueError:
        raise Error(
            f"a block of {block} along n would not lie in one wave; give each wave a multiple of "
            "that, with a wider tile or fewer waves along n"
        ) from None
    return distances


def lane_distances(lanes: Sequence[Digit]) -> list[int]:
    return [x.stride << bit for x in lanes for bit in range(x.radix.bit_length() - 1)]


def _combined(
    values: Evaluator, reduction: Node, places: Sequence[Place], elements: Elements, whole: int
) -> Element:
    """Of elements along the span. Each `whole` lie all inside or all outside, and share a mask."""
    combine = functools.partial(values.machine.alu.compute, reduction.source.op, reduction.dtype)
    parts = [_tree(combine, elements[i : i + whole]) for i in range(0, len(elements), whole)]
    return _tree(combine, _masked(values, reduction, places[::whole], parts))


def _masked(
    values: Evaluator, reduction: Node, places: Sequence[Place], elements: Elements
) -> list[Element]:
    """The elements, with the reduction's identity for those past the span's limit."""
    alu, (op, span, _), count = values.machine.alu, reduction.source, len(elements)
    left = alu.value(values.indices.bind(span.limit) - values.first_position(span))
    offsets, nothing = [place[span.axis] for place in places], identity(op, reduction.dtype).source
    operands = offsets, [left] * count, elements, [nothing] * count
    return alu.choose("lt", i32, *operands, result=reduction.dtype)


def _tree(combine: Callable[..., list[Element]], elements: Elements) -> Element:
    while (half := len(elements) // 2) > 0:
        elements = combine(elements[:half], elements[half:])
    return elements[0]


class _Holders(NamedTuple):
    """How the threads that hold parts of one value differ from each other."""

    lane_distances: list[int]
    wave_digits: list[Digit]


class Merger:
    """Merges the parts that threads hold. Each merge among waves gets its own bytes of LDS."""

    def __init__(self, machine: Machine, layout: Layout, team: Team | None = None) -> None:
        self._machine, self._layout, self._team = machine, layout, team
        self.lds_bytes = team.own_lds_bytes if team else 0

    def among_threads(
        self, axis: str, types: Sequence[DType], parts: Parts, merge: Merge, is_repeated: bool
    ) -> Parts:
        """The whole, in every thread, from the parts of those that share an axis.

        `is_repeated` says that this code stands in a loop.
        """
        holders = self._holders(axis)
        parts = self._among_lanes(holders.lane_distances, parts, merge)
        if is_repeated and (holders.wave_digits or self._team):
            self._machine.barrier()  # a slow wave may still be reading the last trip's parts
        if holders.wave_digits:
            parts = self._among_waves(holders.wave_digits, types, parts, merge)
        for _, size, _ in self._layout.owned_by(WORKGROUP, [axis]):
            parts = self._among_workgroups(size, holders, types, parts, merge)
        return parts

    def _among_lanes(self, distances: Sequence[int], parts: Parts, merge: Merge) -> Parts:
        for distance in distances:
            parts = merge(parts, [self._machine.alu.exchange(part, distance) for part in parts])
        return parts

    def _among_workgroups(
        self, size: int, holders: _Holders, types: Sequence[DType], parts: Parts, merge: Merge
    ) -> Parts:
        """Lanes that hold copies each fetch other members' parts, and then merge them."""
        machine = self._machine
        if (
            math.prod(digit.radix for digit in holders.wave_digits) * machine.wave_size
            < machine.threads
        ):
            raise Error("with split_k, each wave must hold a part of every row; use a smaller m")
        distances = holders.lane_distances[: size.bit_length() - 1]
        own = sum(machine.lane // distance % 2 * 2**bit for bit, distance in enumerate(distances))
        members = [own + first for first in range(0, size, 2 ** len(distances))]

        def combine(theirs: list[Parts]) -> Parts:
            return self._among_lanes(distances, functools.reduce(merge, theirs), merge)

        assert self._team
        starts = self._reserve(types, parts, self._team.slots)
        return self._team.shared(types, parts, members, combine, starts)

    def _among_waves(
        self, digits: Sequence[Digit], types: Sequence[DType], parts: Parts, merge: Merge
    ) -> Parts:
        machine, starts = self._machine, self._reserve(types, parts, self._machine.threads)
        write_to_lds(machine, types, parts, starts)
        machine.barrier()
        own = sum(machine.wave // digit.stride % digit.radix * digit.stride for digit in digits)
        first = (machine.wave - own) * machine.wave_size
        first = expr.maximum(first, 0) + machine.lane

        def read(wave: int) -> Parts:
            thread = first + wave * machine.wave_size
            return [
                [machine.lds_read(dtype, thread * (dtype.bits // 8) + start) for start in its]
                for dtype, its in zip(types, starts, strict=True)
            ]

        steps = itertools.product(*(range(0, d.radix * d.stride, d.stride) for d in digits))
        return functools.reduce(merge, [read(sum(step)) for step in steps])

    def _reserve(self, types: Sequence[DType], parts: Parts, slots: int) -> Starts:
        """Room for so many of each element. They come in whole waves, so it is aligned."""
        starts = []
        for dtype, part in zip(types, parts, strict=True):
            first, step = self.lds_bytes, slots * dtype.bits // 8
            self.lds_bytes += step * len(part)
            starts.append(range(first, self.lds_bytes, step))
        return starts

    def _holders(self, axis: str) -> _Holders:
        machine = self._machine
        waves, spare = divmod(machine.threads, machine.wave_size)
        spelling = (Digit(LANE, machine.wave_size), Digit(WAVE, waves))
        try:
            if spare:
                raise ValueError
            layout = Layout({axis: self._layout.digits[axis]}).refined(THREAD, spelling)
        except ValueError:
            raise Error(
                f"{machine.threads} threads cannot share out a reduction over this tile; use whole "
                "waves, and a power of two of them"
            ) from None
        return _Holders(
            lane_distances(layout.owned_by(LANE, [axis])), layout.owned_by(WAVE, [axis])
        )
