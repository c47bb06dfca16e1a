"""How a call's N-dimensional arrays map onto the axes of a Command.

The dimensions of the frame, and then those along which tables are gathered, are numbered from 0.
Each size of the Command, such as n or n2, is a *group* of them, slowest first. An array fits
without a copy if its strides let each group be walked as one axis.

A dimension that is never broadcast has a name in place of a number: a product's K, its groups,
the rows that it gathers from, and each of attention's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from rocroller import dtypes
from rocroller.api.blocks import WHOLE_DEPTH, Shares
from rocroller.api.host_part import HostPart
from rocroller.api.language.terms import GROUP, SOURCE_ROW, Cut, K
from rocroller.api.language.tracing import Piece
from rocroller.api.results import ScaledResult
from rocroller.command import SCALE_BLOCK, AnyCommand, Tensor
from rocroller.command.tensor import TABLE, axis_of
from rocroller.dtypes import DType, u8
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.runtime import View
from rocroller.runtime.view import dense_strides

Dim: TypeAlias = int | str | None  # a numbered dimension, a named one, or None for a 1
Extents: TypeAlias = Mapping[Dim, int]
SECOND_K = "k2"


class Use(NamedTuple):
    """Where an argument of the Command comes from."""

    name: str | None  # None if only the array's shape is used
    parameter: int
    part: str  # "data", or another of a Scaled's PARTS
    dims: tuple[Dim, ...] | None  # what each of the array's dimensions is; None for a number
    cuts: tuple[Cut | None, ...] = ()  # for each dimension, if it is a slice of the array
    shares: Shares = ()  # for scales, zeros, a global scale and a table of pages
    ordered_by: int | None = None  # the parameter whose `order` it is gathered by, along K

    def extents(self, of_data: Extents) -> Extents:
        """Scales have one element for each block."""
        pairs = zip(self.dims or (), self.shares, strict=False)
        own = {dim: ceil_div(of_data[dim], n or WHOLE_DEPTH) for dim, n in pairs if dim in of_data}
        return {**of_data, **own}

    def shape(self, whole: Sequence[Any]) -> tuple[Any, ...]:
        """The positions that it covers along each dimension."""
        cuts = self.cuts or (None,) * len(whole)
        shape = tuple(cut.extent if cut else n for cut, n in zip(cuts, whole, strict=True))
        if self.part != "data" or not self.shares:
            return shape
        return tuple(n * (share or 1) for n, share in zip(shape, self.shares, strict=True))


class NewArray(NamedTuple):
    """An array that a call returns, as it is made if the caller gives none."""

    shape: tuple[Any, ...]
    order: list[int]  # of its dimensions in memory, slowest first
    dtype: DType

    @property
    def view(self) -> View:
        return View(0, self.shape, dense_strides(self.shape, self.order), self.dtype)


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]
    uses: tuple[Use, ...]
    rank: int
    groups: Mapping[str, tuple[Dim, ...]]
    returns_tuple: bool
    absent: tuple[int, ...] = ()  # the parameters that must be None
    host: HostPart = field(default_factory=HostPart)
    results: tuple[tuple[Dim, ...], ...] = ()  # each output's dimensions, unless all have them all
    pieces: tuple[Piece, ...] = ()  # where each output lies, unless each is a whole result
    fixed: tuple[tuple[Dim, int], ...] = ()  # the dimensions that no array sets, as a slice's
    scaled: tuple[ScaledResult, ...] = ()
    orders: tuple[tuple[int, ...], ...] = ()  # of each result in memory, unless its axes say that

    @staticmethod
    def of_command(command: AnyCommand) -> Signature:
        """A parameter for each input, with one dimension per axis. Scales come with their data."""
        owners = {
            each: (side.tensor.name, part)
            for side in command.operands
            for each, part in ((side.scale, "scales"), (side.zero, "zeros"))
            if each
        }
        written = [tensor for tensor, _ in command.outputs]
        if both := [tensor.name for tensor in written if tensor in command.inputs]:
            raise Error(f"{both[0]} is read and written; name the two apart, and pass out=")
        inputs = [each for each in command.arguments if each not in written]
        names = tuple(each.name for each in inputs if each not in owners)
        numbered = [name for name in command.sizes if axis_of(name) in (*command.axes, TABLE)]
        dims: dict[str, Dim] = {name: dim for dim, name in enumerate(numbered)}
        dims |= {name: name for name in (K, *command.sizes) if name not in numbered}
        uses = []
        for each in inputs:
            owner, part = owners.get(each, (each.name, "data"))
            use = Use(each.name, names.index(owner), part, None)
            if isinstance(each, Tensor):
                use = use._replace(dims=tuple(dims[name] for name in each.sizes))
                shares = tuple(command.block(each, axis) for axis in each.axes)
                if each in owners or math.prod(shares) > 1:
                    use = use._replace(shares=shares)
            uses.append(use)
        groups = {axis: (dim,) for axis, dim in dims.items()}
        results = tuple(tuple(dims[name] for name in tensor.sizes) for tensor in written)
        return Signature(
            names, tuple(uses), len(numbered), groups, len(written) > 1, results=results
        )

    def to_data(self) -> dict[str, Any]:
        return {**vars(self), "groups": dict(self.groups), "host": self.host.to_data()}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Signature:
        uses = tuple(_use_from(*entry) for entry in data["uses"])
        groups = {axis: tuple(dims) for axis, dims in data["groups"].items()}
        parameters = tuple(map(str, data["parameters"]))
        rank, absent = int(data["rank"]), tuple(map(int, data["absent"]))
        host = HostPart.from_data(data["host"]) if data["host"] else HostPart()
        several, results = data["returns_tuple"], tuple(map(tuple, data["results"]))
        pieces = tuple(Piece(int(at), _cuts_from(cuts)) for at, cuts in data.get("pieces", ()))
        fixed = tuple((int(dim), int(extent)) for dim, extent in data.get("fixed", ()))
        scaled = tuple(
            ScaledResult(
                int(codes), dtypes.dtype(dtype).name, _whole_or_none(depth), bool(is_swapped)
            )
            for codes, dtype, depth, is_swapped in data.get("scaled", ())
        )
        orders = tuple(tuple(map(int, order)) for order in data.get("orders", ()))
        of_results = results, pieces, fixed, scaled, orders
        return Signature(parameters, uses, rank, groups, several, absent, host, *of_results)

    def result_dims(self, index: int) -> tuple[Dim, ...]:
        return self.results[index] if self.results else tuple(range(self.rank))

    def piece(self, index: int) -> Piece:
        return self.pieces[index] if self.pieces else Piece(index, ())

    def result(
        self, index: int, axes: Sequence[str], unit: str | None, dtype: DType, extents: Extents
    ) -> NewArray:
        """The whole of which an output is a piece. Extents may be PyTorch's symbols."""
        dims = self.result_dims(index)
        cuts = self.piece(index).cuts or (None,) * len(dims)
        pairs = zip(dims, cuts, strict=True)
        shape = tuple(cut.length if cut else extents.get(dim, 1) for dim, cut in pairs)
        order = list(self.orders[index]) if self.orders else self.memory_order(dims, axes, unit)
        return NewArray(shape, order, dtype)

    def new_results(self, command: AnyCommand, extents: Extents) -> list[NewArray]:
        return [
            self.result(i, x.sizes, x.unit, *self.as_stored(i, x.dtype, x.block, extents))
            for i, (x, _) in enumerate(command.outputs)
            if i == self.leader(i)
        ]

    def as_stored(
        self, index: int, dtype: DType, block: int, extents: Extents
    ) -> tuple[DType, Extents]:
        """Of an output's array. That has an element for each block, and bytes for packed codes."""
        if block == 1 and dtype.bits >= 8:
            return dtype, extents
        dim = self.result_dims(index)[-1]
        count = ceil_div(extents.get(dim, 1), block * dtype.group)
        if dtype.bits >= 8:
            return dtype, {**extents, dim: count}
        return u8, {**extents, dim: count * dtype.bytes_for(dtype.group)}

    def scaled_results(self, extents: Extents) -> list[tuple[ScaledResult, int]]:
        """Each with its K."""
        found = []
        for each in self.scaled:
            index = next(i for i in range(len(self.results)) if self.piece(i).result == each.codes)
            cut = (None, *self.piece(index).cuts)[-1]
            found.append((each, cut.length if cut else extents.get(self.result_dims(index)[-1], 1)))
        return found

    def leader(self, index: int) -> int:
        """The piece that a result is laid out for: the first of those with the most dimensions."""
        result = self.piece(index).result
        siblings = [other for other, piece in enumerate(self.pieces) if piece.result == result]
        return max(siblings, key=self._rank_of, default=index)

    def _rank_of(self, index: int) -> int:
        return sum(dim is not None for dim in self.result_dims(index))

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
        """`view` with one dimension for each of `axes`, or None if its strides forbid that.

        Here and below, `axes` are named by their sizes, as in `Tensor.sizes`.
        """
        sizes, unit = self.sizes(extents), _size_along(unit, axes)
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

    def memory_order(self, dims: Sequence[Dim], axes: Sequence[str], unit: str | None) -> list[int]:
        """An order for a new array's dimensions, slowest first, in which it collapses."""
        axes = sorted(axes, key=lambda name: (axis_of(name) == unit, axis_of(name) != TABLE))
        wanted = [dim for axis in axes for dim in self.groups[axis]]
        return sorted(
            range(len(dims)), key=lambda i: wanted.index(dims[i]) if dims[i] in wanted else -1
        )

    def dense(
        self,
        view: View,
        dims: Sequence[Dim],
        extents: Extents,
        axes: Sequence[str],
        unit: str | None,
    ) -> View:
        """The View of such a new array, at address 0."""
        shape = tuple(extents.get(dim, 1) for dim in dims)
        strides = dense_strides(shape, self.memory_order(dims, axes, unit))
        return View(0, shape, strides, view.dtype, view.gpu)

    def widened(self, dims: Sequence[Dim], axes: Sequence[str]) -> tuple[Dim, ...]:
        """`dims` after those of `axes` that it lacks: the dimensions of a copy that broadcasts."""
        return (*(dim for axis in axes for dim in self.groups[axis] if dim not in dims), *dims)


