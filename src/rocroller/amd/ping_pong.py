"""The ping-pong schedule, which takes the place of pipelining and barrier placement in the loop.

A SIMD holds two of the eight waves. Barriers cut the loop into turns of memory work and turns of
matrix work, and half of the waves run one turn behind, so the two of a SIMD always do opposite
things. An access by a late wave and one by an early wave therefore need two barriers between them.
Those around the last phase's products hand over both the buffer just read and the one just filled.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import INTO_LDS, Action, Interval, Step, Steps
from rocroller.amd.wave import Wave
from rocroller.expr import less


def take_turns(steps: Steps, plan: AmdPlan) -> Steps:
    before_products, after_products = _memory_work(steps.loop, plan)
    in_lds = [name for name, buffering in plan.bufferings.items() if buffering.operand.in_lds]
    both_buffers = tuple((name, tile) for name in in_lds for tile in (0, 1))
    loop: list[Step] = []
    for step in steps.loop:
        if step.action is Action.MULTIPLY:
            guards = both_buffers if step.part == len(plan.geometry.phases) - 1 else ()
            if step.part == 0:
                loop += before_products
            loop.append(Step(f"to_{step.id}", Action.BARRIER, guards=guards))
            loop += [step, Step(f"from_{step.id}", Action.BARRIER, guards=guards)]
        elif step.action is Action.NEXT:
            loop += [*after_products, step]
        elif step.action is Action.LDS_READ:
            loop.append(step)
    times = (Interval(i / len(loop), (i + 1) / len(loop)) for i in range(len(loop)))
    return replace(steps, loop=tuple(replace(step, time=next(times)) for step in loop))


@contextmanager
def one_turn_apart(wave: Wave, waves: int) -> Iterator[None]:
    """One more barrier puts half of the waves a turn behind, and another brings them in step."""
    half = waves // 2
    with wave.when(less(half - 1, wave.index)):
        wave.barrier([])
    yield
    with wave.when(less(wave.index, half)):
        wave.barrier([])


def _memory_work(loop: tuple[Step, ...], plan: AmdPlan) -> tuple[list[Step], list[Step]]:
    """The steps that bring later tiles: those before a trip's products, and those after them."""
    prefetch, written_ahead = plan.solution.prefetch, plan.solution.stages - 1
    loads, fills, reloads = list[Step](), list[Step](), list[Step]()
    for step in loop:
        if step.action is Action.GLOBAL_LOAD:
            loads.append(replace(step, tile=written_ahead + prefetch))
        elif step.action in INTO_LDS:
            fills.append(replace(step, tile=written_ahead))
        elif step.action is Action.LOAD_FRAGMENTS:
            ahead = replace(step, tile=plan.bufferings[step.operand].parts_ahead)
            (fills if prefetch else reloads).append(ahead)
    # With prefetch, a write empties the registers that the next load fills.
    return fills + loads if prefetch else loads + fills, reloads
