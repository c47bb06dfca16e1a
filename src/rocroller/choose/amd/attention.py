"""Solutions for attention on AMD's chips, by rule. The planner says which of them fit."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rocroller.amd.asm.isa import FILE_REGISTERS
from rocroller.amd.chain.plan import ChainPlan, plan_chain
from rocroller.choose.amd.orders import most_keys
from rocroller.choose.fitting import first_that_fit
from rocroller.choose.order import FREE, Order
from rocroller.command import Attention
from rocroller.command.node import in_order
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.kernels import program_for
from rocroller.layout import largest_power_of_two, power_of_two_from
from rocroller.program.chains import LEAST_SHARE, chain_of
from rocroller.solution import Solution
from rocroller.target import Target

_MOST_CANDIDATES = 6
_SPARE_REGISTERS = 40  # for addresses and the softmax
_LEAST_ROWS = 16
_MOST_SPLITS = 128
_MOST_ROUNDS = 8  # workgroups for each compute unit, with splits, which bounds the workspace
_LONG_SHARE = 64  # keys for each bit of their type, that are worth two workgroups on a compute unit
_LONGEST_SHARE = 16384  # keys, since one sequence may be far longer than the rest of its batch
_SHORT = 1024  # keys for which smaller tiles fill a chip better than splits do
# In cycles of a wave's products, and rounded from the timing model: what it takes to merge one part
# of 256 rows, and for one to pass through memory.
_MERGE_CYCLES, _TRAFFIC_CYCLES = 2200, 24
_ONE_PAIR_EACH = 2**20  # workgroups, so that hardware deals out the pairs of a persistent kernel


class _Design(NamedTuple):
    rows: int
    keys: int
    waves: tuple[int, int]
    lds_prefetch: int
    path: str = "lds"
    ping_pong: bool = False


# For chips whose SIMDs hold two such waves, and multiply beside their vector arithmetic.
_PING_PONG = (
    _Design(256, 128, (8, 1), 6, "direct", ping_pong=True),
    _Design(256, 128, (8, 1), 3, ping_pong=True),
    _Design(256, 64, (8, 1), 4, ping_pong=True),
)
# With few rows, more waves share the loads, and each takes a part of V's columns.
_PLAIN = (
    _Design(128, 64, (8, 1), 3),
    _Design(128, 32, (8, 1), 3),
    _Design(128, 16, (8, 1), 1),
    _Design(64, 64, (4, 2), 3),
    _Design(64, 32, (4, 2), 1),
    _Design(64, 32, (4, 4), 1),
    _Design(32, 64, (2, 2), 3),
    _Design(32, 32, (2, 2), 3),
    _Design(16, 64, (1, 4), 3),
    _Design(16, 32, (1, 4), 3),
    _Design(16, 32, (1, 8), 0),
    _Design(16, 16, (1, 8), 0),
)


class _Shape(NamedTuple):
    """`queries` and `keys` are those of a usual sequence, and `group` the heads that share keys."""

    key_heads: int  # of all sequences
    group: int
    queries: int
    keys: int


def candidates(
    command: Attention, target: Target, sizes: Mapping[str, int], order: Order = FREE
) -> list[Solution]:
    """The best first. Later ones need fewer registers, and the last the fewest."""
    batch, kv = max(sizes["b"], 1), max(sizes["kv"], 1)
    queries = max(ceil_div(sizes["i"], batch) if command.pages else sizes["i"], 1)
    shape = _Shape(batch * kv, max(sizes["h"] // kv, 1), queries, max(sizes["j"], 1))
    rows = max(power_of_two_from(queries * power_of_two_from(shape.group)), _LEAST_ROWS)
    all_rows = shape.key_heads * shape.group * queries
    is_small = shape.keys <= _SHORT and all_rows <= _PLAIN[0].rows * target.compute_units
    offered = (
        (*_PING_PONG, *_PLAIN) if target.accumulators == "unified" and not is_small else _PLAIN
    )
    keys = most_keys(command, target)
    fitting = (x._replace(keys=min(x.keys, keys)) for x in offered if x.rows <= rows)
    designs = list(dict.fromkeys(_in_order(design, order) for design in fitting))

    def complete(design: _Design, group: int = shape.group) -> Solution:
        solution = _solution(design, shape._replace(group=group))
        solution = replace(solution, instruction=order.fields.get("instruction"))
        if not order.allows_tile(solution):
            raise Error(
                f"for batch invariance, a window over heads of {command.depths} on {target.name} "
                f"needs pages in multiples of {design.keys} slots; use those"
            )
        chain = chain_of(program_for(command, solution.tile))
        assert chain
        plan = plan_chain(chain, solution, target)
        if design.waves != _PLAIN[-1].waves and not _has_registers(plan, command):
            raise Error(f"heads of {command.depths} leave {target.name} too few registers")
        return plan_chain(chain, _scheduled(plan, command, shape, order), target).solution

    best = first_that_fit(designs, complete, _MOST_CANDIDATES - 1)
    if shape.group > 1 and command.looked_up:  # a mask's heads may lie too far apart for one tile
        with suppress(Error):
            best = [*best, *first_that_fit(designs, lambda design: complete(design, 1), 1)]
    return list(dict.fromkeys([*best, *first_that_fit(designs[::-1], complete, 1)]))


def _in_order(design: _Design, order: Order) -> _Design:
    """With the keys of an Order, and enough rows in each wave for its instruction."""
    size = order.fields.get("instruction", (_LEAST_ROWS,))[0]
    rows, (down, across) = max(design.rows, size), design.waves
    waves = min(down, rows // size), across
    return design._replace(rows=rows, keys=order.entry(1, design.keys), waves=waves)


def _solution(design: _Design, shape: _Shape) -> Solution:
    """Rows go to heads before queries, which keeps the edge of a causal mask narrow."""
    heads = min(power_of_two_from(shape.group), design.rows)
    if shape.queries * heads > design.rows:
        heads = largest_power_of_two(shape.group, design.rows)
    return Solution(
        (design.rows // heads, design.keys, heads),
        design.waves,
        load_a=design.path,
        load_b=design.path,
        stages=2 if design.ping_pong else 1,
        lds_prefetch=design.lds_prefetch,
        ping_pong=design.ping_pong,
    )


def _has_registers(plan: ChainPlan, command: Attention) -> bool:
    """A guess, which spares a kernel that is generated only to be refused."""
    geometry = plan.geometry
    scores = geometry.row_tiles * geometry.layout.held([geometry.chain.loop.span.axis])
    # What a function loads for each score is on its way while the scores are alive.
    reads_arrays = any(
        node.op == "gather" for node in in_order(filter(None, (command.mask, command.score)))
    )
    needed = plan.tile_registers + _SPARE_REGISTERS + (scores // 2 if reads_arrays else 0)
    return needed <= min(geometry.target.register_budget(plan.threads), FILE_REGISTERS)


def _scheduled(plan: ChainPlan, command: Attention, shape: _Shape, order: Order) -> Solution:
    solution, target = plan.solution, plan.geometry.target
    queries, _, heads = solution.tile
    tiles, blocks = ceil_div(shape.group, heads), ceil_div(shape.queries, queries)
    items = shape.key_heads * tiles * blocks
    if tiles * blocks > 1:
        solution = replace(solution, xcds=target.xcds if target.xcds > 1 else 0, group_size=tiles)
    else:
        solution = replace(solution, nontemporal_a=True, nontemporal_b=True)
    keys = min(shape.keys, command.window or shape.keys)
    splits = _large_splits(plan, items, keys) if solution.ping_pong else _splits(plan, items, keys)
    if command.pages and blocks == 1 and plan.geometry.waves < 8:
        most = _MOST_ROUNDS * target.compute_units // items
        splits = max(splits, min(keys // _LONGEST_SHARE, most))
    splits = order.fields.get("split_k", min(splits, _MOST_SPLITS))
    if splits > 1:
        return replace(solution, split_k=splits)
    is_triangle = command.causal and not command.pages and not command.window and blocks > 1
    if is_triangle and items > target.compute_units:
        solution = replace(solution, persistent=True, workgroups=_ONE_PAIR_EACH)
        items = shape.key_heads * tiles * ceil_div(blocks, 2)
    # Only a round that leaves memory's bandwidth to spare gains by storing whole lines.
    has_spare = solution.ping_pong and items % target.compute_units > 0
    with suppress(Error):
        regrouping = replace(solution, store_lds=has_spare)
        solution = plan_chain(plan.geometry.chain, regrouping, target).solution
    return solution


def _splits(plan: ChainPlan, items: int, keys: int) -> int:
    """Two small workgroups on a compute unit keep its loads in flight, but leave more to merge."""
    units = plan.geometry.target.compute_units
    share = _LONG_SHARE * plan.keys.stream.tensor.dtype.bits
    twice = min(2 * units // items, keys // share) if plan.geometry.waves < 8 else 0
    return max(min(units // items, keys // LEAST_SHARE), twice)


def _large_splits(plan: ChainPlan, items: int, keys: int) -> int:
    """The parts of a tile of 256 rows are so large that a split may cost more than it saves."""
    trip = (plan.keys.products + plan.values.products) * plan.geometry.instruction.cycles
    trips = ceil_div(keys, plan.keys.positions)

    def cycles(splits: int) -> int:
        merge = splits * (_MERGE_CYCLES + items * _TRAFFIC_CYCLES) if splits > 1 else 0
        return ceil_div(trips, splits) * trip + merge

    return min(range(1, max(_splits(plan, items, keys), 1) + 1), key=cycles)
