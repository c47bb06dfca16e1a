"""Stating a kernel's elements: from the tensor that it stores, back to those that it reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rocroller import settings
from rocroller.command import Node, node
from rocroller.dtypes import f32
from rocroller.errors import Error
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.indexing import (
    REDUCED,
    STORED,
    Affine,
    Coordinates,
    LoopVariable,
    NotLinear,
    Refinement,
    counted,
)
from rocroller.torch.compiler.sizes import Size
from rocroller.torch.compiler.values import (
    LazyTensor,
    LeftToPyTorch,
    Reduced,
    StoreFirst,
    broadcast,
    cause_of,
    element_type,
)

_Result = TypeVar("_Result")


class Nest:
    """One attempt, with the refinements that earlier ones asked for.

    Attributes:
        variables: Those over which the kernel stores.
        computed: Each element that it computes, by its tensor and coordinates.
    """

    def __init__(self, refined: dict[LoopVariable, Affine]) -> None:
        self.refined = refined
        self.variables: list[LoopVariable] = []
        self.computed: dict[tuple[LazyTensor, Coordinates], Node] = {}
        # Which operators share a kernel depends on sizes, and must then not change a bit.
        self._rounds_each_result = settings.get("batch_invariant")

    @staticmethod
    def plain_element(
        value: LazyTensor, shape: Sequence[Size] | None = None
    ) -> tuple[Coordinates, Node] | None:
        """An element and its coordinates, if any kernel could compute it. It may be broadcast."""

        def stated(nest: Nest) -> tuple[Coordinates, Node]:
            at = nest.over(value.shape if shape is None else shape)
            return at, nest.element(value, broadcast(value, at))

        try:
            (_, (at, element)), *others = portions(stated)
        except StoreFirst:
            return None
        is_plain = not any(x.op in ("reduction", "matmul") for x in node.in_order([element]))
        return (at, element) if is_plain and not others else None

    def over(self, shape: Sequence[Size]) -> Coordinates:
        """The coordinates of each element that is stored."""
        at = self._counted(STORED, shape)
        self.variables = [variable for each in at for variable in each.variables]
        return at

    def element(self, value: LazyTensor, at: Sequence[Affine]) -> Node:
        """In the wide type. It is rounded only if it comes from memory, or is an integer."""
        if value.number is not None:
            return node.node("number", f32, (), value.number)
        dtype, key = element_type(value.dtype), (value, tuple(at))
        if memory := value.in_memory:
            return elements.cast(memory.address(at).read(), dtype.wide)
        if key not in self.computed:
            if not value.compute:
                raise StoreFirst(value, "only its strides say which elements it has")
            try:
                result = value.compute(self, key[1])
            except (LeftToPyTorch, Error) as refusal:  # the latter for a type that a function lacks
                raise StoreFirst(value, cause_of(refusal)) from None
            except NotLinear:
                raise StoreFirst(value, "its positions are not linear") from None
            is_rounded = self._rounds_each_result or dtype.kind != "float"
            self.computed[key] = elements.rounded(result, dtype) if is_rounded else result
        return self.computed[key]

    def exact(self, value: LazyTensor, at: Sequence[Affine]) -> Node:
        """As its tensor would hold it, for a test or a choice that a last bit could change."""
        if value.number is not None:
            return self.element(value, at)
        return elements.rounded(self.element(value, at), element_type(value.dtype))

    def reduced(
        self, op: str, extents: Sequence[Size], term: Callable[[Coordinates], Node]
    ) -> Node:
        at = self._counted(REDUCED, extents)
        variables = tuple(variable for each in at for variable in each.variables)
        inner = term(at)
        return node.node("reduction", inner.dtype, (inner,), Reduced(op, variables))

    def _counted(self, kind: int, shape: Sequence[Size]) -> Coordinates:
        whole = (counted((kind, dim), extent) for dim, extent in enumerate(shape))
        return tuple(each.substituted(self.refined) for each in whole)


def portions(state: Callable[[Nest], _Result]) -> Iterator[tuple[Nest, _Result]]:
    """What `state` gives for each portion of a kernel. A concatenation has several."""
    waiting: list[dict[LoopVariable, Affine]] = [{}]
    while waiting:
        nest = Nest(waiting.pop(0))
        try:
            result = state(nest)
        except Refinement as refinement:
            waiting[:0] = [nest.refined | {refinement.variable: x} for x in refinement.portions]
        else:
            yield nest, result
