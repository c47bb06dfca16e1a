"""The results of attention in a traced function, which can only be transposed and returned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rocroller.api.language.terms import Extent, Term, TraceState
from rocroller.api.language.value import Value
from rocroller.command import Node, node
from rocroller.dtypes import DType
from rocroller.errors import Error
from rocroller.runtime.formulas import Guard

_NOTHING_ELSE = (
    "a kernel that attends does nothing else; return its result, or that and the lse, and do the "
    "rest in a second kernel"
)


class AttentionCall(NamedTuple):
    """One call of attention.

    Attributes:
        arrays: q, k, v and any tables, each with its axes.
        graphs: An Attention's functions, by the names of its fields.
        results: Once the function has returned, the axes of each, in their order.
    """

    arrays: Sequence[tuple[Term, tuple[str, ...]]]
    sizes: Mapping[str, int]
    causal: bool
    window: int
    graphs: Mapping[str, Node]
    results: tuple[tuple[str, ...], ...] = ()
    returns_tuple: bool = False
    guards: tuple[Guard, ...] = ()


class Attended(Value):
    def __init__(
        self, tracer: TraceState, dtype: DType, extents: tuple[Extent, ...], axes: tuple[str, ...]
    ) -> None:
        super().__init__(Term(node.node("attended", dtype), dtype, extents, tracer, None))
        self._axes = axes

    @property
    def _term(self) -> Term:
        raise Error(_NOTHING_ELSE)

    def _view(self, sources: Sequence[int | None]) -> Value:
        order, held = [each for each in sources if each is not None], self._held
        if not len(order) == len(sources) == self.ndim:
            raise Error(_NOTHING_ELSE)
        extents, axes = (tuple(x[each] for each in order) for x in (held.extents, self._axes))
        return Attended(held.tracer, held.dtype, extents, axes)  # type: ignore[arg-type]


def finished(returned: Any, tracer: TraceState) -> AttentionCall:
    several = isinstance(returned, tuple | list)
    values = tuple(returned) if several else (returned,)
    if not all(isinstance(x, Attended) and x._held.tracer is tracer for x in values):
        raise Error(_NOTHING_ELSE)
    if ["e" in x._axes for x in values] not in ([True], [True, False]):
        raise Error(_NOTHING_ELSE)
    guards = tuple(Guard(*each) for each in tracer.guards.items())
    results = tuple(x._axes for x in values)
    return tracer.attention._replace(results=results, returns_tuple=several, guards=guards)
