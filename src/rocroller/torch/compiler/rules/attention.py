"""`scaled_dot_product_attention`, with its repeated keys read once and its mask understood."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from rocroller.command import Attention, Node, Tensor, node
from rocroller.command.attention import DEPTH_STEP, MAX_DEPTH, SCORE, look_up, position
from rocroller.dtypes import f32
from rocroller.torch.compiler.dominance import Locality
from rocroller.torch.compiler.masks import Masking, masking_of
from rocroller.torch.compiler.rules.table import OperatorCall, rule
from rocroller.torch.compiler.sizes import dense_strides, is_small
from rocroller.torch.compiler.steps import Along, StepBuilder
from rocroller.torch.compiler.values import (
    LazyTensor,
    LeftToPyTorch,
    Strided,
    TensorStorage,
    element_type,
)

_TYPES = (torch.float16, torch.bfloat16)
_PLAIN_SCALES = 1e-30, 1e30  # which may wait until the scores' maximum is taken
_SCHEMA = "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool shares)"


def _by_pytorch(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, shares: bool) -> Any:
    return scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=shares)


_operator = torch.library.custom_op(
    "rocroller::attention", _by_pytorch, mutates_args=(), schema=f"{_SCHEMA} -> Tensor"
)
_operator.register_fake(_by_pytorch)


def kept_whole(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Stands in for PyTorch's function, which tracing would replace by one of its own kernels."""
    tensors = [x for x in (query, key, value, attn_mask) if x is not None]
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    is_plain = not (dropout_p or needs_gradients or torch._C._are_functorch_transforms_active())
    if not is_plain or any(x.is_nested or x.dtype is torch.float64 for x in tensors):
        args = query, key, value, attn_mask, dropout_p, is_causal
        return scaled_dot_product_attention(*args, scale=scale, enable_gqa=enable_gqa)
    _guard_sizes(query, key, value)
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        tensors = [x.to(dtype) if x.is_floating_point() else x for x in tensors]
    return _operator(*[*tensors, None][:4], is_causal, scale, enable_gqa)


def _guard_sizes(q: Any, k: Any, v: Any) -> None:
    """A kernel is for one size of head. And sizes that agree must have one symbol to be seen so."""
    for x in (q, k, v):
        int(x.shape[-1])
    for first, second in ((q.shape[0], k.shape[0]), *zip(k.shape[:-1], v.shape, strict=False)):
        bool(first == second)


@rule("rocroller::attention", Locality.MEMORY)
def _attend(
    call: OperatorCall,
    q: LazyTensor,
    k: LazyTensor,
    v: LazyTensor,
    mask: LazyTensor | None,
    causal: bool,
    scale: float | None,
    shares: bool,
) -> None:
    _check(call, q, k, v)
    batch, heads, queries, depth = q.shape
    scale = depth**-0.5 if scale is None else scale
    if not (isinstance(scale, float) and _PLAIN_SCALES[0] < scale < _PLAIN_SCALES[1]):
        raise LeftToPyTorch(f"its scale is {scale}")
    keys, values = _without_repeats(call, k), _without_repeats(call, v)
    if keys.shape[1] != values.shape[1]:
        keys, values = call.storer.strided(k), call.storer.strided(v)
    masking = masking_of(call.storer, mask, causal, (batch, heads, queries, k.shape[2]))
    # The next product takes the heads of a query side by side.
    b, i, h, e = dense_strides((batch, queries, heads, v.shape[3]))
    out = TensorStorage(q.dtype, call.result.shape, (b, h, i, e)).whole
    builder = StepBuilder({})
    operands = {"q": call.storer.strided(q), "k": keys, "v": values, "out": out}
    axes = ("b h i d", "b kv j d", "b kv j e", "b h i e")
    fields: dict[str, Any] = {
        name: _tensor(builder, name, x, own.split())
        for (name, x), own in zip(operands.items(), axes, strict=True)
    }
    fields |= {"depths": (depth, v.shape[3]), "scale": node.scalar(builder.scalar(scale, f32))}
    command = Attention(**fields, **_masks(builder, masking))
    call.storer.launch(builder.finish(command, ["attention"]))
    call.result.stored = out


def _check(call: OperatorCall, q: LazyTensor, k: LazyTensor, v: LazyTensor) -> None:
    if q.dtype not in _TYPES:
        raise LeftToPyTorch(f"it has the type {q.dtype}")
    if {q.rank, k.rank, v.rank} != {4} or 0 in (*q.shape, *k.shape):
        raise LeftToPyTorch("its operands are empty, or do not have four dimensions")
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3]:
        raise LeftToPyTorch("its operands are broadcast")
    if q.shape[1] == 1 != k.shape[1]:
        raise LeftToPyTorch("its queries are broadcast over the heads")
    for depth in (q.shape[3], v.shape[3]):
        if not is_small(depth, MAX_DEPTH) or depth % DEPTH_STEP:
            raise LeftToPyTorch(f"its heads have the size {depth}")


def _without_repeats(call: OperatorCall, x: LazyTensor) -> Strided:
    """Models repeat each head of keys for the queries that share it."""
    call.storer.store_source(x)
    if found := call.storer.walk(x):
        (storage, index), dims = found
        if len(dims[1]) > 0 and dims[1][-1].stride(index) == 0:
            dims[1] = dims[1][:-1]
        if not any(loops[1:] for loops in dims):
            shape = tuple(loops[0].extent if loops else 1 for loops in dims)
            strides = tuple(loops[0].stride(index) if loops else 0 for loops in dims)
            return Strided(storage, shape, strides, index.offset)
    return call.storer.strided(x)


def _tensor(
    builder: StepBuilder, name: str, x: Strided, names: list[str], is_wide: bool = True
) -> Tensor:
    pairs = zip(x.shape, x.strides, strict=True)
    own = (Along(extent, 0 if extent == 1 else stride) for extent, stride in pairs)
    axes, dtype = dict(zip(names, own, strict=True)), element_type(x.storage.dtype)
    units = [axis for axis in names[-1:] if axis != "b"]
    return builder.tensor(name, x.storage, dtype, x.offset, axes, units, is_wide)


def _masks(builder: StepBuilder, masking: Masking) -> dict[str, Any]:
    """The fields of an Attention."""
    fields: dict[str, Any] = {"causal": masking.is_causal, "window": masking.window}
    if masking.shift:
        fields["shift"] = _tensor(builder, "shift", masking.shift, ["b"])
    if masking.array:
        element = _element_of(builder, masking.array)
        if masking.array.storage.dtype is torch.bool:
            fields["mask"] = element
        else:
            fields["score"] = node.apply("add", SCORE, node.convert(element, f32))
    return fields


def _element_of(builder: StepBuilder, array: Strided) -> Node:
    """Without the axes along which it does not change."""
    dims = [dim for dim in range(4) if array.shape[dim] != 1 and array.strides[dim] != 0]
    shape, strides = (tuple(each[dim] for dim in dims) for each in (array.shape, array.strides))
    names, own = ["bhij"[dim] for dim in dims], array._replace(shape=shape, strides=strides)
    tensor = _tensor(builder, "mask", own, names, is_wide=names[-2:] == ["i", "j"])
    return look_up(tensor, *map(position, names))
