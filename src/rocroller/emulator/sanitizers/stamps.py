"""A number for each byte of an array that may be huge, at a cost only for the bytes touched."""

from math import gcd

import numpy as np

from rocroller.emulator.isa.registers import Array

_PAGE_BITS = 10


class Stamps:
    """Bytes share a stamp in grains, which get finer when an access is narrower or unaligned."""

    def __init__(self, size: int) -> None:
        self._pages = np.zeros((size >> _PAGE_BITS) + 1, np.int32)  # page 0 stays blank
        self._page_count, self._grain = 1, 16
        self._stamps = np.zeros((16 << _PAGE_BITS) // self._grain, np.int64)

    def get(self, offsets: Array, size: int) -> Array | None:
        """The stamps under each piece, as [piece, grain], or None if all are 0."""
        if self._page_count == 1:
            return None
        indexes = self._indexes(self._grains(offsets, size))  # this may replace `_stamps`
        stamps = self._stamps[indexes]
        return stamps if stamps.any() else None

    def set(self, offsets: Array, size: int, stamps: Array) -> None:
        grains = self._grains(offsets, size)
        pages = grains >> _PAGE_BITS
        if (is_blank := self._pages[pages] == 0).any():
            new = np.unique(pages[is_blank])
            self._pages[new] = self._page_count + np.arange(len(new))
            self._page_count += len(new)
            needed = (self._page_count << _PAGE_BITS) // self._grain
            if needed > len(self._stamps):
                old, self._stamps = self._stamps, np.zeros(2 * needed, np.int64)
                self._stamps[: len(old)] = old
        self._stamps[self._indexes(grains)] = stamps[:, None]

    def _grains(self, offsets: Array, size: int) -> Array:
        bits = int(np.bitwise_or.reduce(offsets, initial=size))
        grain = gcd(self._grain, bits & -bits)
        if grain < self._grain:
            used = self._stamps[: (self._page_count << _PAGE_BITS) // self._grain]
            self._stamps, self._grain = used.repeat(self._grain // grain), grain
        return offsets[:, None] + np.arange(0, size, grain)

    def _indexes(self, grains: Array) -> Array:
        pages = self._pages[grains >> _PAGE_BITS].astype(np.int64)
        return (pages << _PAGE_BITS | grains & (1 << _PAGE_BITS) - 1) // self._grain
