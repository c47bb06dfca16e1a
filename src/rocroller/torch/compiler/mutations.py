"""Writes to a graph's inputs, such as a cache's.

The graph is functional: it computes each new value, and copies it to its input at the very end.
"""

from __future__ import annotations

from typing import Any

import torch

from rocroller.command import Node
from rocroller.command.node import in_order
from rocroller.torch.compiler.dominance import is_returned, users_of
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.sizes import dense_strides
from rocroller.torch.compiler.steps import TorchStep
from rocroller.torch.compiler.storing import Storer, Work, copying
from rocroller.torch.compiler.values import (
    ELEMENT_TYPES,
    Address,
    LazyTensor,
    LeftToPyTorch,
    Strided,
    TensorStorage,
)

_COPY = torch.ops.aten.copy_.default


class _OverlapError(Exception):
    """A new value reads what a write may have changed by then."""


class Mutations:
    def __init__(self, graph: torch.fx.Graph, storer: Storer) -> None:
        self._storer = storer
        self.copies: dict[torch.fx.Node, Any] = {
            node: node.args[:2] for node in graph.nodes if is_copy_to_input(node)
        }

    def value_of(self, node: torch.fx.Node) -> Any:
        return self._storer.values[self.copies[node][0] if node in self.copies else node]

    def in_place(self, update: torch.fx.Node) -> Strided | None:
        """The input that an operator may update where it lies, since nothing needs it as it was."""
        for copy, (target, source) in self.copies.items():
            is_its_own = (target, source) == (update.args[0], update)
            if is_its_own and {*users_of(target)} <= {copy, update} and not is_returned(update):
                return self._storer.values[target].stored
        return None

    def finish(self) -> None:
        """Adds the copies, after all else. None of them reads what another writes."""
        pairs = [[self._storer.values[x] for x in nodes] for nodes in self.copies.values()]
        changed = {target.stored.storage for target, _ in pairs}
        pending = [(target, source) for target, source in pairs if source.stored != target.stored]
        last = [work for target, source in pending for work in self._copy(target, source, changed)]
        self._storer.work += last

    def _copy(
        self, target: LazyTensor, source: LazyTensor, changed: set[TensorStorage]
    ) -> list[Work]:
        storer, destination = self._storer, target.stored
        assert destination

        def checked(nest: Nest) -> list[tuple[Address, Node]]:
            ((to, element),) = copying(source, destination)(nest)
            for read in (x.source for x in in_order([element]) if x.op == "read"):
                if read != to and read.storage.with_viewed & changed:
                    raise _OverlapError
            return [(to, element)]

        is_alike = (source.shape, source.dtype) == (target.shape, target.dtype)
        is_ours = source.compute and source.dtype in ELEMENT_TYPES and target.count != 0
        if is_alike and is_ours and source.example.device == target.example.device:
            try:
                return list(storer.kernels(checked, None, "copy_", may_share=False))
            except (_OverlapError, LeftToPyTorch):
                pass
        new = storer.as_in_pytorch(source)
        if new.storage.with_viewed & changed:
            kept = TensorStorage(source.dtype, source.shape, dense_strides(source.shape))
            storer.work.append(TorchStep(torch.clone, (new,), {}, [kept], "its memory is reused"))
            new = kept.whole
        reason = "it copies a tensor that is in memory"
        return [TorchStep(_COPY, (destination, new), {}, [None], reason, {destination.storage})]


def is_copy_to_input(node: torch.fx.Node) -> bool:
    return node.target is _COPY and getattr(node.args[0], "op", "") == "placeholder"
