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
from rocroller.layout import power_of_two_from
from rocroller.program.layouts import ACCESS_BITS, MAX_TEAM, access_length
from rocroller.solution import Solution
from rocroller.target import Target

USUAL_THREADS, MOST_THREADS = 256, 512  # more would leave each too few registers
_LONGEST_TILE = 2**16
_CROSSING_WIDTH = 32  # where a tensor is transposed, so that it too has neighbours in the tile
_ROW_ACCESSES = 4  # that each thread of a row should have in flight
HEAD_BITS = 32 * 32  # of the loaded rows that a thread can keep beside its arithmetic
_LONG_EXPRESSION = 64  # operations, from which on arithmetic and not memory sets the time
_LEAST_SHARE_BYTES = 2**13  # of a row, for one workgroup: an access for each of the most threads
_CLUSTER_SHARE_BYTES = USUAL_THREADS * HEAD_BITS // 8
_LINE_ACCESSES = 8  # that fill a cache line
_RULE_OUT_TEAMS = ("tile", "waves", "workgroup_size", "persistent", "split_k", "split_in_cluster")


class _Accesses(NamedTuple):
    """In elements along the fast axis."""

    length: int  # of one
    whole: int  # that fill one of the widest tensor, whatever its alignment
    block: int  # of the longest block that is reduced, or 1


