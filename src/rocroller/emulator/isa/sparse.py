"""SMFMAC: a product whose A keeps two of every four elements along the depth.

The kept elements lie as a dense A of half the depth would. In the same lane, two bits for each say
which of its four it is. D is also the addend.
"""

import numpy as np

from rocroller.emulator.isa import matrix
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Instruction, Modifiers, Operation
from rocroller.emulator.isa.registers import Array, RegisterFile


def build(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    d, a, b, index = instruction.operands
    instruction = instruction._replace(operands=(d, a, b, d, index))  # as a dense one has them
    shape = matrix.shape_of(instruction, modifiers, chip)
    kept = shape._replace(depth=shape.depth // 2)
    read_a = matrix.input_reader(a, kept, shape.a, chip, False, ())
    read_b = matrix.input_reader(b, shape, shape.b, chip, True, ())
    layout, per_lane = matrix.input_layout(kept, shape.a, chip), kept.depth * shape.edge // 64
    # A register may hold several sets of indices. ABID picks one, unless CBSZ is set.
    broadcast, picked = modifiers.pop("cbsz", 0) & 3, modifiers.pop("abid", 0)
    first = 0 if broadcast else picked * per_lane % 16
    shifts = 2 * np.arange(first, first + per_lane, dtype=np.uint32)

    def product(r: RegisterFile) -> Array:
        values, places = read_a(r), layout.matrices(r.v[index.first][..., None] >> shifts & 3)
        spread = np.where(places[..., None] == np.arange(4), values[..., None], 0)
        dense = spread.reshape(*values.shape[:3], -1, 2, 4).sum(-2)
        return dense.reshape(*values.shape[:3], -1) @ read_b(r)

    return matrix.accumulating(instruction, shape, product, modifiers, chip)
