"""The epilogue's layout, and with it all of shared memory."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from rocroller.command import Node, Tensor
from rocroller.command.node import in_order
from rocroller.dtypes import f32
from rocroller.hopper.registers import even_registers, shared_out_registers
from rocroller.hopper.staging import LINE_BYTES, Panels, aligned, has_tensor_map
from rocroller.hopper.tiling import ROWS, WARPGROUP, Tiling
from rocroller.program.ir import roots_of
from rocroller.program.values import Window
from rocroller.solution.solution import shares_tiles

BARRIER_BYTES = 512
WARP_COLUMNS = 64  # of a vector, that a warp holds in one register for each lane
_MAX_EARLY_REGISTERS = 16
_BESIDE_BUSIEST_PRODUCER = (208, 88)  # the registers of two consumers, and its own


def wide_chunk(columns: int, is_transposed: bool) -> int:
    """A chunk's columns where registers set no limit. Each chunk costs two barriers."""
    if columns % 32 == 0:
        return math.gcd(columns, 64)
    step = 8 if is_transposed else 16  # lines of the output stay whole sectors
    return next((width for width in range(112, 0, -step) if columns % width == 0), 8)


def _register_bits(tensor: Tensor) -> int:
    """What an element takes. Unaligned ones are moved singly, each in a register of its own."""
    return tensor.dtype.bits if tensor.align == 16 else max(tensor.dtype.bits, 32)


