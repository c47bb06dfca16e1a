"""Picks a Solution for a problem, by rule and with no search on a device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from rocroller.command import Command
from rocroller.errors import Error
from rocroller.solution.solution import Solution
from rocroller.target import Target, lookup

ELEMENTWISE_THREADS = 256
_NO_PIPELINE = {"stages": 1, "prefetch": 0, "lds_prefetch": 0}


def choose(
    command: Command, arch: Target | str, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Solution:
    target = lookup(arch)
    given = Solution.from_dict(fixed)
    fixed = {
        field.name: getattr(given, field.name) for field in fields(given) if field.name in fixed
    }
    if missing := [a for a in command.sizes if a not in sizes]:
        raise Error(
            f"choosing a Solution needs the size of {', '.join(missing)}; add it to `sizes`"
        )
    sizes = {axis: int(sizes.get(axis, 1)) for axis in "bmnk"}
    if not target.is_amd:
        from rocroller.choose.hopper.gemm import choose as choose_for_hopper

        return choose_for_hopper(command, target, sizes, fixed)
    if command.product:
        return shortlist(command, target, sizes, 1, fixed)[0]
    return _elementwise(command, target, sizes, fixed)


def shortlist(
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    count: int,
    fixed: Mapping[str, Any] | None = None,
    most_results: float = math.inf,
) -> list[Solution]:
    """The Solutions for a product that the rule ranks highest, the best first.

    Their tiles have at most `most_results` elements, if there are any so small.
    """
    if target.is_amd:
        from rocroller.choose.amd.gemm import ranked
    else:
        from rocroller.choose.hopper.gemm import ranked
    return ranked(command, target, sizes, fixed or {}, count, most_results)


def fallbacks(
    solution: Solution,
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
) -> Iterator[Solution]:
    """What to try when the chosen `solution` is refused. Each asks for less than the last.

    A smaller tile takes fewer registers, less LDS and less code, and spans fewer rows.
    """
    if not command.product:
        if "tile" not in fixed:
            yield from _with_fewer_rows(solution, command.fast_axis)
        return
    while "tile" not in fixed:
        half = math.prod(solution.tile[:2]) // 2
        try:
            (smaller,) = shortlist(command, target, sizes, 1, fixed, half)
        except Error:
            break
        if math.prod(smaller.tile[:2]) > half:
            break
        yield (solution := smaller)
    plain = {name: value for name, value in _NO_PIPELINE.items() if name not in fixed}
    if target.is_amd and not solution.ping_pong:
        yield replace(solution, **plain)  # type: ignore[arg-type]


def _with_fewer_rows(solution: Solution, fast_axis: str) -> Iterator[Solution]:
    m, n, _ = solution.tile
    rows, length = (n, m) if fast_axis == "m" else (m, n)
    while rows % 2 == 0:
        rows, length = rows // 2, length * 2
        yield replace(solution, tile=(length, rows, 1) if fast_axis == "m" else (rows, length, 1))


def _elementwise(
    command: Command, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Solution:
    """Full-width accesses, two to a thread if there is work enough, on as few rows as fill them."""
    waves = fixed.get("waves", (ELEMENTWISE_THREADS // target.wave_size, 1))
    threads = math.prod(fixed.get("workgroup_size") or (*waves, target.wave_size))
    fast = command.fast_axis
    vector = command.vector_length
    vectors = math.prod(sizes[axis] for axis in command.axes) // vector
    repeats = 2 if vectors >= 8 * threads * target.compute_units and len(command.nodes) < 64 else 1
    across = threads
    if "m" in command.axes and "n" in command.axes:
        transposed = any(t.unit not in (fast, None) and fast in t.axes for t in command.elementwise)
        wanted = 4 if transposed else -(-sizes[fast] // vector)
        across = min(
            d for d in range(1, threads + 1) if threads % d == 0 and d >= min(wanted, threads)
        )
        extents = (across * vector, threads // across * repeats)
    else:
        extents = (across * vector * repeats, 1)
    m, n = extents if fast == "m" else extents[::-1]
    return Solution(**{"tile": (m, n, 1), "waves": waves, **fixed})
