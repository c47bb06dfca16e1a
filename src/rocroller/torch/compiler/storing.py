"""Putting tensors in memory, each by a kernel that computes as much as it can on the way.

A kernel that cannot be stated names a tensor to store first. If that is its own, PyTorch gets it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree

from rocroller.command import Node
from rocroller.command.node import in_order
from rocroller.errors import Error
from rocroller.torch.compiler import elements, nests
from rocroller.torch.compiler.indexing import Coordinates, by_stride, weighted
from rocroller.torch.compiler.kernels import KernelSource
from rocroller.torch.compiler.loops import Merged, Portion, RepeatedReduction, common_stride, merged
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.products import product_step
from rocroller.torch.compiler.sizes import Size, dense_strides, size_of, typical, volume
from rocroller.torch.compiler.steps import KernelStep, TorchStep, views_in
from rocroller.torch.compiler.translation import step_of
from rocroller.torch.compiler.values import (
    Address,
    LazyTensor,
    LeftToPyTorch,
    StoreFirst,
    Strided,
    TensorStorage,
    cause_of,
    element_type,
)

Stores: TypeAlias = Callable[[Nest], Sequence[tuple[Address, Node]]]
Work: TypeAlias = Portion | KernelStep | TorchStep
_SHOWN_AS = {"_to_copy": "", "call": "linear"}  # in the log, and in a kernel's name


class Storer:
    """Collects the work of one graph.

    Attributes:
        values: For each node so far, its LazyTensors or its number.
        group_ends: For sorted keys, and for their counts, where each key's group ends.
    """

    def __init__(self, kernels: KernelSource) -> None:
        self.work: list[Work] = []
        self.values: dict[torch.fx.Node, Any] = {}
        self.group_ends: dict[LazyTensor, Strided] = {}
        self.arch, self.build = kernels.arch, kernels.build
        self._held: dict[tuple[Node, tuple[Size, ...]], Strided] = {}

    def store(self, value: LazyTensor) -> Strided:
        """Where it lies. A view lies in its base."""
        if value.base and not value.in_memory:
            self.as_in_pytorch(value.base)
        elif not value.in_memory:
            try:
                value.stored = self._written(value, value.storage(), value)
            except LeftToPyTorch as refusal:
                self.leave(value.origin, str(refusal))
        assert value.in_memory
        return value.in_memory

    def as_in_pytorch(self, value: LazyTensor) -> Strided:
        """The same, with PyTorch's strides."""
        self.store(value)
        if value.stored and not value.is_as_in_pytorch:
            value.stored = self._written(value, value.storage(), None)
        return self.store(value)

    def copy(self, value: LazyTensor) -> Strided:
        """In contiguous memory of its own."""
        own = dense_strides(value.shape)
        return self._written(value, TensorStorage(value.dtype, value.shape, own), None)

    def strided(self, value: LazyTensor) -> Strided:
        """Where a kernel can read it by strides, with as little stored as may be."""
        self.store_source(value)
        found = self.walk(value)
        if found is None:
            return self.store(value)
        address, dims = found
        strides = tuple(common_stride(loops, address.index) for loops in dims)
        if None in strides:
            return self.store(value)
        return Strided(address.storage, value.shape, strides, address.index.offset)

    def store_source(self, value: LazyTensor) -> None:
        """Stores what it is a view or a copy of. Of more that nothing else needs, only its part."""
        inner = value.underlying
        is_needed = inner.in_memory or inner.is_shared or inner.is_result or inner.epilogue
        if is_needed or typical(inner.count) <= typical(value.count):
            self.store(inner)
        elif not value.in_memory:
            value.stored = self.copy(value)

    def walk(self, value: LazyTensor) -> tuple[Address, list[list[Merged]]] | None:
        """If its elements are those in some memory: their address, and each dimension's loops."""
        if not (probe := Nest.plain_element(value)):
            return None
        at, read = probe[0], elements.cast(probe[1], element_type(value.dtype))
        if read.op != "read" or read.args:
            return None
        return read.source, [merged(each.variables, [read.source.index]) for each in at]

    def holding(self, element: Node, at: Coordinates, shape: Sequence[Size], name: str) -> Strided:
        """A plain element, as an array with strides of 0 wherever it does not change."""
        if (key := (element, tuple(shape))) in self._held:
            return self._held[key]
        if element.op == "read" and not element.args:
            storage, index = element.source
            strides = tuple(common_stride(merged(each.variables, [index]), index) for each in at)
            if None not in strides:
                return Strided(storage, key[1], strides, index.offset)
        used = elements.variables_of([element])
        own = [n if used & {*each.variables} else 1 for n, each in zip(shape, at, strict=True)]
        strides = tuple(0 if n == 1 else x for n, x in zip(own, dense_strides(own), strict=True))
        dtype = getattr(torch, element.dtype.numpy_name)
        array = Strided(TensorStorage(dtype, tuple(own), dense_strides(own)), key[1], strides)
        variables = [variable for each in at for variable in each.variables if variable in used]
        self.work.append(Portion(variables, [(array.address(at), element)], [name], array))
        return self._held.setdefault(key, array)

    def launch(self, step: KernelStep) -> None:
        try:
            self.build(step)
        except Error as refusal:
            raise LeftToPyTorch(cause_of(refusal)) from None
        self.work.append(step)

    def leave(self, node: torch.fx.Node, reason: str) -> None:
        """Has PyTorch run an operator."""

        def given(argument: torch.fx.Node) -> Any:
            return pytree.tree_map(self.as_argument, self.values[argument])

        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), given)
        sources = views_in((args, kwargs)) if getattr(node.target, "is_view", True) else []
        viewed = frozenset().union(*(each.storage.with_viewed for each in sources))
        results: list[TensorStorage | None] = []
        for each in pytree.tree_leaves(self.values[node]):
            results.append(None)
            if isinstance(each, LazyTensor):
                results[-1] = storage = replace(each.storage(), viewed=viewed)
                each.stored, each.base = storage.whole, None
        assert callable(node.target)
        self.work.append(TorchStep(node.target, args, kwargs, results, reason))

    def as_argument(self, value: Any) -> Any:
        return self.as_in_pytorch(value) if isinstance(value, LazyTensor) else size_of(value)

    def write(self, stores: Stores, root: LazyTensor | None = None, last: str = "") -> None:
        """Adds the kernels that do `stores`. `last` names an operator that is in no tensor."""
        self.work += self.kernels(stores, root, last, may_share=True)

    def kernels(
        self, stores: Stores, root: LazyTensor | None, last: str, may_share: bool
    ) -> Sequence[Work]:
        """The same, left to the caller to add. What they need in memory is added here."""
        while True:
            try:
                return self._attempt(stores, root, last, may_share)
            except StoreFirst as need:
                if need.value is root:
                    raise LeftToPyTorch(need.reason) from None
                self.store(need.value)

    def _written(self, value: LazyTensor, into: TensorStorage, root: LazyTensor | None) -> Strided:
        if value.count != 0:
            self.write(copying(value, into.whole), root, "" if root else "copy")
        return into.whole

    def _attempt(
        self, stores: Stores, root: LazyTensor | None, last: str, may_share: bool
    ) -> Sequence[Work]:
        stated = list(nests.portions(stores))
        found, also = [], {}
        for nest, own in stated:
            inlined = [value for value, _ in nest.computed if value is not root]
            products = [value for value, _ in nest.computed if value.epilogue]
            for product in products:
                if root not in product.epilogue or stated[1:]:
                    raise _earlier_epilogue(product, inlined, "")
            also = _shared(nest, inlined, may_share and not (products or stated[1:]))
            names = [_name(value) for value, _ in nest.computed if not value.source] + [last]
            written = [*own, *((to, element) for _, to, element in also.values())]
            typed = [(to, elements.cast(x, element_type(to.storage.dtype))) for to, x in written]
            portion = Portion(nest.variables, typed, [x for x in names if x] or ["copy"], stores)
            found.append(self._checked(portion, nest, inlined, products))
        for value, (memory, _, _) in also.items():
            value.stored = memory
        if root and root.dtype in (torch.int32, torch.int64):
            _note_bounds([store for _, own in stated for store in own])
        return found

    def _checked(
        self, portion: Portion, nest: Nest, inlined: list[LazyTensor], products: list[LazyTensor]
    ) -> Work:
        if products:
            _refuse_in_epilogue(portion, nest, inlined)
        try:
            self.build((product_step if products else step_of)([portion]))
            return portion
        except (Error, LeftToPyTorch) as refusal:
            reason = cause_of(refusal)
            if products and (candidates := [x for x in products if x in inlined]):
                raise _earlier_epilogue(candidates[-1], inlined, reason) from None
            if isinstance(refusal, RepeatedReduction):
                inlined = _having(nest, inlined, lambda each: each.op == "reduction")[:1] or inlined
            if inlined:
                raise StoreFirst(inlined[-1], reason) from None
            raise LeftToPyTorch(reason) from None


