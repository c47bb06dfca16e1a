"""What the tracer knows of each value, behind the operators that `Value` gives it.

Which of b, m and n each dimension becomes is known only when the function returns. Until then these
nodes are placeholders: `argument`, `gather` and `matmul`, which say where each dimension of a
parameter lies in the value; `concatenate`; `position`; `random`; `reduction`; `block_reduction`;
`groups`; and `number`, which the host computes for each call. A *place* is a dimension of the
value, counted from its end.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rocroller.command import Node, node
from rocroller.dtypes import DType
from rocroller.errors import Error
from rocroller.runtime.formulas import Guard, formula, literal

K, REDUCED = "k", "reduced"  # the places of dimensions that a product or a reduction has used up
GROUP, SOURCE_ROW = "group", "source row"  # and those that a grouped product picks from for a row
NO_ROW_SLICES = "offsets count all rows of a grouped product; slice those outside the function"
_NOT_THE_USERS = ("rocroller.", "numpy.", "torch.")
_PLACED: tuple[str, ...] = ("argument", "element", "gather", "matmul")
_PLACED += ("concatenate", "position", "random", "reduction")


class Cut(NamedTuple):
    """A slice of a dimension that has `length` elements."""

    length: int
    start: int
    extent: int
    step: int = 1

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.extent * self.step, self.step)


class Placement(NamedTuple):
    """Where each dimension of a parameter lies in a value: at a place, at one that a product uses
    up, at TABLE if it is gathered, or at None if a slice has left one element of it."""

    parameter: int
    places: tuple[Any, ...]
    own: tuple[int, ...] = ()  # for an operand of `@` that is no vector, the place of its m or n
    cuts: tuple[Cut | None, ...] = ()  # for each dimension, if any is sliced
    shape: tuple[int, ...] = ()  # the frame's dimension at each place, once that is known

    def moved(self, to: Mapping[Any, Any]) -> Placement:
        places = tuple(to.get(place, place) for place in self.places)
        return self._replace(places=places, own=_remaining(self.own, to))


class Extent(NamedTuple):
    """One dimension: its size for the examples, and what is broadcast to give it in a call: some
    dimensions of the parameters, and the `fixed` size of a slice or a concatenation."""

    example: int
    origins: frozenset[tuple[int, int]] = frozenset()
    fixed: int = 1

    @property
    def is_added(self) -> bool:
        """Whether it is always 1, and so no parameter has it."""
        return not self.origins and self.fixed == 1

    @property
    def formula(self) -> Node:
        if self.fixed != 1 or not self.origins:
            return literal(self.fixed)
        sizes = [formula("size", source=origin) for origin in sorted(self.origins)]
        return functools.reduce(functools.partial(formula, "broadcast"), sizes)


class Draw(NamedTuple):
    """One call of `rr.random_bits`, and where its dimensions now lie, counted from the end."""

    stream: int
    extents: tuple[Extent, ...]
    line: str
    places: tuple[int, ...]

    def moved(self, to: Mapping[Any, Any]) -> Draw:
        return self._replace(places=tuple(to.get(place, place) for place in self.places))


class Rows(NamedTuple):
    """One reduction: the rows' width, and where their other dimensions now lie."""

    op: str
    width: Extent
    places: tuple[int, ...]
    line: str
    shape: tuple[int, ...] = ()  # as a Placement's

    def moved(self, to: Mapping[Any, Any]) -> Rows:
        return self._replace(places=_remaining(self.places, to))


class RowBlocks(NamedTuple):
    """One reduction over blocks of the last dimension. Only results have one, so it never moves."""

    op: str
    width: Extent
    block: int
    shape: tuple[int, ...] = ()  # as a Placement's


class Position(NamedTuple):
    """Each element's own position along a place. Along None, it is 0."""

    place: Any

    @property
    def places(self) -> tuple[Any]:
        return (self.place,)

    def moved(self, to: Mapping[Any, Any]) -> Position:
        return Position(to.get(self.place, self.place))


class Joint(NamedTuple):
    """One concatenation: where it runs, and the length of each piece."""

    place: int
    lengths: tuple[int, ...]

    def moved(self, to: Mapping[Any, Any]) -> Joint:
        return self._replace(place=to.get(self.place, self.place))


def _remaining(places: Sequence[int], to: Mapping[Any, Any]) -> tuple[int, ...]:
    return tuple(new for place in places if (new := to.get(place, place)) is not None)


