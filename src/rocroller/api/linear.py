"""The kernels of `rr.nn.Linear`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rocroller.api.dispatch import by_layout, kernel_of
from rocroller.api.fast_path import describe
from rocroller.api.language import functions
from rocroller.api.language.value import Value
from rocroller.api.problem import Problem, state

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
    layout, slots = describe((*args, None, *outs))
    key = ("linear", layout, activation, arch)
    kernel = by_layout.get(key) or by_layout.keep(
        key, kernel_of(problem_for(args, outs, activation), arch, "linear")
    )
    return kernel._run(args, outs, None, None, layout, slots)


def problem_for(args: tuple[Any, ...], outs: tuple[Any, ...], activation: str | None) -> Problem:
    def linear(x: Value, weight: Value, bias: Value | None) -> Value:
        total = x @ weight.T if bias is None else x @ weight.T + bias
        return ACTIVATIONS[activation](total) if activation else total

    return state(linear, args, outs)
