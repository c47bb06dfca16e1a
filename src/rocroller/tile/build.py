"""The plain program for a Command: no step overlaps another, and there are no barriers yet."""

from rocroller.solution.solution import shares_tiles
from rocroller.tile.ir import Op, Program
from rocroller.tile.plan import Plan

_FILL_STEPS = {"lds": ("fetch", "stage"), "direct": ("copy",), "registers": ()}


def build(plan: Plan | None) -> Program:
    """Without a Plan there is no product, and the program only stores."""
    ending: tuple[Op, ...] = (Op("store", "store"),)
    if plan is None:
        return Program((Op("work", "work", body=ending),))
    if shares_tiles(plan.solution):
        ending = (Op("sum_workgroups", "sum_workgroups", body=ending),)
    if plan.geometry.k_waves > 1:
        ending = (Op("sum_waves", "sum_waves", body=ending),)
    loop = Op("loop", "loop", body=_k_tile(plan))
    product = Op("product", "product", body=(Op("clear", "clear"), loop))
    return Program((Op("work", "work", body=(product, *ending)),))


def _k_tile(plan: Plan) -> tuple[Op, ...]:
    ops = [
        Op(f"{kind}_{name}", kind, name, tile=0)
        for name, route in plan.routes.items()
        for kind in _FILL_STEPS[route.stream.path]
    ]
    phases = len(plan.geometry.phases)
    for phase in range(phases):
        for name, route in plan.routes.items():
            part, into_part = divmod(phase, phases // len(route.parts))
            if into_part == 0:
                kind = "read" if route.stream.in_lds else "load"
                ops.append(Op(f"{kind}_{name}_{part}", kind, name, part, tile=0))
        ops.append(Op(f"multiply_{phase}", "multiply", part=phase, tile=0))
    return (*ops, Op("next", "next", tile=0))
