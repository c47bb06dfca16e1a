"""compressed-tensors' formats. A layer's own tensors tell which it has, since a model may mix."""

from __future__ import annotations

from typing import Any

from rocroller.api.checkpoints import blocks, floats, integers, repack
from rocroller.api.checkpoints.blocks import FLOAT_SCALES, INDEX_TYPES
from rocroller.api.checkpoints.config import Config
from rocroller.api.checkpoints.layer import Layer
from rocroller.api.scaled import Scaled
from rocroller.command import SCALE_BLOCK
from rocroller.dtypes import FP8_TYPES, fp4, fp6, fp8, i8, i32, u8
from rocroller.errors import Error
from rocroller.expr import ceil_div


def any_layer(layer: Layer, config: Config) -> Scaled:
    stated_shape = layer.take_if_there("weight_shape", INDEX_TYPES, rank=1)
    if "weight_packed" not in layer and "weight" in layer:
        return floats.from_bytes(layer, layer.take("weight", (*FP8_TYPES, i8), rank=2), config)
    packed = layer.take("weight_packed", (i32, u8, fp4), rank=2)
    if repack.type_of(packed) is i32:
        return _integers(layer, packed, stated_shape, config)
    if "weight_global_scale" in layer or layer.type_of("weight_scale") is fp8:
        divisor = layer.take("weight_global_scale", FLOAT_SCALES)
        factor = 1 / blocks.global_scale("weight_global_scale", divisor, packed.shape)
        return floats.from_nvfp4(layer, packed, factor)
    exponents = layer.take("weight_scale", floats.EXPONENTS, rank=2)
    is_fp6 = packed.shape[-1] == fp6.bytes_for(SCALE_BLOCK * exponents.shape[-1])
    return floats.from_mx(repack.as_bytes(packed), fp6 if is_fp6 else fp4, exponents)


def _integers(layer: Layer, words: Any, stated_shape: Any, config: Config) -> Scaled:
    """Words [N, K * bits / 32]. Codes and packed zeros are stored plus half of their range."""
    k = _depth(words, stated_shape, config)
    bits, shape = integers.bits_of(k, words.shape[-1], config), (*words.shape[:-1], k)
    scales = blocks.with_both_axes("weight_scale", layer.take("weight_scale", FLOAT_SCALES), shape)
    g_idx = layer.take_if_there("weight_g_idx", INDEX_TYPES)
    depth, order = blocks.column_order("weight_g_idx", g_idx, shape, scales.shape[-1], config)
    block = (1, depth) if depth else blocks.block_of(scales, shape, config)
    if layer.type_of("weight_zero_point") is i32:
        zeros = _unpacked_zeros(layer.take("weight_zero_point", [i32], rank=2), bits, scales)
    elif (zeros := floats.plain_zeros(layer, scales, shape, config)) is not None:
        signed = layer.type_of("weight_zero_point") is i8
        half = 2 ** (bits - 1)
        zeros = repack.viewed(zeros, u8) + half if signed else repack.converted(zeros) + half
    return integers.from_unsigned(words, bits, shape, scales, block, zeros, order)


def _depth(words: Any, stated_shape: Any, config: Config) -> int:
    if stated_shape is None:
        if len(set(config.bits)) != 1:
            raise Error("weight_packed does not tell its bits; pass weight_shape, or the config")
        integers.check_width(config.bits[0], config)
        return words.shape[-1] * 32 // config.bits[0]
    extents = stated_shape.reshape(-1).tolist()  # stacked experts have one each
    if extents[-2:-1] != [words.shape[-2]]:
        raise Error(
            f"weight_shape is {extents[-2:]}, and weight_packed has {words.shape[-2]} rows; for a "
            "shard or a fused layer, give its own shape"
        )
    return extents[-1]


def _unpacked_zeros(words: Any, bits: int, scales: Any) -> Any:
    """These are packed along N."""
    *batch, rows, groups = scales.shape
    blocks.check_shape("weight_zero_point", words, (*batch, ceil_div(rows * bits, 32), groups))
    return repack.unpacked(words.swapaxes(-1, -2), bits)[..., :rows].swapaxes(-1, -2)
