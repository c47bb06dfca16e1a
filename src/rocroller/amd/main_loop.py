"""Lowers a `product`: its prologue, and the main loop."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext

from rocroller.amd.geometry import Geometry
from rocroller.amd.operand_steps import OperandSteps
from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import Step, Steps
from rocroller.amd.wave import Field, Registers, Wave
from rocroller.command import Command, Scalar
from rocroller.contract import Argument, Predicate
from rocroller.expr import Int, less
from rocroller.layout import WaveSplit
from rocroller.program.work import Item

Accumulators = dict[tuple[int, int], Registers]  # by row tile and column tile
SCALE_OF_ONE = 127
UNPACK_LEAD = 3  # matrix instructions between the rearranging of a fragment and its first use


class ProductLowering:
    def __init__(
        self,
        wave: Wave,
        command: Command,
        plan: AmdPlan,
        program: Steps,
        accumulators: Accumulators,
        item: Item,
        place: Mapping[str, Int],
    ) -> None:
        self._wave, self._plan, self._geometry = wave, plan, plan.geometry
        wave.expect(plan.unroll * plan.least_tile_length)
        self._feeders = {
            name: OperandSteps(wave, command, route, program.lds.get(name, ()), item, place)
            for name, route in plan.routes.items()
        }
        self._tiles_left = wave.variable(item.k_count)
        self._accumulators, geometry = accumulators, plan.geometry
        self._whole_scales = {
            s.axis: self._whole_scale(s) for s in (geometry.rows, geometry.columns)
        }

    @property
    def predicates(self) -> list[Predicate]:
        return [p for feeder in self._feeders.values() for p in feeder.source.predicates]

    def lower(self, ops: tuple[Step, ...], in_loop: bool = False) -> None:
        wave, tile_start = self._wave, self._wave.length
        for op in ops:
            wave.note(str(op) if op.kind != "loop" else "main loop")
            wave.deadline(op.window[0] if op.window else 0)
            tile = op.tile or 0
            if op.kind in ("barrier", "loop"):
                for feeder in self._feeders.values():
                    feeder.source.flush()
            if op.stream:
                feeder, ragged = self._feeders[op.stream], tile == 0 and not in_loop
                with wave.scope(ragged and op.kind != "read"):
                    getattr(feeder, op.kind)(op, tile, ragged)
                if op.kind in ("fetch", "copy", "load"):
                    feeder.pass_tile(tile, ragged, self._tiles_left)
            elif op.kind == "loop":
                self._stagger(late=True)
                with wave.loop(hot=True):
                    self.lower(op.body, in_loop=True)
                self._stagger(late=False)
            elif op.kind == "barrier":
                wave.barrier([self._feeders[name].region(its) for name, its in op.guards])
            elif op.kind == "multiply":
                with wave.high_priority() if self._plan.solution.ping_pong else nullcontext():
                    self._multiply(op, tile, op.part or 0)
            elif op.kind == "next":
                self._next(tile + 1)
                if tile:  # the first also makes the loop's invariants
                    wave.expect((wave.length - tile_start) * (self._plan.unroll - tile - 1))
                tile_start = wave.length
            else:
                clear(wave, self._accumulators)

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

    def _multiply(self, op: Step, tile: int, index: int) -> None:
        """An accumulator's instructions are as far apart as they can be, so none waits."""
        wave, geometry = self._wave, self._geometry
        phase, sides = geometry.phases[index], (geometry.rows, geometry.columns)
        order = [
            (s, r, c) for s in phase.k_steps for c in phase.columns for r in range(sides[0].repeats)
        ]
        assert op.window
        start, pace = op.window[0], (op.window[1] - op.window[0]) / len(order)
        ready: dict[tuple[str, int, int], Registers] = {}
        for i, (step, row, column) in enumerate(order):
            wave.deadline(start + (i - UNPACK_LEAD) * pace)
            operands, scales = [], []
            for side, its in zip(sides, (row, column), strict=True):
                name = side.letter
                if (name, its, step) not in ready:
                    bytes_ = self._feeders[name].fragment(tile, index, (its, step))
                    ready[name, its, step] = wave.gather(bytes_)
                operands.append(ready[name, its, step])
                if feeder := self._feeders.get(f"scale_{name}"):
                    scales += feeder.fragment(tile, index, (its, step))
                elif scale := self._whole_scales[side.axis]:
                    scales.append(scale)
            wave.deadline(start + i * pace)
            wave.multiply(
                geometry.instruction,
                self._accumulators[row, column],
                (operands[0], operands[1]),
                self._accumulators[row, column],
                (scales[0], scales[1]) if scales else None,
            )

    def _whole_scale(self, side: WaveSplit) -> Field | None:
        """The one scale of a side that has no scale tensor, if the product is scaled at all."""
        product, wave = self._geometry.product, self._wave
        scale = self._geometry.operand(side).scale
        if not (product.a.scale or product.b.scale) or not isinstance(scale, Scalar | None):
            return None
        word = wave.registers(1)
        bits = wave.declare(Argument(scale.name, "u32", scale.bits)) if scale else SCALE_OF_ONE
        wave.set(word, [wave.value(bits)])
        return Field(word, 0)


def new_accumulators(wave: Wave, geometry: Geometry) -> Accumulators:
    words = geometry.result_bytes // (4 * wave.target.wave_size)
    return {
        (row, column): wave.registers(words, "accumulators")
        for column in range(geometry.columns.repeats)
        for row in range(geometry.rows.repeats)
    }


def clear(wave: Wave, accumulators: Accumulators) -> None:
    for registers in accumulators.values():
        wave.set(registers, [0] * len(registers))
