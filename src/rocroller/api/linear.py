"""The kernels of `rr.nn.Linear`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rocroller.api import bands
from rocroller.api.dispatch import Dispatcher
from rocroller.api.language import functions
from rocroller.api.language.value import Value
from rocroller.api.problem import state

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": functions.relu,
    "leaky_relu": functions.leaky_relu,
    "gelu": functions.gelu,
    "gelu_tanh": functools.partial(functions.gelu, approximate="tanh"),
    "silu": functions.silu,
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
}


def run(
    args: tuple[Any, ...], outs: tuple[Any, ...], activation: str | None, arch: str | None
) -> Any:
    """The layer's result for (x, weight, bias)."""
    return dispatcher(activation, arch).run(args, outs)


@functools.cache
def dispatcher(activation: str | None, arch: str | None) -> Dispatcher:
    function = functools.partial(traced, activation=activation)
    return Dispatcher(functools.partial(state, function), "linear", arch, bands.fine)


def traced(x: Value, weight: Value, bias: Value | None, *, activation: str | None) -> Value:
    total = x @ weight.T if bias is None else x @ weight.T + bias
    return ACTIVATIONS[activation](total) if activation else total
