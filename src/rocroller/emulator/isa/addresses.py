"""The addresses that a memory instruction names: sums of registers, and buffer descriptors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa import registers
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import DecodedOperand, Modifiers, Unknown
from rocroller.emulator.isa.operands import reader, then
from rocroller.emulator.isa.registers import Array, RegisterFile

_ADD_THREAD_ID, _GFX9_FORMAT, _RDNA_FORMAT = 1 << 23, 0x78000, 0x7F000  # a descriptor's last word
_MASK_REACH = 1 << 24  # that of an immediate offset
_STRIDE_SCALES = np.array([1, 4, 8, 32])


class Places(NamedTuple):
    """Byte addresses as [wave, lane, piece]. Pieces that are not `live` are not accessed."""

    addresses: Array
    live: Array | None
    size: int  # of a piece
    doubt: tuple[str, Array] | None = None  # why the hardware may do otherwise, and where
    is_private: bool = False


def of_lanes(r: RegisterFile, addresses: Array, size: int) -> Places:
    if addresses.shape != r.shape:
        addresses = np.broadcast_to(addresses, r.shape)
    return Places(addresses[..., None], None if r.active is None else r.active[..., None], size)


def unmasked(places: Places) -> Places:
    """gfx1250 drops an access past its LDS, and compilers mask a lane by an address near 2^31."""
    is_on = abs((places.addresses & 0xFFFFFFFF) - (1 << 31)) > _MASK_REACH
    if is_on.all():
        return places
    return places._replace(live=is_on if places.live is None else is_on & places.live)


def summed(
    parts: list[DecodedOperand], offset: int, is_signed: bool = False, scale: int = 1
) -> Callable[..., Array]:
    """Reads the sum of 64-bit bases, 32-bit offsets and an immediate. `scale` is the first's."""
    narrow = "i32" if is_signed else "u32"
    readers = [reader(part, "i64" if part.count == 2 else narrow) for part in parts if part.file]
    if scale > 1:
        readers[0] = then(readers[0], lambda index: index.astype(np.int64) * scale)
    start = np.full((1, 1), offset + sum(part.value for part in parts), np.int64)
    return lambda r: sum((read(r) for read in readers), start)


