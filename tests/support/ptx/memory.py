"""Global and shared memory. Both start as poison, and refuse stray or misaligned accesses."""

import itertools

import numpy as np

from support.ptx.parsing import require

POISON = 0xFF  # a NaN in every float type
RANK_SHIFT = 24  # a shared address holds its workgroup's rank in the cluster from this bit up
SHARED_START = 1024  # the card keeps the bytes below for itself
_BLOCK_SHIFT = 40
_BLOCK_START = 2**32 - 512  # so that an address cut to 32 bits loses a carry


def byte_indices(offsets, size, low, high):
    """The `size` bytes at each offset, along a new axis."""
    require(not (offsets % size).any(), f"an access of {size} bytes is misaligned")
    is_inside = not offsets.size or low <= offsets.min() <= offsets.max() <= high - size
    require(is_inside, "an access is out of bounds")
    return offsets[..., None] + np.arange(size)


def swizzled(offsets, span):
    """Bits 7 and up of an address flip those that number the 16-byte units of a line."""
    return offsets ^ (offsets >> 3 & span - 16)


class GlobalMemory:
    def __init__(self):
        self._blocks, self._numbers = {}, itertools.count(1)

    def allocate(self, size):
        number = next(self._numbers)
        self._blocks[number] = np.full(size, POISON, np.uint8)
        return (number << _BLOCK_SHIFT) + _BLOCK_START

    def free(self, address):
        del self._blocks[address >> _BLOCK_SHIFT]

    def span(self, address, size):
        block, start = self._block(address)
        require(0 <= address - start <= len(block) - size, "an access is out of bounds")
        return block[address - start :][:size]

    def locate(self, addresses, size):
        """An allocation, and the indices in it of `size` bytes at each address."""
        block, start = self._block(int(addresses.flat[0]))
        return block, byte_indices(addresses - start, size, 0, len(block))

    def _block(self, address):
        number = address >> _BLOCK_SHIFT
        require(number in self._blocks, f"address {address:#x} is out of bounds")
        return self._blocks[number], (number << _BLOCK_SHIFT) + _BLOCK_START


class SharedMemory:
    """One workgroup's. TMA and wgmma reach it through the "async proxy"."""

    def __init__(self, size):
        self.bytes = np.full(SHARED_START + size, POISON, np.uint8)
        self.mbarriers = {}
        self._unfenced_writers = np.full(len(self.bytes) // 16 + 1, -1, np.int8)  # warps, by unit

    def indices(self, offsets, size):
        return byte_indices(offsets, size, SHARED_START, len(self.bytes))

    def write(self, indices, data, warp_index=-1):
        """A warp's own stores name it, since the async proxy sees them only after its fence."""
        self.bytes[indices] = data
        self._unfenced_writers[indices[..., 0] // 16] = warp_index

    def fence(self, warp_index):
        self._unfenced_writers[self._unfenced_writers == warp_index] = -1

    def start_async_read(self, indices):
        """A function that ends the read. Until then the bytes must not change."""
        is_fenced = self._unfenced_writers[indices[..., 0] // 16].max() < 0
        require(is_fenced, "reads what threads stored, with no fence.proxy.async")
        data = self.bytes[indices]

        def finish():
            is_same = (self.bytes[indices] == data).all()
            require(is_same, "shared memory changed under an asynchronous read")
            return data

        return finish
