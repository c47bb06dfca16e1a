"""Memory instructions: what each one moves, and the addresses that it names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rocroller.emulator.integers import ceil_div
from rocroller.emulator.isa import numerics, registers
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import DecodedOperand, Instruction, Operation, Unit, Unknown
from rocroller.emulator.isa.numerics import TYPES
from rocroller.emulator.isa.operands import reader
from rocroller.emulator.isa.registers import EXEC_BITS, Array, RegisterFile

Modifiers = dict[str, Any]
_M0 = DecodedOperand("s", registers.M0)
_ADD_THREAD_ID, _GFX9_FORMAT, _RDNA_FORMAT = 1 << 23, 0x78000, 0x7F000  # a descriptor's last word


class Places(NamedTuple):
    """Byte addresses as [wave, lane, piece]. Pieces that are not `live` are not accessed."""

    addresses: Array
    live: Array | None
    size: int  # of a piece
    doubt: tuple[str, Array] | None = None  # why the hardware may do otherwise, and where
    is_private: bool = False


class Atomic(NamedTuple):
    dtype: np.dtype[Any]
    combine: Callable[..., Array]  # from the old value and the operands, the new value


@dataclass(slots=True)
class Access:
    """What a memory instruction does. `locate` reads registers only, never memory."""

    space: str  # global, flat, private or lds
    kind: str  # load, store or atomic
    size: int  # bytes for each lane
    locate: Callable[[RegisterFile], Places]
    address_bits: int  # the registers that `locate` reads
    data: tuple[DecodedOperand, ...] = ()
    result: DecodedOperand | None = None
    is_signed: bool = False
    half: int | None = None  # the half of the register that a d16 form moves
    atomic: Atomic | None = None
    is_coherent: bool = False  # with other workgroups
    locate_in_lds: Callable[[RegisterFile], Places] | None = None  # where a load to LDS lands
    transposed_bits: int = 0


_WIDTHS = {
    **dict.fromkeys(["byte", "ubyte", "sbyte", "b8", "u8", "i8"], 1),
    **dict.fromkeys(["short", "ushort", "sshort", "b16", "u16", "i16"], 2),
    **{f"b{32 * count}": 4 * count for count in (1, 2, 3, 4, 8, 16)},
    **{f"dwordx{count}": 4 * count for count in (2, 3, 4, 8, 16)},
    "dword": 4,
}
_SIGNED = {"sbyte", "sshort", "i8", "i16"}
_COMBINATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "rsub": lambda old, new: new - old,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    **dict.fromkeys(["swap", "wrxchg", "storexchg"], lambda old, new: new),
    **dict.fromkeys(
        ["cmpswap", "cmpstore"], lambda old, new, test: np.where(old == test, new, old)
    ),
    "cmpst": lambda old, test, new: np.where(old == test, new, old),
}
_ATOMIC = re.compile(
    r"(pk_)?(?:([suf])(?=min|max))?([a-z]+)(?:_num)?(?:_rtn)?(?:_(x2|b?[a-z]\d+))?"
)
_CACHE_CONTROLS = ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "nv", "th", "scope")


def cache_controls(modifiers: Modifiers) -> set[str]:
    """Take the cache modifiers, as words such as `sc1` and `SCOPE_DEV`."""
    found = {name: modifiers.pop(name) for name in _CACHE_CONTROLS if name in modifiers}
    return {value if isinstance(value, str) else name for name, value in found.items()}


def _atomic(name: str) -> tuple[Atomic, int]:
    """An atomic's arithmetic and size, from its name in any chip's spelling."""
    found = _ATOMIC.fullmatch(name)
    if not found or found[3] not in _COMBINATIONS:
        raise Unknown("it")
    is_packed, sign, combination, suffix = found.groups()
    if suffix in (None, "x2"):
        suffix = {"s": "i", "f": "f"}.get(sign, "u") + ("64" if suffix else "32")
    dtype = TYPES[suffix]
    return Atomic(dtype, _COMBINATIONS[combination]), dtype.itemsize * (2 if is_packed else 1)


def _width(words: list[str]) -> dict[str, Any]:
    """The size, sign and half in the words of a name, such as `ubyte d16 hi`."""
    half = int("hi" in words) if "d16" in words else None
    rest = [word for word in words if word not in ("d16", "hi")]
    if len(rest) != 1 or rest[0] not in _WIDTHS:
        raise Unknown("it")
    return {"size": _WIDTHS[rest[0]], "is_signed": rest[0] in _SIGNED, "half": half}


def _lanes(r: RegisterFile, addresses: Array, size: int) -> Places:
    if addresses.shape != r.shape:
        addresses = np.broadcast_to(addresses, r.shape)
    return Places(addresses[..., None], None if r.active is None else r.active[..., None], size)


def _summed(
    parts: list[DecodedOperand], offset: int, is_signed: bool = False
) -> Callable[..., Array]:
    """Reads the sum of 64-bit bases, 32-bit offsets and an immediate."""
    narrow = "i32" if is_signed else "u32"
    readers = [reader(part, "i64" if part.count == 2 else narrow) for part in parts if part.file]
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
        places = _lanes(r, offset + (base + scalar_offset) // chip.lanes, size)
        return places._replace(is_private=True)
    if high[0, 0] >> 31:
        raise Unknown("a swizzled buffer in it")
    index = read_index(r) if read_index else 0
    start = base + scalar_offset + index * stride if read_index else base + scalar_offset
    places = _lanes(r, start + offset, size)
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
    piece = size if is_whole else min(size, 4)
    ends = np.arange(piece, size + 1, piece)
    on = np.ones((*r.shape, 1), bool) if places.live is None else places.live
    live = on & ((room - scalar_offset)[..., None] >= ends)
    doubt = None
    if scalar_offset.any() and (unsure := on & ~live & (room[..., None] >= ends)).any():
        reason = "only soffset takes it out of range, and sources differ on whether that counts"
        doubt = reason, unsure
    if (live[..., 0] == live[..., -1]).all():
        return Places(places.addresses, live[..., :1], size, doubt)
    return Places(places.addresses + (ends - piece), live, piece, doubt)


def _buffer_locator(
    operands: list[DecodedOperand],
    modifiers: Modifiers,
    chip: Chip,
    size: int,
    is_whole: bool,
    offset: int,
) -> Callable[[RegisterFile], Places]:
    *vector, resource, scalar_offset = operands
    rows = iter(range(vector[0].first, vector[0].first + 2)) if vector else iter(())
    index = _summed([DecodedOperand("v", next(rows))], 0) if modifiers.pop("idxen", False) else None
    lane_offset = [DecodedOperand("v", next(rows))] if modifiers.pop("offen", False) else []
    readers = index, _summed(lane_offset, offset), _summed([scalar_offset], 0)
    return partial(_locate_in_buffer, chip, resource.first, *readers, size, is_whole)


def _lds_target(chip: Chip, size: int, offset: int) -> Callable[[RegisterFile], Places]:
    """A load to LDS puts each lane's data at M0, the immediate offset and a slot for the lane."""
    slots = np.arange(chip.lanes) * (4 if size <= 4 else 16) + offset
    reach = 0xFFFF if chip.lds_bytes <= 0x10000 else 0x3FFFF
    return lambda r: _lanes(r, (r.s[registers.M0] & reach) + slots, max(size, 4))


