"""A rough time for a Hopper GEMM, good only for ranking candidates.

A K step takes as long as the slowest of the tensor cores, shared memory, and the supply from L2.
Rounds of tiles, epilogues and the meeting of split sums add to that.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rocroller.command import Command
from rocroller.command.expand import expand
from rocroller.solution.hopper_plan import ROWS, Plan
from rocroller.solution.solution import Solution
from rocroller.target import Target


class Rates(NamedTuple):
    """Cycles of one multiprocessor, fitted to timings on an H100. A line is 128 bytes of K."""

    blend: float = 6  # the norm by which limits combine: the higher, the closer to a maximum
    shared_line: float = 0.8
    incoming_line: float = 1.5
    l2_line: float = 2.0  # when all multiprocessors ask
    memory_line: float = 0.07  # for the whole chip
    step: float = 60
    promotion: float = 250
    multicast: float = 300
    idle_refund: float = 0.3  # the chip is bound by power, so idle multiprocessors speed the rest
    chunk: float = 100
    output: float = 0.03  # for each element, as are the next three
    operation: float = 0.01
    cluster_sum: float = 0.15
    workspace_sum: float = 0.1
    cluster_meeting: float = 1000
    workspace_meeting: float = 2500
    launch: float = 3000
    overlap: float = 0.1  # the part of a ping-pong epilogue that still shows
    ragged: float = 0.3  # the cost of a line outside the tensor, against one inside


RATES = Rates()
# Clusters stay inside a group of multiprocessors, so large ones leave some unused.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}
_COPY_SLOWDOWN = 6  # of threads against TMA


class Candidate(NamedTuple):
    """The fields of a Solution that are searched."""

    tile: tuple[int, int, int]
    waves: tuple[int, int]
    cluster: tuple[int, int]
    split_k: int
    split_in_cluster: bool
    ping_pong: bool


class Problem(NamedTuple):
    b: int
    m: int
    n: int
    k: int
    element_bytes: int
    promotes: bool
    copies: bool
    operations: int  # for each element of the output
    units: int

    @staticmethod
    def of(command: Command, target: Target, sizes: dict[str, int]) -> Problem:
        plan = Plan(command, Solution(), target)
        operations = sum(bool(node.args) for node in expand(command).nodes)
        b, m, n, k = (sizes[axis] for axis in "bmnk")
        element_bytes, units = plan.dtype.bits // 8, target.compute_units
        return Problem(b, m, n, k, element_bytes, plan.promotes, plan.copies, operations, units)

    def resident(self, cluster_size: int) -> int:
        """Workgroups that run at once."""
        return max(int(self.units * _USABLE.get(cluster_size, 0.75)), 1)

    def cycles(self, candidate: Candidate, rates: Rates = RATES) -> float:
        (m, n, _), waves, (across_m, across_n), splits, in_cluster, ping_pong = candidate
        size = across_m * across_n * (splits if in_cluster else 1)
        tiles_m, tiles_n = (
            _up(self.m, m * across_m) * across_m,
            _up(self.n, n * across_n) * across_n,
        )
        workgroups = self.b * tiles_m * tiles_n * splits
        rounds = _up(workgroups, self.resident(size))
        busy = workgroups / (rounds * self.units)

        team, (rows, columns) = waves[0] * waves[1], sorted((m / waves[0], n / waves[1]))
        if rows % ROWS:
            rows, columns = columns, rows
        width = columns
        while self.promotes and width > 8 and (rows * columns / 64 + width) / 2 > 216:
            width /= 2
        pieces = rows / ROWS * columns / width
        inside_m, inside_n = self.m / tiles_m, self.n / tiles_n
        lines_m, lines_n = (i + (t - i) * rates.ragged for i, t in ((inside_m, m), (inside_n, n)))
        depth = candidate.tile[2] * self.element_bytes / 128
        limits = (
            m * n / (32 if self.element_bytes < 4 else 3) * busy**rates.idle_refund,
            (team * pieces * (ROWS + width) + m + n) * rates.shared_line,
            (lines_m + lines_n) * rates.incoming_line * (_COPY_SLOWDOWN if self.copies else 1),
            (lines_m / across_n + lines_n / across_m) * rates.l2_line * busy,
            self.b * (self.m + self.n) * splits / rounds * rates.memory_line,
            pieces * (2 * width + self.promotes * rates.promotion * (1 + width / 128))
            + rates.step / depth,
        )
        steps = _up(_up(self.k, candidate.tile[2]), splits) * depth
        loop = steps * sum(limit**rates.blend for limit in limits) ** (1 / rates.blend)

        chunks = rows / ROWS * columns / math.gcd(max(int(columns), 1), 64)
        per_element = (rates.output + self.operations * rates.operation) * (2 if team == 1 else 1)
        epilogue = chunks * rates.chunk + m * n * per_element
        if ping_pong:
            total = (
                loop
                + epilogue
                + (rounds - 1) * max(loop + epilogue * rates.overlap, (loop + epilogue) / 2)
            )
        elif splits == 1:
            total = rounds * (loop + epilogue)
        elif in_cluster:
            meeting = rates.cluster_meeting + m * n * rates.cluster_sum
            total = rounds * (loop + meeting + epilogue / min(splits, chunks * team))
        else:
            meeting = rates.workspace_meeting + splits * (m * n * rates.workspace_sum + rates.chunk)
            total = rounds * (loop + meeting + epilogue)
        return rates.launch + total + rates.multicast * (size > 1)


def _up(a: int, b: int) -> int:
    return -(-a // max(b, 1))
