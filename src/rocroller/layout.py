"""Who holds which element, and where an element lies in LDS.

Every formula here takes ints, NumPy arrays and index expressions alike. So the layout that
addresses a kernel's instructions is the one whose bank conflicts are counted and drawn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

BANK_BYTES = 4


@dataclass(frozen=True)
class WaveSplit:
    """How one axis of a workgroup's tile is dealt to waves and their matrix instructions.

    A wave owns `repeats` adjacent tiles of the instruction's size, whose rows may take turns.
    `digits` spells a position from its low end. Each digit is
    the next one of the row's or the tile's number.
    With (("row", 4), ("tile", 2)), tile 0 has the positions 0-3, 8-11, 16-19 and so on, and tile 1
    those between. A lane that holds four results of each then holds eight adjacent ones.
    """

    axis: str
    waves: int
    repeats: int
    instruction_size: int
    digits: tuple[tuple[str, int], ...] = ()

    @property
    def letter(self) -> str:
        """The operand that runs along it."""
        return "a" if self.axis == "m" else "b"

    @property
    def wave_extent(self) -> int:
        return self.repeats * self.instruction_size

    @property
    def extent(self) -> int:
        return self.waves * self.wave_extent

    def position(self, tile: int, row: Any) -> Any:
        """Where a row of one of a wave's tiles lies, from the wave's first."""
        left, weight = {"row": row, "tile": tile}, 1
        position: Any = 0
        rows_left = self.instruction_size // math.prod(
            radix for of, radix in self.digits if of == "row"
        )
        for of, radix in (*self.digits, ("row", rows_left), ("tile", self.repeats)):
            position = position + left[of] % radix * weight
            left[of], weight = left[of] // radix, weight * radix
        return position


@dataclass(frozen=True)
class SharedLayout:
    """Lines of bytes in LDS. In each line, granules of `unit` bytes are permuted by an XOR.

    Each swizzle term (step, count, factor) contributes `line // step % count * factor`.
    """

    line_bytes: int
    granule: int
    swizzle: tuple[tuple[int, int, int], ...] = ()

    def permute(self, line: Any, byte: Any) -> Any:
        """Where a byte lies in its line. The permutation is its own inverse."""
        mask: Any = 0
        for step, count, factor in self.swizzle:
            mask = mask ^ (line // step % count * (factor * self.granule))
        return byte ^ mask

    def address(self, line: Any, byte: Any) -> Any:
        return line * self.line_bytes + self.permute(line, byte)

    def without_conflicts(self, line: np.ndarray, byte: np.ndarray, banks: int) -> SharedLayout:
        """This layout, swizzled for accesses whose simultaneous lanes are each one row of these.

        The XOR is linear in the bits of the line, so each bit's mask is chosen in turn.
        """
        granules = self.line_bytes // self.granule
        choices = np.arange(min(granules & -granules, banks * BANK_BYTES // self.granule))
        bits = [line >> bit & 1 for bit in range(int(line.max()).bit_length())]
        masks = [0] * len(bits)
        for bit in [*range(len(bits))] * 2:
            masks[bit] = 0
            others = np.bitwise_xor.reduce([b * m for b, m in zip(bits, masks, strict=True)])
            tried = others ^ (bits[bit] * choices[:, None, None])
            clashes = _clashes(line * self.line_bytes + (byte ^ tried * self.granule), banks)
            masks[bit] = int(clashes.argmin())
            if clashes.min() == 0:
                break
        return replace(self, swizzle=_terms(masks))


def _clashes(addresses: np.ndarray, banks: int) -> np.ndarray:
    """For each candidate, the pairs of simultaneous lanes that start in one bank at two words."""
    words = addresses // BANK_BYTES
    apart = words[..., None] - words[..., None, :]
    return ((apart % banks == 0) & (apart != 0)).sum(axis=(1, 2, 3))


def _terms(masks: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """One term for each run of line bits whose masks are single bits that double."""
    terms: list[tuple[int, int, int]] = []
    for bit, mask in enumerate(masks):
        step, count, factor = terms[-1] if terms else (0, 0, 0)
        if mask.bit_count() == 1 and step * count == 1 << bit and factor * count == mask:
            terms[-1] = (step, count * 2, factor)
        elif mask:
            terms.append((1 << bit, 2, mask))
    return tuple(terms)


def largest_power_of_two(dividing: int, most: int) -> int:
    """The largest power of two up to `most` that divides a number. Every one divides 0."""
    most = 1 << max(most.bit_length() - 1, 0)
    return min(dividing & -dividing or most, most)
