"""The Solution for Hopper: of some hundred candidates, the one that a small model finds fastest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from rocroller.choose.fitting import first_that_fit
from rocroller.choose.hopper.cost import RING_STAGES, cycles
from rocroller.choose.hopper.rates import FITTED, Rates
from rocroller.choose.hopper.shapes import USABLE, Candidate, GemmShape, plan_of
from rocroller.command import Command
from rocroller.expr import ceil_div
from rocroller.hopper.checks import check_plan, check_shape
from rocroller.hopper.plan import BARRIER_BYTES, HopperPlan
from rocroller.hopper.staging import LINE_BYTES
from rocroller.hopper.tiling import CODES_DEPTH, ROWS
from rocroller.layout import largest_power_of_two
from rocroller.solution.solution import Solution
from rocroller.target import Target

_NARROW, _WIDE = (8, 16, 32, 48, 64, 80, 96, 112), (128, 144, 160, 176, 192, 208, 224, 240, 256)
# A tile's rows (multiples of wgmma's 64), the warpgroups that share them, ping-pong, its columns.
_GEOMETRIES: tuple[tuple[int, int, bool, tuple[int, ...]], ...] = (
    (64, 1, False, (*_NARROW, 128, 192, 256)),
    (128, 2, False, _NARROW + _WIDE),
    (192, 3, False, (64, 96, 128)),
    (256, 2, False, (64, 96, 128)),
    (128, 1, True, (64, 96, 128, 160, 176, 192)),
    (192, 1, True, (128,)),
)
# Dequantising for few columns is bound by the warps' instructions, so it can use more warps.
_FOR_CODES = ((192, 3, False, _NARROW[:4]), (256, 4, False, _NARROW[:5]))
# The FMA units need no 64 rows, and read least where a warpgroup's part is long and narrow.
_FOR_F32 = ((256, 2, False, _NARROW[:4]), (64, 2, False, (128, 256)), (96, 2, False, (128, 256)))
# A warpgroup with 128 rows of weights can take those of a gate and of an up.
_FOR_GROUPS = ((128, 1, False, _NARROW[:5]), (256, 2, False, _NARROW[:4]))
_WIDEST = {64: 256, 128: 256, 192: 192, 256: 192}  # by rows, for 16-bit operands
# A cluster's size, the splits of K and the rounds, that a tile's width may be cut to fit.
_FILLINGS = ((4, 1, 1), (1, 2, 1), *((1, 1, rounds) for rounds in range(1, 9)))
_GROUP_DEVIATIONS = 2.5  # of a group's rows from their mean, which one group in 160 exceeds
_MOST_GATHERED_ROWS = 192
_ROOM_FOR_WIDE_TILES = 256  # columns
_MOST_PADDED_BYTES = 500 * 2**20
_CLUSTERS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1))
_SPLITS = (2, 3, 4, 6, 8, 16, 32, 64)
_MAX_STAGES = 12
_MOST_STAGE_ELEMENTS = 2**13  # of the activations, beside codes
# What shared memory leaves is L1, which must keep the lines of scales between steps.
_RING_BYTES_BESIDE_CODES = 2**17


def ranked(
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
    count: int,
    most_results: float = math.inf,
    parts: tuple[int, int] = (1, 1),
) -> list[Solution]:
    """The best `count` Solutions for a product, best first."""
    return ranked_by(FITTED, command, target, sizes, fixed, count, most_results, parts)


def ranked_by(
    rates: Rates,
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
    count: int,
    most_results: float = math.inf,
    parts: tuple[int, int] = (1, 1),
) -> list[Solution]:
    problem = GemmShape.of(command, target, sizes)._replace(
        fixed_order=bool(fixed.get("fixed_order"))
    )
    every = candidates(problem, fixed, parts)
    small = [each for each in every if each.area <= most_results]
    in_order = sorted(small or every, key=lambda each: cycles(problem, each, rates))
    return first_that_fit(in_order, lambda x: complete(x, problem, command, target, fixed), count)


def candidates(
    problem: GemmShape, fixed: Mapping[str, Any], parts: tuple[int, int] = (1, 1)
) -> list[Candidate]:
    kept = {name: value for name, value in fixed.items() if name in Candidate._fields}
    if fixed.get("persistent") or fixed.get("stream_k", "None") != "None":
        kept.setdefault("split_k", 1)
    prune = not kept or (problem.fixed_order and kept.keys() == {"split_k"})
    found = [
        each._replace(pad_a=pads[0], pad_b=pads[1]) if any(pads) else each
        for pads in _paddings(problem, kept)
        for each in _candidates(problem.padded(pads), prune)
        if not any(pads) or _suits_padding(each, problem)
    ]
    for name, value in kept.items():  # candidates that were made for a value suit it best
        matching = [each for each in found if getattr(each, name) == value]
        found = matching or [each._replace(**{name: value}) for each in found]
    found = [each for each in found if _suits_parts(each, problem, parts)] or found
    if problem.groups:
        found = [each for each in found if _suits_groups(each, problem)] or found
    return list(dict.fromkeys(found))


def _suits_parts(candidate: Candidate, problem: GemmShape, parts: tuple[int, int]) -> bool:
    """Whether each product's part of the tile runs as the whole was ranked.

    A part that is left without 64 rows for each warpgroup is turned, if its columns allow. Codes
    would then be dequantised by the producer. Otherwise it gets fewer warpgroups.
    """
    rows, columns = candidate.warpgroup_tile(problem.weights)
    side = problem.weights
    if side is None:
        side = int(rows != candidate.tile[0] / candidate.waves[0])
    if rows % (ROWS * parts[side]) == 0:
        return True
    return not problem.groups and (problem.weights is None or columns % ROWS != 0)


def _paddings(problem: GemmShape, kept: Mapping[str, Any]) -> Iterator[tuple[bool, bool]]:
    """None, the smaller operand, or both. A stream keeps its workspace, so that stays modest."""
    (a, b), is_a_smaller = problem.paddable, problem.m <= problem.n
    for pads in dict.fromkeys(
        [(False, False), (a and is_a_smaller, b and not is_a_smaller), (a, b)]
    ):
        if problem.padded_lines(pads) * LINE_BYTES <= _MOST_PADDED_BYTES:
            yield kept.get("pad_a", pads[0]), kept.get("pad_b", pads[1])


def _suits_padding(candidate: Candidate, problem: GemmShape) -> bool:
    """With ping-pong, ptxas would serialise wgmma. And an epilogue's inputs may be misaligned too,
    which takes the registers of the largest tiles."""
    is_large = candidate.area > candidate.warpgroups * ROWS * 256
    return not candidate.ping_pong and not (is_large and problem.input_bytes)


def _candidates(problem: GemmShape, prune: bool) -> Iterator[Candidate]:
    geometries, turns = _GEOMETRIES, [1, -1]
    if problem.weights is not None:
        geometries, turns = (*geometries, *_FOR_CODES), [turns[problem.weights]]
    if problem.groups:
        geometries = (*geometries, *_FOR_GROUPS)
    if problem.element_bytes == 4:
        geometries = (*geometries, *_FOR_F32)
    for (rows, warpgroups, ping_pong, widths), turn in product(geometries, turns):
        for columns in sorted({*widths, *_filling_widths(problem, rows, turn, ping_pong)}):
            (m, n), waves = (rows, columns)[::turn], (warpgroups, 1)[::turn]
            if prune and _is_hopeless(problem, m, n):
                continue
            # Thin tiles go twice as deep, so that a stage is worth its barriers.
            depth = (256 if m + n <= 128 else 128) // problem.element_bytes
            if problem.weights is not None:  # whole lines of codes, if the columns leave room
                fitting = largest_power_of_two(0, _MOST_STAGE_ELEMENTS // columns)
                depth = min(8 * LINE_BYTES // problem.code_bits, max(fitting, CODES_DEPTH))
            for cluster, split_k, inside in _schedules(problem, (m, n), ping_pong, prune):
                axis = _group_axis(problem, (m, n), cluster)
                shape = (m, n, depth), (waves[0], waves[1])
                yield Candidate(*shape, cluster, split_k, inside, ping_pong, axis)


def _filling_widths(problem: GemmShape, rows: int, turn: int, ping_pong: bool) -> Iterator[int]:
    """The narrowest tiles that need only so many rounds, where the rounds are few."""
    if problem.groups:
        yield from _widths_for_groups(problem, rows) if turn < 0 and rows in _WIDEST else ()
        return
    if ping_pong or problem.copies or problem.weights is not None or problem.element_bytes != 2:
        return
    down, across = (problem.m, problem.n)[::turn]
    for size, splits, rounds in _FILLINGS:
        count = problem.resident(size) // splits * rounds // (problem.b * ceil_div(down, rows))
        if count and (width := ceil_div(across, 8 * count) * 8) <= _WIDEST[rows]:
            yield width


def _widths_for_groups(problem: GemmShape, rows: int) -> Iterator[int]:
    """The narrowest of which so few cover nearly any group."""
    largest = _largest_group(problem)
    fewest = ceil_div(largest, _WIDEST[rows])
    return (ceil_div(largest, 8 * count) * 8 for count in range(fewest, fewest + 3))


def _group_axis(problem: GemmShape, tile: tuple[int, int], cluster: tuple[int, int]) -> str:
    """Neighbours share the operand of which each asks for more. But where one operand is far the
    larger and no cluster shares it, they share that, so that it goes to one half of L2 only."""
    if problem.groups:
        return "m"
    sizes = problem.m, problem.n
    short = sizes.index(min(sizes))
    if tile[short] < sizes[short] <= 4 * tile[short] <= max(sizes) // 4 and cluster[short] == 1:
        return "mn"[short]
    return "m" if tile[0] / cluster[1] <= tile[1] / cluster[0] else "n"


def _is_hopeless(problem: GemmShape, m: int, n: int) -> bool:
    """A tile far larger than the output, or a small one where large ones fill the chip."""
    is_large = (
        min(problem.m, problem.n) >= 256
        and problem.b * problem.m * problem.n > problem.compute_units * 2**15
    )
    is_small = m * n < 96 * 128 and problem.element_bytes < 4 and not problem.copies
    return m > 2 * problem.m + 128 or n > 2 * problem.n + 128 or (is_large and is_small)


def _suits_groups(candidate: Candidate, problem: GemmShape) -> bool:
    """Rules out what was measured to lose far, for reasons that the model does not know."""
    (m, n, _), largest = candidate.tile, _largest_group(problem)
    is_too_tall = m > max(2 * largest, ROWS if problem.quantises else 16)
    spills = problem.gathers and m > _MOST_GATHERED_ROWS
    is_narrow = n * problem.element_bytes < 2 * LINE_BYTES
    has_short_lines = problem.by_columns and is_narrow and problem.n >= _ROOM_FOR_WIDE_TILES
    # Skewed routing makes many small groups, in which all but one workgroup would have no rows.
    idles = candidate.cluster[0] > 1 and problem.m < 3 * m and not problem.gathers
    return not (candidate.ping_pong or is_too_tall or spills or has_short_lines or idles)


def _largest_group(problem: GemmShape) -> int:
    return math.ceil(problem.m + _GROUP_DEVIATIONS * math.sqrt(problem.m))


def _schedules(
    problem: GemmShape, tile: tuple[int, int], ping_pong: bool, prune: bool
) -> Iterator[tuple[tuple[int, int], int, bool]]:
    """Clusters and splits. Splits and clusters over 2 serve only to fill one round."""
    counts = [ceil_div(size, edge) for size, edge in zip((problem.m, problem.n), tile, strict=True)]
    for cluster in _CLUSTERS[: 1 if problem.copies else None]:
        if problem.gathers and cluster[1] > 1:
            continue
        multicast, workgroups = (
            math.prod(cluster),
            problem.b * math.prod(problem.tiles(tile, cluster)),
        )
        if prune and any(
            n > 1 and (count < n or edge % (8 * n))
            for n, count, edge in zip(cluster, counts, tile[::-1], strict=True)
        ):
            continue
        if multicast <= 2 or (workgroups <= problem.resident(multicast) and not ping_pong):
            yield cluster, 1, False
        for split_k, inside in product(() if ping_pong else _SPLITS, (True, False)):
            size = multicast * split_k if inside else multicast
            filled = workgroups * split_k / problem.resident(size)
            if (
                size in USABLE
                and (inside or not problem.copies)
                and (1 / 4 if split_k > 2 else 0) < filled <= 1
            ):
                yield cluster, split_k, inside


def complete(
    candidate: Candidate,
    problem: GemmShape,
    command: Command,
    target: Target,
    fixed: Mapping[str, Any],
) -> Solution:
    """Add the fields that follow from a candidate, and check the whole."""
    (m, n, _), along = candidate.tile, "mn".index(candidate.group_axis)
    # The tiles that run together share the fewest operand bytes in L2 if they form a square.
    group = math.sqrt(target.compute_units * m * n) / ((m, n)[along] * candidate.cluster[along])
    loops = candidate.split_k == 1 and math.prod(candidate.cluster) <= 2
    fields = candidate._asdict() | {
        "persistent": loops and fixed.get("stream_k", "None") == "None",
        "group_size": 2 ** max(round(math.log2(group)), 0),
        "store_lds": True,
        "launch_next": not problem.needs_same_places,
    }
    draft = plan_of(command, Solution.from_dict({**fields, **fixed}), target)
    check_shape(draft)
    buffers = draft.consumers * (
        1 if candidate.ping_pong or draft.chunk_columns > 64 else min(draft.chunks, 2)
    )
    room = target.lds_bytes - BARRIER_BYTES
    whole_stage = draft.stage_bytes + draft.table_bytes + draft.spill_bytes

    def fitting(taken: int) -> int:
        return (room - taken) // whole_stage

    stages = fitting(draft.whole_tile_bytes)
    if not draft.whole_tile_bytes or stages < RING_STAGES:
        # Scales and spills may take the room of a second buffer.
        beside_buffers = (room - buffers * draft.chunk_bytes) // draft.stage_bytes
        stages = min(beside_buffers, fitting(draft.consumers * draft.chunk_bytes))
    if draft.takes_codes and draft.tile[draft.column_axis] < draft.tile[draft.row_axis]:
        stages = min(stages, max(_RING_BYTES_BESIDE_CODES // draft.stage_bytes, RING_STAGES))
    fields["stages"] = min(max(stages, 2), _MAX_STAGES)
    fields["store_lds"] = bool(draft.staged_outputs)
    solution = Solution.from_dict({**fields, **fixed})
    check_plan(HopperPlan(draft.dots, solution, target))
    return solution


def check(command: Command, solution: Solution, target: Target) -> None:
    """Refuses a Solution that the planner cannot fit."""
    check_plan(plan_of(command, solution, target))
