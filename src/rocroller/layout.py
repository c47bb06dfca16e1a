"""Who holds which element, and where an element lies in LDS.

Every formula here takes ints, NumPy arrays and index expressions alike. So the layout that
addresses a kernel's instructions is the one whose bank conflicts are counted and drawn.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

BANK_BYTES = 4
# The owners of a tile's elements. A thread's number is its wave's and its lane's together.
REGISTER, LANE, WAVE, THREAD = "register", "lane", "wave", "thread"
WORKGROUP = "workgroup"  # where several share a tile


class Digit(NamedTuple):
    """`number // stride % radix`, for the number of a register, a lane or another owner."""

    owner: str
    radix: int
    stride: int = 1


@dataclass(frozen=True)
class Layout:
    """For each axis of a tile, the digits that spell a position along it, the lowest first.

    With the rows (register, 4), (lane, 4, 16) and the columns (lane, 16), as in a 16×16 MFMA's
    result, register r of lane l holds row `r % 4 + 4 * (l // 16)` and column `l % 16`:

                   column 0  column 1  ...  column 15
        rows 0-3     lane 0    lane 1        lane 15
        rows 4-7    lane 16   lane 17        lane 31
        ...

    Radices need not be powers of two. Owners that differ only in digits which no axis of a value
    uses hold copies of the same elements.
    """

    digits: Mapping[str, tuple[Digit, ...]]

    def extent(self, axis: str) -> int:
        return math.prod(digit.radix for digit in self.digits[axis])

    def position(self, axis: str, **numbers: Any) -> Any:
        """Where along `axis` the element of these owners lies. An owner that is left out is 0."""
        position, weight = 0, 1
        for owner, radix, stride in self.digits[axis]:
            if radix > 1 and owner in numbers:
                position = position + numbers[owner] // stride % radix * weight
            weight *= radix
        return position

    def number(self, owner: str, **positions: Any) -> Any:
        """The inverse: the first owner of this kind that holds the element at these positions."""
        number = 0
        for axis, position in positions.items():
            weight = 1
            for digit in self.digits[axis]:
                if digit.owner == owner:
                    number = number + position // weight % digit.radix * digit.stride
                weight *= digit.radix
        return number

    def owned_by(self, owner: str, axes: Iterable[str]) -> list[Digit]:
        """The digits of an owner's number that these axes use, the lowest first."""
        found = {digit for axis in axes for digit in self.digits[axis] if digit.owner == owner}
        return sorted(found, key=lambda digit: (digit.stride, digit.radix))

    def offsets(self, axis: str) -> list[int]:
        """The positions along `axis` that thread 0 holds, in order. Others' are these, shifted."""
        offsets, weight = [0], 1
        for owner, radix, _ in self.digits[axis]:
            if owner == REGISTER:
                offsets = [low + digit * weight for digit in range(radix) for low in offsets]
            weight *= radix
        return offsets

    def held(self, axes: Iterable[str]) -> int:
        """How many elements a thread holds of a value over these axes."""
        return math.prod(
            [x.radix for axis in axes for x in self.digits[axis] if x.owner == REGISTER]
        )

    def run_length(self, axis: str) -> int:
        """How many neighbours along `axis` a thread holds."""
        length = 1
        for owner, radix, _ in self.digits[axis]:
            if radix > 1 and owner != REGISTER:
                break
            length *= radix
        return length

    def divided(self, axis: str, length: int) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
        """The digits of a position inside a stretch of `length`, and those of the stretch's number.

        Raises ValueError if no digit can be cut there.
        """
        inner, outer = [], []
        for owner, radix, stride in self.digits[axis]:
            low = math.gcd(radix, length)
            if low < min(radix, length):
                raise ValueError(f"{axis} has no stretches of {length}")
            inner.append(Digit(owner, low, stride))
            outer.append(Digit(owner, radix // low, stride * low))
            length //= low
        return tuple(x for x in inner if x.radix > 1), tuple(x for x in outer if x.radix > 1)

    def refined(self, owner: str, spelling: Sequence[Digit]) -> Layout:
        """This layout, where `owner`'s number is itself spelled by other digits.

        Raises ValueError if a digit cannot be cut where two of those meet.
        """

        def cut(digits: Iterable[Digit]) -> Iterator[Digit]:
            for digit in digits:
                yield from _cut(digit, spelling) if digit.owner == owner else (digit,)

        return Layout({axis: tuple(cut(digits)) for axis, digits in self.digits.items()})


def _cut(digit: Digit, spelling: Sequence[Digit]) -> Iterator[Digit]:
    low, high = digit.stride, digit.stride * digit.radix
    weights = [1, *itertools.accumulate((part.radix for part in spelling), operator.mul)]
    for weight, end in itertools.product(weights[:-1], (low, high)):
        if max(weight, end) % min(weight, end):
            raise ValueError(f"{digit} cannot be spelled by {spelling}")
    for part, weight in zip(spelling, weights, strict=False):
        first, last = max(low, weight), min(high, weight * part.radix)
        if first < last:
            yield Digit(part.owner, last // first, part.stride * first // weight)


@dataclass(frozen=True)
class SharedLayout:
    """Lines of bytes in LDS. In each line, pieces of `granule` bytes are permuted by an XOR.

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


def power_of_two_from(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def largest_power_of_two(dividing: int, most: int) -> int:
    """The largest power of two up to `most` that divides a number. Every one divides 0."""
    most = 1 << max(most.bit_length() - 1, 0)
    return min(dividing & -dividing or most, most)
