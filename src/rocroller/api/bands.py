"""Bands of M. One Solution serves a band, so that a server with every batch size needs few kernels.

Each function gives the top of the band that holds `m`, which is what the chooser is asked for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from rocroller.api.problem import Problem
from rocroller.command import Attention
from rocroller.layout import power_of_two_from
from rocroller.target import lookup

Bands: TypeAlias = Callable[[int, str], int]  # of M and the target


def coarse(m: int, arch: str) -> int:
    """Sixteen bands up to 8,192, since a model has many functions of its own to compile."""
    return _in_steps(m, 1 if m <= 128 else 2)


def fine(m: int, arch: str) -> int:
    """For plain products, whose kernels the whole model shares."""
    if not lookup(arch).is_amd:  # there the best tile was measured to follow M closely
        return _in_steps(m, 32)
    return _in_steps(m, 1 if m <= 1024 else 4)


def typical_sizes(problem: Problem, arch: str, bands: Bands) -> dict[str, int]:
    """With no product the chooser has few answers, so only a reduction's rows are rounded."""
    sizes = dict(problem.sizes)
    if isinstance(problem.command, Attention):  # whose keys grow by one at each step of decoding
        long = [axis for axis in ("j" if problem.command.pages else "ij") if sizes[axis] > 128]
        return sizes | {axis: _in_steps(sizes[axis], 8) for axis in long}
    if problem.command.groups and sizes["m"] < 16:  # so few rows say how many groups are read
        return sizes | {"m": power_of_two_from(sizes["m"])}
    if problem.command.products:
        return sizes | {"m": bands(sizes["m"], arch)}
    if problem.command.reductions:
        return sizes | {axis: power_of_two_from(sizes[axis]) for axis in sizes.keys() & {"b", "m"}}
    return sizes


def _in_steps(m: int, per_octave: int) -> int:
    return m + -m % max(power_of_two_from(m) // (2 * per_octave), 16)
