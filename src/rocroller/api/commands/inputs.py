"""The tensors and scalars that the Command of a traced function reads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rocroller.api.arguments import Array, gathered_view
from rocroller.api.commands import scale_places
from rocroller.api.commands.arrangement import Arrangement
from rocroller.api.commands.tensor_layouts import TensorLayouts
from rocroller.api.language.numbers import names_of
from rocroller.api.language.terms import GROUP, SOURCE_ROW, K, Placement
from rocroller.api.language.tracing import identifier, unused_name
from rocroller.api.signature import SECOND_K, Use
from rocroller.command import Node, Operand, Scalar, Tensor, node
from rocroller.command.tensor import AXES, GATHERED_ROWS, TABLE, axis_of
from rocroller.dtypes import DType, e8m0, f32
from rocroller.errors import Error


class Inputs:
    """Makes each at its first use.

    Attributes:
        uses: Where each comes from.
        formulas: Those of the scalars that the host computes, by name.
    """

    def __init__(self, arranged: Arrangement, layouts: TensorLayouts) -> None:
        self._arranged, self._layouts = arranged, layouts
        self.uses: list[Use] = []
        self.formulas: dict[str, Node] = {}
        self._tensors: dict[Any, Tensor] = {}
        self._scalars: dict[tuple[Placement, str, DType], Scalar] = {}

    def tensor(
        self,
        placement: Placement,
        part_name: str,
        required: tuple[str, ...],
        unit: str | None = None,
        ordered_by: int | None = None,
    ) -> Tensor:
        """Pieces that read the same elements of an array share one tensor."""
        placed = self._arranged.placed(placement, part_name)
        sizes = self._arranged.sizes(placement.shape)
        if SECOND_K in placed.dims:
            sizes[K] = SECOND_K
        if SOURCE_ROW in placement.places:
            sizes["m"] = GATHERED_ROWS
        if TABLE in placement.places:
            sizes[TABLE] = self._arranged.size(TABLE, (placed.dims[placement.places.index(TABLE)],))
        own = tuple(
            name
            for name in (sizes.get(axis, axis) for axis in AXES)
            if axis_of(name) in required or {*self._arranged.groups.get(name, ())} & {*placed.dims}
        )
        parts = self._arranged.examples[placement.parameter]
        shares = scale_places.shares_of(parts, part_name)
        cuts = scale_places.cuts_of(placement.cuts, shares)
        use = Use(None, placement.parameter, part_name, placed.dims, cuts, shares, ordered_by)
        if ordered_by is not None:
            placed = placed._replace(view=gathered_view(placed.view, placement.places.index(K)))
        if (use, own) not in self._tensors:
            name, extents = self.named(use), use.extents(self._arranged.extents)
            tensor = self._layouts.tensor(name, placed, extents, own, unit)
            if shares and not scale_places.are_mx_scales(parts[part_name]):
                # So few are read that alignment would only refuse sizes.
                tensor = replace(tensor, align=tensor.dtype.bits // 8)
            self._tensors[use, own] = replace(tensor, blocking=parts[part_name].blocking)
        return self._tensors[use, own]

    def operand(self, placement: Placement, other: Placement, row: str) -> Operand:
        """Equal for each product that shares it, so that it is read once."""
        arranged = self._arranged
        parts, others = (arranged.examples[each.parameter] for each in (placement, other))
        unit = K if GROUP in arranged.extents and row == "m" else None  # a group starts at any row
        if SECOND_K in arranged.placed(placement, "data").dims:  # it borrows the main one's LDS
            main = arranged.in_order(arranged.main)[:: 1 if row == "m" else -1]
            unit = self.operand(main[0], main[1], row).tensor.unit
        after = scale_places.after_the_sum(parts, others)
        if "order" in others:
            self._need_order(other, placement, parts.keys() - after)
        ordered_by = other.parameter if "order" in others else None
        data = self.tensor(placement, "data", (row, K), unit, ordered_by)
        if "scales" not in parts or "scales" in after:
            return Operand(data)
        if not isinstance(parts["scales"], Array):
            return Operand(data, self._scalar(placement, "scales", e8m0))
        scales = self.tensor(placement, "scales", (row, K))
        zeros = self.tensor(placement, "zeros", (row, K)) if "zeros" in parts else None
        return Operand(data, scales, arranged.block(placement, "scales"), zeros)

    def factors(self, placement: Placement, other: Placement) -> list[Node]:
        parts = self._arranged.examples[placement.parameter]
        return [
            node.load(self.tensor(placement, name, ()))
            if isinstance(parts[name], Array)
            else node.scalar(self._scalar(placement, name, f32))
            for name in scale_places.after_the_sum(parts, self._arranged.examples[other.parameter])
        ]

    def computed(self, formula: Node) -> str:
        read = "_".join(names_of([formula], self._arranged.names))
        name = self.fresh(identifier(f"from_{read}" if formula.args else read, "number"))
        self.formulas[name] = formula
        return name

    def named(self, use: Use) -> str:
        """Note a use of a parameter, and name the Command's argument for it."""
        base = identifier(self._arranged.names[use.parameter], f"arg{use.parameter}")
        name = self.fresh(base if use.part == "data" else f"{base}_{use.part}")
        self.uses.append(use._replace(name=name))
        return name

    def fresh(self, base: str) -> str:
        return unused_name(base, {"workspace", *self.formulas, *(use.name for use in self.uses)})

    def _need_order(self, owner: Placement, gathered: Placement, its_parts: set[str]) -> None:
        data = self._arranged.examples[gathered.parameter]["data"]
        if its_parts != {"data"} or data.blocking or data.view.dtype.bits < 8:
            first, second = (self._arranged.names[each.parameter] for each in (owner, gathered))
            raise Error(
                f"the order of {first} moves the columns of {second}, which is packed, shuffled, "
                "ordered or scaled along K; pass a plain array"
            )
        if (use := Use(None, owner.parameter, "order", (None,))) not in self.uses:
            self.uses.append(use)

    def _scalar(self, placement: Placement, part: str, dtype: DType) -> Scalar:
        if (key := (placement, part, dtype)) not in self._scalars:
            name = self.named(Use(None, placement.parameter, part, None))
            self._scalars[key] = Scalar(name, dtype)
        return self._scalars[key]
