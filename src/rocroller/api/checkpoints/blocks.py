"""Which weights share a scale: from the scales' shape, the config, and a column's group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rocroller.api.blocks import PER_TENSOR, Block
from rocroller.api.checkpoints import repack
from rocroller.api.checkpoints.config import Config
from rocroller.dtypes import bf16, f16, f32, i32, i64
from rocroller.errors import Error
from rocroller.expr import ceil_div

FLOAT_SCALES = (f32, f16, bf16)
INDEX_TYPES = (i32, i64)
_USUAL_BLOCK = (128, 128)
_LEAST_BLOCK = 16


def check_shape(name: str, array: Any, shape: Sequence[int]) -> None:
    if tuple(array.shape) != tuple(shape):
        raise Error(
            f"{name} has shape {tuple(array.shape)}, and the layer's other tensors need "
            f"{tuple(shape)}; check the format, and that they are of one layer"
        )


def with_both_axes(name: str, array: Any, shape: Sequence[int]) -> Any:
    """As [..., row blocks, blocks along K], also if there is one for each matrix or each row."""
    *batch, rows, _ = shape
    own = tuple(array.shape)
    if 0 in own:
        raise Error(f"{name} is empty; check that the layer is quantised")
    if math.prod(own) == 1:
        return array.reshape((1,) * len(shape))
    if own in (tuple(batch), (*batch, 1), (*batch, rows)):
        return array.reshape(*batch, -1, 1)
    if len(own) == len(shape) and own[:-2] == tuple(batch):
        return array
    if len(own) == 4 and not batch and own[1::2] == (1, 1):  # ModelOpt's blocks
        return array[:, 0, :, 0]
    raise Error(
        f"{name} has shape {own}, which does not suit weights of {tuple(shape)}; give one for the "
        "matrix, each row or each block, and load fused layers one at a time"
    )


def global_scale(name: str, array: Any, shape: Sequence[int]) -> Any:
    array = with_both_axes(name, array, shape)
    if tuple(array.shape[-2:]) != (1, 1):
        check_shape(name, array, (*shape[:-1], 1))
    return repack.converted(array, f32)


def block_of(scales: Any, shape: Sequence[int], config: Config) -> Block:
    """For scales [..., row blocks, blocks along K]."""
    (rows, k), (row_blocks, groups) = shape[-2:], scales.shape[-2:]
    if row_blocks == rows:
        return 1, group_size(k, groups, config)
    if row_blocks == groups == 1:
        return PER_TENSOR
    stated = list(zip(config.block_rows, config.block_depths, strict=False))
    for height, depth in stated or [_USUAL_BLOCK]:
        if _fits(rows, row_blocks, height) and _fits(k, groups, depth):
            return height, depth
    # Scales that are stored transposed would pass for those of oblong blocks.
    size = _block_size(rows, row_blocks, config.block_rows) or group_size(k, groups, config) or 0
    if stated or not (_fits(rows, row_blocks, size) and _fits(k, groups, size)):
        blocks = "the config's blocks" if stated else "square blocks"
        raise Error(
            f"{row_blocks} x {groups} scales do not suit {blocks} of {rows} x {k} weights; see "
            "whether either is transposed, and give the model's own quantization_config"
        )
    return size, size


def group_size(k: int, groups: int, config: Config, divides: bool = False) -> int | None:
    """None if one group has all of K. `divides` says that the format has no partial group."""
    exact = [k // groups] if divides and k % groups == 0 else []
    return _block_size(k, groups, config.block_depths or exact)


def _fits(extent: int, count: int, size: int) -> bool:
    return size > 0 and ceil_div(extent, size) == count


def _block_size(extent: int, count: int, stated: Sequence[int]) -> int | None:
    if count == 1:
        return None
    guesses = {2**power for power in range(extent.bit_length())}
    if extent % count == 0:
        guesses.add(extent // count)
    fitting = {size for size in stated or guesses if _fits(extent, count, size)}
    if stated and not fitting:
        raise Error(
            f"{count} scales along {extent} weights do not suit the config's blocks of {stated[0]}"
            "; check that the config is this model's"
        )
    usable = sorted(size for size in fitting if size % _LEAST_BLOCK == 0)
    if fitting and not usable:
        raise Error(
            f"a scale for each {min(fitting)} weights is not supported; the nearest is a multiple "
            f"of {_LEAST_BLOCK}"
        )
    if len(fitting) != 1:
        raise Error(
            f"the size of a block does not follow from {count} scales along {extent} weights; give "
            "a quantization_config that states it as the format"
        )
    return usable[0]


def column_order(
    name: str, groups_of: Any, shape: Sequence[int], groups: int, config: Config
) -> tuple[int | None, Any]:
    """From each column's group: a group's size, and the order that makes its columns adjacent.

    Either is None if there is nothing to tell.
    """
    k = shape[-1]
    # Those that do not reorder may leave it empty, or full of -1.
    if groups_of is None or bool((groups_of == -1).all()):
        if config.is_reordered and groups > 1:
            raise Error(f"the config says that the columns are reordered; pass the layer's {name}")
        return None, None
    check_shape(name, groups_of, (*shape[:-2], k) if groups_of.ndim > 1 else (k,))
    first = repack.converted(groups_of.reshape(-1, k)[0], i64)
    if not bool((groups_of == first).all()):
        raise Error(f"each expert has a {name} of its own; load the experts one at a time")
    columns = repack.counting(first, k)
    order = (first * k + columns).argsort()  # no two keys are equal, so any sort is stable
    size = int((first == 0).sum())
    if not size or ceil_div(k, size) != groups or not bool((first[order] == columns // size).all()):
        raise Error(
            f"{name} does not deal the columns to {groups} groups of one size; load the whole "
            "layer, not a shard of it along K"
        )
    return _block_size(k, groups, [size]), None if bool((order == columns).all()) else order
