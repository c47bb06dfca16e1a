"""Lowers the steps of a loop of dots: its prologue, and the main loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext

from rocroller.amd.geometry import Geometry
from rocroller.amd.multiply import Accumulators, ResultTile, WaveMultiplier
from rocroller.amd.operand_steps import OperandSteps
from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import FROM_MEMORY, Action, Step, Steps
from rocroller.amd.wave import Wave
from rocroller.compute.machine import Bind
from rocroller.contract import Predicate
from rocroller.expr import less
from rocroller.program.work import Item


class MainLoop:
    def __init__(
        self,
        wave: Wave,
        plan: AmdPlan,
        steps: Steps,
        accumulators: Accumulators,
        item: Item,
        bind: Bind,
    ) -> None:
        self._wave, self._plan, self._accumulators = wave, plan, accumulators
        geometry = self._geometry = plan.geometry
        wave.expect(plan.unroll * plan.least_tile_length)
        self._operands = {
            name: OperandSteps(wave, buffering, steps.lds.get(name, ()), item, bind)
            for name, buffering in plan.bufferings.items()
        }
        self._tiles_left = wave.variable(item.k_count)
        self._multiplier = WaveMultiplier(wave, geometry, self._operands, accumulators)

    @property
    def predicates(self) -> list[Predicate]:
        return [each for operand in self._operands.values() for each in operand.loads.predicates]

    def prologue(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._step(step, is_ragged=step.tile == 0)

    def loop(self, steps: Sequence[Step]) -> None:
        wave = self._wave
        wave.note("main loop")
        self._flush()
        self._stagger(late=True)
        with wave.loop(hot=True):
            tile_start = wave.length
            for step in steps:
                self._step(step, is_ragged=False)
                if step.action is Action.NEXT:
                    if step.tile:  # the first also makes the loop's invariants
                        wave.expect(
                            (wave.length - tile_start) * (self._plan.unroll - step.tile - 1)
                        )
                    tile_start = wave.length
        self._stagger(late=False)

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
            case Action.MULTIPLY:
                assert step.time
                with wave.high_priority() if self._plan.solution.ping_pong else nullcontext():
                    self._multiplier.multiply(tile, step.part or 0, step.time)
            case Action.NEXT:
                self._next(tile + 1)
            case _:
                operand = self._operands[step.operand]
                with wave.scope(is_ragged and step.action is not Action.LDS_READ):
                    operand.lower(step, tile, is_ragged)
                if step.action in FROM_MEMORY:
                    operand.pass_tile(tile, is_ragged, self._tiles_left)

    def _flush(self) -> None:
        for operand in self._operands.values():
            operand.loads.flush()

    def _stagger(self, late: bool) -> None:
        """In ping-pong, one more barrier puts half of the waves a turn behind, or back in step."""
        if self._plan.solution.ping_pong:
            half, wave = self._geometry.waves // 2, self._wave
            with wave.when(less(half - 1, wave.index) if late else less(wave.index, half)):
                wave.barrier([])

    def _next(self, done: int) -> None:
        self._wave.deadline(1 - 2 * self._geometry.instruction.cycles / self._geometry.tile_cycles)
        if done == self._plan.unroll:
            self._wave.assign(self._tiles_left, self._tiles_left - done)
            done = 0
        self._wave.leave_unless(less(done, self._tiles_left))


def new_accumulators(wave: Wave, geometry: Geometry) -> Accumulators:
    words = geometry.result_bytes // (4 * wave.target.wave_size)
    counts = len(geometry.dots.results), geometry.columns.repeats, geometry.rows.repeats
    tiles = itertools.starmap(ResultTile, itertools.product(*map(range, counts)))
    return {tile: wave.registers(words, "accumulators") for tile in tiles}


def clear(wave: Wave, accumulators: Accumulators) -> None:
    for registers in accumulators.values():
        wave.set(registers, [0] * len(registers))
