"""Solutions for attention on Hopper, by rule. The planner says which of them fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from rocroller.command import Attention
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.hopper.chain.plan import ChainPlan
from rocroller.hopper.tiling import ROWS
from rocroller.kernels import program_for
from rocroller.layout import largest_power_of_two, power_of_two_from
from rocroller.program.chains import LEAST_SHARE, chain_of
from rocroller.solution import Solution
from rocroller.target import Target

_KEPT_BYTES = 24 * 2**20  # of keys and values that a band of heads may hold in L2
_MOST_SPLITS = 64


def candidates(command: Attention, target: Target, sizes: Mapping[str, int]) -> list[Solution]:
    """The best first."""
    found = []
    for solution in _designs(command, sizes):
        chain = chain_of(program_for(command, solution.tile))
        assert chain
        for stages in (3, 2):
            with suppress(Error):
                fitted = _scheduled(replace(solution, stages=stages), command, target, sizes)
                ChainPlan(chain, fitted, target).check()
                found.append(fitted)
                break
    return found


def _queries(command: Attention, sizes: Mapping[str, int]) -> int:
    """Of a usual sequence."""
    return ceil_div(sizes["i"], max(sizes["b"], 1)) if command.pages else sizes["i"]


def _group(sizes: Mapping[str, int]) -> int:
    return max(sizes["h"] // max(sizes["kv"], 1), 1)


def _designs(command: Attention, sizes: Mapping[str, int]) -> Iterator[Solution]:
    group, queries = _group(sizes), _queries(command, sizes)
    heads = min(power_of_two_from(group), ROWS)
    if queries * heads <= ROWS:
        for keys in (128, 64):
            yield Solution((ROWS // heads, keys, heads), (1, 1), interleave=True)
        return
    heads = heads if queries < ROWS else largest_power_of_two(group, 1)
    for keys in (128, 80, 64):
        yield Solution((2 * ROWS // heads, keys, heads), (2, 1), interleave=True, ping_pong=True)


def _scheduled(
    solution: Solution, command: Attention, target: Target, sizes: Mapping[str, int]
) -> Solution:
    (rows, _, heads), group = solution.tile, _group(sizes)
    tiles = ceil_div(group, heads)
    items = max(sizes["b"] * sizes["kv"] * tiles * ceil_div(_queries(command, sizes), rows), 1)
    keys = min(sizes["j"], command.window or sizes["j"])
    splits = min(target.compute_units // items, keys // LEAST_SHARE, _MOST_SPLITS)
    head_bytes = max(sizes["j"] * command.k.dtype.bytes_for(sum(command.depths)), 1)
    band = min(max(_KEPT_BYTES // head_bytes, 1) * tiles, 2**20)
    return replace(solution, group_size=band, split_k=max(splits, 1), persistent=splits < 2)
