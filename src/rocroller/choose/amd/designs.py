"""The tiles, grids of waves and pipelines that the chooser tries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rocroller.amd.fit import (
    LEAST_DEQUANTISED,
    MAX_THREADS,
    lane_groups,
    most_lane_results,
    takes_whole_blocks,
)
from rocroller.choose.amd.columns import Column, Columns
from rocroller.choose.amd.orders import tile_depth
from rocroller.choose.amd.request import LINE_BYTES, MOST_VECTOR_PRODUCTS, Request
from rocroller.target import MatrixInstruction
from rocroller.target.record import WORKGROUP_SIMDS

EXTENTS = (*range(16, 257, 16), 288, 320, 352, 384, 448, 512)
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
ROW_BYTES = (64, 128, 256, 512, 1024)  # of an operand's row in one K tile
_VECTOR_ROW_BYTES = (16, 32)  # and these, since vector units take far more code for each
# LDS buffers, K tiles in registers, and early reads from LDS.
PIPELINES = ((4, 4, 1), (3, 3, 1), (2, 2, 1), (2, 1, 1), (1, 1, 1), (1, 0, 0))
# A wave that scales its sums and quantises long blocks has no registers for early reads.
_LEAN_PIPELINE = (2, 1, 0)
# With shallow K tiles and no split, only these keep enough loads in flight for few rows.
_DEEP_PIPELINES = ((12, 12, 1), (2, 12, 1), (8, 8, 1), (2, 8, 1))

_GRIDS_OF_FOUR = ((2, 2), (1, 4), (4, 1))
_TINY_TILE = 2**10  # results, which one wave can make alone
_MOST_PARTIAL_SUMS = 2**15  # of all waves along k, which share K only where the tile is small
_LEAST_WEIGHT_ROWS = 32
_MOST_K_TILE_BYTES = 96 * 1024


@dataclass(frozen=True, eq=False, repr=False)
class Tiles(Columns):
    """The block of the output that a workgroup makes."""

    m: Column
    n: Column

    def extent(self, axis: str) -> Column:
        return getattr(self, axis)

    @property
    def area(self) -> Column:
        return self.m * self.n


@dataclass(frozen=True, eq=False, repr=False)
class Divisions(Tiles):
    """A tile, its grid of waves, and the depth of one K tile."""

    waves_m: Column
    waves_n: Column
    k_waves: Column
    k: Column

    def waves_along(self, axis: str) -> Column:
        return self.waves_m if axis == "m" else self.waves_n

    def sharing(self, axis: str) -> Column:
        """The waves that need each element of the operand along an axis."""
        return self.waves_n if axis == "m" else self.waves_m

    def is_pairs(self, axis: str) -> Column:
        """Whether two waves share that operand, and the other has more reason to be in LDS."""
        other = self.waves_along(axis)
        return (self.sharing(axis) == 2) & ((other > 2) | (other == 2) & (axis == "n"))

    @property
    def waves(self) -> Column:
        return self.waves_m * self.waves_n * self.k_waves

    @property
    def waves_per_simd(self) -> Column:
        return np.ceil(self.waves / WORKGROUP_SIMDS)


@dataclass(frozen=True, eq=False, repr=False)
class Designs(Divisions):
    """A shape and its pipeline, under the names that a Solution gives them."""

    stages: Column
    prefetch: Column
    lds_prefetch: Column
    pair_skips_lds: Column  # 1 if an operand that two waves share is loaded by both
    instruction: MatrixInstruction

    def repeats(self, axis: str) -> Column:
        """A wave's matrix instructions along m or n."""
        return self.extent(axis) / (self.waves_along(axis) * self.instruction.size)


