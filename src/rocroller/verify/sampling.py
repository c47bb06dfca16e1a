"""Which workgroups to emulate when the whole problem would take too long."""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from rocroller import expr
from rocroller.amd.fit import matrix_instruction
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.generated import Generated
from rocroller.kernels import program_for
from rocroller.program.work import WorkSchedule
from rocroller.target import lookup

# In matrix instructions over all waves, which is what the emulator's time follows.
WHOLE_WORK = 300_000
SAMPLE_WORK = 150_000
MOST_WORK = 50_000_000
TILE_WORK = 200  # a tile's prologue and epilogue, as so many of them
MAX_ITEMS = 2**20

Place = tuple[int, int, int]  # a tile's position along b, m and n


class Sample(NamedTuple):
    """Workgroups, and the tiles that they compute between them from start to end."""

    workgroups: list[int]
    tiles: list[Place]


def sample(
    kernel: Generated, sizes: Mapping[str, int], launch_parameters: Mapping[str, int]
) -> Sample | None:
    """Tiles at the corners, on the edges and at random; None if all can be run."""
    solution, product, target = kernel.solution, kernel.command.product, lookup(kernel.arch)
    assert product
    m, n, k = solution.tile
    counts = (sizes["b"], ceil_div(sizes["m"], m), ceil_div(sizes["n"], n))
    instruction = matrix_instruction(product.types, solution, target)
    issued = instruction.row_run if instruction.is_vector else 1
    step_work = issued * m * n * k // math.prod(instruction.shape)
    if math.prod(counts) * (ceil_div(sizes["k"], k) * step_work + TILE_WORK) <= WHOLE_WORK:
        return None
    owners, steps = _owners(kernel, {**sizes, **launch_parameters})
    chosen: set[int] = set()
    for count, place in enumerate(_interesting(counts)):
        wider = chosen | set(owners[place])
        work = sum(steps[workgroup] * step_work + TILE_WORK for workgroup in wider)
        if work > MOST_WORK:
            raise Error("even one tile of this problem is too long to emulate; use a smaller K")
        if work > SAMPLE_WORK and (count >= 2 or (count and work > 4 * SAMPLE_WORK)):
            break
        chosen = wider
    tiles = [place for place, its in owners.items() if chosen.issuperset(its)]
    return Sample(sorted(chosen), tiles)


def _interesting(counts: Place) -> list[Place]:
    """The last tile comes first, as the only one that can be ragged on both sides."""
    pick = random.Random(0)
    ends = [(count - 1, 0) for count in counts]
    corners = sorted(
        itertools.product(*ends), key=lambda c: (any(c) and not all(c[1:]), not any(c))
    )
    inside = [tuple(map(pick.randrange, counts)) for _ in range(64)]
    edges = [
        (b, ends[1][i % 2], n) if i < 2 else (b, m, ends[2][i % 2])
        for i, (b, m, n) in enumerate(inside[:4])
    ]
    return list(dict.fromkeys([*corners, *edges, *inside[4:]]))  # type: ignore[list-item]


def _owners(
    kernel: Generated, values: Mapping[str, int]
) -> tuple[dict[Place, list[int]], list[int]]:
    """The workgroups that add to each tile, and the K steps that each one takes in all."""
    program = program_for(kernel.command, kernel.solution.tile)

    def known(name: str, value: expr.Int) -> int:
        return expr.evaluator([value])(values)[0]

    work = WorkSchedule(kernel.solution, program.items, program.loops[-1].trip_count, 0, known)
    grid = known("grid", work.grid)
    tiles = math.prod(ceil_div(values[axis], extent or 1) for axis, extent in program.items.items())
    if max(grid, tiles) > MAX_ITEMS:
        raise Error(
            f"the emulator's limit is {MAX_ITEMS:,} tiles; use smaller sizes or a larger tile"
        )
    worker = work.worker(expr.symbol("workgroup", expr.INDEX_MAX))
    item = work.item(worker, expr.symbol("index", expr.INDEX_MAX))
    place = work.coordinates(item.tile)
    count_items = expr.evaluator([work.item_count(worker)])
    describe = expr.evaluator([item.k_count, place.get("b", 0), place["m"], place["n"]])
    owners, steps = defaultdict(list), [0] * grid
    for workgroup in range(grid):
        for index in range(count_items({"workgroup": workgroup})[0]):
            k_count, b, m, n = describe({"workgroup": workgroup, "index": index})
            owners[b, m, n].append(workgroup)
            steps[workgroup] += k_count
    return owners, steps
