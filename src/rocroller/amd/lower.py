"""Lowers a Program to the operations of a back end's Wave."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from rocroller import expr, trace
from rocroller.amd import passes
from rocroller.amd.chain.items import ChainItems
from rocroller.amd.chain.plan import plan_chain
from rocroller.amd.fit import fit, threads
from rocroller.amd.items import PipelinedItems
from rocroller.amd.machine import WaveMachine
from rocroller.amd.plan import AmdPlan, plan
from rocroller.amd.steps import Steps
from rocroller.amd.wave import Wave
from rocroller.compute.statements import lower_direct
from rocroller.contract import Contract, Predicate, shape_predicates
from rocroller.errors import Error
from rocroller.program.chains import chain_of
from rocroller.program.dots import dot_loop_on
from rocroller.program.ir import Program
from rocroller.solution import Solution
from rocroller.solution.solution import STRAIGHT_TO_LDS
from rocroller.target import Target

W = TypeVar("W", bound=Wave)


@dataclass(frozen=True)
class Lowered(Generic[W]):
    wave: W
    contract: Contract
    lds_bytes: int
    passes: tuple[tuple[str, Steps], ...]  # only a loop of dots has any
    k_steps: int  # matrix instructions along k in one K tile of that loop, or 1


def plan_of(program: Program, solution: Solution, target: Target) -> AmdPlan | None:
    """Refuses a Solution that does not fit. A Program with no dot needs no plan."""
    dots = dot_loop_on(target, program)
    fitted = fit(program, dots, solution, target)
    if dots is None:
        return None
    main = plan(dots, fitted, target)
    if dots.opening is None:
        return main
    first = plan(dots.opening.dots, fit(program, dots.opening.dots, solution, target), target)
    if first.geometry.accumulator_layout != main.geometry.accumulator_layout:
        raise Error("the two depths want their sums in different orders; use the same load paths")
    return replace(main, opening=first)


def lower(
    program: Program,
    solution: Solution,
    target: Target,
    name: str,
    new_wave: Callable[[Target, tuple[int, int, int]], W],
) -> Lowered[W]:
    with trace.range("plan"):
        chain = chain_of(program)
        chained = plan_chain(chain, solution, target) if chain else None
        planned = None if chained else plan_of(program, solution, target)
        stages = passes.run(planned) if planned else []
    with trace.range("lower"):
        count = threads(planned.geometry.dots if planned else None, solution, target)
        x, y, z = (*(solution.workgroup_size or [count]), 1, 1)[:3]
        wave = new_wave(target, (x, y, z))
        machine = WaveMachine(wave)
        items: PipelinedItems | ChainItems | None = None
        if planned:
            items = PipelinedItems(wave, machine, planned, stages[-1][1])
        elif chained:
            items = ChainItems(wave, machine, chained)
        if items:
            items.lower()
            work, lds_bytes, workspace_bytes = items.work, items.lds_bytes, items.workspace_bytes
            grid, needs = work.grid, work.predicates
        else:
            direct = lower_direct(machine, program, solution, target)
            work, grid, lds_bytes, workspace_bytes, needs = direct
    launchable = Predicate(
        expr.less(grid * math.prod(wave.block), 2**32), "under 2^32 threads in all"
    )
    predicates = [*_alignments(program, planned), *needs, *machine.predicates, launchable]
    contract = Contract(
        name,
        tuple(sorted(wave.arguments.values(), key=lambda argument: -argument.size)),
        (grid, 1, 1),
        wave.block,
        tuple(each for each in dict.fromkeys(predicates) if each.holds != 1),
        workspace_bytes,
        launch_parameters=work.launch_parameters,
    )
    k_steps = planned.geometry.k_steps if planned else 1
    return Lowered(wave, contract, lds_bytes, tuple(stages), k_steps)


def _alignments(program: Program, planned: AmdPlan | None) -> list[Predicate]:
    """ROCm runs the GPU with unaligned access on. Only loads that write LDS want whole dwords."""
    starts = {tensor: max(tensor.dtype.bits // 8, 1) for tensor in program.tensors}
    plans = [each for each in (planned, planned and planned.opening) if each]
    operands = [buffering.operand for each in plans for buffering in each.bufferings.values()]
    starts |= {operand.tensor: 4 for operand in operands if operand.path in STRAIGHT_TO_LDS}
    return shape_predicates(program, starts)
