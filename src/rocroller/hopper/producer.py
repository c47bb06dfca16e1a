"""The warpgroup that fills the ring."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext

from rocroller import expr
from rocroller.command import Node
from rocroller.command.tensor import size
from rocroller.expr import Int
from rocroller.hopper import memory
from rocroller.hopper.elements import Elements
from rocroller.hopper.memory import Place, Run, moved
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.ring import Ring
from rocroller.hopper.tiling import WARPGROUP, StagedOperand
from rocroller.hopper.tma import Tiles
from rocroller.hopper.work import ClusterItem, ClusterSchedule
from rocroller.hopper.workgroup import Workgroup, await_earlier_kernels

_PREFETCH_STEPS = 4  # between the last prefetch of an input and its load
_REGISTERS_IN_FLIGHT = 48  # of a thread that copies


class Producer:
    """One thread drives TMA. All of them work only where an operand needs copying by hand."""

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._group, self._ring = ptx, plan, group, ring
        self._elements = Elements(ptx, plan.command)
        self._tiles = {
            side: Tiles(
                ptx,
                plan,
                side.tensor,
                side.layout,
                side.multicast,
                group.position[side.multicast_axis],
            )
            for side in plan.sides.values()
            if side.by_tma
        }

    def prefetch_maps(self) -> None:
        for tiles in self._tiles.values():
            tiles.prefetch_maps()

    def run(self, schedule: ClusterSchedule) -> None:
        ptx, plan = self._ptx, self._plan
        with self._leader(not plan.copies):
            await_earlier_kernels(ptx, plan.solution)
            with schedule.items() as item:
                self._fill(item)
                if plan.staged_loads:
                    self._fill_for_epilogue(item.corner)

    def _leader(self, wanted: bool) -> AbstractContextManager[None]:
        return self._group.leader() if wanted else nullcontext()

    def _fill(self, item: ClusterItem) -> None:
        ptx, plan, ring, depth = self._ptx, self._plan, self._ring, self._plan.tile["k"]
        loaders = {s: tiles.loader(item.corner, self._ranks(s)) for s, tiles in self._tiles.items()}
        incoming = ptx.operand(sum(t.operand_bytes(item.corner) for t in self._tiles.values()))
        # The map of an empty K has one element, which the one step must pass over.
        first = ptx.index("mov.b32", (item.first_step + expr.less(size("k"), 1)) * depth)
        with ptx.repeat("load", item.steps) as step:
            k, stage = first + step * depth, ring.next_empty()
            if loaders:
                with self._leader(plan.copies):
                    ring.expect(stage, incoming)
                    for side, load in loaders.items():
                        load(k, ring.start(stage) + side.start, ring.full(stage))
            if plan.copies:
                for side in plan.sides.values():
                    if not side.by_tma:
                        self._copy(side, {**item.corner, "k": k}, ring.start(stage) + side.start)
                ring.filled(stage)
            if plan.prefetched_loads:
                self._prefetch(item.corner, item.steps - step)

    def _ranks(self, side: StagedOperand) -> Int | None:
        """The mask of the workgroups that share a tile, if it is shared."""
        if side.multicast == 1:
            return None
        pattern = sum(
            1 << i * self._group.rank_step[side.multicast_axis] for i in range(side.multicast)
        )
        return expr.shift_left(pattern, self._group.peer(side.multicast_axis, 0))

    def _copy(self, side: StagedOperand, corner: Place, start: Int) -> None:
        """Move a tile through registers, with adjacent threads at adjacent addresses."""
        ptx, tensor, layout, tile = self._ptx, side.tensor, side.layout, self._plan.tile
        along = str(tensor.unit)
        down = side.axis if along == "k" else "k"
        count = tensor.align // layout.element_bytes if along == layout.inner else 1
        width = math.gcd(tile[along] // count, WARPGROUP)
        thread = self._group.thread
        places = [
            {along: (thread % width + column) * count, down: thread // width + line}
            for line in range(0, tile[down], WARPGROUP // width)
            for column in range(0, tile[along] // count, width)
        ]
        bits = count * tensor.dtype.bits
        batch = _REGISTERS_IN_FLIGHT // max(bits // 32, 1)
        for first in range(0, len(places), batch):
            loaded = [
                (place, memory.load(ptx, tensor, Run(moved(corner, place), along, count)))
                for place in places[first : first + batch]
            ]
            for place, words in loaded:
                address = ptx.at(start + layout.swizzled(place))
                in_tile = expr.less(place[down], tile[down])
                ptx.emit(
                    f"st.shared{memory.shape(bits, words)}", address, vector(words), when=in_tile
                )

    def _prefetch(self, corner: Place, steps_left: Int) -> None:
        """Over a tile's last steps, bring the epilogue's matrices into L2, a chunk each step."""
        ptx, plan = self._ptx, self._plan
        chunks = plan.chunks * plan.tile_warpgroups
        index = ptx.index("sub.s32", chunks + _PREFETCH_STEPS, steps_left)
        with ptx.when(ptx.op("setp.lt.u32", index, chunks, kind="pred")):
            for load in plan.prefetched_loads:
                place = self._chunk(
                    load, corner, index // plan.tile_warpgroups, index % plan.tile_warpgroups
                )
                Tiles(ptx, plan, load.source, plan.chunk_layout(load.source)).prefetch(place)

    def _fill_for_epilogue(self, corner: Place) -> None:
        ptx, plan, ring = self._ptx, self._plan, self._ring
        sizes = sum(plan.chunk_layout(load.source).size for load in plan.staged_loads)
        per_stage = plan.chunks_per_stage
        with ptx.repeat("inputs", -(-plan.chunks // per_stage)) as turn:
            count = expr.minimum(plan.chunks - turn * per_stage, per_stage) * plan.tile_warpgroups
            stage = ring.next_empty()
            ring.expect(stage, count * sizes)
            with ptx.repeat("chunk", count) as index:
                chunk, consumer = (
                    turn * per_stage + index // plan.tile_warpgroups,
                    index % plan.tile_warpgroups,
                )
                for load in plan.staged_loads:
                    start = ring.start(stage) + plan.staged_offset(load, chunk, consumer)
                    tiles = Tiles(ptx, plan, load.source, plan.chunk_layout(load.source))
                    tiles.load(self._chunk(load, corner, chunk, consumer), start, ring.full(stage))

    def _chunk(self, load: Node, corner: Place, chunk: Int, consumer: Int) -> Place:
        place = moved(moved(corner, self._group.corner(consumer)), self._plan.chunk_corner(chunk))
        return self._elements.fetched_from(load, place)