def copying(value: LazyTensor, destination: Strided) -> Stores:
    def stores(nest: Nest) -> list[tuple[Address, Node]]:
        at = nest.over(value.shape)
        return [(destination.address(at), nest.element(value, at))]

    return stores


def _name(value: LazyTensor) -> str:
    name = getattr(value.origin.target, "__name__", "").partition(".")[0]
    return _SHOWN_AS.get(name, name)


def _earlier_epilogue(product: LazyTensor, inlined: list[LazyTensor], reason: str) -> StoreFirst:
    """The last of a product's results that lies before the kernel's own, or else itself."""
    earlier = [each for each in product.epilogue if each in inlined and not each.source]
    return StoreFirst(earlier[-1] if earlier else product, reason)


def _note_bounds(stores: Sequence[tuple[Address, Node]]) -> None:
    """With 0, which a look-up gives outside the tensor."""
    ends = [0, *(end for _, element in stores for end in elements.bounds(element))]
    stores[0][0].storage.bounds = min(ends), max(ends)


def _refuse_in_epilogue(portion: Portion, nest: Nest, inlined: list[LazyTensor]) -> None:
    far = {x for x in portion.nodes if x.op == "reduction" or (x.op == "read" and x.args)}
    if having := _having(nest, inlined, far.__contains__):
        raise StoreFirst(having[0], "")


