"""Matrix products: plain, batched, grouped, and those of our own layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from rocroller.api.scaled import Scaled
from rocroller.api.specs import swapped
from rocroller.command import Node, node
from rocroller.dtypes import f32, i32
from rocroller.torch import flattening, operators  # noqa: F401 (it defines rocroller::call)
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.dominance import Locality
from rocroller.torch.compiler.elements import apply
from rocroller.torch.compiler.indexing import Affine, Coordinates, Lookup, NotLinear, weighted
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.rules.elementwise import ACTIVATIONS
from rocroller.torch.compiler.rules.reductions import MOST_UNROLLED, combined
from rocroller.torch.compiler.rules.table import COSTLY, OperatorCall, operand, rule
from rocroller.torch.compiler.sizes import dense_strides, is_small, tidy, volume
from rocroller.torch.compiler.values import (
    Compute,
    Factors,
    LazyTensor,
    LeftToPyTorch,
    Multiplied,
    Strided,
    element_type,
)

_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@rule("mm bmm", Locality.MEMORY, COSTLY)
def _multiply(call: OperatorCall, a: LazyTensor, b: LazyTensor) -> Compute:
    _check(call, a, b)
    depth = a.shape[-1]
    if is_small(depth, MOST_UNROLLED) or _is_gathered_times_vector(call, a, b):

        def summed(nest: Nest, at: Coordinates) -> Node:
            def term(k: Coordinates) -> Node:
                left, right = (*at[:-1], *k), (*at[:-2], *k, at[-1])
                return apply("mul", nest.element(a, left), nest.element(b, right))

            return combined(nest, "add", [depth], at, term)

        return summed
    factors = Factors(_batch(_matrices(call, a)), _batch(_transposed(_matrices(call, b))))
    call.result.epilogue = [call.result]
    return lambda nest, at: _element(factors, at[0] if at[2:] else Affine(), at[-2], at[-1])


@rule("addmm baddbmm", Locality.MEMORY, COSTLY)
def _multiply_and_add(
    call: OperatorCall, c: LazyTensor, a: LazyTensor, b: LazyTensor, beta: Any = 1, alpha: Any = 1
) -> Compute:
    if alpha == 0:
        raise LeftToPyTorch("it ignores its product")
    product = _multiply(call, a, b)

    def compute(nest: Nest, at: Coordinates) -> Node:
        terms = [(product(nest, at), alpha)]
        if beta != 0:  # else not even a NaN in c counts
            terms.append((operand(nest, c, at, f32), beta))
        return elements.combined("add", (x if n == 1 else apply("mul", x, n) for x, n in terms))

    return compute


@rule("_grouped_mm", Locality.MEMORY, COSTLY)
def _multiply_groups(
    call: OperatorCall, a: LazyTensor, b: LazyTensor, ends: Any = None, bias: Any = None, *_: Any
) -> Compute:
    if (a.rank, b.rank) != (2, 3) or bias is not None:
        raise LeftToPyTorch("its groups are not those of the first operand's rows")
    _check(call, a, b)
    gathered = _gathered_rows(a)
    rows = gathered[0] if gathered else call.storer.strided(a)
    if rows.strides[-1] != 1:
        rows, gathered = call.storer.copy(a), None
    factors = Factors(_batch(rows), _transposed(_matrices(call, b)), call.storer.strided(ends))
    call.result.epilogue = [call.result]

    def compute(nest: Nest, at: Coordinates) -> Node:
        is_all_rows = at[0].offset == 0 and at[0].last == tidy(a.shape[0] - 1)
        if not is_all_rows or (gathered and at[0] != Nest({}).over(a.shape)[0]):
            raise NotLinear
        return _element(factors, Affine(), at[0], at[1], *(gathered or ())[1:])

    return compute


@rule("rocroller::call", Locality.MEMORY, COSTLY, takes_any_type=True)
def _our_layer(call: OperatorCall, text: str, stored: str, *flat: Any) -> Compute:
    """`rr.nn.Linear`, whose kernel can then take an epilogue like any product's."""
    (family, *options), args = flattening.opened(text, *flat)
    if family != "linear" or options[1] not in (None, call.storer.arch):
        raise LeftToPyTorch(f"it is rocroller's own {family}, which has its kernels")
    (x, weight, bias), activation = args, options[0]
    if not isinstance(x, LazyTensor) or isinstance(bias, Scaled) or len(weight.shape) != 2:
        raise LeftToPyTorch("it is rocroller's own linear, which has its kernels")
    _check(call, x, x if isinstance(weight, Scaled) else weight)
    b = _stored(call, weight) if isinstance(weight, Scaled) else _batch(_matrices(call, weight))
    factors = Factors(_batch(_flattened(call, x)), b)
    call.result.epilogue = [call.result]

    def compute(nest: Nest, at: Coordinates) -> Node:
        total = _element(factors, Affine(), weighted(at[:-1], dense_strides(x.shape[:-1])), at[-1])
        total = total if bias is None else apply("add", total, operand(nest, bias, at, f32))
        return ACTIVATIONS[activation](total) if activation else total

    return compute


