"""Copies of whole boxes between global and shared memory, by the tensor memory accelerator.

It fills what lies outside a tensor with zeros and drops stores there, so edges need no code.
"""

from __future__ import annotations

from rocroller import expr
from rocroller.command import Tensor
from rocroller.command.tensor import size
from rocroller.contract import Predicate, TensorMap
from rocroller.expr import Int
from rocroller.hopper.memory import Place
from rocroller.hopper.ptx import Ptx, vector
from rocroller.solution.hopper_plan import Panels

_COPY = "cp.async.bulk.tensor.3d"
_STRIDE_LIMIT = 2**40


class Boxes:
    """A tensor, as boxes of `lines` lines of one panel."""

    def __init__(self, ptx: Ptx, tensor: Tensor, layout: Panels, lines: int) -> None:
        self._ptx, self._tensor, self.lines = ptx, tensor, lines
        self._axes = (layout.inner, layout.outer, "b")
        # The driver refuses an empty or null tensor, and any bad stride, even if never used.
        extents = [expr.maximum(size(a), 1) if a in tensor.axes else 1 for a in self._axes]
        strides = [
            expr.select(expr.less(1, extent), tensor.dtype.bytes_for(tensor.stride(axis)), 16)
            for axis, extent in zip(self._axes[1:], extents[1:], strict=True)
        ]
        fields = (expr.maximum(tensor.address, 16), *extents, *strides)
        self._map = TensorMap(tensor.name, layout.element_bytes, (layout.width, lines), fields)

    def prefetch_map(self) -> None:
        self._ptx.emit("prefetch.tensormap", f"[{self._ptx.tensor_map(self._map)}]")

    def load(self, place: Place, address: Int, barrier: str, ranks: Int | None = None) -> None:
        """`ranks` is a mask of the cluster's workgroups that all get the box."""
        ptx = self._ptx
        instruction = f"{_COPY}.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = [ptx.at(address), self._box(place), barrier]
        if ranks is not None:
            instruction += ".multicast::cluster"
            operands.append(ptx.op("cvt.u16.u32", ranks, kind="b16"))
        ptx.emit(instruction, *operands)

    def store(self, place: Place, address: Int) -> None:
        instruction = f"{_COPY}.global.shared::cta.bulk_group"
        self._ptx.emit(instruction, self._box(place), self._ptx.at(address))
        self._ptx.emit("cp.async.bulk.commit_group")

    def _box(self, place: Place) -> str:
        corner = [self._ptx.operand(place[a] if a in self._tensor.axes else 0) for a in self._axes]
        return f"[{self._ptx.tensor_map(self._map)}, {vector(corner)}]"


def await_stores(ptx: Ptx, pending: int) -> None:
    """Wait until all but the last `pending` stores of this thread have read their boxes."""
    ptx.emit("cp.async.bulk.wait_group.read", pending)


def predicates(maps: list[TensorMap]) -> list[Predicate]:
    return [
        Predicate(
            expr.less(expr.maximum(*tensor_map.fields[-2:]), _STRIDE_LIMIT),
            f"the strides of {tensor_map.name} below 2^40 bytes",
        )
        for tensor_map in maps
    ]
