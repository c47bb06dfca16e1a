"""Lowers a Program that has no dot, and so needs no pipeline: the same way on every back end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rocroller import expr
from rocroller.command import Node
from rocroller.command.node import in_order
from rocroller.compute.budget import MOST_KEPT_ARGUMENTS
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.held import define, elements_of, keep
from rocroller.compute.indices import Indices, item_indices
from rocroller.compute.machine import Machine
from rocroller.compute.merge import Merger, within_thread
from rocroller.compute.stores import store_all
from rocroller.compute.streaming import start_loads
from rocroller.compute.teams import Parts, Team, WorkspaceTeam
from rocroller.contract import Predicate
from rocroller.errors import Error, UnsupportedError
from rocroller.expr import Int
from rocroller.program.ir import Loop, Program, Store, Trip, roots_of
from rocroller.program.layouts import FIXED_LENGTH, MAX_TEAM, thread_layout
from rocroller.program.runs import runs_of
from rocroller.program.values import axes_of
from rocroller.program.work import WorkSchedule
from rocroller.solution import Solution
from rocroller.target import Target

_MOST_KEPT_ELEMENTS = 8  # of a value that many others use, such as the reciprocal of a row's sum


class Direct(NamedTuple):
    """What the launch of such a kernel needs."""

    work: WorkSchedule
    grid: Int
    lds_bytes: int
    workspace_bytes: Int
    predicates: list[Predicate]


def lower_direct(
    machine: Machine, program: Program, solution: Solution, target: Target, team: Team | None = None
) -> Direct:
    """With `split_k`, that many workgroups share each item: as `team`, or else in the workspace."""
    size = solution.split_k
    if size > 1:
        _check_split(program, size)
        solution = replace(solution, split_k=1, persistent=team is None)
    units = target.compute_units
    work = WorkSchedule(solution, program.items, 1, units, machine.host, size, program.ends)
    in_workspace = WorkspaceTeam(machine, size, work) if size > 1 and not team else None
    team = team or in_workspace
    lowering = _Statements(machine, program, size, team, work.loops, solution.fixed_order)

    def run(worker: Int, index: Int) -> None:
        with machine.section("one tile"):
            tile = work.coordinates(work.item(worker, index).tile)
            lowering.run(item_indices(machine, program, tile))

    with machine.section("find the work"):
        worker = machine.materialize(work.worker(machine.workgroup // size))
        count = machine.materialize(work.item_count(worker))
    if work.loops:
        with machine.when(expr.less(0, count)), machine.repeat("item", count) as index:
            run(worker, index)
    else:
        run(worker, 0)
    if team:
        team.end()
    if (lds_bytes := lowering.merger.lds_bytes) > target.lds_bytes:
        raise Error(
            f"the reductions need {lds_bytes} bytes of LDS, and {target.name} has "
            f"{target.lds_bytes}; use fewer waves or a smaller tile"
        )
    workspace_bytes = in_workspace.workspace_bytes if in_workspace else 0
    predicates = [*work.predicates, *(in_workspace.predicates if in_workspace else ())]
    return Direct(work, work.grid * size, lds_bytes, workspace_bytes, predicates)


def _check_split(program: Program, size: int) -> None:
    if not any(node.op == "reduce" for node in program.nodes):
        raise Error(
            "split_k is for a matrix product or a reduction, and there is none; leave it out"
        )
    if size.bit_count() > 1 or size > MAX_TEAM:
        raise Error(f"split_k cannot be {size} for rows; use a power of two up to {MAX_TEAM}")


class _Statements:
    def __init__(
        self,
        machine: Machine,
        program: Program,
        size: int,
        team: Team | None,
        repeats: bool,
        fixed_order: bool,
    ) -> None:
        self._machine, self._program, self._repeats = machine, program, repeats
        reduced = (node.source.span.axis for node in program.nodes if node.op == "reduce")
        self._fixed_axis = next(reduced, None) if fixed_order else None
        self._layout = thread_layout(program, machine.threads, size, self._fixed_axis)
        self.merger = Merger(machine, self._layout, team)

    def run(self, indices: Indices) -> None:
        statements = self._program.statements
        is_crowded = len(self._program.tensors) + len(self._program.sizes) > MOST_KEPT_ARGUMENTS
        values = Evaluator(self._machine, self._layout, indices, is_crowded)
        stores = [each for each in statements if isinstance(each, Store)]
        invariants = [value for loop in self._program.loops for value in loop.invariants]
        start_loads(values, [*invariants, *roots_of(stores)])
        for is_loop, group in itertools.groupby(statements, lambda each: isinstance(each, Loop)):
            if is_loop:
                for loop in group:
                    self._loop(values, loop)  # type: ignore[arg-type]
            else:
                self._store(values, list(group), None)  # type: ignore[arg-type]

    def _store(self, values: Evaluator, stores: Sequence[Store], loop: Loop | None) -> None:
        self._reduce(values, roots_of(list(stores)), loop)
        # Alike stores go together, so that one that overwrites an input follows all its uses.
        for axes in dict.fromkeys(tuple(sorted(store.window.axes)) for store in stores):
            alike = [store for store in stores if {*store.window.axes} == {*axes}]
            self._keep_shared(values, roots_of(alike), axes)
            store_all(values, self._program, alike, runs_of(self._layout, axes))

    def _reduce(self, values: Evaluator, roots: Sequence[Node], loop: Loop | None) -> None:
        """Computes the reductions under `roots`. Those that are alike share one pass and merge."""
        while waiting := [node for node in in_order(roots, values.holds) if _is_due(node, values)]:
            first = waiting[0]
            span, axes = first.source.span, axes_of(first)
            alike = [
                node
                for node in waiting
                if (node.source.span, axes_of(node)) == (span, axes)
                and not any(_is_due(each, values) for each in in_order(node.args, values.holds))
            ]
            self._keep_shared(values, [node.args[0] for node in alike], [*axes, span.axis])
            aligned_to = self._program.alignment(span)
            if (
                self._fixed_axis and aligned_to < FIXED_LENGTH
            ):  # a mask for a few would regroup them
                aligned_to = 1
            parts = within_thread(values, alike, aligned_to)
            if not (loop and loop.merge and span.axis == loop.span.axis):
                parts = self._whole(alike, parts, is_repeated=self._repeats or loop is not None)
            define(values, alike, parts)

    def _whole(self, reductions: Sequence[Node], parts: Parts, is_repeated: bool) -> Parts:
        def merge(left: Parts, right: Parts) -> Parts:
            compute = self._machine.alu.compute
            triples = zip(reductions, left, right, strict=True)
            return [compute(node.source.op, node.dtype, a, b) for node, a, b in triples]

        axis, types = reductions[0].source.span.axis, [node.dtype for node in reductions]
        return self.merger.among_threads(axis, types, parts, merge, is_repeated)

    def _keep_shared(self, values: Evaluator, roots: Sequence[Node], axes: Sequence[str]) -> None:
        """Computes once what has fewer axes than the roots, and so would recur in each run."""

        def is_shared(node: Node) -> bool:
            own = axes_of(node)
            return (
                len(own) < len(axes)
                and self._layout.held(own) <= _MOST_KEPT_ELEMENTS
                and not (self._program.block_reductions and _needs_a_block(node))
            )

        found = in_order(roots, lambda node: values.holds(node) or is_shared(node))
        self._keep(values, [node for node in found if is_shared(node)])

    def _keep(self, values: Evaluator, nodes: Sequence[Node]) -> None:
        """Other leaves are cheaper to make again."""
        keep(values, [node for node in nodes if node.args or node.op == "load"])

    def _loop(self, values: Evaluator, loop: Loop) -> None:
        """One with a merge is split among the threads that share its axis: each runs it on its own
        elements, and they merge once, at the end."""
        machine, bind = self._machine, values.indices.bind
        if narrow := [state for state in loop.state if state.dtype is not state.dtype.wide]:
            raise UnsupportedError(f"only a loop of dots can carry a value in {narrow[0].dtype}")
        outside = [*loop.init, *loop.invariants, *self._merge_invariants(loop)]
        self._reduce(values, outside, None)
        self._keep(values, outside)
        state = [machine.variables(s.dtype, self._layout.held(axes_of(s))) for s in loop.state]
        self._assign(loop, state, self._evaluate(values, loop.init, loop.state))
        stretches = [(trip, bind(first), bind(count)) for trip, first, count in loop.stretches()]
        first_position = bind(loop.first)
        with machine.when(expr.less(first_position, bind(loop.span.limit))):
            for trip, first, count in stretches:
                has_trips = expr.less(0, count) if loop.edge_trip else 1
                with machine.when(has_trips), machine.repeat(loop.span.axis, count) as number:
                    start = (first + number) * loop.span.extent + first_position
                    self._trip(values.inner({loop.span.axis: start}), loop, trip, state)
            if loop.merge:
                self._assign(loop, state, self._merged(values.inner(), loop, state))
        define(values, loop.carried("result"), state)

    def _trip(self, values: Evaluator, loop: Loop, trip: Trip, state: Parts) -> None:
        define(values, loop.state, state)
        start_loads(values, trip.roots)
        self._store(values, trip.stores, loop)
        self._reduce(values, trip.next, loop)
        self._assign(loop, state, self._evaluate(values, trip.next, loop.state))

    def _merged(self, values: Evaluator, loop: Loop, state: Parts) -> Parts:
        def merge(left: Parts, right: Parts) -> Parts:
            define(values, loop.carried("left"), left)
            define(values, loop.carried("right"), right)
            return self._evaluate(values, loop.merge, loop.state)

        types = [each.dtype for each in loop.state]
        return self.merger.among_threads(loop.span.axis, types, state, merge, self._repeats)

    def _merge_invariants(self, loop: Loop) -> list[Node]:
        return [node for node in in_order(loop.merge) if node.op in ("load", "reduce")]

    def _evaluate(self, values: Evaluator, roots: Sequence[Node], like: Sequence[Node]) -> Parts:
        return [elements_of(values, root, model) for root, model in zip(roots, like, strict=True)]

    def _assign(self, loop: Loop, state: Parts, parts: Parts) -> None:
        compute, variables = self._machine.alu.compute, {x for part in state for x in part}
        types = [each.dtype for each in loop.state]
        # A value that is itself a part of the state must be saved before that is overwritten.
        saved = [
            part if variables.isdisjoint(part) else compute("copy", dtype, part)
            for dtype, part in zip(types, parts, strict=True)
        ]
        for dtype, into, part in zip(types, state, saved, strict=True):
            compute("copy", dtype, part, into=into)


def _needs_a_block(value: Node) -> bool:
    return any(node.op == "reduce_blocks" for node in in_order([value]))


def _is_due(node: Node, values: Evaluator) -> bool:
    return node.op == "reduce" and not values.holds(node)
