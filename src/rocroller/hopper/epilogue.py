"""From a consumer's sums to the outputs, a chunk of 64 rows at a time.

Matrices that TMA can move pass through shared memory. Other tensors are read and written in place.
"""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.command import Node, Tensor
from rocroller.expr import Int
from rocroller.hopper import arithmetic, tma
from rocroller.hopper.elements import Elements
from rocroller.hopper.fragment import Fragment
from rocroller.hopper.memory import Place, moved
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.ring import Ring
from rocroller.hopper.workgroup import Workgroup
from rocroller.solution.hopper_plan import Plan


class Epilogue:
    def __init__(self, ptx: Ptx, plan: Plan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._group, self._ring = ptx, plan, group, ring
        self._elements, self._fragment = Elements(ptx, plan.command), Fragment(ptx, plan, group)
        self._product = next(node for node in plan.command.nodes if node.op == "product")
        self._next_buffer = ptx.op("mov.b32", 0)

    def start_loads(self, corner: Place) -> None:
        """Ask for the inputs of the chunk at `corner` that do not come through the ring."""
        for node in self._plan.command.nodes:
            if node.op == "load" and node not in self._plan.staged_loads:
                for pair in self._fragment.pairs(corner):
                    self._elements.load(node, pair)

    def finish_share(self, corner: Place, sums: Sequence[str]) -> None:
        """All of a consumer's chunks. Each one's inputs are asked for a chunk ahead."""
        plan, ptx = self._plan, self._ptx
        corners = [moved(corner, plan.chunk_corner(chunk)) for chunk in range(plan.chunks)]
        count, stage = plan.chunk_columns // 2, None
        for chunk, chunk_corner in enumerate(corners):
            ptx.comment(f"epilogue, chunk {chunk}")
            for ahead in corners[chunk : chunk + 2]:
                self.start_loads(ahead)
            if plan.staged_loads:
                stage = self._ring.next_full() if stage is None else stage
                self._read_stage(stage, chunk, chunk_corner)
                if (chunk + 1) % plan.chunks_per_stage == 0 or chunk + 1 == plan.chunks:
                    self._ring.release_after_reads(stage)
                    stage = None
            self.finish_chunk(chunk_corner, sums[chunk * count : (chunk + 1) * count])

    def finish_chunk(self, corner: Place, sums: Sequence[str]) -> None:
        pairs = self._fragment.pairs(corner)
        for i, pair in enumerate(pairs):
            self._elements.define(self._product, pair, sums[2 * i : 2 * i + 2])
        for tensor, value in self._plan.command.outputs:
            if tensor in self._plan.staged_outputs:
                self._store_staged(tensor, value, corner)
            else:
                self._elements.store(tensor, value, pairs)

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self._plan.staged_outputs:
            with self._group.leader():
                tma.await_stores(self._ptx, 0)

    def _read_stage(self, stage: Int, chunk: int, corner: Place) -> None:
        plan, fragment = self._plan, self._fragment
        for load in plan.staged_loads:
            start = self._ring.start(stage) + plan.staged_offset(load, chunk, self._group.member)
            runs = fragment.runs(load.source, corner)
            for run, words in zip(runs, fragment.read(load.source, start), strict=True):
                values = arithmetic.unpack(self._ptx, words, load.dtype, run.count)
                self._elements.define(load, run, values)

    def _store_staged(self, tensor: Tensor, value: Node, corner: Place) -> None:
        ptx, plan, group = self._ptx, self._plan, self._group
        words = [self._elements.words(value, run) for run in self._fragment.runs(tensor, corner)]
        buffers = plan.store_buffers
        buffer = ptx.index("mov.b32", self._next_buffer, high=buffers - 1)
        ptx.emit("mov.b32", self._next_buffer, (buffer + 1) % buffers)
        offset = (group.warpgroup * buffers + buffer) * plan.chunk_bytes + plan.ring_bytes
        with group.leader():
            tma.await_stores(ptx, buffers - 1)
        group.sync_warpgroup()
        self._fragment.write(tensor, group.shared + offset, words)
        ptx.emit("fence.proxy.async.shared::cta")
        group.sync_warpgroup()
        with group.leader():
            tma.Tiles(ptx, plan, tensor, plan.chunk_layout(tensor)).store(
                corner, group.shared + offset
            )
