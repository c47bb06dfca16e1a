"""Memory instructions: what each one moves, and the addresses that it names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rocroller.emulator.integers import ceil_div
from rocroller.emulator.isa import registers, tensors
from rocroller.emulator.isa.addresses import (
    Places,
    base_and_records,
    buffer_locator,
    lds_target,
    of_lanes,
    summed,
    unmasked,
)
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import (
    DecodedOperand,
    Instruction,
    Modifiers,
    Operation,
    Unit,
    Unknown,
    bits_of,
)
from rocroller.emulator.isa.numerics import TYPES
from rocroller.emulator.isa.operands import reader
from rocroller.emulator.isa.registers import EXEC_BITS, Array, RegisterFile
from rocroller.emulator.isa.transposes import TRANSPOSING, Transposition

_M0 = DecodedOperand("s", registers.M0)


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
    locate_in_lds: Callable[[RegisterFile], Places] | None = None  # the other end of a copy
    transposition: Transposition | None = None
    queue: str = ""  # of a copy that has a counter of its own: async load, async store or tensor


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


def _transposing(name: str) -> dict[str, Any]:
    size, transposition = TRANSPOSING[name]
    return {"size": size, "transposition": transposition}


def _address(
    operands: list[DecodedOperand], offset: int, size: int, modifiers: Modifiers, is_signed: bool
) -> Callable[..., Array]:
    """With `scale_offset`, the first register counts whole accesses."""
    return summed(operands, offset, is_signed, size if modifiers.pop("scale_offset", 0) else 1)


def _is_coherent(kind: str, controls: set[str], chip: Chip) -> bool:
    needs = chip.coherent_load if kind == "load" else chip.coherent_store
    return kind == "atomic" or any(need <= controls for need in needs)


def _async_copy(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Access:
    """Each lane names a place in global memory and one in LDS. The immediate moves both."""
    _, kind, *_, width = instruction.name.split("_")
    operands, size, offset = list(instruction.operands), _WIDTHS[width], modifiers.pop("offset", 0)
    in_lds = operands.pop(0 if kind == "load" else 1)
    read_global, read_lds = _address(operands, offset, size, modifiers, True), reader(in_lds)

    def locate_in_lds(r: RegisterFile) -> Places:
        return unmasked(of_lanes(r, (read_lds(r).astype(np.int64) + offset) & 0xFFFFFFFF, size))

    def locate(r: RegisterFile) -> Places:
        return of_lanes(r, read_global(r), size)._replace(live=locate_in_lds(r).live)

    return Access(
        "global",
        kind,
        size,
        locate,
        address_bits=bits_of(instruction.operands) | EXEC_BITS,
        is_coherent=_is_coherent(kind, cache_controls(modifiers), chip),
        locate_in_lds=locate_in_lds,
        queue=f"async {kind}",
    )


def _tensor_copy(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Access:
    kind, groups = instruction.name.split("_")[1], instruction.operands
    return Access(
        "global",
        kind,
        size=16,
        locate=lambda r: tensors.locate(groups, kind == "load", r)[0],
        address_bits=bits_of(groups),
        is_coherent=_is_coherent(kind, cache_controls(modifiers), chip),
        locate_in_lds=lambda r: tensors.locate(groups, kind == "load", r)[1],
        queue="tensor",
    )


def _vector_memory(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Access:
    family, kind, *words = instruction.name.split("_")
    if kind not in ("load", "store", "atomic"):
        raise Unknown("it")
    if words[0] == "async":
        return _async_copy(instruction, modifiers, chip)
    operands, controls = list(instruction.operands), cache_controls(modifiers)
    offset = modifiers.pop("offset", 0)
    to_lds = kind == "load" and (modifiers.pop("lds", False) or words[0] == "lds")
    if kind == "atomic":
        atomic, size = _atomic("_".join(words))
        fields: dict[str, Any] = {"atomic": atomic, "size": size}
        returns = bool(controls & {"glc", "sc0"}) or any("RETURN" in word for word in controls)
    elif instruction.name in TRANSPOSING:
        fields, returns = _transposing(instruction.name), True
    else:
        fields = _width([word for word in words if word != "lds"])
        returns = kind == "load" and not to_lds
    size = fields["size"]
    if family == "buffer":
        moved = None if to_lds else operands.pop(0)
        fields["data"] = (moved,) if kind != "load" else ()
        fields["result"] = moved._replace(count=ceil_div(size, 4)) if moved and returns else None
        locate = buffer_locator(operands, modifiers, chip, size, kind == "atomic", offset)
    else:
        fields["result"] = operands.pop(0) if returns else None
        fields["data"] = (operands.pop(1),) if kind != "load" else ()
        is_signed = family == "scratch" or chip.is_gfx125x
        address = _address(operands, offset, size, modifiers, is_signed)

        def locate(r: RegisterFile) -> Places:
            return of_lanes(r, address(r), size)

    return Access(
        {"scratch": "private", "flat": "flat"}.get(family, "global"),
        kind,
        locate=locate,
        address_bits=bits_of([*operands, _M0] if to_lds else operands) | EXEC_BITS,
        is_coherent=_is_coherent(kind, controls, chip),
        locate_in_lds=lds_target(chip, size, offset) if to_lds else None,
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
    read_offset = _address(offsets, modifiers.pop("offset", 0), size, modifiers, False)
    read_base = reader(base._replace(count=2), "i64")

    def locate(r: RegisterFile) -> Places:
        offset, address = read_offset(r)[..., None], read_base(r)[..., None]
        piece, live, doubt = size, None, None
        if is_buffer:
            piece = min(size, 4)
            address, records = base_and_records(chip, r.s[base.first : base.first + 4, ..., None])
            if chip.is_gfx125x:  # with a stride, its records are not bytes
                records = records * np.maximum(r.s[base.first + 3, ..., None] >> 12 & 0x3FFF, 1)
            offset = offset + np.arange(0, size, piece)
            live = offset + piece <= records
        address = address + offset
        if (stray := address & min(size, 4) - 1).any():
            doubt = "its address is not a multiple of 4, and the hardware drops the low bits", stray
        return Places(address - stray, live, piece, doubt)

    returns = kind == "load" or (kind == "atomic" and "glc" in controls)
    return Access(
        "global",
        kind,
        locate=locate,
        address_bits=bits_of([base, *offsets]),
        data=() if kind == "load" else (moved,),
        result=moved._replace(count=ceil_div(size, 4)) if returns else None,
        is_coherent=kind == "atomic" or bool(controls & {"glc", "SCOPE_DEV", "SCOPE_SYS"}),
        **fields,
    )


_DS_MOVE = re.compile(r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_(\w+)")


def _lds(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Access:
    operands, offsets = list(instruction.operands), [modifiers.pop("offset", 0)]
    if instruction.name in TRANSPOSING:
        kind, fields = "load", _transposing(instruction.name)
    elif found := _DS_MOVE.fullmatch(instruction.name):
        kind = "load" if found[1] in ("read", "load") else "store"
        fields = _width(found[4].split("_"))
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
        live = None if r.active is None else np.broadcast_to(r.active[..., None], addresses.shape)
        places = Places(addresses, live, piece)
        return unmasked(places) if chip.is_gfx125x else places

    bits = address.bits | EXEC_BITS
    return Access(
        "lds", kind, locate=locate, address_bits=bits, data=tuple(data), result=result, **fields
    )


_UNITS = {  # by prefix
    "ds": (Unit.LDS, _lds),
    "s": (Unit.SCALAR_MEMORY, _scalar_memory),
    "tensor": (Unit.VECTOR_MEMORY, _tensor_copy),
}


def build(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    prefix = instruction.name.partition("_")[0]
    unit, describe = _UNITS.get(prefix, (Unit.VECTOR_MEMORY, _vector_memory))
    access = describe(instruction, modifiers, chip)
    reads = access.address_bits | bits_of(access.data)
    writes = access.result.bits if access.result else 0
    keeps = 0 if access.half is None else writes
    return Operation(instruction, unit, reads, writes, keeps, access=access)
