"""The device's memories. Global memory is the caller's own arrays, reached in place."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rocroller.emulator.isa.registers import Array

# A never-written byte is all ones, which most float formats read as NaN.
POISON = 0xFF
# Each region has this many address bits to itself, so that no overrun reaches a neighbour.
_REGION_BITS = 40
_MOST_NAMES = 4  # in the name of a region


class Bytes:
    """Bytes that are read and written in pieces of any size, at any alignment."""

    def __init__(self, data: Array) -> None:
        self.data = data
        self._views: dict[int, Array] = {}

    def read(self, offsets: Array, size: int) -> Array:
        """The pieces at `offsets`, with their bytes along a new last axis."""
        return self._pieces(size)[offsets.ravel()].view(np.uint8).reshape(*offsets.shape, size)

    def write(self, offsets: Array, pieces: Array | int, size: int) -> None:
        if isinstance(pieces, int):
            pieces = np.full(size, pieces, np.uint8)
        view = self._pieces(size)
        view[offsets.ravel()] = np.ascontiguousarray(pieces).reshape(-1).view(view.dtype)

    def _pieces(self, size: int) -> Array:
        if size not in self._views:
            count = max(0, len(self.data) - size + 1)
            dtype = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
            self._views[size] = np.ndarray(count, dtype, self.data, strides=(1,))
        return self._views[size]


class Scratchpad:
    """Memory that starts as poison: LDS, or lanes' private memory."""

    def __init__(self, size: int) -> None:
        self.values = Bytes(np.full(size, POISON, np.uint8))
        self.undefined = Bytes(np.full(size, 0xFF, np.uint8))  # the bits that depend on poison


@dataclass(slots=True, eq=False)
class Region:
    """Addresses from `start` to `end`: one array, or several that overlap."""

    name: str
    start: int
    end: int
    content: Bytes
    writable: list[tuple[int, int]] = field(default_factory=list)  # ranges of addresses

    @property
    def size(self) -> int:
        return self.end - self.start

    def spans(self, for_writing: bool) -> list[tuple[int, int]]:
        return self.writable if for_writing else [(self.start, self.end)]


class GlobalMemory:
    def __init__(self) -> None:
        self.regions: list[Region] = []
        self.version = 0  # counts the writes

    def add(self, name: str, data: Array, low_bits: int = 0, can_straddle: bool = False) -> Region:
        # Its middle lies on a multiple of 4 GiB, so that a carry dropped from an address shows.
        middle = (len(self.regions) + 1 << _REGION_BITS) + (1 << _REGION_BITS - 1)
        start = middle - (len(data) // 512 * 256 if can_straddle else 0) + low_bits
        self.regions.append(Region(name, start, start + len(data), Bytes(data)))
        return self.regions[-1]

    def add_constant(self, name: str, content: bytes) -> int:
        return self.add(name, np.frombuffer(content, np.uint8)).start

    def add_arrays(self, arrays: dict[str, Array]) -> dict[str, int]:
        """Give each array a device address. Those that overlap on the host do so here too."""
        spans = {name: _span(array) for name, array in arrays.items()}
        clusters: list[list[str]] = []
        for name in sorted(spans, key=spans.__getitem__):
            if clusters and spans[name][0] < max(spans[other][1] for other in clusters[-1]):
                clusters[-1].append(name)
            else:
                clusters.append([name])
        addresses = {}
        for names in sorted(clusters, key=lambda names: list(arrays).index(names[0])):
            low, high = spans[names[0]][0], max(spans[name][1] for name in names)
            title = " or ".join(names if len(names) <= _MOST_NAMES else [names[0], "its aliases"])
            region = self.add(title, host_bytes(low, high), low % 256, True)
            shift = region.start - low
            for name in names:
                addresses[name] = arrays[name].__array_interface__["data"][0] + shift
                if arrays[name].flags.writeable:
                    region.writable.append((spans[name][0] + shift, spans[name][1] + shift))
        return addresses

    def near(self, address: int) -> Region | None:
        """The region to whose share of the address space `address` belongs."""
        index = (address >> _REGION_BITS) - 1
        return self.regions[index] if 0 <= index < len(self.regions) else None

    def describe(self, address: int) -> str:
        region = self.near(address)
        if region is None:
            return f"address {address:#x}, which is in no array"
        return f"byte {address - region.start} of {region.name}, which has {region.size}"


def _span(array: Array) -> tuple[int, int]:
    return byte_bounds(array) if array.size else (array.__array_interface__["data"][0],) * 2


def host_bytes(low: int, high: int) -> Array:
    """The host's memory between two addresses. The caller keeps its owners alive."""
    if low == high:
        return np.empty(0, np.uint8)
    interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