def choose(
    command: Command, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Solution:
    """`fixed` fields are kept."""
    widest = max(tensor.dtype.bits for tensor in command.tensors)
    length = access_length(program_for(command, (ACCESS_BITS,) * 3))
    accesses = _Accesses(length, max(ACCESS_BITS // widest, length), command.longest_block)
    given = _given_threads(target, fixed)
    split: dict[str, Any] = {}
    if not command.reductions:
        threads = given or USUAL_THREADS
        tile = _elementwise_tile(command, target, sizes, accesses, threads)
    else:
        threads, tile = _reducing_tile(command, target, sizes, accesses, given)
        if fixed.keys().isdisjoint(_RULE_OUT_TEAMS):
            split = _team(command, target, sizes, tile)
        if (members := fixed.get("split_k", split.get("split_k", 1))) > 1:
            share = {**sizes, "b": sizes["b"] * members, "n": ceil_div(sizes["n"], members)}
            if split.get("split_in_cluster") and command.fast_axis == "n":
                given = given or _cluster_threads(command, share["n"], threads)
            threads, (m, n, k) = _reducing_tile(command, target, share, accesses, given, members)
            tile = m, n * members, k * members
    fields = {"tile": tile, "waves": (max(threads // target.wave_size, 1), 1)}
    more = {"group_axis": command.fast_axis, "launch_next": target.overlaps_launches}
    return Solution.from_dict({**fields, **more, **split, **fixed})


def smaller(solution: Solution, command: Command) -> Iterator[Solution]:
    """Tiles that span fewer lines of memory, and for reductions take fewer registers."""
    m, n, k = solution.tile
    if solution.fixed_order:  # which the rest of the tile decides
        yield from (replace(solution, tile=(m >> i, n, k)) for i in range(1, m.bit_length()))
        return
    if command.reductions:
        while m * n > max(USUAL_THREADS, command.longest_block) * solution.split_k:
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
    elements, fast = math.lcm(threads * accesses.whole, accesses.block), command.fast_axis
    fills_chip = (
        math.prod(sizes[axis] for axis in command.axes) >= 8 * elements * target.compute_units
    )
    if fills_chip and len(command.nodes) < _LONG_EXPRESSION:
        elements *= 2
    width = elements
    if {"m", "n"} <= {*command.axes}:
        full = (tensor for tensor in command.tensors if tensor.block == 1)
        crosses = any(fast in t.axes and t.unit not in (fast, None) for t in full)
        while width % (2 * max(accesses.length, accesses.block)) == 0 and (
            -sizes[fast] % width > sizes[fast] // 4 or (crosses and width > _CROSSING_WIDTH)
        ):
            width //= 2
    return _oriented(command, width, elements // width)


def _team(
    command: Command, target: Target, sizes: Mapping[str, int], tile: tuple[int, int, int]
) -> dict[str, Any]:
    """How workgroups share a row that is too long for one of them, if they should."""
    rows, head, _ = tile
    row_bytes = rows * _held_bytes(command, sizes["n"])
    reads_again = command.fast_axis == "n" and _reads_rows_again(command)
    # A cluster meets so cheaply that it also pays to hold a row whole, and read it only once.
    has_cluster = reads_again and target.largest_cluster > 1
    holding = power_of_two_from(ceil_div(row_bytes, _CLUSTER_SHARE_BYTES)) if has_cluster else 1
    if sizes["n"] <= head and holding == 1:
        return {}
    items = max(sizes["b"] * ceil_div(sizes["m"], rows), 1)
    most = min(target.compute_units // items, row_bytes // _LEAST_SHARE_BYTES, MAX_TEAM)
    filling = 1 << max(most, 1).bit_length() - 1
    if target.largest_cluster == 1 or filling > 2 * target.largest_cluster:
        return {"split_k": filling} if filling > 1 else {}
    members = min(max(filling, holding), target.largest_cluster)
    return {"split_k": members, "split_in_cluster": True} if members > 1 else {}


def _cluster_threads(command: Command, share: int, threads: int) -> int:
    """Few, if they hold the share, so that a compute unit has others to load while these meet."""
    return USUAL_THREADS if _held_bytes(command, share) <= _CLUSTER_SHARE_BYTES else threads


def _held_bytes(command: Command, width: int) -> int:
    return width * held_bits(command, 32) // (32 * 8)


def _reads_rows_again(command: Command) -> bool:
    """Whether a row's elements meet one of its reductions."""
    later = [node for each in command.reductions for node in in_order(each.args)]
    stores_rows = any("n" in tensor.axes for tensor, _ in command.outputs)
    return stores_rows or any(node.op == "reduce" for node in later)


def _reducing_tile(
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    accesses: _Accesses,
    given_threads: int | None,
    members: int = 1,
) -> tuple[int, tuple[int, int, int]]:
    """The threads and the tile of one workgroup."""
    if command.fast_axis == "m":
        threads = given_threads or USUAL_THREADS
        return threads, _columns_tile(sizes, accesses, threads)
    return _rows_tile(command, target, sizes, accesses, given_threads, members)


def _rows_tile(
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    accesses: _Accesses,
    given_threads: int | None,
    members: int,
) -> tuple[int, tuple[int, int, int]]:
    """The threads, and a tile whose head holds the rows whole if registers can."""
    length, width = accesses.length, max(sizes["n"], 1)
    most_steps = max(HEAD_BITS // held_bits(command, length), 1)
    share = min(_ROW_ACCESSES * accesses.whole, most_steps * length)
    row_threads = power_of_two_from(ceil_div(width, share))
    most_threads = power_of_two_from(ceil_div(width, accesses.whole))
    if sizes["b"] * sizes["m"] * row_threads < USUAL_THREADS * target.compute_units:
        row_threads = most_threads  # one access for each fills more of the chip
    row_threads = max(row_threads, min(most_threads, _LINE_ACCESSES), accesses.block // length)
    threads = given_threads or min(max(row_threads, USUAL_THREADS), MOST_THREADS)
    is_one_row = "m" not in command.axes or members > 1
    if is_one_row:
        threads = given_threads or min(max(row_threads, target.wave_size), MOST_THREADS)
    row_threads = threads if is_one_row else math.gcd(row_threads, threads)
    step = row_threads * length
    steps = min(ceil_div(width, step), most_steps, _LONGEST_TILE // step)
    rows = threads // row_threads
    return threads, (rows, step * steps, step * (2 * accesses.whole // length if rows == 1 else 1))


def held_bits(command: Command, length: int) -> int:
    """Of one access to each tensor that is reduced. Others, such as a weight, only pass through."""
    reduced = {node.source for node in in_order(command.reductions)}
    held = [tensor for tensor in command.inputs if tensor in reduced and "n" in tensor.axes]
    return sum(max(tensor.dtype.bits * length, 32) for tensor in held) or 32


def _columns_tile(
    sizes: Mapping[str, int], accesses: _Accesses, threads: int
) -> tuple[int, int, int]:
    """For rows that lie across memory: a few threads side by side, and the rest along the rows."""
    side_by_side = min(power_of_two_from(ceil_div(sizes["m"], accesses.length)), 16)
    row_threads = threads // math.gcd(side_by_side, threads)
    steps = min(max(ceil_div(sizes["n"], row_threads), 1), _ROW_ACCESSES)
    rows = threads // row_threads * accesses.length
    return rows, row_threads * steps, row_threads * _ROW_ACCESSES


def _oriented(command: Command, length: int, lines: int) -> tuple[int, int, int]:
    return (length, lines, 1) if command.fast_axis == "m" else (lines, length, 1)
