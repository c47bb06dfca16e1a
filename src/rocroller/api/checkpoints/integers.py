"""Integer codes packed in 32-bit words: AWQ and GPTQ."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from rocroller.api.blocks import Block
from rocroller.api.checkpoints import blocks, repack
from rocroller.api.checkpoints.blocks import FLOAT_SCALES, INDEX_TYPES
from rocroller.api.checkpoints.config import Config
from rocroller.api.checkpoints.layer import Layer
from rocroller.api.quantizing.wrapping import scaled
from rocroller.api.scaled import Scaled
from rocroller.dtypes import i4, i8, i32, u4, u8
from rocroller.errors import Error
from rocroller.expr import ceil_div

_WORD = 32
_SIGNED, _UNSIGNED = {4: i4, 8: i8}, {4: u4, 8: u8}
_AWQ_ROWS = (0, 2, 4, 6, 1, 3, 5, 7)  # of eight, the one in each nibble of a word
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_UNKNOWN_WRITER = (
    "a GPTQ zero point of 0 has wrapped around, and GPTQModel stores its neighbour otherwise than "
    "AutoGPTQ, whose reading is taken; if GPTQModel wrote it, give the model's quantization_config"
)


def awq_layer(layer: Layer, config: Config) -> Scaled:
    """qweight [K, N / 8], qzeros [groups, N / 8] and scales [groups, N]."""
    words, zero_words, scales = _packed_parts(layer)
    (*batch, k, width), (groups, n) = words.shape, scales.shape[-2:]
    if n != 8 * width or k % 2:
        raise Error(
            f"qweight {tuple(words.shape)} and scales {tuple(scales.shape)} are not in AWQ's 4-bit "
            "GEMM packing; GEMV's and Marlin's are not supported, and GPTQ's is 'gptq'"
        )
    _check_stated_bits(4, config)
    blocks.check_shape("scales", scales, (*batch, groups, n))
    blocks.check_shape("qzeros", zero_words, (*batch, groups, width))
    depth = blocks.group_size(k, groups, config, divides=True)

    fields, zeros = repack.unpacked(zero_words, 4), repack.empty(words, scales.shape, u8)
    for nibble, row in enumerate(_AWQ_ROWS):
        zeros[..., row::8] = fields[..., nibble::8]
    is_symmetric = _is_symmetric(zeros, 4)

    source, data = repack.as_bytes(words), repack.empty(words, (*batch, n, k // 2), u8)
    for nibble, row in enumerate(_AWQ_ROWS):
        codes = source[..., nibble // 2 :: 4] >> nibble % 2 * 4 & 15
        pairs = (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).swapaxes(-1, -2)
        data[..., row::8, :] = repack.centred(pairs, 4) if is_symmetric else pairs
    return scaled(
        data,
        repack.rows_adjacent(scales.swapaxes(-1, -2)),
        i4 if is_symmetric else u4,
        block=(1, depth),
        zeros=None if is_symmetric else zeros.swapaxes(-1, -2),
    )


def gptq_layer(layer: Layer, config: Config) -> Scaled:
    """qweight [K * bits / 32, N], qzeros [groups, N * bits / 32], scales [groups, N], g_idx [K]."""
    words, zero_words, scales = _packed_parts(layer)
    (*batch, height, n), groups = words.shape, scales.shape[-2]
    if scales.shape[-1] != n:
        raise Error(
            f"qweight {tuple(words.shape)} and scales {tuple(scales.shape)} are not in GPTQ's "
            "packing; Marlin's is not supported, and AWQ's is 'awq'"
        )
    bits = bits_of(n, zero_words.shape[-1], config)
    blocks.check_shape("scales", scales, (*batch, groups, n))
    blocks.check_shape("qzeros", zero_words, (*batch, groups, zero_words.shape[-1]))
    shape = (*batch, n, height * _WORD // bits)
    g_idx = layer.take_if_there("g_idx", INDEX_TYPES)
    depth, order = blocks.column_order("g_idx", g_idx, shape, groups, config)
    block = 1, depth or blocks.group_size(shape[-1], groups, config)
    is_v1 = config.format == "gptq"
    zeros = _v1_zeros(zero_words, bits, n, config) if is_v1 else repack.unpacked(zero_words, bits)
    words, scales, zeros = (x.swapaxes(-1, -2) for x in (words, scales, zeros[..., :n]))
    return from_unsigned(words, bits, shape, scales, block, zeros, order)


def from_unsigned(
    words: Any,
    bits: int,
    shape: Sequence[int],
    scales: Any,
    block: Block,
    zeros: Any,
    order: Any,
) -> Scaled:
    """Of words [..., N, K * bits / 32]. With no `zeros`, the middle code stands for 0."""
    if order is not None and shape[-1] * bits % 8:
        raise Error("4-bit weights with an odd K cannot be reordered; pad K to an even number")
    is_symmetric = zeros is None or _is_symmetric(zeros, bits)
    data = repack.packed_rows(words, bits, order, centre=is_symmetric)
    dtype = (_SIGNED if is_symmetric else _UNSIGNED)[bits]
    data = data[..., : dtype.bytes_for(shape[-1])]
    return scaled(
        repack.viewed(data, i8) if dtype is i8 else data,
        repack.rows_adjacent(scales),
        dtype,
        shape,
        block=block,
        zeros=None if is_symmetric else repack.rows_adjacent(zeros),
        order=None if order is None else repack.converted(order, i32),
    )


def bits_of(count: int, words: int, config: Config) -> int:
    """The width of a code, if `count` of them fill so many words."""
    widths = (*config.bits, *_SIGNED, *range(1, 9))
    bits = next((bits for bits in widths if ceil_div(count * bits, _WORD) == words), None)
    if bits is None:
        raise Error(f"{words} words cannot hold {count} codes; check the format and the shapes")
    check_width(bits, config)
    _check_stated_bits(bits, config)
    return bits


def check_width(bits: int, config: Config) -> None:
    if bits not in _SIGNED:
        nearest = min(_SIGNED, key=lambda width: abs(width - bits))
        raise Error(
            f"{bits}-bit weights are not supported; the nearest is '{config.format}' with "
            f"{nearest} bits"
        )


def _check_stated_bits(bits: int, config: Config) -> None:
    if config.bits and bits not in config.bits:
        check_width(config.bits[0], config)
        raise Error(
            f"the tensors hold {bits}-bit codes, and the config says {config.bits[0]}; check that "
            "it is this model's"
        )


def _packed_parts(layer: Layer) -> tuple[Any, Any, Any]:
    words, zero_words = (layer.take(name, [i32], rank=2) for name in ("qweight", "qzeros"))
    return words, zero_words, layer.take("scales", FLOAT_SCALES, rank=2)


def _is_symmetric(zeros: Any, bits: int) -> bool:
    return bool((zeros == 2 ** (bits - 1)).all())


def _v1_zeros(words: Any, bits: int, count: int, config: Config) -> Any:
    """Each is stored less one, so 0 wraps around.

    GPTQModel subtracts from a whole word, and there a 0 borrows from the next field as well.
    """
    with_carries = repack.unpacked(words + _ONE_IN_EACH_FIELD[bits], bits)
    if config.by_gptqmodel:
        return with_carries
    zeros = (repack.unpacked(words, bits) + 1) & (2**bits - 1)
    if not bool((zeros == with_carries)[..., :count].all()):
        warnings.warn(_UNKNOWN_WRITER, stacklevel=6)
    return zeros
