"""One trip's tile of a stream: who loads which part, where it lies in LDS, and who reads it.

A *position* counts along the loop's axis, and a *column* across it. In LDS a tile is *lines* of
bytes, cut into panels of at most 128 bytes. A line is a position's columns, unless the tile is
transposed on its way in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rocroller.amd.chain.geometry import ELEMENT_BYTES, RUN, ChainGeometry
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.transposes import addressed, transposed_run
from rocroller.expr import Int, ceil_div, divisor
from rocroller.layout import LANE, REGISTER, Digit, Layout, SharedLayout
from rocroller.program.chains import Stream

PANEL_BYTES = 128  # also what LDS writes in one cycle, on every chip
LEAST_PAGE = 16

Origin = Callable[[Any, Any], tuple[Any, Any]]  # a wave's lane's first line and byte


class LanePiece(NamedTuple):
    """The adjacent positions and columns that a lane loads together, and the lanes along each."""

    positions: int
    columns: int
    position_lanes: int
    column_lanes: int

    @property
    def wave_columns(self) -> int:
        return self.columns * self.column_lanes


class PanelAccess(NamedTuple):
    """`width` bytes of LDS, this far from the lane's own line and byte."""

    line: int
    byte: int
    width: int


@dataclass(frozen=True)
class StreamTile:
    """`is_summed` says that its dot runs over the positions. A direct tile skips the registers."""

    geometry: ChainGeometry
    stream: Stream
    is_summed: bool
    is_direct: bool

    @property
    def positions(self) -> int:
        return self.geometry.chain.loop.span.extent

    @property
    def stretch(self) -> int:
        """The adjacent positions that one wave loads."""
        return self.positions // self.geometry.waves

    @property
    def slab(self) -> int:
        """Of those, the ones that share a buffer descriptor, or two if the slab `straddles`."""
        return max(self._in_one_page, min(self.stretch, LEAST_PAGE))

    @property
    def straddles(self) -> bool:
        return self.slab > self._in_one_page

    @property
    def is_contiguous(self) -> bool:
        return self.stream.window.contiguous == self.stream.across.axis

    @property
    def is_written_transposed(self) -> bool:
        return self.is_summed and not self.geometry.reads_transposed

    @property
    def is_read_transposed(self) -> bool:
        return self.is_summed and self.geometry.reads_transposed

    @property
    def columns(self) -> int:
        """With the padding, which holds zeros."""
        return self._padded(self.piece)

    @property
    def size(self) -> int:
        return self.positions * self.columns * ELEMENT_BYTES

    @cached_property
    def pieces(self) -> list[LanePiece]:
        """Those that a slab can be cut in."""
        lanes, found = self.geometry.target.wave_size, []
        heights = (2, 4, 8) if self.is_written_transposed else (1,)
        for positions, columns, across in itertools.product(heights, (2, 4, 8), (2, 4, 8, 16, 32)):
            piece = LanePiece(positions, columns, lanes // across, across)
            is_one_panel = columns == RUN and piece.wave_columns * ELEMENT_BYTES <= PANEL_BYTES
            if positions * piece.position_lanes <= self.slab:
                found += [piece] if is_one_panel or not self.is_direct else []
        return found

    @cached_property
    def piece(self) -> LanePiece:
        """The one with the least padding, then with whole cache lines and the fewest accesses."""

        def cost(piece: LanePiece) -> tuple[float, ...]:
            line = min(piece.wave_columns * self.stream.tensor.dtype.bits // 8, PANEL_BYTES)
            writes = piece.positions if self.is_written_transposed else piece.columns
            accesses = 1 / piece.columns + 1 / writes
            return self._padded(piece), -line, accesses, -piece.position_lanes, -piece.positions

        return min(self.pieces, key=cost)

    @cached_property
    def loaders(self) -> Layout:
        """Of one slab. The lanes that write LDS together cover all its banks."""
        piece = self.piece
        low = min(piece.column_lanes, PANEL_BYTES // ACCESS_BYTES)
        if not self.is_written_transposed:
            low = piece.column_lanes
        position = (
            Digit(REGISTER, piece.positions),
            Digit(LANE, piece.position_lanes, low),
            Digit(REGISTER, self.slab // (piece.positions * piece.position_lanes)),
        )
        column = (
            Digit(REGISTER, piece.columns),
            Digit(LANE, low),
            Digit(LANE, piece.column_lanes // low, low * piece.position_lanes),
            Digit(REGISTER, self.columns // piece.wave_columns),
        )
        return Layout({"position": position, "column": column})

    def in_lds(self, position: Any, column: Any) -> tuple[Any, Any]:
        """An element's line and byte."""
        line, along = (column, position) if self.is_written_transposed else (position, column)
        return line, along * ELEMENT_BYTES

    def writer(self, wave: Any, lane: Any) -> tuple[Any, Any]:
        position, column = (self.loaders.position(axis, lane=lane) for axis in self.loaders.digits)
        return self.in_lds(wave * self.stretch + position, column)

    def reader(self, wave: Any, lane: Any) -> tuple[Any, Any]:
        geometry, size = self.geometry, self.geometry.instruction.size
        row, group = geometry.instruction.row_of_a(lane), lane // size % geometry.k_groups
        if not self.is_read_transposed:
            return geometry.line(self.tile_axis, wave, row), group * geometry.run * ELEMENT_BYTES
        row, group, line = addressed(geometry.target, 8 * ELEMENT_BYTES, lane, row, group)
        position = group * geometry.run + line
        return self.in_lds(position, geometry.line(self.tile_axis, wave, row))

    @property
    def tile_axis(self) -> str:
        """The one that its dot's results have."""
        return (self.stream.across if self.is_summed else self.geometry.chain.loop.span).axis

    @cached_property
    def fragments(self) -> list[tuple[int, int]]:
        """The step along k and the tile of results, for each of its dot's fragments in turn."""
        depth = self.positions if self.is_summed else self.stream.across.extent
        steps, tiles = ceil_div(depth, self.geometry.step), self.geometry.tiles(self.tile_axis)
        return list(itertools.product(range(steps), range(tiles)))

    @property
    def products(self) -> int:
        """A wave's matrix instructions in its dot."""
        geometry = self.geometry
        return len(self.fragments) * geometry.row_tiles * geometry.run // geometry.lane_k

    def fragment(self, step: int, tile: int) -> list[PanelAccess]:
        """The reads that fill one fragment, in order."""
        geometry = self.geometry
        start = geometry.tile_start(self.tile_axis, tile)
        length = (
            transposed_run(geometry.target, 8 * ELEMENT_BYTES) if self.is_read_transposed else RUN
        )
        ks = range(step * geometry.step, step * geometry.step + geometry.run, length)
        places = (self.in_lds(k, start) if self.is_summed else self.in_lds(start, k) for k in ks)
        return [PanelAccess(*place, length * ELEMENT_BYTES) for place in places]

    @cached_property
    def rows(self) -> list[tuple[int, int]]:
        """The position and the first column of each run of columns that a lane loads."""
        slabs, loaders = range(0, self.stretch, self.slab), self.loaders
        positions = [slab + at for slab in slabs for at in loaders.offsets("position")]
        return list(itertools.product(positions, loaders.offsets("column")[:: self.piece.columns]))

    @cached_property
    def writes(self) -> list[PanelAccess]:
        """A lane's, a piece at a time."""
        corners = [self.in_lds(*at) for at in self.rows if at[0] % self.piece.positions == 0]
        lines = range(self.piece.columns if self.is_written_transposed else 1)
        return [
            PanelAccess(line + i, byte, self.write_width) for line, byte in corners for i in lines
        ]

    @property
    def write_width(self) -> int:
        piece = self.piece
        return (piece.positions if self.is_written_transposed else piece.columns) * ELEMENT_BYTES

    @cached_property
    def panel(self) -> SharedLayout:
        """Swizzled for the reads, and for the writes if those go down the lines."""
        target = self.geometry.target
        along = self.positions if self.is_written_transposed else self.piece.wave_columns
        plain = SharedLayout(min(along * ELEMENT_BYTES, PANEL_BYTES), ACCESS_BYTES)
        groups = np.array(target.lds_lane_groups(self.fragment(0, 0)[0].width))
        places = [np.array(np.broadcast_arrays(*self.reader(0, groups)))]
        if self.is_written_transposed:
            lanes = np.arange(target.wave_size).reshape(-1, PANEL_BYTES // self.write_width)
            places.append(np.array(np.broadcast_arrays(*self.writer(0, lanes))))
        most = max(each.shape[-1] for each in places)
        line, byte = np.concatenate([np.tile(x, most // x.shape[-1]) for x in places], axis=1)
        return plain.without_conflicts(line, byte % plain.line_bytes, target.lds_banks)

    def address(self, origin: Origin, wave: Int, lane: Int, access: PanelAccess) -> tuple[Int, int]:
        """A lane's part, which many accesses share, and a constant.

        Those of the origin and of the access have no bit in common, and the swizzle is linear.
        """
        panel, width = self.panel, self.panel.line_bytes
        size = width * (self.columns if self.is_written_transposed else self.positions)
        line, byte = origin(wave, lane)
        flips = panel.permute(access.line, access.byte % width)
        shared = flips & self._bits(origin)
        own = byte // width * size + line * width + (panel.permute(line, byte % width) ^ shared)
        return own, access.byte // width * size + access.line * width + flips - shared

    def _bits(self, origin: Origin) -> int:
        """Those that some lane sets in its place within a line."""
        if origin.__name__ not in self._known_bits:
            lanes = self.geometry.target.wave_size
            line, byte = origin(*np.divmod(np.arange(self.geometry.waves * lanes), lanes))
            places = self.panel.permute(line, byte % self.panel.line_bytes)
            self._known_bits[origin.__name__] = int(np.bitwise_or.reduce(places))
        return self._known_bits[origin.__name__]

    @cached_property
    def _known_bits(self) -> dict[str, int]:
        return {}

    @property
    def _in_one_page(self) -> int:
        paging, first = self.stream.paging, self.geometry.chain.loop.first
        return math.gcd(self.stretch, paging.slots, divisor(first)) if paging else self.stretch

    def _padded(self, piece: LanePiece) -> int:
        needed = self.geometry.layout.extent(self.stream.across.axis)
        return ceil_div(needed, piece.wave_columns) * piece.wave_columns