def _vector_memory(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Access:
    family, kind, *words = instruction.name.split("_")
    if kind not in ("load", "store", "atomic"):
        raise Unknown("it")
    operands, controls = list(instruction.operands), cache_controls(modifiers)
    offset = modifiers.pop("offset", 0)
    to_lds = kind == "load" and (modifiers.pop("lds", False) or words[0] == "lds")
    if kind == "atomic":
        atomic, size = _atomic("_".join(words))
        fields: dict[str, Any] = {"atomic": atomic, "size": size}
        returns = bool(controls & {"glc", "sc0"}) or any("RETURN" in word for word in controls)
    else:
        fields = _width([word for word in words if word != "lds"])
        returns = kind == "load" and not to_lds
    size = fields["size"]
    if family == "buffer":
        moved = None if to_lds else operands.pop(0)
        fields["data"] = (moved,) if kind != "load" else ()
        fields["result"] = moved._replace(count=ceil_div(size, 4)) if moved and returns else None
        locate = _buffer_locator(operands, modifiers, chip, size, kind == "atomic", offset)
    else:
        fields["result"] = operands.pop(0) if returns else None
        fields["data"] = (operands.pop(1),) if kind != "load" else ()
        address = _summed(operands, offset, is_signed=family == "scratch")

        def locate(r: RegisterFile) -> Places:
            return _lanes(r, address(r), size)

    address_bits = EXEC_BITS
    for operand in [*operands, _M0] if to_lds else operands:
        address_bits |= operand.bits
    needs = chip.coherent_load if kind == "load" else chip.coherent_store
    return Access(
        {"scratch": "private", "flat": "flat"}.get(family, "global"),
        kind,
        locate=locate,
        address_bits=address_bits,
        is_coherent=kind == "atomic" or any(need <= controls for need in needs),
        locate_in_lds=_lds_target(chip, size, offset) if to_lds else None,
        **fields,
    )


def _scalar_memory(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Access:
    is_buffer = instruction.name.startswith("s_buffer")
    kind, *words = instruction.name.split("_")[2 if is_buffer else 1 :]
    moved, base, *offsets = instruction.operands
    controls = cache_controls(modifiers)
    fields: dict[str, Any] = {}
    if kind == "atomic":
        fields["atomic"], fields["size"] = _atomic("_".join(words))
    else:
        fields = _width(words)
    size = fields["size"]
    read_offset = _summed(offsets, modifiers.pop("offset", 0))
    read_base = reader(base._replace(count=2), "i64")

    def locate(r: RegisterFile) -> Places:
        offset, address = read_offset(r)[..., None], read_base(r)[..., None]
        piece, live, doubt = size, None, None
        if is_buffer:
            piece = min(size, 4)
            offset, address = offset + np.arange(0, size, piece), address & (1 << 48) - 1
            live = offset + piece <= r.s[base.first + 2, ..., None]
        address = address + offset
        if (stray := address & min(size, 4) - 1).any():
            doubt = "its address is not a multiple of 4, and the hardware drops the low bits", stray
        return Places(address - stray, live, piece, doubt)

    returns = kind == "load" or (kind == "atomic" and "glc" in controls)
    return Access(
        "global",
        kind,
        locate=locate,
        address_bits=base.bits | sum(offset.bits for offset in offsets),
        data=() if kind == "load" else (moved,),
        result=moved._replace(count=ceil_div(size, 4)) if returns else None,
        is_coherent=kind == "atomic" or bool(controls & {"glc", "SCOPE_DEV", "SCOPE_SYS"}),
        **fields,
    )


_DS_MOVE = re.compile(
    r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_(\w+?)(?:_tr_b(\d+))?"
)


def _lds(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Access:
    operands, offsets = list(instruction.operands), [modifiers.pop("offset", 0)]
    if found := _DS_MOVE.fullmatch(instruction.name):
        kind = "load" if found[1] in ("read", "load") else "store"
        fields: dict[str, Any] = _width(found[4].split("_"))
        fields["transposed_bits"] = int(found[5] or 0)
        if found[2]:
            step = fields["size"] * (64 if found[3] else 1)
            offsets = [modifiers.pop(name, 0) * step for name in ("offset0", "offset1")]
    else:
        kind, fields = "atomic", {}
        fields["atomic"], fields["size"] = _atomic(instruction.name.removeprefix("ds_"))
    result = operands.pop(0) if kind == "load" or "_rtn" in instruction.name else None
    address, *data = operands
    piece, row, immediates = fields["size"], address.first, np.array(offsets)
    fields["size"] *= len(offsets)

    def locate(r: RegisterFile) -> Places:
        addresses = r.v[row].view(np.int32)[..., None] + immediates
        if r.active is None:
            return Places(addresses, None, piece)
        return Places(addresses, np.broadcast_to(r.active[..., None], addresses.shape), piece)

    bits = address.bits | EXEC_BITS
    return Access(
        "lds", kind, locate=locate, address_bits=bits, data=tuple(data), result=result, **fields
    )


def transposed(data: Array, bits: int) -> Array:
    """What a transposing read makes of the bytes, [wave, lane, byte], that the lanes addressed.

    Each 16 lanes address a matrix of 16 columns, row by row, and each lane gets a column.
    """
    fields = data.view(np.uint16) if bits == 16 else numerics.split_fields(data, bits)
    columns = fields.reshape(-1, fields.shape[-1], 16).swapaxes(1, 2).reshape(fields.shape)
    columns = np.ascontiguousarray(columns)
    return columns.view(np.uint8) if bits == 16 else numerics.join_fields(columns, bits)


_UNITS = {"ds": (Unit.LDS, _lds), "s": (Unit.SCALAR_MEMORY, _scalar_memory)}  # by prefix


def build(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    prefix = instruction.name.partition("_")[0]
    unit, describe = _UNITS.get(prefix, (Unit.VECTOR_MEMORY, _vector_memory))
    access = describe(instruction, modifiers, chip)
    reads = access.address_bits
    for operand in access.data:
        reads |= operand.bits
    writes = access.result.bits if access.result else 0
    return Operation(
        instruction, unit, reads, writes, 0 if access.half is None else writes, access=access
    )
