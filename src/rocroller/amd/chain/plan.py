"""All that is settled for a chain before there is any code. A Solution that misfits is refused."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rocroller.amd.chain.geometry import ChainGeometry
from rocroller.amd.chain.results import can_regroup, regrouping_bytes
from rocroller.amd.chain.tiles import LEAST_PAGE, StreamTile
from rocroller.amd.fit import MAX_THREADS, candidates, most_lane_results
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.wave import LDS_OFFSET_LIMIT
from rocroller.command.product import ProductTypes
from rocroller.dtypes import FP8_TYPES, bf16, f16, f32
from rocroller.errors import Error, UnsupportedError
from rocroller.program.chains import Chain
from rocroller.solution import Solution
from rocroller.target import MatrixInstruction, Target, check_fp8_encoding

_FIELDS = {"tile", "waves", "instruction", "load_a", "load_b", "stages", "lds_prefetch"}
_FIELDS |= {"ping_pong", "scheduler", "group_axis", "group_size", "xcds", "split_k"}
_FIELDS |= {"persistent", "workgroups", "nontemporal_a", "nontemporal_b", "store_lds"}
_FIELDS |= {"fixed_order"}


@dataclass(frozen=True)
class ChainPlan:
    """The Solution's A is the first dot's stream, and its B the second's."""

    solution: Solution
    geometry: ChainGeometry
    keys: StreamTile
    values: StreamTile

    @property
    def threads(self) -> int:
        return self.geometry.waves * self.geometry.target.wave_size

    @property
    def stream_bytes(self) -> int:
        return self.solution.stages * (self.keys.size + self.values.size)

    @property
    def lds_bytes(self) -> int:
        regrouping = regrouping_bytes(self.geometry) if self.solution.store_lds else 0
        return self.stream_bytes + regrouping

    @property
    def tile_registers(self) -> int:
        """Those that a lane gives to tiles at once. Addresses and arithmetic take more."""
        geometry, chain = self.geometry, self.geometry.chain
        held, sums, scores = (
            geometry.row_tiles * geometry.layout.held([span.axis])
            for span in (chain.keys.across, chain.values.across, chain.loop.span)
        )
        staged = sum(
            tile.stream.tensor.dtype.bytes_for(tile.positions * tile.columns) // self.threads
            for tile in (self.keys, self.values)
            if not tile.is_direct
        )
        fragments = (self.solution.lds_prefetch + 1) * geometry.run
        return sums + scores + (held + fragments) // 2 + staged // 4


def plan_chain(chain: Chain, solution: Solution, target: Target) -> ChainPlan:
    _check_types(chain, target)
    _check_fields(solution, target)
    geometry = ChainGeometry(chain, target, _instruction(chain, solution, target), *solution.waves)
    _check_tile(geometry)
    keys = StreamTile(geometry, chain.keys, False, solution.load_a == "direct")
    values = StreamTile(geometry, chain.values, True, solution.load_b == "direct")
    for tile in (keys, values):
        _check_stream(tile)
    if solution.store_lds and not any(can_regroup(geometry, x) for x in chain.stores):
        raise Error("store_lds needs wide results of 16 bits, and one wave across; leave it out")
    plan = ChainPlan(solution, geometry, keys, values)
    if plan.lds_bytes > target.lds_bytes:
        raise Error(
            f"the tile needs {plan.lds_bytes} bytes of LDS, and {target.name} has "
            f"{target.lds_bytes}; use fewer keys in a tile, or fewer stages"
        )
    return plan


def _check_types(chain: Chain, target: Target) -> None:
    if chain.dtype not in (f16, bf16):
        raise UnsupportedError(f"chained dots take f16 or bf16, not {chain.dtype}; convert it")
    streamed = {chain.keys.tensor, chain.values.tensor}
    for tensor in chain.program.tensors:
        if tensor not in streamed:
            check_fp8_encoding(target, tensor.name, tensor.dtype)
        elif tensor.dtype not in (chain.dtype, *FP8_TYPES):
            raise UnsupportedError(f"{tensor.name} must be {chain.dtype} or FP8; convert it")


