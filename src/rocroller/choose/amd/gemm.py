"""Picks the design and the work schedule for one GEMM on an AMD chip."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from rocroller.amd import passes
from rocroller.amd.lower import plan_of
from rocroller.choose.amd.candidates import Candidates
from rocroller.choose.amd.columns import Column
from rocroller.choose.amd.constants import FITTED, Constants
from rocroller.choose.amd.designs import Designs, Tiles, designs_for, every_tile, ideal_designs
from rocroller.choose.amd.estimate import cycles
from rocroller.choose.amd.families import ASSUMPTIONS
from rocroller.choose.amd.request import Request
from rocroller.choose.amd.resources import Resources, ideal_resources, resources_of
from rocroller.choose.amd.schedules import schedules_of, useful_splits
from rocroller.command import Command
from rocroller.kernels import program_for
from rocroller.solution.solution import Solution
from rocroller.target import Target

SHORTLIST = 12  # tiles that get real designs
_EVEN_WEIGHT = 0.75  # of the time with equal groups, beside that with random ones


def ranked(
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
    count: int,
    most_results: float = math.inf,
    parts: tuple[int, int] = (1, 1),
) -> list[Solution]:
    """The `count` Solutions that promise most, the best first. No tile and split comes thrice."""
    return ranked_by(FITTED, Request(command, target, sizes, fixed, parts), count, most_results)


def ranked_by(
    constants: Constants, request: Request, count: int, most_results: float = math.inf
) -> list[Solution]:
    """`ranked`, with any constants for the estimate."""
    tiles = every_tile(request)
    if (small := tiles.area <= most_results).any():
        tiles = tiles.take(small)
    designs = designs_for(request, _shortlist(constants, request, tiles, max(SHORTLIST, count)))
    resources = resources_of(request, designs)
    if not resources.resident.any():
        designs = designs_for(request, tiles)
        resources = resources_of(request, designs)
    if not len(designs.m):
        return [Solution(**request.fixed)]  # generating it says what conflicts
    candidates = _candidates(request, designs, resources, _usable(request, designs, resources))
    return _best(candidates, _times(candidates, constants), count)


def check(command: Command, solution: Solution, target: Target) -> None:
    """Refuses a Solution that the planner cannot fit. Only generating it counts its registers."""
    plan = plan_of(program_for(command, solution.tile), solution, target)
    assert plan
    for each in filter(None, (plan, plan.opening)):
        passes.run(each)


def _times(candidates: Candidates, constants: Constants) -> Column:
    """One kernel serves any groups, so it should suit equal ones as well as random ones."""
    times = cycles(candidates, constants)
    if candidates.request.command.groups:
        return times + _EVEN_WEIGHT * cycles(candidates.with_even_groups(), constants)
    return times


def _shortlist(constants: Constants, request: Request, tiles: Tiles, count: int) -> Tiles:
    """The tiles whose ideal designs are the fastest."""
    designs = ideal_designs(request, tiles)
    resources = ideal_resources(request, designs)
    candidates = _candidates(request, designs, resources, usable=resources.resident > 0)
    in_order = candidates.designs.take(np.argsort(_times(candidates, constants)))
    distinct = dict.fromkeys(zip(in_order.m.tolist(), in_order.n.tolist(), strict=True))
    return Tiles(*np.array(list(distinct)[:count], np.int64).T)


def _usable(request: Request, designs: Designs, resources: Resources) -> Column:
    """Which designs fit. If none does, the nearest, so that generating it says what it lacks."""
    fits = resources.resident > 0
    if not fits.any():
        registers = resources.registers * designs.waves_per_simd
        nearest = np.lexsort((registers, resources.lds > request.target.lds_bytes))[0]
        return np.arange(len(fits)) == nearest
    double_buffered = fits & ((designs.stages > 1) | (resources.lds_traffic == 0))
    wants_two = ASSUMPTIONS[request.target.family].wants_two_buffers
    if wants_two and (double_buffered & (resources.lds_traffic > 0)).any():
        fits = double_buffered
    as_asked = fits & (resources.scale_tiles == request.fixed.get("scale_tiles", 0))
    return as_asked if as_asked.any() else fits


def _candidates(
    request: Request, designs: Designs, resources: Resources, usable: Column
) -> Candidates:
    """Each usable design that is not too large for the problem, with each useful split of K."""
    kept = np.flatnonzero(_without_oversized(request, designs, usable))
    designs, resources = designs.in_single_precision(), resources.in_single_precision()
    rows, split_k = useful_splits(request, designs.take(kept))
    designs, resources = designs.take(kept[rows]), resources.take(kept[rows])
    schedules = schedules_of(request, designs, resources, split_k)
    return Candidates(request, designs, resources, schedules)


def _without_oversized(request: Request, designs: Designs, keep: Column) -> Column:
    """Leaves out tiles that are mostly outside the problem, if smaller ones exist."""
    for axis in "mnk":
        extent = designs.extent(axis)
        smaller = keep & (extent < 2 * request.longest(axis))
        keep = smaller if smaller.any() else keep & (extent == extent[keep].min())
    return keep


def _best(candidates: Candidates, times: Column, count: int) -> list[Solution]:
    if count == 1:
        return [candidates.solution(int(times.argmin()))]
    best: list[Solution] = []
    seen = Counter[tuple[float, ...]]()
    for row in np.argsort(times):
        kind = (
            candidates.designs.m[row],
            candidates.designs.n[row],
            candidates.schedules.split_k[row],
        )
        seen[kind] += 1
        if seen[kind] <= 2 and (solution := candidates.solution(row)) not in best:
            best.append(solution)
        if len(best) == count:
            break
    return best
