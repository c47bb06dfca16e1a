"""Ranks the designs for one GEMM by a closed-form estimate of their time."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from typing import Any

from rocroller.command import Command
from rocroller.solution.designs import Design, designs
from rocroller.solution.solution import Solution
from rocroller.target import Target

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
MEMORY_LATENCY = 2000  # cycles
CU_BYTES_PER_CYCLE = 48
SPLIT_CYCLES = 8000


def ranked(
    command: Command, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any], count: int
) -> list[Solution]:
    """The `count` Solutions that promise most, the best first."""
    scheduled = fixed.keys() & {"split_k", "stream_k", "persistent"}
    timed: list[tuple[float, int, Design, int]] = []
    for design in designs(command, target, tuple(sorted(fixed.items()))):
        for splits in [fixed.get("split_k", 1)] if scheduled else SPLITS:
            cycles, workgroups = _cycles(design, splits, target, sizes)
            timed.append((cycles, len(timed), design, splits))
            if workgroups >= target.compute_units:
                break
    return [
        Solution(
            **{
                "split_k": splits,
                "group_size": 4,
                "xcds": target.xcds if target.xcds > 1 else 0,
                **design.fields,
            }
        )
        for _, _, design, splits in heapq.nsmallest(count, timed)
    ]


def _cycles(
    design: Design, splits: int, target: Target, sizes: Mapping[str, int]
) -> tuple[float, int]:
    m, n, k = design.fields["tile"]
    instruction = design.instruction
    workgroups = sizes["b"] * -(-sizes["m"] // m) * -(-sizes["n"] // n) * splits
    steps = max(-(-sizes["k"] // (k * splits)), 1)
    rounds = max(-(-workgroups // target.compute_units), 1)
    matrix = (
        m
        * n
        * k
        / (instruction.edge**2 * instruction.k)
        * instruction.cycles
        / min(design.waves, target.simds)
    )
    step = (
        max(
            matrix,
            design.lds_traffic / (4 * target.lds_banks),
            sum(design.tile_bytes) / CU_BYTES_PER_CYCLE,
        )
        + 60
    )
    together = min(rounds, max(design.resident, 1))
    step = max(step * together, MEMORY_LATENCY / design.in_flight) / together
    return rounds * (steps * step + MEMORY_LATENCY / together + m * n / 16) + SPLIT_CYCLES * (
        splits > 1
    ), workgroups
