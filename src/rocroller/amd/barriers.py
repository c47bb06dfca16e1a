"""Barrier placement.

An LDS buffer changes hands twice for each K tile: from the waves that filled it to those that read
it, and back. The first barrier stands as late as it can, to give the loads time. The second shares
that one if it falls between the last read and the next filling.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import INTO_LDS, SCRATCH, Action, Interval, LdsBuffer, Step, Steps
from rocroller.solution.solution import loops_over_tiles


class _Moment(NamedTuple):
    """When a step handles tile 0, which trip 0 multiplies: a trip, and a place in the loop."""

    trip: int
    place: int


def place_barriers(steps: Steps, plan: AmdPlan) -> Steps:
    guards = _hand_overs(steps.loop, plan)
    acquire = next(iter(guards), None)
    loop = []
    for place, step in enumerate(steps.loop):
        if place in guards:
            assert step.time
            name = "acquire" if place == acquire else f"release_{step.operand}"
            time = Interval(step.time.start, step.time.start)
            loop.append(Step(name, Action.BARRIER, time=time, guards=tuple(guards[place])))
        loop.append(step)
    return replace(steps, loop=tuple(loop))


def _hand_overs(loop: tuple[Step, ...], plan: AmdPlan) -> dict[int, list[LdsBuffer]]:
    """The buffers that change hands before each place in the loop. The readers' turn is first."""

    def moments(actions: Collection[Action], operand: str) -> list[_Moment]:
        own = (place for place, step in enumerate(loop) if step.operand == operand)
        return [_Moment(-(loop[at].tile or 0), at) for at in own if loop[at].action in actions]

    in_lds = [name for name, buffering in plan.bufferings.items() if buffering.operand.in_lds]
    if not in_lds:
        return {}
    reads = {name: moments([Action.LDS_READ], name) for name in in_lds}
    fills = {name: min(moments(INTO_LDS, name)) for name in in_lds}
    first_read = min(map(min, reads.values()))
    guards: dict[int, list[LdsBuffer]] = defaultdict(list)
    guards[first_read.place] = [(name, -first_read.trip) for name in in_lds]
    for name in sorted(in_lds, key=lambda name: fills[name].place):
        last_read, fill = max(reads[name]), fills[name]
        refill = _Moment(fill.trip + plan.bufferings[name].lds_buffers, fill.place)
        trips = range(last_read.trip, refill.trip + 1)
        barriers = (_Moment(trip, place) for trip in trips for place in guards)
        release = max((each for each in barriers if last_read < each <= refill), default=refill)
        guards[release.place].append((name, -release.trip))
    return guards


def guard_reuse(steps: Steps, plan: AmdPlan) -> Steps:
    """LDS is used again by the steps after the loop, by a later loop, and by the next item."""
    solution, bufferings = plan.solution, plan.bufferings
    buffers = tuple((name, i) for name in bufferings for i in range(bufferings[name].lds_buffers))
    uses_scratch = solution.store_lds or solution.k_waves > 1
    loops = loops_over_tiles(solution)
    is_followed = plan.geometry.dots.loop is not plan.geometry.dots.program.loops[-1]
    if buffers and (uses_scratch or loops or is_followed):
        steps = replace(steps, after_loop=(Step("drain", Action.BARRIER, guards=buffers),))
    if loops and uses_scratch and (buffers or solution.k_waves > 1):
        release = Step("release_scratch", Action.BARRIER, guards=(SCRATCH,))
        steps = replace(steps, after_ending=(release,))
    return steps
