"""gfx1250's tensor loads and stores, which move a whole tile between global memory and LDS.

A descriptor of up to four groups of SGPRs says what to move. Each wave has its own, and EXEC does
not count. A piece of the tile takes the place of a lane.
"""

from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.decode import DecodedOperand, Unknown
from rocroller.emulator.isa.registers import Array, RegisterFile

_GROUP_WORDS = (4, 8, 4, 4)
_SECOND, _THIRD, _FOURTH = 128, 384, 512  # the first bit of each later group
# The first bit of each dimension's field, the contiguous dimension first.
_EXTENTS = (_SECOND + 48, _SECOND + 80, _THIRD, _THIRD + 32, _FOURTH + 48)
_TILE = (_SECOND + 112, _SECOND + 128, _SECOND + 144, _THIRD + 112, _FOURTH + 80)
_STRIDES = (_SECOND + 160, _SECOND + 208, _THIRD + 64, _FOURTH)
_WIDEST_PIECE, _MOST_BYTES = 16, 1 << 19


class TileWalk(NamedTuple):
    """A tile in bytes. Each outer dimension has the offset of each index, or -1 outside."""

    row_bytes: int = 0
    bytes_inside: int = 0  # of a row
    outer: tuple[tuple[int, ...], ...] = ()
    pad_interval: int = _MOST_BYTES
    pad_bytes: int = 0


class TileCopy(NamedTuple):
    address: int
    lds_address: int
    walk: TileWalk


def _copy_of(descriptor: int, is_load: bool) -> TileCopy:
    def field(first: int, width: int = 1) -> int:
        return descriptor >> first & (1 << width) - 1

    tile, extents = [field(at, 16) for at in _TILE], [field(at, 32) for at in _EXTENTS]
    if not field(0, 2) or not tile[0]:
        return TileCopy(0, 0, TileWalk())
    if field(_SECOND + 18) or field(_SECOND + 19):
        raise Unknown("a descriptor that iterates, or arrives at an LDS barrier, in it")
    size = 1 << field(_SECOND + 16, 2)
    strides = [size * field(at, 48) for at in _STRIDES]
    indexes: list[range | list[int]]
    if field(31):  # a gather: the last two groups list the rows
        width = 32 if field(30) else 16
        indexes = [[field(_THIRD + width * n, width) for n in range(min(tile[1], 256 // width))]]
    else:
        rank = max(axis for axis, length in enumerate(tile) if length) + 1
        indexes = [range(length) for length in tile[1:rank]]
    if size * tile[0] * prod(map(len, indexes)) > _MOST_BYTES:
        raise Unknown("a tile that is larger than LDS in it")
    outer = tuple(
        tuple(index * stride if index < extent else -1 for index in each)
        for each, stride, extent in zip(indexes, strides, extents[1:], strict=False)
    )
    walk = TileWalk(size * tile[0], size * min(tile[0], extents[0]), outer)
    if is_load and field(_SECOND + 20):  # a store takes no notice of padding
        interval, amount = 8 << field(_SECOND + 22, 3), 4 * (field(_SECOND + 25, 7) + 1)
        walk = walk._replace(pad_interval=interval, pad_bytes=amount)
    return TileCopy(field(64, 57), field(32, 32), walk)


@lru_cache(maxsize=256)
def _pieces(walk: TileWalk, size: int) -> tuple[Array, Array]:
    """Each piece's offset in global memory, or -1 if it is outside the tensor, and in LDS."""
    offsets: Array = np.arange(0, walk.row_bytes, size)
    offsets[offsets >= walk.bytes_inside] = -1
    for dimension in walk.outer:
        starts = np.array(dimension, np.int64)[:, None]
        offsets = np.where((starts < 0) | (offsets < 0), -1, starts + offsets).ravel()
    dense = size * np.arange(len(offsets))
    return offsets, dense + dense // walk.pad_interval * walk.pad_bytes


def locate(
    groups: tuple[DecodedOperand, ...], is_load: bool, r: RegisterFile
) -> tuple[Places, Places]:
    """The pieces in global memory, and in LDS. A load gives zeros outside the tensor."""
    words, first = np.zeros((r.shape[0], sum(_GROUP_WORDS)), np.uint32), 0
    for group, count in zip(groups, _GROUP_WORDS, strict=False):
        if group.file:
            words[:, first : first + count] = r.s[group.first : group.first + count, :, 0].T
        first += count
    copies = [_copy_of(int.from_bytes(row.tobytes(), "little"), is_load) for row in words]
    lengths = (n for *_, walk in copies for n in (*walk[:2], walk.pad_interval))
    size = gcd(_WIDEST_PIECE, *lengths)
    pieces = [_pieces(copy.walk, size) for copy in copies]
    shape = len(copies), max(1, *(len(offsets) for offsets, _ in pieces)), 1
    in_global, in_lds = np.zeros((2, *shape), np.int64)
    is_inside, exists = np.zeros((2, *shape), bool)
    for wave, (copy, (offsets, lds_offsets)) in enumerate(zip(copies, pieces, strict=True)):
        own = wave, slice(len(offsets)), 0
        in_global[own], in_lds[own] = copy.address + offsets, copy.lds_address + lds_offsets
        is_inside[own], exists[own] = offsets >= 0, True
    filled = exists if is_load else is_inside
    return Places(in_global, is_inside, size), Places(in_lds, filled, size)
