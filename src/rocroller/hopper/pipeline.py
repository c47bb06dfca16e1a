"""A loop of dots: one producer warpgroup feeds the consumers through a ring."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from rocroller import expr
from rocroller.compute.last_arriver import with_whole_sums
from rocroller.compute.opening import start_from
from rocroller.contract import COUNTER_BYTES, Contract, Predicate
from rocroller.dtypes import f32
from rocroller.hopper import gathering, padding, partial_sums, tma
from rocroller.hopper.checks import block_of, check_plan
from rocroller.hopper.epilogue import Epilogue
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.mbarriers import initialize_barrier
from rocroller.hopper.multiply import Multiplier
from rocroller.hopper.multiply_f32 import F32Multiplier
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.producer import Producer
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.realigning import Realigner
from rocroller.hopper.ring import Ring
from rocroller.hopper.work import ClusterSchedule, WorkgroupItem
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import moved


def write_pipeline(ptx: Ptx, plan: HopperPlan) -> Contract:
    check_plan(plan)
    block = block_of(plan.solution, plan.threads)
    machine = PtxMachine(ptx, block)
    group = Workgroup(machine, plan)
    ring, schedule = Ring(ptx, plan, group), ClusterSchedule(machine, plan, group)
    producer = Producer(machine, plan, group, ring)
    with ptx.when(group.is_producer), group.leader():
        producer.prefetch_maps()
        ring.initialize()
        for owner in range(plan.consumers + (4 if plan.interleaves else 0)):
            initialize_barrier(ptx, group.mbarrier_address(owner), 1)
        ptx.emit("fence.mbarrier_init.release.cluster")
    work = schedule.work
    predicates = [*work.predicates, *gathering.predicates(plan)]
    if copies := padding.copies_of(plan.dots):
        machine.await_earlier_kernels(plan.solution)
        grid, units = work.grid * plan.cluster_size, plan.target.compute_units
        predicates += padding.write_copies(machine, copies, grid, units)
    group.sync_cluster()
    group.specialise(
        plan.registers,
        lambda: producer.run(schedule),
        lambda: _Consumer(machine, plan, group, ring, schedule).run(),
    )

    if plan.cluster_size > 1:
        ptx.in_clusters_of(plan.cluster_size)
    predicates += tma.predicates(ptx.tensor_maps)
    if work.shares_tiles:
        counters = COUNTER_BYTES // 4 - (padding.COUNTERS if copies else 0)
        most = counters // (plan.cluster_size * plan.tile_warpgroups)
        predicates.append(
            Predicate(expr.at_most(work.counter_count, most), f"{most} workgroups at most")
        )
    return ptx.contract(
        work.grid * plan.cluster_size,
        block,
        predicates,
        workspace_bytes=partial_sums.workspace_bytes(plan, work),
        dynamic_lds=plan.shared_bytes,
        launch_parameters=work.launch_parameters,
    )


class _Consumer:
    def __init__(
        self,
        machine: PtxMachine,
        plan: HopperPlan,
        group: Workgroup,
        ring: Ring,
        schedule: ClusterSchedule,
    ) -> None:
        ptx = self._ptx = machine.ptx
        self._machine, self._plan, self._group, self._ring = machine, plan, group, ring
        self._schedule = schedule
        multiplier = F32Multiplier if plan.dtype is f32 else Multiplier
        self._multiplier = multiplier(ptx, plan, group, ring)
        self._epilogue = Epilogue(machine, plan, group, ring)

    def run(self) -> None:
        ptx, group = self._ptx, self._group
        self._machine.await_earlier_kernels(self._plan.solution)
        turn = ptx.index("mov.b32", 0, high=1)
        with self._schedule.items() as item:
            if self._plan.solution.ping_pong:
                self._take_turns(item, turn)
            else:
                self._work(item)
        self._epilogue.drain()
        if self._plan.cluster_size > 1:  # others may still signal this workgroup
            group.sync_cluster()

    def _take_turns(self, item: WorkgroupItem, turn: expr.Int) -> None:
        """Two sets of consumers alternate, so that one multiplies during the other's epilogue."""
        ptx, group = self._ptx, self._group
        own_turn = group.warpgroup // self._plan.tile_warpgroups
        with ptx.when(expr.equal(turn, own_turn)):
            self._work(item, turn)
        with ptx.when(turn ^ own_turn):
            self._ring.skip(item.opening_steps + item.steps)
            group.sync_consumers(turn)
        ptx.emit("xor.b32", turn, turn, 1)

    def _work(self, item: WorkgroupItem, turn: expr.Int | None = None) -> None:
        machine, plan, group, epilogue = self._machine, self._plan, self._group, self._epilogue
        corner = moved(item.corner, group.corner(group.index_in_tile))
        in_cluster, in_memory = plan.cluster_splits > 1, self._schedule.work.shares_tiles
        values, vectors = epilogue.prepare(item.indices, corner)

        def before_last_wait() -> None:
            if turn is not None:
                group.sync_consumers(turn, wait=False)
            if not in_cluster and not in_memory:
                epilogue.start_loads(values, corner)

        sums = self._sums(item, before_last_wait)
        epilogue.await_buffers()
        if in_cluster:
            partial_sums.finish_in_cluster(machine, plan, group, epilogue, values, corner, sums)
            return
        own, schedule = partial_sums.WarpgroupSums(machine, plan, group, sums), self._schedule
        shared = machine, schedule.work, schedule.cluster, item.of_cluster, own
        with with_whole_sums(*shared) if in_memory else nullcontext():
            if plan.quantises:
                epilogue.quantise_tile(item, sums)
            else:
                epilogue.finish_tile(values, corner, sums, vectors)

    def _stages(self, item: WorkgroupItem) -> Callable[[], expr.Int]:
        """What waits until the item's next stage can be multiplied, and gives it."""
        if not self._plan.realigns:
            return self._ring.next_full
        realigner = Realigner(self._ptx, self._plan, self._group, self._ring, item)
        return lambda: realigner.realigned(self._ring.next_full())

    def _sums(self, item: WorkgroupItem, before_last_wait: Callable[[], None]) -> list[str]:
        """Chunk after chunk. An opening loop's stages look like any other."""
        multiplier, opening = self._multiplier, self._plan.dots.opening
        sums, steps, next_stage = multiplier.zeros(), item.steps, self._stages(item)
        if opening and opening.starts != opening.dots.results:
            with self._machine.when(expr.less(0, item.opening_steps)):
                multiplier.add(sums, item.opening_steps, next_stage, lambda: None)
                for number, registers in enumerate(sums):
                    start_from(self._machine, opening, number, registers)
        else:
            steps += item.opening_steps
        multiplier.add(sums, steps, next_stage, before_last_wait)
        return multiplier.by_chunks(sums)
