"""Which dimensions of a traced function become which of a Command's axes, for its examples."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rocroller.api.language.frames import Frame, Shape
from rocroller.api.signature import Dim, Extents, walk
from rocroller.errors import Error
from rocroller.runtime import View

Places = tuple[int, ...]  # of the frame, slowest first

_MAX_MERGED = 2**30  # elements along one axis, well inside what kernels can index


class Placed(NamedTuple):
    """An example, what each of its dimensions is, and the shape that it is used in."""

    view: View
    dims: tuple[Dim, ...]
    shape: Shape

    def has(self, place: int) -> bool:
        return self.shape[place] in self.dims


class Grouping:
    """Places are merged into one axis wherever every array allows it.

    `joined` are the places along which a result is concatenated, and `counted` those along which
    the kernel reads its own position.
    """

    def __init__(
        self,
        frame: Frame,
        extents: Extents,
        inputs: Sequence[Placed],
        outs: Sequence[Placed],
        joined: Collection[int],
        counted: Collection[int],
    ) -> None:
        self._frame, self._extents, self._placed = frame, extents, [*outs, *inputs]
        self._joined, self._counted = joined, counted
        # The rest are places that `x[:, None]` made and no array fills.
        self._used = [
            place
            for place in range(frame.rank)
            if any(placed.has(place) for placed in inputs)
            or any(frame.extents[output.shape[place]].fixed != 1 for output in frame.outputs)
        ]

    def elementwise(self, reduces: bool) -> dict[str, Places]:
        reduced = (self._frame.rank - 1,) if reduces else ()
        order = self._as_in_memory([place for place in self._used if place not in reduced])
        groups = self._merged([*order, *reduced], reduced)
        if self._hides_a_position(groups):
            order.sort(key=lambda place: place in self._counted)
            groups = self._merged([*order, *reduced], reduced)
        return self._checked(dict(zip("bmn"[-len(groups) :], groups, strict=True)))

    def with_product(self, m: Places, n: Places, may_lengthen: bool) -> dict[str, Places]:
        batch = [place for place in self._used if place not in m + n]
        # [B, S, K] @ [K, N] is one tall product.
        while batch and m and may_lengthen and self._merges(batch[-1], m):
            m = (batch.pop(), *m)
        return self._checked(({"b": tuple(batch)} if batch else {}) | {"m": m, "n": n})

    def _as_in_memory(self, places: list[int]) -> list[int]:
        """In the order of the first full array, as NumPy's results are."""
        guide = next((each for each in self._placed if all(map(each.has, places))), None)
        if guide is None:
            return places
        by_dim = dict(zip(guide.dims, guide.view.strides, strict=True))
        strides = {place: abs(by_dim[guide.shape[place]]) for place in places}
        moving = [at for at in places if self._extents[guide.shape[at]] > 1 and strides[at]]
        by_stride = iter(sorted(moving, key=lambda place: -strides[place]))
        return [next(by_stride) if place in moving else place for place in places]

    def _merged(self, order: Sequence[int], reduced: Places) -> list[Places]:
        groups = [tuple(order[-1:])]
        for place in order[-2::-1]:
            if len(groups) == 3 or (groups[0] != reduced and self._merges(place, groups[0])):
                groups[0] = (place, *groups[0])
            else:
                groups.insert(0, (place,))
        return groups

    def _merges(self, outer: int, group: Places) -> bool:
        """Whether every array can walk `outer` and `group` as one axis."""
        merged = (outer, *group)
        if any(place in self._joined for place in group) or self._hides_a_position([merged]):
            return False
        return math.prod(self._extents[place] for place in merged) <= _MAX_MERGED and all(
            len({each.has(place) for place in merged}) == 1
            and walk(each.view, each.dims, self._extents, [each.shape[place] for place in merged])
            is not None
            for each in self._placed
        )

    def _hides_a_position(self, groups: Collection[Places]) -> bool:
        return any(place in self._counted for group in groups if group[1:] for place in group)

    def _checked(self, groups: dict[str, Places]) -> dict[str, Places]:
        if self._hides_a_position(groups.values()):
            raise Error("a kernel cannot reverse so many axes; flip the array before the call")
        return groups
