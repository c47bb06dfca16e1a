"""From a traced graph and its examples to a Command over b, m, n and k, and its Signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rocroller.api import row_groups, scale_places
from rocroller.api.arguments import Argument, Array, cut_view, gathered_view
from rocroller.api.blocks import WHOLE_DEPTH
from rocroller.api.grouping import Grouping, Placed, Places
from rocroller.api.host_part import HostPart, kind_of
from rocroller.api.language.frames import Shape
from rocroller.api.language.numbers import names_of
from rocroller.api.language.terms import GROUP, SOURCE_ROW, K, Placement, RowBlocks, Rows
from rocroller.api.language.tracing import Traced, identifier, unused_name
from rocroller.api.signature import SECOND_K, Dim, Signature, Use, is_depth
from rocroller.api.tensor_layouts import TensorLayouts
from rocroller.command import Command, Groups, Node, Operand, Scalar, Tensor, node
from rocroller.command.expand import random_bits
from rocroller.command.tensor import AXES, GATHERED_ROWS, TABLE, axis_of
from rocroller.dtypes import DType, e8m0, f32, i32, u32
from rocroller.errors import Error
from rocroller.runtime import View, formulas


class ToCommand:
    """Decides the groups, then each tensor, from the examples."""

    def __init__(
        self,
        traced: Traced,
        names: tuple[str, ...],
        examples: Sequence[Argument],
        outs: Sequence[View],
        max_align: int,
    ) -> None:
        self._traced, self._frame, self._names = traced, traced.frame, names
        nodes = node.in_order(output.value for output in self._frame.outputs)
        leaves = [each for each in nodes if each.op in ("argument", "gather", "matmul")]
        self._numbers = [each for each in nodes if each.op == "number"]
        matmuls = [leaf for leaf in leaves if leaf.op == "matmul"]
        products = [each.source for each in matmuls]
        if products and len(self._frame.extents) > self._frame.rank:
            raise Error(
                "with a product, a kernel's results and the pieces that it concatenates have one "
                "shape; return the product, and compute the rest in a kernel of its own"
            )
        self._examples = row_groups.with_scales_gathered(matmuls, examples, names)
        self._reduces = any(each.op == "reduction" for each in nodes)

        self.extents: dict[Dim, int] = dict(enumerate(self._frame.shape))
        self.extents |= self._depths(products) | row_groups.extents(matmuls, examples)
        if {SECOND_K, GROUP} <= self.extents.keys():
            raise Error("one kernel's grouped products have the same K; compile one for each")
        if SECOND_K in self.extents:
            self._examples = list(map(scale_places.kept_in_loop, examples))
        self._tables: dict[Any, int] = {}  # the dimension that each table is gathered along
        inputs = [
            self._placed(placement, name)
            for placement in dict.fromkeys(one for leaf in leaves for one in leaf.source)
            for name, part in examples[placement.parameter].items()
            if isinstance(part, Array) and name != "order"
        ]
        self._outs = self._pieces_of(outs)
        counted = {each.source[0].place for each in nodes if each.op == "position"} - {None}
        counted = {place + self._frame.rank for place in counted}
        grouping = Grouping(self._frame, self.extents, inputs, self._outs, self._joined(), counted)
        self._output_unit = "n"
        if products:
            self._places = self._product_places(products, grouping)
        else:
            self._places = grouping.elementwise(self._reduces or bool(traced.scaled))
        if traced.scaled and self._places["n"] != (self._frame.rank - 1,):
            raise Error(
                "a product is quantized only along the columns of its second operand; write "
                "(a @ b).T as b.T @ a.T, or return the product and call rr.quantize on that"
            )
        self._groups: dict[str, tuple[Dim, ...]] = dict(self._places)
        self._groups |= {depth: (depth,) for depth in (K, SECOND_K) if depth in self.extents}
        self._groups |= {x: (dim,) for x, dim in row_groups.SIZES.items() if dim in self.extents}
        self._signature = self._new_signature()
        self._layouts = TensorLayouts(self._signature, self._frame, self._reduces, max_align)
        self._row_groups: Groups | None = None
        self._uses: list[Use] = []
        self._inputs: dict[Any, Tensor] = {}
        self._scalars: dict[tuple[Placement, str, DType], Scalar] = {}
        self._formulas: dict[str, Node] = {}

    def finish(self) -> tuple[Command, Signature]:
        results = [output.value for output in self._frame.outputs]
        self._layouts.fast_axis = self._output(0, results[0].dtype).unit
        values = node.rebuild(results, self._resolve)
        outputs = [(self._output(i, value.dtype), value) for i, value in enumerate(values)]
        command = Command(tuple(outputs), self._row_groups)
        kept = {argument.name for argument in command.arguments}
        uses = [use if use.name in kept else use._replace(name=None) for use in self._uses]
        if command.groups:  # results are of the first array's library, which should not be an index
            uses.sort(key=lambda use: use.parameter)
        taken = {use.parameter for use in uses if use.name}
        host = HostPart(
            {name: formula for name, formula in self._formulas.items() if name in kept},
            tuple(self._traced.guards),
            tuple(dict.fromkeys(self._frame.guards)),
            {
                i: kind_of(parts)
                for i, parts in enumerate(self._examples)
                if parts and i not in taken
            },
        )
        return command, replace(self._signature, uses=tuple(uses), host=host)

    def _new_signature(self) -> Signature:
        frame, pieces = self._frame, self._traced.pieces
        return Signature(
            self._names,
            (),
            len(frame.extents) + len(self._tables),
            self._groups,
            self._traced.returns_tuple,
            tuple(index for index, parts in enumerate(self._examples) if not parts),
            results=tuple(output.dims for output in frame.outputs),
            pieces=tuple(pieces) if any(any(piece.cuts) for piece in pieces) else (),
            fixed=tuple((dim, x.fixed) for dim, x in enumerate(frame.extents) if x.fixed != 1),
            scaled=self._traced.scaled,
        )

    def _depths(self, products: Sequence[Sequence[Placement]]) -> dict[Dim, int]:
        """The deepest products are the main ones."""
        depths = {
            cut_view(self._examples[a.parameter]["data"].view, a.cuts).shape[a.places.index(K)]
            for a, _ in products
        }
        if len(depths) > 2:
            raise Error(
                "one kernel's products have at most two depths K; compile a kernel for each"
            )
        return dict(zip((K, SECOND_K), sorted(depths, reverse=True), strict=False))

    def _placed(self, placement: Placement, part: str) -> Placed:
        """An extent of 1 that the example broadcasts stays 1 in every call."""
        parts, cuts = self._examples[placement.parameter], placement.cuts
        dims: list[Dim] = []
        for own, extent in enumerate(cut_view(parts["data"].view, cuts).shape):
            place = placement.places[own]
            if place == TABLE:
                key = placement.parameter, own, extent
                dims.append(
                    self._tables.setdefault(key, len(self._frame.shape) + len(self._tables))
                )
                self.extents[dims[-1]] = extent
            elif place == K:
                dims.append(K if extent == self.extents[K] else SECOND_K)
            elif place in (None, GROUP, SOURCE_ROW):
                dims.append(place)
            else:
                dim = placement.shape[place]
                dims.append(dim if extent == self.extents[dim] else None)
        shares = scale_places.shares_of(parts, part)
        for own, share in enumerate(shares):
            if share is None and (not is_depth(dims[own]) or scale_places.is_factor(parts, part)):
                dims[own] = None
        view = cut_view(parts[part].view, scale_places.cuts_of(cuts, shares))
        return Placed(view, tuple(dims), placement.shape)

    def _pieces_of(self, outs: Sequence[View]) -> list[Placed]:
        """The part of the examples of the results that each output is."""
        pairs = list(zip(self._frame.outputs, self._traced.pieces, strict=True))
        shapes = {
            piece.result: tuple(
                cut.length if cut else self.extents.get(dim, 1)
                for dim, cut in zip(output.dims, piece.cuts, strict=True)
            )
            for output, piece in pairs
        }
        for form in self._traced.scaled if len(outs) == len(shapes) else ():
            for result in (form.codes, form.codes + 1):  # a Binding checks their last extents
                shapes[result] = shapes[result][:-1] + outs[result].shape[-1:]
        if outs and [out.shape for out in outs] != [*shapes.values()]:
            shown = " and ".join(map(str, dict.fromkeys(shapes.values())))
            raise Error(f"out must be {len(shapes)} array(s) of shape {shown}")
        return [
            Placed(cut_view(outs[piece.result], piece.cuts), output.dims, output.shape)
            for output, piece in (pairs if outs else ())
        ]

    def _joined(self) -> set[int]:
        return {
            output.shape.index(dim)
            for output, piece in zip(self._frame.outputs, self._traced.pieces, strict=True)
            for dim, cut in zip(output.dims, piece.cuts, strict=True)
            if cut and dim is not None
        }

    def _product_places(
        self, products: Sequence[Sequence[Placement]], grouping: Grouping
    ) -> dict[str, Places]:
        a, b = products[0]
        self._rows = a.own
        self._main = next(pair for pair in products if K in self._placed(pair[0], "data").dims)
        if any({x.own, y.own} != {a.own, b.own} for x, y in products):
            raise Error("one kernel's products have one shape; compile a kernel for each")
        m, n = (tuple(place + self._frame.rank for place in side.own) for side in (a, b))
        is_grouped = GROUP in self.extents
        if is_grouped and not n:  # a slice has left one column, and b counts the groups
            others = [place for place in range(self._frame.rank) if place not in m]
            n = tuple(place for place in others if not self._frame.extents[place].is_added)[-1:]
        if m > n:
            self._output_unit = "m"
        has_blocks_of_rows = any(
            part.blocking or self._block(operand, name)[0] > 1
            for operand in (self._in_order(pair)[0] for pair in products)
            for name, part in self._examples[operand.parameter].items()
            if isinstance(part, Array)
        )
        places = grouping.with_product(m, n, may_lengthen=not (has_blocks_of_rows or is_grouped))
        if is_grouped and "b" in places:
            raise Error("a grouped product cannot be broadcast over a batch; return the product")
        return places

    def _block(self, placement: Placement, part: str) -> tuple[int, int]:
        """The rows and k of a product's operand that share an element of one of its parts."""
        rows, depth = 1, WHOLE_DEPTH
        shares = scale_places.shares_of(self._examples[placement.parameter], part)
        for place, share in zip(placement.places, shares, strict=False):
            if place == K:
                depth = share or depth
            elif place in placement.own:
                rows = share or rows
            elif place is not None and share not in (1, None):
                name = self._names[placement.parameter]
                raise Error(f"{name} has blocks of rows, which cannot be a batch; keep its axes")
        return rows, depth

    def _in_order(self, operands: Sequence[Placement]) -> Sequence[Placement]:
        """A product's operand along m, then that along n. A later product may be transposed."""
        return operands if operands[0].own == self._rows else operands[::-1]

    def _size(self, axis: str, dims: tuple[Dim, ...]) -> str:
        """The name of the size on an axis that a group of dimensions has."""
        own = {group: name for name, group in self._groups.items() if axis_of(name) == axis}
        name = own.get(dims) or (f"{axis}{len(own) + 1}" if own else axis)
        self._groups[name] = dims
        return name

    def _sizes(self, shape: Shape) -> dict[str, str]:
        """For each of b, m and n, the size that it has in a shape."""
        groups = {axis: tuple(shape[at] for at in places) for axis, places in self._places.items()}
        return {axis: self._size(axis, dims) for axis, dims in groups.items()}

    def _resolve(self, each: Node, args: tuple[Node, ...]) -> Node:
        if each.op == "number":
            return node.scalar(Scalar(self._scalar_name(each), each.dtype))
        if each.op == "argument":
            return node.load(self._input(each.source[0], "data", ()))
        if each.op == "gather":
            return node.gather(self._input(each.source[0], "data", ()), *args)
        if each.op == "matmul":
            a, b = self._in_order(each.source)
            return self._product(a, b, each.dtype, *args)
        if each.op == "reduction":
            return node.reduce(each.source[0].op, self._to_full_width(each.source[0], *args))
        if each.op == "block_reduction":
            (rows,) = each.source
            return node.reduce_blocks(rows.op, self._to_full_width(rows, *args), rows.block)
        if each.op == "position":
            return self._position(each.source[0].place)
        if each.op == "random":
            return random_bits(args[0], each.source[0].stream, self._places)
        return node.node(each.op, each.dtype, args, each.source)

    def _position(self, place: int | None) -> Node:
        for axis, places in self._places.items():
            if place is not None and places == (place + self._frame.rank,):
                return node.bitcast(node.index(axis), i32)
        return node.constant(0, i32)

    def _to_full_width(self, rows: Rows | RowBlocks, value: Node) -> Node:
        """A Command reduces along all of n, so a shorter row is filled with the identity."""
        if self._sizes(rows.shape)["n"] != "n":
            if rows.width.fixed != 1:
                width = node.constant(rows.width.fixed, u32)
            else:
                width = node.scalar(Scalar(self._computed(rows.width.formula), u32))
            is_inside = node.apply("lt", node.index("n"), width)
            value = node.select(is_inside, value, node.identity(rows.op, value.dtype))
        return value

    def _scalar_name(self, number: Node) -> str:
        """An argument is passed as it is if nothing else reads it. The host computes the rest."""
        formula = number.source.formula
        others = [each.source.formula for each in self._numbers if each is not number]
        others += [guard.holds for guard in self._traced.guards]
        if formula.op == "parameter" and formula not in formulas.inputs(others):
            return self._named(Use(None, formula.source[0], "data", None))
        return self._computed(formula)

    def _computed(self, formula: Node) -> str:
        read = "_".join(names_of([formula], self._names))
        name = self._fresh(identifier(f"from_{read}" if formula.args else read, "number"))
        self._formulas[name] = formula
        return name

    def _product(
        self, a: Placement, b: Placement, dtype: DType, groups: Node | None = None
    ) -> Node:
        operands = self._operand(a, b, "m"), self._operand(b, a, "n")
        factors = self._factors(a, b)
        if groups:
            self._row_groups = row_groups.stated(groups)
            factors = [row_groups.inside_groups(factor, groups) for factor in factors]
        factors += self._factors(b, a)
        if factors and SECOND_K in self.extents and K in self._placed(a, "data").dims:
            raise Error(
                "beside a product of a second K, an operand has no global scale, and its scales "
                "are an array; multiply them out, or compile a kernel for each K"
            )
        # Integer codes whose scales all come afterwards are summed exactly.
        result = node.product(*operands, None if factors else dtype)
        for factor in factors:
            result = node.apply("mul", node.convert(result, f32), node.convert(factor, f32))
        return result

    def _factors(self, placement: Placement, other: Placement) -> list[Node]:
        parts = self._examples[placement.parameter]
        return [
            node.load(self._input(placement, name, ()))
            if isinstance(parts[name], Array)
            else node.scalar(self._scalar(placement, name, f32))
            for name in scale_places.after_the_sum(parts, self._examples[other.parameter])
        ]

    def _operand(self, placement: Placement, other: Placement, row: str) -> Operand:
        """Equal for each product that shares it, so that it is read once."""
        parts, others = (self._examples[each.parameter] for each in (placement, other))
        unit = K if GROUP in self.extents and row == "m" else None  # a group starts at any row
        if SECOND_K in self._placed(placement, "data").dims:  # it takes the main one's place in LDS
            main = self._in_order(self._main)[:: 1 if row == "m" else -1]
            unit = self._operand(main[0], main[1], row).tensor.unit
        after = scale_places.after_the_sum(parts, others)
        if "order" in others:
            self._need_order(other, placement, parts.keys() - after)
        ordered_by = other.parameter if "order" in others else None
        data = self._input(placement, "data", (row, K), unit, ordered_by)
        if "scales" not in parts or "scales" in after:
            return Operand(data)
        if not isinstance(parts["scales"], Array):
            return Operand(data, self._scalar(placement, "scales", e8m0))
        scales = self._input(placement, "scales", (row, K))
        zeros = self._input(placement, "zeros", (row, K)) if "zeros" in parts else None
        return Operand(data, scales, self._block(placement, "scales"), zeros)

    def _need_order(self, owner: Placement, gathered: Placement, its_parts: set[str]) -> None:
        data = self._examples[gathered.parameter]["data"]
        if its_parts != {"data"} or data.blocking or data.view.dtype.bits < 8:
            first, second = (self._names[each.parameter] for each in (owner, gathered))
            raise Error(
                f"the order of {first} moves the columns of {second}, which is packed, shuffled, "
                "ordered or scaled along K; pass a plain array"
            )
        if (use := Use(None, owner.parameter, "order", (None,))) not in self._uses:
            self._uses.append(use)

    def _scalar(self, placement: Placement, part: str, dtype: DType) -> Scalar:
        if (key := (placement, part, dtype)) not in self._scalars:
            name = self._named(Use(None, placement.parameter, part, None))
            self._scalars[key] = Scalar(name, dtype)
        return self._scalars[key]

    def _named(self, use: Use) -> str:
        """Note a use of a parameter, and name the Command's argument for it."""
        base = identifier(self._names[use.parameter], f"arg{use.parameter}")
        name = self._fresh(base if use.part == "data" else f"{base}_{use.part}")
        self._uses.append(use._replace(name=name))
        return name

    def _fresh(self, base: str) -> str:
        return unused_name(base, {"workspace", *self._formulas, *(use.name for use in self._uses)})

    def _input(
        self,
        placement: Placement,
        part_name: str,
        required: tuple[str, ...],
        unit: str | None = None,
        ordered_by: int | None = None,
    ) -> Tensor:
        """Pieces that read the same elements of an array share one tensor."""
        placed, sizes = self._placed(placement, part_name), self._sizes(placement.shape)
        if SECOND_K in placed.dims:
            sizes[K] = SECOND_K
        if SOURCE_ROW in placement.places:
            sizes["m"] = GATHERED_ROWS
        if TABLE in placement.places:
            sizes[TABLE] = self._size(TABLE, (placed.dims[placement.places.index(TABLE)],))
        own = tuple(
            name
            for name in (sizes.get(axis, axis) for axis in AXES)
            if axis_of(name) in required or {*self._groups.get(name, ())} & {*placed.dims}
        )
        parts = self._examples[placement.parameter]
        shares = scale_places.shares_of(parts, part_name)
        cuts = scale_places.cuts_of(placement.cuts, shares)
        use = Use(None, placement.parameter, part_name, placed.dims, cuts, shares, ordered_by)
        if ordered_by is not None:
            placed = placed._replace(view=gathered_view(placed.view, placement.places.index(K)))
        if (use, own) not in self._inputs:
            name, extents = self._named(use), use.extents(self.extents)
            tensor = self._layouts.tensor(name, placed, extents, own, unit)
            if shares and not scale_places.are_mx_scales(parts[part_name]):
                # So few are read that alignment would only refuse sizes.
                tensor = replace(tensor, align=tensor.dtype.bits // 8)
            self._inputs[use, own] = replace(tensor, blocking=parts[part_name].blocking)
        return self._inputs[use, own]

    def _output(self, index: int, dtype: DType) -> Tensor:
        outputs, cuts = self._frame.outputs, self._traced.pieces[index].cuts
        name = self._fresh("out" if len(outputs) == 1 else f"out{index}")
        (sizes, unit), block = self._output_axes(index, dtype), self._output_block(index)
        stored, extents = self._signature.as_stored(index, dtype, block, self.extents)
        if self._outs:
            view = self._outs[index].view._replace(dtype=stored)
        else:
            leader = self._signature.leader(index)
            axes = self._output_axes(leader, dtype)
            view = cut_view(self._signature.result(leader, *axes, stored, extents).view, cuts)
        placed = Placed(view, outputs[index].dims, outputs[index].shape)
        is_column = any(cuts) and len(sizes) < len(self._places)  # of a result with wider pieces
        tensor = self._layouts.tensor(name, placed, extents, sizes, None if is_column else unit)
        ends_in_padding = dtype.group > 1 and self.extents[placed.dims[-1]] % dtype.group
        align = stored.bits // 8 if block > 1 or ends_in_padding else tensor.align
        return replace(tensor, dtype=dtype, align=align, block=block)

    def _output_block(self, index: int) -> int:
        result = self._traced.pieces[index].result
        return next((x.depth or 1 for x in self._traced.scaled if x.codes + 1 == result), 1)

    def _output_axes(self, index: int, dtype: DType) -> tuple[tuple[str, ...], str | None]:
        """Their sizes, and the one that a new array is contiguous along."""
        _, shape, dims = self._frame.outputs[index]
        sizes = tuple(self._sizes(shape).values())
        if self._reduces and shape[-1] not in dims:  # one element for each row
            return sizes[:-1], "m" if sizes[:-1] else None
        if self._output_block(index) > 1 and dtype is f32 and self._places.get("m"):
            return sizes, "m"  # which is how a product loads such scales fastest
        return sizes, self._output_unit if sizes else None
