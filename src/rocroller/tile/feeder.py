"""Lowers the steps of one stream: fetch, stage, copy, read and load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rocroller import expr
from rocroller.command import Command
from rocroller.expr import Int
from rocroller.tile.fragments import Access, Fragment, lane_origin
from rocroller.tile.ir import Op
from rocroller.tile.plan import Route
from rocroller.tile.source import Request, Source
from rocroller.tile.stream import Stream
from rocroller.tile.wave import Field, Registers, Wave, words_for
from rocroller.tile.work import Item

T = TypeVar("T")


def fill_place(route: Route, thread: Any, piece: int) -> tuple[Any, Any]:
    """The line and byte of the chunk that a thread moves as its `piece`-th.

    Threads write LDS in order, which direct loads must and which has no conflicts. So the swizzle
    is applied here, to what each one loads.
    """
    stream, layout = route.stream, route.layout
    assert layout
    chunk, per_line = thread + piece * stream.geometry.threads, stream.line_bytes // stream.chunk
    line = chunk // per_line
    return line, stream.from_lds(layout.permute(line, chunk % per_line * stream.pitch))


def paced(wave: Wave, op: Op, things: Sequence[T]) -> Iterator[T]:
    """`things`, each falling due in its turn through the step's window."""
    start, end = op.window or (0, 0)
    for i, thing in enumerate(things):
        wave.due(start + (end - start) * i / len(things))
        yield thing


class Feeder:
    """In every step, `ragged` says that its K tile is the one that is loaded with masks."""

    def __init__(
        self,
        wave: Wave,
        command: Command,
        route: Route,
        buffers: tuple[int, ...],
        item: Item,
        place: Mapping[str, Int],
    ) -> None:
        self._wave, self._route, self._buffers = wave, route, buffers
        self.stream: Stream = route.stream
        lines = {access.line for part in route.parts for access in part.accesses}
        accesses = self.stream.pieces if self.stream.in_lds else len(lines)
        self.source = Source(wave, command, self.stream, item, place, accesses)
        self._origin = lane_origin(self.stream, wave.index, wave.lane)
        words = max(part.words for part in route.parts)
        self._ring = [
            wave.registers(words, f"fragments of {self.stream.name}") for _ in range(route.ring)
        ]
        self._staging = [self._new_staging() for _ in range(route.staging)]
        self._addresses = self._read_addresses() if self.stream.in_lds else {}

    def region(self, tile: int) -> tuple[str, int]:
        return self.stream.name, tile % len(self._buffers)

    def fetch(self, op: Op, tile: int, ragged: bool) -> None:
        staging = self._staging[tile % len(self._staging)]
        for request, into in paced(self._wave, op, [*zip(self._chunks(), staging, strict=True)]):
            self.source.load(request, into, ragged)

    def stage(self, op: Op, tile: int, ragged: bool) -> None:
        self.source.settle()
        staging = self._staging[tile % len(self._staging)]
        for piece, data in paced(self._wave, op, [*enumerate(staging)]):
            self._write(data, tile, piece)

    def copy(self, op: Op, tile: int, ragged: bool) -> None:
        wave, chunk = self._wave, self.stream.chunk
        if ragged and not self.source.loads_ragged_whole(chunk):
            for piece, request in enumerate(self._chunks()):
                data = wave.registers(words_for(chunk))
                self.source.load(request, data, ragged, partial(self._write, data, tile, piece))
            return
        for piece, request in paced(wave, op, [*enumerate(self._chunks())]):
            address = self._chunk_address(wave.index * wave.target.wave_size, tile, piece)
            wave.copy_to_lds(
                address, *self.source.locate(request, ragged), chunk, self.region(tile)
            )

    def read(self, op: Op, tile: int, ragged: bool) -> None:
        bits = self.stream.tensor.dtype.bits if self.stream.transposed else 0
        start, region = self._buffers[tile % len(self._buffers)], self.region(tile)
        for access, into in paced(self._wave, op, self._destinations(tile, op.part or 0)):
            self._wave.read(into, self._addresses[access] + start, access.width, region, bits)

    def load(self, op: Op, tile: int, ragged: bool) -> None:
        line, byte = self._origin
        by_line = sorted(self._destinations(tile, 0), key=lambda pair: pair[0])
        for access, into in paced(self._wave, op, by_line):
            request = Request(line + access.line, byte + access.byte, access.width)
            self.source.load(request, into, ragged)

    def fragment(self, tile: int, phase: int, fragment: Fragment) -> list[Field]:
        """Where the bytes of a fragment are during a phase."""
        parts = self._route.parts
        part = phase * len(parts) // len(self.stream.geometry.phases)
        block = self._ring[self._route.slot(tile, part)]
        return [Field(block[at // 4], at % 4) for at in parts[part].fragments[fragment]]

    def _destinations(self, tile: int, part: int) -> list[tuple[Access, Registers]]:
        block = self._ring[self._route.slot(tile, part)]
        accesses = self._route.parts[part].accesses
        return [(a, block[a.word : a.word + words_for(a.width)]) for a in accesses]

    def _new_staging(self) -> list[Registers]:
        return [
            self._wave.registers(
                words_for(self.stream.chunk), f"{self.stream.name} on its way to LDS"
            )
            for _ in range(self.stream.pieces)
        ]

    def _chunks(self) -> list[Request]:
        stream, thread = self.stream, self._wave.thread
        return [
            Request(
                *fill_place(self._route, thread, piece),
                stream.chunk,
                expr.less(thread, stream.chunks - piece * stream.geometry.threads),
            )
            for piece in range(stream.pieces)
        ]

    def _chunk_address(self, thread: Int, tile: int, piece: int) -> Int:
        start = self._buffers[tile % len(self._buffers)]
        return (thread + piece * self.stream.geometry.threads) * self.stream.pitch + start

    def _write(self, data: Registers, tile: int, piece: int) -> None:
        address = self._chunk_address(self._wave.thread, tile, piece)
        self._wave.write(data, address, self.stream.chunk, self.region(tile))

    def _read_addresses(self) -> dict[Access, Int]:
        """Accesses that are a constant apart in every lane share an address register."""
        stream, layout = self.stream, self._route.layout
        assert layout
        threads = np.arange(stream.geometry.threads)
        every_lane = lane_origin(stream, *np.divmod(threads, self._wave.target.wave_size))

        def address(origin: tuple[Any, Any], access: Access) -> Any:
            return layout.address(origin[0] + access.line, stream.to_lds(origin[1] + access.byte))

        accesses = [access for part in self._route.parts for access in part.accesses]
        values = {access: address(every_lane, access) for access in accesses}
        bases: dict[bytes, tuple[Int, int]] = {}
        found = {}
        for access in sorted(values, key=lambda access: values[access][0]):
            first = int(values[access][0])
            pattern = (values[access] - first).tobytes()
            if pattern not in bases:
                bases[pattern] = address(self._origin, access), first
            found[access] = bases[pattern][0] + (first - bases[pattern][1])
        return found
