"""A stream's one or two buffers in LDS, and the registers that address them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rocroller.amd.chain.geometry import ELEMENT_BYTES
from rocroller.amd.chain.tiles import Origin, PanelAccess, StreamTile
from rocroller.amd.wave import Registers, Wave
from rocroller.dtypes import u32
from rocroller.expr import Int, select


class BufferUse(NamedTuple):
    """Reads and writes are of different buffers, so only barriers order them."""

    tensor: str
    is_summed: bool
    is_written: bool


class StreamBuffers:
    """Turn t's tile starts at `first + t % stages * apart`.

    With two buffers, `follow` gives each lane's addresses a register, which `flip` moves to the
    other buffer. So no arithmetic lies among the matrix instructions, and no trip is unrolled.
    """

    def __init__(self, wave: Wave, tile: StreamTile, first: int, apart: int, stages: int) -> None:
        self._wave, self._tile = wave, tile
        self._first, self._apart, self._stages = first, apart, stages
        self.regions = [
            BufferUse(tile.stream.tensor.name, tile.is_summed, x) for x in (False, True)
        ]
        self._followed: dict[tuple[Origin, Int], tuple[Registers, int]] = {}

    def start(self, turn: Int) -> Int:
        return self._first + turn % self._stages * self._apart

    def follow(self, read: int, written: int) -> None:
        """From now on, accesses go to the buffers of these turns."""
        if self._stages == 1:
            return
        wave, tile = self._wave, self._tile
        reads = (access for place in tile.fragments for access in tile.fragment(*place))
        writes = () if tile.is_direct else tile.writes
        for origin, accesses, turn in ((tile.reader, reads, read), (tile.writer, writes, written)):
            for own in dict.fromkeys(self._own(origin, access)[0] for access in accesses):
                register = wave.registers(1, "LDS address")
                wave.set(register, [wave.value(own + self.start(turn))])
                self._followed[origin, own] = register, turn % 2

    def flip(self, flips: Int) -> None:
        """`flips` counts the earlier ones."""
        if self._followed:
            step = [self._wave.value(select(flips % 2, 2**32 - self._apart, self._apart))]
            for register, parity in self._followed.values():
                op = "sub" if parity else "add"
                self._wave.compute(op, u32, [register], step, into=[register])

    def read(self, into: Registers, step: int, line: int) -> Registers:
        """One fragment."""
        tile = self._tile
        bits = 8 * ELEMENT_BYTES if tile.is_read_transposed else 0
        for i, access in enumerate(tile.fragment(step, line)):
            part = into[i * access.width // 4 : (i + 1) * access.width // 4]
            address = self._address(tile.reader, access, 0)
            self._wave.lds_read(part, address, access.width, self.regions[0], bits)
        return into

    def write(self, lines: Iterable[tuple[PanelAccess, Registers]], turn: int = 0) -> None:
        """The turn counts only before `follow`."""
        for access, data in lines:
            address = self._address(self._tile.writer, access, turn)
            self._wave.lds_write(data, address, access.width, self.regions[1])

    def _own(self, origin: Origin, access: PanelAccess) -> tuple[Int, int]:
        return self._tile.address(origin, self._wave.index, self._wave.lane, access)

    def _address(self, origin: Origin, access: PanelAccess, turn: int) -> Int:
        own, constant = self._own(origin, access)
        if not self._followed:
            return own + self.start(turn) + constant
        # The constant fits the instruction, so nothing is derived from the changing register.
        return self._wave.per_lane(self._followed[origin, own][0]) + constant
