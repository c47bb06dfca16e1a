"""The results of a call on fake tensors, which have sizes and no data.

Sizes may be symbols. The function is traced with the values that they have in this run, and PyTorch
is told what the trace relied on, so that it makes another graph for sizes that break it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rocroller.api import autograd
from rocroller.api.dispatch import Dispatcher
from rocroller.api.quantizing.stored_arrays import elements_of
from rocroller.api.results import ScaledResult
from rocroller.api.scaled import Scaled
from rocroller.api.signature import Dim, Signature
from rocroller.api.specs import spec
from rocroller.api.variant import Variant
from rocroller.command import AnyCommand, Node
from rocroller.dtypes import DType
from rocroller.errors import Error
from rocroller.runtime import formulas

_UNKNOWN_SIZE = 32  # stands in for a size that depends on data, and so has no value yet


class FakeResults(NamedTuple):
    arrays: list[torch.Tensor]
    scaled: Sequence[tuple[ScaledResult, int]] = ()  # the pairs of them that make a Scaled
    is_tuple: bool = False


def like(argument: Any, name: str) -> FakeResults:
    """One contiguous result, of an argument's shape and type."""
    if not isinstance(argument, torch.Tensor):
        raise Error(f"{name} must be an array, not {type(argument).__name__}")
    return FakeResults([argument.new_empty(argument.shape)])


def traced(dispatcher: Dispatcher, args: Sequence[Any]) -> FakeResults:
    """For a plain product, which is the same for all sizes."""
    problem = dispatcher.state(tuple(map(_example, args)), ())
    return results(problem.command, problem.signature, args)


def traced_variant(variant: Variant, leaves: Sequence[Any]) -> FakeResults:
    problem = variant.use(lambda each, args: each.state(args, ()), tuple(map(_example, leaves)))
    taken, signature = variant.arguments, problem.signature
    args = [leaves[index] for index in taken]
    for index, leaf in enumerate(leaves):
        if index not in taken and isinstance(leaf, torch.SymInt):
            torch._check(leaf == _example(leaf))
    for guard in signature.host.guards:
        _insist_on(guard, args)
    for use in signature.uses:
        for axis, cut in enumerate(use.cuts):
            if cut and use.part == "data":
                torch._check(_elements(args[use.parameter])[0][axis] == cut.length)
    # Two results whose extents happen to be equal now share a dimension.
    extents = dict(_extents(signature, args))
    for dim, extent in _extents(signature, args):
        torch._check(extent == extents[dim])
    return results(problem.command, signature, args)


def results(command: AnyCommand, signature: Signature, args: Sequence[Any]) -> FakeResults:
    """`args` are those that the kernel takes."""
    # A module may hold tensors on another device, which its kernel does not read.
    read = [args[use.parameter] for use in signature.uses]
    device = autograd.tensors_of([*read, *args])[0].device
    extents = dict(_extents(signature, args))
    arrays = [
        torch.empty_permuted(shape, order, dtype=getattr(torch, dtype.numpy_name), device=device)
        for shape, order, dtype in signature.new_results(command, extents)
    ]
    return FakeResults(arrays, signature.scaled_results(extents), signature.returns_tuple)


def _extents(signature: Signature, args: Sequence[Any]) -> Iterator[tuple[Dim, Any]]:
    """Each dimension's, as a Binding finds them, with no test that would give a symbol a value."""
    yield from signature.fixed
    named = {dim for dims in signature.results for dim in dims if dim}
    for use in signature.uses:
        if use.dims and use.part == "data":
            shape = use.shape(_elements(args[use.parameter])[0])
            for dim, extent in zip(use.dims, shape, strict=False):
                if (isinstance(dim, int) or dim in named) and not _is_one(extent):
                    yield dim, extent


def _insist_on(guard: formulas.Guard, args: Sequence[Any]) -> None:
    inputs = {leaf: args[leaf.source[0]] for leaf in formulas.inputs([guard.holds])}
    for leaf, argument in inputs.items():
        inputs[leaf] = _elements(argument)[0][leaf.source[1]] if leaf.op == "size" else argument

    def value_of(formula: Node) -> Any:
        if not formula.args:
            return formulas.evaluate([formula], inputs.__getitem__)[formula]
        # A symbolic truth does not act as 0 or 1. Asking for its value makes it a guard.
        operands = [
            bool(x) if isinstance(x, torch.SymBool) else x for x in map(value_of, formula.args)
        ]
        return formulas.compute(formula.op, *operands)

    try:
        holds = value_of(guard.holds)
    except (Error, AttributeError, NotImplementedError):  # an operation that symbols lack
        for value in inputs.values():
            torch._check(value == _example(value))
    else:
        torch._check(holds if isinstance(holds, torch.SymBool) else holds != 0)


def _example(argument: Any) -> Any:
    """A spec or a number with the values of this run."""
    if isinstance(argument, torch.SymInt):
        return _value_of(argument)
    if isinstance(argument, Scaled):
        rows, depth, *sizes = map(_example, (*argument.block, *argument.stored_shape))
        return replace(argument._mapped(_example), block=(rows, depth), stored_shape=tuple(sizes))
    if not isinstance(argument, torch.Tensor):
        return argument
    shape, dtype = elements_of(argument)
    extents = list(map(_example, shape))
    if dtype.bits < 8:
        return spec(extents, dtype)  # only a product takes these, and its results have one order
    return spec(extents, dtype, strides=list(map(_example, argument.stride())))


def _value_of(symbol: torch.SymInt) -> int:
    if symbol.node.hint is not None:
        return int(symbol.node.hint)
    known = symbol.node.expr.xreplace(symbol.node.shape_env.backed_var_to_val)
    return int(known.subs(dict.fromkeys(known.free_symbols, _UNKNOWN_SIZE)))


def _elements(array: Any) -> tuple[Sequence[Any], DType]:
    return (array.shape, array.dtype) if isinstance(array, Scaled) else elements_of(array)


def _is_one(extent: Any) -> bool:
    """PyTorch makes no symbol of a size that is 1."""
    return isinstance(extent, int) and extent == 1
