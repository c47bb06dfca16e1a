"""LDS bank conflicts.

LDS serves a wave one group of lanes at a time. A group loses a cycle for each further distinct
dword that it needs from its busiest bank. The groups depend on the instruction and the chip.
"""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa.accesses import Access
from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.chips import Chip


class Service(NamedTuple):
    groups: tuple[tuple[int, ...], ...]
    banks: int
    size: int


def _consecutive(count: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(range(first, first + count)) for first in range(0, 64, count))


def _of_quads(*groups: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Groups given by the first lane of each four, the same in both halves of the wave."""
    return tuple(
        tuple(half + first + lane for first in group for lane in range(4))
        for half in (0, 32)
        for group in groups
    )


_WIDE_READS = _of_quads((0, 20), (4, 16), (8, 28), (12, 24))
# gfx950 has 64 banks, but only these reads use them all. By size, and whether they transpose:
_CDNA4_READS = {
    (8, False): _consecutive(32),
    (8, True): _consecutive(32),
    (12, True): _consecutive(16),
    (16, False): _of_quads((0, 12, 20, 24), (4, 8, 16, 28)),
}


def service(access: Access, size: int, chip: Chip) -> Service:
    """How LDS serves one piece, of `size` bytes a lane, of an access."""
    is_single_read = access.kind == "load" and access.size == size
    key = size, bool(access.transposition)
    if chip.is_gfx125x:
        return Service(_consecutive(32 if size <= 8 else 16), 64, size)
    if is_single_read and chip.family == "cdna4" and key in _CDNA4_READS:
        return Service(_CDNA4_READS[key], 64, size)
    if is_single_read and size > 8:
        return Service(_WIDE_READS, 32, size)
    return Service(_consecutive(32 if size <= 4 else 16 if size == 8 else 8), 32, size)


def extra_cycles(access: Access, places: Places, chip: Chip) -> int:
    """The cycles that all waves lose in one access."""
    # Moving every lane by whole dwords changes nothing, and makes most waves alike.
    relative = places.addresses - (places.addresses.min(1, keepdims=True) & ~3)
    if places.live is not None:
        relative = np.where(places.live, relative, -1)
    rows = relative.swapaxes(1, 2).astype(np.int32, order="C").reshape(-1, chip.lanes)
    served = service(access, places.size, chip)
    return sum(
        count * _of_one_wave(row, served) for row, count in Counter(map(bytes, rows)).items()
    )


@lru_cache(maxsize=4096)
def _of_one_wave(packed: bytes, served: Service) -> int:
    addresses, lost = np.frombuffer(packed, np.int32).tolist(), 0
    for group in served.groups:
        starts = [
            addresses[lane] for lane in group if lane < len(addresses) and addresses[lane] >= 0
        ]
        dwords = {d for start in starts for d in range(start // 4, (start + served.size + 3) // 4)}
        lost += max(Counter(dword % served.banks for dword in dwords).values(), default=1) - 1
    return lost
