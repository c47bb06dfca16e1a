"""Lowers a Command, through Tile IR, to the operations of a back end's Wave."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from rocroller import expr, trace
from rocroller.amd import output_layout, passes
from rocroller.amd.epilogue import Epilogue
from rocroller.amd.fit import fit, threads
from rocroller.amd.main_loop import ProductLowering, clear, new_accumulators
from rocroller.amd.partial_sums import Partials
from rocroller.amd.plan import AmdPlan, plan
from rocroller.amd.steps import Step, Steps
from rocroller.amd.wave import Wave
from rocroller.command import Command
from rocroller.command.expand import expand
from rocroller.contract import Contract, Predicate, shape_predicates
from rocroller.expr import Int, less
from rocroller.program.work import Item, WorkSchedule
from rocroller.solution import Solution
from rocroller.target import Target

W = TypeVar("W", bound=Wave)


@dataclass(frozen=True)
class Lowered(Generic[W]):
    wave: W
    contract: Contract
    passes: tuple[tuple[str, Steps], ...]

    @property
    def lds_bytes(self) -> int:
        return self.passes[-1][1].lds_bytes


def lower(
    command: Command,
    solution: Solution,
    target: Target,
    name: str,
    new_wave: Callable[[Target, tuple[int, int, int]], W],
) -> Lowered[W]:
    with trace.range("plan"):
        command = expand(command)
        solution = fit(command, solution, target)
        planned = plan(command, solution, target) if command.product else None
        programs = passes.run(planned)
    with trace.range("lower"):
        x, y, z = (*(solution.workgroup_size or [threads(command, solution, target)]), 1, 1)[:3]
        wave = new_wave(target, (x, y, z))
        lowering = _Lowering(wave, command, solution, planned, programs[-1][1])
        return Lowered(wave, lowering.run(name), tuple(programs))


class _Lowering:
    """A step of kind `x` is lowered by the method `_x`; those in a product, by ProductLowering."""

    def __init__(
        self, wave: Wave, command: Command, solution: Solution, plan: AmdPlan | None, program: Steps
    ) -> None:
        self._wave, self._command, self._solution = wave, command, solution
        self._plan, self._program = plan, program
        if plan:
            self._extents = dict(zip("mnk", solution.tile, strict=True))
        else:
            self._extents = output_layout.elementwise_extents(command, solution)
        if "b" in command.axes:
            self._extents["b"] = 1
        self._work = WorkSchedule(solution, self._extents, wave.target.compute_units, wave.host)
        # ROCm runs the GPU with unaligned access on. Only loads that write LDS want whole dwords.
        starts = {tensor: max(tensor.dtype.bits // 8, 1) for tensor in command.tensors}
        streams = [route.stream for route in plan.routes.values()] if plan else []
        starts |= {stream.tensor: 4 for stream in streams if stream.path == "direct"}
        self._predicates = shape_predicates(command, starts) + self._work.predicates
        self._workspace: Int = 0
        if plan:
            self._accumulators = new_accumulators(wave, plan.geometry)
            self._partials = Partials(wave, plan.geometry, self._accumulators)

    def run(self, name: str) -> Contract:
        wave, work = self._wave, self._work
        (items,) = self._program.ops
        self._worker = work.worker(wave.workgroup)
        if work.loops:
            self._each_item(items)
        else:
            self._item(items, 0)
        launchable = expr.less(work.grid * math.prod(wave.block), 2**32)
        predicates = [*self._predicates, Predicate(launchable, "under 2^32 threads in all")]
        return Contract(
            name,
            tuple(sorted(wave.arguments.values(), key=lambda argument: -argument.size)),
            (work.grid, 1, 1),
            wave.block,
            tuple(p for p in dict.fromkeys(predicates) if p.holds != 1),
            self._workspace,
            launch_parameters=work.launch_parameters,
        )

    def _each_item(self, items: Step) -> None:
        wave = self._wave
        with wave.section("count the work"):
            self._worker = wave.materialize(self._worker)
            self._count = wave.materialize(self._work.item_count(self._worker))
        index = wave.variable(0)
        if self._solution.overlap_tiles:
            clear(wave, self._accumulators)
        with wave.loop():
            if not self._solution.overlap_tiles:
                wave.leave_unless(less(index, self._count))
            self._item(items, wave.materialize(index))
            wave.assign(index, index + 1)

    def _item(self, items: Step, index: Int) -> None:
        with self._wave.section("prologue"):
            self._worker = self._wave.materialize(self._worker)
            self._turn_to(index)
            self._steps(items.body[:1])
        self._steps(items.body[1:])

    def _turn_to(self, index: Int) -> None:
        materialize = self._wave.materialize
        self._index, self._own = (
            index,
            Item(*map(materialize, self._work.item(self._worker, index))),
        )
        self._place = {
            a: materialize(at) for a, at in self._work.coordinates(self._own.tile).items()
        }

    def _steps(self, ops: tuple[Step, ...]) -> None:
        for op in ops:
            getattr(self, f"_{op.kind}")(op)

    def _product(self, op: Step) -> None:
        assert self._plan
        wave, steps = self._wave, op.body
        product = ProductLowering(
            wave,
            self._command,
            self._plan,
            self._program,
            self._accumulators,
            self._own,
            self._place,
        )
        if self._solution.overlap_tiles:
            start, previous, index = steps[0], steps[1], self._index
            with wave.when(less(index, self._count)):
                product.lower(start.body)
            with wave.when(less(0, index)), wave.section("the tile before"):
                self._turn_to(index - 1)
                self._steps(previous.body)
            wave.leave_unless(less(index, self._count))
            steps = steps[2:]
        product.lower(steps)
        self._predicates += product.predicates

    def _clear(self, op: Step) -> None:
        clear(self._wave, self._accumulators)

    def _barrier(self, op: Step) -> None:
        self._wave.note(str(op))
        self._wave.barrier(op.guards)

    def _sum_waves(self, op: Step) -> None:
        with self._wave.section("add the waves' sums"), self._partials.sum_waves():
            self._steps(op.body)

    def _sum_workgroups(self, op: Step) -> None:
        self._workspace, counters_fit = self._partials.workspace(self._work)
        self._predicates.append(counters_fit)
        with self._partials.sum_workgroups(self._work, self._worker, self._own):
            self._steps(op.body)

    def _store(self, op: Step) -> None:
        wave, command = self._wave, self._command
        with wave.section("epilogue"):
            if self._plan:
                arrange = (
                    output_layout.regrouped
                    if self._solution.store_lds
                    else output_layout.in_accumulators
                )
                layout = arrange(wave, command, self._plan.geometry, self._accumulators)
            else:
                layout = output_layout.in_thread_order(wave, command, self._solution)
            corner = {axis: at * self._extents.get(axis, 1) for axis, at in self._place.items()}
            epilogue = Epilogue(wave, command, layout, corner)
            epilogue.lower()
            self._predicates += epilogue.predicates
