"""The errors that rocroller raises."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

when_raised: list[Callable[[], None]] = []


class Error(Exception):
    """Anything that a user can cause. The message is one line: the cause, then the way out."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        for hook in when_raised:
            hook()


class UnsupportedError(Error):
    """The target chip cannot do what was asked. The client exits with code 3."""


class NotOfferedError(Error, AttributeError):
    """A name that NumPy has and a kernel does not."""


class OutOfRegistersError(Error):
    """A Solution needs more registers than the chip has."""


class InternalError(Error):
    """An assertion inside rocroller failed: a fault of ours, not of the input."""


@contextmanager
def internal_checks() -> Iterator[None]:
    """Turns a failed assertion into an InternalError that says where it stands."""
    try:
        yield
    except AssertionError as failure:
        import traceback

        frame = traceback.extract_tb(failure.__traceback__)[-1]
        raise InternalError(
            f"internal check failed at {frame.filename}:{frame.lineno} ({frame.line}); "
            "please report it"
        ) from failure