class HopperPlan(Tiling):
    """The epilogue works through a warpgroup's sums in chunks of 64 rows."""

    @cached_property
    def _matrices(self) -> list[Window]:
        windows = [] if self.quantises else self.dots.epilogue_windows
        return [window for window in windows if len(window.axes) == 2]

    @property
    def input_matrices(self) -> list[Window]:
        return [load.source for load in self._loads if load.source in self._matrices]

    @cached_property
    def chunk_columns(self) -> int:
        """Fewer where registers are short, and where a split of K must share chunks out evenly."""
        bits = [_register_bits(window.tensor) for window in self._matrices] or [0]
        roomy = (
            max(bits) <= 16
            and sum(bits) <= 32
            and self.accumulators + 64 < self.accumulator_registers
        )
        most = 64 if roomy else 32 if sum(bits) <= (32 if self.copies else 64) else 16
        extent, splits = self.warpgroup_tile[self.column_axis], self.cluster_splits
        if self.spill_bytes:  # which need the room
            most = min(most, 32)
        elif sum(bits) <= 16 and splits == 1 and not self.solution.ping_pong:
            return wide_chunk(
                extent, any(w.contiguous == self.row_axis for w in self._matrices[:1])
            )
        columns = math.gcd(extent, most)
        while columns > 16 and self.tile_warpgroups * self._chunks_of(columns) % splits:
            columns //= 2
        return columns

    @cached_property
    def chunk_bytes(self) -> int:
        """Shared memory for a chunk of any one tensor."""
        staged = filter(self._can_stage, self._matrices)
        return aligned(max((self.chunk_layout(window).size for window in staged), default=1))

    @property
    def chunks(self) -> int:
        return self._chunks_of(self.chunk_columns)

    @property
    def chunk_accumulators(self) -> int:
        """A thread's registers of one chunk."""
        return self.accumulators // self.chunks

    def _chunks_of(self, columns: int) -> int:
        return math.prod(self.warpgroup_tile.values()) // (ROWS * columns)

    def chunk_corner(self, chunk: Any) -> dict[str, Any]:
        """Chunks go down the rows first, so that what a column needs is not held for long."""
        blocks = self.warpgroup_tile[self.row_axis] // ROWS
        row, column = chunk % blocks * ROWS, chunk // blocks * self.chunk_columns
        return {self.row_axis: row, self.column_axis: column}

    def chunk_layout(self, window: Window) -> Panels:
        extents = {self.row_axis: ROWS, self.column_axis: self.chunk_columns}
        inner, element = str(window.contiguous), window.tensor.dtype.bits // 8
        span = math.gcd(extents[inner] * element, LINE_BYTES)
        panels = extents[inner] * element // span
        outer = self.dots.other_axis(inner)
        return Panels(inner, outer, element, span, extents[outer], panels)

    def _can_stage(self, window: Window) -> bool:
        fits = has_tensor_map(window) and window.tensor.dtype.bits <= 32
        return fits and self.chunk_layout(window).span >= 16

    @cached_property
    def staged_outputs(self) -> list[Window]:
        outputs = [store.window for store in self.dots.stores]
        return (
            list(filter(self._can_stage, outputs))
            if self.solution.store_lds and not self.quantises
            else []
        )

    # Each of the epilogue's inputs takes the first of these ways that is open to it.

    @cached_property
    def _loads(self) -> list[Node]:
        """An epilogue that quantises makes its own."""
        roots = [] if self.quantises else roots_of(self.dots.stores)
        return [node for node in in_order(roots) if node.op == "load"]

    @cached_property
    def _tma_loads(self) -> list[Node]:
        return [load for load in self._loads if self._can_stage(load.source)]

    @cached_property
    def early_loads(self) -> list[Node]:
        """Vectors and scalars that wait in registers during the main loop."""
        found = []
        room: float = min(self.idle_registers + 2, _MAX_EARLY_REGISTERS)
        for load in self._loads:
            if (count := self._early_registers(load.source)) <= room:
                found.append(load)
                room -= count
        return found

    def _early_registers(self, window: Window) -> float:
        tensor, extents = window.tensor, self.warpgroup_tile
        if self.column_axis not in window.axes:
            return 2 * extents[self.row_axis] // ROWS if self.row_axis in window.axes else 1
        if window in self._matrices or self.cluster_splits > 1 or tensor.dtype.bits > 32:
            return math.inf
        is_packed = tensor.align == 16 and tensor.dtype.bits < 32 and not window.ragged
        return math.ceil(extents[self.column_axis] / WARP_COLUMNS) * (1 if is_packed else 2)

    @property
    def buffers_per_chunk(self) -> int:
        return max(len(self._tma_loads), len(self.staged_outputs))

    @property
    def whole_tile_bytes(self) -> int:
        """Of the buffers that let matrices wait in shared memory; 0 if none could."""
        if not (self._tma_loads and self.staged_outputs) or self.cluster_splits > 1:
            return 0
        return self.consumers * self.chunks * self.buffers_per_chunk * self.chunk_bytes

    @cached_property
    def buffered_loads(self) -> list[Node]:
        """Matrices that wait in the buffers for stores during the main loop."""
        return self._tma_loads if 0 < self.whole_tile_bytes <= self._room else []

    @cached_property
    def prefetched_loads(self) -> list[Node]:
        """Matrices that TMA brings as far as L2."""
        return [] if self.copies or self.buffered_loads else self._tma_loads

    @cached_property
    def staged_loads(self) -> list[Node]:
        """Matrices that follow a tile's last K step through the ring."""
        solution = self.solution
        if solution.ping_pong or shares_tiles(solution):
            return []
        return self.prefetched_loads[
            : self.stage_bytes // (self.tile_warpgroups * self.chunk_bytes)
        ]

    @cached_property
    def direct_loads(self) -> list[Node]:
        """The rest, which threads read when they need them."""
        others = {*self.early_loads, *self.buffered_loads, *self.staged_loads}
        return [load for load in self._loads if load not in others]

    @cached_property
    def chunks_per_stage(self) -> int:
        return self.stage_bytes // (
            self.tile_warpgroups * self.chunk_bytes * len(self.staged_loads)
        )

    def staged_offset(self, load: Node, chunk: Any, consumer: Any) -> Any:
        """Where in its stage a consumer finds a chunk of an input."""
        box = chunk % self.chunks_per_stage * len(self.staged_loads) + self.staged_loads.index(load)
        return (box * self.tile_warpgroups + consumer) * self.chunk_bytes

    # Shared memory holds the ring, each consumer's buffers for stores, the barriers, the scales
    # and the spills.

    @property
    def ring_bytes(self) -> int:
        """Partial sums of split-K take the ring's place when the last step is done."""
        splits = self.cluster_splits
        chunks = self.tile_warpgroups * self.chunks
        parts = chunks + -chunks % splits if splits > 1 else 0
        part_bytes = self.chunk_accumulators * WARPGROUP * 4
        return max(self.solution.stages * self.stage_bytes, parts * part_bytes)

    @property
    def _spare_bytes(self) -> int:
        tables = self.solution.stages * self.table_bytes
        return self.target.lds_bytes - self.ring_bytes - BARRIER_BYTES - tables

    @cached_property
    def realigns(self) -> bool:
        """Where the spills have no room, threads copy misaligned operands element by element."""
        buffers = self.consumers * self.chunk_bytes if self.staged_outputs else 0
        return 0 < self.solution.stages * self.spill_bytes <= self._spare_bytes - buffers

    @property
    def uses_cp_async(self) -> bool:
        return bool(self.scale_tables or self.gathered_operands) or self.realigns

    @property
    def stores_operands(self) -> bool:
        """Whether the producer's threads store any of an operand from their registers."""
        return self.interleaves or (self.copies and not (self.realigns and self.only_misaligned))

    @property
    def registers(self) -> tuple[int, int]:
        """For each consumer thread and each producer thread; 0 for an even share."""
        if self.copies and self.stores_operands:
            return even_registers(self.threads), 0
        is_busiest = self.interleaves and self.gathered_operands and self.consumers == 2
        if is_busiest and self.idle_registers >= 64:
            return _BESIDE_BUSIEST_PRODUCER
        held = self.loop_registers if self.dtype is f32 else self.accumulators
        return shared_out_registers(self.consumers, held, self.has_busy_producer)

    @property
    def _spills_bytes(self) -> int:
        return self.solution.stages * self.spill_bytes if self.realigns else 0

    @property
    def _room(self) -> int:
        return self._spare_bytes - self._spills_bytes

    @cached_property
    def store_buffers(self) -> int:
        """For each consumer: as many as fit, up to a whole tile's."""
        if self.buffered_loads:
            return self.chunks * self.buffers_per_chunk
        fitting = max(self._room // (self.consumers * self.chunk_bytes), 1)
        return min(fitting, self.chunks * len(self.staged_outputs))

    @property
    def barriers_start(self) -> int:
        return self.ring_bytes + self.consumers * self.store_buffers * self.chunk_bytes

    @property
    def tables_start(self) -> int:
        return self.barriers_start + BARRIER_BYTES

    @property
    def spills_start(self) -> int:
        return self.tables_start + self.solution.stages * self.table_bytes

    @property
    def shared_bytes(self) -> int:
        return self.spills_start + self._spills_bytes