def every_tile(request: Request) -> Tiles:
    """Those that a wave on each SIMD can share and hold, and that take whole shuffled blocks."""
    tile = request.fixed.get("tile")
    tiles = Tiles(*(_crossed(tile[:1], tile[1:2]) if tile else _crossed(EXTENTS, EXTENTS)))
    words = tiles.area * request.instructions[0].accumulator.bits // 32
    if request.types.scaled_depth:  # vector instructions add to them, and do not reach AGPRs
        words = words * 2
    keep = words <= most_lane_results(request.target) * WORKGROUP_SIMDS * request.target.wave_size
    divides = [(tiles.m % (16 * m) == 0) & (tiles.n % (16 * n) == 0) for m, n in _GRIDS_OF_FOUR]
    keep &= np.any(divides, axis=0) | (tiles.area <= _MOST_PARTIAL_SUMS // 4)  # or along k
    keep &= tiles.n % request.command.longest_block == 0
    for operand in request.operands:
        own = tiles.extent(operand.axis) / request.parts_along(operand.axis)  # of each product
        keep &= (own % 16 == 0) & takes_whole_blocks(own, 1, operand.block[0], is_rows=False)
        enough = request.sizes[operand.axis] >= _LEAST_WEIGHT_ROWS * request.target.compute_units
        if operand.dequantising and enough:  # with fewer rows, the activations take the most time
            keep &= tiles.extent(operand.axis) >= _LEAST_WEIGHT_ROWS
        if operand.tensor.blocking:
            keep &= tiles.extent(operand.axis) % operand.tensor.blocking.rows == 0
    return tiles.take(keep) if keep.any() else tiles


def ideal_designs(request: Request, tiles: Tiles) -> Designs:
    """One typical design for each tile: enough to tell which tiles are worth real ones."""
    one, two = (np.full_like(tiles.m, count) for count in (1, 2))
    row_bytes = np.where(tiles.area <= _TINY_TILE, 512, 128)
    depth = 8 * row_bytes // request.widest_bits
    for operand in request.operands:
        if operand.dequantising:  # its narrow rows too should take whole cache lines
            depth = np.maximum(depth, 8 * LINE_BYTES // operand.bits)
    if request.has_fixed_order:
        depth = tile_depth(request) * one
    return Designs(
        tiles.m,
        tiles.n,
        waves_m=two,
        waves_n=two,
        k_waves=one,
        k=np.minimum(depth, request.sizes["k"]),
        stages=two,
        prefetch=two,
        lds_prefetch=one,
        pair_skips_lds=0 * one,
        instruction=request.instructions[0],
    )


def designs_for(request: Request, tiles: Tiles) -> Designs:
    """Each tile with each grid of waves that divides it, at each depth, with each pipeline."""
    shapes = Divisions(*_crossed(_rows(tiles), _wave_grids(request), _depths(request)))
    if "tile" not in request.fixed:
        shapes = shapes.take(_is_promising(request, shapes))
    instruction, shapes = _with_instruction(request, shapes)
    fields: list[Any] = [*_crossed(_rows(shapes), _pipelines(request), (0, 1)), instruction]
    designs = Designs(*fields)
    may_skip = [designs.is_pairs(x.axis) for x in request.operands if request.may_skip_lds(x)]
    designs = designs.take(np.any([designs.pair_skips_lds == 0, *may_skip], axis=0))
    return _in_instruction_cache(request, designs) if instruction.is_vector else designs


def _in_instruction_cache(request: Request, designs: Designs) -> Designs:
    """Those whose unrolled loop fits it, or else the shortest."""
    unroll = np.lcm(designs.stages, np.maximum(designs.prefetch, 1))
    for operand in filter(request.may_skip_lds, request.operands):  # two sets of fragments
        skips = (designs.sharing(operand.axis) == 1) | (designs.pair_skips_lds > 0)
        unroll = np.where(skips & (designs.prefetch == 1), np.lcm(unroll, 2), unroll)
    threads = designs.waves * request.target.wave_size
    products = unroll * designs.area * designs.k / (threads * designs.instruction.k)
    return designs.take(products <= max(MOST_VECTOR_PRODUCTS, products.min(initial=np.inf)))


def _rows(record: Tiles) -> np.ndarray:
    return np.column_stack(list(vars(record).values()))


def _crossed(*lists: Sequence[Any] | np.ndarray) -> list[Column]:
    """The columns of every way to take a row from each list. A row is a number, or several."""
    tables = [np.atleast_2d(np.array(rows, np.int64).T) for rows in lists]
    picks = np.indices([table.shape[1] for table in tables]).reshape(len(tables), -1)
    return [
        column.take(rows) for table, rows in zip(tables, picks, strict=True) for column in table
    ]


def _wave_grids(request: Request) -> list[tuple[int, ...]]:
    fixed = request.fixed
    k_waves = fixed.get("k_waves", 1)
    if "waves" in fixed:
        return [(*fixed["waves"], k_waves)]
    if fixed.get("workgroup_size"):
        count = max(math.prod(fixed["workgroup_size"]) // (request.target.wave_size * k_waves), 1)
        return [(rows, count // rows, k_waves) for rows in range(1, count + 1) if count % rows == 0]
    grids: list[tuple[int, ...]] = list(WAVES)
    if "k_waves" in fixed or request.must_overlap:
        grids = list(dict.fromkeys((m, n, k_waves) for m, n, _ in WAVES))
    return [grid for grid in grids if math.prod(grid) == 8 or not fixed.get("ping_pong")] or grids


def _depths(request: Request) -> list[int]:
    if tile := request.fixed.get("tile"):
        return [tile[2]]
    if request.has_fixed_order:
        return [tile_depth(request)]
    widths = [request.widest_bits]
    if request.dequantises:  # the weights' rows count too, though they are narrower
        widths += [each.bits for each in request.operands if each.dequantising]
    sizes = (*_VECTOR_ROW_BYTES, *ROW_BYTES) if request.instructions[0].is_vector else ROW_BYTES
    depths = [2 ** math.floor(math.log2(8 * size / bits)) for bits in widths for size in sizes]
    odd_blocks = {each.block[1] for each in request.operands if each.block[1].bit_count() > 1}
    for block in odd_blocks:
        depths += [block, 2 * block, math.gcd(block, max(depths))]
    return list(dict.fromkeys(depths))


def _pipelines(request: Request) -> list[tuple[int, int, int]]:
    fixed, ping_pong = request.fixed, request.fixed.get("ping_pong")
    is_crowded = request.types.scaled_depth and request.command.longest_block > 1
    offered = (*PIPELINES, _LEAN_PIPELINE) if is_crowded else PIPELINES
    deep = _DEEP_PIPELINES if request.has_fixed_order else ()
    pipelines = dict.fromkeys(
        (
            fixed.get("stages", stages),
            fixed.get("prefetch", prefetch),
            fixed.get("lds_prefetch", 0 if ping_pong else lds_prefetch),
        )
        for stages, prefetch, lds_prefetch in (*deep, *offered)
    )
    double_buffered = [pipeline for pipeline in pipelines if pipeline[0] > 1]
    return double_buffered if ping_pong and double_buffered else list(pipelines)


def _is_promising(request: Request, shapes: Divisions) -> Column:
    area, data = shapes.area, [each for each in request.operands if not each.is_scale]
    bits = [each.bits if request.dequantises else request.widest_bits for each in data]
    return (
        ((shapes.k_waves == 1) | (area * shapes.k_waves <= _MOST_PARTIAL_SUMS))
        & ((shapes.waves > 1) | (area <= _TINY_TILE))
        & ((shapes.m * bits[0] + shapes.n * bits[1]) * shapes.k <= 8 * _MOST_K_TILE_BYTES)
    )


def _with_instruction(request: Request, shapes: Divisions) -> tuple[MatrixInstruction, Divisions]:
    """The fastest instruction that suits any of the shapes, and those that it suits."""
    for instruction in request.instructions:
        if (suits := _suits(request, shapes, instruction)).any():
            return instruction, shapes.take(suits)
    return request.instructions[0], shapes.take(np.arange(0))


def _stored_together(request: Request, instruction: MatrixInstruction) -> int:
    """What a wave's n is a multiple of, if it has whole blocks, and each lane whole bytes."""
    group = max((tensor.dtype.group for tensor in request.command.encoded), default=1)
    return max(request.command.longest_block, instruction.size * group // instruction.row_run)


def _suits(request: Request, shapes: Divisions, instruction: MatrixInstruction) -> Column:
    """Whether each wave gets whole instructions and shuffled blocks, and can hold its results."""
    lanes = shapes.waves_m * shapes.waves_n * request.target.wave_size
    keep = (
        shapes.area * instruction.accumulator.bits <= 32 * most_lane_results(request.target) * lanes
    )
    keep &= lanes * shapes.k_waves <= MAX_THREADS
    keep &= shapes.n % (shapes.waves_n * _stored_together(request, instruction)) == 0
    k_step = instruction.k
    for operand in request.operands:
        extent = shapes.extent(operand.axis) / request.parts_along(operand.axis)
        waves = shapes.waves_along(operand.axis)
        keep &= extent % (waves * instruction.size) == 0
        if blocking := operand.tensor.blocking:
            wave_rows = np.maximum(extent // waves, 1)
            keep &= extent % blocking.rows == 0
            keep &= (wave_rows % blocking.rows == 0) | (blocking.rows % wave_rows == 0)
            k_step = math.lcm(k_step, blocking.k * operand.block[1])
        if operand.dequantising:
            k_step = math.lcm(k_step, LEAST_DEQUANTISED * lane_groups(instruction, request.target))
        if operand.is_scale:
            keep &= takes_whole_blocks(extent, waves, operand.block[0], is_rows=True)
            keep &= takes_whole_blocks(shapes.k, shapes.k_waves, operand.block[1], is_rows=False)
    return keep & (shapes.k % (k_step * shapes.k_waves) == 0)
