"""The language's functions on NumPy's arrays, and on CuPy's, to which NumPy hands its calls."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.dtypes import DType

BAD_INPUT = (ValueError, IndexError, OverflowError, MemoryError)
WIDE_INSIDE: tuple[str, ...] = ()  # the functions that compute narrow floats in f32 by themselves
quietly = functools.partial(np.errstate, all="ignore")


def converted(array: Any, dtype: DType) -> Any:
    array = np.asarray(array) if isinstance(array, np.generic) else array
    return array.astype(dtype.numpy, copy=False)


def scalar(number: Any, dtype: DType, like: Any) -> Any:
    with quietly():
        return dtype.numpy.type(number)


def _special(name: str, x: Any) -> Any:
    """NumPy has no erf or erfc. Python's own take several times as long as SciPy's."""
    if not isinstance(x, np.ndarray | np.generic):
        return getattr(importlib.import_module("cupyx.scipy.special"), name)(x)
    if special := _scipy_special():
        return getattr(special, name)(x)
    return np.fromiter(map(getattr(math, name), x.flat), x.dtype, x.size).reshape(x.shape)


@functools.cache
def _scipy_special() -> Any:
    try:
        return importlib.import_module("scipy.special")
    except ImportError:
        return None


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _mean(x: Any) -> Any:
    return x.sum(-1, keepdims=True) / x.shape[-1]  # `mean` would warn of empty rows


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True)) if x.size else x
    return powers / powers.sum(-1, keepdims=True)


def _rms_norm(x: Any, eps: Any, weight: Any) -> Any:
    normed = x / np.sqrt(_mean(x * x) + eps)
    return normed if weight is None else normed * weight


def _layer_norm(x: Any, eps: Any, weight: Any, bias: Any) -> Any:
    normed = _rms_norm(x - _mean(x), eps, weight)
    return normed if bias is None else normed + bias


def _on_floats(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if x.dtype.kind == "f" else x.copy()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in "where maximum minimum exp log sqrt sin cos tanh".split()
    },
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "round": _on_floats(np.rint),
    "floor": _on_floats(np.floor),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": functools.partial(_special, "erf"),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (_special("erfc", x * -math.sqrt(0.5)) / 2),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
}