class LocatedError(Exception):
    """Found after the function has returned, but caused by the line that its message opens with."""


class Passed(NamedTuple):
    """The source of a `number` leaf: what the host computes, and what must hold if it is used."""

    formula: Node
    guards: tuple[Guard, ...] = ()


@dataclass
class TraceState:
    """What the values of one function share."""

    names: Sequence[str]
    float_type: DType  # of a value that is made from floats alone
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the examples'
    # For a dimension of a parameter, what a slice must start at a multiple of; None if none may.
    slice_steps: dict[tuple[int, int], int | None] = field(default_factory=dict)
    # The scaled and shuffled parameters, each with the dimension that must be K, if one must.
    k_dims: dict[int, int | None] = field(default_factory=dict)
    with_scales: set[int] = field(default_factory=set)  # these are floats, whatever their codes
    guards: dict[Node, str] = field(default_factory=dict)
    random_streams: int = 0
    attention: Any = None  # the AttentionCall, once the function has attended
    for_scores: bool = False  # while attention's mask or score function runs
    fixes_numbers: bool = False  # whether Python may ask for the value of any number


@dataclass(frozen=True, eq=False)
class Term:
    """An array or a scalar.

    Attributes:
        dtype: The type that it is stored as, if returned. Until then `node` may be wider.
        numpy_type: The type that NumPy would give it; None for a Python number, which has none.
        double: The same value in f64, where NumPy's type is that and ours is not. Tests, integers
            and f64 results are made from this one. Whatever does not use it costs nothing.
        formula: For a number that the host can compute, how. `example` is then its value.
        if_stored: The scalars that made it and must fit `dtype`, each with the user's line.
    """

    node: Node
    dtype: DType
    extents: tuple[Extent, ...]
    tracer: TraceState
    numpy_type: np.dtype | None
    double: Node | None = None
    formula: Node | None = None
    example: Any = None
    if_stored: tuple[tuple[Any, str], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(extent.example for extent in self.extents)

    def rearranged(self, sources: Sequence[int | None]) -> Term:
        """With dimension i taken from `sources[i]`, or of extent 1 where that is None.

        Any that is left out must have an extent of 1.
        """
        rank = len(self.extents)
        to: dict[int, int | None] = dict.fromkeys(range(-rank, 0))
        to |= {old - rank: new - len(sources) for new, old in enumerate(sources) if old is not None}
        extents = tuple(Extent(1) if old is None else self.extents[old] for old in sources)
        return replace(self.moved(to), extents=extents, formula=None if extents else self.formula)

    def moved(self, to: Mapping[Any, Any]) -> Term:
        """With the dimensions of its placeholders at other places."""

        def move(each: Node, args: tuple[Node, ...]) -> Node:
            placed = each.op in _PLACED
            source = tuple(part.moved(to) for part in each.source) if placed else each.source
            return node.node(each.op, each.dtype, args, source)

        moved, double = node.rebuild([self.node, self.double or self.node], move)
        return replace(self, node=moved, double=self.double and double)


def broadcast(*shapes: tuple[Extent, ...]) -> tuple[Extent, ...]:
    result = []
    for place in range(-max(map(len, shapes)), 0):
        extents = [shape[place] for shape in shapes if len(shape) >= -place]
        sizes = {extent.example for extent in extents} - {1}
        if len(sizes) > 1:
            shown = " and ".join(str(tuple(each.example for each in shape)) for shape in shapes)
            raise Error(f"the shapes {shown} do not broadcast together")
        origins = frozenset().union(*(extent.origins for extent in extents))
        fixed = next((extent.fixed for extent in extents if extent.fixed != 1), 1)
        result.append(Extent(sizes.pop() if sizes else 1, origins, fixed))
    return tuple(result)


def tracer_of(operands: Iterable[Any]) -> TraceState:
    tracers = [operand.tracer for operand in operands if isinstance(operand, Term)]
    if not tracers:
        raise Error("this works on the arguments of a function that is passed to rr.compile")
    if any(tracer is not tracers[0] for tracer in tracers):
        raise Error("a Value of another traced function is used here; pass it as an argument")
    return tracers[0]


def users_line(places: Iterable[tuple[Any, int]] | None = None) -> str:
    """As "file:line", the user's first among (frame, line) pairs: by default, the stack's."""
    import traceback

    for frame, line in traceback.walk_stack(sys._getframe()) if places is None else places:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_USERS):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""
