"""The constants of the chooser's estimate, which `benchmarks/fit_amd_chooser.py` fits."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

FITTED_FILE = Path(__file__).with_name("fitted.json")


class Constants(NamedTuple):
    """Times are in cycles of the peak clock."""

    # Memory
    cache_latency: float  # of a load that hits the last cache
    memory_latency: float  # of one that misses it
    warm_bytes: float  # a launch this small finds its data in the last cache
    warm_sharpness: float  # the exponent with which that ends
    memory_efficiency: float  # the share of the peak bandwidth that plain loads reach
    streaming_efficiency: float  # that nontemporal ones do
    write_efficiency: float  # and that stores do
    bytes_in_flight: float  # of one compute unit's loads
    port_bytes: float  # a cycle, from L2 to one compute unit
    shared_hits: float  # the share of the latency that a line saves if other tiles want it too
    lagging_hits: float  # and more, on a compute unit that has more workgroups than others
    lagging_onset: float  # how quickly that sets in, as the share of idle places grows
    round_trip: float  # latencies from asking for a K tile to using it
    queueing: float  # and the share of the tile's own transfer that adds to those
    reissue: float  # and the share of a trip's instructions
    store_line: float  # of a compute unit's port to L2, for each line that a store touches
    hiding_trips: float  # for each LDS buffer, the next tile's trips that run while stores leave
    refetched: float  # the share of further loads from a line that miss a crowded L1
    refetched_scales: float  # the same for plain scales

    # Instructions
    issue: float  # of one instruction, with its share of the waits and addressing not counted
    arithmetic_stall: float  # more for one that dequantises or scales, with no other wave to run
    code_fetch: float  # of each instruction, the first time it runs
    barrier: float  # for which a K tile's barrier idles the matrix pipe
    barrier_stall: float  # and for which it stops a wave from issuing
    second_barrier: float  # the share of those that a second one adds
    lds_exposed: float  # the share that shows of the lesser of LDS's time and the products'
    setup: float  # instructions before the loop, for each operand and for the output
    filling: float  # the share of a K tile's accesses that each buffer adds to the prologue
    epilogue: float  # instructions after the loop, whatever the tile
    result_operation: float  # and for each result and operation
    second_wave: float  # the share that a SIMD's second wave adds to prologue and epilogue

    # Splits of K
    handover: float  # from storing partial sums to learning who is last
    partial_store_bytes: float  # a cycle, from one compute unit
    partial_load_bytes: float  # and back
    partial_setup: float  # instructions for each part that the last workgroup adds

    # The whole launch
    launch: float
    workgroup_start: float
    drift: float  # the share of their gaps that a compute unit's workgroups fill for each other
    ends_hidden: float  # the power of their number by which they shorten prologue and epilogue
    ramp: float  # K tiles of each loop in which loads and products do not overlap
    exposed: float  # the share that shows of the lesser of loads and products, which should overlap
    latency_exposed: float  # the same for the loads' latency and their transfer
    port_exposed: float  # for L2's port, and the products or the writing
    memory_exposed: float  # and for the loop and memory's bandwidth
    throttle: float  # how much longer a cycle is when every matrix pipe is busy
    fp4_power: float  # of a busy matrix pipe with 4-bit inputs, against wider ones


FITTED = Constants(**json.loads(FITTED_FILE.read_text()))
