"""How a problem's tiles and K range are dealt to workgroups."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from rocroller.choose.amd.columns import Column, Columns
from rocroller.choose.amd.designs import Designs
from rocroller.choose.amd.request import Request
from rocroller.choose.amd.resources import Resources
from rocroller.target import Target
from rocroller.target.record import WORKGROUP_SIMDS

SPLITS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 12, 16])
_LONGEST_DEFERRING = 128  # K tiles, past which a branch in each costs what deferred stores gain


@dataclass(frozen=True, eq=False, repr=False)
class Schedules(Columns):
    """The launch of each design, on one problem."""

    tiles_m: Column
    tiles_n: Column
    split_k: Column
    workgroups: Column  # one for each tile and split, even if fewer are launched and loop
    k_tiles: Column  # of each workgroup
    rounds: Column  # workgroups that the busiest compute unit runs
    concurrent: Column  # of those, how many run at once
    overlaps: Column  # whether a workgroup stays, to load a tile while it stores the last
    deferred_stores: Column  # of a lane

    @property
    def together(self) -> Column:
        """How many run at once on average, since the last few may lack company."""
        return self.rounds / np.ceil(self.rounds / self.concurrent)


def compute_units(target: Target) -> int:
    """A pair of RDNA's counts as one, since a workgroup spreads over both."""
    return max(target.compute_units * target.simds // WORKGROUP_SIMDS, 1)


def useful_splits(request: Request, designs: Designs) -> tuple[Column, Column]:
    """The row of a design, and a split of K, for each such pair that is worth rating.

    K is split only to fill the chip: by powers of two, and more finely as that nears.
    """
    is_settled = "split_k" in request.fixed or request.must_loop or request.must_overlap
    splits = np.array([request.fixed.get("split_k", 1)]) if is_settled else SPLITS
    tiles_m, tiles_n, k_tiles = _tile_counts(request, designs)
    is_power_of_two = splits & (splits - 1) == 0
    splits = splits.astype(k_tiles.dtype)
    workgroups = (request.sizes["b"] * tiles_m * tiles_n)[:, None] * splits
    room = request.target.compute_units
    useful = (workgroups <= room) & ((workgroups > room / 2) | is_power_of_two)
    shares = np.ceil(k_tiles[:, None] / splits)
    useful[:, 1:] &= shares[:, 1:] < shares[:, :-1]
    useful[:, 0] = True
    rows, choices = np.nonzero(useful)
    return rows, splits[choices]


def schedules_of(
    request: Request, designs: Designs, resources: Resources, split_k: Column
) -> Schedules:
    target, fixed = request.target, request.fixed
    tiles_m, tiles_n, k_tiles = _tile_counts(request, designs)
    workgroups = request.sizes["b"] * tiles_m * tiles_n * split_k
    rounds = np.ceil(workgroups / compute_units(target))
    is_stated = fixed.keys() & {"persistent", "overlap_tiles", "stream_k"}
    may_overlap = not is_stated and not fixed.get("store_lds")
    # Where several are resident, one's loads already overlap another's stores.
    one_after_another = (resources.resident == 1) & (workgroups > target.compute_units)
    overlaps = one_after_another & (split_k == 1) & resources.can_overlap & may_overlap
    return Schedules(
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        split_k=split_k,
        workgroups=workgroups,
        k_tiles=np.ceil(k_tiles / split_k),
        rounds=rounds,
        concurrent=np.minimum(np.maximum(resources.resident, 1), rounds),
        overlaps=overlaps,
        deferred_stores=resources.deferred_stores * (overlaps & (k_tiles <= _LONGEST_DEFERRING)),
    )


def most_tiles_m(request: Request, designs: Designs, schedules: Schedules, row: int) -> int:
    """That share a matrix B. Any one group may get all the rows."""
    if not request.command.groups:
        return int(schedules.tiles_m[row])
    return math.ceil(request.sizes["b"] * request.sizes["m"] / designs.m[row])


def swizzle_group(request: Request, designs: Designs, schedules: Schedules, row: int) -> int:
    """The rows of tiles that an XCD should work on at once, so that it covers about a square."""
    tiles_m, tiles_n = most_tiles_m(request, designs, schedules, row), int(schedules.tiles_n[row])
    target = request.target
    room = compute_units(target) * int(schedules.concurrent[row])
    at_once = min(min(int(schedules.workgroups[row]), room) / target.xcds, tiles_m * tiles_n)
    square = math.sqrt(at_once * int(designs.n[row]) / int(designs.m[row]))
    rows = min(max(square, at_once / tiles_n), at_once)
    return 2 ** round(round(math.log2(max(rows, 1)), 6))  # a tie does not hang on the last bit


def _tile_counts(request: Request, designs: Designs) -> list[Column]:
    return [request.tiles(axis, designs.extent(axis)) for axis in "mnk"]
