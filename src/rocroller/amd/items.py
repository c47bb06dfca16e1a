"""Runs a loop of dots, and its ending, for each of a workgroup's items."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import NamedTuple

from rocroller.amd import passes
from rocroller.amd.deferred_stores import DeferredStores
from rocroller.amd.epilogue import Regrouping, load_vectors, store_in_place
from rocroller.amd.machine import WaveMachine
from rocroller.amd.main_loop import MainLoop, clear, new_accumulators
from rocroller.amd.packing import unpacked
from rocroller.amd.partial_sums import WaveSums
from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import Action, Step, Steps
from rocroller.amd.wave import Wave
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.groups import work_of
from rocroller.compute.indices import Indices
from rocroller.compute.last_arriver import with_whole_sums
from rocroller.compute.opening import start_from
from rocroller.expr import Int, divisor, less, maximum
from rocroller.program.values import Place
from rocroller.program.work import Item


class _Turn(NamedTuple):
    """An item, where it lies, and what has been loaded for its stores."""

    item: Item
    indices: Indices
    values: Evaluator


class PipelinedItems:
    def __init__(self, wave: Wave, machine: WaveMachine, plan: AmdPlan, steps: Steps) -> None:
        self._wave, self._machine, self._plan, self._steps = wave, machine, plan, steps
        dots = plan.geometry.dots
        program, units = dots.program, wave.target.compute_units
        self.work = work_of(
            machine, program, plan.solution, program.items, dots.loop.trip_count, units
        )
        self.work.begin()
        self._worker = self.work.worker(wave.workgroup)
        self._accumulators = new_accumulators(wave, plan.geometry)
        self._sums = WaveSums(wave, plan.geometry, self._accumulators)
        self._opening = plan.opening and (plan.opening, passes.run(plan.opening)[-1][1])
        self.lds_bytes = max(steps.lds_bytes, self._opening[1].lds_bytes if self._opening else 0)
        self._deferred: DeferredStores | None = None
        self.workspace_bytes: Int = 0
        if self.work.shares_tiles:
            self.workspace_bytes, counters_fit = self._sums.slots.workspace(self.work)
            machine.predicates.append(counters_fit)

    def lower(self) -> None:
        wave = self._wave
        if not self.work.loops:
            has_item = self.work.item_count(self._worker)
            with nullcontext() if has_item == 1 else wave.when(has_item):
                self._item(0)
            return
        with wave.section("count the work"):
            self._worker = wave.materialize(self._worker)
            count = wave.materialize(self.work.item_count(self._worker))
        index = wave.variable(0)
        if self._steps.first_loads is not None:
            for registers in self._accumulators.values():
                wave.carry(registers)
        if self._plan.solution.deferred_stores:
            self._deferred = DeferredStores(wave)
        with wave.loop():
            if self._steps.first_loads is None:
                wave.leave_unless(less(index, count))
                self._item(wave.materialize(index))
            else:
                self._overlapped_item(wave.materialize(index), count, self._steps.first_loads)
            wave.assign(index, index + 1)

    def _item(self, index: Int) -> None:
        with self._wave.section("prologue"):
            self._worker = self._wave.materialize(self._worker)
            turn = self._turn(*self.work.placed(self._numbered(index)))
            if self._opening:
                self._open(turn, *self._opening)
            main_loop, steps = self._main_loop(turn), self._steps
            if self._plan.solution.prefetch_vectors:
                waiting = passes.first_wait(steps.prologue)
                main_loop.prologue(steps.prologue[:waiting])
                load_vectors(turn.values, self._plan.geometry)
                steps = replace(steps, prologue=steps.prologue[waiting:])
            self._run(main_loop, steps)
        self._barriers(self._steps.after_loop)
        self._end(turn)
        self._barriers(self._steps.after_ending)

    def _overlapped_item(self, index: Int, count: Int, first_loads: Sequence[Step]) -> None:
        """There is one more of these than there are items, to end the last."""
        wave, prefetches = self._wave, self._plan.solution.prefetch_vectors
        with wave.section("prologue"):
            last = self._numbered(index - 1)
            before = self._turn(last, self.work.last_place(last))
            turn = self._turn(*self.work.placed(self._numbered(index)))
            if prefetches:  # ahead of the first loads, which take much longer
                with wave.when(less(0, index)):
                    load_vectors(before.values, self._plan.geometry)
            main_loop = self._main_loop(turn)
            with (wave.usually if prefetches else wave.when)(less(index, count)):
                main_loop.prologue(first_loads)
            with wave.usually(less(0, index)), wave.section("the tile before"):
                self._end(before)
            with wave.when(less(index, count)):
                self._run(main_loop, self._steps)
                self._barriers(self._steps.after_loop)
        if self._deferred:
            self._deferred.issue_rest()
        wave.leave_unless(less(index, count))

    def _numbered(self, index: Int) -> Item:
        return Item(*map(self._wave.materialize, self.work.item(self._worker, index)))

    def _turn(self, item: Item, place: Place) -> _Turn:
        machine, geometry = self._machine, self._plan.geometry
        indices = Indices(machine, {axis: self._held(at) for axis, at in place.items()})
        return _Turn(item, indices, Evaluator(machine, geometry.accumulator_layout, indices))

    def _held(self, start: Int) -> Int:
        """Computed here, and still known to be a multiple of what it was."""
        multiple = max(divisor(start), 1)
        return self._wave.materialize(start // multiple) * multiple

    def _main_loop(self, turn: _Turn) -> MainLoop:
        arguments = self._plan, self._steps, self._accumulators, turn.item, turn.values
        return MainLoop(self._wave, *arguments)

    def _open(self, turn: _Turn, plan: AmdPlan, steps: Steps) -> None:
        """Of the workgroups that share a tile, the one with its first K tile runs this loop."""
        wave, opening = self._wave, self._plan.geometry.dots.opening
        assert opening
        clear(wave, self._accumulators)
        with wave.when(less(turn.item.k_first, 1)), wave.section("the opening product"):
            trips = wave.host("opening_tiles", maximum(opening.dots.loop.trip_count, 1))
            item = Item(turn.item.tile, 0, trips)
            loop = MainLoop(wave, plan, steps, self._accumulators, item, turn.values)
            self._run(loop, steps)
            self._barriers(steps.after_loop)
            for tile, registers in self._accumulators.items():
                sums = unpacked(opening.dots.dtype, registers)
                start_from(self._machine, opening, tile.accumulator, sums)

    def _run(self, main_loop: MainLoop, steps: Steps) -> None:
        main_loop.prologue(steps.prologue)
        main_loop.loop(steps, self._deferred)
        self._machine.predicates += main_loop.predicates

    def _barriers(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._wave.note(str(step))
            self._wave.barrier(step.guards)

    def _end(self, turn: _Turn) -> None:
        """After a merge, only the wave that has the whole sum goes on, up to the store."""
        wave, machine, sums = self._wave, self._machine, self._sums
        with ExitStack() as merged:
            for step in self._steps.ending:
                match step.action:
                    case Action.MERGE_WAVES:
                        merged.enter_context(wave.section("add the waves' sums"))
                        merged.enter_context(sums.with_all_waves())
                    case Action.MERGE_WORKGROUPS:
                        whole = with_whole_sums(machine, self.work, self._worker, turn.item, sums)
                        merged.enter_context(whole)
                    case Action.STORE:
                        self._store(turn)
                        merged.close()

    def _store(self, turn: _Turn) -> None:
        geometry, indices = self._plan.geometry, turn.indices
        with self._wave.section("epilogue"):
            if geometry.regroup_tiles:
                Regrouping(self._wave, geometry, self._accumulators).store(self._machine, indices)
            elif self._deferred:
                with self._deferred.collected(self._machine) as start:
                    count = self._plan.solution.deferred_stores
                    store_in_place(turn.values, geometry, self._accumulators, count, start)
            else:
                store_in_place(turn.values, geometry, self._accumulators)
