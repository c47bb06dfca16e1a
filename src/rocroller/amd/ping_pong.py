"""The ping-pong schedule, which takes the place of pipelining and barrier placement in the loop.

A SIMD holds two of the eight waves. Barriers cut the loop into turns of memory work and turns of
matrix work, and half of the waves run one turn behind, so the two of a SIMD always do opposite
things. An access by a late wave and one by an early wave therefore need two barriers between them.
Those around the last phase's products hand over both the buffer just read and the one just filled.
"""

from __future__ import annotations

from dataclasses import replace

from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import Step, Steps


def take_turns(program: Steps, plan: AmdPlan) -> Steps:
    return program.rewrite("loop", lambda loop: [replace(loop, body=_turns(loop.body, plan))])


def _turns(body: tuple[Step, ...], plan: AmdPlan) -> tuple[Step, ...]:
    solution, phases = plan.solution, len(plan.geometry.phases)
    shared = [name for name, route in plan.routes.items() if route.stream.in_lds]
    fills: list[Step] = []
    reloads: list[Step] = []
    rest = []
    for op in body:
        if op.kind in ("fetch", "stage", "copy"):
            ahead = solution.stages - 1 + solution.prefetch * (op.kind == "fetch")
            fills.append(replace(op, tile=ahead))
        elif op.kind == "load":
            ahead = plan.routes[op.stream].ahead
            (fills if solution.prefetch else reloads).append(replace(op, tile=ahead))
        else:
            rest.append(op)
    fills.sort(key=lambda op: (op.kind == "fetch") == (solution.prefetch > 0))
    ops: list[Step] = []
    for op in rest:
        if op.kind != "multiply":
            ops += [*reloads, op] if op.kind == "next" else [op]
            continue
        guards = tuple((name, tile) for name in shared for tile in (0, 1) if op.part == phases - 1)
        ops += fills if op.part == 0 else []
        ops += [
            Step(f"to_{op.id}", "barrier", guards=guards),
            op,
            Step(f"from_{op.id}", "barrier", guards=guards),
        ]
    return tuple(replace(op, window=(i / len(ops), (i + 1) / len(ops))) for i, op in enumerate(ops))
