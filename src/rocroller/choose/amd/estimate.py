"""A closed-form estimate of each candidate's time, in cycles of the peak clock.

A K tile takes as long as the busiest of a compute unit's matrix pipe, issue slots, LDS and loads in
flight. Around the loop stand a prologue, an epilogue and any sum of splits. Where several
workgroups share a compute unit, each is charged its share of the time that they take together.

The fit passes arrays of constants, to rate under many at once. So nothing here branches on one.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from rocroller.amd.asm.accumulators import FEW_WORDS
from rocroller.amd.deferred_stores import STORES_PER_TRIP
from rocroller.amd.fit import lane_groups
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.choose.amd.candidates import Candidates
from rocroller.choose.amd.columns import Column
from rocroller.choose.amd.constants import Constants
from rocroller.choose.amd.families import ASSUMPTIONS
from rocroller.choose.amd.request import LINE_BYTES, OperandPath, Request
from rocroller.choose.amd.resources import store_run
from rocroller.choose.amd.schedules import compute_units
from rocroller.solution.solution import STRAIGHT_TO_LDS

_L1_CYCLES = 16  # of one wave's load: 1 KiB at 64 bytes a cycle, or the look-up of 16 rows' lines
_STRADDLED = 0.75  # more lines that a run touches, on average, if it is not whole ones
_MATRIX_READ_CYCLES = 8  # at most, for which a matrix instruction holds up vector ones
_RDNA_ISSUE_CYCLES = 2  # between two instructions of one wave, in the timing model
_CLOCK_ITERATIONS = 3
_SEARCH = 250  # instructions, as counted in a kernel, that find a tile's group


class _Instructions(NamedTuple):
    """What one wave issues."""

    multiplies: Column  # of one K tile
    k_tile: Column  # all of one K tile
    ends: Column  # the prologue and the epilogue
    partial_sum: Column  # to add one split's part
    code: Column  # the kernel's length


class _KTile(NamedTuple):
    """The cycles of one trip of the main loop."""

    matrix: Column  # for which the matrix pipe works
    compute: Column  # if the data were always in L2
    loads: Column  # that its loads take, beside the computing
    stall: Column  # that they add to it, where nothing is prefetched


def cycles(candidates: Candidates, c: Constants) -> Column:
    request, schedules = candidates.request, candidates.schedules
    latency = _latency(request, c)
    instructions = _instructions(candidates, c)
    k_tile = _k_tile(candidates, instructions, latency, c)
    ends = schedules.rounds * _prologue_and_epilogue(candidates, instructions, c)
    stores = _between_tiles(candidates, k_tile, latency, c)
    summing = _sum_of_splits(candidates, instructions, c)
    reading, writing = _reading(candidates, c), _writing(request, _result_bytes(request), c)

    trips = schedules.rounds * schedules.k_tiles
    mean_trips = schedules.k_tiles * schedules.workgroups / compute_units(request.target)
    power = c.fp4_power if request.widest_bits == 4 else 1
    matrix = mean_trips * k_tile.matrix * power
    # Workgroups that share a compute unit fall out of step after a round, and fill their gaps.
    later_rounds = 1 - schedules.concurrent / schedules.rounds
    filled = _where(schedules.concurrent > 1, c.drift * later_rounds)
    slowdown = np.ones_like(trips)
    for _ in range(_CLOCK_ITERATIONS):  # a slower clock raises the matrix load that slows it
        compute = k_tile.compute * slowdown
        trip = _overlapped(compute, k_tile.loads, c.exposed / schedules.together)
        loop = trips * (trip + k_tile.stall)
        # The first K tile's loads have no products beside them, nor the last one's products loads.
        ramps = c.ramp * schedules.rounds * np.minimum(compute, k_tile.loads)
        in_turn = _overlapped(loop, reading, c.memory_exposed) + stores + ramps + ends * slowdown
        at_once = np.maximum(loop + schedules.rounds * _port(candidates, c), reading + writing)
        total = at_once + (1 - filled) * np.maximum(in_turn - at_once, 0) + summing + c.launch
        slowdown = 1 + c.throttle * np.minimum(matrix * slowdown / total, power)
    first_loads = _where(schedules.overlaps, latency)  # which no earlier tile's stores hide
    return total + first_loads + c.code_fetch * instructions.code


def _instructions(candidates: Candidates, c: Constants) -> _Instructions:
    request, designs, resources = candidates.request, candidates.designs, candidates.resources
    instruction = designs.instruction
    multiplies = designs.area * designs.k / (designs.waves * instruction.size**2 * instruction.k)
    k_tile = multiplies + resources.accesses + resources.arithmetic

    lds_buffers = _where(resources.lds_traffic > 0, designs.stages)
    buffers = np.maximum(np.maximum(lds_buffers, designs.prefetch), 1)
    setup = c.setup * (len(request.operands) + 1)
    setup = setup + (_SEARCH if request.command.groups else 0)
    prologue = setup + resources.accesses * (1 + c.filling * buffers)

    # The back end puts many accumulators in AGPRs, and each use of one then takes a move.
    moves = _where((resources.accumulators > FEW_WORDS) & (designs.waves_per_simd == 1), 1)
    operations = c.result_operation * len(request.epilogue)
    wave_sums = 2 * (designs.k_waves - 1)  # a read from LDS and an addition
    epilogue = c.epilogue + resources.accumulators * (operations + moves + wave_sums)
    # An addition for each result, a load for every four, and a move each way.
    partial_sum = c.partial_setup + resources.accumulators * (1 + 1 / 4 + 2 * moves)

    unrolled = np.minimum(candidates.schedules.k_tiles, np.maximum(buffers, resources.scale_tiles))
    unrolled = unrolled + candidates.schedules.overlaps  # which has a copy of the first trip
    ends = prologue + epilogue
    return _Instructions(multiplies, k_tile, ends, partial_sum, code=ends + unrolled * k_tile)


def _k_tile(
    candidates: Candidates, instructions: _Instructions, latency: float, c: Constants
) -> _KTile:
    request, designs, resources = candidates.request, candidates.designs, candidates.resources
    concurrent, uses_lds = candidates.schedules.together, resources.lds_traffic > 0

    matrix = instructions.multiplies * designs.instruction.cycles * designs.waves_per_simd
    # A buffer that is filled as soon as it is free needs a barrier of its own for that.
    is_direct = any(x.path in STRAIGHT_TO_LDS for x in request.operands)
    barriers = _where(uses_lds, 1 + _where(designs.stages <= 1 + is_direct, c.second_barrier))
    pipe = matrix + barriers * c.barrier / concurrent
    issue = c.issue * instructions.k_tile + c.arithmetic_stall * resources.arithmetic
    issue = (issue + barriers * c.barrier_stall) / concurrent
    lds = resources.lds_traffic / (4 * request.target.lds_banks)
    vector = resources.arithmetic * designs.waves_per_simd
    # A CDNA wave takes four cycles of its 16 lanes. RDNA multiplies matrices on those same lanes.
    if request.target.wave_size == 64:
        reading = _MATRIX_READ_CYCLES * instructions.multiplies * designs.waves_per_simd
        pipe = np.maximum(pipe, 4 * vector + reading)
    else:
        pipe = pipe + vector
    if designs.instruction.is_vector:  # a wave that is alone on its SIMD leaves half of it idle
        own = instructions.multiplies * designs.instruction.row_run + instructions.k_tile
        issue = np.maximum(issue, _RDNA_ISSUE_CYCLES * own / concurrent)
    busiest = np.maximum(pipe, issue)
    busiest = np.maximum(busiest, lds) + c.lds_exposed * np.minimum(busiest, lds)
    l1 = _L1_CYCLES * resources.loads * designs.waves
    # Loads can rival these if pairs of waves repeat them, or beside the small ones of scales.
    rivals = (designs.pair_skips_lds > 0) | request.dequantises
    busiest = _overlapped(busiest, _where(rivals, l1), c.exposed)
    compute = busiest + _where(designs.lds_prefetch == 0, lds)

    # Loads are limited by the bytes that may be in flight, and by the K tiles that are.
    fetched = {x: _fetched_bytes(candidates, x) for x in request.operands}
    waits = (
        size * (_waiting(candidates, x, c) + _refetched(candidates, x, c))
        for x, size in fetched.items()
    )
    transfer = reduce(np.add, waits) * (latency / c.bytes_in_flight)
    round_trip = c.round_trip * latency + c.queueing * transfer + c.reissue * compute * concurrent
    tiles_in_flight = np.maximum(resources.in_flight, 1) * concurrent
    loads = _overlapped(transfer, round_trip / tiles_in_flight, c.latency_exposed)
    port = reduce(np.add, fetched.values()) / c.port_bytes
    compute = _overlapped(compute, port, c.port_exposed)
    return _KTile(matrix, compute, loads, stall=_where(resources.in_flight < 1, latency + transfer))


def _fetched_bytes(candidates: Candidates, operand: OperandPath) -> Column:
    """What one K tile brings from L2, where a cache line comes whole."""
    rows, row_bytes = _inside(candidates, operand.axis), candidates.designs.k * (operand.bits / 8)
    if operand.tensor.blocking:
        return rows * row_bytes
    if operand.transposed:  # a line runs over rows, and wraps to the next k if there are few
        rows_in_line = 8 * LINE_BYTES / operand.tensor.dtype.bits
        tile, lines = candidates.designs.extent(operand.axis), rows / rows_in_line
        straddles = tile / rows_in_line != np.floor(tile / rows_in_line)
        lines = np.where(
            straddles & (tile * 2 > rows_in_line), lines + _STRADDLED, np.maximum(lines, 1)
        )
        fetched_rows = np.minimum(lines * rows_in_line, candidates.request.sizes[operand.axis])
        return fetched_rows * row_bytes
    return rows * np.maximum(row_bytes, LINE_BYTES / candidates.resources.batch[operand.field])


def _refetched(candidates: Candidates, operand: OperandPath, c: Constants) -> Column | float:
    """How often more a line comes from L2, if several loads of fragments each want a part of it,
    and it leaves L1 between them."""
    if operand.transposed or operand.tensor.blocking:
        return 0
    designs, target = candidates.designs, candidates.request.target
    if operand.is_scale:
        per_row = np.ceil(designs.k * (operand.bits / (8 * ACCESS_BYTES)))
        again = c.refetched_scales * (designs.sharing(operand.axis) * per_row - 1)
        lines = designs.m + designs.n + 1
    else:
        per_line = LINE_BYTES / (ACCESS_BYTES * lane_groups(designs.instruction, target))
        again, lines = c.refetched * (per_line - 1), designs.instruction.size * designs.waves
    room = ASSUMPTIONS[target.family].l1_lines
    in_lds = candidates.resources.in_lds.get(operand.field, np.True_)
    return _where((lines * candidates.schedules.concurrent > room) & ~in_lds, again)


def _waiting(candidates: Candidates, operand: OperandPath, c: Constants) -> Column:
    """The share of the latency for which an operand's lines are in flight. Those that other tiles
    want too may be in L2 already, and surely are for a compute unit with more than its share."""
    schedules = candidates.schedules
    evenness = schedules.workgroups / (schedules.rounds * compute_units(candidates.request.target))
    lags = _where(schedules.concurrent > 1, np.minimum(c.lagging_onset * (1 - evenness), 1))
    saved = c.shared_hits + lags * c.lagging_hits
    return 1 - saved * (1 - 1 / candidates.sharers(operand))


def _prologue_and_epilogue(
    candidates: Candidates, instructions: _Instructions, c: Constants
) -> Column:
    """Their issue time for one tile, of which other workgroups hide a part."""
    crowding = 1 + c.second_wave * (candidates.designs.waves_per_simd - 1)
    return c.issue * instructions.ends * crowding / candidates.schedules.together**c.ends_hidden


def _between_tiles(candidates: Candidates, k_tile: _KTile, latency: float, c: Constants) -> Column:
    """Storing each tile, starting the next workgroup, and waiting for its first loads."""
    request, designs, schedules = candidates.request, candidates.designs, candidates.schedules
    port, run = _port(candidates, c), store_run(request, designs)
    writing = _writing(request, _result_bytes(request), c) / schedules.rounds
    stores = _overlapped(writing, port, c.port_exposed)
    looking_up = request.look_ups * latency
    restart = (looking_up + latency + c.workgroup_start) / schedules.together

    # The K tiles that are loaded ahead of the stores are multiplied while those leave.
    threads = designs.waves * request.target.wave_size
    in_loop = np.minimum(schedules.deferred_stores, STORES_PER_TRIP * schedules.k_tiles)
    deferred = np.minimum(in_loop * run * threads / designs.area, 1)
    hidden = c.hiding_trips * np.minimum(designs.stages, schedules.k_tiles) * k_tile.compute
    exposed = np.maximum(stores * (1 - deferred) - hidden, 0) + deferred * port
    overlapping = stores + (schedules.rounds - 1) * exposed + schedules.rounds * looking_up
    return np.where(schedules.overlaps, overlapping, schedules.rounds * (stores + restart))


def _port(candidates: Candidates, c: Constants) -> Column:
    """The time that one tile's stores take of a compute unit's port to L2."""
    request, designs = candidates.request, candidates.designs
    in_line = store_run(request, designs) * (request.target.wave_size // designs.instruction.size)
    return c.store_line * _inside(candidates, "m") * _inside(candidates, "n") / in_line


def _sum_of_splits(candidates: Candidates, instructions: _Instructions, c: Constants) -> Column:
    """Each workgroup stores its part, and the last to arrive adds them all."""
    split_k, part = candidates.schedules.split_k, _partial_bytes(candidates)
    writing = _writing(candidates.request, part * candidates.schedules.workgroups, c)
    storing = writing + part / c.partial_store_bytes
    adding = part / c.partial_load_bytes + c.issue * instructions.partial_sum
    return _where(split_k > 1, c.handover + storing + split_k * adding)


def _reading(candidates: Candidates, c: Constants) -> Column:
    """The time to read every operand from memory once."""
    request = candidates.request
    streamed = reduce(
        np.add, (_where(candidates.streams(x), request.bytes_of(x)) for x in request.operands)
    )
    kept = sum(map(request.bytes_of, request.operands)) - streamed
    return (kept / c.memory_efficiency + streamed / c.streaming_efficiency) / _peak(request)


def _writing(request: Request, size: Column | float, c: Constants) -> Column | float:
    return size / (c.write_efficiency * _peak(request))


def _peak(request: Request) -> float:
    """Memory's bytes in a cycle."""
    return request.target.memory_gb_per_s * 1000 / request.target.clock_mhz


