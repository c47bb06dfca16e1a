"""A rough time for a Hopper GEMM, good only for ranking candidates.

A K step takes as long as the slowest of the tensor cores, shared memory, and the supply from L2 and
from memory. Rounds of tiles, epilogues and the meeting of split sums add to that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from rocroller.command import Command
from rocroller.command.node import in_order
from rocroller.expr import ceil_div
from rocroller.hopper.checks import check_types
from rocroller.hopper.plan import HopperPlan, wide_chunk
from rocroller.hopper.tiling import ROWS, WARPGROUP, room_for_sums
from rocroller.kernels import program_for
from rocroller.program.dots import dot_loop
from rocroller.program.ir import roots_of
from rocroller.solution.solution import Solution
from rocroller.target import Target


class Rates(NamedTuple):
    """Cycles of one multiprocessor, fitted to timings on an H100. A line is 128 bytes of K."""

    blend: float = 11.1  # the norm by which limits combine: the higher, the closer to a maximum
    shared_line: float = 0.653
    incoming_line: float = 1.54
    l2_line: float = 5  # when all multiprocessors ask
    l2_heat: float = 0.357  # power sets the clock, so a line costs even when it is hidden
    incoming_heat: float = 0.0587  # likewise
    merging_units: float = 12  # multiprocessors whose requests for one line reach L2 as one
    cluster_merging: float = 1.17  # how far a cluster counts as one of them
    neighbour: float = 0.883  # what is left of a request that the next workgroup makes too
    memory_line: float = 0.0583  # for the whole chip
    memory_idle: float = 0.331  # how much idle multiprocessors slow that
    step: float = 57.5
    promotion: float = 57.2
    promoted_column: float = 3.49
    first_line: float = 6.5  # before the ring is full
    cluster: float = 110  # for each doubling of its size
    late_cluster: float = 762  # when it cannot be launched early
    chunk: float = 138
    element: float = 0.0586  # of the output, as are the next five
    operation: float = 0.0243
    direct_byte: float = 0.069  # of an input that threads must fetch themselves
    short_line: float = 0.02  # stored in lines of 32 bytes
    cluster_sum: float = 0.312
    workspace_sum: float = 0.151
    lone_consumer: float = 1.52  # how much slower its epilogue is
    overlap: float = 0.0505  # the part of a ping-pong epilogue that still shows
    turn: float = 211  # of ping-pong
    cluster_split: float = 52
    workspace_meeting: float = 3630


RATES = Rates()
# Clusters stay inside a group of multiprocessors, so large ones leave some unused. How many varies
# from card to card.
USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.85}
_THIN = 300  # products for each element loaded, under which loads set the time
_BUFFER_BYTES = 40 * 1024  # that a ping-pong consumer can keep beside the ring
_COPY_SLOWDOWN = 6  # of threads against TMA
_SUMS_A_CYCLE = {1: 32, 2: 32, 4: 3}  # that get one line's products, by the bytes of an element


class Candidate(NamedTuple):
    """The fields of a Solution that are searched."""

    tile: tuple[int, int, int]
    waves: tuple[int, int]
    cluster: tuple[int, int]
    split_k: int
    split_in_cluster: bool
    ping_pong: bool
    group_axis: str

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * (self.split_k if self.split_in_cluster else 1)

    @property
    def warpgroup_tile(self) -> tuple[float, float]:
        """A warpgroup's rows and columns, as wgmma sees them."""
        few, many = sorted((self.tile[0] / self.waves[0], self.tile[1] / self.waves[1]))
        return (many, few) if few % ROWS else (few, many)


