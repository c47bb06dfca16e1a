"""What the grouped products of one traced function must share, to be one Command."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.api.arguments import Argument, cut_view
from rocroller.api.commands import scale_places
from rocroller.api.language.terms import GROUP, NO_ROW_SLICES, SOURCE_ROW, Placement
from rocroller.api.signature import Dim
from rocroller.command import Groups, Node, node
from rocroller.command.tensor import GATHERED_ROWS
from rocroller.dtypes import bool_, f32
from rocroller.errors import Error

SIZES = {"b": GROUP, GATHERED_ROWS: SOURCE_ROW}  # the dimension that each is


def extents(products: Sequence[Node], examples: Sequence[Argument]) -> dict[Dim, int]:
    """The number of groups, and of the rows that are gathered from. Plain products have neither."""
    if not any(each.args for each in products):
        return {}
    if not all(each.args for each in products):
        raise Error("one kernel cannot have both rr.grouped_matmul and @; compile one for each")
    if len({each.args[0].args[0] for each in products}) > 1:
        raise Error("one kernel's grouped products have the same offsets; compile one for each")
    if not all(each.source[0].own for each in products):
        raise Error(NO_ROW_SLICES)
    kinds = {
        (a.own, groups.args, _extent(a, SOURCE_ROW, examples))
        for (groups,), (a, _) in ((each.args, each.source) for each in products)
    }
    if len(kinds) > 1:
        raise Error("one kernel's grouped products have the same rows; compile one for each")
    (a, b), (groups,) = products[0].source, products[0].args
    found: dict[Dim, int] = {GROUP: _extent(b, GROUP, examples)}
    return found | ({SOURCE_ROW: _extent(a, SOURCE_ROW, examples)} if groups.args[1:] else {})


def with_scales_gathered(
    products: Sequence[Node], examples: Sequence[Argument], names: Sequence[str]
) -> list[Argument]:
    """The examples. Only the loop gathers, so that must apply the scales of such rows."""
    changed = list(examples)
    for a in (each.source[0] for each in products if SOURCE_ROW in each.source[0].places):
        dim, name = a.places.index(SOURCE_ROW), names[a.parameter]
        changed[a.parameter] = scale_places.gathered_along(examples[a.parameter], dim, name)
    return changed


def stated(groups: Node) -> Groups:
    """For a `groups` node whose arguments are a Command's."""
    ends, *rows = groups.args
    return Groups(ends.source, rows[0] if rows else None)


def inside_groups(factor: Node, groups: Node) -> Node:
    """0 after the last group, where a row's own scale may be anything. There the end loads as 0."""
    has_group = node.convert(groups.args[0], bool_)
    return node.select(has_group, node.convert(factor, f32), node.constant(0, f32))


def _extent(placement: Placement, place: str, examples: Sequence[Argument]) -> int:
    shape = cut_view(examples[placement.parameter]["data"].view, placement.cuts).shape
    return shape[placement.places.index(place)] if place in placement.places else 1
