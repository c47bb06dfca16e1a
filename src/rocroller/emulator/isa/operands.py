"""Functions that read an operand as typed values, and write a result to one."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rocroller.emulator.isa.decode import DecodedOperand
from rocroller.emulator.isa.numerics import TYPES, unsigned
from rocroller.emulator.isa.registers import EXEC_BITS, Array, RegisterFile

Reader = Callable[[RegisterFile], Any]
Writer = Callable[[RegisterFile, Array, Array | None], None]  # the last is the lanes to write


class Part(NamedTuple):
    """Some bits of a register. A write keeps the `rest`, zeroes it, or extends the sign over it."""

    shift: int
    width: int
    rest: str = "keep"


def constant_bits(operand: DecodedOperand, type_name: str) -> int:
    """The bits that a constant stands for in an operand of this type."""
    value, size = operand.value, TYPES[type_name].itemsize
    if isinstance(value, float):
        real = TYPES["bf16" if type_name == "bf16" else f"f{max(16, 8 * size)}"]
        return int(unsigned(np.array([value], real))[0])
    if size == 8 and operand.is_literal and value < 1 << 32:  # a literal has only 32 bits
        value = {"f64": value << 32, "i64": (value ^ 1 << 31) - (1 << 31)}.get(type_name, value)
    return value % (1 << max(32, 8 * size))


@lru_cache(maxsize=16384, typed=True)
def _raw_reader(file: str, first: int, is_wide: bool, constant: int) -> Reader:
    if not file:
        value = np.full((1, 1), constant, np.uint64 if is_wide else np.uint32)
        return lambda r: value
    if is_wide:
        if file == "v":
            return lambda r: r.v[first] | r.v[first + 1].astype(np.uint64) << 32
        return lambda r: r.s[first] | r.s[first + 1].astype(np.uint64) << 32
    return (lambda r: r.v[first]) if file == "v" else (lambda r: r.s[first])


def reader(operand: DecodedOperand, type_name: str = "u32", part: Part | None = None) -> Reader:
    """Reads `operand`, or `part` of it, with its sign modifiers applied."""
    if type_name == "mask":
        if operand.file:
            return lambda r: r.lane_mask(operand.first)
        lanes = (np.int64(operand.value) >> np.arange(64) & 1).astype(bool)
        return lambda r: lanes[None, : r.shape[1]]
    dtype = TYPES[type_name]
    constant = 0 if operand.file else constant_bits(operand, type_name)
    read = _raw_reader(operand.file, operand.first, dtype.itemsize == 8, constant)
    if part and part.width < 32:
        up, down = 32 - part.shift - part.width, 32 - part.width
        kind = np.int32 if operand.sign_extended else np.uint32
        read = then(read, lambda bits: ((bits << up).view(kind) >> down).view(np.uint32))
    if dtype.itemsize < 4:
        narrow = np.dtype(f"u{dtype.itemsize}")
        read = then(read, lambda bits: bits.astype(narrow))
    sign = 1 << 8 * dtype.itemsize - 1
    if operand.absolute:
        read = then(read, lambda bits: bits & sign - 1)
    if operand.negated:
        read = then(read, lambda bits: bits ^ sign)
    return read if dtype.kind == "u" else lambda r: read(r).view(dtype)


def then(read: Reader, change: Callable[[Array], Array]) -> Reader:
    return lambda r: change(read(r))


@lru_cache(maxsize=16384)
def writer(operand: DecodedOperand, type_name: str = "u32", part: Part | None = None) -> Writer:
    """Writes values, cast to the type, to `operand` or to `part` of it."""
    if not operand.file:
        return lambda r, values, lanes: None
    write = (
        _mask_writer(operand) if type_name == "mask" else _value_writer(operand, type_name, part)
    )
    if not operand.bits & EXEC_BITS:
        return write

    def write_exec(r: RegisterFile, values: Array, lanes: Array | None) -> None:
        write(r, values, lanes)
        r.exec_changed()

    return write_exec


def _mask_writer(operand: DecodedOperand) -> Writer:
    def write(r: RegisterFile, values: Array, lanes: Array | None) -> None:
        values = values.astype(bool, copy=False)
        r.set_lane_mask(operand.first, values if lanes is None else values & lanes)

    return write


def _value_writer(operand: DecodedOperand, type_name: str, part: Part | None) -> Writer:
    dtype, first, is_vector = TYPES[type_name], operand.first, operand.file == "v"
    bits_type = np.dtype(f"u{dtype.itemsize}")

    def write(r: RegisterFile, values: Array, lanes: Array | None) -> None:
        bits = values.astype(dtype, copy=False).view(bits_type)
        rows = r.v if is_vector else r.s
        if part:
            bits = _placed(bits, rows[first], part)
        words = (bits, bits >> 32) if dtype.itemsize == 8 else (bits,)
        for row, word in enumerate(words, first):
            if lanes is None or not is_vector:
                rows[row] = word
            else:
                np.copyto(rows[row], word, casting="unsafe", where=lanes)

    return write


def _placed(bits: Array, old: Array, part: Part) -> Array:
    top = bits.astype(np.uint32) << 32 - part.width
    if part.rest == "sign":
        return (top.view(np.int32) >> 32 - part.width - part.shift).view(np.uint32)
    placed = top >> 32 - part.width - part.shift
    others = 0xFFFFFFFF ^ ((1 << part.width) - 1) << part.shift
    return placed | old & others if part.rest == "keep" else placed
