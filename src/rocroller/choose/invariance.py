"""Batch invariance: one Order for all the problems that a row may be part of.

So no rule here may look at the number of rows or sequences, at an epilogue, a mask or an alignment.
docs/batch-invariance.md says why each field matters.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rocroller.choose import ordered_rows
from rocroller.choose.makers import rules_of
from rocroller.choose.order import FREE, Order
from rocroller.command import AnyCommand, Attention, Command
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.layout import largest_power_of_two
from rocroller.program.chains import FIXED_SHARE
from rocroller.solution import Solution
from rocroller.target import Target

_PAGED_PARTS = 8  # the workspace holds so many for each sequence, however short it is
_DENSE_PARTS = 1024  # the most that a Solution takes
_WINDOW_ROWS = 64  # of a tile that both makers have


def order_of(command: AnyCommand, target: Target, sizes: Mapping[str, int]) -> Order:
    """FREE if no order shows, as in a maximum or a sum of integers."""
    if isinstance(command, Attention):
        order = _of_attention(command, target, {**command.usual_sizes, **sizes})
    elif not isinstance(command, Command):
        return FREE
    elif any(product.dtype.kind == "float" for product in command.products):
        order = rules_of(target, "orders").of_products(command, target)
    elif any(x.source == "add" and x.dtype.kind == "float" for x in command.reductions):
        order = ordered_rows.order_of(command, target, sizes)
    else:
        return FREE
    return order._replace(fields={"fixed_order": True, **order.fields})


def settled(
    command: AnyCommand, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> tuple[Order, dict[str, Any]]:
    """The Order, if the `fixed` fields ask for one, and those with the Order's own among them."""
    if not fixed.get("fixed_order"):
        return FREE, dict(fixed)
    order = order_of(command, target, sizes)
    if needs := order.needs(fixed):
        raise Error(
            f"for batch invariance, this kernel needs {', '.join(needs)}; use that, or leave it "
            "to the chooser by giving the other fields as a dict"
        )
    others = {name: value for name, value in fixed.items() if name != "fixed_order"}
    return order, {**others, **order.fields}


def in_fixed_order(
    solution: Solution, command: AnyCommand, target: Target, sizes: Mapping[str, int]
) -> Solution:
    """A whole Solution with `fixed_order`. One that sums in another order is refused."""
    stated = {name: value for name, value in vars(solution).items() if value is not None}
    return replace(solution, **settled(command, target, sizes, stated | {"fixed_order": True})[1])


def _of_attention(command: Attention, target: Target, sizes: Mapping[str, int]) -> Order:
    """Only decoding is split. A prompt of one token is not decoding, since it may be padded."""
    pages = command.pages
    is_decoding = not pages.query_starts if pages else sizes["i"] == 1 < sizes["j"]
    fields, tile = rules_of(target, "orders").of_attention(command, target, is_decoding)
    if pages and pages.query_starts and command.window and pages.slots % tile[1][0]:
        # Its blocks of keys count from the page that the tile's first query sees.
        heads = largest_power_of_two(max(sizes["h"] // max(sizes["kv"], 1), 1), _WINDOW_ROWS)
        tile = {**tile, 0: (_WINDOW_ROWS // heads,)}
    return Order({**fields, "split_k": _parts(command, sizes["j"]) if is_decoding else 1}, tile)


def _parts(command: Attention, keys: int) -> int:
    """The device cuts each sequence by its own length: into parts of FIXED_SHARE keys if that many
    are launched, so that any number which is enough gives the same bits."""
    enough = max(ceil_div(keys, FIXED_SHARE), 1)
    return min(enough, _PAGED_PARTS if command.pages else _DENSE_PARTS)
