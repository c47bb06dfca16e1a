"""Copies of whole tiles between global and shared memory, by the tensor memory accelerator.

It fills what lies outside a tensor with zeros and drops stores there, so edges need no code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocroller import expr
from rocroller.command import Command, Tensor
from rocroller.command.tensor import size
from rocroller.contract import Predicate, TensorMap
from rocroller.expr import Int
from rocroller.hopper.memory import Place, moved
from rocroller.hopper.ptx import Ptx, vector
from rocroller.solution.hopper_plan import Panels, Plan

_COPY = "cp.async.bulk.tensor.3d"
_MAX_BOX_LINES = 256
_STRIDE_LIMIT = 2**40


class Tiles:
    """A tensor's tiles in one layout. Of `parts` equal ranges of lines, this copies one."""

    def __init__(
        self, ptx: Ptx, plan: Plan, tensor: Tensor, layout: Panels, parts: int = 1, part: Int = 0
    ) -> None:
        self._ptx, self._tensor, self._layout = ptx, tensor, layout
        self._axes = (layout.inner, layout.outer, "b")
        lines = layout.lines // parts
        box_lines = next(n for n in range(_MAX_BOX_LINES, 0, -8) if lines % n == 0)
        self._first_lines = [part * lines + line for line in range(0, lines, box_lines)]
        fields = _fields(plan.command, tensor, self._axes)
        self._map = TensorMap(tensor.name, layout.element_bytes, (layout.width, box_lines), fields)

    def prefetch_map(self) -> None:
        self._ptx.emit("prefetch.tensormap", f"[{self._ptx.tensor_map(self._map)}]")

    def prefetch(self, corner: Place) -> None:
        """Bring a tile into L2."""
        for box, _ in self._boxes(corner):
            self._ptx.emit("cp.async.bulk.prefetch.tensor.3d.L2.global", box)

    def load(self, corner: Place, start: Int, barrier: str, ranks: Int | None = None) -> None:
        """`ranks` is a mask of the cluster's workgroups that all get these lines."""
        ptx, mask = self._ptx, []
        instruction = f"{_COPY}.shared::cluster.global.mbarrier::complete_tx::bytes"
        if ranks is not None:
            instruction += ".multicast::cluster"
            mask = [ptx.op("cvt.u16.u32", ranks, kind="b16")]
        for box, offset in self._boxes(corner):
            ptx.emit(instruction, ptx.at(start + offset), box, barrier, *mask)

    def store(self, corner: Place, start: Int) -> None:
        for box, offset in self._boxes(corner):
            self._ptx.emit(
                f"{_COPY}.global.shared::cta.bulk_group", box, self._ptx.at(start + offset)
            )
        self._ptx.emit("cp.async.bulk.commit_group")

    def _boxes(self, corner: Place) -> Iterator[tuple[str, Int]]:
        """Each box as an operand, and its offset in the tile."""
        ptx, layout = self._ptx, self._layout
        for panel in range(layout.panels):
            for line in self._first_lines:
                within = {layout.inner: panel * layout.width, layout.outer: line}
                place = moved(corner, within)
                indices = [
                    ptx.operand(place[a] if a in self._tensor.axes else 0) for a in self._axes
                ]
                yield f"[{ptx.tensor_map(self._map)}, {vector(indices)}]", layout.offset(within)


def _fields(command: Command, tensor: Tensor, axes: Sequence[str]) -> tuple[Int, ...]:
    """A map needs mapped memory even if no box touches it, and good strides even if none is used.

    So an empty or absent tensor becomes one element of the output's memory.
    """
    is_empty = expr.less(size("k"), 1) if "k" in tensor.axes else expr.less(tensor.address, 1)
    address = expr.select(is_empty, command.outputs[0][0].address // 16 * 16, tensor.address)
    extents = [expr.select(is_empty, 1, size(a)) if a in tensor.axes else 1 for a in axes]
    strides = [
        expr.select(expr.less(1, extent), tensor.dtype.bytes_for(tensor.stride(axis)), 16)
        for axis, extent in zip(axes[1:], extents[1:], strict=True)
    ]
    return address, *extents, *strides


def await_stores(ptx: Ptx, pending: int) -> None:
    """Wait until all but the last `pending` stores of this thread have read their tiles."""
    ptx.emit("cp.async.bulk.wait_group.read", pending)


def predicates(maps: list[TensorMap]) -> list[Predicate]:
    return [
        Predicate(
            expr.less(expr.maximum(*tensor_map.fields[-2:]), _STRIDE_LIMIT),
            f"the strides of {tensor_map.name} below 2^40 bytes",
        )
        for tensor_map in maps
    ]
