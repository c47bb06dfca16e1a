"""How a function's results lie in one kernel.

A kernel has one frame, which the results and the reductions fill from its corner. Its last axis is
the one that reductions run along, and a result may lack that. At each place of the frame, all that
have the same extent for the examples share one *dimension*, and must agree in every call. The
largest are numbered by their places, from 0, and any others after those.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rocroller.api.language import reductions
from rocroller.api.language.terms import REDUCED, Extent, LocatedError, Term, broadcast
from rocroller.command import Node, node
from rocroller.errors import Error
from rocroller.runtime.formulas import Guard, formula, literal

Shape = tuple[int, ...]  # a dimension for each place of the frame
Dims = tuple[int | None, ...]  # those that a result has, with None for an extent of 1

_FREE_ELEMENTS, _MOST_IDLE = 2**20, 8  # a larger frame may be so many times its largest result


class Output(NamedTuple):
    """What is stored to one array. Each placeholder in `value` says which Shape it is used in."""

    value: Node
    shape: Shape
    dims: Dims


class Frame:
    """Attributes:
    rank: The number of places.
    extents: Those of the dimensions.
    guards: That no call broadcasts a whole result, or a whole row.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        own_ranks = [len(term.extents) for term in terms]
        self._reductions = reductions.rows_in([term.node for term in terms])
        dropped = reductions.without_last_axis(terms)
        terms = [
            term.rearranged([*range(len(term.extents)), None]) if is_dropped else term
            for term, is_dropped in zip(terms, dropped, strict=True)
        ]
        self.rank = max(len(term.extents) for term in terms)
        filled = [self._filled(term) for term in terms]
        self._number(filled)
        self._located: dict[tuple[Node, Shape], Node] = {}
        self.outputs, self.guards = list[Output](), list[Guard]()
        for term, extents, own_rank in zip(terms, filled, own_ranks, strict=True):
            dims = [self._dims[place, extent.example] for place, extent in enumerate(extents)]
            shape = (*dims, self.rank - 1)[: self.rank]
            own = (*dims, None)[self.rank - len(term.extents) :][:own_rank]
            value = self._in_shape(term.moved({REDUCED: -1}).node, shape)
            self.outputs.append(Output(value, shape, own))
            self._need(extents, dims, "its results to have one shape")
        for rows in self._reductions:
            dim = self._dims[self.rank - 1, rows.width.example]
            self._need([rows.width], [dim], f"whole rows at {rows.line}")
        self._check_draws()
        self._check_groups()
        self._check_idle(filled)

    @property
    def shape(self) -> tuple[int, ...]:
        """The examples' extent for each dimension."""
        return tuple(extent.example for extent in self.extents)

    def _filled(self, term: Term) -> tuple[Extent, ...]:
        """Its extent at each place, but for the last if it has only one element for each row."""
        extents = (Extent(1),) * (self.rank - len(term.extents)) + term.extents
        if not self._reductions or extents[-1].example != 1:
            return extents
        has_rows_of_one = any(rows.width.example == 1 for rows in self._reductions)
        return extents if has_rows_of_one and not extents[-1].is_added else extents[:-1]

    def _number(self, filled: Sequence[Sequence[Extent]]) -> None:
        alike = defaultdict[tuple[int, int], list[Extent]](list)
        placed = [(self.rank - 1, rows.width) for rows in self._reductions]
        for place, extent in (*placed, *(pair for each in filled for pair in enumerate(each))):
            alike[place, extent.example].append(extent)
        largest = [max(key for key in alike if key[0] == place) for place in range(self.rank)]
        self._dims = {key: dim for dim, key in enumerate(dict.fromkeys([*largest, *alike]))}
        self.extents = tuple(broadcast(*((x,) for x in alike[key]))[0] for key in self._dims)

    def _in_shape(self, root: Node, shape: Shape) -> Node:
        new = self._located
        for each in node.in_order([root], lambda x: x.op == "reduction" or (x, shape) in new):
            if (each, shape) in new:
                continue
            source, inner = each.source, shape
            if each.op == "reduction":
                inner = (*shape[:-1], self._dims[self.rank - 1, source[0].width.example])
                self._in_shape(each.args[0], inner)
            if each.op in ("argument", "gather", "matmul", "reduction", "block_reduction"):
                source = tuple(one._replace(shape=inner) for one in source)
            args = tuple(new[arg, inner] for arg in each.args)
            new[each, shape] = node.node(each.op, each.dtype, args, source)
        return new[root, shape]

    def _need(self, extents: Sequence[Extent], dims: Sequence[int], need: str) -> None:
        whole = [self.extents[dim] for dim in dims]
        if set(extents) != set(whole):
            self.guards.append(Guard(formula("eq", _count(extents), _count(whole)), need))

    def _check_draws(self) -> None:
        """Random numbers follow the frame's positions, so a draw must have one for each of them."""
        nodes = node.in_order(output.value for output in self.outputs)
        draws = list(dict.fromkeys(each.source[0] for each in nodes if each.op == "random"))
        for draw in draws:
            count = math.prod(extent.example for extent in draw.extents)
            if count != math.prod(self.shape) or len(self.extents) > self.rank:
                problem = "random numbers and stochastic rounding must have the result's shape"
            elif sum(other.stream == draw.stream for other in draws) > 1:
                problem = "these random numbers are used in two orientations; return them first"
            else:
                need = f"the random numbers of {draw.line} to have the result's shape"
                self._need(draw.extents, range(self.rank), need)
                continue
            raise LocatedError(f"{draw.line}: {problem}")

    def _check_groups(self) -> None:
        """A row's position decides its group, so one row cannot stand for many."""
        nodes = node.in_order(output.value for output in self.outputs)
        for each in (each for each in nodes if each.op == "matmul" and each.args):
            rows, x = each.args[0].source, each.source[0]
            dims = [x.shape[place] for place in x.own]
            if any(self.extents[dim].example != rows.example for dim in dims):
                raise Error("a grouped product's one row cannot be broadcast; return the product")
            self._need([rows], dims, "its grouped product to have all the rows of the result")

    def _check_idle(self, filled: Sequence[Sequence[Extent]]) -> None:
        shapes = [tuple(extent.example for extent in each) for each in filled]
        widths = [rows.width.example for rows in self._reductions]
        rows = [(*shape[: self.rank - 1], width) for shape in shapes for width in widths]
        busy = max(map(math.prod, [*shapes, *rows]))
        if math.prod(self.shape[: self.rank]) > max(_MOST_IDLE * busy, _FREE_ELEMENTS):
            shown = " and ".join(map(str, dict.fromkeys(shapes)))
            raise Error(f"results of the shapes {shown} are too unlike; compile a kernel for each")


def _count(extents: Sequence[Extent]) -> Node:
    sizes = [extent.formula for extent in extents]
    return functools.reduce(functools.partial(formula, "mul"), sizes, literal(1))
