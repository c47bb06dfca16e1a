"""Lowers the steps of a loop of dots: its prologue, and the main loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from rocroller.amd.geometry import Geometry
from rocroller.amd.operand_steps import OperandSteps
from rocroller.amd.operands import name_of
from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import FROM_MEMORY, Action, Step, Steps
from rocroller.amd.wave import Field, Registers, Wave
from rocroller.compute.machine import Bind
from rocroller.contract import Argument, Predicate
from rocroller.expr import less
from rocroller.program.dots import Factor
from rocroller.program.ir import Window
from rocroller.program.work import Item

SCALE_OF_ONE = 127
UNPACK_LEAD = 3  # matrix instructions between the rearranging of a fragment and its first use


class ResultTile(NamedTuple):
    """Names the registers that one matrix instruction adds to."""

    accumulator: int
    column: int
    row: int


Accumulators = dict[ResultTile, Registers]  # in the order of the accumulators' layout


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
        splits = (geometry.rows, geometry.columns)
        self._names = [
            [name_of(geometry, split, dot.factors[split.side]) for split in splits]
            for dot in geometry.dots.dots
        ]
        self._whole_scales = {
            name_of(geometry, split, factor): self._whole_scale(factor)
            for split in splits
            for factor in geometry.dots.factors(split.side)
        }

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
                with wave.high_priority() if self._plan.solution.ping_pong else nullcontext():
                    self._multiply(step, tile, step.part or 0)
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

    def _multiply(self, step: Step, tile: int, part: int) -> None:
        """An accumulator's instructions are as far apart as they can be, so none waits."""
        wave, geometry = self._wave, self._geometry
        phase, dots = geometry.phases[part], zip(geometry.dots.dots, self._names, strict=True)
        order = [
            *itertools.product(phase.k_steps, dots, phase.columns, range(geometry.rows.repeats))
        ]
        assert step.time
        start, pace = step.time.start, (step.time.end - step.time.start) / len(order)
        ready: dict[tuple[str, int, int], Registers] = {}
        for i, (k_step, (dot, names), column, row) in enumerate(order):
            wave.deadline(start + (i - UNPACK_LEAD) * pace)
            operands, scales = [], []
            for name, its in zip(names, (row, column), strict=True):
                if (name, its, k_step) not in ready:
                    bytes_ = self._operands[name].fragment(tile, part, (its, k_step))
                    ready[name, its, k_step] = wave.gather(bytes_)
                operands.append(ready[name, its, k_step])
                if blocks := self._operands.get(f"scale_{name}"):
                    scales += blocks.fragment(tile, part, (its, k_step))
                elif scale := self._whole_scales[name]:
                    scales.append(scale)
            wave.deadline(start + i * pace)
            total = self._accumulators[ResultTile(dot.accumulator, column, row)]
            both_scales = (scales[0], scales[1]) if scales else None
            wave.multiply(
                geometry.instruction, total, (operands[0], operands[1]), total, both_scales
            )

    def _whole_scale(self, factor: Factor) -> Field | None:
        """The one scale of a factor that has no tensor of them, if the dots are scaled at all."""
        wave, scale = self._wave, factor.scale
        if not self._geometry.dots.types.is_scaled or isinstance(scale, Window):
            return None
        if scale and scale.op == "scalar":
            bits = wave.value(wave.declare(Argument(scale.source.name, "u32", scale.source.bits)))
        else:
            bits = scale.source if scale else SCALE_OF_ONE
        word = wave.registers(1)
        wave.set(word, [bits])
        return Field(word, 0)


def new_accumulators(wave: Wave, geometry: Geometry) -> Accumulators:
    words = geometry.result_bytes // (4 * wave.target.wave_size)
    counts = len(geometry.dots.results), geometry.columns.repeats, geometry.rows.repeats
    tiles = itertools.starmap(ResultTile, itertools.product(*map(range, counts)))
    return {tile: wave.registers(words, "accumulators") for tile in tiles}


def clear(wave: Wave, accumulators: Accumulators) -> None:
    for registers in accumulators.values():
        wave.set(registers, [0] * len(registers))
