"""gfx1250's scaled conversions of 8 or 16 values at once, whose operands span several registers."""

import re
from collections.abc import Callable

import numpy as np

from rocroller.emulator.isa import numerics
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.conversion_table import power_of
from rocroller.emulator.isa.decode import Instruction, Modifiers, Operation, Unit, Unknown
from rocroller.emulator.isa.operands import reader
from rocroller.emulator.isa.registers import EXEC_BITS, SATURATE_NARROW, Array, RegisterFile
from rocroller.emulator.isa.scales import E8M0

NAME = re.compile(r"v_cvt_scale(f32)?_pk(?:8|16)_(\w+)_(\w+)")

# By `scale_sel` without its lowest bit, the byte that scales each half of the wave.
_BYTES_FOR_FP8 = {0: (0, 0), 2: (2, 2), 4: (1, 1), 6: (3, 3), 8: (0, 1), 10: (2, 3)}
_BYTES_FOR_NARROWER = {0: (0, 1), 2: (2, 3), 4: (0, 2), 6: (1, 3)}

Convert = Callable[[RegisterFile, Array], Array]  # both sides are [wave, lane, byte]


def _widening(
    instruction: Instruction, source: str, result: str, choice: int, chip: Chip
) -> Convert:
    """Lanes 16 apart hold one row, and take its scales from one lane."""
    table = _BYTES_FOR_FP8 if numerics.width_of(source) == 8 else _BYTES_FOR_NARROWER
    if choice & ~1 not in table:
        raise Unknown("its scale_sel")
    lanes = np.arange(32) % 16 + 16 * (choice & 1)
    shifts = 8 * np.repeat(table[choice & ~1], 16).astype(np.uint32)
    read, decode = reader(instruction.operands[2]), numerics.decoder(source, chip)

    def convert(r: RegisterFile, data: Array) -> Array:
        scales = E8M0[np.broadcast_to(read(r), r.shape)[:, lanes] >> shifts & 255]
        values = (decode(data) * scales[..., None]).astype(np.float32)
        return values.astype(numerics.TYPES[result]).view(np.uint8)

    return convert


def _narrowing(instruction: Instruction, source: str, result: str, chip: Chip) -> Convert:
    read, decode = reader(instruction.operands[2], "f32"), numerics.decoder(source, chip)
    dtype, bits = numerics.narrow_type(result, chip), numerics.width_of(result)

    def convert(r: RegisterFile, data: Array) -> Array:
        values = decode(data) / power_of(read(r))[..., None]
        return numerics.join_fields(
            numerics.to_narrow(values, dtype, r.mode & SATURATE_NARROW), bits
        )

    return convert


def build(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    found = NAME.fullmatch(instruction.name)
    assert found
    narrows, result_type, source_type = found.groups()
    target, source, scale = instruction.operands
    if source.file != "v":
        raise Unknown("its operands")
    if narrows:
        convert = _narrowing(instruction, source_type, result_type, chip)
    else:
        choice = modifiers.pop("scale_sel", 0)
        convert = _widening(instruction, source_type, result_type, choice, chip)
    read, written = (slice(each.first, each.first + each.count) for each in (source, target))

    def run(r: RegisterFile) -> None:
        data = convert(r, r.v[read].transpose(1, 2, 0).copy().view(np.uint8))
        words = np.ascontiguousarray(data).view(np.uint32).transpose(2, 0, 1)
        np.copyto(r.v[written], words, where=True if r.active is None else r.active)

    reads = source.bits | scale.bits | EXEC_BITS
    return Operation(instruction, Unit.VECTOR, reads, target.bits, run=run)
