"""Runs a chain, and its stores, for each of a workgroup's items."""

from __future__ import annotations

from contextlib import nullcontext

from rocroller import expr
from rocroller.amd.chain.parts import SharedItems
from rocroller.amd.chain.plan import ChainPlan
from rocroller.amd.chain.results import store_results
from rocroller.amd.chain.trips import ChainLoop
from rocroller.amd.machine import WaveMachine
from rocroller.amd.wave import Wave
from rocroller.command.tensor import size
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.indices import item_indices
from rocroller.expr import Int, ceil_div, less, maximum, select
from rocroller.program.chains import share_of
from rocroller.program.values import Place
from rocroller.program.work import WorkSchedule


class ChainItems:
    """A persistent workgroup takes its items in pairs, one from each end of the last axis. So all
    have the same work even if that grows along the axis, as it does under a causal mask."""

    def __init__(self, wave: Wave, machine: WaveMachine, plan: ChainPlan) -> None:
        self._wave, self._machine, self._plan = wave, machine, plan
        program, solution = plan.geometry.chain.program, plan.solution
        ends = dict(program.ends)
        self._axis, extent = [*program.items.items()][-1]
        self._count = ceil_div(ends.get(self._axis, size(self._axis)), extent or 1)
        if solution.persistent:
            ends[self._axis] = ceil_div(self._count, 2) * (extent or 1)
        # The device cuts the loop, so to the schedule each part is one step.
        parts = expr.symbol("splits") if solution.split_k > 1 else 1
        units = wave.target.compute_units
        self.work = WorkSchedule(solution, program.items, parts, units, wave.host, ends=ends)
        self.lds_bytes = plan.lds_bytes
        self.workspace_bytes: Int = 0
        self._shared = SharedItems(wave, machine, plan, self.work)
        if self.work.shares_tiles:
            self.workspace_bytes, counters_fit = self._shared.slots.workspace(self.work)
            machine.predicates.append(counters_fit)

    def lower(self) -> None:
        wave, work = self._wave, self.work
        with wave.section("find the work"):
            worker = wave.materialize(work.worker(wave.workgroup))
            count = wave.materialize(work.item_count(worker))
        with self._machine.repeat("items", count) as index:
            with wave.section("find the item"):
                tile, part, _ = map(wave.materialize, work.item(worker, index))
                place = {a: wave.materialize(x) for a, x in work.coordinates(tile).items()}
                halves: Int = 1
                if work.loops:
                    near = place[self._axis]
                    last = wave.host("last_of_pairs", maximum(self._count - 1, 0))
                    far = wave.materialize(maximum(last - near, 0))
                    halves = wave.materialize(select(less(near, far), 2, 1))
            with self._machine.repeat("the pair", halves) as half:
                if work.loops:
                    place[self._axis] = select(half, far, near)
                self._item(place, tile, part)

    def _item(self, place: Place, tile: Int, part: Int) -> None:
        wave, plan, work = self._wave, self._plan, self.work
        chain, spare = plan.geometry.chain, plan.stream_bytes if plan.solution.store_lds else None
        with wave.section("prologue"):
            indices = item_indices(self._machine, chain.program, place)
            parts = work.peers(tile)[1] if work.shares_tiles else 1
            is_fixed = plan.solution.fixed_order
            trips, sharers = share_of(chain.loop, indices.bind, part, parts, is_fixed)
            sharers = wave.materialize(sharers)
            trips = trips.computed(wave.materialize)
            with wave.when(less(part, sharers) if work.shares_tiles else 1):
                values = Evaluator(self._machine, plan.geometry.layout, indices)
                loop = ChainLoop(wave, plan, values, trips)
                self._machine.predicates += loop.predicates
                with wave.scope():
                    loop.prologue()
                loop.run()
                wave.note("")
                loop.state.finish_sums()
                with (
                    self._shared.with_whole(loop.state, tile, part, sharers)
                    if work.shares_tiles
                    else nullcontext(),
                    wave.section("epilogue"),
                ):
                    store_results(wave, plan.geometry, loop.state.results(), spare)
