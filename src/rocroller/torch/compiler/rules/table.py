"""The form of a rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from rocroller.command import Node
from rocroller.dtypes import DType
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.dominance import Locality
from rocroller.torch.compiler.indexing import Affine
from rocroller.torch.compiler.mutations import Mutations
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.storing import Storer
from rocroller.torch.compiler.values import LazyTensor, broadcast, element_type

_Function = TypeVar("_Function", bound=Callable[..., Any])
COSTLY = 2  # as much as two reads, so that a tensor which several kernels use is stored


class OperatorCall(NamedTuple):
    """One call of an operator."""

    node: torch.fx.Node
    results: Sequence[LazyTensor]
    storer: Storer
    mutations: Mutations

    @property
    def result(self) -> LazyTensor:
        return self.results[0]

    @property
    def dtype(self) -> DType:
        return element_type(self.result.dtype)


class OperatorRule(NamedTuple):
    """`lower` takes an OperatorCall and the operator's arguments, whose tensors are lazy.

    It gives the Compute of its result, a list with that of each, or None if it has stored them.
    """

    lower: Callable[..., Any]
    locality: Locality
    cost: int
    takes_any_type: bool


RULES: dict[Any, OperatorRule] = {}


def rule(
    names: str, locality: Locality = Locality.NEAR, cost: int = 0, takes_any_type: bool = False
) -> Callable[[_Function], _Function]:
    """For operators such as "add.Tensor", "neg" or "rocroller::call". PyTorch may lack some."""

    def register(lower: _Function) -> _Function:
        for name in names.split():
            library, _, rest = name.rpartition("::")
            packet, _, overload = rest.partition(".")
            found = getattr(getattr(torch.ops, library or "aten"), packet, None)
            if target := getattr(found, overload or "default", None):
                RULES[target] = OperatorRule(lower, locality, cost, takes_any_type)
        return lower

    return register


def operand(nest: Nest, x: Any, at: Sequence[Affine], dtype: DType, is_exact: bool = False) -> Node:
    """A number, or a tensor's element after broadcasting, in the wide type of `dtype`."""
    if not isinstance(x, LazyTensor):
        element = elements.number(x, dtype)
    else:
        element = (nest.exact if is_exact else nest.element)(x, broadcast(x, at))
    is_rounded = is_exact or dtype.kind != "float"
    return elements.rounded(element, dtype) if is_rounded else elements.cast(element, dtype.wide)
