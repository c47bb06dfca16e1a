"""A rough time for a Hopper GEMM, good only for ranking candidates.

A K step takes as long as the slowest of the tensor cores, shared memory, and the supply from L2 and
from memory. Rounds of tiles, epilogues and the meeting of split sums add to that.

Each rate may be an array, so that the fit can try many at once.
"""

from __future__ import annotations

import math

import numpy as np

from rocroller.choose.hopper.rates import Rates
from rocroller.choose.hopper.shapes import Candidate, GemmShape
from rocroller.expr import ceil_div
from rocroller.hopper.plan import BARRIER_BYTES, wide_chunk
from rocroller.hopper.registers import room_for_sums
from rocroller.hopper.staging import LINE_BYTES
from rocroller.hopper.tiling import ROWS, WARPGROUP

RING_STAGES = 4  # the fewest that are left to the ring when an epilogue's inputs get buffers
_STORE_BYTES = 2**15  # that the buffers for stores usually take beside the ring

# The most products of one multiprocessor in a cycle, by the bytes of an element.
_PRODUCTS_A_CYCLE = {1: 4096, 2: 2048, 4: 128}


def cycles(problem: GemmShape, candidate: Candidate, rates: Rates) -> float:
    model = _GroupedCost if problem.groups else _Cost
    return model(problem.padded(candidate.pads), candidate, rates).total()


class _Cost:
    """The parts of one candidate's time, in cycles."""

    def __init__(self, problem: GemmShape, candidate: Candidate, rates: Rates) -> None:
        self.problem, self.candidate, self.rates = problem, candidate, rates
        m, n, depth = candidate.tile
        self.tiles = problem.tiles(candidate.tile, candidate.cluster)
        workgroups = problem.b * math.prod(self.tiles) * candidate.split_k
        self.rounds = self._rounds(workgroups / problem.resident(candidate.cluster_size))
        self.busy = workgroups / (self.rounds * problem.compute_units)
        self.steps = ceil_div(ceil_div(problem.k, depth), candidate.split_k)
        self.step_lines = depth * problem.element_bytes / LINE_BYTES
        # The rows that TMA need not make up.
        self.incoming = problem.lines(min(m, problem.m), min(n, problem.n))
        self.rows, self.columns = candidate.warpgroup_tile(problem.weights)

    def total(self) -> float:
        return self._padding() + self._start() + self._all_rounds()

    def _rounds(self, needed: float) -> float:
        return math.ceil(needed)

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
        loop, epilogue = self.steps * self.step_lines * self._line(), self._between_loops()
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

        multiplying = self._multiplying()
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

        limits = multiplying, shared_memory, arriving, issuing, from_l2, self._from_memory()
        slowest = sum(limit**rates.blend for limit in limits) ** (1 / rates.blend)
        stage_bytes = problem.lines(*candidate.tile[:2]) * self.step_lines * LINE_BYTES
        if RING_STAGES * stage_bytes + _STORE_BYTES > problem.shared_bytes:
            slowest = slowest * rates.short_ring
        if problem.scaled_rows:  # the warpgroups share their schedulers, so this is not hidden
            steps, scales = candidate.warpgroups / self.step_lines, self._column_scales(width)
            slowest = slowest + steps * rates.scaled_step + wgmmas * scales * rates.column_scale
        return slowest + requests * rates.l2_heat + self.incoming * rates.incoming_heat

    def _multiplying(self) -> float:
        element_bytes = self.problem.element_bytes
        return self.candidate.area * LINE_BYTES / element_bytes / _PRODUCTS_A_CYCLE[element_bytes]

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
            distinct *= self._matrices_at_once()
            unmerged = distinct / (distinct + merging)
            if candidate.group_axis == "mn"[other] and not candidate.split_in_cluster:
                unmerged = unmerged * rates.neighbour
            requests.append(min(candidate.tile[own], extent) / candidate.cluster[other] * unmerged)
        return problem.lines(*requests)

    def _matrices_at_once(self) -> float:
        return 1

    def _from_memory(self) -> float:
        """Each line of the operands comes once, and the rounds share that time."""
        problem, rates = self.problem, self.rates
        lines = (
            problem.b * problem.lines(problem.m, problem.n) * self.candidate.split_k / self.rounds
        )
        share = min(problem.l2_loads, 1) ** rates.memory_small
        return lines * share * rates.memory_line / self.busy**rates.memory_idle

    def _between_loops(self) -> float:
        """The epilogue."""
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


class _GroupedCost(_Cost):
    """Groups have short tiles, of which the host knows only the expected number."""

    def _rounds(self, needed: float) -> float:
        return needed + self.rates.last_round if needed > 2 else math.ceil(needed)

    def _all_rounds(self) -> float:
        """Memory goes on during the epilogues, so it limits the whole and not a line."""
        rounds, blend = super()._all_rounds(), self.rates.group_blend
        line = super()._from_memory() * self.rates.group_memory
        memory = line * self.steps * self.step_lines * self.rounds
        return (rounds**blend + memory**blend) ** (1 / blend)

    def _from_memory(self) -> float:
        return 0

    def _between_loops(self) -> float:
        return super()._between_loops() + self.rates.search

    def _multiplying(self) -> float:
        """Power sets the clock, and zeros take less of it."""
        empty = 1 - min(self.problem.m / (self.tiles[0] * self.candidate.tile[0]), 1)
        return super()._multiplying() * (1 - empty * (1 - self.rates.empty_heat))

    def _line(self) -> float:
        (m, n, _), (along_m, along_n) = self.candidate.tile, self.candidate.cluster
        asked = self.problem.lines(min(m, self.problem.m) / along_n, n / along_m)
        return super()._line() + asked * self.rates.asked_heat

    def _matrices_at_once(self) -> float:
        """Several groups run together, and share nothing."""
        return min(max(self.problem.compute_units / math.prod(self.tiles), 1), self.problem.b)

    def _l2_requests(self) -> float:
        return super()._l2_requests() * self.rates.group_l2