def _having(nest: Nest, values: list[LazyTensor], test: Callable[[Node], bool]) -> list[LazyTensor]:
    """Those that have such an operation, the innermost first. A product's rows do not count."""
    return [
        value
        for (value, _), element in nest.computed.items()
        if value in values and any(map(test, in_order([element], lambda x: x.op == "matmul")))
    ]


def _shared(
    nest: Nest, inlined: list[LazyTensor], may_store: bool
) -> dict[LazyTensor, tuple[Strided, Address, Node]]:
    """The stores of what others need too. A kernel must have each element once to do them."""
    stores = {}
    for value in [each for each in inlined[::-1] if each.is_shared or each.is_result]:
        whole = [at for each, at in nest.computed if each is value and _is_whole(nest, value, at)]
        if not (whole and may_store):
            raise StoreFirst(value, "")
        memory = value.storage().whole
        stores[value] = memory, memory.address(whole[0]), nest.computed[value, whole[0]]
    return stores


def _is_whole(nest: Nest, value: LazyTensor, at: Coordinates) -> bool:
    flat = weighted(at, dense_strides(value.shape))
    loops = merged(by_stride(flat, nest.variables), [flat])
    is_dense = common_stride(loops, flat) == min(len(loops), 1) and flat.offset == 0
    is_own = len(flat.terms) == len(nest.variables)
    return is_dense and is_own and volume(x.extent for x in nest.variables) == value.count
