"""Solutions for several products in one kernel.

Products that share A load and multiply just what one product would, if its B were theirs side by
side. So the chooser ranks that one, and the real planner says which of its tiles can be shared out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rocroller.choose.fitting import first_that_fit
from rocroller.command import Command, Node, Operand, Product, node
from rocroller.errors import Error, UnsupportedError
from rocroller.solution import Solution
from rocroller.target import Target

_TRIED = 24  # of the single product's best
_SMALL = 64  # rows and columns

Rank = Callable[
    [Command, Target, Mapping[str, int], Mapping[str, Any], int, float, tuple[int, int]],
    list[Solution],
]


def ranked(
    rank: Rank,
    check: Callable[[Command, Solution, Target], None],
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
    count: int,
    most_results: float,
) -> list[Solution]:
    """`rank` is a maker's chooser for one product, which is also told in how many parts its tile
    will be cut along m and n. `check` refuses what does not fit."""
    main = [product for product in command.products if product.depth == "k"]
    a, b = (len({getattr(product, side) for product in main}) for side in "ab")
    joint_sizes, joint_fixed = {**sizes, "m": sizes["m"] * a, "n": sizes["n"] * b}, dict(fixed)
    if tile := fixed.get("tile"):
        joint_fixed["tile"] = (tile[0] * a, tile[1] * b, tile[2])
    joint = rank(
        with_one_product(command, b),
        target,
        joint_sizes,
        joint_fixed,
        max(_TRIED, count),
        most_results * a * b,
        (a, b),
    )
    if len(main) < len(command.products):  # what an opening loop rules out, or may
        joint = [_without_overlap(solution) for solution in joint]
        joint += [replace(solution, k_waves=1) for solution in joint]
    shared_out = [each for solution in joint for each in _shared_out(solution, (a, b))]

    def checked(solution: Solution) -> Solution:
        check(command, solution, target)
        return solution

    # A tile too narrow to share out is taken whole by each product, in a ring that has room for it.
    shallow = [replace(solution, stages=min(solution.stages, 3)) for solution in joint]

    def smallest() -> Iterator[Solution]:
        """The last resort: the tiles of one small product, in the shortest ring."""
        small = {**sizes, "m": min(sizes["m"], _SMALL), "n": min(sizes["n"], _SMALL)}
        for each in rank(with_one_product(command, 1), target, small, fixed, _TRIED, 0, (1, 1)):
            yield replace(_without_overlap(each), stages=min(each.stages, 2))

    def fitting(found: Iterable[Solution]) -> list[Solution]:
        distinct = dict.fromkeys(replace(each, **fixed) for each in found)
        return first_that_fit(distinct, checked, count)

    try:
        return fitting([*shared_out, *joint, *shallow])
    except UnsupportedError:
        raise
    except Error:
        if "tile" in fixed:
            raise
    try:
        return fitting(smallest())
    except Error:
        odd = " of different formats" if len({*map(_formats, main)}) > 1 else ""
        raise Error(
            f"found no tile for {len(main)} products{odd}; compile a kernel for each"
        ) from None


def _without_overlap(solution: Solution) -> Solution:
    if not solution.overlap_tiles:
        return solution
    return replace(solution, overlap_tiles=False, deferred_stores=0, prefetch_vectors=False)


def _formats(product: Product) -> tuple[object, ...]:
    return tuple((side.tensor.dtype, side.block) for side in (product.a, product.b))


def _shared_out(solution: Solution, counts: tuple[int, int]) -> Iterator[Solution]:
    """With a part of the tile for each product: on the same waves, or on as many fewer."""
    (m, n, k), (a, b), (waves_m, waves_n) = solution.tile, counts, solution.waves
    if m % a == n % b == 0:
        yield (narrow := replace(solution, tile=(m // a, n // b, k)))
        yield replace(
            narrow, waves=(waves_m // math.gcd(waves_m, a), waves_n // math.gcd(waves_n, b))
        )


def with_one_product(command: Command, side_by_side: int) -> Command:
    """It is as badly aligned as the worst, since that one decides how operands are loaded.

    Its n is so many times as long, and so are the blocks along it that are reduced.
    """
    main, has_two_depths = command.product, len({x.depth for x in command.products}) > 1
    assert main

    def worst(side: str) -> Operand:
        align = min(getattr(product, side).tensor.align for product in command.products)
        operand = getattr(main, side)
        if has_two_depths and main.dequantised(operand):  # its codes are not staged as they are
            align = min(align, 8)
        return replace(operand, tensor=replace(operand.tensor, align=align))

    first = replace(main, a=worst("a"), b=worst("b"))

    def with_first(old: Node, args: tuple[Node, ...]) -> Node:
        source = first if old.op == "product" else old.source
        if old.op == "reduce_blocks":
            source = old.source._replace(block=old.source.block * side_by_side)
        return node.node(old.op, old.dtype, args, source)

    tensors = [
        replace(x, block=x.block * side_by_side) if x.block > 1 else x for x, _ in command.outputs
    ]
    values = [value for _, value in command.outputs]
    return Command(
        tuple(zip(tensors, node.rebuild(values, with_first), strict=True)), command.groups
    )