def _check_fields(solution: Solution, target: Target) -> None:
    if unused := [name for name in solution.changed() if name not in _FIELDS]:
        raise Error(f"{unused[0]} has no use in chained dots on {target.name}; leave it out")
    paths, waves = (solution.load_a, solution.load_b), math.prod(solution.waves)
    if waves.bit_count() != 1 or waves * target.wave_size > MAX_THREADS:
        raise Error(f"chained dots take a power of two of waves, with up to {MAX_THREADS} threads")
    if "registers" in paths:
        raise Error('chained dots stream through LDS; use the load path "lds" or "direct"')
    if "tensor" in paths:
        raise Error('chained dots make no tensor loads; use the load path "lds"')
    if solution.stages > 2:
        raise Error("chained dots keep one or two tiles in LDS; use stages=1 or 2")
    if solution.ping_pong and (waves != 8 or solution.stages != 2):
        raise Error("ping-pong needs 8 waves and 2 LDS buffers; use those")
    if "direct" in paths and not solution.ping_pong:
        raise Error('chained dots load straight to LDS only in ping-pong; use the load path "lds"')
    if solution.workgroups and not solution.persistent:
        raise Error("workgroups is for a persistent kernel; leave it out")


def _instruction(chain: Chain, solution: Solution, target: Target) -> MatrixInstruction:
    """By default the widest of the fastest that the rows fill, as it needs half the LDS reads."""
    offered = candidates(ProductTypes(chain.dtype, chain.dtype, f32, is_scaled=False), target)
    if solution.instruction is None:
        rows = math.prod(span.extent for span in chain.rows) // solution.waves[0]
        filled = (each for each in offered[:2] if rows % each.size == 0)
        return max(filled, key=lambda each: each.size, default=offered[0])
    for instruction in offered:
        if instruction.shape == solution.instruction:
            return instruction
    shapes = " or ".join(dict.fromkeys(str(each.shape) for each in offered))
    raise Error(f"{target.name} has no {solution.instruction} matrix instruction; use {shapes}")


def _check_tile(geometry: ChainGeometry) -> None:
    chain, least = geometry.chain, max(geometry.least_trip, 2 * geometry.waves)
    trip, axes = chain.loop.span, " and ".join(span.axis for span in chain.rows)
    if trip.extent < least or trip.extent.bit_count() != 1:
        raise Error(f"the tile's {trip.axis} must be a power of two, and {least} or more")
    if geometry.rows % geometry.least_rows:
        raise Error(
            f"the tile's {axes} make {geometry.rows} rows; with these waves use a multiple of "
            f"{geometry.least_rows}"
        )
    try:
        layout = geometry.layout
    except ValueError:
        raise Error(f"the tile's {axes} cut across its waves; use powers of two") from None
    results = geometry.row_tiles * layout.held([trip.axis]), layout.held([chain.values.across.axis])
    most = most_lane_results(geometry.target)
    if (words := results[0] + geometry.row_tiles * results[1]) > most:
        raise Error(
            f"the tile needs {words} registers for its sums, over the limit of "
            f"{most}; use more waves or a smaller tile"
        )


def _check_stream(tile: StreamTile) -> None:
    target, (window, across, paging) = tile.geometry.target, tile.stream
    tensor, dtype = window.tensor, tile.geometry.chain.dtype
    if across.start != 0 or not isinstance(across.limit, int) or across.limit % 8:
        raise UnsupportedError(f"chained dots need {across.axis} whole, and a multiple of 8")
    if paging and tile.straddles and paging.slots < tile.slab:
        raise UnsupportedError(
            f"{tensor.name} has pages of {paging.slots}; use {LEAST_PAGE} or more"
        )
    if tile.is_direct:
        if ACCESS_BYTES not in target.direct_load_bytes:
            raise UnsupportedError(
                f'{target.name} has no wide buffer loads that write LDS; use the load path "lds"'
            )
        if (
            tensor.dtype is not dtype
            or tensor.align < 4
            or not tile.is_contiguous
            or tile.straddles
        ):
            raise Error(
                f"to go straight to LDS, {tensor.name} needs aligned rows of {dtype}, in any pages "
                'by multiples of 16; use the load path "lds"'
            )
    if not tile.pieces:
        raise Error(f"a wave has too little of {tensor.name} to load; use more keys in a tile")
    if tile.size > LDS_OFFSET_LIMIT:
        raise Error(f"a tile of {tensor.name} is over {LDS_OFFSET_LIMIT} bytes; use fewer keys")
