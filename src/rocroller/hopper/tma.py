"""Copies of whole tiles between global and shared memory, by the tensor memory accelerator.

It fills what lies outside a tensor with zeros and drops stores there. But a line of zeros takes it
over twice as long as one of data, so loads leave out the rows whose sums nobody will store.

It knows only a tensor's own edge, but a group of rows may end anywhere. So a *ragged* map has three
dimensions for the rows. The first has _FAR positions, and a box is placed so that the group ends
where they do. The second moves that end to the group's. The third takes the _FAR rows off again, by
a stride with which the 64 bits of the address wrap round.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from rocroller import expr
from rocroller.command import Node, Tensor
from rocroller.compute.indices import Indices
from rocroller.contract import Predicate, TensorMap
from rocroller.expr import Int
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.staging import Panels
from rocroller.program.runs import moved
from rocroller.program.values import GROUP_END, Place, Window, gate_of

LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
_STORE = "cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group"
_PREFETCH = "cp.async.bulk.prefetch.tensor.{}d.L2.global"
_FAR = 2**30
_MAX_BOX_LINES = 256
_STRIDE_LIMIT = 2**40


class TmaTiles:
    """A window's tiles in one layout. Of `parts` equal ranges of lines, this copies one."""

    def __init__(
        self,
        ptx: Ptx,
        plan: HopperPlan,
        window: Window,
        layout: Panels,
        parts: int = 1,
        part: Int = 0,
    ) -> None:
        self._ptx, self._window, self._layout, self._k = ptx, window, layout, plan.k
        self._fields = _fields(plan, window, layout)
        self._rank = len(self._fields) // 2
        lines = layout.lines // parts
        self._box_lines = next(n for n in range(_MAX_BOX_LINES, 0, -8) if lines % n == 0)
        self._first_lines = [part * lines + line for line in range(0, lines, self._box_lines)]

    def prefetch_maps(self) -> None:
        for address in dict.fromkeys([self._map(), self._edge_map()]):
            self._ptx.emit("prefetch.tensormap", f"[{address}]")

    def prefetch(self, corner: Place) -> None:
        """Bring a tile into L2."""
        for place, _ in self._boxes(corner):
            self._ptx.emit(_PREFETCH.format(self._rank), self._box(self._map(), place))

    def load(self, corner: Place, start: Int, barrier: str) -> None:
        """A tile that nobody else reads, so L2 need not keep it."""
        ptx = self._ptx
        policy = ptx.op("createpolicy.fractional.L2::evict_first.b64", kind="b64")
        for place, offset in self._boxes(corner):
            operands = ptx.at(start + offset), self._box(self._map(), place), barrier, policy
            ptx.emit(f"{LOAD.format(self._rank)}.L2::cache_hint", *operands)

    def loader(self, corner: Place, ranks: Int | None) -> Callable[[Int, Int, str], None]:
        """Prepares to load an operand's rows that exist, given k, an address and a barrier.

        `ranks` is a mask of the cluster's workgroups that get them.
        """
        ptx, boxes = self._ptx, []
        instruction = LOAD.format(self._rank) + ("" if ranks is None else ".multicast::cluster")
        mask = [] if ranks is None else [ptx.op("cvt.u16.u32", ranks, kind="b16")]
        for place, offset in self._boxes({**corner, self._k: 0}):
            left, tensor_map = self._rows_left(place), self._map()
            if (edge := self._edge_map()) != tensor_map:
                is_edge = ptx.predicate(expr.less(left, self._box_lines))
                tensor_map = ptx.op("selp.b64", edge, tensor_map, is_edge, kind="b64")
            boxes.append((tensor_map, place, offset, ptx.predicate(expr.less(0, left))))

        def load(k: Int, start: Int, barrier: str) -> None:
            for tensor_map, place, offset, exists in boxes:
                box = self._box(tensor_map, moved(place, {self._k: k}))
                ptx.emit(instruction, ptx.at(start + offset), box, barrier, *mask, when=exists)

        return load

    def operand_bytes(self, corner: Place) -> Int:
        """What a `loader` brings, all parts together."""
        layout, left = self._layout, expr.maximum(self._rows_left(corner), 0)
        if self._window.ragged:
            left = expr.ceil_div(left, self._box_lines) * self._box_lines
        if layout.inner == self._k:
            return expr.minimum(left, layout.lines) * (layout.panels * layout.span)
        panels = expr.minimum(expr.ceil_div(left, layout.width), layout.panels)
        return panels * (layout.lines * layout.span)

    def store(self, corner: Place, start: Int) -> None:
        for place, offset in self._boxes(corner):
            self._ptx.emit(
                _STORE.format(self._rank),
                self._box(self._map(), place),
                self._ptx.at(start + offset),
            )
        self._ptx.emit("cp.async.bulk.commit_group")

    def _rows_left(self, place: Place) -> Int:
        (axis,) = {*self._window.axes} - {self._k}
        return _limit(self._window, axis, place) - place[axis]

    def _map(self, lines: Int | None = None) -> str:
        box = (self._layout.width // self._layout.packing, self._box_lines)
        fields = (*self._fields, self._box_lines if lines is None else lines)
        name, element_bytes = self._window.tensor.name, self._layout.element_bytes
        return self._ptx.tensor_map(TensorMap(name, element_bytes, box, fields))

    def _edge_map(self) -> str:
        """For an operand's last box, which has fewer lines if its lines are rows."""
        if self._layout.inner != self._k or self._window.ragged:
            return self._map()
        rows = self._window.limit(self._layout.outer)
        return self._map((rows + self._box_lines - 1) % self._box_lines + 1)

    def _boxes(self, corner: Place) -> Iterator[tuple[Place, Int]]:
        """Each box's place in the tensor, and its offset in the tile."""
        layout = self._layout
        for panel in range(layout.panels):
            for line in self._first_lines:
                within = {layout.inner: panel * layout.width, layout.outer: line}
                yield moved(corner, within), layout.offset(within)

    def _box(self, tensor_map: str, place: Place) -> str:
        layout, points = self._layout, self._window.points.values()
        batch = [place[name.axis] for point in points for name in expr.symbols(point)] or [0]
        outer = [place[layout.outer], *batch]
        if self._window.ragged:
            outer = [place[layout.outer] - place[GROUP_END] + _FAR, place[GROUP_END], _FAR]
        indices = place[layout.inner] // layout.packing, *outer
        return f"[{tensor_map}, {vector(map(self._ptx.operand, indices))}]"


def _fields(plan: HopperPlan, window: Window, layout: Panels) -> tuple[Int, ...]:
    tensor, some_output = window.tensor, plan.dots.stores[0].window.tensor
    is_empty = expr.less(window.limit(plan.k) if plan.k in window.axes else tensor.address, 1)
    dimensions = [window.dimension(layout.inner), window.dimension(layout.outer), *window.points]
    fields = map_fields(tensor, dimensions, is_empty, some_output, layout.packing)
    if not window.ragged:
        return fields
    address, width, rows, _, stride, _ = fields
    return address, width, _FAR, rows + 1, _FAR + 1, stride, stride, 2**64 // _FAR - stride


def _limit(window: Window, axis: str, place: Place) -> Int:
    return place[GROUP_END] if axis == window.ragged else window.limit(axis)


def map_fields(
    tensor: Tensor, dimensions: Sequence[str], is_empty: Int, output: Tensor, packing: int = 1
) -> tuple[Int, ...]:
    """All but the last of a TensorMap's fields. It has at least three dimensions.

    A map needs mapped memory even if no box touches it, and good strides even if none is used. So
    an empty or absent tensor becomes one element of an output's memory.
    """
    address = expr.select(is_empty, output.address // 16 * 16, tensor.address)
    sizes = [tensor.size(dimensions[0]) // packing, *map(tensor.size, dimensions[1:])]
    extents = [expr.select(is_empty, 1, size) for size in sizes]
    strides = [
        expr.select(expr.less(1, extent), tensor.dtype.bytes_for(tensor.stride(dimension)), 16)
        for dimension, extent in zip(dimensions[1:], extents[1:], strict=True)
    ]
    return (address, *extents, *strides) if dimensions[2:] else (address, *extents, 1, *strides, 16)


def gated(load: Node, indices: Indices, corner: Place) -> Place:
    """Where to fetch a matrix's tile. One that must not be read is fetched past the last row."""
    window, axis = load.source, load.source.axes[0]
    is_read = indices.exists(window, gate_of(load))
    return {**corner, axis: expr.select(is_read, corner[axis], _limit(window, axis, corner))}


def await_stores(ptx: Ptx, pending: int) -> None:
    """Wait until all but the last `pending` stores of this thread have read their tiles."""
    ptx.emit("cp.async.bulk.wait_group.read", pending)


def predicates(maps: list[TensorMap]) -> list[Predicate]:
    found = []
    for each in maps:
        _, extents, strides, _ = each.described(each.fields)
        longest = functools.reduce(expr.maximum, dict.fromkeys(strides))
        need = f"the strides of {each.name} below 2^40 bytes"
        found.append(Predicate(expr.less(longest, _STRIDE_LIMIT), need))
        if extents[1] == _FAR:
            fits = expr.at_most(extents[2], _FAR) * expr.less(strides[0], 2**64 // _FAR)
            found.append(
                Predicate(fits, f"{each.name} to have under 2^30 rows, under 16 GiB apart")
            )
    return list(dict.fromkeys(found))
