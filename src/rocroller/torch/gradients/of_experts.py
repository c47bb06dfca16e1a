"""The backward pass of a layer of experts, whose arguments are its LayerArrays.

It sorts the (token, choice) pairs and computes the hidden values anew, so the forward pass stores
nothing for it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from rocroller.api.experts import grouped
from rocroller.api.experts.gating import gating_of
from rocroller.api.experts.operands import LayerArrays
from rocroller.dtypes import f32
from rocroller.torch.gradients.dequantizing import as_floats


def reads(needed: Sequence[bool], gating: str, arch: str | None) -> Sequence[bool]:
    return [True] * len(needed)


def gradients(
    given: torch.Tensor, args: Sequence[Any], needed: Sequence[bool], gating: str, arch: str | None
) -> list[torch.Tensor | None]:
    layer, wanted = LayerArrays(*args), LayerArrays(*needed)
    dtype, pairs = layer.x.dtype, _Pairs(layer.experts, layer.w_out.shape[0], arch)
    x, given = pairs.of_tokens(layer.x), pairs.of_tokens(given)
    shares = layer.weights.flatten()[pairs.order, None].float().where(pairs.is_chosen, 0)
    floats = functools.partial(as_floats, dtype=dtype, arch=arch)

    matrices = _halves(floats(layer.w_in), layer.w_up if layer.w_up is None else floats(layer.w_up))
    gate, up = (
        pairs.product(x, w.mT, bias)
        for w, bias in zip(matrices, _halves(layer.bias_in, layer.bias_up), strict=True)
    )
    hidden = gating_of(gating)(gate, up).to(dtype)
    by_hidden = pairs.product(given, floats(layer.w_out))  # for a weight of 1
    by_sums = [(by_hidden * shares * each).to(dtype) for each in gating_of(gating).slopes(gate, up)]

    found: dict[str, torch.Tensor] = {}
    if wanted.x:
        by_gate, by_up = map(pairs.product, by_sums, matrices)
        found["x"] = pairs.unsorted(by_gate + by_up).sum(-2)
    if wanted.weights:
        products = (by_hidden * hidden).sum(-1, keepdim=True)
        if layer.bias_out is not None:
            products += (given * pairs.of_experts(layer.bias_out).float()).sum(-1, keepdim=True)
        found["weights"] = pairs.unsorted(products.where(pairs.is_chosen, 0))[..., 0]
    if wanted.w_out or wanted.bias_out:
        by_results = (given * shares).to(dtype)
        if wanted.w_out:
            found["w_out"] = pairs.for_each_expert(by_results, hidden)
        if wanted.bias_out:
            found["bias_out"] = pairs.for_each_expert(by_results, None)
    for first, second, inputs in (("w_in", "w_up", x), ("bias_in", "bias_up", None)):
        if getattr(wanted, first) or getattr(wanted, second):
            both = pairs.for_each_expert(torch.cat(by_sums, -1), inputs)
            is_joined = getattr(layer, second) is None
            found |= zip((first, second), [both] if is_joined else both.chunk(2, 1), strict=False)
    return [found.get(name) for name in LayerArrays._fields]


def _halves(both: Any, up: Any) -> Sequence[Any]:
    return (both, up) if both is None or up is not None else both.chunk(2, 1)


class _Pairs:
    """The (token, choice) pairs in the order of their experts. Those with none come last."""

    def __init__(self, experts: torch.Tensor, count: int, arch: str | None) -> None:
        keys = experts.flatten().long()
        keys, self.order = keys.where((keys >= 0) & (keys < count), count).sort(stable=True)
        self.is_chosen = (keys < count)[:, None]
        each = torch.arange(count, device=keys.device)
        self._ends = torch.searchsorted(keys, each, right=True, out_int32=True)
        self._experts, self._shape, self._arch = keys.clamp(max=count - 1), experts.shape, arch

    def of_tokens(self, values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1, values.shape[-1])[self.order // self._shape[-1]]

    def of_experts(self, values: torch.Tensor) -> torch.Tensor:
        return values[self._experts]

    def unsorted(self, rows: torch.Tensor) -> torch.Tensor:
        """As [..., choices, width]."""
        result = torch.empty_like(rows).index_copy_(0, self.order, rows)
        return result.view(*self._shape, rows.shape[-1])

    def product(self, rows: torch.Tensor, matrices: torch.Tensor, bias: Any = None) -> torch.Tensor:
        return grouped.run((rows, matrices, self._ends, bias), (), f32, self._arch)

    def for_each_expert(self, rows: torch.Tensor, inputs: torch.Tensor | None) -> torch.Tensor:
        """The gradient of the matrices that took `inputs`, or else of biases.

        No kernel has groups along its sum, so the host waits for their ends.
        """
        groups = [slice(*ends) for ends in pairwise([0, *self._ends.tolist()])]
        if inputs is None:
            return torch.stack([rows[group].sum(0) for group in groups])
        result = rows.new_empty(len(groups), rows.shape[-1], inputs.shape[-1])
        for matrix, group in zip(result, groups, strict=True):
            torch.mm(rows[group].T, inputs[group], out=matrix)
        return result
