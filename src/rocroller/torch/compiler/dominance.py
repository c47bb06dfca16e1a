"""Where the uses of each result meet again, which says how far one kernel can reach.

A node's *meeting* is its nearest post-dominator: the first node through which all its uses pass.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node

from rocroller.torch.compiler.sizes import size_of, typical


class Locality(enum.IntEnum):
    """How an operator uses its tensors."""

    NEAR = 0  # an element of each, or it is a view
    FAR = 1  # many elements, or those at computed positions
    MEMORY = 2  # only from memory


class Meetings:
    def __init__(self, graph: Graph, locality_of: Callable[[Node], Locality]) -> None:
        self._next: dict[Node, tuple[Node | None, Locality]] = {}
        self._order = {node: number for number, node in enumerate(graph.nodes)}
        for node in reversed(graph.nodes):
            users = users_of(node)
            locality = max(map(locality_of, users), default=Locality.MEMORY)
            self._next[node] = self._meeting(set(users), locality)

    def diverges(self, node: Node) -> bool:
        """Whether its uses must lie in several kernels."""
        return len(users_of(node)) > 1 and self._next[node][1] == Locality.MEMORY

    def epilogue(self, product: Node) -> list[Node]:
        """The product, and the meetings after it that its kernel could compute too."""
        chain = [product, *self._near(product)]
        # What is widened only to be reduced is half as large in memory before that.
        while len(chain) > 1 and self._next[chain[-1]][1] == Locality.FAR and _widens(*chain[-2:]):
            chain.pop()
        return chain

    def _near(self, product: Node) -> Iterator[Node]:
        meeting, locality = self._next[product]
        while meeting and locality == Locality.NEAR and _count(meeting) <= _count(product):
            yield meeting
            meeting, locality = self._next[meeting]

    def _meeting(self, fronts: set[Node], locality: Locality) -> tuple[Node | None, Locality]:
        """With the widest locality on the way there."""
        while len(fronts) > 1:
            earliest = min(fronts, key=self._order.__getitem__)
            following, its_own = self._next[earliest]
            if following is None:
                return None, Locality.MEMORY
            fronts, locality = fronts - {earliest} | {following}, max(locality, its_own)
        return next(iter(fronts), None), locality


def users_of(node: Node) -> list[Node]:
    """Without those that only ask for a size, or check a type."""
    return [user for user in node.users if user.op == "output" or _tensors(user)]


def makes_a_view(node: Node) -> bool:
    is_unsafe = node.target is torch.ops.aten._unsafe_view.default
    return is_unsafe or getattr(node.target, "is_view", False)


def is_returned(node: Node) -> bool:
    """Whether the graph gives it, or a view of it."""
    return any(
        user.op == "output"
        or ((makes_a_view(user) or user.target is operator.getitem) and is_returned(user))
        for user in node.users
    )


def _tensors(node: Node) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def _count(node: Node) -> int:
    return sum(math.prod(typical(size_of(n)) for n in x.shape) for x in _tensors(node))


def _widens(before: Node, after: Node) -> bool:
    is_conversion = after.target is torch.ops.aten._to_copy.default
    return is_conversion and _tensors(after)[0].itemsize > _tensors(before)[0].itemsize
