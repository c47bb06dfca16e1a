"""Who a thread is, and how the threads of a cluster wait for each other."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper.machine import WARP, PtxMachine
from rocroller.hopper.mbarriers import STAGE_BARRIER_BYTES
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.tiling import WARPGROUP
from rocroller.layout import Layout

_LAST_BARRIER = 15


class Warpgroups:
    """The consumers come first, and the producer last."""

    def __init__(self, machine: PtxMachine) -> None:
        ptx, thread, warps = machine.ptx, machine.thread, machine.threads // WARP
        self._ptx, self._consumers = ptx, warps // 4 - 1
        warp = self.common(thread // WARP)
        self.warpgroup, self.warp, self.lane = warp // 4, warp % 4, thread % WARP
        self.thread = thread % WARPGROUP
        self.shared = machine.shared

    def common(self, x: Int) -> Int:
        return expr.symbol(self._ptx.common(x), expr.bounds(x)[1])

    def first_place(self, layout: Layout) -> dict[str, Int]:
        """Where the thread's first element lies, in a layout of one warpgroup."""
        return {a: layout.position(a, wave=self.warp, lane=self.lane) for a in layout.digits}

    @property
    def is_producer(self) -> Int:
        return expr.equal(self.warpgroup, self._consumers)

    def specialise(
        self, registers: tuple[int, int], produce: Callable[[], None], consume: Callable[[], None]
    ) -> None:
        """Sends each warpgroup its way. `registers` are a consumer's, and the producer's or 0."""
        ptx, (of_consumer, of_producer) = self._ptx, registers
        ptx.directives.append(".minnctapersm 1")  # lets ptxas spend all registers
        ptx.comment("producer")
        with ptx.when(self.is_producer):
            if of_producer:
                ptx.emit("setmaxnreg.dec.sync.aligned.u32", of_producer)
            produce()
            ptx.emit("ret")
        ptx.comment("consumers")
        if of_producer:
            ptx.emit("setmaxnreg.inc.sync.aligned.u32", of_consumer)
        consume()

    @contextmanager
    def leader(self) -> Iterator[None]:
        """A block for one thread of the warpgroup, the same each time."""
        with self.first_warp(), self._ptx.one_lane():
            yield

    def first_warp(self) -> AbstractContextManager[None]:
        return self._ptx.when(expr.equal(self.warp, 0))

    def sync_warpgroup(self) -> None:
        self._ptx.emit("bar.sync", self.warpgroup + 1, WARPGROUP)

    def sync_consumers(self, barrier: Int = 0, wait: bool = True) -> None:
        instruction = "bar.sync" if wait else "bar.arrive"
        self._ptx.emit(instruction, barrier + self._consumers + 1, self._consumers * WARPGROUP)

    def is_last_to_arrive(self, counter: Callable[[], str], count: Int) -> Int:
        """Publishes the warpgroup's stores, and bumps the counter at an address in global memory.

        The leader's atomic, and the barrier after it, also acquire what the others have stored.
        """
        ptx = self._ptx
        self.sync_warpgroup()
        is_last = ptx.op("mov.pred", 0, kind="pred")
        with self.leader():
            earlier = ptx.op("atom.acq_rel.gpu.global.inc.u32", f"[{counter()}]", count - 1)
            ptx.emit("setp.eq.u32", is_last, earlier, count - 1)
        for_all = ptx.op("bar.red.or.pred", self.warpgroup + 1, WARPGROUP, is_last, kind="pred")
        return ptx.index("selp.b32", 1, 0, for_all, high=1)


class Workgroup(Warpgroups):
    """Those of a loop of dots, with their place in the tile and in the cluster."""

    def __init__(self, machine: PtxMachine, plan: HopperPlan) -> None:
        super().__init__(machine)
        ptx, self._plan = machine.ptx, plan
        self.rank: Int = 0
        if plan.cluster_size > 1:
            self.rank = ptx.index("mov.u32", "%cluster_ctarank", high=plan.cluster_size - 1)
        steps = itertools.accumulate(plan.cluster.values(), operator.mul, initial=1)
        self.rank_step = dict(zip(plan.cluster, steps, strict=False))
        self.position = {
            a: self.rank // step % plan.cluster[a] for a, step in self.rank_step.items()
        }

    @property
    def index_in_tile(self) -> Int:
        """A consumer's number among those that work on its tile."""
        return self.warpgroup % self._plan.tile_warpgroups

    def corner(self, consumer: Int) -> dict[str, Int]:
        """Where a consumer's part lies in the tile."""
        (m, n), extents = self._plan.axes, self._plan.warpgroup_tile
        row, column = consumer // self._plan.waves[n], consumer % self._plan.waves[n]
        return {m: row * extents[m], n: column * extents[n]}

    def peer(self, axis: str, position: Int) -> Int:
        """The rank of the workgroup that differs from this one only by its position on `axis`."""
        step = self.rank_step[axis]
        return self.rank - self.position[axis] * step + position * step

    def mbarrier_address(self, consumer: Int) -> Int:
        """A consumer's own mbarrier, which counts bytes that are sent to it outside the ring."""
        of_ring = STAGE_BARRIER_BYTES * self._plan.solution.stages
        return self.shared + consumer * 8 + self._plan.barriers_start + of_ring

    def mbarrier(self) -> str:
        return self._ptx.at(self.mbarrier_address(self.warpgroup))

    def warp_mbarrier(self) -> str:
        """Where the producer interleaves, each of its warps has one too, after the consumers'."""
        return self._ptx.at(self.mbarrier_address(self.warp + self._plan.consumers))

    def sync_tile(self) -> None:
        """Among the consumers that work on one tile."""
        count = self._plan.tile_warpgroups
        self._ptx.emit("bar.sync", _LAST_BARRIER - self.warpgroup // count, count * WARPGROUP)

    def sync_cluster(self) -> None:
        """Wait for every thread of the cluster that has not ended. It orders no memory."""
        if self._plan.cluster_size == 1:
            self._ptx.emit("bar.sync", 0)
        else:
            self._ptx.emit("barrier.cluster.arrive.relaxed")
            self._ptx.emit("barrier.cluster.wait")
