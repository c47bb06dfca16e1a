"""From a graph of ATen's operators to a plan."""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from rocroller.torch.compiler.dominance import Locality, Meetings, is_returned, makes_a_view
from rocroller.torch.compiler.kernels import KernelSource
from rocroller.torch.compiler.mutations import Mutations
from rocroller.torch.compiler.rules import RULES, OperatorCall, OperatorRule
from rocroller.torch.compiler.rules.matrices import fix_quantised_sizes
from rocroller.torch.compiler.scheduling import scheduled
from rocroller.torch.compiler.sizes import SYMBOLIC
from rocroller.torch.compiler.steps import GraphPlan
from rocroller.torch.compiler.storing import Storer
from rocroller.torch.compiler.values import (
    ELEMENT_TYPES,
    LazyTensor,
    LeftToPyTorch,
    TensorStorage,
    tensors_in,
)

_aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_WIDE_FLOATS = (torch.float32, torch.float64)
_WORTH_STORING = 2  # the cost from which on a tensor is stored, rather than computed twice
_DEEPEST = 48  # operators in one expression


def plan_of(module: torch.fx.GraphModule, kernels: KernelSource) -> GraphPlan:
    """Its kernels are generated on the way, for the sizes with which the graph was traced."""
    fix_quantised_sizes(module.graph)
    return _GraphLowering(module, kernels).plan()


