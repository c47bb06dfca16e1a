"""What `torch.compile` must not look into. Importing this imports its tracer, which takes long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def outside_graph(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For what a graph cannot hold, such as another stream."""
    return function(*args, **options)


@torch.compiler.assume_constant_result
def constant(function: Callable[..., str], argument: Any) -> str:
    """Runs while the graph is traced, and leaves only its result there."""
    return function(argument)
