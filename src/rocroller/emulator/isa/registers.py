"""The registers of waves that step together, and sets of registers as the bits of an integer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Rows of the scalar file follow the operand encoding, and SCC is one more.
VCC, TTMP, M0, EXEC, SCC = 106, 108, 124, 126, 128
SCALAR_ROWS = 129
# In the vector file, a0 comes after v255. gfx1250 has no a0, and goes on to v1023.
FIRST_ACCUMULATOR = 256

NAMED_SCALARS = {
    "vcc_lo": VCC,
    "vcc_hi": VCC + 1,
    "m0": M0,
    "exec_lo": EXEC,
    "exec_hi": EXEC + 1,
    "scc": SCC,
}

# Bits of the MODE register.
ROUNDING, KEEP_F32_DENORMALS, KEEP_OTHER_DENORMALS, SATURATE_NARROW = 0xF, 0x30, 0xC0, 1 << 23


def scalars(first: int, count: int = 1) -> int:
    return ((1 << count) - 1) << first


def vectors(first: int, count: int = 1) -> int:
    return scalars(SCALAR_ROWS + first, count)


ALL_SCALARS, ALL_VECTORS = scalars(0, SCALAR_ROWS), vectors(0, 1024)
EXEC_BITS, VCC_BITS = scalars(EXEC, 2), scalars(VCC, 2)


def members(registers: int) -> Iterator[int]:
    """The number of each bit in a set of registers."""
    while registers:
        lowest = registers & -registers
        yield lowest.bit_length() - 1
        registers ^= lowest


def name_of(registers: int, vgprs: int = FIRST_ACCUMULATOR) -> str:
    """The name of the first register of a set, on a chip with so many VGPRs."""
    bit = next(members(registers))
    if bit >= SCALAR_ROWS:
        is_accumulator, number = divmod(bit - SCALAR_ROWS, vgprs)
        return f"a{number}" if is_accumulator else f"v{number}"
    named = (name for name, row in NAMED_SCALARS.items() if row == bit)
    return next(named, f"s{bit}" if bit < TTMP else f"ttmp{bit - TTMP}")


@dataclass(slots=True, eq=False)
class RegisterFile:
    """`v` is [register, wave, lane] and `s` is [register, wave, 1], so that the two broadcast."""

    v: Array
    s: Array
    mode: int
    active: Array | None = None  # EXEC as [wave, lane], or None when every lane is on
    decoded: dict[Any, tuple[bytes, Array]] = field(default_factory=dict)  # matrix operands

    @property
    def shape(self) -> tuple[int, ...]:
        return self.v.shape[1:]

    def row(self, bit: int) -> Array:
        return self.s[bit] if bit < SCALAR_ROWS else self.v[bit - SCALAR_ROWS]

    def lane_mask(self, first: int) -> Array:
        """The bits of the scalar registers from `first` on, one to a lane."""
        words = self.s[first : first + self.v.shape[2] // 32, :, 0].T.copy()
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)

    def set_lane_mask(self, first: int, lanes: Array) -> None:
        if lanes.shape != self.shape:
            lanes = np.broadcast_to(lanes, self.shape)
        packed = np.ascontiguousarray(np.packbits(lanes, axis=1, bitorder="little"))
        words = packed.view(np.uint32).T
        self.s[first : first + len(words), :, 0] = words

    def exec_changed(self) -> None:
        lanes = self.lane_mask(EXEC)
        self.active = None if lanes.all() else lanes

    def of_waves(self, chosen: Array) -> "RegisterFile":
        """A copy that holds the waves for which `chosen` is true."""
        part = RegisterFile(self.v.compress(chosen, 1), self.s.compress(chosen, 1), self.mode)
        part.exec_changed()
        return part
