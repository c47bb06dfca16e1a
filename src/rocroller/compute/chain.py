"""All of a chain but its dots: the states of its rows, its weights, and the merge of its parts.

A back end gives a Layout of all the Program's axes, in which the lanes of one wave hold a row's
scores. It hands over each trip's scores, and takes the weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import cast

from rocroller.command import Node
from rocroller.command.node import COMPARISONS, in_order
from rocroller.compute.arithmetic import operate
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.held import define, elements_of, keep
from rocroller.compute.machine import Element, Elements
from rocroller.compute.merge import lane_distances, places_of
from rocroller.compute.streaming import evaluated, start_loads
from rocroller.compute.teams import Parts
from rocroller.expr import Int
from rocroller.layout import LANE
from rocroller.program.chains import Chain, Link
from rocroller.program.runs import Run, runs_of
from rocroller.program.values import axes_of

_PARALLEL_TERMS = 2  # of a row's reduction in one thread, so that no step waits for the last
_SMALL_CONSTANTS = 64  # those below it fit any instruction


class ChainState:
    """A thread's registers of each of the loop's states, for one item.

    Every list of elements is in the order of `places_of`. `accumulator` has the back end's own
    registers, in which the second dot sums.

    `has_max3` says that the back end's "fmax" and "fmin" take three operands too.
    """

    def __init__(
        self, values: Evaluator, chain: Chain, accumulator: Elements, has_max3: bool = False
    ) -> None:
        self._values, self._chain, self._alu = values, chain, values.machine.alu
        self._has_max3 = has_max3
        self._distances = lane_distances(values.layout.owned_by(LANE, [chain.loop.span.axis]))
        self.parts: Parts = [
            list(accumulator)
            if state is chain.accumulator
            else values.machine.variables(state.dtype, values.layout.held(axes_of(state)))
            for state in chain.loop.state
        ]
        self._by_state = dict(zip(chain.loop.state, self.parts, strict=True))

    def keep_invariants(self) -> None:
        """Computes, before the loop, what its trips share."""
        chain = self._chain
        wanted = [x for x in chain.loop.invariants if x is not chain.plain.scores.args[1]]
        keep(self._values, [node for node in wanted if node.op != "constant"])

    def clear(self) -> None:
        for state, init in zip(self._chain.loop.state, self._chain.loop.init, strict=True):
            self._assign(state, elements_of(self._values, init, like=state))

    def start_loads(self, trip: Evaluator, link: Link, scores: Elements) -> None:
        """Of what the weights need from memory. The scores need not be there yet."""
        define(trip, [link.scores], [scores])
        start_loads(trip, [link.weights])

    def mask(self, trip: Evaluator, is_edge: Int) -> None:
        """After `start_loads`, lets the plain link serve for an edge trip too."""
        (old, new), machine = self._chain.masked, trip.machine
        self._compute_once(trip, [old], ())
        own = elements_of(trip, old, like=old)
        if old is not self._chain.plain.scores:
            own = self._alu.compute(
                "copy", old.dtype, own, into=machine.variables(old.dtype, len(own))
            )
        define(trip, [old], [own])
        with machine.when(is_edge):
            edge = trip.inner()
            self._compare_positions(edge, [new])
            self._alu.compute("copy", old.dtype, elements_of(edge, new, like=new), into=own)

    def weigh(
        self, trip: Evaluator, link: Link, scores: Elements, take: Callable[[Run, Elements], None]
    ) -> Elements:
        """Takes the rows' states one trip on, and gives its fade.

        `trip` is an inner Evaluator that knows where the trip starts. Each run of weights is summed
        and handed to `take` as soon as it is made, so few are alive at once.
        """
        define(trip, [link.scores, *link.next], [scores, *(self._by_state[x] for x in link.next)])
        whole = axes_of(link.weights)
        own_sums = dict.fromkeys(link.next[state].args[2] for state in self._chain.sums)
        sums = [each for each in own_sums if axes_of(each.args[0]) == whole]
        roots = [link.weights, *(each.args[0] for each in sums)]
        self._compare_positions(trip, roots)
        self._compute_once(trip, roots, own_sums)
        totals: dict[tuple[object, ...], Elements] = {}
        for run, (weights, *terms) in evaluated(trip, roots, runs_of(trip.layout, whole)):
            for each, elements in zip(sums, terms, strict=True):
                key = each, *(run.start[axis] for axis in axes_of(each))
                add = functools.partial(self._alu.compute, "add", each.dtype)
                for element in elements:
                    totals[key] = add(totals[key], [element]) if key in totals else [element]
            take(run, weights)
        for each in sums:
            rows = ([x[axis] for axis in axes_of(each)] for x in places_of(trip.layout, each))
            define(trip, [each], [[totals[each, *row][0] for row in rows]])
        roots = [link.fade, *link.next.values()]
        self._compute_once(trip, roots, own_sums)
        fade, *following = (elements_of(trip, root, like=root) for root in roots)
        for state, elements in zip(link.next, following, strict=True):
            self._assign(state, elements)
        return fade

    def fade(self, factors: Elements) -> None:
        """Multiplies the accumulator by what `weigh` gave."""
        chain, layout = self._chain, self._values.layout
        rows = axes_of(chain.plain.fade)
        keys = (tuple(place[a] for a in rows) for place in places_of(layout, chain.plain.fade))
        by_row = dict(zip(keys, factors, strict=True))
        spread = [by_row[tuple(x[a] for a in rows)] for x in places_of(layout, chain.accumulator)]
        own = self._by_state[chain.accumulator]
        self._alu.compute("mul", chain.accumulator.dtype, own, spread, into=own)

    def finish_sums(self) -> None:
        """After the loop, adds the parts of the sums that each lane has kept."""
        for state in self._chain.sums:
            self._assign(state, self._among_lanes("add", state, self._by_state[state]))

    def merge(self, other: Parts) -> None:
        """Takes in the finished state of another part of the loop."""
        loop, values = self._chain.loop, self._values.inner()
        define(values, [*loop.carried("left"), *loop.carried("right")], [*self.parts, *other])
        keep(values, self._of_rows(values, loop.merge))
        for state, root in zip(loop.state, loop.merge, strict=True):
            self._assign(state, elements_of(values, root, like=state))

    def results(self) -> Evaluator:
        """What the Program's stores are evaluated with."""
        values = self._values.inner()
        define(values, self._chain.loop.carried("result"), self.parts)
        keep(values, self._of_rows(values, [store.value for store in self._chain.stores]))
        return values

    def _of_rows(self, values: Evaluator, roots: Sequence[Node]) -> list[Node]:
        """The values under `roots` that are computed for whole rows."""
        rows = {span.axis for span in self._chain.rows}
        found = in_order(roots, values.holds)
        return [x for x in found if x.args and x.dtype is x.dtype.wide and {*axes_of(x)} <= rows]

    def _compare_positions(self, trip: Evaluator, roots: Sequence[Node]) -> None:
        """Where a position along the loop is compared with a row's number, that number is moved
        instead. Each element then takes a small constant, and no arithmetic."""
        span = self._chain.loop.span
        for node in in_order(roots, trip.holds):
            if node.op not in COMPARISONS or trip.holds(node):
                continue
            varying = [x for x in node.args if span.axis in axes_of(x)]
            if len(varying) == 1 and varying[0].op == "iota" and varying[0].source == span:
                define(trip, [node], [self._compared(trip, node, node.args.index(varying[0]))])

    def _compared(self, trip: Evaluator, comparison: Node, side: int) -> Elements:
        alu, span, bound = self._alu, self._chain.loop.span, comparison.args[1 - side]
        rows = [tuple(x[a] for a in axes_of(bound)) for x in places_of(trip.layout, bound)]
        # No position is negative, so this changes no outcome, and nothing below can wrap.
        bounds = elements_of(trip, bound, like=bound)
        bounds = alu.compute("maximum", bound.dtype, bounds, [2**32 - 1] * len(bounds))

        @functools.cache
        def moved(start: int) -> dict[tuple[object, ...], Element]:
            first = [alu.value(trip.first_position(span) + start)] * len(bounds)
            return dict(zip(rows, alu.compute("sub", bound.dtype, bounds, first), strict=True))

        pairs = []
        for place in places_of(trip.layout, comparison):
            own = cast(int, place[span.axis])
            row = tuple(place[axis] for axis in axes_of(bound))
            pair = own % _SMALL_CONSTANTS, moved(own - own % _SMALL_CONSTANTS)[row]
            pairs.append(pair[::-1] if side else pair)
        return operate(alu, comparison, *zip(*pairs, strict=True))

    def _compute_once(
        self, trip: Evaluator, roots: Sequence[Node], own_sums: Collection[Node]
    ) -> None:
        for node in self._computed_once(trip, roots):
            if node.op != "reduce":
                keep(trip, [node])
            elif not trip.holds(node):
                define(trip, [node], [self._reduced(trip, node, node not in own_sums)])

    def _computed_once(self, trip: Evaluator, roots: Sequence[Node]) -> list[Node]:
        """Reductions, what they reduce, and what several of a thread's scores have in common."""
        nodes = in_order(roots, trip.holds)
        reduced = {node.args[0] for node in nodes if node.op == "reduce"}
        held = trip.layout.held
        whole = held(axes_of(self._chain.plain.scores))
        return [x for x in nodes if x in reduced or (axes_of(x) and held(axes_of(x)) < whole)]

    def _reduced(self, trip: Evaluator, reduction: Node, among_lanes: bool) -> Elements:
        (value,), op, rows = reduction.args, reduction.source.op, axes_of(reduction)
        terms: dict[tuple[object, ...], list[Element]] = {
            tuple(place[a] for a in rows): [] for place in places_of(trip.layout, reduction)
        }
        elements = elements_of(trip, value, like=value)
        for place, element in zip(places_of(trip.layout, value), elements, strict=True):
            terms[tuple(place[a] for a in rows)].append(element)
        combine = functools.partial(self._alu.compute, op, reduction.dtype)
        columns = [list(column) for column in zip(*terms.values(), strict=True)]
        ways = min(_PARALLEL_TERMS, len(columns))
        totals, step = columns[:ways], 2 if self._has_max3 and op in ("fmax", "fmin") else 1
        for number, first in enumerate(range(ways, len(columns), step)):
            totals[number % ways] = combine(totals[number % ways], *columns[first : first + step])
        total = functools.reduce(combine, totals)
        return self._among_lanes(op, reduction, total) if among_lanes else total

    def _among_lanes(self, op: str, value: Node, elements: Elements) -> Elements:
        for distance in self._distances:
            theirs = self._alu.exchange(elements, distance)
            elements = self._alu.compute(op, value.dtype, elements, theirs)
        return elements

    def _assign(self, state: Node, elements: Elements) -> None:
        self._alu.compute("copy", state.dtype, elements, into=self._by_state[state])
