"""Picks the design and the work schedule for one GEMM on an AMD chip."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rocroller.choose.amd.designs import Designer, where
from rocroller.choose.amd.estimate import cycles
from rocroller.choose.amd.resources import Table
from rocroller.command import Command
from rocroller.solution.solution import Solution
from rocroller.target import Target

SPLITS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 12, 16])
SHORTLIST = 12  # tiles that get real designs


def ranked(
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
    count: int,
    most_results: float = math.inf,
) -> list[Solution]:
    """The `count` Solutions that promise most, the best first. No tile and split comes thrice."""
    designer, sizes = Designer(command, target, fixed), {a: max(n, 1) for a, n in sizes.items()}
    every_tile = designer.tiles()
    small = every_tile["m"] * every_tile["n"] <= most_results
    if small.any() and not small.all():
        every_tile = where(every_tile, small)
    tiles = _rated(every_tile, designer, sizes)
    order = np.argsort(tiles["cycles"])
    in_order = dict.fromkeys(zip(*(tiles[axis][order].tolist() for axis in "mn"), strict=True))
    m, n = np.array(list(in_order)[: max(SHORTLIST, count)], np.int64).T
    designs = designer.designs({"m": m, "n": n})
    if not designs["resident"].any():
        designs = designer.designs(every_tile)
    if not len(designs["m"]):
        return [Solution(**fixed)]  # generating it says what conflicts
    batched = designs["scale_tiles"] == fixed.get("scale_tiles")
    t = _rated(where(designs, batched) if batched.any() else designs, designer, sizes)
    best, seen = [], []
    for row in np.argsort(t["cycles"]) if count > 1 else [t["cycles"].argmin()]:
        seen.append(tuple(t[name][row] for name in ("m", "n", "splits")))
        if seen.count(seen[-1]) <= 2:
            solution = _solution({name: int(column[row]) for name, column in t.items()}, designer)
            best += [solution] * (solution not in best)
        if len(best) == count:
            break
    return best


def _rated(t: Table, designer: Designer, sizes: Mapping[str, int]) -> Table:
    target, fixed = designer.target, designer.given
    t = {name: column.astype(np.float32) for name, column in t.items()}  # twice as quick to rate
    t = _with_splits(_worth_rating(t, sizes), target, sizes, fixed)
    # A workgroup that has its CU to itself is kept on, to load a tile while it stores the last.
    is_free = not (
        fixed.keys() & {"persistent", "overlap_tiles", "stream_k"} or fixed.get("store_lds")
    )
    alone = (t["resident"] == 1) & (t["workgroups"] > target.compute_units)
    t["overlaps"] = alone & (t["splits"] == 1) & (t["can_overlap"] > 0) & is_free
    return t | {"cycles": cycles(t, designer, sizes)}


def _worth_rating(t: Table, sizes: Mapping[str, int]) -> Table:
    """Leaves out tiles that are mostly outside the problem, if smaller ones exist."""
    keep = np.ones(len(t["m"]), bool)
    for axis in "mnk":
        smaller = keep & (t[axis] < 2 * sizes[axis])
        keep = smaller if smaller.any() else keep & (t[axis] == t[axis][keep].min())
    return t if keep.all() else where(t, keep)


def _with_splits(
    t: Table, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Table:
    """K is split only to fill the chip: by powers of two, and more finely as that nears."""
    t["tiles_m"], t["tiles_n"], k_tiles = (np.ceil(sizes[axis] / t[axis]) for axis in "mnk")
    tiles = sizes["b"] * t["tiles_m"] * t["tiles_n"]
    is_settled = "split_k" in fixed or _must_loop(fixed)
    splits = np.array([fixed.get("split_k", 1)]) if is_settled else SPLITS
    steps = np.ceil(k_tiles[:, None] / splits.astype(np.float32))
    filled = tiles[:, None] * splits / target.compute_units
    useful = (filled <= 1) & ((filled > 0.5) | (splits & (splits - 1) == 0))
    useful[:, 1:] &= steps[:, 1:] < steps[:, :-1]
    useful[:, 0] = True
    rows, columns = np.nonzero(useful)
    t = where(t, rows) | {"splits": splits[columns].astype(np.float32)}
    return t | {
        "workgroups": tiles[rows] * t["splits"],
        "steps": steps[rows, columns],
    }


def _must_loop(fixed: Mapping[str, Any]) -> bool:
    """Whether the caller has asked for workgroups that loop over tiles."""
    return bool(fixed.get("persistent")) or fixed.get("stream_k", "None") != "None"


def _solution(row: Mapping[str, int], designer: Designer) -> Solution:
    target, fixed = designer.target, designer.given
    paths = {s.field: s.path if row[s.field] else "registers" for s in designer.streams}
    used, shares_operands = set(paths.values()), min(row["tiles_m"], row["tiles_n"]) > 1
    in_lds = used != {"registers"}
    fields: dict[str, Any] = {
        "tile": (row["m"], row["n"], row["k"]),
        "waves": (row["waves_m"], row["waves_n"]),
        "k_waves": row["k_waves"],
        "instruction": designer.instruction.shape,
        **paths,
        "stages": row["stages"] if in_lds else 1,
        "prefetch": row["prefetch"] if used != {"direct"} else 0,
        "lds_prefetch": row["lds_prefetch"] if in_lds else 0,
        "scale_tiles": row["scale_tiles"] if row["steps"] > row["scale_tiles"] else 1,
        "interleave": True,
        "swizzle": in_lds,
        "wide_stores": True,
        "group_size": row["band"] if shares_operands and row["band"] < row["tiles_m"] else 0,
        "xcds": target.xcds if target.xcds > 1 and shares_operands else 0,
        "split_k": row["splits"],
        "persistent": bool(
            row["overlaps"] or (fixed.get("overlap_tiles") and not _must_loop(fixed))
        ),
        "overlap_tiles": bool(row["overlaps"]),
    }
    return Solution(**(fields | dict(fixed)))
