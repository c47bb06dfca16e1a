"""The passes over Tile IR, in their order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rocroller import trace
from rocroller.amd.barriers import guard_reuse, place_barriers
from rocroller.amd.build import build
from rocroller.amd.ping_pong import take_turns
from rocroller.amd.pipeline import pipeline
from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import Step, Steps
from rocroller.errors import Error

LDS_ALIGNMENT = 256  # a whole row of banks, which is what the swizzles assume


def run(plan: AmdPlan | None) -> list[tuple[str, Steps]]:
    """The program as built, and after each pass."""
    programs = [("build", build(plan))]
    if plan:
        overlap = (take_turns,) if plan.solution.ping_pong else (pipeline, place_barriers)
        for step in (*overlap, guard_reuse, peel, remove_dead, overlap_items, unroll, place_lds):
            with trace.range(step.__name__):
                programs.append((step.__name__, step(programs[-1][1], plan)))
    return programs


def peel(program: Steps, plan: AmdPlan) -> Steps:
    """Put before the loop the trips that fill the pipeline.

    None drains it: a load for a tile past the last finds an empty buffer descriptor.
    """

    def with_prologue(product: Step) -> list[Step]:
        clear, loop = product.body
        lead = max(op.tile or 0 for op in loop.body)
        early = [
            replace(op.shifted(-trip, f"_before{trip}"), window=None)
            for trip in range(lead, 0, -1)
            for op in loop.body
            if op.kind not in ("multiply", "next")
        ]
        # Clearing takes a while, so it goes where the first loads are waited for.
        waits = (i for i, op in enumerate(early) if op.kind in ("stage", "barrier") and _alive(op))
        at = next(waits, len(early))
        return [replace(product, body=(*early[:at], clear, *early[at:], loop))]

    return program.rewrite("product", with_prologue)


def remove_dead(program: Steps, plan: AmdPlan) -> Steps:
    """Drop the peeled steps for tiles before the first."""

    def prune(product: Step) -> list[Step]:
        *early, loop = product.body
        kept = [replace(op, guards=_live_guards(op)) for op in early if _alive(op)]
        return [replace(product, body=(*kept, loop))]

    return program.rewrite("product", prune)


def overlap_items(program: Steps, plan: AmdPlan) -> Steps:
    """Start each item's first loads, and store the item before it while they are under way."""

    def rotate(work: Step) -> list[Step]:
        product, *rest = work.body
        at = next(i for i, op in enumerate(product.body) if op.kind == "clear")
        ending = tuple(op for op in rest if op.kind != "barrier")
        body = (
            Step("start_item", "start_item", body=product.body[:at]),
            Step("end_previous", "end_previous", body=(*ending, product.body[at])),
            *product.body[at + 1 :],
        )
        drain = [op for op in rest if op.kind == "barrier"]
        return [replace(work, body=(replace(product, body=body), *drain))]

    return program.rewrite("work", rotate) if plan.solution.overlap_tiles else program


def unroll(program: Steps, plan: AmdPlan) -> Steps:
    """Repeat the loop's body until every buffer and register that it names is a fixed one."""

    def repeat(loop: Step) -> Iterator[Step]:
        later = [op.shifted(i, f"_again{i}") for i in range(1, plan.unroll) for op in loop.body]
        yield replace(loop, body=(*loop.body, *later))

    return program.rewrite("loop", repeat)


def place_lds(program: Steps, plan: AmdPlan) -> Steps:
    """Give each buffer its offset. The steps after the product use the same bytes again."""
    places, end = {}, 0
    for name, route in plan.routes.items():
        if route.stages:
            size = -(-route.stream.buffer_bytes // LDS_ALIGNMENT) * LDS_ALIGNMENT
            places[name] = tuple(range(end, end + route.stages * size, size))
            end += route.stages * size
    geometry = plan.geometry
    end = max(end, geometry.exchange_bytes + geometry.regroup_bytes)
    if end > geometry.target.lds_bytes:
        raise Error(
            f"a {'x'.join(map(str, plan.solution.tile))} tile with {plan.solution.stages} LDS "
            f"buffer(s) needs {end} bytes of LDS, and {geometry.target.name} has "
            f"{geometry.target.lds_bytes}; use a smaller tile or fewer buffers"
        )
    return replace(program, lds=places, lds_bytes=end)


def _live_guards(op: Step) -> tuple[tuple[str, int], ...]:
    return tuple(guard for guard in op.guards if guard[1] >= 0)


def _alive(op: Step) -> bool:
    return bool(_live_guards(op)) if op.kind == "barrier" else (op.tile or 0) >= 0
