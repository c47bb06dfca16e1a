"""Register allocation: first fit over live intervals. Nothing is ever spilled.

A Var lives from its first mention to its last, and through any loop that it enters alive. Those
that live through a hot loop are placed first, the widest first, so that they leave no holes. The
rest are placed in the order in which they appear.

Where VGPRs come in banks, a tuple lies in one, and the scales of matrix instructions in the first.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from functools import cache

from rocroller.amd.asm.mir import FLOW, Inst, Kind, Var
from rocroller.target.record import BANK_REGISTERS

_PLACES = 2048  # more than any file has: a kernel that does not fit still gets a count
_ALL = (1 << _PLACES) - 1
_STARTS = {step: sum(1 << i for i in range(0, _PLACES, step)) for step in (2, 4)}

Interval = tuple[int, int]


@dataclass(frozen=True)
class Allocation:
    used: dict[str, int]  # registers of each file
    in_loop: list[Var]  # those that are alive in a hot loop
    placed: list[Var]
    scales_end: int = 0  # the VGPRs up to the last that must be in the first bank

    def bind(self) -> None:
        """Gives the code its physical registers. Until then it can be allocated again."""
        for var in self.placed:
            for register in var.slices.values():
                register.bind(var.place or 0)


def allocate(code: list[Inst], in_banks: bool = False) -> Allocation:
    intervals, hot_loops = live_intervals(code)
    products = (inst for inst in code if inst.kind is Kind.MATRIX) if in_banks else ()
    scales = {scale.var for inst in products for scale in inst.operands[4:]}
    resident: dict[str, list[Var]] = {file: [] for file in "vas"}
    passing: dict[str, list[Var]] = {file: [] for file in "vas"}
    in_loop = []
    for var, (start, end) in intervals.items():
        var.place = var.fixed
        is_resident, is_in_loop = var.carried or var in scales, False
        for top, bottom in hot_loops:
            is_resident |= start < top and bottom <= end
            is_in_loop |= start < bottom and top < end
        (resident if is_resident else passing)[var.file].append(var)
        if is_in_loop:
            in_loop.append(var)
    used = {}
    for file, early in resident.items():
        early.sort(key=lambda var: (var.fixed is None, var not in scales, -var.size))
        placed: list[tuple[int, int, int]] = []
        for var in early:
            mask = _place(var, _taken(placed, *intervals[var]), in_banks)
            placed.append((*intervals[var], mask))
        _sweep(passing[file], intervals, placed, in_banks)
        ends = [(var.place or 0) + var.size for var in early + passing[file]]
        used[file] = max(ends, default=0)
    scales_end = max(((var.place or 0) + var.size for var in scales), default=0)
    return Allocation(used, in_loop, list(intervals), scales_end)


def live_intervals(code: list[Inst]) -> tuple[dict[Var, Interval], list[Interval]]:
    """Each Var's interval, in the order of their starts, and those of the hot loops."""
    first: dict[Var, int] = {}
    last: dict[Var, int] = {}
    labels: dict[str, int] = {}
    loops = []
    for at, inst in enumerate(code):
        for register in inst.uses + inst.defs:
            if register.file:
                var = register.var
                if var not in last:
                    first[var] = -1 if var.carried else at
                last[var] = at
        if inst.kind not in FLOW:
            continue
        if inst.kind is Kind.LABEL:
            labels[inst.op] = at
        elif inst.detail in labels:
            loops.append((labels[inst.detail], at))
    for top, bottom in loops:
        for var, start in first.items():
            if start < top <= last[var] < bottom:
                last[var] = bottom
    hot = [(top, bottom) for top, bottom in loops if code[top].detail]
    return {var: (start, last[var]) for var, start in first.items()}, hot


def _sweep(
    rest: list[Var],
    intervals: dict[Var, Interval],
    placed: list[tuple[int, int, int]],
    in_banks: bool,
) -> None:
    """Places `rest` around the (start, end, mask) that are `placed` already."""
    active: list[tuple[int, int]] = []
    busy = 0
    latest_start = max((start for start, _, _ in placed), default=0)
    for var in rest:
        start, end = intervals[var]
        while active and active[0][0] < start:
            busy &= ~heapq.heappop(active)[1]
        if start > latest_start and placed:  # from here on they are like any that is active
            for _, until, mask in placed:
                if until >= start:
                    heapq.heappush(active, (until, mask))
                    busy |= mask
            placed = []
        mask = _place(var, busy | _taken(placed, start, end) if placed else busy, in_banks)
        heapq.heappush(active, (end, mask))
        busy |= mask


def _taken(placed: list[tuple[int, int, int]], start: int, end: int) -> int:
    taken = 0
    for its_start, its_end, mask in placed:
        if its_start <= end and start <= its_end:
            taken |= mask
    return taken


@cache
def _inside_a_bank(size: int) -> int:
    """The places at which a tuple can start, as a mask."""
    starts = (1 << max(BANK_REGISTERS - size + 1, 0)) - 1
    return sum(starts << first for first in range(0, _PLACES, BANK_REGISTERS))


def _place(var: Var, taken: int, in_banks: bool) -> int:
    """Gives `var` the first free, aligned place, and returns its registers as a mask."""
    if var.fixed is None and var.size == 1:
        var.place = min((~taken & taken + 1).bit_length() - 1, _PLACES)
    elif var.fixed is None:
        free, run = ~taken & _ALL, 1
        while run < var.size:
            step = min(run, var.size - run)
            free &= free >> step
            run += step
        free &= _STARTS[4 if var.file == "s" and var.size > 2 else 2]
        if in_banks:
            free &= _inside_a_bank(var.size)
        var.place = (free & -free).bit_length() - 1 if free else _PLACES
    return ((1 << var.size) - 1) << (var.place or 0)
