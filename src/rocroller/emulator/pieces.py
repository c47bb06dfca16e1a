"""The bytes of a memory access on their way between registers and memory.

They travel as [wave, lane, byte], or as [piece, byte] for just the pieces that are live.
"""

from typing import NamedTuple

import numpy as np

from rocroller.emulator.cohort import Cohort
from rocroller.emulator.isa.accesses import Access, Atomic
from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.memory import Bytes

VERBS = {"load": "reads", "store": "writes", "atomic": "updates"}


class Data(NamedTuple):
    values: Array
    undefined: Array | None = None  # the bits that depend on poison, if any do


class MemoryRequest(NamedTuple):
    """One execution of a memory instruction. `time` counts them through the launch."""

    cohort: Cohort
    address: int
    time: int
    access: Access
    sent: Data | None


def chosen(data: Array, places: Places) -> Array:
    """The live pieces of each lane's bytes."""
    if places.live is None:
        return data.reshape(places.addresses.size, -1)
    return data.reshape(*places.live.shape, -1)[places.live]


def spread(pieces: Array, places: Places) -> Array:
    """The inverse of `chosen`, with zeros for the other pieces."""
    waves, lanes, _ = places.addresses.shape
    if places.live is not None:
        whole = np.zeros((*places.live.shape, pieces.shape[-1]), np.uint8)
        whole[places.live] = pieces
        pieces = whole
    return pieces.reshape(waves, lanes, -1)


def live_addresses(places: Places) -> Array:
    return places.addresses.ravel() if places.live is None else places.addresses[places.live]


def live_waves(waves: Array, shape: tuple[int, ...], live: Array | None) -> Array:
    """The wave of each live piece."""
    return waves.repeat(shape[1] * shape[2] if live is None else live.sum((1, 2)))


def move(memory: Bytes, access: Access, offsets: Array, pieces: Array | None, size: int) -> Array:
    """Load, store or update pieces. Gives what was loaded, if anything was."""
    if pieces is None:
        return memory.read(offsets, size)
    if access.atomic and len(offsets):
        return _update(memory, offsets, pieces, access.atomic, size)
    memory.write(offsets, pieces[:, :size], size)
    return pieces[:, :size]


def _update(memory: Bytes, offsets: Array, operands: Array, atomic: Atomic, size: int) -> Array:
    """Apply an atomic, in the order of the lanes where they share a place. Gives the old bytes."""
    order = np.argsort(offsets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    by_turn = order[np.argsort(turns, kind="stable")]
    old = np.empty((len(offsets), size), np.uint8)
    for now in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        old[now] = before = memory.read(offsets[now], size)
        given = operands[now].view(atomic.dtype).reshape(len(now), operands.shape[1] // size, -1)
        after = atomic.combine(before.view(atomic.dtype), *given.swapaxes(0, 1))
        memory.write(offsets[now], after.astype(atomic.dtype).view(np.uint8), size)
    return old
