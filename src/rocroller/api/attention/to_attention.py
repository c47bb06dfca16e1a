"""From a traced call of attention and its examples to an Attention, and its Signature."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from string import ascii_lowercase
from typing import Any

from rocroller.api.arguments import Argument, cut_view
from rocroller.api.host_part import HostPart, kind_of
from rocroller.api.language.attended import AttentionCall
from rocroller.api.language.look_ups import At
from rocroller.api.language.numbers import names_of
from rocroller.api.language.terms import Placement
from rocroller.api.language.tracing import identifier, unused_name
from rocroller.api.signature import NewArray, Signature, Use
from rocroller.command import Attention, Node, Pages, Scalar, Tensor, node
from rocroller.command.attention import look_up, position
from rocroller.command.tensor import ALIGNMENTS
from rocroller.dtypes import DType, f32
from rocroller.errors import Error
from rocroller.runtime import View

_OPERANDS = ("q", "k", "v", "table", "lengths", "starts")
_RESULTS = ("out", "lse")
_NOT_FOR_SCORES = ("matmul", "reduction", "gather", "concatenate", "position", "random")


class ToAttention:
    """Each tensor takes its example as it is, so that none is copied."""

    def __init__(
        self,
        request: AttentionCall,
        names: tuple[str, ...],
        examples: Sequence[Argument],
        outs: Sequence[View],
        max_align: int,
    ) -> None:
        self._request, self._names, self._examples = request, names, examples
        self._outs, self._max_align = outs, max_align
        self._taken = {"workspace", *_OPERANDS, *_RESULTS}
        self._uses: list[Use] = []
        self._tables: dict[Any, Tensor] = {}
        self._formulas: dict[str, Node] = {}
        self._guards = list(request.guards)

    def finish(self) -> tuple[Attention, Signature]:
        request, sizes = self._request, self._request.sizes
        q, k, v, *tables = (
            self._operand(name, term.node.source[0], term.dtype, axes)
            for name, (term, axes) in zip(_OPERANDS, request.arrays, strict=False)
        )
        orders = tuple(self._order(axes, q.axes) for axes in request.results)
        out, *lse = (self._result(index, order, q) for index, order in enumerate(orders))
        if any(each.op in _NOT_FOR_SCORES for each in node.in_order(request.graphs.values())):
            raise Error("mask and score compute with single elements; do the rest before the call")
        graphs = node.rebuild(request.graphs.values(), self._resolve)
        command = Attention(
            *(q, k, v, out, (sizes["d"], sizes["e"])),
            causal=request.causal,
            window=request.window,
            lse=lse[0] if lse else None,
            pages=Pages(sizes["slot"], *tables) if tables else None,
            **dict[str, Any](zip(request.graphs, graphs, strict=True)),
        )
        used = {use.parameter for use in self._uses}
        kinds = {i: kind_of(x) for i, x in enumerate(self._examples) if x and i not in used}
        return command, Signature(
            self._names,
            tuple(self._uses),
            0,
            {size: (size,) for size in command.sizes},
            request.returns_tuple,
            tuple(index for index, parts in enumerate(self._examples) if not parts),
            HostPart(self._formulas, tuple(dict.fromkeys(self._guards)), (), kinds),
            request.results,
            orders=orders,
        )

    def _view(self, placement: Placement) -> View:
        return cut_view(self._examples[placement.parameter]["data"].view, placement.cuts)

    def _operand(self, name: str, placement: Placement, dtype: DType, axes: Any) -> Tensor:
        dims = tuple(None if place is None else axes[place] for place in placement.places)
        slots = self._request.sizes.get("slot", 1)
        shares = tuple(slots if dim == "j" else 1 for dim in dims) if name == "table" else ()
        self._uses.append(Use(name, placement.parameter, "data", dims, placement.cuts, shares))
        return self._tensor(name, dtype, axes, self._view(placement), dims, name in "qkv")

    def _order(self, axes: tuple[str, ...], of_q: tuple[str, ...]) -> tuple[int, ...]:
        """Of a new result's dimensions in memory: as q's, unless the function has transposed it."""
        if axes != (*of_q[:-1], "e"):
            return tuple(sorted(range(len(axes)), key=lambda dim: axes[dim] == "e"))
        use, order = self._uses[0], list(range(len(axes)))
        view = self._view(self._request.arrays[0][0].node.source[0])
        steps = zip(use.dims or (), view.strides, strict=True)
        strides = {axes.index(x): abs(stride) for x, stride in steps if x in axes and stride}
        moving = sorted(strides)  # one that is broadcast or added keeps its place
        for place, dim in zip(moving, sorted(moving, key=lambda x: -strides[x]), strict=True):
            order[place] = dim
        return tuple(order)

    def _result(self, index: int, order: Sequence[int], q: Tensor) -> Tensor:
        dims, dtype = self._request.results[index], f32 if index else q.dtype
        new = NewArray(tuple(self._request.sizes[dim] for dim in dims), list(order), dtype).view
        given = [view for view in self._outs[index : index + 1] if view.shape == new.shape]
        axes = q.axes[:-1] if index else (*q.axes[:-1], "e")
        return self._tensor(_RESULTS[index], dtype, axes, (*given, new)[0], dims, not index)

    def _tensor(
        self, name: str, dtype: DType, axes: Any, view: View, dims: Any, has_wide_accesses: bool
    ) -> Tensor:
        """Its last axis is contiguous or none is, and it is aligned to 16 bytes or not at all."""
        own = {x: pair for x, *pair in zip(dims, view.shape, view.strides, strict=True) if x}
        strides = {axis: stride for axis, (extent, stride) in own.items() if extent > 1}
        size, is_empty = max(dtype.bits // 8, 1), 0 in view.shape
        if not axes or axes[-1] == "b" or not (is_empty or strides.pop(axes[-1], 1) == 1):
            return Tensor(name, dtype, axes, None, size)
        steps = [] if is_empty else strides.values()
        offsets = (own.get(axes[-1], [1])[0] * size, *(step * size for step in steps))
        common = math.gcd(ALIGNMENTS[0], 0 if is_empty else view.address, *offsets)
        is_aligned = has_wide_accesses and common == ALIGNMENTS[0]
        align = max(min(common, self._max_align), size) if is_aligned else size
        return Tensor(name, dtype, axes, axes[-1], align)

    def _resolve(self, each: Node, args: tuple[Node, ...]) -> Node:
        if each.op == "number":
            self._guards += each.source.guards
            return node.scalar(Scalar(self._scalar_name(each), each.dtype))
        if each.op in ("argument", "element"):
            return self._look_up(each.source[0], each.dtype, args)
        return node.node(each.op, each.dtype, args, each.source)

    def _look_up(self, placement: Placement, dtype: DType, positions: Sequence[Node]) -> Node:
        places, label = placement.places, self._names[placement.parameter]
        if any(isinstance(place, int) for place in places):
            raise Error(f"mask and score need a position along each axis of {label}")
        read = [place for place in places if isinstance(place, At)]
        if any(place.axis for place in read):
            read.sort(key=lambda place: -place.argument)
        at = [positions[place.argument] for place in read]
        key = placement.parameter, placement.cuts, tuple(x and (x.axis,) for x in places)
        if key not in self._tables:
            name = self._fresh(identifier(label, "table"))
            own: Mapping[Any, str] = {
                x: x.axis or f"{name}_{ascii_lowercase[dim]}" for dim, x in enumerate(read)
            }
            dims, view = tuple(map(own.get, places)), self._view(placement)
            self._uses.append(Use(name, placement.parameter, "data", dims, placement.cuts))
            is_wide = at[-2:] == [position("i"), position("j")]  # it has an element for each score
            self._tables[key] = self._tensor(name, dtype, (*own.values(),), view, dims, is_wide)
        return look_up(self._tables[key], *at)

    def _scalar_name(self, number: Node) -> str:
        formula = number.source.formula
        if number is self._request.graphs["scale"]:
            name = self._fresh("score_scale")
        else:
            read = "_".join(names_of([formula], self._names))
            name = self._fresh(identifier(read and f"from_{read}", "number"))
        self._formulas[name] = formula
        return name

    def _fresh(self, base: str) -> str:
        self._taken.add(name := unused_name(base, self._taken))
        return name
