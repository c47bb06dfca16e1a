"""Giving pieces that do not depend on each other one launch, since a small one is all latency."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocroller import settings
from rocroller.errors import Error, InternalError
from rocroller.torch.compiler.loops import Piece
from rocroller.torch.compiler.sizes import at_most, is_small, volume
from rocroller.torch.compiler.steps import KernelStep, PlannedStep
from rocroller.torch.compiler.storing import Work
from rocroller.torch.compiler.translation import covering, step_of

_FARTHEST = 12  # steps that a piece may be put off, during which its inputs stay in memory
_MOST_ACCESSES = 40  # of one launch, each of which has its arguments
_LITTLE_WORK = 2**18  # elements, which take no longer than a launch does
_LEAST_SHARE = 4  # every thread runs each piece's code, so a large launch takes no tiny piece


def scheduled(work: Sequence[Work], build: Callable[[KernelStep], object]) -> list[PlannedStep]:
    groups: list[list[Work]] = [[each] for each in work]
    for number, group in enumerate(groups):
        for later in groups[number + 1 : number + 1 + _FARTHEST] if _are_pieces(group) else ():
            if any(_must_precede(first, second) for first in group for second in later):
                break
            if _are_pieces(later) and _go_together([*group, *later]):  # type: ignore[list-item]
                later[:0], group[:] = group, []
                break
    return [step for group in groups if group for step in _steps(group, build)]


def _steps(group: list[Work], build: Callable[[KernelStep], object]) -> list[PlannedStep]:
    if not _are_pieces(group):
        return list(group)  # type: ignore[arg-type]
    try:
        build(step := step_of(group))  # type: ignore[arg-type]
    except Error as error:
        if len(group) == 1 or isinstance(error, InternalError):
            raise
        return [step for piece in group for step in _steps([piece], build)]
    return [step]


def _are_pieces(group: Sequence[Work]) -> bool:
    return bool(group) and isinstance(group[0], Piece)


def _must_precede(first: Work, second: Work) -> bool:
    if first.writes & second.reads or first.reads & second.writes:
        return True
    are_siblings = (
        isinstance(first, Piece) and isinstance(second, Piece) and first.kin is second.kin
    )
    return bool(first.writes & second.writes) and not are_siblings


def _go_together(pieces: Sequence[Piece]) -> bool:
    reads = {each for piece in pieces for each in piece.nodes if each.op == "read"}
    if len(reads) + sum(len(piece.stores) for piece in pieces) > _MOST_ACCESSES:
        return False
    cover = covering(pieces)
    whole, are_siblings = volume(cover.values()), len({piece.kin for piece in pieces}) == 1
    if any(piece.reductions for piece in pieces) and not are_siblings:
        # A wider launch adds a row's elements in another order.
        is_as_wide = all(piece.extents["n"] == cover["n"] for piece in pieces if piece.reductions)
        if settings.get("batch_invariant") or not is_as_wide:
            return False
    if is_small(whole, _LITTLE_WORK):
        return True
    volumes = [volume(piece.extents.values()) for piece in pieces]
    are_alike = all(at_most(whole, _LEAST_SHARE * each) for each in volumes)
    return whole in volumes and (are_siblings or are_alike)
