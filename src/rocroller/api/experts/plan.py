"""The launches of a layer of experts, for arguments of one layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rocroller.api import quantize, tables
from rocroller.api.defaults import choose_target
from rocroller.api.experts import activations, operands, steps
from rocroller.api.experts.operands import Operands
from rocroller.api.scaled import Scaled
from rocroller.api.specs import is_array, view_of
from rocroller.command.sorting import chunk_count
from rocroller.dtypes import DType
from rocroller.runtime import arrays
from rocroller.target import Target


class Plan:
    """Making one checks the arguments."""

    def __init__(
        self,
        given: Operands,
        outs: Sequence[Any],
        activation: activations.Activation,
        arch: str | None,
    ) -> None:
        views, self._gpu = operands.checked(given, outs)
        types = [views[name].dtype for name in views if name.startswith("w_")]
        target = choose_target(types, arch, self._gpu)
        x, arch = views["x"], target.arch
        self._experts, self._choices = views["w_out"].shape[0], views["experts"].shape[-1]
        self._shape, self._tokens = views["experts"].shape, math.prod(x.shape[:-1])
        self._hidden = x.shape[-1]
        matrices = [given.w_in] if given.w_up is None else [given.w_in, given.w_up]
        x_codes, hidden_codes = _codes_for(matrices, target), _codes_for([given.w_out], target)
        self._quantize = x_codes and quantize.dispatcher(x_codes.name, steps.QUANTIZED_BLOCK, arch)
        self._count = steps.sorting(self._experts, self._choices, True, arch)
        self._sort = steps.sorting(self._experts, self._choices, False, arch)
        self._first = steps.first_product(activation, hidden_codes or x.dtype, arch)
        self._second = steps.second_product(x.dtype, arch)
        self._sum = steps.weighted_sum(arch)

    def run(
        self, given: Operands, read: tuple[Any, ...], outs: tuple[Any, ...], stream: Any
    ) -> Any:
        """`read` are the numbers of the activation. Only host arrays come with a stream."""
        if not self._gpu:
            tables.check_experts(view_of(given.experts), self._experts)
        pairs = self._tokens * self._choices
        x, keys = (
            _reshaped(given.x, (self._tokens, self._hidden)),
            _reshaped(given.experts, (pairs,)),
        )
        counts = (self._count.run((keys,), (), stream),) if chunk_count(pairs) > 1 else ()
        ends, slots, sources = self._sort.run((keys, *counts), (), stream)
        if self._quantize:
            x = self._quantize.run((x,), (), stream)
        matrices = given.w_in, given.w_up, given.bias_in, given.bias_up
        hidden = self._first.run((x, sources, ends, *matrices, *read), (), stream)
        y = self._second.run((hidden, given.w_out, ends, given.bias_out), (), stream)
        return self._sum.run((y, _reshaped(slots, self._shape), given.weights), outs, stream)


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    library = arrays.library(array)
    assert library
    return array if array.shape == shape else library.reshaped(array, shape)


def _codes_for(matrices: Sequence[Any], target: Target) -> DType | None:
    """The chip's E4M3, if the activations that meet these weights are quantised."""
    depth = steps.QUANTIZED_BLOCK[1]
    for w in matrices:
        is_plain = isinstance(w, Scaled) and is_array(w.scales) and w.order is None
        if not is_plain or w.dtype not in target.fp8_types or (w.block[1] or 1) % depth:
            return None
    return max(target.fp8_types, key=lambda dtype: dtype.mantissa)
