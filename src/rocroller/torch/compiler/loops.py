"""A kernel's loops, and which of them become which of a Command's axes b, m and n."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from rocroller.command import Node
from rocroller.command.node import in_order
from rocroller.torch.compiler.elements import indices_of, variables_of
from rocroller.torch.compiler.indexing import Affine, LoopVariable, by_stride
from rocroller.torch.compiler.sizes import Size, is_small, largest, tidy, volume
from rocroller.torch.compiler.values import Address, LeftToPyTorch, TensorStorage

_LONGEST_RUN = 2**30  # well inside what a kernel can index
LITTLE_WORK = 2**18  # elements, which take no longer than a launch does


class RepeatedReduction(LeftToPyTorch):
    """A reduction would be computed many times over, or its terms do not lie in one row."""


class Merged(NamedTuple):
    """Loops, the slowest first, that every position of a kernel walks as one."""

    variables: tuple[LoopVariable, ...]

    @property
    def extent(self) -> Size:
        return volume(variable.extent for variable in self.variables)

    def stride(self, index: Affine) -> Size:
        return index.coefficient(self.variables[-1]) if self.variables else 0


def merged(variables: Iterable[LoopVariable], indices: Sequence[Affine]) -> list[Merged]:
    found: list[Merged] = []
    for inner in variables:
        joined = Merged((*found[-1].variables, inner)) if found else None
        if joined and _is_addressable(joined.extent) and _follows(found[-1], inner, indices):
            found[-1] = joined
        else:
            found.append(Merged((inner,)))
    return found


def common_stride(loops: Sequence[Merged], index: Affine) -> Size | None:
    """The one stride with which `index` walks them all, if there is one."""
    for outer, inner in pairwise(loops):
        if outer.stride(index) != tidy(inner.stride(index) * inner.extent):
            return None
    return loops[-1].stride(index) if loops else 0


@dataclass(eq=False)
class Portion:
    """Stores for each value of some variables. One launch may have several portions.

    Attributes:
        operators: The names of PyTorch's that it computes.
        kin: The same for the portions of one concatenation, which store to different places.
    """

    variables: Sequence[LoopVariable]
    stores: Sequence[tuple[Address, Node]]
    operators: Sequence[str]
    kin: object

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(x for to, value in self.stores for x in (*to.lookups, value))

    @cached_property
    def indices(self) -> list[Affine]:
        return [*(to.index for to, _ in self.stores), *dict.fromkeys(indices_of(self.nodes))]

    @cached_property
    def reductions(self) -> list[Node]:
        return [each for each in self.nodes if each.op == "reduction"]

    @cached_property
    def products(self) -> list[Node]:
        return [each for each in self.nodes if each.op == "matmul"]

    @cached_property
    def reads(self) -> set[TensorStorage]:
        operands = {view.storage for each in self.products for view in each.source.factors.views}
        return operands | {each.source.storage for each in self.nodes if each.op == "read"}

    @cached_property
    def writes(self) -> set[TensorStorage]:
        return {to.storage for to, _ in self.stores}

    def loops(self, variables: Iterable[LoopVariable]) -> list[Merged]:
        """Some of its own, in the order of the first store's memory."""
        wanted = set(variables)
        own = [variable for variable in self.variables if variable in wanted]
        return merged(by_stride(self.stores[0][0].index, own), self.indices)

    @cached_property
    def reduced(self) -> dict[Node, Merged]:
        """The loop of each reduction, which runs along n."""
        found = {}
        for each in self.reductions:
            first, *others = merged(each.source.variables, self.indices)
            if others:
                raise RepeatedReduction("the elements that it combines do not lie in a row")
            found[each] = first
        return found

    @cached_property
    def axes(self) -> dict[str, list[Merged]]:
        """For a portion with no product. Only b can have several loops."""
        rows = variables_of(self.reductions)
        others = self.loops(set(self.variables) - rows)
        outer = self.loops(rows.union(*(each.variables for each in others[:-1])))
        for each in self.reductions:
            self._check_repeats(each, [x for loop in outer for x in loop.variables])
        axes = {"b": outer[:-1], "m": outer[-1:], "n": others[-1:]}
        return {axis: loops for axis, loops in axes.items() if loops or axis == "n"}

    @cached_property
    def extents(self) -> dict[str, Size]:
        """Of its axes. That of n covers its reductions too."""
        own = {axis: volume(x.extent for x in loops) for axis, loops in self.axes.items()}
        return own | {"n": largest([own["n"], *(loop.extent for loop in self.reduced.values())])}

    def _check_repeats(self, reduction: Node, rows: Sequence[LoopVariable]) -> None:
        own = variables_of([reduction])
        work = volume([*(row.extent for row in rows), self.reduced[reduction].extent])
        if not own.issuperset(rows) and not is_small(work, LITTLE_WORK):
            raise RepeatedReduction("its reductions have different rows")


def _is_addressable(extent: Size) -> bool:
    return not isinstance(extent, int) or extent <= _LONGEST_RUN


def _follows(outer: Merged, inner: LoopVariable, indices: Sequence[Affine]) -> bool:
    return all(common_stride([outer, Merged((inner,))], index) is not None for index in indices)
