"""How a call's N-dimensional arrays map onto the axes of a Command.

The result's dimensions, with any that is reduced, are numbered from 0. Each of b, m and n is a
*group* of them, slowest first. An array fits without a copy if its strides let each group be
walked as one axis.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from rocroller.api.host_part import HostPart
from rocroller.api.language.terms import K
from rocroller.api.language.tracing import identifier
from rocroller.command import SCALE_BLOCK, Command, Scalar
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.runtime import View
from rocroller.runtime.c_formulas import CFormulas
from rocroller.runtime.formulas import formula
from rocroller.runtime.view import dense_strides

Dim: TypeAlias = int | str | None  # a dimension of the result, K, or None for an extent of 1
Extents: TypeAlias = Mapping[Dim, int]


class Use(NamedTuple):
    """Where an argument of the Command comes from."""

    name: str | None  # None if only the array's shape is used
    parameter: int
    part: str  # "data" or "scales"
    dims: tuple[Dim, ...] | None  # what each of the array's dimensions is; None for a number


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]
    uses: tuple[Use, ...]
    rank: int
    groups: Mapping[str, tuple[Dim, ...]]
    returns_tuple: bool
    absent: tuple[int, ...] = ()  # the parameters that must be None
    host: HostPart = field(default_factory=HostPart)
    results: tuple[tuple[Dim, ...], ...] = ()  # each one's dimensions, unless all have them all

    @staticmethod
    def of_command(command: Command) -> Signature:
        """A parameter for each input, with one dimension per axis. Scales come with their data."""
        owners = {side.scale: side.tensor.name for side in command.operands if side.scale}
        written = [tensor for tensor, _ in command.outputs]
        loaded = [each.source for each in command.nodes if each.op == "load"]
        if both := [tensor.name for tensor in written if tensor in loaded]:
            raise Error(f"{both[0]} is read and written; name the two apart, and pass out=")
        inputs = [each for each in command.arguments if each not in written]
        names = tuple(each.name for each in inputs if each not in owners)
        dims: dict[str, Dim] = {axis: dim for dim, axis in enumerate(command.axes)} | {K: K}
        uses = tuple(
            Use(
                each.name,
                names.index(owners.get(each, each.name)),
                "scales" if each in owners else "data",
                None if isinstance(each, Scalar) else tuple(dims[axis] for axis in each.axes),
            )
            for each in inputs
        )
        groups = {axis: (dim,) for axis, dim in dims.items()}
        results = tuple(tuple(dims[axis] for axis in tensor.axes) for tensor in written)
        return Signature(names, uses, len(command.axes), groups, len(written) > 1, results=results)

    def to_data(self) -> dict[str, Any]:
        return {**vars(self), "groups": dict(self.groups), "host": self.host.to_data()}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Signature:
        uses = [
            Use(name, int(parameter), str(part), None if dims is None else tuple(dims))
            for name, parameter, part, dims in data["uses"]
        ]
        groups = {axis: tuple(dims) for axis, dims in data["groups"].items()}
        parameters = tuple(map(str, data["parameters"]))
        rank, absent = int(data["rank"]), tuple(map(int, data["absent"]))
        host = HostPart.from_data(data["host"]) if data["host"] else HostPart()
        several, results = data["returns_tuple"], tuple(map(tuple, data["results"]))
        return Signature(parameters, tuple(uses), rank, groups, several, absent, host, results)

    def result_dims(self, index: int) -> tuple[Dim, ...]:
        return self.results[index] if self.results else tuple(range(self.rank))

    def in_c(self, command: Command) -> CFormulas:
        """The host's part, for a header whose caller gives only the sizes b, m, n and k."""
        axis_of = {dims[0]: axis for axis, dims in self.groups.items() if len(dims) == 1}
        axes = {
            formula("size", source=(use.parameter, index)): axis_of[dim]
            for use in self.uses
            for index, dim in enumerate(use.dims or ())
            if use.part == "data" and dim in axis_of
        }
        formulas = self.host.scalars
        scalars = {
            x: formulas[x.name]
            for x in command.arguments
            if isinstance(x, Scalar) and x.name in formulas
        }
        names = [identifier(name, f"arg{index}") for index, name in enumerate(self.parameters)]
        return CFormulas(scalars, self.host.guards, names, axes)

    def sizes(self, extents: Extents) -> dict[str, int]:
        return {
            axis: math.prod(extents.get(dim, 1) for dim in dims)
            for axis, dims in self.groups.items()
        }

    def collapse(
        self,
        view: View,
        dims: Sequence[Dim],
        extents: Extents,
        axes: Sequence[str],
        unit: str | None,
    ) -> View | None:
        """`view` with one dimension for each of `axes`, or None if its strides forbid that."""
        sizes = self.sizes(extents)
        strides = [walk(view, dims, extents, self.groups[axis]) for axis in axes]
        shape = tuple(sizes[axis] for axis in axes)
        scattered = unit and sizes[unit] > 1 and strides[axes.index(unit)] != 1
        if 0 not in shape and (None in strides or scattered):
            return None
        # An axis of extent 1 may have any stride. It gets one that back ends take for granted.
        line = sizes[unit] + -sizes[unit] % (4 if view.dtype.bits < 8 else 1) if unit else 1
        steps = [
            1 if axis == unit else (stride or 0) if sizes[axis] > 1 else line
            for axis, stride in zip(axes, strides, strict=True)
        ]
        return view._replace(shape=shape, strides=tuple(steps))

    def memory_order(self, dims: Sequence[Dim], unit: str | None) -> list[int]:
        """An order for a new array's dimensions, slowest first, in which it collapses."""
        axes = sorted(self.groups, key=lambda axis: axis == unit)
        wanted = [dim for axis in axes for dim in self.groups[axis]]
        return sorted(
            range(len(dims)), key=lambda i: wanted.index(dims[i]) if dims[i] in wanted else -1
        )

    def dense(self, view: View, dims: Sequence[Dim], extents: Extents, unit: str | None) -> View:
        """The View of such a new array, at address 0."""
        shape = tuple(extents.get(dim, 1) for dim in dims)
        strides = dense_strides(shape, self.memory_order(dims, unit))
        return View(0, shape, strides, view.dtype, view.gpu)

    def widened(self, dims: Sequence[Dim], axes: Sequence[str]) -> tuple[Dim, ...]:
        """`dims` after those of `axes` that it lacks: the dimensions of a copy that broadcasts."""
        return (*(dim for axis in axes for dim in self.groups[axis] if dim not in dims), *dims)


def walk(view: View, dims: Sequence[Dim], extents: Extents, group: Sequence[Dim]) -> int | None:
    """The one stride that visits a group's elements in order, if there is one."""
    own = {d: stride for d, n, stride in zip(dims, view.shape, view.strides, strict=True) if n > 1}
    steps = [(extents[dim], own.get(dim, 0)) for dim in group if extents.get(dim, 1) > 1]
    for (_, outer), (extent, inner) in pairwise(steps):
        if outer != extent * inner:
            return None
    stride = steps[-1][1] if steps else 0
    return stride if stride >= 0 else None


def extents_of_part(extents: Extents, part: str) -> Extents:
    """Scales have one element for each block of K."""
    return {**extents, K: ceil_div(extents[K], SCALE_BLOCK)} if part == "scales" else extents