def host_numbers(graph: torch.fx.Graph) -> dict[torch.fx.Node, sympy.Symbol]:
    """Dynamo passes a Python float that may change as a tensor on the CPU. Each gets a symbol."""

    def is_number(x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.dtype is torch.float64 and x.is_cpu and not x.ndim

    given = graph.find_nodes(op="placeholder")
    return {x: sympy.Symbol(f"number_{x.name}") for x in given if is_number(x.meta.get("val"))}


class _GraphLowering:
    def __init__(self, module: torch.fx.GraphModule, kernels: KernelSource) -> None:
        self._module, self._device, self._storer = module, kernels.device, Storer(kernels)
        self._values = self._storer.values
        self._meetings = Meetings(module.graph, _locality_of)
        self._mutations = Mutations(module.graph, self._storer)
        self._numbers = host_numbers(module.graph)
        self._constants: dict[TensorStorage, torch.Tensor] = {}
        # For each node, the products whose kernels could store it. They do at the last.
        self._epilogues: dict[torch.fx.Node, list[LazyTensor]] = {}
        self._epilogue_ends: set[torch.fx.Node] = set()

    def plan(self) -> GraphPlan:
        *nodes, output = self._module.graph.nodes
        for node in nodes:
            if node not in self._mutations.copies:
                self._add(node)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        inputs = [_input(self._values[node]) for node in placeholders]
        returned = torch.fx.node.map_arg(output.args[0], self._mutations.value_of)
        order = {node: number for number, node in enumerate(nodes)}
        # The last first, since its kernel may store earlier ones on its way.
        for each in sorted(tensors_in(returned), key=lambda each: -order[each.origin]):
            self._storer.store(each)
        outputs = [self._storer.as_argument(each) for each in returned]
        self._mutations.finish()
        steps = scheduled(self._storer.work, self._storer.build)
        numbers = {self._numbers[x]: at for at, x in enumerate(placeholders) if x in self._numbers}
        return GraphPlan(self._device, inputs, numbers, self._constants, steps, outputs)

    def _add(self, node: torch.fx.Node) -> None:
        if node.op == "get_attr":
            self._values[node] = self._constant(node)
        elif node.target is operator.getitem:
            whole, position = node.args
            self._values[node] = self._values[whole][position]  # type: ignore[index]
        else:
            self._values[node] = pytree.tree_map_only(
                torch.Tensor, lambda example: LazyTensor(node, example), node.meta.get("val")
            )
            self._lower(node)
        if isinstance(value := self._values[node], LazyTensor):
            self._settle(node, value)

    def _constant(self, node: torch.fx.Node) -> Any:
        constant = operator.attrgetter(str(node.target))(self._module)
        if not isinstance(constant, torch.Tensor):
            return constant
        value = LazyTensor(node, constant)
        value.stored = value.storage().whole
        self._constants[value.stored.storage] = constant.detach().clone()  # which aligns it
        return value

    def _lower(self, node: torch.fx.Node) -> None:
        results = tensors_in(self._values[node])
        if node.op == "placeholder":
            for each in results:
                each.stored, each.number = each.storage().whole, self._numbers.get(node)
            return
        if isinstance(self._values[node], SYMBOLIC) or _only_checks_types(node):
            return
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        inputs = tensors_in((args, kwargs))
        if node.target is _CONVERT and inputs[0].number is not None and args[1] in _WIDE_FLOATS:
            results[0].number = inputs[0].number
            return
        is_view = bool(results) and all(_is_view_of(each, inputs) for each in results)
        try:
            rule = self._rule(node, inputs, results)
            lowered = OperatorCall(node, results, self._storer, self._mutations)
            computes = rule.lower(lowered, *args, **kwargs)
        except LeftToPyTorch as refusal:
            if not is_view:
                self._storer.leave(node, str(refusal))
        else:
            each_ones = computes if isinstance(computes, list) else [computes] * len(results)
            for result, compute in zip(results, each_ones, strict=True):
                result.compute = compute
                _weigh(result, inputs, rule)
        for result in results if is_view else ():
            result.source, result.base = inputs[0], inputs[0].base or inputs[0]
        if results and results[0].epilogue:
            self._expect_epilogue(node, results[0])

    def _rule(
        self, node: torch.fx.Node, inputs: list[LazyTensor], results: list[LazyTensor]
    ) -> OperatorRule:
        if node.target not in RULES:
            raise LeftToPyTorch("no kernel computes it")
        rule = RULES[node.target]
        takes_numbers = rule.locality == Locality.NEAR and not makes_a_view(node)
        takes_numbers &= all(each.dtype.is_floating_point for each in results)
        for each in (*(x for x in inputs if x.number is None or not takes_numbers), *results):
            if each.example.device != self._device:
                raise LeftToPyTorch(f"it has a tensor on {each.example.device}")
            if each.dtype not in ELEMENT_TYPES and not rule.takes_any_type:
                raise LeftToPyTorch(f"it has the type {each.dtype}")
            if each.example.is_neg():
                raise LeftToPyTorch("it has a tensor that is lazily negated")
        return rule

    def _expect_epilogue(self, node: torch.fx.Node, product: LazyTensor) -> None:
        chain = self._meetings.epilogue(node)
        for each in chain[1:]:
            self._epilogues.setdefault(each, []).append(product)
        self._epilogue_ends.add(chain[-1])

    def _settle(self, node: torch.fx.Node, value: LazyTensor) -> None:
        """Notes who else needs it, and stores it now if no later kernel could do so."""
        for product in self._epilogues.get(node, ()):
            product.epilogue.append(value)
        if is_returned(node):
            (value.base or value).is_result = True
        computed = value.underlying
        if self._meetings.diverges(node) and computed.cost >= _WORTH_STORING:
            computed.is_shared = True
        if node in self._epilogue_ends or computed.depth > _DEEPEST:
            self._storer.store(computed)


def _input(value: Any) -> Any:
    if isinstance(value, LazyTensor):
        assert value.stored
        return value.stored.storage
    return value.node._expr if isinstance(value, SYMBOLIC) else None


def _locality_of(node: torch.fx.Node) -> Locality:
    if node.target is operator.getitem:
        return Locality.NEAR
    return RULES[node.target].locality if node.target in RULES else Locality.MEMORY


def _only_checks_types(node: torch.fx.Node) -> bool:
    """Tracing has done that."""
    return node.target is _aten._assert_tensor_metadata.default


def _is_view_of(result: LazyTensor, inputs: list[LazyTensor]) -> bool:
    """Whether strides alone say which of its first input's elements it has."""
    if not inputs or not makes_a_view(result.origin):
        return False
    own, source = result.example, inputs[0].example
    same_kind = all(getattr(own, x)() == getattr(source, x)() for x in ("is_conj", "is_neg"))
    same_memory = own.untyped_storage()._cdata == source.untyped_storage()._cdata
    return same_kind and same_memory and own.dtype == source.dtype


def _weigh(result: LazyTensor, inputs: list[LazyTensor], rule: OperatorRule) -> None:
    """Masks and positions stay cheap, so that attention and routing can see how they are made."""
    lazy = [each for each in inputs if not each.in_memory]
    result.depth = (not result.source) + max((each.depth for each in lazy), default=0)
    floats = [each for each in dict.fromkeys(inputs) if each.dtype.is_floating_point]
    result.cost = rule.cost if floats or result.dtype.is_floating_point else 0
    for each in floats if rule.locality != Locality.MEMORY else ():
        is_recomputed = each in lazy and not each.is_shared
        result.cost += each.cost if is_recomputed else each.count == result.count
