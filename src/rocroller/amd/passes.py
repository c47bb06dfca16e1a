"""The passes over a loop's steps, in their order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocroller import trace
from rocroller.amd.barriers import guard_reuse, place_barriers
from rocroller.amd.build import build
from rocroller.amd.ping_pong import take_turns
from rocroller.amd.pipeline import pipeline
from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import Action, LdsBuffer, Step, Steps
from rocroller.errors import Error

LDS_ALIGNMENT = 256  # a whole row of banks, which is what the swizzles assume


def run(plan: AmdPlan) -> list[tuple[str, Steps]]:
    """The steps as built, and after each pass."""
    steps = build(plan)
    stages = [("build", steps)]
    overlap = (take_turns,) if plan.solution.ping_pong else (pipeline, place_barriers)
    for each in (*overlap, guard_reuse, peel, remove_dead, overlap_items, unroll, place_lds):
        with trace.range(each.__name__):
            steps = each(steps, plan)
        stages.append((each.__name__, steps))
    return stages


def peel(steps: Steps, plan: AmdPlan) -> Steps:
    """Put before the loop the trips that fill the pipeline.

    None drains it: a load for a tile past the last finds an empty buffer descriptor.
    """
    lead = max(step.tile or 0 for step in steps.loop)
    early = [
        replace(step.shifted(-trip, f"_before{trip}"), time=None)
        for trip in range(lead, 0, -1)
        for step in steps.loop
        if step.action not in (Action.MULTIPLY, Action.NEXT)
    ]
    # Clearing takes a while, so it goes where the first loads are waited for.
    at = first_wait(early)
    return replace(steps, prologue=(*early[:at], *steps.prologue, *early[at:]))


def first_wait(prologue: Sequence[Step]) -> int:
    """The place of the first step that waits for a load, or the end."""
    waits = [x.action in (Action.LDS_WRITE, Action.BARRIER) and _is_live(x) for x in prologue]
    return waits.index(True) if any(waits) else len(prologue)


def remove_dead(steps: Steps, plan: AmdPlan) -> Steps:
    """Drop the peeled steps for tiles before the first."""
    kept = (replace(step, guards=_live_guards(step)) for step in steps.prologue if _is_live(step))
    return replace(steps, prologue=tuple(kept))


def overlap_items(steps: Steps, plan: AmdPlan) -> Steps:
    """Start each item's first loads, and store the item before it while they are under way.

    No wait is then left to hide a clearing in, so a copy of the first trip starts the sums.
    """
    if not plan.solution.overlap_tiles:
        return steps
    clear = [step.action for step in steps.prologue].index(Action.CLEAR)
    first_trip = (
        replace(step, action=Action.FIRST_MULTIPLY) if step.action is Action.MULTIPLY else step
        for step in steps.loop
    )
    return replace(
        steps,
        first_loads=steps.prologue[:clear],
        prologue=steps.prologue[clear + 1 :],
        first_trip=tuple(step.shifted(0, "_first") for step in first_trip),
        loop=tuple(step.shifted(1, "") for step in steps.loop),
    )


def unroll(steps: Steps, plan: AmdPlan) -> Steps:
    """Repeat the loop's body until every buffer and register that it names is a fixed one."""
    later = [step.shifted(i, f"_again{i}") for i in range(1, plan.unroll) for step in steps.loop]
    return replace(steps, loop=(*steps.loop, *later))


def place_lds(steps: Steps, plan: AmdPlan) -> Steps:
    """Give each buffer its offset. The steps after the loop use the same bytes again."""
    places, end = {}, 0
    for name, buffering in plan.bufferings.items():
        if buffering.lds_buffers:
            size = buffering.operand.buffer_bytes
            size += -size % LDS_ALIGNMENT
            places[name] = tuple(range(end, end + buffering.lds_buffers * size, size))
            end += buffering.lds_buffers * size
    geometry = plan.geometry
    end = max(end, geometry.exchange_bytes + geometry.regroup_bytes)
    if end > geometry.target.lds_bytes:
        raise Error(
            f"a {'x'.join(map(str, plan.solution.tile))} tile with {plan.solution.stages} LDS "
            f"buffer(s) needs {end} bytes of LDS, and {geometry.target.name} has "
            f"{geometry.target.lds_bytes}; use a smaller tile or fewer buffers"
        )
    return replace(steps, lds=places, lds_bytes=end)


def _live_guards(step: Step) -> tuple[LdsBuffer, ...]:
    return tuple((operand, tile) for operand, tile in step.guards if tile >= 0)


def _is_live(step: Step) -> bool:
    return bool(_live_guards(step)) if step.action is Action.BARRIER else (step.tile or 0) >= 0
