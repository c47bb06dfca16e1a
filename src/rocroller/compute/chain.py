"""All of a chain but its dots: the states of its rows, its weights, and the merge of its parts.

A back end gives a Layout of all the Program's axes, in which the lanes of one wave hold a row's
scores. It hands over each trip's scores, and takes the weights.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rocroller.command import Node
from rocroller.command.node import in_order
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element, Elements
from rocroller.compute.merge import lane_distances, places_of
from rocroller.compute.streaming import evaluated
from rocroller.compute.teams import Parts
from rocroller.layout import LANE
from rocroller.program.chains import Chain, Link
from rocroller.program.ir import axes_of
from rocroller.program.runs import runs_of

_PARALLEL_TERMS = 2  # of a row's reduction in one thread, so that no step waits for the last


class ChainState:
    """A thread's registers of each of the loop's states, for one item.

    Every list of elements is in the order of `places_of`. `accumulator` has the back end's own
    registers, in which the second dot sums.
    """

    def __init__(self, values: Evaluator, chain: Chain, accumulator: Elements) -> None:
        self._values, self._chain, self._alu = values, chain, values.machine.alu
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
        _keep(self._values, [node for node in wanted if node.op != "constant"])

    def clear(self, with_accumulator: bool = True) -> None:
        for state, init in zip(self._chain.loop.state, self._chain.loop.init, strict=True):
            if with_accumulator or state is not self._chain.accumulator:
                self._assign(state, _elements(self._values, init, like=state))

    def weigh(self, trip: Evaluator, link: Link, scores: Elements) -> tuple[Elements, Elements]:
        """Takes the rows' states one trip on, and gives its weights and its fade.

        `trip` is an inner Evaluator that knows where the trip starts.
        """
        _define(trip, [link.scores, *link.next], [scores, *(self._by_state[x] for x in link.next)])
        roots = [link.fade, link.weights, *link.next.values()]
        own_sums = {link.next[state].args[2] for state in self._chain.sums}
        for node in self._computed_once(trip, roots):
            if node.op == "reduce":
                _define(trip, [node], [self._reduced(trip, node, node not in own_sums)])
            else:
                _keep(trip, [node])
        fade, weights, *following = (_elements(trip, root, like=root) for root in roots)
        for state, elements in zip(link.next, following, strict=True):
            self._assign(state, elements)
        return weights, fade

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
        _define(values, [*loop.carried("left"), *loop.carried("right")], [*self.parts, *other])
        _keep(values, self._of_rows(values, loop.merge))
        for state, root in zip(loop.state, loop.merge, strict=True):
            self._assign(state, _elements(values, root, like=state))

    def results(self) -> Evaluator:
        """What the Program's stores are evaluated with."""
        values = self._values.inner()
        _define(values, self._chain.loop.carried("result"), self.parts)
        _keep(values, self._of_rows(values, [store.value for store in self._chain.stores]))
        return values

    def _of_rows(self, values: Evaluator, roots: Sequence[Node]) -> list[Node]:
        """The values under `roots` that are computed for whole rows."""
        rows = {span.axis for span in self._chain.rows}
        found = in_order(roots, values.holds)
        return [x for x in found if x.args and x.dtype is x.dtype.wide and {*axes_of(x)} <= rows]

    def _computed_once(self, trip: Evaluator, roots: Sequence[Node]) -> list[Node]:
        """Reductions, what they reduce, and what is common to a row or to a key."""
        nodes = in_order(roots, trip.holds)
        reduced = {node.args[0] for node in nodes if node.op == "reduce"}
        whole = axes_of(self._chain.plain.scores)
        return [x for x in nodes if x in reduced or (axes_of(x) and axes_of(x) != whole)]

    def _reduced(self, trip: Evaluator, reduction: Node, among_lanes: bool) -> Elements:
        (value,), op, rows = reduction.args, reduction.source.op, axes_of(reduction)
        terms: dict[tuple[object, ...], list[Element]] = {
            tuple(place[a] for a in rows): [] for place in places_of(trip.layout, reduction)
        }
        elements = _elements(trip, value, like=value)
        for place, element in zip(places_of(trip.layout, value), elements, strict=True):
            terms[tuple(place[a] for a in rows)].append(element)
        combine = functools.partial(self._alu.compute, op, reduction.dtype)
        columns = [list(column) for column in zip(*terms.values(), strict=True)]
        ways = min(_PARALLEL_TERMS, len(columns))
        totals = columns[:ways]
        for number, column in enumerate(columns[ways:]):
            totals[number % ways] = combine(totals[number % ways], column)
        total = functools.reduce(combine, totals)
        return self._among_lanes(op, reduction, total) if among_lanes else total

    def _among_lanes(self, op: str, value: Node, elements: Elements) -> Elements:
        for distance in self._distances:
            theirs = self._alu.exchange(elements, distance)
            elements = self._alu.compute(op, value.dtype, elements, theirs)
        return elements

    def _assign(self, state: Node, elements: Elements) -> None:
        self._alu.compute("copy", state.dtype, elements, into=self._by_state[state])


def _elements(values: Evaluator, root: Node, like: Node) -> list[Element]:
    runs = runs_of(values.layout, axes_of(like))
    return [x for _, (some,) in evaluated(values, [root], runs) for x in some]


def _define(values: Evaluator, nodes: Sequence[Node], parts: Sequence[Elements]) -> None:
    for node, elements in zip(nodes, parts, strict=True):
        values.define(node, places_of(values.layout, node), elements)


def _keep(values: Evaluator, nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.op == "load":
            for run in runs_of(values.layout, axes_of(node)):
                values.load(node, run)
        elif not values.holds(node):
            _define(values, [node], [_elements(values, node, like=node)])
