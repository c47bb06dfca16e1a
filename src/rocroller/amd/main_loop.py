"""Lowers the steps of a loop of dots: its prologue, and the main loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext

from rocroller.amd.deferred_stores import DeferredStores
from rocroller.amd.geometry import Geometry
from rocroller.amd.multiply import Accumulators, ResultTile, WaveMultiplier
from rocroller.amd.operand_steps import OperandSteps
from rocroller.amd.ping_pong import one_turn_apart
from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import FROM_MEMORY, Action, Step, Steps
from rocroller.amd.wave import Wave
from rocroller.compute.evaluate import Evaluator
from rocroller.contract import Predicate
from rocroller.expr import Int, less, maximum
from rocroller.program.work import Item


class MainLoop:
    def __init__(
        self,
        wave: Wave,
        plan: AmdPlan,
        steps: Steps,
        accumulators: Accumulators,
        item: Item,
        values: Evaluator,
    ) -> None:
        self._wave, self._plan, self._accumulators = wave, plan, accumulators
        geometry = self._geometry = plan.geometry
        wave.expect(plan.unroll * plan.least_tile_length)
        skipped = wave.materialize(_skipped_tiles(plan, item))
        self._operands = {
            name: OperandSteps(wave, buffering, steps.lds.get(name, ()), item, values, skipped)
            for name, buffering in plan.bufferings.items()
        }
        self._tiles_left = wave.variable(item.k_count)
        self._last_tile = plan.unroll if steps.first_trip else plan.unroll - 1  # of the body
        self._multiplier = WaveMultiplier(wave, geometry, self._operands, accumulators)

    @property
    def predicates(self) -> list[Predicate]:
        return [each for operand in self._operands.values() for each in operand.loads.predicates]

    def prologue(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._step(step, is_ragged=step.tile == 0)

    def loop(self, steps: Steps, deferred: DeferredStores | None = None) -> None:
        wave, unroll = self._wave, self._plan.unroll
        wave.note("main loop")
        self._flush()
        apart = one_turn_apart(wave, self._geometry.waves)
        with apart if self._plan.solution.ping_pong else nullcontext(), wave.loop(hot=True):
            if steps.first_trip:
                self._trip(steps.first_trip)
                wave.repeat_from_here()
            length = len(steps.loop) // unroll
            for number in range(unroll):
                start = wave.length
                if deferred:
                    deferred.issue_next(number, unroll)
                self._trip(steps.loop[number * length : (number + 1) * length])
                if number:  # the first also makes the loop's invariants
                    wave.expect((wave.length - start) * (unroll - number - 1))

    def _trip(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._step(step, is_ragged=False)

    def _step(self, step: Step, is_ragged: bool) -> None:
        wave, tile = self._wave, step.tile or 0
        wave.note(str(step))
        wave.deadline(step.time.start if step.time else 0)
        match step.action:
            case Action.CLEAR:
                clear(wave, self._accumulators)
            case Action.BARRIER:
                self._flush()
                wave.barrier([self._operands[name].region(its) for name, its in step.guards])
            case Action.MULTIPLY | Action.FIRST_MULTIPLY:
                assert step.time
                is_first = step.action is Action.FIRST_MULTIPLY
                with wave.high_priority() if self._plan.solution.ping_pong else nullcontext():
                    self._multiplier.multiply(tile, step.part or 0, step.time, is_first)
            case Action.NEXT:
                self._next(tile + 1)
            case _:
                operand = self._operands[step.operand]
                with wave.scope(is_ragged and not operand.keeps_offsets(step)):
                    operand.lower(step, tile, is_ragged)
                if step.action in FROM_MEMORY:
                    operand.pass_tile(tile, is_ragged, self._tiles_left, self._plan.unroll)

    def _flush(self) -> None:
        for operand in self._operands.values():
            operand.loads.flush()

    def _next(self, done: int) -> None:
        self._wave.deadline(1 - 2 * self._geometry.instruction.cycles / self._geometry.tile_cycles)
        if done == self._last_tile + 1:
            self._wave.assign(self._tiles_left, self._tiles_left - self._plan.unroll)
            done -= self._plan.unroll
        self._wave.leave_unless(less(done, self._tiles_left))


def _skipped_tiles(plan: AmdPlan, item: Item) -> Int:
    """The whole K tiles that a stagger leaves for last. Those before them fill some loop bodies."""
    if plan.solution.stagger == 1:
        return 0
    bodies = item.tile % plan.solution.stagger + 1
    return maximum(item.k_count - 1 - bodies * plan.unroll, 0)


def new_accumulators(wave: Wave, geometry: Geometry) -> Accumulators:
    words = geometry.result_bytes // (4 * wave.target.wave_size)
    counts = len(geometry.dots.results), geometry.columns.repeats, geometry.rows.repeats
    tiles = itertools.starmap(ResultTile, itertools.product(*map(range, counts)))
    return {tile: wave.registers(words, "accumulators") for tile in tiles}


def clear(wave: Wave, accumulators: Accumulators) -> None:
    for registers in accumulators.values():
        wave.set(registers, [0] * len(registers))
