"""A rough time for a Hopper GEMM, good only for ranking candidates.

A K step takes as long as the slowest of the tensor cores, shared memory, and the supply from L2 and
from memory. Rounds of tiles, epilogues and the meeting of split sums add to that.

Each rate may be an array, so that the fit can try many at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rocroller.choose.groups import GroupSizes
from rocroller.choose.hopper.rates import Rates
from rocroller.command import Command
from rocroller.command.node import in_order
from rocroller.expr import ceil_div
from rocroller.hopper.checks import check_types
from rocroller.hopper.padding import can_pad, with_padding
from rocroller.hopper.plan import BARRIER_BYTES, HopperPlan, wide_chunk
from rocroller.hopper.registers import room_for_sums
from rocroller.hopper.tiling import MOST_INTERLEAVED, ROWS, WARPGROUP
from rocroller.kernels import program_for
from rocroller.program.dots import dot_loop_on
from rocroller.program.ir import roots_of
from rocroller.solution.solution import Solution
from rocroller.target import Target

LINE_BYTES = 128
RING_STAGES = 4  # the fewest that are left to the ring when an epilogue's inputs get buffers
_STORE_BYTES = 2**15  # that the buffers for stores usually take beside the ring

# The share of the multiprocessors that clusters of each size can use. A cluster stays inside one
# GPC, so each GPC leaves a remainder. On one H100 the driver gives sizes 3 to 8 these of its 132
# (`fit_hopper_chooser.py clusters`): 117, 120, 110, 102, 105 and 120. GPCs differ from card to
# card, and a round too many costs more than a few idle multiprocessors, so 8 gets a cluster fewer.
USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.85}
_USABLE_OTHERWISE = 0.75  # just under the least of those

# The most products of one multiprocessor in a cycle, by the bytes of an element.
_PRODUCTS_A_CYCLE = {1: 4096, 2: 2048, 4: 128}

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

    def cycles(self, candidate: Candidate, rates: Rates) -> float:
        return _Cost(self.padded(candidate.pads), candidate, rates).total()


class _Cost:
    """The parts of one candidate's time, in cycles."""

    def __init__(self, problem: GemmShape, candidate: Candidate, rates: Rates) -> None:
        self.problem, self.candidate, self.rates = problem, candidate, rates
        m, n, depth = candidate.tile
        self.tiles = problem.tiles(candidate.tile, candidate.cluster)
        workgroups = problem.b * math.prod(self.tiles) * candidate.split_k
        self.rounds: float = math.ceil(workgroups / problem.resident(candidate.cluster_size))
        if problem.groups and self.rounds > 2:
            self.rounds = workgroups / problem.resident(candidate.cluster_size) + rates.last_round
        self.busy = workgroups / (self.rounds * problem.compute_units)
        self.steps = ceil_div(ceil_div(problem.k, depth), candidate.split_k)
        self.step_lines = depth * problem.element_bytes / LINE_BYTES
        # The rows that TMA need not make up.
        self.incoming = problem.lines(min(m, problem.m), min(n, problem.n))
        self.rows, self.columns = candidate.warpgroup_tile(problem.weights)

    def total(self) -> float:
        rounds, blend = self._all_rounds(), self.rates.group_blend
        if self.problem.groups:  # whose tiles are short, and memory goes on during their epilogues
            memory = self._from_memory() * self.steps * self.step_lines * self.rounds
            rounds = (rounds**blend + memory**blend) ** (1 / blend)
        return self._padding() + self._start() + rounds

    def _padding(self) -> float:
        if not (lines := self.problem.padded_lines(self.candidate.pads)):
            return 0
        return self.rates.padding + lines * self.rates.padded_line / np.minimum(
            self.busy * self.rounds, 1
        )

    def _start(self) -> float:
        rates = self.rates
        doubling = rates.late_cluster if self.problem.needs_same_places else rates.cluster
        return self.incoming * rates.first_line + doubling * math.log2(self.candidate.cluster_size)

    def _all_rounds(self) -> float:
        candidate, rates = self.candidate, self.rates
        loop, epilogue = self.steps * self.step_lines * self._line(), self._epilogue()
        if self.problem.groups:
            epilogue = epilogue + rates.search
        if candidate.ping_pong:
            later_tile = np.maximum(loop + epilogue * rates.overlap, (loop + epilogue) / 2)
            return loop + epilogue + (self.rounds - 1) * (later_tile + rates.turn)
        if candidate.split_in_cluster:
            epilogue = epilogue / candidate.split_k  # each workgroup finishes a slice
        return self.rounds * (loop + self._meeting() + epilogue)

    def _line(self) -> float:
        """For 128 bytes of K."""
        problem, candidate, rates = self.problem, self.candidate, self.rates
        width = self._wgmma_columns()
        wgmmas = candidate.area / (ROWS * width)
        requests = self._l2_requests() * self.busy

        products = candidate.area * LINE_BYTES / problem.element_bytes
        multiplying = products / _PRODUCTS_A_CYCLE[problem.element_bytes]
        if problem.groups:  # power sets the clock, and zeros take less of it
            empty = 1 - min(problem.m / (self.tiles[0] * candidate.tile[0]), 1)
            multiplying = multiplying * (1 - empty * (1 - rates.empty_heat))
        read = wgmmas * (width + (ROWS if problem.weights is None else 0))
        shared_memory = (read + problem.lines(*candidate.tile[:2])) * rates.shared_line
        if problem.element_bytes == 4:
            multiplying, shared_memory = self._by_fma_units(multiplying)
        arriving = self.incoming * rates.incoming_line
        if problem.gathers:
            arriving = arriving + candidate.tile[0] * rates.gathered_line
        if problem.copies:
            edges = min(candidate.tile[0], problem.m), min(candidate.tile[1], problem.n)
            copied = problem.lines(*(x * y for x, y in zip(edges, problem.copied, strict=True)))
            slowdown = rates.realign_slowdown if problem.realigns else rates.copy_slowdown
            arriving = arriving + copied * rates.incoming_line * (slowdown - 1)
        issuing = rates.step / self.step_lines
        if problem.promotes:
            promotion = rates.promotion + width * rates.promoted_column
            issuing = issuing + wgmmas / candidate.warpgroups * promotion
        if problem.weights is not None:
            issuing = issuing + rates.code_step / self.step_lines
            issuing = issuing + self._dequantising(problem.weights) + multiplying * rates.code_wait
        from_l2 = requests * rates.l2_line

        from_memory = 0 if problem.groups else self._from_memory()
        limits = multiplying, shared_memory, arriving, issuing, from_l2, from_memory
        slowest = sum(limit**rates.blend for limit in limits) ** (1 / rates.blend)
        stage_bytes = problem.lines(*candidate.tile[:2]) * self.step_lines * LINE_BYTES
        if RING_STAGES * stage_bytes + _STORE_BYTES > problem.shared_bytes:
            slowest = slowest * rates.short_ring
        if problem.scaled_rows:  # the warpgroups share their schedulers, so this is not hidden
            steps, scales = candidate.warpgroups / self.step_lines, self._column_scales(width)
            slowest = slowest + steps * rates.scaled_step + wgmmas * scales * rates.column_scale
        if problem.groups:
            edges = min(candidate.tile[0], problem.m), candidate.tile[1]
            asked = problem.lines(edges[0] / candidate.cluster[1], edges[1] / candidate.cluster[0])
            slowest = slowest + asked * rates.asked_heat
        return slowest + requests * rates.l2_heat + self.incoming * rates.incoming_heat

    def _by_fma_units(self, instructions: float) -> tuple[float, float]:
        """The schedulers' time, and shared memory's. A thread reads 4 of k at once, which takes
        two cycles for one of its rows and four for one of its columns."""
        rates, warpgroups = self.rates, self.candidate.warpgroups
        rows, columns = sorted((self.rows, self.columns), key=lambda x: (x % ROWS != 0, -x))
        own_rows, own_columns, turns = rows / 32, columns / 4, warpgroups * LINE_BYTES / 16
        issuing = instructions * rates.fma + turns * (own_rows + own_columns) * rates.fma_read
        if warpgroups == 1:
            issuing = issuing * rates.lone_fma
        return issuing, 4 * turns * (2 * own_rows + 4 * own_columns) * rates.shared_line

    def _dequantising(self, side: int) -> float:
        problem, candidate, rates = self.problem, self.candidate, self.rates
        codes = candidate.tile[side] * LINE_BYTES / problem.element_bytes
        codes = codes * (1 + rates.few_warps / candidate.warpgroups)
        if not problem.interleaves(candidate):
            return codes * rates.code
        return codes * rates.interleaved_code + self.columns * rates.interleaved_line

    def _column_scales(self, width: float) -> float:
        """Those that a thread reads for so many of its warpgroup's columns."""
        if not self.problem.scaled_rows:
            return 0
        side = 1 if self.rows == self.candidate.tile[0] / self.candidate.waves[0] else 0
        return width / max(math.gcd(self.problem.scaled_rows[side], int(self.columns)), 4)

    def _wgmma_columns(self) -> float:
        """Fewer than the warpgroup's, where fp8's partial sums would not fit the registers."""
        candidate, width = self.candidate, self.columns
        if not self.problem.promotes:
            return width
        accumulators = candidate.area / candidate.warpgroups / WARPGROUP
        consumers = candidate.warpgroups * (2 if candidate.ping_pong else 1)
        is_busy = bool(self.problem.scaled_rows or self.problem.groups)
        room = room_for_sums(consumers, accumulators, is_busy) - self._column_scales(width)
        while width > 8 and accumulators + ROWS * width / WARPGROUP > room:
            width /= 2
        return width

    def _l2_requests(self) -> float:
        """A workgroup's lines that reach L2. Multicast saves some, and so do merged requests."""
        problem, candidate, rates = self.problem, self.candidate, self.rates
        side = math.sqrt(problem.compute_units * candidate.area)  # of the tiles that run at once
        splits = 1 if candidate.split_in_cluster else candidate.split_k
        merging = rates.merging_units / candidate.cluster_size**rates.cluster_merging
        requests = []
        for own, other, extent in ((0, 1, problem.m), (1, 0, problem.n)):
            room = max(side / candidate.tile[own], problem.compute_units / self.tiles[other])
            distinct = min(self.tiles[own], room) / candidate.cluster[own] * splits
            if problem.groups:  # several of which run at once, and share nothing
                distinct *= min(max(problem.compute_units / math.prod(self.tiles), 1), problem.b)
            unmerged = distinct / (distinct + merging)
            if candidate.group_axis == "mn"[other] and not candidate.split_in_cluster:
                unmerged = unmerged * rates.neighbour
            requests.append(min(candidate.tile[own], extent) / candidate.cluster[other] * unmerged)
        return problem.lines(*requests) * (rates.group_l2 if problem.groups else 1)

    def _from_memory(self) -> float:
        """Each line of the operands comes once, and the rounds share that time."""
        problem, rates = self.problem, self.rates
        lines = (
            problem.b * problem.lines(problem.m, problem.n) * self.candidate.split_k / self.rounds
        )
        share = min(problem.l2_loads, 1) ** rates.memory_small
        if problem.groups:
            share = share * rates.group_memory
        return lines * share * rates.memory_line / self.busy**rates.memory_idle

    def _epilogue(self) -> float:
        problem, candidate, rates = self.problem, self.candidate, self.rates
        rows, columns = self.rows, self.columns
        is_transposed = columns == candidate.tile[0] / candidate.waves[0]

        element = rates.element + problem.operations * rates.operation
        if self._threads_fetch_inputs():
            element = element + problem.input_bytes * rates.direct_byte
        if candidate.warpgroups == 1:
            element = element * rates.lone_consumer
        if columns % 32 and not is_transposed:
            element = element + rates.short_line

        is_plain = not (problem.input_bytes or candidate.ping_pong or candidate.split_in_cluster)
        width = wide_chunk(int(columns), is_transposed) if is_plain else math.gcd(int(columns), 64)
        chunks = rows / ROWS * columns / width
        return candidate.area * element + chunks * rates.chunk

    def _threads_fetch_inputs(self) -> bool:
        """TMA cannot bring a slice, or a tile for which two ping-pong consumers have no buffers."""
        problem, candidate = self.problem, self.candidate
        if not candidate.ping_pong:
            return candidate.split_in_cluster
        ring = RING_STAGES * sum(candidate.tile[:2]) * self.step_lines * LINE_BYTES
        buffers = 2 * candidate.area * problem.input_bytes
        return ring + buffers + BARRIER_BYTES > problem.shared_bytes

    def _meeting(self) -> float:
        """Of a tile's partial sums."""
        splits, area, rates = self.candidate.split_k, self.candidate.area, self.rates
        if self.candidate.split_in_cluster:
            return splits * rates.cluster_split + area * (1 - 1 / splits) * rates.cluster_sum
        if splits == 1:
            return 0
        parts = rates.pair_parts if splits == 2 else splits
        return rates.workspace_meeting + parts * area * rates.workspace_sum


def plan_of(command: Command, solution: Solution, target: Target) -> HopperPlan:
    program = program_for(command, solution.tile)
    dots = dot_loop_on(target, program)
    assert dots
    check_types(program, dots, target)
    return HopperPlan(with_padding(dots, solution), solution, target)
