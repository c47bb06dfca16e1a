"""The kernel for a problem whose Solution nobody named: the first candidate that can be used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from rocroller import logs, settings, trace
from rocroller.choose.chooser import choose, fallbacks
from rocroller.choose.invariance import in_fixed_order
from rocroller.command import AnyCommand
from rocroller.contract import shape_predicates
from rocroller.errors import Error, InternalError, OutOfRegistersError
from rocroller.runtime import tuning_table
from rocroller.runtime.device import Emulator
from rocroller.runtime.launch import symbol_values
from rocroller.runtime.launcher import Launcher
from rocroller.runtime.view import View
from rocroller.solution import Solution
from rocroller.target import Target, lookup

_MAX_CHOICES = 4096


def tuned(command: AnyCommand, target: Target, sizes: Mapping[str, int]) -> Iterator[Solution]:
    """The tuning table's Solution, unless the settings rule it out."""
    for solution in _in_table(command, target, sizes):
        try:
            yield stated(solution, command, target, sizes)
        except Error as error:
            logs.write("verbose", f"the tuning table's {solution} is passed over: {error}")


def stated(
    solution: Solution, command: AnyCommand, target: Target, sizes: Mapping[str, int]
) -> Solution:
    """A whole Solution that the chooser did not pick, as the settings need it."""
    if settings.get("batch_invariant"):
        return in_fixed_order(solution, command, target, sizes)
    return solution


def _in_table(command: AnyCommand, target: Target, sizes: Mapping[str, int]) -> Iterator[Solution]:
    """The entry for this very device, or else that for the whole chip."""
    whole = lookup(target.arch)
    if found := tuning_table.tuned(command, target, sizes):
        yield found
    elif target != whole and (found := tuning_table.tuned(command, whole, sizes)):
        logs.notice(
            f"the tuning table's entry is for {whole.compute_units} compute units, and this GPU "
            f"has {target.compute_units}; run `rocroller tune` on it for one that suits"
        )
        yield found


def chosen(
    command: AnyCommand, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Iterator[Solution]:
    """The chooser's Solution, then ever smaller ones. `fixed` fields are kept."""
    if scheduler := settings.get("scheduler"):
        fixed = {"scheduler": scheduler, **fixed}
    if settings.get("batch_invariant"):
        if not fixed.get("fixed_order", True):
            raise Error(
                "batch_invariant needs fixed_order; leave the field out, or the setting off"
            )
        fixed = {**fixed, "fixed_order": True}
    sizes = dict.fromkeys("bmnk", 1) | dict(sizes)
    with trace.range("choose"):
        first = _first_choice(command, target, tuple(sizes.items()), tuple(fixed.items()))
    yield first
    yield from fallbacks(first, command, target, sizes, fixed)


@lru_cache(_MAX_CHOICES)
def _first_choice(command: AnyCommand, target: Target, sizes: Any, fixed: Any) -> Solution:
    return choose(command, target, dict(sizes), dict(fixed))


def first_usable(
    candidates: Iterable[Solution],
    build: Callable[[Solution], Launcher],
    target: Target,
    sizes: Mapping[str, int],
    views: Mapping[str, View],
) -> Launcher:
    """The first kernel that can be built, and whose predicates take these sizes and tensors.

    If none takes them, it is the first that was built, which says why when it is called.
    """
    built: list[Launcher] = []
    errors: list[Error] = []
    for solution in candidates:
        try:
            launcher = build(solution)
        except InternalError:
            raise
        except Error as error:
            is_repeated = errors and str(error) == str(errors[-1])
            if is_repeated and not isinstance(error, OutOfRegistersError):
                break  # since the Solution is not the cause
            errors.append(error)
            logs.write("verbose", f"{solution} is passed over: {error}")
            continue
        if not (needs := _own_needs(launcher, target, sizes, views)):
            return launcher
        built.append(launcher)
        logs.write("verbose", f"{solution} is passed over: it needs {needs[0]}")
    if built:
        return built[0]
    raise errors[-1]


def _own_needs(
    launcher: Launcher, target: Target, sizes: Mapping[str, int], views: Mapping[str, View]
) -> list[str]:
    """What the kernel needs and the problem lacks, but for what any Solution would need."""
    command = launcher.generated.command
    scalars = {argument.name: 1 for argument in command.arguments}
    values = symbol_values(command, sizes, views, scalars) | {"workspace.address": 0}
    values |= launcher.launch_parameters(Emulator(target.arch, target.compute_units))
    if not (needs := launcher.refusals(values)):
        return []
    common = {predicate.need for predicate in shape_predicates(command)}
    return [need for need in needs if need not in common]