def _latency(request: Request, c: Constants) -> float:
    missing = 1 / (1 + (c.warm_bytes / _problem_bytes(request)) ** c.warm_sharpness)
    return c.cache_latency + missing * (c.memory_latency - c.cache_latency)


def _overlapped(a: Column, b: Column, exposed: Column | float) -> Column:
    """Two things at once take the longer one's time, and more as they near each other."""
    low, high = np.minimum(a, b), np.maximum(a, b)
    return high + exposed * high * np.square(np.square(low / high))


def _inside(candidates: Candidates, axis: str) -> Column:
    """The tile's extent, or the problem's if that is less."""
    return np.minimum(candidates.designs.extent(axis), candidates.request.sizes[axis])


def _partial_bytes(candidates: Candidates) -> Column:
    """What each workgroup hands over."""
    designs = candidates.designs
    tile_bytes = designs.area * (designs.instruction.accumulator.bits / 8)
    return _where(candidates.schedules.split_k > 1, tile_bytes)


def _problem_bytes(request: Request) -> float:
    return sum(map(request.bytes_of, request.operands)) + _result_bytes(request)


def _result_bytes(request: Request) -> float:
    sizes = request.sizes
    return sizes["b"] * sizes["m"] * sizes["n"] * _output_bytes(request)


def _output_bytes(request: Request) -> float:
    """Of one element."""
    return request.command.outputs[0][0].dtype.bits / 8


def _where(condition: Column, value: Column | float) -> Column:
    """0 elsewhere. `np.where` would make doubles of a Python number, and slow all that follows."""
    return condition.astype(np.float32) * value
