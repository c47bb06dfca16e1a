"""Named ranges of time."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def range(name: str) -> Iterator[None]:
    yield
