"""How a workgroup's tile is divided among waves, lanes and matrix instructions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rocroller.amd.fit import matrix_instruction
from rocroller.command import SCALE_BLOCK, SHUFFLED_SCALES, Command, Operand, Product, Tensor
from rocroller.layout import WaveSplit, largest_power_of_two
from rocroller.solution import Solution
from rocroller.target import MatrixInstruction, Target

ACCESS_BYTES = 16  # the widest load or store of one lane
TRANSPOSE_LANES = 16  # lanes that exchange elements in a transposing read
REGROUP_ROWS = 64


class Phase(NamedTuple):
    """A part of one K tile's products: these instructions along k, for these column tiles."""

    k_steps: range
    columns: range


@dataclass(frozen=True)
class Geometry:
    """`rows` is the side that runs along the instruction's rows, where a lane holds adjacent
    results, so it is the output's contiguous axis. `columns` is the other side."""

    target: Target
    instruction: MatrixInstruction
    product: Product
    rows: WaveSplit
    columns: WaveSplit
    k_waves: int
    k_steps: int  # matrix instructions along k, for one wave and K tile
    k_pack: int  # of them, those whose elements take turns in memory
    step_size: int  # of them, those that one read feeds
    regroup_tiles: int  # row tiles that pass through LDS at once; 0 if none do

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
        return self.instruction.k_groups or self.target.wave_size // self.instruction.size

    @property
    def lane_k(self) -> int:
        """Elements of an operand that one lane gives to one instruction."""
        return self.instruction.k // self.k_groups

    @property
    def lane_results(self) -> int:
        return self.instruction.size**2 // self.target.wave_size

    @property
    def tile_cycles(self) -> int:
        """The matrix pipe's time for one wave and K tile."""
        return self.rows.repeats * self.columns.repeats * self.k_steps * self.instruction.cycles

    @property
    def result_bytes(self) -> int:
        """The accumulators of one instruction, in all lanes."""
        return self.instruction.size**2 * self.product.dtype.bits // 8

    @property
    def wave_result_bytes(self) -> int:
        return self.rows.repeats * self.columns.repeats * self.result_bytes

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

    def operand(self, side: WaveSplit) -> Operand:
        return self.product.a if side.axis == "m" else self.product.b

    def wave_origin(self, side: WaveSplit, wave: Any) -> Any:
        """A wave's first position along a side."""
        index = wave if side is self.rows else wave // self.rows.waves
        return index % side.waves * side.wave_extent

    def k_wave(self, wave: Any) -> Any:
        return wave // self.storing_waves

    def instruction_k(self, bits: int, group: Any, element: int) -> Any:
        """The k, within one instruction, of a lane's element. 8-bit scaled forms hold two runs."""
        run = 16 if self.instruction.scaled and bits == 8 else self.lane_k
        return element // run * run * self.k_groups + group * run + element % run

    def memory_k(self, step: int, k: Any) -> Any:
        """Where an instruction's k lies in the wave's part of the K tile.

        Any order is right if A, B and the scales agree. This one makes what a lane needs for
        `k_pack` instructions adjacent, so that one access brings it.
        """
        unit = SCALE_BLOCK if self.instruction.scaled else self.lane_k
        first = step // self.k_pack * self.k_pack * self.instruction.k + step % self.k_pack * unit
        return first + (k if self.k_pack == 1 else k // unit * (unit * self.k_pack) + k % unit)


def transposed_run(bits: int) -> int:
    """Elements that a transposing read takes from each lane, and gives to each."""
    return 16 if bits == 6 else 64 // bits


def reads_transposed(target: Target, tensor: Tensor, path: str) -> bool:
    in_lds = path != "registers"
    return in_lds and tensor.unit != "k" and tensor.dtype.bits in target.transposing_read_bits


def geometry(command: Command, solution: Solution, target: Target) -> Geometry:
    """The Geometry of a Solution that `fit` has passed."""
    product = command.product
    assert product
    row_axis, column_axis = ("n", "m") if command.fast_axis == "n" else ("m", "n")
    operands = {"m": product.a, "n": product.b}
    instruction = matrix_instruction(product, solution, target, swapped=row_axis == "n")
    size, paths = instruction.size, {"m": solution.load_a, "n": solution.load_b}
    waves = dict(zip("mn", solution.waves, strict=True))
    repeats = {axis: solution.tile["mn".index(axis)] // (waves[axis] * size) for axis in "mn"}

    regroup_tiles = 0
    if solution.store_lds:
        tile_bytes = math.prod(solution.waves) * size * size * product.dtype.bits // 8
        most = min(REGROUP_ROWS // size, target.lds_bytes // tile_bytes)
        regroup_tiles = largest_power_of_two(repeats[row_axis], most)

    def side(axis: str) -> WaveSplit:
        span = regroup_tiles if axis == row_axis and regroup_tiles else repeats[axis]
        store_run = command.vector_length if axis == row_axis and solution.wide_stores else 1
        transposed = reads_transposed(target, operands[axis].tensor, paths[axis])
        digits = () if transposed else _digits(operands[axis], instruction, span, store_run)
        return WaveSplit(axis, waves[axis], repeats[axis], size, digits)

    k_steps = solution.tile[2] // (solution.k_waves * instruction.k)
    k_pack = step_size = 1
    if instruction.scaled:
        scales = [operand.scale for operand in operands.values()]
        if any(isinstance(s, Tensor) and s.unit == "k" and not s.blocking for s in scales):
            k_pack = largest_power_of_two(k_steps, 4)
    else:
        groups = instruction.k_groups or target.wave_size // size
        lane_bits = instruction.k // groups * instruction.a.bits
        step_size = largest_power_of_two(k_steps, ACCESS_BYTES * 8 // lane_bits)
        k_pack = step_size if any(o.tensor.unit == "k" for o in operands.values()) else 1
    return Geometry(
        target,
        instruction,
        product,
        side(row_axis),
        side(column_axis),
        solution.k_waves,
        k_steps,
        k_pack,
        step_size,
        regroup_tiles,
    )


def _digits(
    operand: Operand, instruction: MatrixInstruction, repeats: int, store_run: int
) -> tuple[tuple[str, int], ...]:
    """The order of a wave's rows that gives the widest reads of them, or else the widest stores."""
    tensor, run = operand.tensor, instruction.row_run
    if tensor.unit != "k":  # one access then serves several tiles
        return (("tile", largest_power_of_two(repeats, ACCESS_BYTES * 8 // tensor.dtype.bits)),)
    pack = largest_power_of_two(repeats, store_run // run)
    if pack == 1:
        return ()
    digits = (("row", run), ("tile", pack))
    if not (isinstance(operand.scale, Tensor) and operand.scale.blocking == SHUFFLED_SCALES):
        return digits
    # A dword of shuffled scales serves rows 16 apart, which must stay one lane's.
    return (*digits, ("row", 16 // (run * pack)), ("tile", 2)) if repeats % (2 * pack) == 0 else ()
