"""Solutions for attention on AMD's chips, by rule. The planner says which of them fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from rocroller.amd.asm.isa import FILE_REGISTERS
from rocroller.amd.chain.plan import ChainPlan, plan_chain
from rocroller.amd.chain.results import regrouping_bytes
from rocroller.choose.fitting import first_that_fit
from rocroller.command import Attention
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.kernels import program_for
from rocroller.layout import largest_power_of_two, power_of_two_from
from rocroller.program.chains import LEAST_SHARE, chain_of
from rocroller.solution import Solution
from rocroller.target import Target

_MOST_CANDIDATES = 6
_SPARE_REGISTERS = 40  # for addresses and arithmetic
_LEAST_ROWS = 16
_MOST_SPLITS = 128
_LARGE_MERGE_CYCLES = (
    10_000  # of a wave's products, that take as long as to merge tiles of 256 rows
)
_ONE_PAIR_EACH = 2**20  # workgroups, so that hardware deals out the pairs of a persistent kernel


class _Shape(NamedTuple):
    """`queries` and `keys` are those of a usual sequence, and `group` the heads that share keys."""

    key_heads: int  # of all sequences
    group: int
    queries: int
    keys: int


def candidates(command: Attention, target: Target, sizes: Mapping[str, int]) -> list[Solution]:
    """The best first. Later ones need fewer registers."""
    batch, kv = max(sizes["b"], 1), max(sizes["kv"], 1)
    queries = max(ceil_div(sizes["i"], batch) if command.pages else sizes["i"], 1)
    shape = _Shape(batch * kv, max(sizes["h"] // kv, 1), queries, max(sizes["j"], 1))

    def complete(design: Solution) -> Solution:
        plan = _plan(command, design, target)
        if plan.tile_registers + _SPARE_REGISTERS > _registers(plan):
            raise Error(f"heads of {command.depths} leave {target.name} too few registers")
        solution = _scheduled(plan, command, shape)
        plan_chain(plan.geometry.chain, solution, target)
        return solution

    designs = dict.fromkeys(_designs(command, target, shape))
    found = first_that_fit(designs, complete, len(designs))
    return [*found[: _MOST_CANDIDATES - 1], *found[_MOST_CANDIDATES - 1 :][-1:]]


def _plan(command: Attention, solution: Solution, target: Target) -> ChainPlan:
    chain = chain_of(program_for(command, solution.tile))
    assert chain
    return plan_chain(chain, solution, target)


def _registers(plan: ChainPlan) -> int:
    return min(plan.geometry.target.register_budget(plan.threads), FILE_REGISTERS)


def _designs(command: Attention, target: Target, shape: _Shape) -> Iterator[Solution]:
    is_cdna = target.wave_size == 64
    wave_rows = 32 if is_cdna else 16
    rows = power_of_two_from(shape.queries * power_of_two_from(shape.group))

    def design(rows: int, keys: int, waves: tuple[int, int], **more: object) -> Solution:
        heads = min(power_of_two_from(shape.group), rows)
        if shape.queries * heads > rows:
            heads = largest_power_of_two(shape.group, rows // _LEAST_ROWS)
        fields = {"tile": (rows // heads, keys, heads), "waves": waves, "lds_prefetch": 3}
        return Solution.from_dict(fields | more)

    if rows >= 8 * wave_rows and target.accumulators == "unified":
        for keys in (128, 64, 32):
            for path in ("direct", "lds"):
                more = {"load_a": path, "load_b": path, "stages": 2, "ping_pong": True}
                more |= {"lds_prefetch": 6 if keys == 128 else 4}
                yield design(8 * wave_rows, keys, (8, 1), **more)
    if rows > 2 * _LEAST_ROWS:
        for waves in (8, 4, 2):
            if waves * wave_rows <= rows and (waves < 8 or not is_cdna):
                yield from (design(waves * wave_rows, keys, (waves, 1)) for keys in (64, 32))
        yield design(4 * _LEAST_ROWS, 32, (4, 1))
        yield design(4 * _LEAST_ROWS, 32, (4, 2), lds_prefetch=1)
    columns = largest_power_of_two(0, min(ceil_div(command.depths[1], 32), 4))
    for keys in (64, 32):
        yield design(min(max(rows, _LEAST_ROWS), 2 * _LEAST_ROWS), keys, (1, columns))
    yield design(_LEAST_ROWS, 32 if is_cdna else 16, (1, 8), lds_prefetch=0)


def _scheduled(plan: ChainPlan, command: Attention, shape: _Shape) -> Solution:
    solution, target = plan.solution, plan.geometry.target
    queries, _, heads = solution.tile
    tiles, blocks = ceil_div(shape.group, heads), ceil_div(shape.queries, queries)
    items = shape.key_heads * tiles * blocks
    if tiles * blocks > 1:
        solution = replace(solution, xcds=target.xcds if target.xcds > 1 else 0, group_size=tiles)
    if (splits := _splits(plan, items, min(shape.keys, command.window or shape.keys))) > 1:
        return replace(solution, split_k=splits)
    is_triangle = command.causal and not command.pages and not command.window and blocks > 1
    if is_triangle and items > target.compute_units:
        solution = replace(solution, persistent=True, workgroups=_ONE_PAIR_EACH)
        items = shape.key_heads * tiles * ceil_div(blocks, 2)
    # Only with memory's bandwidth to spare does the number of lines set the time of the stores.
    has_spare = solution.ping_pong and items < target.compute_units
    fits = plan.lds_bytes + regrouping_bytes(plan.geometry) <= target.lds_bytes
    return replace(solution, store_lds=has_spare and fits)


def _splits(plan: ChainPlan, items: int, keys: int) -> int:
    geometry = plan.geometry
    splits = min(geometry.target.compute_units // items, keys // LEAST_SHARE, _MOST_SPLITS)
    if splits < 2 or not plan.solution.ping_pong:
        return splits
    products = (len(plan.keys.fragments) + len(plan.values.fragments)) * geometry.run
    cycles = products // geometry.lane_k * geometry.instruction.cycles
    saved = (keys - keys // splits) // plan.keys.positions * cycles
    return splits if saved >= _LARGE_MERGE_CYCLES else 1
