"""Taking the elements that an array of integers names. One that is out of range names a 0.

Like a slice, a gather is pushed down to the arguments, which the kernel then reads as tables.
"""

from __future__ import annotations

from dataclasses import replace

from rocroller.api.language import numbers, operations, slices
from rocroller.api.language.terms import Cut, Extent, Term, broadcast, users_line
from rocroller.command import Node, node
from rocroller.command.tensor import TABLE
from rocroller.dtypes import bool_, i32, i64
from rocroller.errors import Error
from rocroller.runtime.formulas import formula

_WAY_OUT = "compute it in a kernel of its own"
_NO_TABLES = {
    "matmul": "a product",
    "random": "random numbers",
    "gather": "a table along a second axis",
}


def taken_along(x: Term, ids: Term, place: int) -> Term:
    """As `np.take_along_axis`, for `ids` of no greater rank. Elsewhere the two broadcast."""
    positions = _as_positions(ids)
    result = at_positions(x, positions, place)
    if (x.node.op, result.node.op) == ("argument", "gather"):  # the load itself gives 0
        return result
    is_before_end = operations.apply("lt", positions, numbers.size(x.tracer, x.extents[place]))
    inside = operations.apply("and", operations.apply("le", 0, positions), is_before_end)
    zero = False if x.dtype is bool_ else 0
    return replace(operations.where(inside, result, zero), dtype=x.dtype)


def at_positions(x: Term, positions: Term, place: int) -> Term:
    """The same for i32 positions. Where one is out of range, the result means nothing."""
    if any(each.op in ("reduction", "matmul") for each in node.in_order([positions.node])):
        raise Error(f"an index cannot come from a reduction or a product; {_WAY_OUT}")
    *earlier, (last, cuts) = slices.split(x, [place])
    result = _from_piece(last, positions, place, cuts[place])
    for piece, cuts in reversed(earlier):
        cut = cuts[place]
        assert cut
        is_there = operations.apply("lt", positions, cut.positions.stop)
        result = operations.where(is_there, _from_piece(piece, positions, place, cut), result)
    return replace(result, dtype=x.dtype)


def _from_piece(x: Term, positions: Term, place: int, cut: Cut | None) -> Term:
    if cut and cut.start:
        positions = operations.apply("sub", positions, cut.start)
    own = positions.extents
    varying = {each for each in range(-len(own), 0) if not own[each].is_added}

    def gathered(each: Node, args: tuple[Node, ...]) -> Node:
        is_along = each.op in (*_NO_TABLES, "argument", "position", "reduction") and any(
            place in one.places for one in each.source
        )
        if not is_along and not slices.has_grouped_rows(each, place):
            return node.node(each.op, each.dtype, args, each.source)
        if each.op == "argument":
            return _table(each, positions.node, place, x)
        if each.op == "position":
            return positions.node
        if each.op == "reduction":
            (rows,) = each.source
            places = tuple(sorted({*rows.places} - {place} | varying))
            return node.node(each.op, each.dtype, args, (rows._replace(places=places),))
        raise Error(f"a kernel cannot gather from {_NO_TABLES[each.op]}; {_WAY_OUT}")

    # A grouped product takes the rows of a scaled argument. Any other use refuses them.
    whole = x.node if x.node.op == "argument" else operations.usable(x)
    value, double = node.rebuild([whole, x.double or x.node], gathered)
    others = list(x.extents)
    others[place] = Extent(1)
    extents = broadcast(tuple(others), own)
    return replace(x, node=value, double=x.double and double, extents=extents)


def _table(argument: Node, positions: Node, place: int, x: Term) -> Node:
    (placement,), tracer, count = argument.source, x.tracer, x.extents[place]
    parameter, dim = origin = placement.parameter, placement.places.index(place)
    if tracer.shapes[parameter][dim] == 1 != count.example:
        return node.node("argument", argument.dtype, (), (placement.moved({place: None}),))
    if origin in count.origins and count != Extent(count.example, frozenset({origin})):
        is_whole = formula("eq", formula("size", source=origin), count.formula)
        need = f"{tracer.names[parameter]} not to be broadcast where {users_line()} gathers from it"
        tracer.guards.setdefault(is_whole, need)
    return node.node("gather", argument.dtype, (positions,), (placement.moved({place: TABLE}),))


def _as_positions(ids: Term) -> Term:
    """As i32. What does not fit becomes negative, and so stays out of range."""
    if ids.dtype.kind not in ("int", "uint"):
        way = "use rr.where" if ids.dtype is bool_ else "convert it with .astype"
        raise Error(f"an index must be an integer, not {ids.dtype}; {way}")
    positions = operations.cast(ids if ids.dtype is i64 else operations.cast(ids, ids.dtype), i32)
    if ids.dtype is not i64:
        return positions
    low, high = node.words(ids.node)
    fits = node.apply("eq", high, node.constant(0, i32))
    return replace(positions, node=node.select(fits, low, node.constant(-1, i32)))
