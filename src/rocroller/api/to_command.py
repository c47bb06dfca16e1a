"""From a traced graph and its examples to a Command over b, m, n and k, and its Signature."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rocroller.api.arguments import Argument, Array
from rocroller.api.host_part import HostPart, kind_of
from rocroller.api.language.numbers import names_of
from rocroller.api.language.terms import K, Placement
from rocroller.api.language.tracing import Traced, identifier
from rocroller.api.signature import Dim, Extents, Signature, Use, extents_of_part, walk
from rocroller.command import Command, Node, Operand, Scalar, Tensor, node
from rocroller.command.expand import random_bits
from rocroller.command.tensor import ALIGNMENTS, AXES
from rocroller.dtypes import DType, e8m0
from rocroller.errors import Error
from rocroller.runtime import View, formulas

_MAX_MERGED = 2**30  # elements along one axis, well inside what kernels can index


class _Placed(NamedTuple):
    """An example, and what each of its dimensions is."""

    view: View
    dims: tuple[Dim, ...]


class ToCommand:
    """Decides the groups, then each tensor's contiguous axis and alignment, from the examples."""

    def __init__(
        self,
        traced: Traced,
        names: tuple[str, ...],
        examples: Sequence[Argument],
        outs: Sequence[View],
        max_align: int,
    ) -> None:
        self._traced, self._names, self._examples = traced, names, examples
        self._max_align, self._shape, results = max_align, traced.shape, traced.results
        nodes = node.in_order(results)
        leaves = [each for each in nodes if each.op in ("argument", "matmul")]
        self._numbers = [each for each in nodes if each.op == "number"]
        self._placements = list(
            dict.fromkeys(placement for leaf in leaves for placement in leaf.source)
        )
        products = [leaf.source for leaf in leaves if leaf.op == "matmul"]
        self._reduces = any(each.op == "reduction" for each in nodes)
        self._all = tuple(range(len(self._shape)))
        shapes = [
            tuple(1 if d is None else self._shape[d] for d in dims) for dims in traced.result_dims
        ]
        if outs and [out.shape for out in outs] != shapes:
            shown = " and ".join(map(str, dict.fromkeys(shapes)))
            raise Error(f"out must be {len(results)} array(s) of shape {shown}")

        self._outs = [*map(_Placed, outs, traced.result_dims)]
        self.extents: dict[Dim, int] = dict(enumerate(self._shape))
        self._placed = self._outs + [
            _Placed(part.view, self._dims(placement))
            for placement in self._placements
            for part in examples[placement.parameter].values()
            if isinstance(part, Array)
        ]
        self._output_unit = "n"
        groups = self._product_groups(products) if products else self._elementwise_groups()
        absent = tuple(index for index, parts in enumerate(examples) if not parts)
        self._signature = Signature(
            names,
            (),
            len(self._shape),
            groups,
            traced.returns_tuple,
            absent,
            results=tuple(traced.result_dims),
        )
        self._uses: list[Use] = []
        self._operands: dict[Placement, Operand] = {}
        self._fast_axis: str | None = None
        self._formulas: dict[str, Node] = {}

    def finish(self) -> tuple[Command, Signature]:
        self._fast_axis = self._output(0, self._traced.results[0].dtype).unit
        values = node.rebuild(self._traced.results, self._resolve)
        outputs = [(self._output(i, value.dtype), value) for i, value in enumerate(values)]
        command = Command(tuple(outputs))
        kept = {argument.name for argument in command.arguments}
        uses = [use if use.name in kept else use._replace(name=None) for use in self._uses]
        taken = {use.parameter for use in uses if use.name}
        host = HostPart(
            {name: formula for name, formula in self._formulas.items() if name in kept},
            tuple(self._traced.guards),
            tuple(self._traced.broadcast_guards),
            {
                i: kind_of(parts)
                for i, parts in enumerate(self._examples)
                if parts and i not in taken
            },
        )
        return command, replace(self._signature, uses=tuple(uses), host=host)

    def _dims(self, placement: Placement) -> tuple[Dim, ...]:
        """An extent of 1 that the example broadcasts stays 1 in every call."""
        shape = self._examples[placement.parameter]["data"].view.shape
        dims = [place if place == K else place + len(self._shape) for place in placement.places]
        return tuple(
            dim if dim == K or extent == self._shape[dim] else None
            for dim, extent in zip(dims, shape, strict=True)
        )

    def _used(self, dims: Sequence[int]) -> list[int]:
        """Without the dimensions that `x[:, None]` made and no array fills."""
        inputs = self._placed[len(self._outs) :]
        return [dim for dim in dims if any(dim in placed.dims for placed in inputs)]

    def _merges(self, outer: int, group: tuple[Dim, ...]) -> bool:
        """Whether every array can walk `outer` and `group` as one axis."""
        merged = (outer, *group)
        return math.prod(self.extents[dim] for dim in merged) <= _MAX_MERGED and all(
            len({dim in dims for dim in merged}) == 1
            and walk(view, dims, self.extents, merged) is not None
            for view, dims in self._placed
        )

    def _elementwise_groups(self) -> dict[str, tuple[Dim, ...]]:
        reduced = self._all[-1:] if self._reduces else ()
        order = self._used([dim for dim in self._all if dim not in reduced])
        if guide := next((p for p in self._placed if set(order) <= set(p.dims)), None):
            # Dimensions follow the memory of the first full array, as NumPy's results do.
            strides = dict(zip(guide.dims, guide.view.strides, strict=True))
            moving = [dim for dim in order if self.extents[dim] > 1 and strides[dim]]
            by_stride = iter(sorted(moving, key=lambda dim: -abs(strides[dim])))
            order = [next(by_stride) if dim in moving else dim for dim in order]
        order += reduced
        groups: list[tuple[Dim, ...]] = [tuple(order[-1:])]
        for dim in order[-2::-1]:
            if len(groups) == 3 or (groups[0] != reduced and self._merges(dim, groups[0])):
                groups[0] = (dim, *groups[0])
            else:
                groups.insert(0, (dim,))
        return dict(zip("bmn"[-len(groups) :], groups, strict=True))

    def _product_groups(
        self, products: Sequence[Sequence[Placement]]
    ) -> dict[str, tuple[Dim, ...]]:
        a, b = products[0]
        self._rows = a.own
        depths = {
            self._examples[x.parameter]["data"].view.shape[x.places.index(K)] for x, _ in products
        }
        if len(depths) > 1 or any({x.own, y.own} != {a.own, b.own} for x, y in products):
            raise Error("one kernel's products have one shape and one K; compile a kernel for each")
        (self.extents[K],) = depths
        m, n = (tuple(place + len(self._shape) for place in side.own) for side in (a, b))
        if m > n:
            self._output_unit = "m"
        batch = [dim for dim in self._used(self._all) if dim not in m + n]
        shuffled = any(
            isinstance(part, Array) and part.blocking
            for operand in (self._in_order(pair)[0] for pair in products)
            for part in self._examples[operand.parameter].values()
        )
        # [B, S, K] @ [K, N] is one tall product.
        while batch and m and not shuffled and self._merges(batch[-1], m):
            m = (batch.pop(), *m)
        return ({"b": tuple(batch)} if batch else {}) | {"m": m, "n": n, K: (K,)}

    def _in_order(self, operands: Sequence[Placement]) -> Sequence[Placement]:
        """A product's operand along m, then that along n. A later product may be transposed."""
        return operands if operands[0].own == self._rows else operands[::-1]

    def _resolve(self, each: Node, args: tuple[Node, ...]) -> Node:
        if each.op == "number":
            return node.scalar(Scalar(self._scalar_name(each), each.dtype))
        if each.op == "argument":
            return node.load(self._input(each.source[0], "data", ()))
        if each.op == "matmul":
            a, b = map(self._operand, self._in_order(each.source), "mn")
            return node.product(a, b, each.dtype)
        if each.op == "reduction":
            return node.reduce(each.source[0].op, *args)
        if each.op == "random":
            return random_bits(args[0], each.source[0].stream, self._signature.groups)
        return node.node(each.op, each.dtype, args, each.source)

    def _scalar_name(self, number: Node) -> str:
        """An argument is passed as it is if nothing else reads it. The host computes the rest."""
        formula = number.source.formula
        others = [each.source.formula for each in self._numbers if each is not number]
        others += [guard.holds for guard in self._traced.guards]
        if formula.op == "parameter" and formula not in formulas.inputs(others):
            return self._use(formula.source[0], "data", None)
        read = "_".join(names_of([formula], self._names))
        name = self._fresh(identifier(f"from_{read}" if formula.args else read, "number"))
        self._formulas[name] = formula
        return name

    def _operand(self, placement: Placement, row: str) -> Operand:
        """The same for each product that shares it, so that it is read once."""
        if placement not in self._operands:
            self._operands[placement] = self._new_operand(placement, row)
        return self._operands[placement]

    def _new_operand(self, placement: Placement, row: str) -> Operand:
        data = self._input(placement, "data", (row, K))
        scales = self._examples[placement.parameter].get("scales")
        if scales is None:
            return Operand(data)
        if isinstance(scales, Array):
            return Operand(data, self._input(placement, "scales", (row, K)))
        return Operand(data, Scalar(self._use(placement.parameter, "scales", None), e8m0))

    def _use(self, parameter: int, part: str, dims: tuple[Dim, ...] | None) -> str:
        """Note a use of a parameter, and name the Command's argument for it."""
        base = identifier(self._names[parameter], f"arg{parameter}")
        name = self._fresh(base if part == "data" else f"{base}_{part}")
        self._uses.append(Use(name, parameter, part, dims))
        return name

    def _fresh(self, base: str) -> str:
        taken = {"workspace", *self._formulas, *(use.name for use in self._uses)}
        names = itertools.chain([base], (f"{base}_{count}" for count in itertools.count(2)))
        return next(name for name in names if name not in taken)

    def _input(self, placement: Placement, part_name: str, required: tuple[str, ...]) -> Tensor:
        part, dims = self._examples[placement.parameter][part_name], self._dims(placement)
        groups = self._signature.groups
        axes = tuple(
            axis for axis in AXES if axis in required or set(groups.get(axis, ())) & set(dims)
        )
        extents = extents_of_part(self.extents, part_name)
        name = self._use(placement.parameter, part_name, dims)
        tensor = self._tensor(name, _Placed(part.view, dims), extents, axes)
        return replace(tensor, blocking=part.blocking)

    def _output(self, index: int, dtype: DType) -> Tensor:
        name = self._fresh("out" if len(self._traced.results) == 1 else f"out{index}")
        dims, unit = self._traced.result_dims[index], self._output_unit
        axes = tuple(axis for axis in "bmn" if axis in self._signature.groups)
        if dims != self._all:  # one element for each row
            axes, unit = axes[:-1], "m"
        dense = self._signature.dense(View(0, (), (), dtype), dims, self.extents, unit)
        view = self._outs[index].view._replace(dtype=dtype) if self._outs else dense
        return self._tensor(name, _Placed(view, dims), self.extents, axes, unit if axes else None)

    def _tensor(
        self,
        name: str,
        placed: _Placed,
        extents: Extents,
        axes: tuple[str, ...],
        preferred: str | None = None,
    ) -> Tensor:
        """The layout that takes `placed` as it is, or else the one that its copies will have."""
        signature, (view, dims) = self._signature, placed
        axis_of = {dim: axis for axis in axes if axis != "b" for dim in signature.groups[axis]}
        adjacent = [axis_of.get(dim) for dim, s in zip(dims, view.strides, strict=True) if s == 1]
        units: list[str | None] = [axis for axis in adjacent[::-1] if axis]
        if preferred in units:
            units.insert(0, preferred)
        if K not in axes and not preferred:
            units.append(None)
        for unit in units:
            fitted = signature.collapse(view, dims, extents, axes, unit)
            if fitted and not _has_crowded_lines(fitted, axes, unit):
                break
        else:
            unit = preferred or (axes[-1] if axes[-1] != "b" else None)
            dims = signature.widened(dims, axes)
            fitted = signature.collapse(
                signature.dense(view, dims, extents, unit), dims, extents, axes, unit
            )
        assert fitted
        align = self._alignment(fitted, axes, unit if self._has_wide_accesses(axes, unit) else None)
        return Tensor(name, view.dtype, axes, unit, align)

    def _has_wide_accesses(self, axes: tuple[str, ...], unit: str | None) -> bool:
        """Whether alignment would buy speed. Elsewhere, relying on it would only refuse sizes."""
        groups = self._signature.groups
        if K in axes:
            return True
        if self._reduces:  # a row's one result, or one input, is a small part of the traffic
            return "n" in axes and (unit == "n" or self._all not in self._traced.result_dims)
        if K in groups and not (groups["m"] and groups["n"]):
            return False  # with a vector for an operand, all that counts is reading the matrix
        is_products_matrix = K in groups and {"m", "n"} <= set(axes)
        return is_products_matrix or unit == self._fast_axis

    def _alignment(self, view: View, axes: tuple[str, ...], unit: str | None) -> int:
        """16 bytes or the least there is, so that a kernel for odd sizes takes them all."""
        least = max(view.dtype.bits // 8, 1)
        if unit is None:
            return least
        counts = [
            extent if axis == unit else stride * (extent > 1)
            for axis, extent, stride in zip(axes, view.shape, view.strides, strict=True)
        ]
        bits = math.gcd(view.address * 8, *(count * view.dtype.bits for count in counts))
        has_short_rows = view.dtype.bits < 8 or view.dtype is e8m0
        offered = ALIGNMENTS if has_short_rows else ALIGNMENTS[:1]
        fitting = [size for size in offered if bits % (8 * size) == 0]
        return max(min(max(fitting, default=least), self._max_align), least)


def _has_crowded_lines(view: View, axes: tuple[str, ...], unit: str | None) -> bool:
    """Whether the word in which one k's line of an operand ends reaches past the next k's line.

    The loads need room for that, which a single column of bytes or a stride of 0 does not leave.
    """
    if K not in axes or unit in (K, None):
        return False
    extent, stride = (dict(zip(axes, each, strict=True)) for each in (view.shape, view.strides))
    padding = -extent[unit] * view.dtype.bits % 32
    return extent[K] > 1 and stride[K] * view.dtype.bits < padding