def _size_along(axis: str | None, names: Sequence[str]) -> str | None:
    return next((name for name in names if axis_of(name) == axis), None)


def _use_from(
    name: Any,
    parameter: Any,
    part: Any,
    dims: Any,
    cuts: Any = (),
    shares: Any = None,
    ordered_by: Any = None,
) -> Use:
    own = None if dims is None else tuple(dims)
    if shares is None:  # an older file, whose scales are MX's
        shares = [SCALE_BLOCK if is_depth(x) else 1 for x in own or () if part == "scales"]
    shares = tuple(map(_whole_or_none, shares))
    return Use(name, int(parameter), str(part), own, _cuts_from(cuts), shares, ordered_by)


def _whole_or_none(number: Any) -> int | None:
    return None if number is None else int(number)


def _cuts_from(data: Sequence[Any]) -> tuple[Cut | None, ...]:
    return tuple(Cut(*map(int, cut)) if cut else None for cut in data)


def walk(view: View, dims: Sequence[Dim], extents: Extents, group: Sequence[Dim]) -> int | None:
    """The one stride that visits a group's elements in order, if there is one."""
    own = {d: stride for d, n, stride in zip(dims, view.shape, view.strides, strict=True) if n > 1}
    steps = [(extents[dim], own.get(dim, 0)) for dim in group if extents.get(dim, 1) > 1]
    for (_, outer), (extent, inner) in pairwise(steps):
        if outer != extent * inner:
            return None
    stride = steps[-1][1] if steps else 0
    return stride if stride >= 0 else None


def is_named(dim: Dim) -> bool:
    return isinstance(dim, str)


def is_depth(dim: Dim) -> bool:
    """Whether a product may sum over it."""
    return is_named(dim) and dim not in (GROUP, SOURCE_ROW)
