"""A closed-form estimate of each design's time, in cycles of the peak clock.

A K tile takes as long as the busiest of a CU's matrix pipe, issue slots, LDS and loads in flight.
Around the loop stand a prologue, an epilogue and any sum of splits. The constants were set to agree
with the timing model of gfx950, and stand in for every chip.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rocroller.choose.amd.designs import Designer
from rocroller.choose.amd.resources import OperandPath, Table

LINE_BYTES = 128


class Constants(NamedTuple):
    issue: float = 4.4  # of one instruction
    cache_latency: float = 640
    memory_latency: float = 820
    bytes_in_flight: float = 21_000  # of one CU
    round_trip: float = 1.2  # latencies from asking for a K tile to using it
    queueing: float = 0.21  # and the share of the tile's own transfer that adds to those
    store_bytes: float = 8.7  # a cycle, from one CU
    memory_efficiency: float = 0.75
    warm_bytes: float = 4_400_000  # a launch this small finds its data in the last cache
    throttle: float = 0.57  # how much longer a cycle is when every matrix pipe is busy
    throttle_onset: float = 0.36
    exposed: float = 0.16  # of the lesser of two things that should overlap
    barrier: float = 110
    workgroup_start: float = 430
    setup: float = 10  # instructions for each stream, before the loop
    ending: float = 0.73  # instructions for each result and operation
    second_wave: float = 0.37  # what a SIMD's second wave adds to those
    overlapped_stores: float = 0.92
    code_fetch: float = 4.7  # of each instruction, the first time
    handover: float = 2300  # of partial sums


CONSTANTS = Constants()


def cycles(
    t: Table, designer: Designer, sizes: Mapping[str, int], c: Constants = CONSTANTS
) -> np.ndarray:
    """Also adds the column `band`: the rows of tiles that an XCD should work on at once."""
    target, instruction, streams = designer.target, designer.instruction, designer.streams
    units = target.compute_units * target.simds // 4
    rounds = np.ceil(t["workgroups"] / units)
    together, per_simd = np.clip(t["resident"], 1, rounds), np.ceil(t["waves"] / 4)
    at_once = np.clip(
        np.minimum(t["workgroups"], units * together) / target.xcds, 1, t["tiles_m"] * t["tiles_n"]
    )
    t["band"] = 2 ** np.round(
        np.log2(
            np.clip(np.sqrt(at_once * t["n"] / t["m"]), at_once / t["tiles_n"], at_once).clip(1)
        )
    )

    out_bytes = designer.command.outputs[0][0].dtype.bits / 8
    inputs = sum(sizes[s.axis] * sizes["k"] * s.bits / 8 for s in streams)
    unique = sizes["b"] * (inputs + sizes["m"] * sizes["n"] * out_bytes)
    latency = c.cache_latency + (c.memory_latency - c.cache_latency) / (
        1 + (c.warm_bytes / unique) ** 4
    )
    rows = {axis: np.minimum(t[axis], sizes[axis]) for axis in "mn"}
    fetched = np.sum([rows[s.axis] * _row_bytes(t, s) for s in streams], axis=0)
    port = fetched * (latency / c.bytes_in_flight)

    multiplies = t["m"] * t["n"] * t["k"] / (t["waves"] * instruction.size**2 * instruction.k)
    matrix = multiplies * instruction.cycles * per_simd
    barriers = c.barrier * _ones(t["lds_traffic"] > 0)
    lds = t["lds_traffic"] / (4 * target.lds_banks)
    issue = (c.issue * (multiplies + t["accesses"]) + 2 * barriers) / together
    compute = (
        np.maximum(np.maximum(matrix + barriers / together, lds), issue)
        + (t["lds_prefetch"] == 0) * lds
    )
    round_trip = c.round_trip * latency + c.queueing * port
    waiting = _overlapped(port, round_trip / (np.maximum(t["in_flight"], 1) * together), c)
    unhidden = (t["in_flight"] < 1) * (latency + port)

    ring = np.maximum(t["stages"] * (t["lds_traffic"] > 0), t["prefetch"]).clip(1)
    prologue = c.setup * (len(streams) + 1) + t["accesses"] * (1 + ring / 3)
    in_agprs = _ones((t["results"] > 64) & (per_simd == 1))
    is_split = _ones(t["splits"] > 1)
    epilogue = 60 + t["results"] * (
        c.ending * len(designer.command.nodes) + in_agprs + 2 * (t["k_waves"] - 1)
    )
    ends = (
        c.issue * (prologue + epilogue) * (1 + c.second_wave * (per_simd - 1)) / np.sqrt(together)
    )
    stores = rows["m"] * rows["n"] * out_bytes / c.store_bytes
    idle = np.where(
        t["overlaps"],
        c.overlapped_stores * stores,
        stores + (latency + c.workgroup_start) / together,
    )
    partial = t["m"] * t["n"] * instruction.accumulator.bits / 8 * is_split
    adding = partial / 43 + c.issue * (t["results"] * (1.25 + 2 * in_agprs) + 12)
    summing = (c.handover + partial / (2 * c.store_bytes) + t["splits"] * adding) * is_split

    bandwidth = c.memory_efficiency * target.memory_gb_per_s * 1000 / target.clock_mhz
    streamed = (unique + partial * t["workgroups"]) / bandwidth
    busy_matrix = t["steps"] * matrix * t["workgroups"] / units
    slowdown = np.ones_like(rounds)
    for _ in range(3):  # the clock falls with the matrix pipes' load, which it raises in turn
        loop = rounds * t["steps"] * (_overlapped(compute * slowdown, waiting, c) + unhidden)
        total = _overlapped(loop + rounds * idle, streamed, c) + rounds * ends * slowdown + summing
        load = np.clip(busy_matrix * slowdown / (total + 5 * latency), c.throttle_onset, 1)
        slowdown = 1 + c.throttle * (load - c.throttle_onset) / (1 - c.throttle_onset)
    unrolled = np.minimum(t["steps"], np.maximum(ring, t["scale_tiles"]))
    code = prologue + epilogue + unrolled * (multiplies + t["accesses"])
    return total + c.code_fetch * code + _ones(t["overlaps"]) * latency


def _row_bytes(t: Table, stream: OperandPath) -> np.ndarray:
    """What one row of a K tile brings from L2, where a cache line comes whole."""
    own = t["k"] * (stream.bits / 8)
    if stream.across or stream.tensor.blocking:
        return own
    return np.maximum(own, LINE_BYTES / t[f"{stream.field}_batch"])


def _ones(where: np.ndarray) -> np.ndarray:
    """A boolean times a Python float would be a double, and slow all that follows."""
    return where.astype(np.float32)


def _overlapped(a: np.ndarray, b: np.ndarray, c: Constants) -> np.ndarray:
    low, high = np.minimum(a, b), np.maximum(a, b)
    return high + c.exposed * low * low / high
