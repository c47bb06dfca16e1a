"""Barrier placement.

An LDS buffer changes hands twice for each K tile: from the waves that filled it to those that read
it, and back. The first barrier stands as late as it can, to give the loads time. The second shares
that one if it falls between the last read and the next filling.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import SCRATCH, Buffer, Step, Steps
from rocroller.solution.solution import loops_over_tiles


def place_barriers(program: Steps, plan: AmdPlan) -> Steps:
    return program.rewrite("loop", lambda loop: [_in_loop(loop, plan)])


def guard_reuse(program: Steps, plan: AmdPlan) -> Steps:
    """LDS is used again by the steps after the product, and by the next item."""
    return program.rewrite("work", lambda work: [_around_product(work, plan)])


def _in_loop(loop: Step, plan: AmdPlan) -> Step:
    body, shared = loop.body, [name for name, route in plan.routes.items() if route.stream.in_lds]
    if not shared:
        return loop

    def steps(kinds: tuple[str, ...], name: str) -> list[tuple[int, int]]:
        """(trip, place in the body) of the stream's steps for tile 0, in the order they happen."""
        found = [(i, op) for i, op in enumerate(body) if op.kind in kinds and op.stream == name]
        return sorted((-(op.tile or 0), i) for i, op in found)

    guards: dict[int, list[Buffer]] = defaultdict(list)
    trip, acquire = min(steps(("read",), name)[0] for name in shared)
    guards[acquire] += [(name, -trip) for name in shared]
    for name in sorted(shared, key=lambda name: steps(("stage", "copy"), name)[0][1]):
        fill_trip, fill = steps(("stage", "copy"), name)[0]
        last_read, refill = steps(("read",), name)[-1], (fill_trip + plan.routes[name].stages, fill)
        trips = range(last_read[0], refill[0] + 1)
        between = [(t, at) for t in trips for at in guards if last_read < (t, at) <= refill]
        trip, at = max(between, default=refill)
        guards[at].append((name, -trip))

    ops = []
    for at, op in enumerate(body):
        if at in guards:
            assert op.window
            name, start = "acquire" if at == acquire else f"release_{op.stream}", op.window[0]
            ops.append(Step(name, "barrier", window=(start, start), guards=tuple(guards[at])))
        ops.append(op)
    return replace(loop, body=tuple(ops))


def _around_product(work: Step, plan: AmdPlan) -> Step:
    product, *ending = work.body
    solution = plan.solution
    buffers = tuple((name, i) for name, route in plan.routes.items() for i in range(route.stages))
    uses_scratch = solution.store_lds or solution.k_waves > 1
    loops = loops_over_tiles(solution)
    ops = [product]
    if buffers and (uses_scratch or loops):
        ops.append(Step("drain", "barrier", guards=buffers))
    ops += ending
    if loops and uses_scratch and (buffers or solution.k_waves > 1):
        ops.append(Step("release_scratch", "barrier", guards=(SCRATCH,)))
    return replace(work, body=tuple(ops))
