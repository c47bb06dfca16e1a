"""What the cost model knows of a Hopper GEMM, and of a candidate for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rocroller.choose.groups import GroupSizes
from rocroller.command import Command
from rocroller.command.node import in_order
from rocroller.expr import ceil_div
from rocroller.hopper.checks import check_types
from rocroller.hopper.padding import can_pad, with_padding
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.staging import LINE_BYTES
from rocroller.hopper.tiling import MOST_INTERLEAVED, ROWS
from rocroller.kernels import program_for
from rocroller.program.dots import dot_loop_on
from rocroller.program.ir import roots_of
from rocroller.solution.solution import Solution
from rocroller.target import Target

# The share of the multiprocessors that clusters of each size can use. A cluster stays inside one
# GPC, so each GPC leaves a remainder. On one H100 the driver gives sizes 3 to 8 these of its 132
# (`fit_hopper_chooser.py clusters`): 117, 120, 110, 102, 105 and 120. GPCs differ from card to
# card, and a round too many costs more than a few idle multiprocessors, so 8 gets a cluster fewer.
USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.85}
_USABLE_OTHERWISE = 0.75  # just under the least of those

# Products for each element loaded, under which loads set the time: 989 TFLOP/s over 3.35 TB/s.
_RIDGE = 300

# Half of L2 and all of it, less a margin for the output and for uneven sets. The fit cannot judge
# these, since its inputs are never in L2.
_FITS_HALF_OF_L2, _FITS_L2 = 0.3, 0.9


class Candidate(NamedTuple):
    """The fields of a Solution that are searched."""

    tile: tuple[int, int, int]
    waves: tuple[int, int]
    cluster: tuple[int, int]
    split_k: int
    split_in_cluster: bool
    ping_pong: bool
    group_axis: str
    pad_a: bool = False
    pad_b: bool = False

    @property
    def pads(self) -> tuple[bool, bool]:
        return self.pad_a, self.pad_b

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * (self.split_k if self.split_in_cluster else 1)

    def warpgroup_tile(self, weights: int | None) -> tuple[float, float]:
        """A warpgroup's rows and columns, as wgmma sees them. Weights' codes give the rows."""
        extents = self.tile[0] / self.waves[0], self.tile[1] / self.waves[1]
        if weights is not None:
            return extents[weights], extents[1 - weights]
        few, many = sorted(extents)
        return (many, few) if few % ROWS else (few, many)

    @property
    def area(self) -> int:
        return self.tile[0] * self.tile[1]

    @property
    def warpgroups(self) -> int:
        """That work on one tile."""
        return self.waves[0] * self.waves[1]


class GemmShape(NamedTuple):
    """With groups, b counts those that are expected to have rows, and m is their mean."""

    b: int
    m: int
    n: int
    k: int
    element_bytes: int
    promotes: bool
    copied: tuple[bool, ...]  # for each side, whether threads must bring its operand
    paddable: tuple[bool, ...]  # and whether TMA could bring a padded copy
    realigns: bool  # all that it copies
    operations: int  # for each element of the output
    input_bytes: int  # likewise, of the matrices that the epilogue reads
    compute_units: int
    l2_bytes: int
    shared_bytes: int
    weights: int | None = None  # the side whose codes the consumers can dequantise
    code_bits: int = 0
    scaled_rows: tuple[int, ...] = ()  # that share a scale on each side, if sums take block scales
    groups: GroupSizes | None = None
    gathers: bool = False  # by asynchronous copies
    by_columns: bool = False  # whether the groups' matrices are contiguous along n
    quantises: bool = False  # whether their epilogue does
    fixed_order: bool = False

    @staticmethod
    def of(command: Command, target: Target, sizes: Mapping[str, int]) -> GemmShape:
        plan = plan_of(command, Solution(waves=(1, 1)), target)
        operations = sum(1 for node in in_order(roots_of(plan.dots.stores)) if node.args)
        input_bytes = sum(each.tensor.dtype.bits // 8 for each in plan.input_matrices)
        b, m, n, k = (max(sizes.get(axis, 1), 1) for axis in "bmnk")
        n = max(n, command.longest_block)  # a tile must hold a whole one
        slow = [x for x in plan.all_operands if not (x.by_tma or x in plan.gathered_operands)]
        sides = [[x for x in slow if x.axis == axis] for axis in plan.axes]
        copied = tuple(map(bool, sides))
        paddable = tuple({can_pad(x.factor, plan.k) for x in side} == {True} for side in sides)
        loop = plan.dtype.bits // 8, plan.promotes, copied, paddable, plan.only_misaligned
        chip = target.compute_units, target.l2_bytes, target.lds_bytes
        shape = GemmShape(b, m, n, k, *loop, operations, input_bytes, *chip)
        if command.groups:
            groups, gathers = GroupSizes(b, m), bool(plan.gathered_operands)
            used = round(groups.used)
            shape = shape._replace(b=used, m=ceil_div(m, used), groups=groups, gathers=gathers)
            by_columns = any(x.window.contiguous != plan.k for x in plan.dots.factors(1))
            shape = shape._replace(by_columns=by_columns, quantises=plan.quantises)
        if plan.dots.types.scaled_depth:
            blocks = (min(x.block[0] for x in plan.dots.factors(side)) for side in (0, 1))
            return shape._replace(scaled_rows=tuple(blocks))
        if not plan.takes_codes:
            return shape
        bits = plan.staged_dots[0].rows.window.tensor.dtype.bits
        return shape._replace(weights=plan.axes.index(plan.row_axis), code_bits=bits)

    @property
    def copies(self) -> bool:
        return any(self.copied)

    def tiles(self, tile: tuple[int, ...], cluster: tuple[int, int]) -> tuple[float, int]:
        """Along m and n in each of b, with those that only fill up a cluster."""
        height, width = tile[0] * cluster[0], tile[1] * cluster[1]
        down = self.groups.blocks(height) / self.b if self.groups else ceil_div(self.m, height)
        return down * cluster[0], ceil_div(self.n, width) * cluster[1]

    def padded(self, pads: tuple[bool, bool]) -> GemmShape:
        """What the main loop meets."""
        if not any(pads):
            return self
        return self._replace(
            copied=tuple(x and not y for x, y in zip(self.copied, pads, strict=True))
        )

    def padded_lines(self, pads: tuple[bool, bool]) -> float:
        rows = self.m * pads[0] + self.n * pads[1]
        return self.b * rows * self.k * self.element_bytes / LINE_BYTES

    def lines(self, along_m: float, along_n: float) -> float:
        """What so many rows of each operand take, in rows of those that are multiplied."""
        share = self.code_bits / (8 * self.element_bytes)
        return sum(
            rows * (share if side == self.weights else 1)
            for side, rows in enumerate((along_m, along_n))
        )

    def interleaves(self, candidate: Candidate) -> bool:
        if self.weights is None or self.code_bits != 4 or candidate.cluster[self.weights] > 1:
            return False
        return not self.fixed_order and candidate.tile[1 - self.weights] <= MOST_INTERLEAVED

    @property
    def needs_same_places(self) -> bool:
        """Whether L2 keeps the operands for a repeat only if each tile goes where it went before.

        L2 has two halves, and each copies what its own multiprocessors read. An early launch puts
        workgroups wherever one is free, so that both halves end up with everything.
        """
        is_thin = self.m * self.n < _RIDGE * (self.m + self.n)
        return is_thin and _FITS_HALF_OF_L2 < self.l2_loads < _FITS_L2

    @property
    def l2_loads(self) -> float:
        """How many times the operands would fill L2."""
        return self.b * self.lines(self.m, self.n) * self.k * self.element_bytes / self.l2_bytes

    def resident(self, cluster_size: int) -> int:
        """Workgroups that run at once."""
        return max(int(self.compute_units * USABLE.get(cluster_size, _USABLE_OTHERWISE)), 1)


def plan_of(command: Command, solution: Solution, target: Target) -> HopperPlan:
    program = program_for(command, solution.tile)
    dots = dot_loop_on(target, program)
    assert dots
    check_types(program, dots, target)
    return HopperPlan(with_padding(dots, solution), solution, target)
