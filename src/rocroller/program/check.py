"""What every Program must satisfy. A fault here is its writer's, never a user's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rocroller import expr
from rocroller.command import Node
from rocroller.command.node import COMPARISONS, PRIMITIVES, REDUCTIONS, in_order
from rocroller.dtypes import bool_, i32
from rocroller.errors import InternalError
from rocroller.expr import Int
from rocroller.program.ir import Loop, Program, Store, roots_of
from rocroller.program.values import (
    GROUP,
    GROUP_END,
    Carried,
    FromMemory,
    Reduction,
    Start,
    Window,
    axes_of,
    integers_of,
    symbols_of,
)

_UNTYPED = ("constant", "scalar", "iota", "integer", "convert", "encode", "bitcast", "word")


def check(program: Program) -> None:
    _require(bool(program.stores), "it stores nothing")
    for span in program.spans:
        one_extent = span.extent == program.extents[span.axis] > 0
        _require(one_extent, f"the axis {span.axis} has two extents")
    for window in program.windows:
        _check_window(window)
    for node in program.nodes:
        if not _is_typed(node):
            _require(False, f"{node} cannot take {node.args}")
    known: set[object] = {Start(axis) for axis in program.items}
    known |= {Start(GROUP), Start(GROUP_END)} if program.groups else set()
    apart = [axis for axis in program.items if program.ends.get(axis) != 1]
    for statement in program.statements:
        if isinstance(statement, Loop):
            _check_loop(statement, known, list(program.items))
            known |= {*statement.carried("result")}
        else:
            _check_stores([statement], known, apart)


def _check_window(window: Window) -> None:
    name = window.tensor.name
    _require(len({*window.span_axes}) == len(window.spans), f"{name} has one span twice")
    _require(all(x.dtype is i32 for x in window.gathers), f"{name} needs i32 positions")


def _is_typed(node: Node) -> bool:
    types = [arg.dtype for arg in node.args]
    if node.op in PRIMITIVES:
        count, allowed = PRIMITIVES[node.op]
        result = bool_ if node.op in COMPARISONS else types[0]
        return types == [types[0]] * count and types[0] in allowed and node.dtype is result
    if node.op == "select":
        return types == [bool_, node.dtype, node.dtype]
    if isinstance(node.source, Reduction):
        op = node.source.op
        return op in REDUCTIONS and node.dtype in PRIMITIVES[op][1] and types == [node.dtype]
    if node.op == "dot":
        has_axis = [node.source.axis in axes_of(arg) for arg in node.args[:3]]
        are_scales = len(types) in (3, 5) and all(x.kind == "float" for x in types[3:])
        return has_axis == [False, True, True] and types[0] is node.dtype and are_scales
    if node.op == "load":
        return node.dtype is node.source.tensor.dtype
    return node.op in _UNTYPED or (isinstance(node.source, Carried) and node.dtype is not bool_)


def _check_loop(loop: Loop, known: set[object], item_axes: list[str]) -> None:
    axis = loop.span.axis
    _require(axis not in item_axes, f"{axis} is an axis of both the items and a loop")
    _require(expr.bounds(loop.first)[0] >= 0, f"the loop over {axis} may start below 0")
    _check_defined(loop.init, known, loop.integers)
    _check_state(loop, loop.init)
    inside = known | {Start(axis), *loop.state}
    for trip in loop.trips:
        _check_defined(trip.next, inside)
        _check_state(loop, trip.next)
        _check_stores(trip.stores, inside, [*item_axes, axis])
        _require(not (trip.stores and loop.merge), f"the loop over {axis} stores, and may be split")
    if loop.merge:
        _check_defined(loop.merge, known | {*loop.carried("left"), *loop.carried("right")})
        _check_state(loop, loop.merge)


def _check_state(loop: Loop, values: Sequence[Node]) -> None:
    _require(len(values) == len(loop.state), f"a loop carries {len(loop.state)}, not {len(values)}")
    for state, value in zip(loop.state, values, strict=True):
        axes = {*axes_of(state)} - {loop.span.axis}
        fits = value.dtype is state.dtype and axes >= {*axes_of(value), *axes_of(state)}
        _require(fits, f"{value} over {axes_of(value)} cannot be {state} over {axes_of(state)}")


def _check_stores(stores: Sequence[Store], known: set[object], apart: list[str]) -> None:
    """Items, and a loop's trips, must store to different places along the axes `apart`."""
    for store in stores:
        window, value, name = store.window, store.value, store.window.tensor.name
        _check_defined(roots_of([store]), known, window.integers)
        _require(value.dtype is window.tensor.dtype, f"{name} is not {value.dtype}")
        _require({*axes_of(value)} <= {*window.axes}, f"{name} lacks an axis of its value")
        starts = [*window.points.values(), *(span.start for span in window.spans.values())]
        in_starts = set().union(*map(symbols_of, starts))
        for axis in apart:
            is_apart = axis in window.axes or Start(axis) in in_starts
            _require(is_apart, f"{name} is stored again at each step along {axis}")


def _check_defined(roots: Iterable[Node], known: set[object], integers: Iterable[Int] = ()) -> None:
    integers = list(integers)
    for node in in_order(roots):
        if isinstance(node.source, Carried):
            _require(node in known, f"{node} is used where its loop does not give it")
        integers += integers_of(node)
    for name in set().union(*map(symbols_of, set(integers))):
        if isinstance(name, FromMemory):
            is_single = not name.window.axes and name.window.tensor.dtype is i32
            _require(is_single, f"an index from {name.window.tensor.name} must be one i32")
        elif isinstance(name, Start):
            _require(name in known, f"the axis {name.axis} is used outside its loop")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InternalError(f"the tile program is malformed: {fault}; please report it")
