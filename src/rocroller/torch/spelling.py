"""`torch.*` and `torch.nn.functional.*` on Values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from rocroller.api.language import axes, derived, functions, methods, spelling, statistics
from rocroller.api.language.derived import as_type
from rocroller.api.language.functions import clip, exp, where
from rocroller.api.language.value import Value
from rocroller.errors import Error


def call(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    name = torch.overrides.resolve_name(function) or getattr(function, "__name__", str(function))
    return spelling.dispatch(name, function, _FUNCTIONS.get(function), args, options)


def _linear(x: Value, weight: Value, bias: Any = None) -> Value:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _softplus(x: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    scaled = x * beta
    return where(scaled > threshold, x, derived.log1p(exp(scaled)) / beta)


def _glu(x: Value, dim: Any = -1) -> Value:
    if x.shape[axes.axis_of(dim, x.ndim)] % 2 != 0:
        raise Error(f"glu halves an axis, and that of the shape {x.shape} is odd; pad it")
    first, second = x.chunk(2, dim)
    return first * functions.sigmoid(second)


def _dropout(x: Value, p: Any = 0.5, training: bool = True) -> Value:
    if training and p != 0:
        raise Error("a kernel has no dropout with training=True; make the mask with rr.random")
    return x


def _with_implicit_axis(function: Callable[..., Value]) -> Callable[..., Value]:
    def along(x: Value, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
        if dim is None and x.ndim > 2:
            raise Error("with no dim, PyTorch would not take the last axis here; give dim=-1")
        return function(x, -1 if dim is None else dim, dtype)

    return along


def _check_rows(x: Value, normalized_shape: Any) -> None:
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if shape != x.shape[-1:]:
        raise Error(
            f"a kernel normalizes the last axis only, so normalized_shape cannot be {shape} for "
            f"the shape {x.shape}; flatten the array before the call"
        )


def _rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    _check_rows(x, normalized_shape)
    eps = 2.0**-x.dtype.wide.mantissa if eps is None else eps
    return as_type(functions.rms_norm(x, weight, eps), x.dtype)


def _layer_norm(
    x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    _check_rows(x, normalized_shape)
    return as_type(functions.layer_norm(x, weight, bias, eps), x.dtype)


def _normalize(x: Value, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Value:
    return x * (1 / functions.maximum(statistics.norm(x, p, dim, keepdim=True), eps))


def _cosine_similarity(x1: Value, x2: Value, dim: Any = 1, eps: Any = 1e-8) -> Value:
    x1, x2 = derived.broadcast_like(x1, x2), derived.broadcast_like(x2, x1)
    first, second = (functions.maximum(statistics.norm(x, 2, dim, False), eps) for x in (x1, x2))
    return statistics.total(x1 * x2, dim) / (first * second)


def _check_no_reduction(loss: str, reduction: str) -> None:
    if reduction != "none":
        raise Error(
            f"a kernel's {loss} has no reduction={reduction!r:.20}, which would span rows; "
            "give reduction='none', and reduce its result after the call"
        )


def _loss_of_difference(name: str, of: Callable[[Value], Value]) -> Callable[..., Value]:
    def loss(x: Value, target: Value, *, reduction: str = "mean") -> Value:
        _check_no_reduction(name, reduction)
        return of(x - target)

    return loss


def _embedding(
    x: Value,
    weight: Value,
    padding_idx: Any = None,
    *,
    norm_type: Any = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    """These options concern only gradients, or `max_norm`, which is refused."""
    return weight[x]


def _cross_entropy(
    x: Value,
    target: Value,
    ignore_index: Any = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Value:
    """Where PyTorch would raise for a class that does not exist, the loss is NaN."""
    _check_no_reduction("cross_entropy", reduction)
    is_soft = target.dtype.kind == "float"
    if x.ndim > 2 or target.ndim != (x.ndim if is_soft else x.ndim - 1):
        raise Error("cross_entropy takes [rows, classes] and a target for each row; flatten first")
    lowered = functions.less_largest(x)
    log_total = functions.log(exp(lowered).sum(-1))
    if is_soft:
        loss = log_total * target.sum(-1) - (lowered * target).sum(-1)
    else:
        loss = log_total - axes.take_along(lowered, target[..., None])[..., 0]
    if isinstance(label_smoothing, Value) or label_smoothing:
        loss = loss * (1 - label_smoothing) + (log_total - lowered.mean(-1)) * label_smoothing
    if is_soft:
        return loss
    exists = (target >= 0) & (target < x.shape[-1])
    return where(target == ignore_index, 0, where(exists, loss, math.nan))


_OF_TORCH: dict[str, Callable[..., Any]] = {
    **{
        name: ours for name, ours in methods.OF_TENSORS.items() if callable(getattr(torch, name, 0))
    },
    **derived.FILLED,
    **dict.fromkeys(
        ("cat", "concat", "concatenate"), lambda tensors, dim=0: functions.concatenate(tensors, dim)
    ),
    "stack": lambda tensors, dim=0: axes.stack(tensors, dim),
    "where": lambda condition, x, other: where(condition, x, other),
    "rms_norm": _rms_norm,
}
_OF_FUNCTIONAL: dict[str, Callable[..., Any]] = {
    **{name: getattr(functions, name) for name in ("relu", "leaky_relu", "silu", "gelu")},
    "elu": lambda x, alpha=1.0: where(x > 0, x, derived.expm1(x) * alpha),
    "softplus": _softplus,
    "mish": lambda x: x * functions.tanh(_softplus(x)),
    "logsigmoid": lambda x: functions.minimum(x, 0) - derived.log1p(exp(-abs(x))),
    "hardtanh": lambda x, low=-1.0, high=1.0: as_type(clip(x, low, high), x.dtype),
    "relu6": lambda x: clip(x, 0, 6),
    "hardsigmoid": lambda x: clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (clip(x + 3, 0, 6) / 6),
    "glu": _glu,
    "dropout": _dropout,
    "softmax": _with_implicit_axis(statistics.softmax),
    "log_softmax": _with_implicit_axis(statistics.log_softmax),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "normalize": _normalize,
    "linear": _linear,
    "embedding": _embedding,
    "cosine_similarity": _cosine_similarity,
    "cross_entropy": _cross_entropy,
    "mse_loss": _loss_of_difference("mse_loss", lambda x: x * x),
    "l1_loss": _loss_of_difference("l1_loss", abs),
}
_OF_SPECIAL: dict[str, Callable[..., Any]] = {
    **{
        name: _OF_TORCH[name]
        for name in "erf exp2 expm1 log1p softmax log_softmax logsumexp".split()
    },
    "expit": functions.sigmoid,
}
_OF_LINALG: dict[str, Callable[..., Any]] = dict.fromkeys(
    ("norm", "vector_norm"),
    lambda x, ord=2, dim=None, keepdim=False, *, dtype=None: x.norm(ord, dim, keepdim, dtype=dtype),
)
_TABLES = {
    torch: _OF_TORCH,
    functional: _OF_FUNCTIONAL,
    torch.special: _OF_SPECIAL,
    torch.linalg: _OF_LINALG,
}
_FUNCTIONS = {
    getattr(module, name): ours
    for module, table in _TABLES.items()
    for name, ours in table.items()
    if hasattr(module, name)  # older versions lack some
}
