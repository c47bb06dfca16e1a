"""Every design of tile, waves and pipeline that fits an AMD chip, as columns of a table."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rocroller.amd.fit import MAX_LANE_RESULTS, MAX_THREADS, candidates
from rocroller.choose.amd.resources import SMALL_TILE, OperandPath, Resources, Table
from rocroller.command import SCALE_BLOCK, Command, Product, Tensor
from rocroller.target import Target

EXTENTS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 512)
# Waves along m, n and k.
WAVES = (
    (2, 2, 1),
    (1, 4, 1),
    (4, 1, 1),
    (1, 2, 2),
    (2, 1, 2),
    (1, 1, 4),
    (2, 4, 1),
    (4, 2, 1),
    (1, 1, 8),
    (1, 1, 1),
)
LINE_BYTES = (64, 128, 256, 512, 1024)  # of an operand's row in one K tile
# LDS buffers, K tiles in registers, and early reads from LDS.
PIPELINES = ((4, 4, 1), (3, 3, 1), (2, 2, 1), (2, 1, 1), (1, 1, 1), (1, 0, 0))


class Designer:
    """Makes tables of designs.

    The columns are m, n, k, waves_m, waves_n, k_waves, stages, prefetch and lds_prefetch, and those
    that `Resources` adds.
    """

    def __init__(self, command: Command, target: Target, given: Mapping[str, Any]) -> None:
        assert command.product
        self.command, self.target, self.given = command, target, given
        self.streams = tuple(_streams(command.product, target, given))
        offered = candidates(command.product, target)
        self._offered = [i for i in offered if i.shape == given.get("instruction")] or offered
        self.instruction = self._offered[0]
        self.bits = max(stream.bits for stream in self.streams)

    def tiles(self) -> Table:
        """Every m and n, with an idealised design: enough to tell which are worth real ones."""
        tile, target = self.given.get("tile"), self.target
        t = _crossed({}, ("m",), tile[:1] if tile else EXTENTS)
        t = _crossed(t, ("n",), tile[1:2] if tile else EXTENTS)
        words = t["m"] * t["n"] * self.instruction.accumulator.bits // 32
        keep = words <= (MAX_LANE_RESULTS * 4 * target.wave_size)
        for stream in self.streams:
            if stream.tensor.blocking:
                keep &= t[stream.axis] % stream.tensor.blocking.rows == 0
        t = where(t, keep) if keep.any() else t
        area, ones = t["m"] * t["n"], np.ones(len(t["m"]))
        ideal: dict[str, Any] = {
            "k": 1024 // self.bits * np.where(area <= 1024, 4, 1),
            "waves": 4,
            "k_waves": 1,
            "stages": 2,
            "prefetch": 2,
            "lds_prefetch": 1,
            "in_flight": 3,
            "lds_traffic": 0,
            "accesses": 8 + (t["m"] + t["n"]) / 8,
            "results": area / (4 * target.wave_size),
            "resident": 1 + (area <= SMALL_TILE),
            "can_overlap": 1,
            "scale_tiles": 1,
        }
        for stream in self.streams:
            ideal[f"{stream.field}_batch"] = 1 + 3 * stream.is_scale * (area > SMALL_TILE)
        return t | {name: value * ones for name, value in ideal.items()}

    def designs(self, tiles: Table) -> Table:
        """Those for some tiles that fit. If none does, it is the nearest, or none at all."""
        for self.instruction in self._offered:  # noqa: B020
            table = _shapes(self, {axis: tiles[axis] for axis in "mn"})
            if len(table["m"]):
                break
        resources = Resources(table, self.command, self.target, self.instruction, self.given)
        for stream in self.streams:
            resources.add(stream)
        table = resources.table()
        fits = table["resident"] > 0
        if fits.any():
            return where(table, fits)
        excess = table["registers"] * np.ceil(table["waves"] / 4)
        return where(table, np.lexsort((excess, table["lds"] > self.target.lds_bytes))[:1])


def where(table: Table, rows: np.ndarray) -> Table:
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    return {name: column.take(rows) for name, column in table.items()}


def _crossed(table: Table, names: tuple[str, ...], choices: Any) -> Table:
    """Each row with each choice."""
    values = np.array(choices, np.int64).reshape(-1, len(names))
    rows = len(next(iter(table.values()))) if table else 1
    row, choice = np.divmod(np.arange(rows * len(values)), max(len(values), 1))
    return where(table, row) | dict(zip(names, values.T[:, choice], strict=True))


def _streams(product: Product, target: Target, given: Mapping[str, Any]) -> Iterator[OperandPath]:
    for letter, axis, operand in zip("ab", "mn", (product.a, product.b), strict=True):
        data, field = operand.tensor, f"load_{letter}"
        padded = data.unit != "k" and data.dtype.bits == 6
        whole = data.blocking or data.align == 16
        path = "direct" if 16 in target.direct_load_bytes and whole and not padded else "lds"
        yield OperandPath(field, data, axis, data.dtype.bits, given.get(field, path))
        if isinstance(scale := operand.scale, Tensor):
            field, bits = f"load_scale_{letter}", scale.dtype.bits / SCALE_BLOCK
            yield OperandPath(field, scale, axis, bits, given.get(field, "lds"))


def _wave_grids(target: Target, given: Mapping[str, Any]) -> list[tuple[int, ...]]:
    k_waves = given.get("k_waves", 1)
    if "waves" in given:
        return [(*given["waves"], k_waves)]
    if given.get("workgroup_size"):
        count = max(math.prod(given["workgroup_size"]) // (target.wave_size * k_waves), 1)
        return [(rows, count // rows, k_waves) for rows in range(1, count + 1) if count % rows == 0]
    grids: list[tuple[int, ...]] = list(WAVES)
    if "k_waves" in given or given.get("overlap_tiles"):
        grids = list(dict.fromkeys((m, n, k_waves) for m, n, _ in WAVES))
    return [grid for grid in grids if math.prod(grid) == 8 or not given.get("ping_pong")] or grids


def _shapes(designer: Designer, t: Table) -> Table:
    """The tiles with each grid of waves that divides them, at each depth, with each pipeline."""
    instruction, target, given = designer.instruction, designer.target, designer.given
    tile, size, bits = given.get("tile"), instruction.size, designer.bits
    t = _crossed(t, ("waves_m", "waves_n", "k_waves"), _wave_grids(target, given))
    lanes = t["waves_m"] * t["waves_n"] * target.wave_size
    keep = t["m"] * t["n"] * instruction.accumulator.bits <= 32 * MAX_LANE_RESULTS * lanes
    keep &= lanes * t["k_waves"] <= MAX_THREADS
    step = instruction.k
    for stream in designer.streams:
        extent, waves = t[stream.axis], t[f"waves_{stream.axis}"]
        keep &= extent % (waves * size) == 0
        if blocking := stream.tensor.blocking:
            share = np.maximum(extent // waves, 1)
            keep &= (extent % blocking.rows == 0) & (
                np.maximum(share, blocking.rows) % np.minimum(share, blocking.rows) == 0
            )
            step = math.lcm(step, blocking.k * (SCALE_BLOCK if stream.is_scale else 1))
    if not tile:  # waves share K only where the tile is too small to share otherwise
        keep &= (t["m"] * t["n"] * t["k_waves"] <= 2**15) | (t["k_waves"] == 1)
        keep &= (lanes * t["k_waves"] > target.wave_size) | (t["m"] * t["n"] <= 2**10)
    depths = (
        tile[2:] if tile else [1 << int(8 * line / bits).bit_length() - 1 for line in LINE_BYTES]
    )
    t = _crossed(where(t, keep), ("k",), depths)
    t = where(t, t["k"] % (step * t["k_waves"]) == 0)
    if not tile:
        t = where(t, ((t["m"] + t["n"]) * t["k"] * bits <= 8 * 96 * 1024))
    names = ("stages", "prefetch", "lds_prefetch")
    forced = {"lds_prefetch": 0, **given} if given.get("ping_pong") else given
    pipelines = {
        tuple(forced.get(n, x) for n, x in zip(names, p, strict=True)): None for p in PIPELINES
    }
    usable = [p for p in pipelines if p[0] > 1 or not given.get("ping_pong")]
    return _crossed(t, names, usable or list(pipelines))
