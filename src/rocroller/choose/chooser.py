"""Picks a Solution for a problem, by rule and with no search on a device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from rocroller.choose import direct, ordered_rows, several
from rocroller.choose.invariance import settled
from rocroller.choose.makers import rules_of
from rocroller.choose.order import Order
from rocroller.command import AnyCommand, Command, Family
from rocroller.command.tensor import USUAL_SIZE
from rocroller.errors import Error, UnsupportedError
from rocroller.kernels import module_of
from rocroller.solution.solution import Solution
from rocroller.target import Target, lookup

_ALL = 1000  # of a short list
_NO_PIPELINE = {"stages": 1, "prefetch": 0, "lds_prefetch": 0}


def choose(
    command: AnyCommand, arch: Target | str, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Solution:
    target = lookup(arch)
    given = Solution.from_dict(fixed)
    fixed = {
        field.name: getattr(given, field.name) for field in fields(given) if field.name in fixed
    }
    if missing := [a for a in command.sizes if a in command.deciding_sizes and a not in sizes]:
        raise Error(
            f"choosing a Solution needs the size of {', '.join(missing)}; add it to `sizes`"
        )
    if not isinstance(command, Command):
        return shortlist(command, target, sizes, 1, fixed)[0]
    sizes = {axis: int(sizes.get(axis, 1)) for axis in "bmnk"}
    if command.products:
        return shortlist(command, target, sizes, 1, fixed)[0]
    _, fixed = settled(command, target, sizes, fixed)
    return (ordered_rows if fixed.get("fixed_order") else direct).choose(
        command, target, sizes, fixed
    )


def shortlist(
    command: AnyCommand,
    target: Target,
    sizes: Mapping[str, int],
    count: int,
    fixed: Mapping[str, Any] | None = None,
    most_results: float = math.inf,
) -> list[Solution]:
    """The Solutions for products or attention that the rule ranks highest, the best first.

    Their tiles have at most `most_results` elements, if there are any so small.
    """
    order, fixed = settled(command, target, sizes, fixed or {})
    if not isinstance(command, Command):
        return _listed(command, target, sizes, fixed, order)[:count]
    rules, request = rules_of(target, "gemm"), (command, target, sizes, fixed, count, most_results)
    if command.products[1:]:
        return several.ranked(rules.ranked, rules.check, *request)
    return list(rules.ranked(*request))


def fallbacks(
    solution: Solution,
    command: AnyCommand,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
) -> Iterator[Solution]:
    """What to try when the chosen `solution` is refused. Each asks for less than the last.

    A smaller tile takes fewer registers, less LDS and less code, and spans fewer rows.
    """
    if not isinstance(command, Command):
        listed = shortlist(command, target, sizes, _ALL, fixed)
        yield from (each for each in listed if each != solution)
        return
    if not command.products:
        if "tile" not in fixed:
            yield from direct.smaller(solution, command)
        return
    if solution.deferred_stores and "deferred_stores" not in fixed:
        yield (solution := replace(solution, deferred_stores=0))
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


def _listed(
    command: Family,
    target: Target,
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
    order: Order,
) -> list[Solution]:
    """The family's candidates. Those that already have the `fixed` fields come first."""
    whole = {name: max(int(sizes.get(name, n)), 1) for name, n in command.usual_sizes.items()}
    if 0 in order.tile:  # its queries are those of a tile for one long sequence
        whole |= {"b": 1, "i": USUAL_SIZE}
    if listed := getattr(module_of(command.kind), "candidates", None):
        found = listed(command, target, whole)
    elif not (found := _planned(command, target, whole, order)):
        raise UnsupportedError(
            f"no {command.kind} kernel fits {target.name}; use smaller heads or pages"
        )
    if fixed.get("split_k", 1) > 1 or fixed.get("persistent"):  # a Solution has only one of them
        fixed = {"split_k": 1, "persistent": False, "workgroups": 0, **fixed}
    found = sorted(found, key=lambda each: replace(each, **fixed) != each)
    return list(dict.fromkeys(replace(each, **fixed) for each in found))


def _planned(
    command: Family, target: Target, sizes: Mapping[str, int], order: Order
) -> list[Solution]:
    """From a rule that asks one maker's planner, and so cannot stand beside the Program."""
    return list(rules_of(target, command.kind).candidates(command, target, sizes, order))
