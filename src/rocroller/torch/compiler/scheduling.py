"""Giving portions that do not depend on each other one launch, since a small one is all latency."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rocroller import settings
from rocroller.errors import Error, InternalError
from rocroller.torch.compiler.loops import LITTLE_WORK, Portion
from rocroller.torch.compiler.products import product_step, share_rows
from rocroller.torch.compiler.sizes import at_most, is_small, volume
from rocroller.torch.compiler.steps import KernelStep, PlannedStep
from rocroller.torch.compiler.storing import Work
from rocroller.torch.compiler.translation import covering, step_of
from rocroller.torch.compiler.values import LeftToPyTorch

_FARTHEST = 12  # steps that a portion may move, since its tensors then stay in memory longer
_MOST_ACCESSES = 40  # of one launch, each of which has its arguments
_LEAST_SHARE = 4  # every thread runs each portion's code, so a large launch takes no tiny portion


def scheduled(work: Sequence[Work], build: Callable[[KernelStep], object]) -> list[PlannedStep]:
    """A portion joins a later launch if it can, and else an earlier one."""
    groups = _joined(_joined([[each] for each in work])[::-1])[::-1]
    return [step for group in groups for step in _steps(group, build)]


def _joined(groups: list[list[Any]]) -> list[list[Any]]:
    """With each group of portions moved on to the next that it can share a launch with."""
    for number, group in enumerate(groups):
        for other in groups[number + 1 : number + 1 + _FARTHEST] if _are_portions(group) else ():
            if any(_conflict(first, second) for first in group for second in other):
                break
            if _are_portions(other) and _go_together([*group, *other]):
                other[:0], group[:] = group, []
                break
    return [group for group in groups if group]


def _steps(group: list[Any], build: Callable[[KernelStep], object]) -> list[PlannedStep]:
    """If no kernel can take them all, the first goes alone."""
    if not _are_portions(group):
        return group
    try:
        build(step := (product_step if group[0].products else step_of)(group))
    except (Error, LeftToPyTorch) as error:
        if len(group) == 1 or isinstance(error, InternalError):
            raise
        return [*_steps(group[:1], build), *_steps(group[1:], build)]
    return [step]


def _are_portions(group: Sequence[Work]) -> bool:
    return bool(group) and isinstance(group[0], Portion)


def _conflict(first: Work, second: Work) -> bool:
    for reader, writer in ((first, second), (second, first)):
        if any(each.with_viewed & writer.writes for each in reader.reads):
            return True
    are_siblings = (
        isinstance(first, Portion) and isinstance(second, Portion) and first.kin is second.kin
    )
    return bool(first.writes & second.writes) and not are_siblings


def _go_together(portions: Sequence[Portion]) -> bool:
    if any(portion.products for portion in portions):
        return all(portion.products for portion in portions) and share_rows(portions)
    reads = {each for portion in portions for each in portion.nodes if each.op == "read"}
    if len(reads) + sum(len(portion.stores) for portion in portions) > _MOST_ACCESSES:
        return False
    cover = covering(portions)
    whole, are_siblings = volume(cover.values()), len({portion.kin for portion in portions}) == 1
    if any(portion.reductions for portion in portions) and not are_siblings:
        # A wider launch adds a row's elements in another order.
        is_as_wide = all(
            portion.extents["n"] == cover["n"] for portion in portions if portion.reductions
        )
        if settings.get("batch_invariant") or not is_as_wide:
            return False
    if is_small(whole, LITTLE_WORK):
        return True
    volumes = [volume(portion.extents.values()) for portion in portions]
    are_alike = all(at_most(whole, _LEAST_SHARE * each) for each in volumes)
    return whole in volumes and (are_siblings or are_alike)
