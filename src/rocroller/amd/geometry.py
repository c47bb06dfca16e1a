"""How a workgroup's tile is divided among waves, lanes and matrix instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rocroller.amd.fit import lane_groups, matrix_instruction
from rocroller.command import SCALE_BLOCK, SHUFFLED_SCALES
from rocroller.layout import REGISTER, WAVE, Digit, Layout, largest_power_of_two
from rocroller.program.dots import DotLoop, Factor
from rocroller.program.values import Window
from rocroller.solution import Solution
from rocroller.target import MatrixInstruction, Target

ACCESS_BYTES = 16  # the widest load or store of one lane
REGROUP_ROWS = 64
MOST_PHASE_REGISTERS = 192  # for the accumulators and two phases of fragments, if sums are scaled


class Phase(NamedTuple):
    """A part of one K tile's products: these instructions along k, for these column tiles."""

    k_steps: range
    columns: range


@dataclass(frozen=True)
class WaveSplit:
    """How one axis of a workgroup's tile is dealt to waves and their matrix instructions.

    A wave has `repeats` adjacent tiles of the instruction's size, whose rows may take turns.
    `order` gives the lowest digits of a position, each taken from the row's or the tile's number.
    With the digits ("row", 4) and ("tile", 2), tile 0 has the positions 0-3, 8-11, 16-19 and so on,
    and tile 1 those between. A lane that holds four results of each then holds eight adjacent ones.
    """

    axis: str
    side: int  # which of a dot's factors runs along it
    waves: int
    repeats: int
    instruction_size: int
    order: tuple[Digit, ...] = ()

    @property
    def wave_extent(self) -> int:
        return self.repeats * self.instruction_size

    @property
    def extent(self) -> int:
        return self.waves * self.wave_extent

    @cached_property
    def layout(self) -> Layout:
        """Of one wave's part, by "tile" and "row"."""
        digits = [*self.order]
        for owner, count in (("row", self.instruction_size), ("tile", self.repeats)):
            used = math.prod(digit.radix for digit in self.order if digit.owner == owner)
            digits.append(Digit(owner, count // used, used))
        return Layout({self.axis: tuple(digits)})

    def position(self, tile: int, row: Any) -> Any:
        """Where a row of one of a wave's tiles lies, from the wave's first."""
        return self.layout.position(self.axis, tile=tile, row=row)

    def digits(self, row: Sequence[Digit], tile_stride: int) -> tuple[Digit, ...]:
        """Those of a wave's part, given a row's, and the registers from one tile to the next."""
        tile = [Digit(REGISTER, self.repeats, tile_stride)]
        return self.layout.refined("row", row).refined("tile", tile).digits[self.axis]


@dataclass(frozen=True)
class Geometry:
    """`rows` is the side that runs along the instruction's rows, where a lane holds adjacent
    results, so it is the output's contiguous axis. `columns` is the other side."""

    target: Target
    instruction: MatrixInstruction
    dots: DotLoop
    rows: WaveSplit
    columns: WaveSplit
    k_waves: int
    k_steps: int  # matrix instructions along k, for one wave and K tile
    k_pack: int  # of them, those whose elements take turns in memory
    step_size: int  # of them, those that one read feeds
    regroup_tiles: int  # row tiles that pass through LDS at once; 0 if none do

    @cached_property
    def sum_steps(self) -> int:
        """Instructions along k whose sum is made apart, and then scaled; 0 if none is."""
        block = self.dots.types.scaled_depth // self.instruction.k
        return block and math.gcd(block, self.step_size)

    @property
    def waves(self) -> int:
        return self.rows.waves * self.columns.waves * self.k_waves

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_size

    @property
    def depth(self) -> int:
        return self.k_waves * self.k_steps * self.instruction.k

    @property
    def k_groups(self) -> int:
        return lane_groups(self.instruction, self.target)

    @property
    def lane_k(self) -> int:
        """Elements of an operand that one lane gives to one instruction."""
        return self.instruction.k // self.k_groups

    @property
    def lane_scales(self) -> int:
        """Along k, those that one lane needs for one instruction."""
        types = self.dots.types
        takes_all = types.is_scaled and self.instruction.takes_whole_scales
        return self.instruction.k // types.scale_format.depth if takes_all else 1

    @property
    def lane_results(self) -> int:
        return self.instruction.lane_results(self.target.wave_size)

    @property
    def tile_instructions(self) -> int:
        """Matrix instructions for one wave and K tile."""
        return len(self.dots.dots) * self.rows.repeats * self.columns.repeats * self.k_steps

    @property
    def tile_cycles(self) -> int:
        return self.tile_instructions * self.instruction.cycles

    @property
    def result_bytes(self) -> int:
        """The accumulators of one instruction, in all lanes."""
        return self.instruction.size**2 * self.dots.dtype.bits // 8

    @property
    def wave_result_bytes(self) -> int:
        return len(self.dots.results) * self.rows.repeats * self.columns.repeats * self.result_bytes

    @property
    def storing_waves(self) -> int:
        return self.waves // self.k_waves

    @property
    def exchange_bytes(self) -> int:
        """LDS in which waves that shared K hand over their sums."""
        return (self.waves - self.storing_waves) * self.wave_result_bytes

    @property
    def regroup_bytes(self) -> int:
        return self.storing_waves * self.regroup_tiles * self.result_bytes

    @cached_property
    def phases(self) -> list[Phase]:
        """If one read covers the whole depth, the columns are halved, to halve their registers."""
        steps = [range(s, s + self.step_size) for s in range(0, self.k_steps, self.step_size)]
        repeats = self.columns.repeats
        width = repeats // 2 if len(steps) == 1 and repeats % 2 == 0 else repeats
        return [Phase(s, range(c, c + width)) for s in steps for c in range(0, repeats, width)]

    @cached_property
    def accumulator_layout(self) -> Layout:
        """A lane's registers count through one instruction's results, then row and column tiles."""
        result, results = self.instruction.result_layout(self.target.wave_size), self.lane_results
        rows = self.rows.digits(result.digits["row"], results)
        columns = self.columns.digits(result.digits["column"], results * self.rows.repeats)
        return self.over_waves(rows, columns)

    def over_waves(self, rows: Sequence[Digit], columns: Sequence[Digit]) -> Layout:
        """The layout of the whole tile, from the digits of one wave's part."""
        return Layout(
            {
                self.rows.axis: (*rows, Digit(WAVE, self.rows.waves)),
                self.columns.axis: (*columns, Digit(WAVE, self.columns.waves, self.rows.waves)),
            }
        )

    def wave_origin(self, split: WaveSplit, wave: Any) -> Any:
        """A wave's first position along a split's axis."""
        index = wave if split is self.rows else wave // self.rows.waves
        return index % split.waves * split.wave_extent

    def k_wave(self, wave: Any) -> Any:
        return wave // self.storing_waves

    def instruction_k(self, bits: int, group: Any, element: int) -> Any:
        """The k, within one instruction, of a lane's element. Only scaled forms fix its runs."""
        run = (16 if bits == 8 else 32) if self.instruction.scaled else self.lane_k
        return element // run * run * self.k_groups + group * run + element % run

    def memory_k(self, step: int, k: Any) -> Any:
        """Where an instruction's k lies in the wave's part of the K tile.

        Any order is right if A, B and the scales agree. This one makes what a lane needs for
        `k_pack` instructions adjacent, so that one access brings it.
        """
        run = SCALE_BLOCK if self.instruction.scaled else self.lane_k
        first = step // self.k_pack * self.k_pack * self.instruction.k + step % self.k_pack * run
        return first + (k if self.k_pack == 1 else k // run * (run * self.k_pack) + k % run)


def reads_transposed(target: Target, factor: Factor, depth_axis: str, path: str) -> bool:
    can_transpose = path != "registers" and factor.dtype.bits in target.transposing_read_bits
    return can_transpose and factor.window.contiguous != depth_axis and not factor.dequantised


def geometry(dots: DotLoop, solution: Solution, target: Target) -> Geometry:
    """The Geometry of a Solution that `fit` has passed."""
    k, row_side = dots.depth_axis, 1 if dots.program.fast_axis == dots.axes[1] else 0
    instruction = matrix_instruction(dots.types, solution, target, swapped=row_side == 1)
    size = instruction.size
    repeats = [
        dots.tile[axis] // (n * size) for axis, n in zip(dots.axes, solution.waves, strict=True)
    ]

    regroup_tiles = 0
    if solution.store_lds:
        tile_bytes = math.prod(solution.waves) * size * size * dots.dtype.bits // 8
        most = min(REGROUP_ROWS // size, target.lds_bytes // tile_bytes)
        regroup_tiles = largest_power_of_two(repeats[row_side], most)

    result_rows = instruction.result_layout(target.wave_size).digits["row"]

    def split(side: int) -> WaveSplit:
        tiles = regroup_tiles if side == row_side and regroup_tiles else repeats[side]
        store_run = store_length(dots) if side == row_side and solution.wide_stores else 1
        path = (solution.load_a, solution.load_b)[side]
        orders = {
            ()
            if reads_transposed(target, factor, k, path)
            else _row_order(factor, k, result_rows, tiles, store_run)
            for factor in dots.factors(side)
        }
        order = orders.pop() if len(orders) == 1 else ()  # the plain order suits every operand
        return WaveSplit(dots.axes[side], side, solution.waves[side], repeats[side], size, order)

    k_steps = dots.tile[k] // (solution.k_waves * instruction.k)
    k_pack, step_size = _read_steps(dots, instruction, target, k_steps)
    if dots.types.scaled_depth:
        counts = [len(dots.factors(side)) * repeats[side] for side in (0, 1)]
        tiles = len(dots.results) * math.prod(repeats)
        most = deepest_phase(instruction, target, tiles, sum(counts))
        block = math.gcd(dots.types.scaled_depth // instruction.k, k_steps)
        if solution.fixed_order:  # where a sum is scaled must not depend on the tile's registers
            most = block
        deeper = (n for n in range(step_size, most + 1, step_size) if block % n == 0)
        step_size = max(deeper, default=step_size)
    return Geometry(
        target,
        instruction,
        dots,
        split(row_side),
        split(1 - row_side),
        solution.k_waves,
        k_steps,
        k_pack,
        step_size,
        regroup_tiles,
    )


def deepest_phase(instruction: MatrixInstruction, target: Target, results: Any, reads: Any) -> Any:
    """The steps along k whose fragments fit beside so many result tiles, for so many operand tiles.

    A sum is scaled at the end of each phase, so deeper phases take less arithmetic.
    """
    accumulators = results * instruction.lane_results(target.wave_size)
    words = instruction.k // lane_groups(instruction, target) * instruction.a.bits // 32
    return (MOST_PHASE_REGISTERS - accumulators) // (2 * reads * words)


def _read_steps(
    dots: DotLoop, instruction: MatrixInstruction, target: Target, k_steps: int
) -> tuple[int, int]:
    """A Geometry's `k_pack` and `step_size`."""
    factors, k = dots.all_factors, dots.depth_axis
    if instruction.takes_whole_scales:
        return 1, 1
    if instruction.scaled:
        scales = [x.scale for x in factors if isinstance(x.scale, Window) and dots.types.is_scaled]
        are_plain = any(scale.contiguous == k and not scale.tensor.blocking for scale in scales)
        return largest_power_of_two(k_steps, 4) if are_plain else 1, 1
    lane_k = instruction.k // lane_groups(instruction, target)

    def steps_in_an_access(bits: int) -> int:
        return largest_power_of_two(k_steps, ACCESS_BYTES * 8 // (lane_k * bits))

    packed = [
        x.window.tensor.dtype.bits for x in factors if x.window.contiguous == k or x.dequantised
    ]
    k_pack = max(map(steps_in_an_access, packed), default=1)
    for factor in factors:
        # Lanes may be in different blocks if each has its own scale, and they take equal turns.
        depth = factor.block[1]
        if isinstance(factor.scale, Window) and not (factor.dequantised and depth.bit_count() == 1):
            k_pack = largest_power_of_two(depth // instruction.k, k_pack)
    return k_pack, steps_in_an_access(instruction.a.bits)


def store_length(dots: DotLoop) -> int:
    """Elements that make a whole access to the narrowest of the epilogue's contiguous tensors."""
    contiguous = [w for w in dots.epilogue_windows if w.contiguous == dots.program.fast_axis]
    return ACCESS_BYTES * 8 // min((window.tensor.dtype.bits for window in contiguous), default=32)


def _row_order(
    factor: Factor, depth_axis: str, results: Sequence[Digit], tiles: int, store_run: int
) -> tuple[Digit, ...]:
    """The order of a wave's rows that gives the widest reads of them, or else the widest stores.

    `results` spells the rows of one matrix instruction's result.
    """
    window, scale = factor.window, factor.scale
    if window.contiguous != depth_axis:  # one access then serves several tiles
        most = ACCESS_BYTES * 8 // window.tensor.dtype.bits
        return (Digit("tile", largest_power_of_two(tiles, most)),)
    run, groups, runs = (digit.radix for digit in results)
    pack = largest_power_of_two(tiles, store_run // run)
    are_shuffled = isinstance(scale, Window) and scale.tensor.blocking == SHUFFLED_SCALES
    if run == 1 and pack < store_run and not are_shuffled:  # the lanes take turns row by row
        own = largest_power_of_two(runs, store_run)
        pack = largest_power_of_two(tiles, store_run // own)
        return Digit("row", own, groups), Digit("tile", pack), Digit("row", groups)
    if pack == 1:
        return ()
    order = Digit("row", run), Digit("tile", pack)
    if not are_shuffled:
        return order
    # A dword of shuffled scales serves rows 16 apart, which must stay one lane's.
    apart = Digit("row", 16 // (run * pack), run), Digit("tile", 2, pack)
    return (*order, *apart) if tiles % (2 * pack) == 0 else ()
