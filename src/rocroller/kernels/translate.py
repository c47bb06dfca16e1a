"""A Command's values for the elements of one tile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from rocroller.command import Command, Node, Tensor, node
from rocroller.command.expand import expand
from rocroller.command.tensor import TABLE
from rocroller.dtypes import bool_, u32
from rocroller.program.build import Builder, Tile, integer, iota, load, reduce_blocks, where, window
from rocroller.program.values import Span, Window

Subscripts = Mapping[str, Any]  # for each of the Command's axes, a Span or a position


def items(builder: Builder, command: Command, **extents: int) -> dict[str, Any]:
    """An item is one entry of the batch, and a tile along those of these axes that there are."""
    if command.groups:
        return dict(zip("bmn", builder.grouped_items(command.groups, **extents), strict=True))
    own = {axis: extents.get(axis) for axis in command.axes if axis in ("b", *extents)}
    return dict(zip(own, builder.items(None, **own), strict=True))


def window_at(tensor: Tensor, at: Subscripts) -> Window:
    own = {**at, "n": at["n"] // tensor.block} if tensor.block > 1 else at
    return window(tensor, *(own[axis] for axis in tensor.axes))


def values_at(roots: Iterable[Node], at: Subscripts, given: Mapping[Node, Tile]) -> list[Tile]:
    """`given` has the products and reductions, which the caller has computed."""
    roots, new = list(roots), {old: tile.node for old, tile in given.items()}
    for old in node.in_order(roots, given.__contains__):
        if old not in new:
            new[old] = _translated(old, tuple(new[arg] for arg in old.args), at)
    return [*map(Tile, expand(new[root] for root in roots))]


def store_outputs(
    builder: Builder,
    outputs: Iterable[tuple[Tensor, Node]],
    at: Subscripts,
    given: Mapping[Node, Tile],
) -> None:
    outputs = list(outputs)
    roots = [root for _, value in outputs for root in node.stored(value)]
    values = dict(zip(roots, values_at(roots, at, given), strict=True))
    for tensor, root in outputs:
        value, *position = (values[each] for each in node.stored(root))
        builder.store(window_at(tensor, {**at, TABLE: position[0]} if position else at), value)


def _translated(old: Node, args: tuple[Node, ...], at: Subscripts) -> Node:
    if old.op == "load":
        return _load(window_at(old.source, at), *map(Tile, args)).node
    if old.op == "gather":
        return load(window_at(old.source, {**at, TABLE: expand(args)[0]})).node
    if old.op == "reduce_blocks":
        return reduce_blocks(old.source.op, Tile(args[0]), at["n"], old.source.block).node
    if old.op == "index":
        place = at.get(old.source, 0)
        return node.bitcast((iota(place) if isinstance(place, Span) else integer(place)).node, u32)
    return node.node(old.op, old.dtype, args, old.source)


def _load(source: Window, unless_zero: Tile | None = None) -> Tile:
    """Only what the host knows can keep a tensor from being read."""
    if unless_zero is None or unless_zero.node.op == "scalar":
        return load(source, unless_zero)
    value = load(source)
    return where(unless_zero.astype(bool_), value.astype(value.dtype.wide), 0).astype(value.dtype)
