"""The rates of the chooser's cost model, which `benchmarks/fit_hopper_chooser.py` fits."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

FITTED_FILE = Path(__file__).with_name("fitted.json")


class Rates(NamedTuple):
    """Times are in cycles of one multiprocessor. A line is 128 bytes of K."""

    # The supply of operands
    shared_line: float  # read from or written to shared memory
    incoming_line: float  # that enters a multiprocessor
    copy_slowdown: float  # of that, when threads bring it and not TMA
    realign_slowdown: float  # when they need only shift it
    l2_line: float  # when all multiprocessors ask
    l2_heat: float  # power sets the clock, so a line costs even when it is hidden
    incoming_heat: float  # likewise
    merging_units: float  # multiprocessors whose requests for one line reach L2 as one
    cluster_merging: float  # how far a cluster counts as one of them
    neighbour: float  # what is left of a request that the next workgroup makes too
    memory_line: float  # for the whole chip
    memory_idle: float  # the exponent with which idle multiprocessors slow that
    memory_small: float  # and that with which it counts less for operands smaller than L2

    # The main loop
    blend: float  # the norm by which limits combine: the higher, the closer to a maximum
    step: float  # for the barriers of one stage
    short_ring: float  # how much slower it is with under four stages
    promotion: float  # of one wgmma's fp8 sums to f32
    promoted_column: float  # and for each of its columns

    # f32, on the FMA units
    fma: float  # for a warp's instruction, whose registers do not always come in one cycle
    fma_read: float  # for each read of shared memory between those
    lone_fma: float  # how much slower one warpgroup alone is

    # Quantised operands
    code: float  # that a consumer dequantises from a byte
    interleaved_code: float  # from a whole word
    few_warps: float  # what one warpgroup alone adds to those, as a share
    code_wait: float  # the share of the tensor cores' time in which nobody dequantises
    interleaved_line: float  # of activations that the producer reorders
    code_step: float  # for the scales of one stage of codes
    scaled_step: float  # for those of sums, in each warpgroup
    column_scale: float  # for each that a thread applies along a wgmma's columns

    # Groups
    search: float  # for a consumer to find its next tile's group
    gathered_line: float  # beside `incoming_line`
    group_l2: float  # what requests to L2 count for, against those of a dense product
    asked_heat: float  # of each line that is asked for, since few requests come in step and merge
    empty_heat: float  # the share of a product's time that a row of zeros still takes
    last_round: float  # what an expected share of a round adds, since the true count varies
    group_memory: float  # how much longer memory takes, since it has seldom all to itself
    group_blend: float  # as `blend`, for that time and all the rest

    # The launch
    padding: float  # for the workgroups to meet after they have padded an operand
    padded_line: float  # for the whole chip
    first_line: float  # before the ring is full
    cluster: float  # for each doubling of its size
    late_cluster: float  # likewise, when it cannot be launched early

    # The epilogue
    chunk: float
    element: float  # of the output, as are the next three
    operation: float
    direct_byte: float  # of an input that threads must fetch themselves
    short_line: float  # stored in lines of 32 bytes
    lone_consumer: float  # how much slower its epilogue is
    overlap: float  # the share of a ping-pong epilogue that still shows
    turn: float  # of ping-pong

    # Splits of K
    cluster_split: float  # for each part that meets in a cluster
    cluster_sum: float  # for each element that crosses it
    workspace_meeting: float
    workspace_sum: float  # for each element of each part
    pair_parts: float  # what two parts count as, since one stays in registers


FITTED = Rates(**json.loads(FITTED_FILE.read_text()))
