"""`attn_implementation="rocroller"`, for the models of Hugging Face's transformers.

Masks are those of its "sdpa", and mean the same, since models cut them and join them. One that is
only causal, with a window and padding, also says so, which lets the kernel pass over whole blocks.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any, NamedTuple

import torch

from rocroller.api import autograd
from rocroller.api.attention.calls import attention
from rocroller.api.jit import jit
from rocroller.api.language.functions import tanh
from rocroller.errors import Error

_NOT_OFFERED = ("output_attentions", "head_mask", "indices", "block_indices", "cache")
_WAY_OUT = 'load the model with attn_implementation="eager"'


class _Pattern(NamedTuple):
    """All that a causal mask holds, while nothing has written to it."""

    padding: torch.Tensor | None
    window: int | None
    version: int


def forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """An AttentionInterface function. Its result is [batch, queries, heads, head size]."""
    if dropout:
        raise Error("rocroller's attention has no dropout; call model.eval()")
    for name in _NOT_OFFERED:
        if options.get(name) is not None and options[name] is not False:
            raise Error(f"rocroller's attention has no {name}; {_WAY_OUT}")
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if query.shape[0] != key.shape[0]:  # learnt queries, which the batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    mask, causal, window, queries = attention_mask, False, None, query.shape[2]
    if mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if is_causal and queries > 1:  # a first prompt, with nothing yet in the cache's later slots
            key, value, causal = key[:, :, :queries], value[:, :, :queries], True
    elif pattern := _pattern_of(mask, queries, key.shape[2]):
        mask, causal, window = pattern.padding, True, pattern.window
    if position_bias is not None:
        position_bias = position_bias[..., : key.shape[2]].expand(*query.shape[:3], key.shape[2])
    sinks = options.get("sinks") if options.get("s_aux") is None else options["s_aux"]
    args = query, key, value, mask, position_bias, sinks, scaling, softcap, causal, window
    if torch.compiler.is_compiling():
        return _attend(*args), None
    return autograd.with_no_backward(lambda: _attend(*args), args, ()), None


def make_mask(**options: Any) -> torch.Tensor | None:
    """An AttentionMaskInterface function."""
    masking = sys.modules["transformers.masking_utils"]
    if torch.compiler.is_compiling():
        return masking.sdpa_mask(**options)
    _check_model(options.get("config"))
    with torch.inference_mode(False):  # in which a tensor would not count its versions
        mask = masking.sdpa_mask(**options)
    if mask is not None and _is_causal(masking, options):
        first, count = options["kv_offset"], options["kv_length"]
        padding = masking.prepare_padding_mask(options.get("attention_mask"), count, first)
        padding = None if padding is None else padding[:, None, None, first : first + count]
        mask.rocroller_pattern = _Pattern(padding, options.get("local_size"), mask._version)
    return mask


@jit
def _attend(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    bias: Any,
    sinks: Any,
    scale: Any,
    cap: Any,
    causal: bool,
    window: int | None,
) -> Any:
    def score(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        s = s if cap is None else cap * tanh(s / cap)
        return s if bias is None else s + bias[b, h, i, j]

    function = None if cap is None and bias is None else score
    return attention(q, k, v, causal, scale, window, mask, function, sinks).swapaxes(1, 2)


def _pattern_of(mask: torch.Tensor, queries: int, keys: int) -> _Pattern | None:
    pattern = None if torch.compiler.is_compiling() else getattr(mask, "rocroller_pattern", None)
    is_unchanged = pattern and pattern.version == mask._version
    return pattern if is_unchanged and mask.shape[2:] == (queries, keys) else None


def _is_causal(masking: Any, options: dict[str, Any]) -> bool:
    """Whether the last query has the last key, and sees just those before it or a window's."""
    sizes = [options.get(name) for name in ("q_offset", "q_length", "kv_offset", "kv_length")]
    if not all(type(size) is int for size in sizes):
        return False  # a static cache keeps its offset on the device
    plain, window = masking.causal_mask_function, options.get("local_size")
    plain = plain if window is None else masking.sliding_window_causal_mask_function(window)
    is_aligned = sum(sizes[:2]) == sum(sizes[2:])  # type: ignore[arg-type]
    return is_aligned and _described(options.get("mask_function")) == _described(plain)


def _described(value: Any) -> Any:
    """Equal for functions that the same calls have made."""
    if isinstance(value, FunctionType):
        return value.__code__, [_described(cell.cell_contents) for cell in value.__closure__ or ()]
    if isinstance(value, tuple):
        return [_described(item) for item in value]
    return value if type(value) is int else object()


def _check_model(config: Any) -> None:
    """A model with attention of its own would add these bools to its scores."""
    source = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    is_theirs = source and source.__name__.startswith("transformers.models.")
    if is_theirs and not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        raise Error(f"a {config.model_type} model cannot change its attention; {_WAY_OUT}")
