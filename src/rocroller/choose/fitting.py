"""Taking, from candidates in order of promise, the first that a planner accepts."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from rocroller.errors import Error
from rocroller.solution import Solution

T = TypeVar("T")


def first_that_fit(
    candidates: Iterable[T], complete: Callable[[T], Solution], count: int
) -> list[Solution]:
    """Up to `count` Solutions. If `complete` refuses every candidate, raises its first refusal."""
    found, refusals = [], []
    for candidate in candidates:
        try:
            found.append(complete(candidate))
        except Error as refusal:
            refusals.append(refusal)
        if len(found) == count:
            break
    if not found:
        raise refusals[0]
    return found
