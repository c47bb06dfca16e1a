"""Formats whose codes are stored as we multiply them: fp8, plain int8, MXFP4 and NVFP4."""

from __future__ import annotations

from typing import Any

from rocroller.api.checkpoints import blocks, repack
from rocroller.api.checkpoints.blocks import FLOAT_SCALES, INDEX_TYPES
from rocroller.api.checkpoints.config import Config
from rocroller.api.checkpoints.layer import Layer
from rocroller.api.quantizing.wrapping import scaled
from rocroller.api.scaled import Scaled
from rocroller.command import SCALE_BLOCK
from rocroller.dtypes import FP8_TYPES, DType, e8m0, fp4, fp8, i8, i32, u8
from rocroller.errors import Error
from rocroller.expr import ceil_div

EXPONENTS = (u8, e8m0)
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")  # all of which multiply
_NVFP4_BLOCK = 16


def fp8_layer(layer: Layer, config: Config) -> Scaled:
    """weight [N, K], and a scale for the matrix, for each row or for each block."""
    if layer.type_of("weight") in (i8, fp4) and layer.type_of(_scale_name(layer)) in EXPONENTS:
        return mxfp4_layer(layer, config)  # the experts of some of DeepSeek's fp8 models
    return from_bytes(layer, layer.take("weight", FP8_TYPES, rank=2), config)


def mxfp4_layer(layer: Layer, config: Config) -> Scaled:
    """blocks [N, K / 32, 16] or weight [N, K / 2], and an exponent for each 32 along K."""
    if "blocks" not in layer and "weight" in layer:
        packed = repack.as_bytes(layer.take("weight", (u8, i8, fp4), rank=2))
        return from_mx(packed, fp4, layer.take(_SCALE_NAMES, EXPONENTS, rank=2))
    packed = repack.as_bytes(layer.take("blocks", (u8, fp4), rank=3))
    blocks.check_shape("blocks", packed, (*packed.shape[:-1], fp4.bytes_for(SCALE_BLOCK)))
    packed = packed.reshape(*packed.shape[:-2], -1)
    return from_mx(packed, fp4, layer.take("scales", EXPONENTS, rank=2))


def nvfp4_layer(layer: Layer, config: Config) -> Scaled:
    """weight [N, K / 2], an E4M3 weight_scale for each 16 along K, and weight_scale_2 for all."""
    packed = layer.take("weight", (u8, fp4), rank=2)
    factor = layer.take("weight_scale_2", FLOAT_SCALES)
    return from_nvfp4(layer, packed, blocks.global_scale("weight_scale_2", factor, packed.shape))


def modelopt_layer(layer: Layer, config: Config) -> Scaled:
    if layer.type_of("weight") not in (u8, fp4):
        return from_bytes(layer, layer.take("weight", (*FP8_TYPES, i8), rank=2), config)
    is_nvfp4 = "weight_scale_2" in layer or layer.type_of("weight_scale") is fp8
    return (nvfp4_layer if is_nvfp4 else mxfp4_layer)(layer, config)


def quark_layer(layer: Layer, config: Config) -> Scaled:
    return (mxfp4_layer if layer.type_of("weight") in (u8, fp4) else fp8_layer)(layer, config)


def from_bytes(layer: Layer, codes: Any, config: Config) -> Scaled:
    """Of fp8 or int8 codes [..., N, K], with the layer's scales and any zeros and order."""
    shape, dtype, name = tuple(codes.shape), repack.type_of(codes), _scale_name(layer)
    types = FLOAT_SCALES if config.scales_divide else (*FLOAT_SCALES, *EXPONENTS)
    scales = blocks.with_both_axes(name, layer.take(_SCALE_NAMES, types), shape)
    if config.scales_divide:
        scales = 1 / repack.converted(scales)
    g_idx = layer.take_if_there("weight_g_idx", INDEX_TYPES)
    depth, order = blocks.column_order("weight_g_idx", g_idx, shape, scales.shape[-1], config)
    block = (1, depth) if depth else blocks.block_of(scales, shape, config)
    zeros = plain_zeros(layer, scales, shape, config)
    if zeros is not None and dtype is not i8:
        raise Error(f"{dtype} weights with zero points are not supported; the nearest is int8")
    if order is not None:
        codes = repack.viewed(repack.packed_rows(codes, 8, order), dtype)
        order = repack.converted(order, i32)
    # MX's matrix instructions read a row's scales together.
    if block[0] == 1 and repack.type_of(scales) not in EXPONENTS:
        scales = repack.rows_adjacent(scales)
        zeros = None if zeros is None else repack.rows_adjacent(zeros)
    return scaled(codes, scales, dtype, block=block, zeros=zeros, order=order)


def plain_zeros(layer: Layer, scales: Any, shape: tuple[int, ...], config: Config) -> Any:
    """Zero points that are not packed, unless they are all 0, as symmetric layers' may be."""
    name = "weight_zero_point"
    if name not in layer and not config.has_zeros:
        return None
    zeros = layer.take(name, (i8, *FLOAT_SCALES, *FP8_TYPES))
    is_lost = config.has_zeros and 0 in zeros.shape
    if not is_lost and not bool((repack.converted(zeros) != 0).any()):
        return None
    zeros = blocks.with_both_axes(name, zeros, shape)
    blocks.check_shape(name, zeros, scales.shape)
    return zeros


def from_mx(packed: Any, dtype: DType, exponents: Any) -> Scaled:
    k = packed.shape[-1] * 8 // dtype.bits
    blocks.check_shape("the scale", exponents, (*packed.shape[:-1], ceil_div(k, SCALE_BLOCK)))
    return scaled(packed, exponents, dtype)


def from_nvfp4(layer: Layer, packed: Any, factor: Any) -> Scaled:
    packed = repack.as_bytes(packed)
    scales = repack.viewed(layer.take("weight_scale", (fp8, u8), rank=2), fp8)
    groups = ceil_div(2 * packed.shape[-1], _NVFP4_BLOCK)
    blocks.check_shape("weight_scale", scales, (*packed.shape[:-1], groups))
    scales = repack.rows_adjacent(scales)
    return scaled(packed, scales, fp4, block=(1, _NVFP4_BLOCK), global_scale=factor)


def _scale_name(layer: Layer) -> str:
    return next((name for name in _SCALE_NAMES if name in layer), _SCALE_NAMES[0])