class GemmShape(NamedTuple):
    b: int
    m: int
    n: int
    k: int
    element_bytes: int
    promotes: bool
    copies: bool
    operations: int  # for each element of the output
    input_bytes: int  # likewise, of the matrices that the epilogue reads
    compute_units: int
    l2_bytes: int

    @staticmethod
    def of(command: Command, target: Target, sizes: Mapping[str, int]) -> GemmShape:
        plan = plan_of(command, Solution(), target)
        operations = sum(bool(node.args) for node in in_order(roots_of(plan.dots.stores)))
        input_bytes = sum(each.tensor.dtype.bits // 8 for each in plan.input_matrices)
        b, m, n, k = (max(sizes.get(axis, 1), 1) for axis in "bmnk")
        kind = (plan.dtype.bits // 8, plan.promotes, plan.copies, operations, input_bytes)
        return GemmShape(b, m, n, k, *kind, target.compute_units, target.l2_bytes)

    @property
    def needs_same_places(self) -> bool:
        """Whether L2 keeps the operands for a repeat only if each tile goes where it went before.

        L2 has two halves, and each copies what its own multiprocessors read. An early launch puts
        workgroups wherever one is free, so that both halves end up with everything.
        """
        return self.m * self.n < _THIN * (self.m + self.n) and 0.3 < self._l2_loads < 0.9

    @property
    def _l2_loads(self) -> float:
        """How many times the operands would fill L2."""
        return self.b * (self.m + self.n) * self.k * self.element_bytes / self.l2_bytes

    def resident(self, cluster_size: int) -> int:
        """Workgroups that run at once."""
        return max(int(self.compute_units * USABLE.get(cluster_size, 0.75)), 1)

    def cycles(self, candidate: Candidate, rates: Rates = RATES) -> float:
        (m, n, depth), (across_m, across_n), splits = (
            candidate.tile,
            candidate.cluster,
            candidate.split_k,
        )
        tiles = ceil_div(self.m, m * across_m) * across_m, ceil_div(self.n, n * across_n) * across_n
        workgroups = self.b * tiles[0] * tiles[1] * splits
        rounds = ceil_div(workgroups, self.resident(candidate.cluster_size))
        lines = ceil_div(ceil_div(self.k, depth), splits) * depth * self.element_bytes / 128
        loop = lines * self._line(
            candidate, tiles, rounds, workgroups / (rounds * self.compute_units), rates
        )

        rows, columns = candidate.warpgroup_tile
        per_element = rates.element + self.operations * rates.operation
        if candidate.split_in_cluster or (
            candidate.ping_pong and m * n * self.input_bytes > _BUFFER_BYTES
        ):
            per_element = per_element + self.input_bytes * rates.direct_byte
        epilogue = m * n * per_element * (rates.lone_consumer if candidate.waves == (1, 1) else 1)
        is_plain = not (self.input_bytes or candidate.ping_pong or candidate.split_in_cluster)
        is_transposed = columns == m / candidate.waves[0]
        width = wide_chunk(int(columns), is_transposed) if is_plain else math.gcd(int(columns), 64)
        epilogue += rows / ROWS * columns / width * rates.chunk
        epilogue += m * n * rates.short_line * (columns % 32 != 0 and not is_transposed)
        if candidate.ping_pong:
            each = max(loop + epilogue * rates.overlap, (loop + epilogue) / 2)
            total = loop + epilogue + (rounds - 1) * (each + rates.turn)
        elif candidate.split_in_cluster:
            meeting = splits * rates.cluster_split + m * n * rates.cluster_sum * (1 - 1 / splits)
            total = rounds * (loop + meeting + epilogue / splits)
        else:
            parts = 1.5 if splits == 2 else splits  # of two parts, one stays in registers
            meeting = rates.workspace_meeting + parts * m * n * rates.workspace_sum
            total = rounds * (loop + meeting * (splits > 1) + epilogue)
        start = (min(m, self.m) + min(n, self.n)) * rates.first_line
        launch = rates.late_cluster if self.needs_same_places else rates.cluster
        return start + total + launch * math.log2(candidate.cluster_size)

    def _line(
        self, candidate: Candidate, tiles: tuple[int, int], rounds: int, busy: float, rates: Rates
    ) -> float:
        """Cycles for 128 bytes of K."""
        (m, n, depth), warpgroups = candidate.tile, candidate.waves[0] * candidate.waves[1]
        _, width = candidate.warpgroup_tile
        accumulators = m * n / warpgroups / WARPGROUP
        room = room_for_sums(warpgroups * (2 if candidate.ping_pong else 1), accumulators)
        while self.promotes and width > 8 and accumulators + width / 2 > room:
            width /= 2  # so that the partial sums fit the registers
        pieces = m * n / warpgroups / (ROWS * width)
        incoming = min(m, self.m) + min(n, self.n)
        requests = self._requests(candidate, tiles, rates) * busy
        from_memory = (
            self.b * (self.m + self.n) * candidate.split_k / rounds * min(self._l2_loads, 1) ** 0.5
        )
        promotions = self.promotes * pieces * (rates.promotion + width * rates.promoted_column)
        limits = (
            m * n / _SUMS_A_CYCLE[self.element_bytes],
            (warpgroups * pieces * (ROWS + width) + m + n) * rates.shared_line,
            incoming * rates.incoming_line * (_COPY_SLOWDOWN if self.copies else 1),
            requests * rates.l2_line,
            from_memory * rates.memory_line / busy**rates.memory_idle,
            promotions + rates.step * 128 / (depth * self.element_bytes),
        )
        slowest = sum(limit**rates.blend for limit in limits) ** (1 / rates.blend)
        return slowest + requests * rates.l2_heat + incoming * rates.incoming_heat

    def _requests(self, candidate: Candidate, tiles: tuple[int, int], rates: Rates) -> float:
        """A workgroup's lines that reach L2. Multicast saves some, and so do merged requests."""
        side = math.sqrt(self.compute_units * candidate.tile[0] * candidate.tile[1])
        splits, total = 1 if candidate.split_in_cluster else candidate.split_k, 0.0
        for own, other, extent in ((0, 1, self.m), (1, 0, self.n)):
            at_once = min(
                tiles[own], max(side / candidate.tile[own], self.compute_units / tiles[other])
            )
            distinct = at_once / candidate.cluster[own] * splits
            unmerged = distinct / (
                distinct + rates.merging_units / candidate.cluster_size**rates.cluster_merging
            )
            if candidate.group_axis == "mn"[other] and not candidate.split_in_cluster:
                unmerged *= rates.neighbour
            total += min(candidate.tile[own], extent) / candidate.cluster[other] * unmerged
        return total


def plan_of(command: Command, solution: Solution, target: Target) -> HopperPlan:
    program = program_for(command, solution.tile)
    dots = dot_loop(program)
    assert dots
    check_types(program, dots, target)
    return HopperPlan(dots, solution, target)
