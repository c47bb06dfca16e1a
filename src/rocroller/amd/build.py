"""The plain program for a Command: no step overlaps another, and there are no barriers yet."""

from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import Step, Steps
from rocroller.solution.solution import shares_tiles

_FILL_STEPS = {"lds": ("fetch", "stage"), "direct": ("copy",), "registers": ()}


def build(plan: AmdPlan | None) -> Steps:
    """Without a Plan there is no product, and the program only stores."""
    ending: tuple[Step, ...] = (Step("store", "store"),)
    if plan is None:
        return Steps((Step("work", "work", body=ending),))
    if shares_tiles(plan.solution):
        ending = (Step("sum_workgroups", "sum_workgroups", body=ending),)
    if plan.geometry.k_waves > 1:
        ending = (Step("sum_waves", "sum_waves", body=ending),)
    loop = Step("loop", "loop", body=_k_tile(plan))
    product = Step("product", "product", body=(Step("clear", "clear"), loop))
    return Steps((Step("work", "work", body=(product, *ending)),))


def _k_tile(plan: AmdPlan) -> tuple[Step, ...]:
    ops = [
        Step(f"{kind}_{name}", kind, name, tile=0)
        for name, route in plan.routes.items()
        for kind in _FILL_STEPS[route.stream.path]
    ]
    phases = len(plan.geometry.phases)
    for phase in range(phases):
        for name, route in plan.routes.items():
            part, into_part = divmod(phase, phases // len(route.parts))
            if into_part == 0:
                kind = "read" if route.stream.in_lds else "load"
                ops.append(Step(f"{kind}_{name}_{part}", kind, name, part, tile=0))
        ops.append(Step(f"multiply_{phase}", "multiply", part=phase, tile=0))
    return (*ops, Step("next", "next", tile=0))
