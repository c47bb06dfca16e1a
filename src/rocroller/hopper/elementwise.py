"""A kernel without a product. Each workgroup makes one tile, with all its loads in flight."""

from __future__ import annotations

import math

from rocroller import expr
from rocroller.command import Command
from rocroller.command.tensor import size
from rocroller.contract import Contract, Predicate
from rocroller.errors import Error
from rocroller.expr import Int
from rocroller.hopper.checks import block_of, check_fields
from rocroller.hopper.elements import Elements
from rocroller.hopper.memory import Run, moved
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.tiling import vector_of
from rocroller.hopper.workgroup import await_earlier_kernels, thread_index
from rocroller.solution import Solution
from rocroller.target import Target

_MAX_ELEMENTS = 256  # of one thread


def write_elementwise(ptx: Ptx, command: Command, solution: Solution, target: Target) -> Contract:
    check_fields(solution, ("tile", "waves", "launch_next"), f"without a product on {target.name}")
    block = block_of(solution, math.prod(solution.waves) * target.wave_size)
    along, widest = vector_of(command)
    down = "m" if along == "n" else "n"
    tile = {
        a: n if a in command.axes else 1 for a, n in zip("bmn", (1, *solution.tile), strict=False)
    }
    threads, count = math.prod(block), math.gcd(widest, tile[along])
    width = math.gcd(tile[along] // count, threads)
    lines = math.gcd(tile[down], threads // width)
    if math.prod(tile.values()) > width * lines * _MAX_ELEMENTS:
        raise Error(
            f"tile {solution.tile} gives a thread over {_MAX_ELEMENTS} elements; use one of "
            f"{threads * widest} elements, with edges that are powers of two"
        )

    rest = ptx.index("mov.u32", "%ctaid.x")
    workgroups: Int = 1
    corner: dict[str, Int] = dict.fromkeys("bmn", 0)
    axes = [axis for axis in (along, down, "b") if axis in command.axes]
    for axis in axes:
        tiles = expr.ceil_div(size(axis), tile[axis])
        corner[axis] = (rest if axis == axes[-1] else rest % tiles) * tile[axis]
        rest, workgroups = rest // tiles, tiles * workgroups
    thread = thread_index(ptx, block)
    first = moved(corner, {along: thread % width * count, down: thread // width})
    runs = [
        Run(moved(first, {along: column, down: line}), along, count)
        for line in range(0, tile[down], lines)
        for column in range(0, tile[along], width * count)
    ]

    elements = Elements(ptx, command)
    await_earlier_kernels(ptx, solution)
    ptx.emit("ret", when=expr.at_most(width * lines, thread))
    for run in runs:
        for node in command.nodes:
            if node.op == "load":
                elements.load(node, run)
    for tensor, value in command.outputs:
        elements.store(tensor, value, runs)
    fits = Predicate(expr.at_most(workgroups, expr.INDEX_MAX), "under 2^31 tiles")
    return ptx.contract(workgroups, block, [fits])
