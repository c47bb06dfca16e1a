"""Where the dimensions of a traced function's arrays lie among the axes of its Command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocroller.api.arguments import Argument, Array, cut_view
from rocroller.api.blocks import WHOLE_DEPTH
from rocroller.api.commands import row_groups, scale_places
from rocroller.api.commands.grouping import Grouping, Placed, Places
from rocroller.api.language.frames import Shape
from rocroller.api.language.terms import GROUP, SOURCE_ROW, K, Placement
from rocroller.api.language.tracing import Traced
from rocroller.api.signature import SECOND_K, Dim, Signature, is_depth
from rocroller.command import node
from rocroller.command.tensor import TABLE, axis_of
from rocroller.errors import Error
from rocroller.runtime import View


class Arrangement:
    """Decides the groups of dimensions that are a Command's axes, from the examples.

    Attributes:
        extents: The examples' extent for each dimension.
        places: For each of b, m and n, the places of the frame that it covers.
        groups: For each of the Command's sizes, its dimensions. `size` adds to them.
        outs: For each output, its part of the examples of the results, if there are any.
        output_unit: The axis along which a new result is contiguous.
        main: With products, the operands of one that has the greatest K.
        signature: With no uses and no host's part yet.
    """

    def __init__(
        self,
        traced: Traced,
        names: tuple[str, ...],
        examples: Sequence[Argument],
        outs: Sequence[View],
    ) -> None:
        self._traced, self.frame, self.names = traced, traced.frame, names
        nodes = node.in_order(output.value for output in self.frame.outputs)
        leaves = [each for each in nodes if each.op in ("argument", "gather", "matmul")]
        matmuls = [leaf for leaf in leaves if leaf.op == "matmul"]
        products = [each.source for each in matmuls]
        if products and len(self.frame.extents) > self.frame.rank:
            raise Error(
                "with a product, a kernel's results and the pieces that it concatenates have one "
                "shape; return the product, and compute the rest in a kernel of its own"
            )
        self.examples = row_groups.with_scales_gathered(matmuls, examples, names)
        self.reduces = any(each.op == "reduction" for each in nodes)

        self.extents: dict[Dim, int] = dict(enumerate(self.frame.shape))
        self.extents |= self._depths(products) | row_groups.extents(matmuls, examples)
        if {SECOND_K, GROUP} <= self.extents.keys():
            raise Error("one kernel's grouped products have the same K; compile one for each")
        if SECOND_K in self.extents:
            self.examples = list(map(scale_places.kept_in_loop, examples))
        self._tables: dict[Any, int] = {}  # the dimension that each table is gathered along
        inputs = [
            self.placed(placement, name)
            for placement in dict.fromkeys(one for leaf in leaves for one in leaf.source)
            for name, part in examples[placement.parameter].items()
            if isinstance(part, Array) and name != "order"
        ]
        self.outs = self._pieces_of(outs)
        counted = {each.source[0].place for each in nodes if each.op == "position"} - {None}
        counted = {place + self.frame.rank for place in counted}
        grouping = Grouping(self.frame, self.extents, inputs, self.outs, self._joined(), counted)
        self.output_unit = "n"
        if products:
            self.places = self._product_places(products, grouping)
        else:
            self.places = grouping.elementwise(self.reduces or bool(traced.scaled))
        if traced.scaled and self.places["n"] != (self.frame.rank - 1,):
            raise Error(
                "a product is quantized only along the columns of its second operand; write "
                "(a @ b).T as b.T @ a.T, or return the product and call rr.quantize on that"
            )
        self.groups: dict[str, tuple[Dim, ...]] = dict(self.places)
        self.groups |= {depth: (depth,) for depth in (K, SECOND_K) if depth in self.extents}
        self.groups |= {x: (dim,) for x, dim in row_groups.SIZES.items() if dim in self.extents}
        self.signature = self._new_signature()

    def placed(self, placement: Placement, part: str) -> Placed:
        """An extent of 1 that the example broadcasts stays 1 in every call."""
        parts, cuts = self.examples[placement.parameter], placement.cuts
        dims: list[Dim] = []
        for own, extent in enumerate(cut_view(parts["data"].view, cuts).shape):
            place = placement.places[own]
            if place == TABLE:
                key = placement.parameter, own, extent
                dims.append(self._tables.setdefault(key, len(self.frame.shape) + len(self._tables)))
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

    def block(self, placement: Placement, part: str) -> tuple[int, int]:
        """The rows and k of a product's operand that share an element of one of its parts."""
        rows, depth = 1, WHOLE_DEPTH
        shares = scale_places.shares_of(self.examples[placement.parameter], part)
        for place, share in zip(placement.places, shares, strict=False):
            if place == K:
                depth = share or depth
            elif place in placement.own:
                rows = share or rows
            elif place is not None and share not in (1, None):
                name = self.names[placement.parameter]
                raise Error(f"{name} has blocks of rows, which cannot be a batch; keep its axes")
        return rows, depth

    def in_order(self, operands: Sequence[Placement]) -> Sequence[Placement]:
        """A product's operand along m, then that along n. A later product may be transposed."""
        return operands if operands[0].own == self._rows else operands[::-1]

    def size(self, axis: str, dims: tuple[Dim, ...]) -> str:
        """The name of the size on an axis that a group of dimensions has."""
        own = {group: name for name, group in self.groups.items() if axis_of(name) == axis}
        name = own.get(dims) or (f"{axis}{len(own) + 1}" if own else axis)
        self.groups[name] = dims
        return name

    def sizes(self, shape: Shape) -> dict[str, str]:
        """For each of b, m and n, the size that it has in a shape."""
        groups = {axis: tuple(shape[at] for at in places) for axis, places in self.places.items()}
        return {axis: self.size(axis, dims) for axis, dims in groups.items()}

    def _new_signature(self) -> Signature:
        frame, pieces = self.frame, self._traced.pieces
        return Signature(
            self.names,
            (),
            len(frame.extents) + len(self._tables),
            self.groups,
            self._traced.returns_tuple,
            tuple(index for index, parts in enumerate(self.examples) if not parts),
            results=tuple(output.dims for output in frame.outputs),
            pieces=tuple(pieces) if any(any(piece.cuts) for piece in pieces) else (),
            fixed=tuple((dim, x.fixed) for dim, x in enumerate(frame.extents) if x.fixed != 1),
            scaled=self._traced.scaled,
        )

    def _depths(self, products: Sequence[Sequence[Placement]]) -> dict[Dim, int]:
        """The deepest products are the main ones."""
        depths = {
            cut_view(self.examples[a.parameter]["data"].view, a.cuts).shape[a.places.index(K)]
            for a, _ in products
        }
        if len(depths) > 2:
            raise Error(
                "one kernel's products have at most two depths K; compile a kernel for each"
            )
        return dict(zip((K, SECOND_K), sorted(depths, reverse=True), strict=False))

    def _pieces_of(self, outs: Sequence[View]) -> list[Placed]:
        """The part of the examples of the results that each output is."""
        pairs = list(zip(self.frame.outputs, self._traced.pieces, strict=True))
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
            for output, piece in zip(self.frame.outputs, self._traced.pieces, strict=True)
            for dim, cut in zip(output.dims, piece.cuts, strict=True)
            if cut and dim is not None
        }

    def _product_places(
        self, products: Sequence[Sequence[Placement]], grouping: Grouping
    ) -> dict[str, Places]:
        a, b = products[0]
        self._rows = a.own
        self.main = next(pair for pair in products if K in self.placed(pair[0], "data").dims)
        if any({x.own, y.own} != {a.own, b.own} for x, y in products):
            raise Error("one kernel's products have one shape; compile a kernel for each")
        m, n = (tuple(place + self.frame.rank for place in side.own) for side in (a, b))
        is_grouped = GROUP in self.extents
        if is_grouped and not n:  # a slice has left one column, and b counts the groups
            others = [place for place in range(self.frame.rank) if place not in m]
            n = tuple(place for place in others if not self.frame.extents[place].is_added)[-1:]
        if m > n:
            self.output_unit = "m"
        has_blocks_of_rows = any(
            part.blocking or self.block(operand, name)[0] > 1
            for operand in (self.in_order(pair)[0] for pair in products)
            for name, part in self.examples[operand.parameter].items()
            if isinstance(part, Array)
        )
        places = grouping.with_product(m, n, may_lengthen=not (has_blocks_of_rows or is_grouped))
        if is_grouped and "b" in places:
            raise Error("a grouped product cannot be broadcast over a batch; return the product")
        return places