def _locate_in_buffer(
    chip: Chip,
    resource: int,
    read_index: Callable[..., Array] | None,
    read_offset: Callable[..., Array],
    read_scalar_offset: Callable[..., Array],
    size: int,
    is_whole: bool,
    r: RegisterFile,
) -> Places:
    """Apply a buffer descriptor and its range check, which takes each dword by itself."""
    low, high, records, flags = r.s[resource : resource + 4].astype(np.int64)
    offset, scalar_offset = read_offset(r) & 0xFFFFFFFF, read_scalar_offset(r)
    base = low | (high & 0xFFFF) << 32
    stride, kind = high >> 16 & 0x3FFF, int(flags[0, 0])
    if kind & _ADD_THREAD_ID:  # the compiler's private memory
        places = of_lanes(r, offset + (base + scalar_offset) // chip.lanes, size)
        return places._replace(is_private=True)
    if high[0, 0] >> 31:
        raise Unknown("a swizzled buffer in it")
    index = read_index(r) if read_index else 0
    start = base + scalar_offset + index * stride if read_index else base + scalar_offset
    places = of_lanes(r, start + offset, size)
    if not kind & (_GFX9_FORMAT if chip.generation == 9 else _RDNA_FORMAT) and records.any():
        reason = "its descriptor has no data format, so the hardware treats the buffer as unbound"
        return places._replace(doubt=(reason, records != 0))

    is_structured = read_index is not None and stride.any()
    check = (1 if is_structured else 3) if chip.generation == 9 else kind >> 28 & 3
    if check == 3:
        room = records - offset
        if (room - scalar_offset).min() >= size:
            return places
    else:
        is_inside = records > (0 if check == 2 else index)
        room = np.where(is_inside, stride - offset if check == 0 else size, 0)
        scalar_offset = np.zeros_like(records)
    return _within(places, room, scalar_offset, is_whole)


def _within(places: Places, room: Array, scalar_offset: Array, is_whole: bool) -> Places:
    """The part of each lane's bytes that fits its `room`, of which `scalar_offset` takes some."""
    size = places.size
    piece = size if is_whole else min(size, 4)
    ends = np.arange(piece, size + 1, piece)
    on = np.ones(places.addresses.shape, bool) if places.live is None else places.live
    live = on & ((room - scalar_offset)[..., None] >= ends)
    doubt = None
    if scalar_offset.any() and (unsure := on & ~live & (room[..., None] >= ends)).any():
        reason = "only soffset takes it out of range, and sources differ on whether that counts"
        doubt = reason, unsure
    if (live[..., 0] == live[..., -1]).all():
        return Places(places.addresses, live[..., :1], size, doubt)
    return Places(places.addresses + (ends - piece), live, piece, doubt)


def base_and_records(chip: Chip, words: Array) -> tuple[Array, Array]:
    """Of a buffer descriptor. gfx1250's has 57 bits of the one and 45 of the other."""
    low, high, records, flags = words.astype(np.int64)
    if chip.is_gfx125x:
        return low | (high & 0x1FFFFFF) << 32, high >> 25 | records << 7 | (flags & 63) << 39
    return low | (high & 0xFFFF) << 32, records


def _locate_in_wide_buffer(
    chip: Chip,
    resource: int,
    read_index: Callable[..., Array] | None,
    read_offset: Callable[..., Array],
    read_scalar_offset: Callable[..., Array],
    size: int,
    is_whole: bool,
    r: RegisterFile,
) -> Places:
    """The same on gfx1250, whose descriptor has no format and whose check counts every offset."""
    base, records = base_and_records(chip, r.s[resource : resource + 4])
    flags = r.s[resource + 3].astype(np.int64)
    if (flags & 1 << 28).any():
        raise Unknown("a swizzled buffer in it")
    in_record = read_offset(r) + read_scalar_offset(r)
    stride = (flags >> 12 & 0x3FFF) * _STRIDE_SCALES[flags >> 26 & 3]
    offset = in_record + read_index(r) * stride if read_index else in_record
    places, room = of_lanes(r, base + offset, size), records - offset
    if (has_no_type := flags >> 30 != 0).any():
        reason = "its descriptor's type is not 0, so the hardware ignores the access"
        return places._replace(doubt=(reason, has_no_type))
    if (checks_record := (flags >> 29 != 0) & (stride != 0)).any():
        room = np.where(checks_record, np.minimum(room, stride - in_record), room)
    return places if room.min() >= size else _within(places, room, np.zeros_like(base), is_whole)


def buffer_locator(
    operands: list[DecodedOperand],
    modifiers: Modifiers,
    chip: Chip,
    size: int,
    is_whole: bool,
    offset: int,
) -> Callable[[RegisterFile], Places]:
    *vector, resource, scalar_offset = operands
    rows = iter(range(vector[0].first, vector[0].first + 2)) if vector else iter(())
    index = summed([DecodedOperand("v", next(rows))], 0) if modifiers.pop("idxen", False) else None
    lane_offset = [DecodedOperand("v", next(rows))] if modifiers.pop("offen", False) else []
    readers = index, summed(lane_offset, offset), summed([scalar_offset], 0)
    locate = _locate_in_wide_buffer if chip.is_gfx125x else _locate_in_buffer
    return partial(locate, chip, resource.first, *readers, size, is_whole)


def lds_target(chip: Chip, size: int, offset: int) -> Callable[[RegisterFile], Places]:
    """A load to LDS puts each lane's data at M0, the immediate offset and a slot for the lane."""
    slots = np.arange(chip.lanes) * (4 if size <= 4 else 16) + offset
    reach = 0xFFFF if chip.lds_bytes <= 0x10000 else 0x3FFFF
    return lambda r: of_lanes(r, (r.s[registers.M0] & reach) + slots, max(size, 4))
