"""The derivative of each activation, in the language. So it serves in a kernel, and on arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rocroller.api.language.functions import erf, exp, sigmoid, tanh, where

_LEAK, _CUBIC = 0.01, 0.044715  # of leaky_relu, and of gelu's formula with tanh


def _of_gelu(x: Any) -> Any:
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return (erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * density


def _of_gelu_tanh(x: Any) -> Any:
    factor = math.sqrt(2 / math.pi)
    curve = tanh(x * factor * (1 + _CUBIC * x * x))
    return (1 + curve + x * (1 - curve * curve) * factor * (1 + 3 * _CUBIC * x * x)) * 0.5


def _of_sigmoid(x: Any) -> Any:
    return sigmoid(x) * sigmoid(-x)


SLOPES: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: where(x > 0, 1.0, 0.0),
    "leaky_relu": lambda x: where(x > 0, 1.0, _LEAK),
    "gelu": _of_gelu,
    "gelu_tanh": _of_gelu_tanh,
    "silu": lambda x: sigmoid(x) + x * _of_sigmoid(x),
    "sigmoid": _of_sigmoid,
    "tanh": lambda x: 4 * _of_sigmoid(2 * x),
}
