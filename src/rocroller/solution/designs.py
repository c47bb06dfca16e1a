"""Every design of tile, waves and pipeline that fits an AMD chip, as columns of a table.

The registers and LDS that a design takes are estimated from above, with no code made.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rocroller.command import SCALE_BLOCK, Command, Tensor
from rocroller.solution.fit import MAX_LANE_RESULTS, MAX_THREADS, candidates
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
SPARE_REGISTERS = 14
VGPRS = 256
_KEPT_OFFSETS, _NARROW_LOADS = 24, 36

Table = dict[str, np.ndarray]


class Stream(NamedTuple):
    """An operand or its scales. `side` is 0 for A and 1 for B."""

    field: str
    tensor: Tensor
    side: int
    bits: float  # for each element along k

    @property
    def is_scale(self) -> bool:
        return self.bits < 1


class Designer:
    """Makes tables of designs.

    The columns are m, n, k, waves_m, waves_n, k_waves, stages, prefetch, lds_prefetch, scale_tiles,
    each stream's field (true if it passes through LDS), and those of `_with_resources`.
    """

    def __init__(self, command: Command, target: Target, given: Mapping[str, Any]) -> None:
        assert command.product
        self.command, self.target, self.given = command, target, given
        self.streams = tuple(
            Stream(f"load_{prefix}{'ab'[side]}", tensor, side, tensor.dtype.bits / block)
            for side, operand in enumerate((command.product.a, command.product.b))
            for prefix, tensor, block in (
                ("", operand.tensor, 1),
                ("scale_", operand.scale, SCALE_BLOCK),
            )
            if isinstance(tensor, Tensor)
        )
        self.lds_paths = {stream.field: _lds_path(stream, target, given) for stream in self.streams}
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
                keep &= t["mn"[stream.side]] % stream.tensor.blocking.rows == 0
        t = where(t, keep) if keep.any() else t
        area, ones = t["m"] * t["n"], np.ones(len(t["m"]))
        ideal: dict[str, Any] = {
            "k": 1024 // self.bits * np.where(area <= 1024, 4, 1),
            "waves": 4,
            "k_waves": 1,
            "stages": 2,
            "prefetch": 2,
        }
        ideal |= {
            "lds_prefetch": 1,
            "in_flight": 3,
            "lds_traffic": 0,
            "accesses": 8 + (t["m"] + t["n"]) / 8,
        }
        ideal |= {
            "results": area / (4 * target.wave_size),
            "resident": 1 + (area <= 2**14),
            "can_overlap": 1,
            "scale_tiles": 1,
        }
        for stream in self.streams:
            ideal[f"{stream.field}_batch"] = 1 + 3 * stream.is_scale * (area > 2**14)
        return t | {name: value * ones for name, value in ideal.items()}

    def designs(self, tiles: Table) -> Table:
        """Those for some tiles that fit. If none does, it is the nearest, or none at all."""
        for self.instruction in self._offered:  # noqa: B020
            table = _shapes(self, {axis: tiles[axis] for axis in "mn"})
            if len(table["m"]):
                break
        table = _with_resources(self, table)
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


def _lds_path(stream: Stream, target: Target, given: Mapping[str, Any]) -> str:
    tensor = stream.tensor
    padded = tensor.unit != "k" and tensor.dtype.bits == 6
    whole = tensor.blocking or tensor.align == 16
    direct = 16 in target.direct_load_bytes and whole and not padded and not stream.is_scale
    return given.get(stream.field, "direct" if direct else "lds")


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
    streams, instruction, target, given = (
        designer.streams,
        designer.instruction,
        designer.target,
        designer.given,
    )
    tile, edge, bits = given.get("tile"), instruction.edge, designer.bits
    t = _crossed(t, ("waves_m", "waves_n", "k_waves"), _wave_grids(target, given))
    lanes = t["waves_m"] * t["waves_n"] * target.wave_size
    keep = t["m"] * t["n"] * instruction.accumulator.bits <= 32 * MAX_LANE_RESULTS * lanes
    keep &= lanes * t["k_waves"] <= MAX_THREADS
    step = instruction.k
    for stream in streams:
        extent, waves = t["mn"[stream.side]], t[f"waves_{'mn'[stream.side]}"]
        keep &= extent % (waves * edge) == 0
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


def _scale_batch(stream: Stream, path: str, t: Table, given: Mapping[str, Any]) -> Any:
    """K tiles of a stream to fetch at once: a count that needs little more unrolling."""
    tensor = stream.tensor
    plain = stream.is_scale and tensor.unit == "k" and not tensor.blocking
    if not plain or path != "lds" or given.get("ping_pong"):
        return 1
    short = (t["k"] % 128 == 0) & (t["k"] <= 256) & (t["prefetch"] > 0)
    return np.where(short, given.get("scale_tiles", 4 - (t["stages"] == 3)), 1)


def _with_resources(designer: Designer, t: Table) -> Table:
    """Adds `waves`, `results` (a lane's accumulators), `registers`, `resident` (workgroups on a
    CU), and for one K tile: `in_flight`, `lds_traffic` in bytes and a wave's `accesses`."""
    command, target, given = designer.command, designer.target, designer.given
    instruction, lanes = designer.instruction, target.wave_size
    waves = t["waves"] = t["waves_m"] * t["waves_n"] * t["k_waves"]
    threads, depth = waves * lanes, t["k"] / t["k_waves"]
    result_bytes = t["m"] * t["n"] * (instruction.accumulator.bits / 8)
    t["results"] = result_bytes * t["k_waves"] / (4 * threads)
    copies = lanes // instruction.edge if instruction.k_groups else 1
    k_steps = depth / instruction.k
    lane_bytes = instruction.k * instruction.edge * copies * instruction.a.bits / (8 * lanes)
    reads = np.maximum(k_steps * min(lane_bytes / 16, 1), 1)
    ring = np.where((reads % 2 == 0) | (t["stages"] % 2 == 0), 2, np.maximum(reads, 2))
    ring = np.maximum(ring, np.minimum(2 * t["lds_prefetch"], 2 * reads))
    zeros = np.zeros(len(waves))
    t["scale_tiles"] = zeros + 1
    carried, fragments, lds, narrow = (zeros.copy() for _ in range(4))
    t["lds_traffic"], t["accesses"], t["in_flight"] = zeros.copy(), zeros.copy(), zeros + 16
    for stream in designer.streams:
        axis, tensor, path = "mn"[stream.side], stream.tensor, designer.lds_paths[stream.field]
        jam, across = t[axis] / (t[f"waves_{axis}"] * instruction.edge), tensor.unit != "k"
        size = t[axis] * t["k"] * (stream.bits / 8)
        if stream.is_scale:
            words = jam * (k_steps if across else np.ceil(k_steps / 4))
            words = (
                np.ceil(jam / 2) * np.ceil(k_steps / 2) * (2 - (jam % 2 == 0))
                if tensor.blocking
                else words
            )
            pieces = words
        else:
            words = jam * depth * instruction.edge * copies * stream.bits / (32 * lanes)
            words = words * (
                1 + across * (jam % 4 > 0) * (1 + (stream.bits == 8) * 2) * (stream.bits in (8, 16))
            )
            pieces = words / (1 if across else 4)
        batch = _scale_batch(stream, path, t, given)
        shared = t[f"waves_{'nm'[stream.side]}"] > 1
        in_lds = shared & (not (stream.is_scale and tensor.blocking)) | (
            across and not stream.is_scale
        )
        if stream.is_scale:  # few of them are not worth a buffer and its waits
            in_lds &= (t["m"] * t["n"] > 2**14) & ((t["stages"] <= 2) | (batch > 1))
        if stream.field in given:
            in_lds = np.full(len(waves), path != "registers")
        t[stream.field] = in_lds
        t[f"{stream.field}_batch"] = batch = np.where(in_lds, batch, 1)
        t["scale_tiles"] = np.maximum(t["scale_tiles"], batch)

        chunk = (
            4
            if path == "direct" and 16 not in target.direct_load_bytes
            else np.clip(2 ** np.floor(np.log2(np.maximum(size / threads, 1))), 4, 16)
        )
        padded = across and stream.bits == 6
        chunks = np.ceil(size / ((12 if padded else chunk) * threads))
        buffer = chunks * threads * (16 if padded else chunk)
        staging = (path == "lds") * buffer / (4 * threads) * np.maximum(t["prefetch"], batch)
        halved = (reads == 1) & (jam % 2 == 0) & (axis != command.fast_axis)
        held = words * (2 if stream.is_scale else ring / reads / (1 + halved))
        if stream.bits == 6:  # one access brings parts of two instructions' operands
            held = held * np.minimum(k_steps, 2)
        transposes = across and stream.bits in target.transposing_read_bits
        addresses = (jam + 4 if transposes else reads) * (1 + (target.lds_bytes > 2**16))
        tiles = np.maximum(t["prefetch"], 2 * (t["prefetch"] > 0)).clip(1)
        offsets = (
            np.minimum(np.where(in_lds, chunks, k_steps * 2 if across else jam), _KEPT_OFFSETS) + 2
        )
        carried += offsets + np.where(in_lds, staging, words * tiles)
        unpacking = across * (not stream.is_scale) * (words / k_steps + 4)
        if stream.bits >= 16:  # whole words are swapped a pair at a time
            unpacking = np.minimum(unpacking, 12)
        fragments += in_lds * (held + addresses) + unpacking
        narrow += np.minimum(_NARROW_LOADS, 4 * words) * (tensor.align < 4 and not tensor.blocking)
        lds += in_lds * t["stages"] * np.ceil(buffer / 256) * 256
        t["lds_traffic"] += in_lds * (size + words * 4 * threads)
        t["accesses"] += pieces + in_lds * 2 * chunks + 4 + across * words
        waiting = np.where(
            in_lds, t["stages"] - 1 if path == "direct" else t["prefetch"], tiles - 1
        )
        t["in_flight"] = np.minimum(t["in_flight"], np.maximum(waiting, 0.5))
    t["lds"] = np.maximum(lds, result_bytes * (t["k_waves"] - 1))

    budget = target.simd_registers // np.ceil(waves / 4) // 8 * 8
    loads = sum(node.op == "load" for node in command.nodes)
    ending = np.minimum(budget // 6, 64) * min(loads, 2) + min(8 * len(command.nodes), 72) + 16
    ending = np.minimum(ending, 8 * t["results"] + 24)
    others = SPARE_REGISTERS + np.maximum(carried + np.maximum(fragments, narrow), ending)
    apart = (target.accumulators == "separate") | (
        (target.accumulators == "unified") & (budget > VGPRS)
    )
    t["registers"] = (
        np.maximum(others, t["results"])
        if target.accumulators == "separate"
        else others + t["results"]
    )
    room = (
        np.where(apart, np.minimum(VGPRS, budget), np.minimum(VGPRS, budget) - t["results"])
        - SPARE_REGISTERS
    )
    fits = others - SPARE_REGISTERS <= room
    t["can_overlap"] = (carried + narrow + ending <= room) & (t["k_waves"] == 1)
    t["resident"] = fits * np.minimum(
        budget // t["registers"], target.lds_bytes // np.maximum(t["lds"], 1)
    )
    return t
