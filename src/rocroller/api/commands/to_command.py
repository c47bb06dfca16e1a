"""From a traced graph and its examples to a Command over b, m, n and k, and its Signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rocroller.api.arguments import Argument, cut_view
from rocroller.api.commands import row_groups
from rocroller.api.commands.arrangement import Arrangement
from rocroller.api.commands.grouping import Placed
from rocroller.api.commands.inputs import Inputs
from rocroller.api.commands.tensor_layouts import TensorLayouts
from rocroller.api.host_part import HostPart, kind_of
from rocroller.api.language.terms import K, Placement, RowBlocks, Rows
from rocroller.api.language.tracing import Traced
from rocroller.api.signature import SECOND_K, Signature, Use
from rocroller.command import Command, Groups, Node, Scalar, Tensor, node
from rocroller.command.expand import random_bits
from rocroller.dtypes import DType, f32, i32, u32
from rocroller.errors import Error
from rocroller.runtime import View, formulas


class ToCommand:
    """Replaces the trace's placeholders by a Command's nodes, and lays out each output."""

    def __init__(
        self,
        traced: Traced,
        names: tuple[str, ...],
        examples: Sequence[Argument],
        outs: Sequence[View],
        max_align: int,
    ) -> None:
        self._traced, self._frame = traced, traced.frame
        self._arranged = arranged = Arrangement(traced, names, examples, outs)
        self._layouts = TensorLayouts(arranged.signature, self._frame, arranged.reduces, max_align)
        self._inputs = Inputs(arranged, self._layouts)
        nodes = node.in_order(output.value for output in self._frame.outputs)
        self._numbers = [each for each in nodes if each.op == "number"]
        self._row_groups: Groups | None = None

    def finish(self) -> tuple[Command, Signature]:
        results = [output.value for output in self._frame.outputs]
        self._layouts.fast_axis = self._output(0, results[0].dtype).unit
        values = node.rebuild(results, self._resolve)
        outputs = [(self._output(i, value.dtype), value) for i, value in enumerate(values)]
        command = Command(tuple(outputs), self._row_groups)
        kept = {argument.name for argument in command.arguments}
        uses = [use if use.name in kept else use._replace(name=None) for use in self._inputs.uses]
        if command.groups:  # results are of the first array's library, which should not be an index
            uses.sort(key=lambda use: use.parameter)
        taken = {use.parameter for use in uses if use.name}
        host = HostPart(
            {name: formula for name, formula in self._inputs.formulas.items() if name in kept},
            tuple(self._traced.guards),
            tuple(dict.fromkeys(self._frame.guards)),
            {
                i: kind_of(parts)
                for i, parts in enumerate(self._arranged.examples)
                if parts and i not in taken
            },
        )
        return command, replace(self._arranged.signature, uses=tuple(uses), host=host)

    def _resolve(self, each: Node, args: tuple[Node, ...]) -> Node:
        if each.op == "number":
            return node.scalar(Scalar(self._scalar_name(each), each.dtype))
        if each.op == "argument":
            return node.load(self._inputs.tensor(each.source[0], "data", ()))
        if each.op == "gather":
            return node.gather(self._inputs.tensor(each.source[0], "data", ()), *args)
        if each.op == "matmul":
            a, b = self._arranged.in_order(each.source)
            return self._product(a, b, each.dtype, *args)
        if each.op == "reduction":
            return node.reduce(each.source[0].op, self._to_full_width(each.source[0], *args))
        if each.op == "block_reduction":
            (rows,) = each.source
            return node.reduce_blocks(rows.op, self._to_full_width(rows, *args), rows.block)
        if each.op == "position":
            return self._position(each.source[0].place)
        if each.op == "random":
            return random_bits(args[0], each.source[0].stream, self._arranged.places)
        return node.node(each.op, each.dtype, args, each.source)

    def _position(self, place: int | None) -> Node:
        for axis, places in self._arranged.places.items():
            if place is not None and places == (place + self._frame.rank,):
                return node.bitcast(node.index(axis), i32)
        return node.constant(0, i32)

    def _to_full_width(self, rows: Rows | RowBlocks, value: Node) -> Node:
        """A Command reduces along all of n, so a shorter row is filled with the identity."""
        if self._arranged.sizes(rows.shape)["n"] != "n":
            if rows.width.fixed != 1:
                width = node.constant(rows.width.fixed, u32)
            else:
                width = node.scalar(Scalar(self._inputs.computed(rows.width.formula), u32))
            is_inside = node.apply("lt", node.index("n"), width)
            value = node.select(is_inside, value, node.identity(rows.op, value.dtype))
        return value

    def _scalar_name(self, number: Node) -> str:
        """An argument is passed as it is if nothing else reads it. The host computes the rest."""
        formula = number.source.formula
        others = [each.source.formula for each in self._numbers if each is not number]
        others += [guard.holds for guard in self._traced.guards]
        if formula.op == "parameter" and formula not in formulas.inputs(others):
            return self._inputs.named(Use(None, formula.source[0], "data", None))
        return self._inputs.computed(formula)

    def _product(
        self, a: Placement, b: Placement, dtype: DType, groups: Node | None = None
    ) -> Node:
        operands = self._inputs.operand(a, b, "m"), self._inputs.operand(b, a, "n")
        factors = self._inputs.factors(a, b)
        if groups:
            self._row_groups = row_groups.stated(groups)
            factors = [row_groups.inside_groups(factor, groups) for factor in factors]
        factors += self._inputs.factors(b, a)
        is_main = K in self._arranged.placed(a, "data").dims
        if factors and is_main and SECOND_K in self._arranged.extents:
            raise Error(
                "beside a product of a second K, an operand has no global scale, and its scales "
                "are an array; multiply them out, or compile a kernel for each K"
            )
        # Integer codes whose scales all come afterwards are summed exactly.
        result = node.product(*operands, None if factors else dtype)
        for factor in factors:
            result = node.apply("mul", node.convert(result, f32), node.convert(factor, f32))
        return result

    def _output(self, index: int, dtype: DType) -> Tensor:
        outputs, cuts = self._frame.outputs, self._traced.pieces[index].cuts
        name = self._inputs.fresh("out" if len(outputs) == 1 else f"out{index}")
        (sizes, unit), block = self._output_axes(index, dtype), self._output_block(index)
        signature = self._arranged.signature
        stored, extents = signature.as_stored(index, dtype, block, self._arranged.extents)
        if self._arranged.outs:
            view = self._arranged.outs[index].view._replace(dtype=stored)
        else:
            leader = signature.leader(index)
            axes = self._output_axes(leader, dtype)
            view = cut_view(signature.result(leader, *axes, stored, extents).view, cuts)
        placed = Placed(view, outputs[index].dims, outputs[index].shape)
        is_column = any(cuts) and len(sizes) < len(self._arranged.places)  # beside wider pieces
        tensor = self._layouts.tensor(name, placed, extents, sizes, None if is_column else unit)
        ends_in_padding = dtype.group > 1 and self._arranged.extents[placed.dims[-1]] % dtype.group
        align = stored.bits // 8 if block > 1 or ends_in_padding else tensor.align
        return replace(tensor, dtype=dtype, align=align, block=block)

    def _output_block(self, index: int) -> int:
        result = self._traced.pieces[index].result
        return next((x.depth or 1 for x in self._traced.scaled if x.codes + 1 == result), 1)

    def _output_axes(self, index: int, dtype: DType) -> tuple[tuple[str, ...], str | None]:
        """Their sizes, and the one that a new array is contiguous along."""
        _, shape, dims = self._frame.outputs[index]
        sizes = tuple(self._arranged.sizes(shape).values())
        if self._arranged.reduces and shape[-1] not in dims:  # one element for each row
            return sizes[:-1], "m" if sizes[:-1] else None
        if self._output_block(index) > 1 and dtype is f32 and self._arranged.places.get("m"):
            return sizes, "m"  # which is how a product loads such scales fastest
        return sizes, self._arranged.output_unit if sizes else None
