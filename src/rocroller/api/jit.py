"""`rr.jit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rocroller.api.compiling import compile


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that compiles its kernel at first need."""
    return lambda *args: compile(function, *args)(*args)
