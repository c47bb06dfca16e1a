"""Instructions that move values between the lanes of a wave."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Instruction, Modifiers, Operation, Unit, Unknown, bits_of
from rocroller.emulator.isa.operands import reader, writer
from rocroller.emulator.isa.registers import EXEC_BITS, Array, RegisterFile

# For each DPP control, the lane that lane `i` reads, or -1 for none. A row is 16 lanes.
_DPP: dict[str, Callable[[Array, Any], Array]] = {
    "quad_perm": lambda i, order: i & ~3 | np.array(order)[i & 3],
    "dpp8": lambda i, order: i & ~7 | np.array(order)[i & 7],
    "row_shl": lambda i, n: np.where(i % 16 + n < 16, i + n, -1),
    "row_shr": lambda i, n: np.where(i % 16 >= n, i - n, -1),
    "row_ror": lambda i, n: i & ~15 | (i - n) & 15,
    "row_mirror": lambda i, _: i ^ 15,
    "row_half_mirror": lambda i, _: i ^ 7,
    "row_newbcast": lambda i, n: i & ~15 | n,
    "row_share": lambda i, n: i & ~15 | n,
    "row_xmask": lambda i, n: i ^ n,
    "row_bcast": lambda i, n: (i & ~15) - 1 if n == 15 else np.where(i >= 32, 31, -1),
    "wave_shl": lambda i, _: np.where(i < 63, i + 1, -1),
    "wave_shr": lambda i, _: i - 1,
    "wave_rol": lambda i, _: (i + 1) % 64,
    "wave_ror": lambda i, _: (i - 1) % 64,
}


class DppControl:
    """The lane exchange that a DPP instruction applies to its first source."""

    def __init__(self, modifiers: Modifiers, chip: Chip) -> None:
        control = next((name for name in _DPP if name in modifiers), None)
        if control is None:
            raise Unknown("its DPP control")
        lane = np.arange(chip.lanes)
        self._source = _DPP[control](lane, modifiers.pop(control))
        rows, banks = modifiers.pop("row_mask", 15), modifiers.pop("bank_mask", 15)
        self._enabled = (rows >> lane // 16 & banks >> lane // 4 % 4 & 1).astype(bool)[None]
        self._reads_zero = modifiers.pop("bound_ctrl", None) is not None or control == "dpp8"
        self._reads_inactive = modifiers.pop("fi", 0)

    def exchange(self, r: RegisterFile, values: Array) -> Array:
        moved = np.broadcast_to(values, r.shape)[:, self._source]
        return np.where(self._valid(r), moved, np.zeros((), values.dtype))

    def lanes_written(self, r: RegisterFile) -> Array:
        lanes = self._enabled if self._reads_zero else self._enabled & self._valid(r)
        return lanes if r.active is None else lanes & r.active

    def _valid(self, r: RegisterFile) -> Array:
        exists = (self._source >= 0)[None]
        if r.active is None or self._reads_inactive:
            return exists
        return exists & r.active[:, self._source]


def _pick(r: RegisterFile, values: Array, lanes: Array) -> Array:
    """Each wave's `values` in the given lanes."""
    return np.broadcast_to(values, r.shape)[np.arange(r.shape[0])[:, None], lanes % r.shape[1]]


def _of_active(r: RegisterFile, values: Array) -> Array:
    return values if r.active is None else values * r.active


Run = Callable[[RegisterFile], None]


def _read_lane(instruction: Instruction, modifiers: Modifiers) -> Run:
    target, source, *chosen = instruction.operands
    read, write = reader(source), writer(target)

    def first_active(r: RegisterFile) -> Array:
        return np.zeros((1, 1), int) if r.active is None else r.active.argmax(1)[:, None]

    lane = reader(chosen[0]) if chosen else first_active
    return lambda r: write(r, _pick(r, read(r), lane(r)), None)


def _write_lane(instruction: Instruction, modifiers: Modifiers) -> Run:
    target, source, chosen = instruction.operands
    read, lane, write = reader(source), reader(chosen), writer(target)
    return lambda r: write(r, read(r), np.arange(r.shape[1]) == lane(r) % r.shape[1])


def _swap(instruction: Instruction, modifiers: Modifiers) -> Run:
    """The upper lanes of the first register change places with the lower lanes of the second."""
    first, second = (operand.first for operand in instruction.operands)
    distance = 16 if "16" in instruction.name else 32
    for ignored in ("fi", "bound_ctrl"):  # they matter only to lanes that are off
        modifiers.pop(ignored, None)

    def run(r: RegisterFile) -> None:
        lane = np.arange(r.shape[1])
        partner, is_upper = lane ^ distance, (lane & distance).astype(bool)
        on = True if r.active is None else r.active
        from_first, from_second = r.v[first][:, partner], r.v[second][:, partner]
        np.copyto(r.v[first], from_second, where=is_upper & on)
        np.copyto(r.v[second], from_first, where=~is_upper & on)

    return run


