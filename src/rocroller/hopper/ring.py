"""The ring of stages through which the producer feeds the consumers of a loop of dots.

A stage is empty when every consumer warp that may have been sent its bytes, anywhere in the
cluster, is done with them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper.mbarriers import Stages, arrive, wait
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Operand, Ptx
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.workgroup import Workgroup


class Ring(Stages):
    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup) -> None:
        super().__init__(ptx, plan.solution.stages, group.shared + plan.barriers_start)
        self._plan, self._group = plan, group
        self._multicast = group.rank_step[plan.k]

    def initialize(self) -> None:
        """For one thread, before any other uses the ring."""
        plan = self._plan
        fillers = WARPGROUP if plan.fills_together else 0
        if plan.uses_tma:
            fillers += 1
        self.initialize_barriers(fillers, 4 * plan.tile_warpgroups * self._multicast)

    def start(self, stage: Int) -> Int:
        return self._group.shared + stage * self._plan.stage_bytes

    def tables(self, stage: Int) -> Int:
        """Where its scales and zero points are."""
        return self._group.shared + stage * self._plan.table_bytes + self._plan.tables_start

    def spill(self, stage: Int) -> Int:
        return self._group.shared + stage * self._plan.spill_bytes + self._plan.spills_start

    @contextmanager
    def next_empty(self) -> Iterator[Int]:
        """A block for those who fill the next stage, once they may. In the first round all may."""
        ptx, (stage, parity) = self._ptx, self._advance()
        is_own = expr.equal(stage % 4, self._group.warp)
        with ptx.when(is_own) if self._plan.warps_take_turns else nullcontext():
            wait(ptx, self.empty(stage), parity ^ 1)
            yield stage

    def hand_over(self, stage: Int) -> None:
        """What this thread has stored or is copying. Where one warp fills a stage, its `expect`
        follows, and speaks for all its lanes."""
        ptx, plan = self._ptx, self._plan
        if plan.uses_cp_async:
            ptx.emit("cp.async.mbarrier.arrive.shared::cta.b64", self.full(stage))
        if plan.stores_operands:
            ptx.emit("fence.proxy.async.shared::cta")
        if plan.fills_together:
            arrive(ptx, self.full(stage))
        elif plan.warps_take_turns:
            ptx.emit("bar.warp.sync", -1)

    def release(self, stage: Int, when: Operand = 1) -> None:
        """Give a warp's claim on a stage back: lane i tells the i-th producer."""
        ptx, group = self._ptx, self._group
        when = ptx.all_of(expr.less(group.lane, self._multicast), when)
        if self._multicast == 1:
            arrive(ptx, self.empty(stage), when)
        else:
            rank = group.position[self._plan.k] * self._multicast + group.lane % self._multicast
            remote = ptx.op("mapa.shared::cluster.u32", self._empty(stage), rank)
            ptx.emit("mbarrier.arrive.shared::cluster.b64", "_", f"[{remote}]", when=when)

    def release_after_reads(self, stage: Int) -> None:
        """Like `release`, for a stage that the warp's lanes have read themselves."""
        self._ptx.emit("fence.proxy.async.shared::cta")
        self._ptx.emit("bar.warp.sync", -1)
        self.release(stage)

    def skip(self, count: Int) -> None:
        """Pass over stages that are meant for another consumer."""
        ptx = self._ptx
        end = ptx.index("add.s32", self._stage, count)
        ptx.emit("xor.b32", self._parity, self._parity, end // self._stages % 2)
        ptx.emit("mov.b32", self._stage, end % self._stages)
