"""The warpgroup that fills the ring."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rocroller import expr
from rocroller.command import Node
from rocroller.expr import Int
from rocroller.hopper.copying import Copier
from rocroller.hopper.gathering import GatheredRows
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.mbarriers import arrive, expect, wait
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.prefetching import prefetch_weights
from rocroller.hopper.realigning import MisalignedLines
from rocroller.hopper.ring import Ring
from rocroller.hopper.staging import StagedOperand
from rocroller.hopper.tma import TmaTiles, gated
from rocroller.hopper.weights import interleave
from rocroller.hopper.work import ClusterSchedule, WorkgroupItem
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import moved
from rocroller.program.values import Place

_PREFETCH_STEPS = 4  # between the last prefetch of an input and its load


class Producer:
    """One thread drives TMA. Others work only to find groups, and to copy what TMA cannot."""

    def __init__(self, machine: PtxMachine, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        self._machine, self._plan, self._group, self._ring = machine, plan, group, ring
        self._ptx = machine.ptx
        self._tiles = {each: self._tiles_of(each) for each in plan.all_operands if each.by_tma}
        self._parity = machine.variable(0)  # of its warp's mbarrier

    def prefetch_maps(self) -> None:
        for tiles in self._tiles.values():
            tiles.prefetch_maps()

    def run(self, schedule: ClusterSchedule) -> None:
        plan, ptx = self._plan, self._ptx
        prefetch_weights(self._machine, plan, self._group, schedule, self._tiles)
        is_alone = not (plan.fills_together or plan.warps_take_turns)
        warp_searches = is_alone and plan.dots.program.groups  # for the group of each item
        threads = self._group.first_warp if warp_searches else self._group.leader
        with threads() if is_alone else nullcontext():
            self._machine.await_earlier_kernels(plan.solution)
            with schedule.items() as item, ptx.one_lane() if warp_searches else nullcontext():
                if plan.opening_operands:
                    with self._machine.when(expr.less(0, item.opening_steps)):
                        self._fill(item, plan.opening_operands, 0, item.opening_steps)
                self._fill(item, [*plan.operands.values()], item.first_step, item.steps)
                if plan.staged_loads:
                    self._fill_for_epilogue(item)
            if plan.uses_cp_async:
                self._ptx.emit("cp.async.wait_all")

    def _tiles_of(self, operand: StagedOperand) -> TmaTiles:
        part = self._group.position[self._plan.dots.other_axis(operand.axis)]
        return TmaTiles(
            self._ptx, self._plan, operand.window, operand.layout, operand.multicast, part
        )

    def _driver(self) -> AbstractContextManager[None]:
        """A block for one of the threads that fill a stage."""
        if self._plan.fills_together:
            return self._group.leader()
        return self._ptx.one_lane() if self._plan.warps_take_turns else nullcontext()

    def _fill(
        self, item: WorkgroupItem, operands: Sequence[StagedOperand], first_step: Int, steps: Int
    ) -> None:
        ptx, plan, ring = self._ptx, self._plan, self._ring
        window = operands[0].window
        span = window.spans[window.dimension(plan.k)]
        tiles = {each: self._tiles[each] for each in operands if each.by_tma}
        loaders = {each: its.loader(item.corner, self._ranks(each)) for each, its in tiles.items()}
        early = [x for x in operands if plan.interleaves and x.axis == plan.column_axis]
        rows = GatheredRows(self._machine, plan, item, window) if window.gathers else None
        if rows and plan.fills_together and not plan.copies:
            rows.look_up(operands[0], self._group.thread)
        sizes = {each: its.operand_bytes(item.corner) for each, its in tiles.items()}
        incoming = ptx.operand(sum(size for each, size in sizes.items() if each not in early))
        # The map of an empty K has one element, which the one step must pass over.
        first = ptx.index("mov.b32", (first_step + expr.less(span.limit, 1)) * span.extent)
        with ptx.repeat("load", steps) as step, ring.next_empty() as stage:
            k, start = first + step * span.extent, ring.start(stage)
            with self._driver():
                for operand in sorted(tiles, key=lambda each: each not in early):
                    barrier = self._group.warp_mbarrier() if operand in early else ring.full(stage)
                    loaders[operand](k, start + operand.start, barrier)
            copier = Copier(self._machine, plan, self._group, item, k, rows)
            for operand in plan.gathered_operands:
                copier.operand(operand, start)
            if early and rows:
                ptx.emit("cp.async.commit_group")
            copier.tables(ring.tables(stage))
            for operand in (x for x in operands if not (x.by_tma or x in plan.gathered_operands)):
                if plan.realigns and operand.is_misaligned:
                    lines = MisalignedLines(ptx, plan, ring, item, operand)
                    lines.start_copies(self._group.thread, stage, k)
                else:
                    copier.operand(operand, start)
            if early:
                self._interleave(early, sum(sizes.get(each, 0) for each in early), start)
            ring.hand_over(stage)
            with self._driver():
                if plan.uses_tma:
                    ring.expect(stage, incoming)
                if plan.prefetched_loads and span == plan.dots.loop.span:
                    self._prefetch(item, steps - step)

    def _interleave(self, operands: Sequence[StagedOperand], size: Int, start: Int) -> None:
        """Activations that TMA brings have signalled the warp's mbarrier, and not the stage's."""
        ptx = self._ptx
        if self._plan.gathered_operands:
            ptx.emit("cp.async.wait_group", 0)
            ptx.emit("bar.warp.sync", -1)
        if any(operand.by_tma for operand in operands):
            mbarrier = self._group.warp_mbarrier()
            with self._driver():
                expect(ptx, mbarrier, size)
            wait(ptx, mbarrier, self._parity)
            self._machine.assign(self._parity, self._parity ^ 1)
        for operand in operands:
            interleave(ptx, self._plan, self._group.lane, operand, start + operand.start)

    def _ranks(self, operand: StagedOperand) -> Int | None:
        """The mask of the workgroups that share a tile, if it is shared."""
        if operand.multicast == 1:
            return None
        axis = self._plan.dots.other_axis(operand.axis)
        pattern = sum(1 << i * self._group.rank_step[axis] for i in range(operand.multicast))
        return expr.shift_left(pattern, self._group.peer(axis, 0))

    def _prefetch(self, item: WorkgroupItem, steps_left: Int) -> None:
        """Over a tile's last steps, bring the epilogue's matrices into L2, a chunk each step."""
        ptx, plan = self._ptx, self._plan
        chunks = plan.chunks * plan.tile_warpgroups
        index = ptx.index("sub.s32", chunks + _PREFETCH_STEPS, steps_left)
        with ptx.when(ptx.op("setp.lt.u32", index, chunks, kind="pred")):
            for load in plan.prefetched_loads:
                place = self._chunk(
                    load, item, index // plan.tile_warpgroups, index % plan.tile_warpgroups
                )
                TmaTiles(ptx, plan, load.source, plan.chunk_layout(load.source)).prefetch(place)

    def _fill_for_epilogue(self, item: WorkgroupItem) -> None:
        ptx, plan, ring = self._ptx, self._plan, self._ring
        sizes = sum(plan.chunk_layout(load.source).size for load in plan.staged_loads)
        per_stage = plan.chunks_per_stage
        turns = expr.ceil_div(plan.chunks, per_stage)
        with ptx.repeat("inputs", turns) as turn, self._stage_for_driver() as stage:
            count = expr.minimum(plan.chunks - turn * per_stage, per_stage) * plan.tile_warpgroups
            ring.expect(stage, count * sizes)
            with ptx.repeat("chunk", count) as index:
                chunk, consumer = (
                    turn * per_stage + index // plan.tile_warpgroups,
                    index % plan.tile_warpgroups,
                )
                for load in plan.staged_loads:
                    start = ring.start(stage) + plan.staged_offset(load, chunk, consumer)
                    tiles = TmaTiles(ptx, plan, load.source, plan.chunk_layout(load.source))
                    tiles.load(self._chunk(load, item, chunk, consumer), start, ring.full(stage))

    @contextmanager
    def _stage_for_driver(self) -> Iterator[Int]:
        """A block in which one thread fills the next stage. The others must still arrive."""
        with self._ring.next_empty() as stage:
            if self._plan.fills_together:
                arrive(self._ptx, self._ring.full(stage))
            with self._driver():
                yield stage

    def _chunk(self, load: Node, item: WorkgroupItem, chunk: Int, consumer: Int) -> Place:
        place = moved(
            moved(item.corner, self._group.corner(consumer)), self._plan.chunk_corner(chunk)
        )
        return gated(load, item.indices, place)
