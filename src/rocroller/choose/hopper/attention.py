"""Solutions for attention on Hopper, by rule. The planner says which of them fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rocroller.choose.order import FREE, Order
from rocroller.command import Attention
from rocroller.command.attention import position
from rocroller.command.node import in_order
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.hopper.chain.plan import HopperChainPlan
from rocroller.hopper.tiling import ROWS
from rocroller.kernels import program_for
from rocroller.layout import power_of_two_from
from rocroller.program.chains import LEAST_SHARE, chain_of
from rocroller.solution import Solution
from rocroller.target import Target

_KEYS = (128, 96, 80, 64, 32, 16)  # in a trip; the most that fit are best
_KEPT_BYTES = 24 * 2**20  # of keys and values that a band of heads may hold in L2
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_ROUNDS = 5  # of parts. Each costs some time, even where a sequence is too short to need it
# By head size, the rows that three warpgroups do while two do one, as measured on full rounds.
_SPEED_OF_THREE = {64: 1.2, 96: 1.1, 128: 0.95}


class _Shape(NamedTuple):
    sequences: int
    kv_heads: int
    group: int
    queries: int  # of a usual sequence
    longest: int  # the most that one may have
    keys: int  # that a query may see

    def head_tiles(self, solution: Solution) -> int:
        return ceil_div(self.group, solution.tile[2])

    def tiles(self, solution: Solution) -> int:
        blocks = ceil_div(self.queries, solution.tile[0])
        return max(self.sequences * self.kv_heads * self.head_tiles(solution) * blocks, 1)


def candidates(
    command: Attention, target: Target, sizes: Mapping[str, int], order: Order = FREE
) -> list[Solution]:
    """The best first. Each design comes with the longest trip that fits it."""
    sequences, keys = sizes["b"], min(sizes["j"], command.window or sizes["j"])
    queries = ceil_div(sizes["i"], max(sequences, 1)) if command.pages else sizes["i"]
    longest = sizes["i"] - sequences + 1 if command.pages else queries
    group = max(sizes["h"] // max(sizes["kv"], 1), 1)
    shape = _Shape(sequences, sizes["kv"], group, queries, longest, keys)
    head_bytes = max(sizes["j"] * command.k.dtype.bytes_for(sum(command.depths)), 1)
    found = []
    for design in _designs(command, shape, target):
        band = max(_KEPT_BYTES // head_bytes, 1) * shape.head_tiles(design)
        splits = order.fields.get("split_k") or _splits(command, shape, design, target)
        dealt = replace(design, group_size=min(band, 2**20), split_k=splits, persistent=splits == 1)
        for count in (count for count in _KEYS if count <= design.tile[1]):
            solution = replace(dealt, tile=(design.tile[0], count, design.tile[2]))
            if not order.allows_tile(solution):
                continue
            with suppress(Error):
                chain = chain_of(program_for(command, solution.tile))
                assert chain
                HopperChainPlan(chain, solution, target).check()
                found.append(solution)
                break
    return list(dict.fromkeys(found))


def _designs(command: Attention, shape: _Shape, target: Target) -> Iterator[Solution]:
    """Heads share a tile where queries are few, or where pages may hold a batch of decodes."""
    shares = command.pages or shape.queries < 2 * ROWS
    heads = min(power_of_two_from(shape.group), ROWS) if shares else 1
    if shape.queries * heads > 4 * ROWS:  # no row is then left idle for it
        heads = min(heads, shape.group & -shape.group)

    # An fp8 cache is widened in its stages, so more of them must be on their way.
    stages = 2 if command.k.dtype is command.q.dtype else 6 if shape.longest * heads <= ROWS else 4

    def design(consumers: int, load_a: str = "lds", keys: int = _KEYS[0]) -> Solution:
        tile, takes_turns = (consumers * ROWS // heads, keys, heads), consumers > 1
        fields = {"stages": stages, "interleave": True, "ping_pong": takes_turns, "load_a": load_a}
        return Solution.from_dict({"tile": tile, "waves": (consumers, 1), **fields})

    # Under a causal mask, long tiles end last unless short ones can fill in beside them.
    enough = target.compute_units // (1 if command.causal and not command.pages else 2)
    if shape.longest * heads <= ROWS or shape.tiles(design(2)) <= enough:
        yield design(1)
    depth, is_plain = max(command.depths), not (command.score or command.mask)
    if (
        is_plain
        and not command.pages
        and _suits_three(command, shape, design(2), design(3), target)
    ):
        yield design(3)
    if 96 < depth <= 128 and not _reads_for_each_key(command):
        yield design(2, "registers")
    yield from (design(2), design(3), design(1), design(2, keys=64), design(1, keys=64))


def _reads_for_each_key(command: Attention) -> bool:
    """Such loads want the registers that the queries would take."""
    return position("j") in in_order(x for x in command.nodes if x.op == "gather")


def _suits_three(
    command: Attention, shape: _Shape, two: Solution, three: Solution, target: Target
) -> bool:
    """A third warpgroup overlaps more exponentials, but its longer tile wastes more at an edge."""
    speed = next((x for depth, x in _SPEED_OF_THREE.items() if max(command.depths) <= depth), 0)
    rounds = [ceil_div(shape.tiles(each), target.compute_units) for each in (two, three)]
    if command.causal or command.window:
        return speed > 1.1 and shape.keys >= 4096
    return 3 * rounds[1] < 2 * rounds[0] * speed


def _splits(command: Attention, shape: _Shape, solution: Solution, target: Target) -> int:
    tiles, units = shape.tiles(solution), target.compute_units
    rows = min(shape.queries, solution.tile[0]) * solution.tile[2]

    def keys_in_a_row(splits: int) -> float:
        """That the last workgroup goes through. A merge counts as a trip, and more for each row."""
        rounds, rest = divmod(tiles * splits, units)
        last = max(rest / units, 0.6 if rounds else 1) if rest else 0  # few get more bandwidth each
        uneven = 0.25 if command.pages and shape.sequences > 1 else 0
        merge = _KEYS[0] + 16 * min(rows, ROWS) if splits > 1 else 0
        return (rounds + last + uneven) * (shape.keys / splits + merge)

    most = max(min(shape.keys // LEAST_SHARE, _MOST_ROUNDS * units // tiles), 1)
    options = (*_SPLITS, min(max(units // tiles, 1), _SPLITS[-1]))
    return min((splits for splits in options if splits <= most), key=keys_in_a_row)
