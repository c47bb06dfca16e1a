"""A stream's way from memory to LDS.

Each wave loads its own stretch of a tile, through a new buffer descriptor for each slab and trip.
The descriptor has the 64-bit address, and ends where the stream or the page does. So what lies past
those reads as zeros, and a trip that does not exist touches no memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, cast

from rocroller.amd.addressing import Addressing
from rocroller.amd.caching import Caching
from rocroller.amd.chain.geometry import ELEMENT_BYTES
from rocroller.amd.chain.tiles import PanelAccess, StreamTile
from rocroller.amd.dequantise import Dequantiser
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.packing import unpacked
from rocroller.amd.wave import (
    OUT_OF_RANGE,
    Buffer,
    Field,
    Registers,
    Wave,
    bytes_of,
    masked,
    words_for,
)
from rocroller.compute.indices import Indices
from rocroller.dtypes import u32
from rocroller.expr import INDEX_MAX, Int, less, maximum, minimum, select
from rocroller.program.chains import Trips

Staged = dict[tuple[int, int], Registers]  # a lane's runs of columns, by their position and first


class SlabSource(NamedTuple):
    """`length` positions of a slab from its `first`, which the buffer starts with."""

    buffer: Buffer
    first: Int
    length: Int


class StreamLoads:
    """Turns must be aimed at in order, from 0, since each looks up the pages of the next."""

    def __init__(
        self, wave: Wave, tile: StreamTile, indices: Indices, trips: Trips, caching: Caching
    ) -> None:
        self._wave, self._tile, self._trips, self._caching = wave, tile, trips, caching
        (window, across, paging), span = tile.stream, tile.geometry.chain.loop.span
        self._addressing = addressing = Addressing(wave, window)
        self._start, self._bytes = addressing.start(indices.bind), window.tensor.dtype.bits // 8
        self._dimension, self._depth = window.dimension(span.axis), cast(int, across.limit)
        self._strides = addressing.stride(span.axis), addressing.stride(across.axis)
        reach = {span.axis: tile.slab, across.axis: self._depth}
        self.predicates = [addressing.within_reach(reach)]
        limit = indices.bind((paging.table if paging else window).limit(span.axis))
        for each in (window, paging.table) if paging else (window,):
            limit = select(indices.exists(each), limit, 0)
        self._limit = wave.materialize(maximum(limit, 0))
        self._slabs = range(0, tile.stretch, tile.slab)
        if paging:
            table = Addressing(wave, paging.table)
            self.predicates.append(table.within_reach({span.axis: INDEX_MAX}))
            self._entry_bytes = table.stride(span.axis)
            size = maximum(self._limit - 1, 0) // paging.slots * self._entry_bytes + 4
            self._table = wave.buffer(table.start(indices.bind), select(self._limit, size, 0))
            self._page_count = indices.bind(window.tensor.size(paging.page_axis))
            count = len(self._slabs) * (1 + tile.straddles)
            self._pages = [wave.registers(1, "page") for _ in range(count)]
            self._look_up(0)

    def registers(self) -> Staged:
        """For one tile on its way."""
        tile = self._tile
        name, words = f"{tile.stream.tensor.name} tile", words_for(tile.piece.columns * self._bytes)
        return {place: self._wave.registers(words, name) for place in tile.rows}

    def aim(self, turn: Int) -> list[list[SlabSource]]:
        """For each slab, where this turn's positions lie."""
        wave, paging, sources = self._wave, self._tile.stream.paging, []
        pages = iter([wave.uniform(word) for word in self._pages] if paging else ())
        start = self._first_position(turn)
        left = select(less(turn, self._trips.count), self._limit, 0) - start
        for slab in self._slabs:
            parts = self._parts(start + slab, minimum(maximum(left - slab, 0), self._tile.slab))
            sources.append([self._source(*part, next(pages, None)) for part in parts])
        if paging:
            self._look_up(turn + 1)
        return sources

    def fetch(self, sources: Sequence[Sequence[SlabSource]], into: Staged) -> None:
        wave, slab = self._wave, self._tile.slab
        for (position, column), registers in into.items():
            first, *others = sources[position // slab]
            self._load(registers, first, position % slab, column)
            for source in others:  # each lane has zeros from all of them but one
                more, words = wave.registers(len(registers)), unpacked(u32, registers)
                self._load(more, source, position % slab, column)
                wave.compute("or", u32, words, unpacked(u32, more), into=words)

    def lines(self, staged: Staged) -> Iterator[tuple[PanelAccess, Registers]]:
        """What a lane writes to LDS, in the dots' type."""
        tile, height = self._tile, self._tile.piece.positions
        writes = iter(tile.writes)
        for position, column in (place for place in tile.rows if place[0] % height == 0):
            rows = [self._elements(staged[position + i, column]) for i in range(height)]
            for line in zip(*rows, strict=True) if tile.is_written_transposed else rows:
                yield next(writes), self._widened([field for element in line for field in element])

    def fetch_to_lds(
        self, sources: Sequence[Sequence[SlabSource]], start: Int, region: Hashable
    ) -> None:
        """Lanes fill LDS in their order, so each fetches what the swizzle puts in its place.

        `start` is that of the wave's own stretch.
        """
        wave, tile, panel = self._wave, self._tile, self._tile.panel
        own_line, own_byte = tile.writer(wave.index, wave.lane)
        own_position = tile.loaders.position("position", lane=wave.lane)
        for slab, (source,) in zip(self._slabs, sources, strict=True):
            for position in tile.loaders.offsets("position"):
                swizzled = panel.permute(own_line, own_byte) ^ panel.permute(slab + position, 0)
                for first in range(0, tile.columns * ELEMENT_BYTES, panel.line_bytes):
                    offset = (own_position + position) * self._strides[0] + swizzled + first
                    offset = masked(offset, less(swizzled, self._depth * ELEMENT_BYTES - first))
                    at = start + first * tile.positions + (slab + position) * panel.line_bytes
                    wave.load_to_lds(at, source.buffer, offset, ACCESS_BYTES, region, self._caching)

    def _first_position(self, turn: Int) -> Int:
        return self._wave.materialize(
            self._trips.start(turn) + self._wave.index * self._tile.stretch
        )

    def _parts(self, position: Int, count: Int) -> list[tuple[Int, Int, Int]]:
        """For each page that a slab may touch: where its part starts in the page and in the slab,
        and its length."""
        tile, paging = self._tile, self._tile.stream.paging
        if not paging:
            return [(position, 0, count)]
        if not tile.straddles:
            return [(0 if tile.slab == paging.slots else position % paging.slots, 0, count)]
        slot = position % paging.slots
        early = minimum(count, maximum(paging.slots - slot, 0))
        return [(slot, 0, early), (0, early, maximum(count - early, 0))]

    def _look_up(self, turn: Int) -> None:
        wave, tile, paging = self._wave, self._tile, self._tile.stream.paging
        assert paging
        start, words = self._first_position(turn), iter(self._pages)
        for slab, following in itertools.product(self._slabs, range(1 + tile.straddles)):
            entry = (start + slab) // paging.slots + following
            if tile.stretch % paging.slots == 0 and not tile.straddles:
                entry = start // paging.slots + slab // paging.slots
            wave.load(next(words), self._table, entry * self._entry_bytes, 4)

    def _source(self, position: Int, first: Int, count: Int, page: Int | None) -> SlabSource:
        start, paging = self._start, self._tile.stream.paging
        if paging and page is not None:
            count = select(less(-1, page), select(less(page, self._page_count), count, 0), 0)
            start = self._addressing.moved(start, paging.page_axis, maximum(page, 0))
        start = self._addressing.moved(start, self._dimension, position)
        size: Int = OUT_OF_RANGE
        if self._ends_by_size:
            size = maximum(count - 1, 0) * self._strides[0] + self._depth * self._bytes
        return SlabSource(self._wave.buffer(start, select(count, size, 0)), first, count)

    @property
    def _ends_by_size(self) -> bool:
        """Whether lanes need no mask for their positions. If a tensor's rows overlap, those past
        the end may then read earlier ones in place of zeros, which is as harmless."""
        return self._tile.is_contiguous and not self._tile.straddles

    def _load(self, into: Registers, source: SlabSource, position: int, column: int) -> None:
        wave, tile = self._wave, self._tile
        own_position, own_column = (
            tile.loaders.position(axis, lane=wave.lane) for axis in tile.loaders.digits
        )
        row = own_position + position - source.first
        tests = [less(own_column, self._depth - column)]
        if not self._ends_by_size:
            tests += [less(-1, row), less(row, source.length)]
        if not tile.is_contiguous:  # so that the offsets are not invariants, with a register each
            own_column = select(source.length, own_column, 0)
        offset = maximum(row, 0) * self._strides[0] + own_column * self._strides[1]

        def load(into: Registers, column: int, count: int) -> None:
            at = masked(offset + column * self._strides[1], *tests)
            wave.load(into, source.buffer, at, count * self._bytes, self._caching)

        if tile.is_contiguous:
            with wave.scope(tile.straddles):
                load(into, column, tile.piece.columns)
            return
        words = [wave.registers(1) for _ in range(tile.piece.columns)]
        for i, word in enumerate(words):
            with wave.scope():
                load(word, column + i, 1)
        wave.gather([field for word in words for field in bytes_of(word, 0, self._bytes)], into)

    def _elements(self, row: Registers) -> list[list[Field]]:
        size = self._bytes
        return [bytes_of(row, i * size, size) for i in range(self._tile.piece.columns)]

    def _widened(self, bytes_: Sequence[Field]) -> Registers:
        source, dtype = self._tile.stream.tensor.dtype, self._tile.geometry.chain.dtype
        if source is dtype:
            return self._wave.gather(bytes_)
        return Dequantiser(self._wave).dequantised(bytes_, source, dtype, None, None)
