"""The launch for a portion that has products: they are its main loop, and the rest its epilogue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rocroller.api.problem import Problem, state
from rocroller.api.scaled import Scaled
from rocroller.api.specs import spec
from rocroller.command import Command, Groups, Node, Operand, Scalar, Tensor, node
from rocroller.command.tensor import GATHERED_ROWS
from rocroller.dtypes import DType, f32
from rocroller.kernels.addends import addends
from rocroller.torch.compiler.indexing import Affine
from rocroller.torch.compiler.loops import Merged, Portion
from rocroller.torch.compiler.sizes import Size, at_most, is_small, tidy, typical, volume
from rocroller.torch.compiler.steps import Along, Bound, KernelStep, StepBuilder
from rocroller.torch.compiler.translation import Translator
from rocroller.torch.compiler.values import (
    LeftToPyTorch,
    Multiplied,
    Strided,
    element_type,
)

_MOST_PRODUCTS, _FEW_ROWS = 4, 64
_DEEPEST_ADDEND = 256  # LoRA's rank. A deeper product is faster in a pipeline of its own


def product_step(portions: Sequence[Portion]) -> KernelStep:
    """Several portions must `share_rows`."""
    builder, outputs, groups = StepBuilder({}), [], None
    for portion in portions:
        sources = [each.source for each in portion.products]
        main: Multiplied = max(sources, key=lambda each: typical(_depth(each)))
        axes = _axes(portion, main)
        _check_together(sources, main, axes)
        loops = {axis: (found or [Merged(())])[0] for axis, found in axes.items()}
        builder.sizes |= {axis: loop.extent for axis, loop in loops.items()} | {"k": _depth(main)}
        translator = Translator(builder, portion, axes)
        groups = _groups(builder, translator, portion.products)
        for each in portion.products:
            translator.done[each] = _product(builder, each, loops)
        outputs += translator.outputs()
    command = Command(tuple(outputs), groups)
    addends(command)  # refuses a second K that no kernel can take
    if len({(x.a.tensor.unit, x.b.tensor.unit) for x in command.products}) > 1:
        raise LeftToPyTorch("its products are laid out differently")
    return builder.finish(command, (name for each in portions for name in each.operators))


def share_rows(portions: Sequence[Portion]) -> bool:
    """Whether they are a few rows times matrices of one shape, such as those of k and v.

    Each is then too short to hide its own start and end, so one launch is the faster.
    """
    products = [each.source for portion in portions for each in portion.products]
    a, width = products[0].factors.a, products[0].factors.b.shape[-2]
    return len(products) == len(portions) <= _MOST_PRODUCTS and all(
        (each.factors.a, each.factors.ends, each.batch) == (a, None, Affine())
        and [volume(x.extent for x in at.variables) for at in each[2:]] == [a.shape[1], width]
        and is_small(a.shape[1], _FEW_ROWS)
        for each in products
    )


def _depth(product: Multiplied) -> Size:
    return product.factors.a.shape[-1]


def _axes(portion: Portion, main: Multiplied) -> dict[str, list[Merged]]:
    by_axis = dict(zip("bmn", (index.variables for index in main[1:]), strict=True))
    axes = {axis: portion.loops(variables) for axis, variables in by_axis.items()}
    is_dealt_once = sorted(x.name for each in by_axis.values() for x in each) == sorted(
        x.name for x in portion.variables
    )
    if not is_dealt_once or any(loops[1:] for loops in axes.values()):
        raise LeftToPyTorch("its elements do not lie as those of a product do")
    return {axis: loops for axis, loops in axes.items() if loops or axis != "b"}


def _check_together(
    products: Sequence[Multiplied], main: Multiplied, axes: Mapping[str, Sequence[Merged]]
) -> None:
    for each in products:
        if [x.variables for x in each[1:]] != [x.variables for x in main[1:]]:
            raise LeftToPyTorch("its products have different shapes")
        if _depth(each) != _depth(main) and not is_small(_depth(each), _DEEPEST_ADDEND):
            raise LeftToPyTorch("its products have different depths")
        if each.factors.a.storage.dtype != main.factors.a.storage.dtype:
            raise LeftToPyTorch("its products have different types")
        if each.factors.ends != main.factors.ends:
            raise LeftToPyTorch("its products have different groups")
    width = axes["n"][0].extent if axes["n"] else 1
    uses = Counter(each.factors for each in products)
    repeats = any(not at_most(count * width, x.b.shape[-2]) for x, count in uses.items())
    if repeats or len(products) > _MOST_PRODUCTS:
        raise LeftToPyTorch("it would compute a product's elements twice")


def _groups(
    builder: StepBuilder, translator: Translator, products: Sequence[Node]
) -> Groups | None:
    first = products[0]
    if (ends := first.source.factors.ends) is None:
        return None
    for each in products:
        row = each.source.row
        if each.args != first.args or row.offset != 0 or row.last != tidy(builder.sizes["m"] - 1):
            raise LeftToPyTorch("it takes only some rows of a grouped product")
    dtype, axes = element_type(ends.storage.dtype), {"b": Along(*ends.shape, *ends.strides)}
    tensor = builder.input(ends.storage, dtype, ends.offset, axes)
    return Groups(tensor, translator.translated(first.args[0]) if first.args else None)


def _product(builder: StepBuilder, product: Node, loops: Mapping[str, Merged]) -> Node:
    (factors, batch, row, column), depth = product.source, _depth(product.source)
    a, b, at = factors.a, factors.b, {"b": batch, "m": row, "n": column}
    if product.args:  # its rows are gathered
        builder.sizes[GATHERED_ROWS] = a.shape[1]
        first = _operand(builder, a, "m", {"m": Along(a.shape[1], a.strides[1])}, a.offset)
        first = replace(first, sizes=(GATHERED_ROWS, "k"))
    else:
        first = _operand(builder, a, "m", *_walked(a, "m", at, loops))
    if isinstance(b, Scaled):
        return _with_scaled(builder, first, b, depth, column, loops["n"])
    axes, offset = _walked(b, "n", at, loops)
    if factors.ends:
        axes = {"b": Along(b.shape[0], b.strides[0]), **axes}
    b = b._replace(shape=(*b.shape[:2], depth))  # which may be another symbol of the same value
    return node.product(Operand(first), Operand(_operand(builder, b, "n", axes, offset)))


def _walked(
    matrices: Strided, rows: str, at: Mapping[str, Affine], loops: Mapping[str, Merged]
) -> tuple[dict[str, Along], Size]:
    """How an operand lies along the batch and its rows, and where it starts."""
    index = at["b"] * matrices.strides[0] + at[rows] * matrices.strides[1] + matrices.offset
    axes = {x: Along(loops[x].extent, loops[x].stride(index)) for x in ("b", rows) if x in loops}
    return {x: along for x, along in axes.items() if x == rows or along.stride != 0}, index.offset


def _operand(
    builder: StepBuilder, matrices: Strided, rows: str, axes: Mapping[str, Along], offset: Size
) -> Tensor:
    whole = {**axes, "k": Along(matrices.shape[2], matrices.strides[2])}
    dtype = element_type(matrices.storage.dtype)
    return builder.input(matrices.storage, dtype, offset, whole, units=("k", rows))


def _with_scaled(
    builder: StepBuilder, a: Tensor, weights: Scaled, depth: Size, column: Affine, loop: Merged
) -> Node:
    """The tracer knows each format, so its product is taken, with our tensors in place of its."""
    step = max(loop.stride(column), 1)
    rows = column.offset, column.offset + (loop.extent - 1) * step + 1, step
    if builder.sizes["k"] != depth or not all(isinstance(each, int) for each in rows):
        raise LeftToPyTorch("it takes a part of quantised weights that is not known")
    lying = {name: x for name, x in weights._parts.items() if isinstance(x, Strided)}
    specs: dict[str, Any] = {
        name: spec(x.shape, x.storage.dtype, strides=x.strides) for name, x in lying.items()
    }
    problem = _traced(a.dtype, tuple(vars(replace(weights, **specs)).items()), rows)
    own: dict[Any, Any] = {None: None}
    declared = {each.name: each for each in problem.command.arguments}
    for use in problem.signature.uses:
        if isinstance(old := declared.get(use.name or ""), Scalar):
            own[old] = builder.scalar(getattr(weights, use.part), old.dtype)
        elif old and use.parameter:
            view, part = problem.views[old.name], lying[use.part]
            offset = view.address + part.offset * part.storage.dtype.itemsize
            own[old] = replace(old, name=builder.name("in"))
            builder.bind(own[old].name, Bound(part.storage, offset, view.shape, view.strides))

    def rebound(old: Node, args: tuple[Node, ...]) -> Node:
        if old.op != "product":
            source = own[old.source] if old.op in ("load", "scalar") else old.source
            return node.node(old.op, old.dtype, args, source)
        b = old.source.b
        b = replace(b, tensor=own[b.tensor], scale=own[b.scale], zero=own[b.zero])
        return node.product(Operand(a), b, old.dtype)

    ((_, value),) = problem.command.outputs
    assert value
    return node.rebuild([value], rebound)[0]


@lru_cache(maxsize=256)
def _traced(dtype: DType, fields: tuple[tuple[str, Any], ...], rows: tuple[int, ...]) -> Problem:
    weights = Scaled(**dict(fields))
    is_whole = rows == (0, weights.shape[0], 1)

    def product(x: Any, w: Any) -> Any:
        return (x @ (w if is_whole else w[slice(*rows)]).T).astype(f32)

    return state(product, (spec((2, weights.shape[1]), dtype), weights))
