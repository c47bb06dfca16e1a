"""The only data that the tracer reads: small arrays of indices, as of groups or of pages."""

import numpy as np

from rocroller.emulator.isa.registers import Array

ARRAY_BITS = 40  # an address's bits above these tell the arrays apart
_MOST_BYTES = 1 << 22


def is_table(array: Array) -> bool:
    is_dense = array.flags.c_contiguous or array.flags.f_contiguous
    is_index = array.dtype.kind in "iu" and array.itemsize >= 4
    return is_index and is_dense and 0 < array.nbytes <= _MOST_BYTES


class Tables:
    def __init__(self) -> None:
        self._contents: dict[int, tuple[int, Array]] = {}  # by array: its address and its bytes
        self.readers: frozenset[int] = frozenset()  # the addresses of vector loads that read one

    def __len__(self) -> int:
        return len(self._contents)

    def add(self, address: int, array: Array) -> None:
        self._contents[address >> ARRAY_BITS] = address, array.ravel("K").view(np.uint8)

    def hold(self, addresses: Array) -> bool:
        """Whether any of these lies in a table."""
        return bool(self._contents) and int(addresses.max()) >> ARRAY_BITS in self._contents

    def words(self, addresses: Array, size: int) -> Array:
        """The `size` bytes at each address, as words along a last axis. Elsewhere they are 0."""
        found = np.zeros((*addresses.shape, size + -size % 4), np.uint8)
        for start, content in self._contents.values():
            offsets = (addresses - start)[..., None] + np.arange(size)
            inside = (offsets >= 0) & (offsets < len(content))
            found[..., :size][inside] = content[offsets[inside]]
        return found.view(np.uint32)
