"""The Solution for a kernel with no product, on any chip. Memory sets its speed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rocroller.command import Command
from rocroller.command.node import in_order
from rocroller.expr import ceil_div
from rocroller.kernels import program_for
from rocroller.program.layouts import ACCESS_BITS, access_length
from rocroller.solution import Solution
from rocroller.target import Target

USUAL_THREADS, MOST_THREADS = 256, 512  # more would leave each too few registers
_LONGEST_TILE = 2**16
_CROSSING_WIDTH = 32  # where a tensor is transposed, so that it too has neighbours in the tile
_ROW_ACCESSES = 4  # that each thread of a row should have in flight
_HEAD_BITS = 32 * 32  # of the loaded rows that a thread can keep beside its arithmetic
_LONG_EXPRESSION = 64  # operations, from which on arithmetic and not memory sets the time


class _Accesses(NamedTuple):
    """In elements along the fast axis."""

    length: int  # of one
    whole: int  # that fill one of the widest tensor, whatever its alignment


def choose(
    command: Command, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Solution:
    """`fixed` fields are kept."""
    widest = max(tensor.dtype.bits for tensor in command.tensors)
    length = access_length(program_for(command, (ACCESS_BITS,) * 3))
    accesses = _Accesses(length, max(ACCESS_BITS // widest, length))
    given = _given_threads(target, fixed)
    if not command.reductions:
        threads = given or USUAL_THREADS
        tile = _elementwise_tile(command, target, sizes, accesses, threads)
    elif command.fast_axis == "m":
        threads = given or USUAL_THREADS
        tile = _columns_tile(sizes, accesses, threads)
    else:
        threads, tile = _rows_tile(command, target, sizes, accesses, given)
    fields = {"tile": tile, "waves": (max(threads // target.wave_size, 1), 1)}
    more = {"group_axis": command.fast_axis, "launch_next": not target.is_amd}
    return Solution.from_dict({**fields, **more, **fixed})


def smaller(solution: Solution, command: Command) -> Iterator[Solution]:
    """Tiles that span fewer lines of memory, and for reductions take fewer registers."""
    m, n, k = solution.tile
    if command.reductions:
        while m * n > USUAL_THREADS:
            m, n = (m, 1 << (n - 1).bit_length() - 1) if n > m else (m // 2, n)
            yield replace(solution, tile=(m, n, min(k, n)))
        return
    lines, length = (n, m) if command.fast_axis == "m" else (m, n)
    while lines % 2 == 0:
        lines, length = lines // 2, length * 2
        yield replace(solution, tile=_oriented(command, length, lines))


def _given_threads(target: Target, fixed: Mapping[str, Any]) -> int | None:
    if fixed.get("workgroup_size"):
        return math.prod(fixed["workgroup_size"])
    return math.prod(fixed["waves"]) * target.wave_size if "waves" in fixed else None


def _elementwise_tile(
    command: Command, target: Target, sizes: Mapping[str, int], accesses: _Accesses, threads: int
) -> tuple[int, int, int]:
    """Two accesses for each thread if there is work enough, on as few lines as they fill."""
    elements, fast = threads * accesses.whole, command.fast_axis
    fills_chip = (
        math.prod(sizes[axis] for axis in command.axes) >= 8 * elements * target.compute_units
    )
    if fills_chip and len(command.nodes) < _LONG_EXPRESSION:
        elements *= 2
    width = elements
    if {"m", "n"} <= {*command.axes}:
        crosses = any(fast in t.axes and t.unit not in (fast, None) for t in command.tensors)
        while width % (2 * accesses.length) == 0 and (
            -sizes[fast] % width > sizes[fast] // 4 or (crosses and width > _CROSSING_WIDTH)
        ):
            width //= 2
    return _oriented(command, width, elements // width)


def _rows_tile(
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    accesses: _Accesses,
    given_threads: int | None,
) -> tuple[int, tuple[int, int, int]]:
    """The threads, and a tile whose head holds the rows whole if registers can."""
    length, width = accesses.length, max(sizes["n"], 1)
    most_steps = max(_HEAD_BITS // _held_bits(command, length), 1)
    share = min(_ROW_ACCESSES * accesses.whole, most_steps * length)
    row_threads = _power_of_two_from(ceil_div(width, share))
    if sizes["b"] * sizes["m"] * row_threads < USUAL_THREADS * target.compute_units:
        # One access for each thread fills more of the chip.
        row_threads = _power_of_two_from(ceil_div(width, accesses.whole))
    threads = given_threads or min(max(row_threads, USUAL_THREADS), MOST_THREADS)
    if "m" not in command.axes:
        threads = given_threads or min(max(row_threads, target.wave_size), MOST_THREADS)
    row_threads = math.gcd(row_threads, threads) if "m" in command.axes else threads
    step = row_threads * length
    steps = min(ceil_div(width, step), most_steps, _LONGEST_TILE // step)
    rows = threads // row_threads
    return threads, (rows, step * steps, step * (2 * accesses.whole // length if rows == 1 else 1))


def _held_bits(command: Command, length: int) -> int:
    """Of one access to each tensor that is reduced. Others, such as a weight, only pass through."""
    reduced = {node.source for node in in_order(command.reductions)}
    held = [tensor for tensor in command.inputs if tensor in reduced and "n" in tensor.axes]
    return sum(max(tensor.dtype.bits * length, 32) for tensor in held) or 32


def _columns_tile(
    sizes: Mapping[str, int], accesses: _Accesses, threads: int
) -> tuple[int, int, int]:
    """For rows that lie across memory: a few threads side by side, and the rest along the rows."""
    side_by_side = min(_power_of_two_from(ceil_div(sizes["m"], accesses.length)), 16)
    row_threads = threads // math.gcd(side_by_side, threads)
    steps = min(max(ceil_div(sizes["n"], row_threads), 1), _ROW_ACCESSES)
    rows = threads // row_threads * accesses.length
    return rows, row_threads * steps, row_threads * _ROW_ACCESSES


def _oriented(command: Command, length: int, lines: int) -> tuple[int, int, int]:
    return (length, lines, 1) if command.fast_axis == "m" else (lines, length, 1)


def _power_of_two_from(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