def _permute_in_rows(instruction: Instruction, modifiers: Modifiers) -> Run:
    target, source, *selectors = instruction.operands
    read, write, (low, high) = reader(source), writer(target), map(reader, selectors)
    reads_inactive, reads_zero = modifiers.pop("op_sel", (0, 0))[:2]
    other_row = 16 if "x16" in instruction.name else 0

    def run(r: RegisterFile) -> None:
        lane = np.arange(r.shape[1])
        chosen = np.where(lane % 16 < 8, low(r), high(r)) >> lane % 8 * 4 & 15
        chosen |= lane & ~15 ^ other_row
        values, lanes = _pick(r, read(r), chosen), r.active
        if lanes is not None and not reads_inactive:
            valid = _pick(r, lanes, chosen)
            values, lanes = values * valid, lanes if reads_zero else lanes & valid
        write(r, values, lanes)

    return run


def _pull(instruction: Instruction, modifiers: Modifiers) -> Run:
    target, address, source = instruction.operands
    read, write, place = reader(source), writer(target), reader(address)
    offset = modifiers.pop("offset", 0)
    return lambda r: write(r, _pick(r, _of_active(r, read(r)), (place(r) + offset) // 4), r.active)


def _push(instruction: Instruction, modifiers: Modifiers) -> Run:
    target, address, source = instruction.operands
    read, write, place = reader(source), writer(target), reader(address)
    offset = modifiers.pop("offset", 0)

    def run(r: RegisterFile) -> None:
        waves, lanes = np.nonzero(np.ones(r.shape) if r.active is None else r.active)
        received = np.zeros(r.shape, np.uint32)
        received[waves, (place(r)[waves, lanes] + offset) // 4 % r.shape[1]] = read(r)[waves, lanes]
        write(r, received, r.active)

    return run


def _swizzled(pattern: int | str) -> Array:
    lane = np.arange(64)
    if isinstance(pattern, int):
        if pattern >= 0xC000:
            raise Unknown("its swizzle mode")
        if pattern & 0x8000:
            return lane & ~3 | pattern >> lane % 4 * 2 & 3
        return (lane & (pattern & 31 | 32) | pattern >> 5 & 31) ^ pattern >> 10 & 31
    mode, *values = pattern.removeprefix("swizzle(").removesuffix(")").split(",")
    if mode == "BITMASK_PERM":  # from the top bit down: preserve, invert, or set to 0 or 1
        bits = values[0].strip('"')
        kept, flipped = (
            int("".join("1" if b in on else "0" for b in bits), 2) for on in ("pi", "1i")
        )
        return lane & (kept | 32) ^ flipped
    numbers = [int(value) for value in values]
    if mode == "QUAD_PERM":
        return _DPP["quad_perm"](lane, numbers)
    if mode == "BROADCAST":
        return lane & -numbers[0] | numbers[1]
    if mode == "SWAP":
        return lane ^ numbers[0]
    if mode == "REVERSE":
        return lane ^ (numbers[0] - 1)
    raise Unknown("its swizzle mode")


def _swizzle(instruction: Instruction, modifiers: Modifiers) -> Run:
    target, source = instruction.operands
    read, write, lanes = reader(source), writer(target), _swizzled(modifiers.pop("offset", 0))
    return lambda r: write(r, _of_active(r, read(r))[:, lanes[: r.shape[1]]], r.active)


# Each instruction's builder, how many of its operands it writes, and whether only in part.
LANE_MOVES = {
    "v_readlane_b32": (_read_lane, 1, False),
    "v_readfirstlane_b32": (_read_lane, 1, False),
    "v_writelane_b32": (_write_lane, 1, True),
    "v_permlane16_swap_b32": (_swap, 2, True),
    "v_permlane32_swap_b32": (_swap, 2, True),
    "v_permlane16_b32": (_permute_in_rows, 1, False),
    "v_permlanex16_b32": (_permute_in_rows, 1, False),
    "ds_bpermute_b32": (_pull, 1, False),
    "ds_permute_b32": (_push, 1, False),
    "ds_swizzle_b32": (_swizzle, 1, False),
}


def build(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    make, results, is_partial = LANE_MOVES[instruction.name]
    operands = instruction.operands
    writes = bits_of(operands[:results])
    reads = bits_of(operands if make is _swap else operands[1:]) | EXEC_BITS
    unit = Unit.LDS if instruction.name.startswith("ds_") else Unit.VECTOR
    keeps = writes if is_partial else 0
    return Operation(instruction, unit, reads, writes, keeps, make(instruction, modifiers))
