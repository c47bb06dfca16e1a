"""Finds the products of a second depth that are added to the main ones, as LoRA's is.

Such a product needs no registers of its own: its sum is what the main product starts from.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rocroller.command import Command, Node
from rocroller.command.node import in_order
from rocroller.errors import Error

_SUMS = ("add", "sub")


class Addend(NamedTuple):
    """A `term` in the same sum as a main product: a function of `product` and of scalars."""

    product: Node
    term: Node
    is_negated: bool


def addends(command: Command) -> dict[Node, Addend]:
    """By main product. Either each has one, or none has."""
    products = [node for node in command.nodes if node.op == "product"]
    main = [node for node in products if node.source.depth == "k"]
    users = _Users(command)
    found: dict[Node, Addend] = {}
    for product in (node for node in products if node not in main):
        term = users.last_of_its_own(product)
        signs = dict(users.terms(users.whole_sum(term)))
        partners = [x for x in signs if x in main and x not in found and users.only(x)]
        if not partners:
            raise _refusal()
        found[partners[0]] = Addend(product, term, signs[partners[0]] != signs[term])
    if found and len(found) < len(main):
        raise _refusal()
    return {product: found[product] for product in main if product in found}


def _refusal() -> Error:
    return Error(
        "one kernel's products have one K, unless each has one of a second K added to it, as in "
        "x @ w.T + scale * (t @ b.T); compile a kernel for each K"
    )


class _Users:
    def __init__(self, command: Command) -> None:
        self._users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in command.nodes:
            for arg in node.args:
                self._users[arg].append(node)
        for _, value in command.outputs:
            self._users[value].append(None)

    def only(self, value: Node) -> Node | None:
        """The operation that takes `value`, if nothing else does."""
        return self._users[value][0] if len(self._users[value]) == 1 else None

    def last_of_its_own(self, value: Node) -> Node:
        """The end of the chain that takes `value` and nothing but scalars."""
        while (user := self.only(value)) and all(x is value or _is_scalar(x) for x in user.args):
            value = user
        return value

    def whole_sum(self, term: Node) -> Node:
        while (user := self.only(term)) and user.op in _SUMS:
            term = user
        return term

    def terms(self, total: Node, is_negated: bool = False) -> Iterator[tuple[Node, bool]]:
        """Each with whether it is subtracted."""
        for number, arg in enumerate(total.args if total.op in _SUMS else ()):
            its_sign = is_negated != (total.op == "sub" and number == 1)
            yield arg, its_sign
            if self.only(arg):
                yield from self.terms(arg, its_sign)


def _is_scalar(value: Node) -> bool:
    return not any(x.op in ("load", "index", "product") for x in in_order([value]))
