"""The errors that rocroller raises."""

import sys
from typing import NoReturn


class Error(Exception):
    """Anything that a user can cause. The message is one line: the cause, then the way out."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        _break_if_asked()


class UnsupportedError(Error):
    """The target chip cannot do what was asked. The client exits with code 3."""


class OutOfRegistersError(Error):
    """A Solution needs more registers than the chip has."""


class InternalError(Error):
    """A check inside rocroller failed: a fault of ours, not of the input."""


def check(condition: object, claim: str, **values: object) -> None:
    """Raise an InternalError that names the caller's place and `values`, unless `condition`."""
    if not condition:
        fail(claim, _depth=2, **values)


def fail(claim: str, _depth: int = 1, **values: object) -> NoReturn:
    """Raise an InternalError that names the caller's place and `values`."""
    frame = sys._getframe(_depth)
    place = f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
    shown = "".join(f", {name} = {value!r}" for name, value in values.items())
    raise InternalError(f"internal check failed at {place}: {claim}{shown}")


def _break_if_asked() -> None:
    from rocroller import settings

    if settings.get("break_on_throw"):
        breakpoint()  # one frame up, twice, is the raise