def fix_quantised_sizes(graph: torch.fx.Graph) -> None:
    """With `dynamic=True` they are symbols, which a format's blocks cannot be. This guards them."""
    for each in graph.find_nodes(op="call_function", target=torch.ops.rocroller.call.default):
        text, _, *flat = torch.fx.node.map_arg(each.args, lambda arg: arg.meta["val"])
        for argument in flattening.opened(text, *flat)[1]:
            if isinstance(argument, Scaled):
                parts = [x for x in argument._arrays if isinstance(x, torch.Tensor)]
                sizes = [n for x in parts for n in (*x.shape, *x.stride(), x.storage_offset())]
                for size in (*argument.block, *argument.stored_shape, *sizes):
                    if isinstance(size, torch.SymInt):
                        int(size)


def _element(factors: Factors, batch: Affine, row: Affine, column: Affine, *rows: Node) -> Node:
    if batch.lookups or row.lookups or column.lookups:
        raise NotLinear
    return node.node("matmul", f32, rows, Multiplied(factors, batch, row, column))


def _check(call: OperatorCall, a: LazyTensor, b: LazyTensor) -> None:
    if a.dtype not in _TYPES or {b.dtype, call.result.dtype} != {a.dtype}:
        raise LeftToPyTorch(f"it multiplies {a.dtype} by {b.dtype}")
    if 0 in (*a.shape, *b.shape):
        raise LeftToPyTorch("it multiplies empty matrices")
    if a.dtype is torch.float32 and a.example.is_cuda and torch.backends.cuda.matmul.allow_tf32:
        raise LeftToPyTorch("TF32 is allowed, which is faster than our f32")


def _is_gathered_times_vector(call: OperatorCall, a: LazyTensor, b: LazyTensor) -> bool:
    """Each token meets its own expert's matrix. As sums of rows, those need not be copied."""
    for matrix, vector, count in ((a, b, b.shape[-1]), (b, a, a.shape[-2])):
        while matrix.source:
            matrix = matrix.source
        is_gathered = matrix.origin.target is torch.ops.aten.index.Tensor and not matrix.in_memory
        if is_gathered and count == 1 and a.rank == 3:
            call.storer.store_source(vector)
            return True
    return False


def _matrices(call: OperatorCall, x: LazyTensor) -> Strided:
    """With rows or columns that are contiguous."""
    found = call.storer.strided(x)
    pairs = zip(found.shape[-2:], found.strides[-2:], strict=True)
    steps = [stride for extent, stride in pairs if extent != 1]
    return found if not steps or (1 in steps and 0 not in steps) else call.storer.copy(x)


def _flattened(call: OperatorCall, x: LazyTensor) -> Strided:
    """As one matrix with contiguous rows."""
    found, rows = call.storer.strided(x), volume(x.shape[:-1])
    moving = [(n, stride) for n, stride in zip(found.shape, found.strides, strict=True) if n != 1]
    step = moving[-2][1] if moving[1:] else 0
    dense = [tidy(step * each) for each in dense_strides([n for n, _ in moving[:-1]])]
    if x.shape[-1] == 1 or (rows != 1 and step == 0) or [s for _, s in moving] != [*dense, 1]:
        found, step = call.storer.copy(x), x.shape[-1]
    return found._replace(shape=(rows, x.shape[-1]), strides=(step, 1))


def _transposed(x: Strided) -> Strided:
    return x._replace(shape=swapped(x.shape, -2, -1), strides=swapped(x.strides, -2, -1))


def _batch(x: Strided) -> Strided:
    return x if x.shape[2:] else x._replace(shape=(1, *x.shape), strides=(0, *x.strides))


def _stored(call: OperatorCall, weights: Scaled) -> Scaled:
    """With a Strided for each of its tensors."""
    tensors = {name: x for name, x in weights._parts.items() if isinstance(x, LazyTensor)}
    parts = {name: call.storer.as_in_pytorch(x) for name, x in tensors.items()}
    has_gaps = any(1 not in (*x.strides[-2:], volume(x.shape)) for x in parts.values())
    if weights.order is not None or weights.transposed or has_gaps:
        raise LeftToPyTorch("it is rocroller's own linear, whose weights need a copy")
    sizes = {"stored_shape": weights.stored_shape, "block": weights.block}
    known = {name: tuple(n and int(n) for n in each) for name, each in sizes.items()}
    return replace(weights, **parts, **known)  # type: ignore[arg-type]


def _gathered_rows(a: LazyTensor) -> tuple[Strided, Node] | None:
    """If its rows are looked up in a matrix: that, and the number of each row there."""
    probe = Nest.plain_element(a)
    if not probe or probe[0] != Nest({}).over(a.shape):
        return None
    depth, read = probe[0][1], elements.cast(probe[1], element_type(a.dtype))
    if read.op != "read" or read.args[1:]:
        return None
    storage, index = read.source
    only_row = Lookup(elements.number(0, i32), 1), 0
    (position, rows), stride = next(iter(index.lookups), only_row)
    follows_rows = elements.variables_of([position]).isdisjoint(depth.variables)
    is_simple = not any(x.op == "read" and x.args for x in node.in_order([position]))
    if not (follows_rows and is_simple and index.terms[: len(index.variables)] == depth.terms):
        return None
    return Strided(storage, (rows, a.shape[1]), (stride, 1), index.offset), position
