"""A cluster as the team of a long row. Its workgroups write to each other's shared memory.

An mbarrier counts the bytes that arrive. The cluster's own barrier could order them too, but only
with a fence that waits for every earlier access to global memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocroller import expr
from rocroller.compute.teams import Parts, Starts
from rocroller.dtypes import DType
from rocroller.expr import Int
from rocroller.hopper import mbarriers
from rocroller.hopper.arithmetic import in_register, kind_of
from rocroller.hopper.machine import WARP, PtxMachine

# A member may be one meeting ahead of another, so meetings take turns at mbarriers and buffers.
_TURNS = 2


class ClusterTeam:
    """The hardware runs a cluster's workgroups together, so a launch may have any number."""

    own_lds_bytes = 8 * _TURNS

    def __init__(self, machine: PtxMachine, size: int) -> None:
        ptx = self._ptx = machine.ptx
        self._machine, self._size, self.slots = machine, size, _TURNS * size * WARP
        self._rank = ptx.index("mov.u32", "%cluster_ctarank", high=size - 1)
        self._meetings = machine.variable(0)
        with ptx.when(expr.less(machine.thread, _TURNS)):
            mbarriers.initialize_barrier(ptx, machine.shared + machine.thread * 8, 1)
            ptx.emit("fence.mbarrier_init.release.cluster")
        ptx.emit("barrier.cluster.arrive.relaxed")
        ptx.in_clusters_of(size)

    def shared(
        self,
        types: Sequence[DType],
        parts: Parts,
        members: Sequence[Int],
        combine: Callable[[list[Parts]], Parts],
        starts: Starts,
    ) -> Parts:
        machine, ptx, size = self._machine, self._ptx, self._size
        meeting = ptx.index("mov.b32", self._meetings)
        machine.assign(self._meetings, meeting + 1)
        mbarrier = machine.shared + meeting % _TURNS * 8

        def place(dtype: DType, member: Int, start: int) -> Int:
            slot = (meeting % _TURNS * size + member) * WARP + machine.lane
            return slot * (dtype.bits // 8) + start

        elements = [
            (dtype, element, start)
            for dtype, part, its in zip(types, parts, starts, strict=True)
            for element, start in zip(part, its, strict=True)
        ]
        with ptx.when(expr.less(meeting, 1)):
            ptx.emit("barrier.cluster.wait")
        incoming = size * WARP * sum(dtype.bits // 8 for dtype, _, _ in elements)
        mbarriers.expect(ptx, ptx.at(mbarrier), incoming, when=expr.less(machine.thread, 1))
        for first in range(0, size, machine.threads // WARP):
            receiver = machine.wave + first
            with machine.when(expr.less(receiver, size)):
                for dtype, element, start in elements:
                    own = machine.shared + place(dtype, self._rank, start)
                    address, counter = (self._at(receiver, each) for each in (own, mbarrier))
                    value = in_register(ptx, element, dtype)
                    ptx.emit(f"{mbarriers.SEND}.{kind_of(dtype)}", address, value, counter)
        mbarriers.wait(ptx, ptx.at(mbarrier), meeting // _TURNS % 2)

        def parts_of(member: Int) -> Parts:
            return [
                [machine.lds_read(dtype, place(dtype, member, start)) for start in its]
                for dtype, its in zip(types, starts, strict=True)
            ]

        return combine([parts_of(member) for member in members])

    def end(self) -> None:
        """A member has all that was sent to it, so it may leave."""

    def _at(self, member: Int, address: Int) -> str:
        return f"[{self._ptx.op('mapa.shared::cluster.u32', address, member)}]"
