"""A cluster as the team of a long row. Its workgroups read each other's shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rocroller.compute.machine import Element
from rocroller.compute.teams import Parts, Starts, write_to_lds
from rocroller.dtypes import DType
from rocroller.expr import Int
from rocroller.hopper.arithmetic import kind_of
from rocroller.hopper.machine import PtxMachine


class ClusterTeam:
    """The hardware runs a cluster's workgroups together, so a launch may have any number."""

    def __init__(self, machine: PtxMachine) -> None:
        self._machine, self._ptx = machine, machine.ptx

    def shared(
        self,
        types: Sequence[DType],
        parts: Parts,
        members: Sequence[Int],
        combine: Callable[[list[Parts]], Parts],
        starts: Starts,
    ) -> Parts:
        write_to_lds(self._machine, types, parts, starts)
        self._ptx.emit("barrier.cluster.arrive.release")
        self._ptx.emit("barrier.cluster.wait.acquire")
        pairs = list(zip(types, starts, strict=True))
        return combine(
            [
                [[self._read(dtype, member, at) for at in its] for dtype, its in pairs]
                for member in members
            ]
        )

    def end_item(self) -> None:
        """No workgroup may leave, or write its shared memory again, while others still read it.

        What a thread read has been used by now, so the barrier need not order memory.
        """
        self._ptx.emit("barrier.cluster.arrive.relaxed")
        self._ptx.emit("barrier.cluster.wait")

    def end(self) -> None:
        pass

    def _read(self, dtype: DType, member: Int, start: int) -> Element:
        ptx, machine, kind = self._ptx, self._machine, kind_of(dtype)
        own = machine.shared + machine.lane * (dtype.bits // 8) + start
        remote = ptx.op("mapa.shared::cluster.u32", own, member)
        return ptx.op(f"ld.shared::cluster.{kind}", f"[{remote}]", kind=kind)
