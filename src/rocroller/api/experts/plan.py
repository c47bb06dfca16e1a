"""The launches of a layer of experts, for arguments of one layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rocroller.api import quantize
from rocroller.api.defaults import choose_target
from rocroller.api.dispatch import Dispatcher
from rocroller.api.experts import activations, operands, steps
from rocroller.api.experts.activations import Activation
from rocroller.api.experts.operands import LayerArrays
from rocroller.api.scaled import Scaled
from rocroller.api.sequence import KernelCall, KernelSequence
from rocroller.api.specs import is_array
from rocroller.dtypes import DType, f32
from rocroller.expr import ceil_div
from rocroller.kernels.sorting import chunk_count
from rocroller.runtime import View
from rocroller.target import Target

# On AMD's chips, an array whose rows are gathered must fit one buffer of 4 GiB.
_MOST_GATHERED_BYTES = 2**32 - 2**24


class LayerPlan(NamedTuple):
    """Attributes:
    kernels: They take the LayerArrays, and then the numbers that the activation reads.
    parts: In how many runs of tokens the layer must be computed. `kernels` are for one.
    """

    kernels: KernelSequence
    parts: int
    expert_count: int
    is_on_host: bool


def plan_for(
    given: LayerArrays, outs: Sequence[Any], activation: Activation, arch: str | None
) -> LayerPlan:
    """Checks the arguments. Nothing is compiled yet."""
    views, gpu = operands.checked(given, outs)
    types = [views[name].dtype for name in operands.MATRICES if name in views]
    target, count = choose_target(types, arch, gpu), len(activations.numbers_of(activation))
    numbers = [f"number {index}" for index in range(count)]
    launches = [*_sort(views, target), *_products(given, views, activation, numbers, target)]
    shapes = {"slots": views["experts"].shape}
    launches.append(
        KernelCall(steps.weighted_sum(target.arch), ("y", "slots", "weights"), (), shapes)
    )
    kernels = KernelSequence([*LayerArrays._fields, *numbers], launches)
    return LayerPlan(kernels, _part_count(views), views["w_out"].shape[0], gpu is None)


def _sort(views: Mapping[str, View], target: Target) -> Iterator[KernelCall]:
    shape, reads = views["experts"].shape, ["experts"]
    flat, sizes = {"experts": (math.prod(shape),)}, (views["w_out"].shape[0], shape[-1])
    if chunk_count(math.prod(shape)) > 1:
        yield KernelCall(
            steps.sorting(*sizes, target.arch, only_counts=True), reads, ["counts"], flat
        )
        reads = [*reads, "counts"]
    yield KernelCall(steps.sorting(*sizes, target.arch), reads, ("ends", "slots", "sources"), flat)


def _products(
    given: LayerArrays,
    views: Mapping[str, View],
    activation: Activation,
    numbers: Sequence[str],
    target: Target,
) -> Iterator[KernelCall]:
    x, rows, arch = views["x"], "x", target.arch
    flat = {"x": (math.prod(x.shape[:-1]), x.shape[-1])}
    if codes := _codes_for([given.w_in, given.w_in if given.w_up is None else given.w_up], target):
        rows = "codes"
        yield KernelCall(_quantizer(codes, arch), ["x"], [rows], flat)
    reads = (rows, *activations.OPERANDS[1:], *numbers)
    hidden = _codes_for([given.w_out], target)
    if hidden and not (codes and _has_room_to_quantize(target)):
        yield KernelCall(steps.first_product(activation, f32, arch), reads, ["exact"], flat)
        yield KernelCall(_quantizer(hidden, arch), ["exact"], ["hidden"])
    else:
        first = steps.first_product(activation, hidden or x.dtype, arch)
        yield KernelCall(first, reads, ["hidden"], flat)
    yield KernelCall(
        steps.second_product(x.dtype, arch), ("hidden", "w_out", "ends", "bias_out"), ["y"]
    )


def _quantizer(codes: DType, arch: str) -> Dispatcher:
    return quantize.dispatcher(codes.name, steps.QUANTIZED_BLOCK, arch)


def _has_room_to_quantize(target: Target) -> bool:
    """Whether a wave can hold a whole block of gate and of up. RDNA's have too few registers."""
    return not (target.is_amd and target.wave_size == 32)


def _part_count(views: Mapping[str, View]) -> int:
    """x and the pairs' results are gathered from. An x that is copied first has no gaps."""
    x, choices = views["x"], views["experts"].shape[-1]
    results = x.dtype.bytes_for(math.prod(x.shape) * choices)
    largest = max(results, x.span if x.strides[-1] == 1 else 0)
    return min(ceil_div(largest, _MOST_GATHERED_BYTES), math.prod(x.shape[:-1]))


def _codes_for(matrices: Sequence[Any], target: Target) -> DType | None:
    """The chip's E4M3, if the activations that meet these weights are quantised."""
    depth = steps.QUANTIZED_BLOCK[1]
    for w in matrices:
        has_blocks = isinstance(w, Scaled) and is_array(w.scales) and w.order is None
        if not has_blocks or w.dtype not in target.fp8_types or (w.block[1] or 1) % depth:
            return None
    return max(target.fp8_types, key=lambda dtype: dtype.mantissa)
