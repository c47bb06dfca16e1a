"""The plain steps for a loop of dots: none overlaps another, and there are no barriers yet."""

from rocroller.amd.plan import AmdPlan
from rocroller.amd.steps import Action, Step, Steps
from rocroller.solution.solution import shares_tiles

_FILLS = {
    "lds": (Action.GLOBAL_LOAD, Action.LDS_WRITE),
    "direct": (Action.LOAD_TO_LDS,),
    "tensor": (Action.LOAD_TO_LDS,),
    "registers": (),
}


def build(plan: AmdPlan) -> Steps:
    ending = [Action.STORE]
    if shares_tiles(plan.solution):
        ending.insert(0, Action.MERGE_WORKGROUPS)
    if plan.geometry.k_waves > 1:
        ending.insert(0, Action.MERGE_WAVES)
    return Steps(
        # With an opening loop, the accumulators are cleared before both.
        prologue=() if plan.geometry.dots.program.loops[1:] else (Step("clear", Action.CLEAR),),
        loop=_k_tile(plan),
        ending=tuple(Step(action.value, action) for action in ending),
    )


def _k_tile(plan: AmdPlan) -> tuple[Step, ...]:
    steps = [
        Step(f"{action}_{name}", action, name, tile=0)
        for name, buffering in plan.bufferings.items()
        for action in _FILLS[buffering.operand.path]
    ]
    phases = len(plan.geometry.phases)
    for phase in range(phases):
        for name, buffering in plan.bufferings.items():
            part, into_part = divmod(phase, phases // len(buffering.parts))
            if into_part == 0:
                action = Action.LDS_READ if buffering.operand.in_lds else Action.LOAD_FRAGMENTS
                steps.append(Step(f"{action}_{name}_{part}", action, name, part, tile=0))
        steps.append(Step(f"multiply_{phase}", Action.MULTIPLY, part=phase, tile=0))
    return (*steps, Step("next", Action.NEXT, tile=0))
