"""The main loop's layout: who holds which sums, and how a stage lies in shared memory.

`wgmma` multiplies 64 rows by 8 to 256 columns. Its rows run along m or along n, whichever fits the
tile, so a product with 16 rows of output wastes nothing.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from rocroller.dtypes import FP8_TYPES, DType, f32
from rocroller.hopper.memory import word_count
from rocroller.hopper.registers import SPARE_REGISTERS, even_registers, room_for_sums
from rocroller.hopper.scales import ScaleTable
from rocroller.hopper.staging import (
    LINE_BYTES,
    PIECE,
    Panels,
    StagedDot,
    StagedOperand,
    aligned,
    has_tensor_map,
    is_gathered_whole,
)
from rocroller.program.dots import DotLoop, Factor
from rocroller.program.values import Window
from rocroller.solution.solution import Solution
from rocroller.target import Target

WARPGROUP = 128  # threads
ROWS = 64  # of one wgmma
DEPTH_BYTES = 32  # of one wgmma


_COPY_REGISTERS = 16  # more spare ones, where the producer copies an operand
_DEQUANTISING_REGISTERS = 12
CODES_DEPTH = 64  # the least for which a line of 4-bit codes is as long as TMA's swizzle needs
INTERLEAVED_DEPTH = 32  # of 4-bit codes, that gives each of a row's four lanes a word
MOST_INTERLEAVED = 48  # lines of activations. Reordering more costs what it saves


@dataclass(frozen=True)
class Tiling:
    """A loop of dots, cut up as a Solution says."""

    dots: DotLoop
    solution: Solution
    target: Target

    @property
    def axes(self) -> tuple[str, str]:
        return self.dots.axes

    @property
    def k(self) -> str:
        return self.dots.depth_axis

    @cached_property
    def dtype(self) -> DType:
        """Of an operand as it is multiplied. All have its width."""
        return self.dots.types.a

    @cached_property
    def tile(self) -> dict[str, int]:
        return self.dots.tile

    @cached_property
    def waves(self) -> dict[str, int]:
        return dict(zip(self.axes, self.solution.waves, strict=True))

    @cached_property
    def cluster(self) -> dict[str, int]:
        splits = self.solution.split_k if self.solution.split_in_cluster else 1
        return dict(zip(self.tile, (*self.solution.cluster, splits), strict=True))

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster.values())

    @property
    def cluster_splits(self) -> int:
        """Workgroups of one cluster that share K."""
        return self.cluster[self.k]

    @cached_property
    def warpgroup_tile(self) -> dict[str, int]:
        """One warpgroup's part of the tile."""
        return {axis: self.tile[axis] // self.waves[axis] for axis in self.axes}

    @property
    def tile_warpgroups(self) -> int:
        """Warpgroups that work on one tile."""
        return math.prod(self.solution.waves)

    @property
    def consumers(self) -> int:
        return self.tile_warpgroups * (2 if self.solution.ping_pong else 1)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP

    @property
    def promotes(self) -> bool:
        """Whether sums move to f32 registers as they go: wgmma keeps 14 bits of an fp8 sum, and
        knows nothing of block scales."""
        return self.dtype in FP8_TYPES or self.dots.types.scaled_depth > 0

    @cached_property
    def quantises(self) -> bool:
        """Whether the epilogue does. A block's elements must then be columns of one row."""
        program = self.dots.program
        return bool(program.block_reductions) or any(x.op == "encode" for x in program.nodes)

    @cached_property
    def weights_axis(self) -> str | None:
        """One whose operands wgmma could take from registers, where its rows run along it."""

        def suits(factor: Factor) -> bool:
            window = factor.window
            by_tma = has_tensor_map(window) and window.contiguous == self.k
            return by_tma and bool(factor.dequantised) and window.tensor.dtype.bits in (4, 8)

        found = (axis for axis in self.axes[::-1] if all(map(suits, self._factors(axis))))
        return None if self.dots.opening or self.quantises else next(found, None)

    @cached_property
    def takes_codes(self) -> bool:
        """Whether TMA brings the rows' codes as they are stored, and consumers dequantise them."""
        return self.row_axis == self.weights_axis and self.tile[self.k] % CODES_DEPTH == 0

    @cached_property
    def interleaves(self) -> bool:
        """Whether the producer reorders the k of the columns' operand, once TMA has brought it.

        In each 32, k = 8t + 4h + j goes to 8j + 2t + h. Lane t of a row then needs the t-th word of
        its codes, and the two that share a register are 16 bits apart in it.
        """
        if not self.takes_codes or self.copies or self.cluster[self.row_axis] > 1:
            return False
        if self.solution.fixed_order:  # since each wgmma would then sum other k than in a wide tile
            return False
        are_nibbles = all(x.window.tensor.dtype.bits == 4 for x in self._factors(self.row_axis))
        are_along_k = all(self._inner(x) == self.k for x in self._factors(self.column_axis))
        return are_nibbles and are_along_k and self.tile[self.column_axis] <= MOST_INTERLEAVED

    @property
    def group_depth(self) -> int:
        """The k of one group of wgmma. Of codes, one group is dequantised while another runs."""
        depth = self.tile[self.k]
        if scaled_depth := self.dots.types.scaled_depth:
            return math.gcd(scaled_depth, depth)
        return math.gcd(depth // 2, CODES_DEPTH) if self.takes_codes else depth

    def granules(self, factor: Factor) -> dict[str, int]:
        """For each of its axes, the longest even parts of a warpgroup's step with one scale."""
        extents = {**self.warpgroup_tile, self.k: self.tile[self.k]}
        extents[self.row_axis] &= -extents[self.row_axis]  # its warps take turns in each 64 rows
        sizes = zip(factor.window.span_axes, factor.block, strict=True)
        return {axis: math.gcd(block, extents[axis]) for axis, block in sizes}

    @cached_property
    def row_axis(self) -> str:
        """The axis that has the fewer rows, since wide instructions read the least."""
        if given := self.solution.instruction:
            return self.axes[0] if given[0] == ROWS else self.axes[1]
        extents = self.warpgroup_tile
        if self.quantises:
            return self.axes[0]
        if self.weights_axis and extents[self.weights_axis] % ROWS == 0:
            return self.weights_axis
        if self.dtype is f32:  # a thread loads a 32nd of the rows, and a quarter of the columns
            return min(self.axes, key=lambda axis: (extents[axis] % ROWS != 0, -extents[axis]))
        # An axis counts once for each of its operands, since their columns may be joined.
        operands = {axis: len(self._factors(axis)) for axis in self.axes}
        return min(self.axes, key=lambda a: (extents[a] % ROWS != 0, extents[a] * operands[a]))

    @property
    def column_axis(self) -> str:
        return self.dots.other_axis(self.row_axis)

    @property
    def depth(self) -> int:
        """The k of one wgmma."""
        return DEPTH_BYTES * 8 // self.dtype.bits

    @cached_property
    def columns(self) -> int:
        """The columns that one wgmma gives to one dot."""
        if given := self.solution.instruction:
            return given[self.axes.index(self.column_axis)]
        whole = self.warpgroup_tile[self.column_axis]
        widths = [n for n in range(256, 0, -8) if whole % n == 0 and self.is_width(n)]
        room = self.accumulator_registers - self.accumulators - self.scale_registers
        roomy = [n for n in widths if self.promotes and n // 2 <= room]
        return (roomy or widths or [whole])[0]

    def is_width(self, columns: int) -> bool:
        transposed = any(self._inner(each) != self.k for each in self._factors(self.column_axis))
        step = 16 if transposed or (self.dtype.kind != "float" and columns > 32) else 8
        # ptxas wants one wgmma to fit the registers that a thread starts with.
        widest = min(2 * (even_registers(self.threads) - SPARE_REGISTERS - 8), 256)
        return columns <= widest and columns % step == 0

    @cached_property
    def operands(self) -> dict[Factor, StagedOperand]:
        """In the order that they lie in a stage."""
        operands, start = {}, 0
        one_wgmma = {self.k: self.tile[self.k], self.row_axis: ROWS, self.column_axis: self.columns}
        for axis in self.axes:
            multicast = self.cluster[self.dots.other_axis(axis)]
            for factor in self._factors(axis):
                inner, by_tma = self._inner(factor), self._by_tma(factor)
                outer = axis if inner == self.k else self.k
                bits = (factor.window.tensor.dtype if by_tma else self.dtype).bits
                span = math.gcd(one_wgmma[inner] * bits // 8, LINE_BYTES)
                panels, packing = self.tile[inner] * bits // (8 * span), max(8 // bits, 1)
                sizes = bits * packing // 8, span, self.tile[outer], panels, packing
                layout = Panels(inner, outer, *sizes)
                operand = StagedOperand(factor, axis, layout, start, multicast, by_tma)
                operands[factor] = operand
                start += aligned(layout.size)
        return operands

    @cached_property
    def opening_operands(self) -> list[StagedOperand]:
        """Those of an opening loop. They take the places of the main loop's in a stage."""
        if not self.dots.opening:
            return []
        return [
            operand._replace(factor=factor, by_tma=self._by_tma(factor))
            for operand, factor in zip(self.operands.values(), self._opening_factors, strict=True)
        ]

    @property
    def all_operands(self) -> list[StagedOperand]:
        return [*self.operands.values(), *self.opening_operands]

    @cached_property
    def _opening_factors(self) -> list[Factor]:
        return self.dots.opening.dots.all_factors if self.dots.opening else []

    @cached_property
    def uses_tma(self) -> bool:
        return any(each.by_tma for each in self.all_operands)

    @cached_property
    def staged_dots(self) -> list[StagedDot]:
        row_side = self.axes.index(self.row_axis)
        return [
            StagedDot(
                self.operands[dot.factors[row_side]],
                self.operands[dot.factors[1 - row_side]],
                dot.accumulator,
            )
            for dot in self.dots.dots
        ]

    @cached_property
    def joins_dots(self) -> bool:
        """Whether one wgmma serves all dots, so that it reads their common rows only once.

        Their columns' operands must then follow each other in a stage, as if they were one.
        """
        dots, layout = self.staged_dots, self.staged_dots[0].columns.layout
        follow = all(
            (later.rows, later.columns.layout) == (earlier.rows, layout)
            and later.columns.start == earlier.columns.start + layout.size
            and later.accumulator != earlier.accumulator
            for earlier, later in itertools.pairwise(dots)
        )
        are_whole = (layout.inner, layout.panels, layout.lines) == (self.k, 1, self.columns)
        is_free = not (self.solution.instruction or self.promotes)
        return follow and are_whole and is_free and self.is_width(len(dots) * self.columns)

    @cached_property
    def copies(self) -> bool:
        """Whether the producer's threads must move an operand, because TMA cannot."""
        factors = *self.dots.all_factors, *self._opening_factors
        return not all(self._by_tma(each) or is_gathered_whole(each) for each in factors)

    @cached_property
    def gathered_operands(self) -> list[StagedOperand]:
        """Those that threads bring too, but by asynchronous copies, as quickly as TMA would."""
        return [each for each in self.operands.values() if is_gathered_whole(each.factor)]

    @property
    def accumulators(self) -> int:
        """Registers of each consumer thread."""
        return len(self.dots.results) * math.prod(self.warpgroup_tile.values()) // WARPGROUP

    @property
    def loop_registers(self) -> int:
        """The accumulators, and any partial sums, operands and scales."""
        if self.dtype is f32:
            return self.accumulators + self.warpgroup_tile[self.column_axis]
        extra = self.columns // 2 if self.promotes else 0
        if self.takes_codes:  # two groups' values
            rows = len(self._factors(self.row_axis)) * self.warpgroup_tile[self.row_axis]
            extra = rows * self.group_depth // WARPGROUP + _DEQUANTISING_REGISTERS
        return self.accumulators + extra + self.scale_registers

    @property
    def idle_registers(self) -> int:
        """During the loop. One of f32 also uses those for a thread's rows, if it can get them."""
        rows = self.warpgroup_tile[self.row_axis] // 8 if self.dtype is f32 else 0
        return self.accumulator_registers - self.loop_registers - rows

    @cached_property
    def scale_tables(self) -> dict[Window, ScaleTable]:
        """Of the scales and zero points that consumers apply. Each stage has a set."""
        factors = self.dots.all_factors if self.dots.types.scaled_depth else []
        tables, start = {}, 0
        for factor in self._factors(self.row_axis) if self.takes_codes else factors:
            for window in (factor.scale, factor.zero):
                if isinstance(window, Window) and window not in tables:
                    tables[window] = ScaleTable.of(window, self.tile, self.granules(factor), start)
                    start += tables[window].size
        return tables

    @property
    def table_bytes(self) -> int:
        return sum(table.size for table in self.scale_tables.values())

    @cached_property
    def _spill_sizes(self) -> dict[int, int]:
        """A piece for each line of each misaligned operand, by that operand's start in a stage."""
        misaligned = (each for each in self.all_operands if each.is_misaligned)
        return {x.start: PIECE * x.layout.panels * x.layout.lines for x in misaligned}

    @cached_property
    def only_misaligned(self) -> bool:
        """Whether nothing else keeps any operand from TMA."""
        others = (each for each in self.all_operands if each not in self.gathered_operands)
        return all(each.by_tma or each.is_misaligned for each in others)

    @property
    def spill_bytes(self) -> int:
        return sum(self._spill_sizes.values())

    def spill_offset(self, operand: StagedOperand) -> int:
        return sum(size for start, size in self._spill_sizes.items() if start < operand.start)

    @property
    def fills_together(self) -> bool:
        """Whether all the producer's threads work on each stage."""
        return self.copies or (self._gathers and not self.takes_codes)

    @property
    def _gathers(self) -> bool:
        """Not from `gathered_operands`, since their layouts depend on who fills a stage."""
        return any(map(is_gathered_whole, self.dots.factors(0)))

    @property
    def warps_take_turns(self) -> bool:
        """Whether each of the producer's warps fills its own stages, so that one that waits for
        its loads holds nobody up."""
        starts_copies = bool(self.scale_tables) or self._gathers
        return self.interleaves or (starts_copies and not self.fills_together)

    @property
    def has_busy_producer(self) -> bool:
        """Whether it needs more registers than driving TMA takes."""
        return self.copies or self.warps_take_turns or bool(self.dots.program.groups)

    def read_length(self, table: ScaleTable) -> int:
        """The adjacent entries that a consumer thread needs, and reads at once."""
        if table.inner == self.k:
            differs_by_lane = self.interleaves and table.granules[self.k] < INTERLEAVED_DEPTH
            return 1 if differs_by_lane else table.widest_read
        return 2 if table.inner == self.column_axis and table.granules[table.inner] == 1 else 1

    @cached_property
    def scale_registers(self) -> int:
        """For one read of each of a thread's rows and columns, and each table's address."""
        count, held = 0, {self.row_axis: ROWS // 2, self.column_axis: 4}  # positions for each
        for window, table in self.scale_tables.items():
            (axis,) = {*table.granules} - {self.k}
            lines = self.warpgroup_tile[axis] // max(table.granules[axis], held[axis])
            length = self.read_length(table) if table.inner == self.k else 1
            count += lines * word_count(window.tensor.dtype, length) + 1
        return count

    @property
    def accumulator_registers(self) -> int:
        """The most that the loop may take."""
        if self.copies:
            return even_registers(self.threads) - SPARE_REGISTERS - _COPY_REGISTERS
        return room_for_sums(self.consumers, self.accumulators, self.has_busy_producer)

    @cached_property
    def stage_bytes(self) -> int:
        return sum(aligned(operand.layout.size) for operand in self.operands.values())

    def _factors(self, axis: str) -> list[Factor]:
        return self.dots.factors(self.axes.index(axis))

    def _inner(self, factor: Factor) -> str:
        """wgmma cannot transpose 8-bit operands, so threads turn those as they copy them."""
        return str(factor.window.contiguous) if factor.window.tensor.dtype.bits > 8 else self.k

    def _by_tma(self, factor: Factor) -> bool:
        if factor.dequantised:
            return self.takes_codes and factor in self._factors(self.row_axis)
        return has_tensor_map(factor.window) and factor.window.contiguous == self._inner(factor)
