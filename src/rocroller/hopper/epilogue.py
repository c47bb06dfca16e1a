"""From a consumer's sums to the outputs, a chunk of 64 rows at a time.

Matrices that TMA can move pass through shared memory. Other tensors are read and written in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from rocroller import expr
from rocroller.command import Node, Tensor
from rocroller.command.tensor import size
from rocroller.expr import Int
from rocroller.hopper import arithmetic, tma
from rocroller.hopper.elements import Elements
from rocroller.hopper.fragment import Fragment
from rocroller.hopper.memory import Place, moved
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.ring import Ring, wait
from rocroller.hopper.vectors import Vectors
from rocroller.hopper.workgroup import Workgroup


class Epilogue:
    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._group, self._ring = ptx, plan, group, ring
        self._elements, self._fragment = Elements(ptx, plan.command), Fragment(ptx, plan, group)
        self._product = next(node for node in plan.command.nodes if node.op == "product")
        self._next_buffer, self._parity = ptx.op("mov.b32", 0), ptx.op("mov.b32", 0)

    def prepare(self, corner: Place) -> Vectors:
        """Before the main loop, start those loads of a share that have room to wait."""
        ptx, plan, group = self._ptx, self._plan, self._group
        if plan.buffered_loads:
            with group.leader():
                tma.await_stores(ptx, 0)
                sizes = sum(plan.chunk_layout(load.source).size for load in plan.buffered_loads)
                group.expect_bytes(sizes * plan.chunks)
                with ptx.repeat("chunk", plan.chunks) as chunk:
                    for i, load in enumerate(plan.buffered_loads):
                        place = moved(corner, plan.chunk_corner(chunk))
                        start = self._buffer(chunk * plan.buffers_per_chunk + i)
                        tiles = tma.Tiles(ptx, plan, load.source, plan.chunk_layout(load.source))
                        tiles.load(
                            self._elements.fetched_from(load, place), start, group.mbarrier()
                        )
        return Vectors(ptx, plan, group, self._elements, corner)

    def await_buffers(self) -> None:
        if self._plan.buffered_loads:
            wait(
                self._ptx, self._group.mbarrier(), self._ptx.index("mov.b32", self._parity, high=1)
            )
            self._ptx.emit("xor.b32", self._parity, self._parity, 1)

    def start_loads(self, corner: Place) -> None:
        """Ask for the inputs of the chunk at `corner` that threads read in place."""
        for node in self._plan.direct_loads:
            for pair in self._fragment.pairs(corner):
                self._elements.load(node, pair)

    def finish_share(self, corner: Place, sums: Sequence[str], vectors: Vectors) -> None:
        """All of a consumer's chunks. Each one's inputs are asked for a chunk ahead."""
        plan, ptx = self._plan, self._ptx
        corners = [moved(corner, plan.chunk_corner(chunk)) for chunk in range(plan.chunks)]
        count, stage = plan.chunk_columns // 2, None
        for chunk, chunk_corner in enumerate(corners):
            ptx.comment(f"epilogue, chunk {chunk}")
            for ahead in corners[chunk : chunk + 2]:
                self.start_loads(ahead)
            vectors.share_out(chunk)
            if plan.buffered_loads:  # the results take the inputs' place
                ptx.emit("mov.b32", self._next_buffer, first := chunk * plan.buffers_per_chunk)
                for i, load in enumerate(plan.buffered_loads):
                    self._read(load, self._buffer(first + i), chunk_corner)
            if plan.staged_loads:
                stage = self._ring.next_full() if stage is None else stage
                for load in plan.staged_loads:
                    offset = plan.staged_offset(load, chunk, self._group.index_in_tile)
                    self._read(load, self._ring.start(stage) + offset, chunk_corner)
                if (chunk + 1) % plan.chunks_per_stage == 0 or chunk + 1 == plan.chunks:
                    self._ring.release_after_reads(stage)
                    stage = None
            # The branch also keeps ptxas from starting on every chunk at once, and spilling.
            inside = (expr.less(chunk_corner[axis], size(axis)) for axis in "mn")
            with ptx.when(ptx.all_of(*inside)) if chunk else nullcontext():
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

    def _buffer(self, index: Int) -> Int:
        plan, group = self._plan, self._group
        chunk = group.warpgroup * plan.store_buffers + index
        return group.shared + chunk * plan.chunk_bytes + plan.ring_bytes

    def _read(self, load: Node, start: Int, corner: Place) -> None:
        runs = self._fragment.runs(load.source, corner)
        for run, words in zip(runs, self._fragment.read(load.source, start), strict=True):
            values = arithmetic.unpack(self._ptx, words, load.dtype, run.length)
            self._elements.define(load, run, values)

    def _store_staged(self, tensor: Tensor, value: Node, corner: Place) -> None:
        ptx, plan, group = self._ptx, self._plan, self._group
        words = [self._elements.words(value, run) for run in self._fragment.runs(tensor, corner)]
        buffers = plan.store_buffers
        buffer = ptx.index("mov.b32", self._next_buffer, high=buffers - 1)
        ptx.emit("mov.b32", self._next_buffer, (buffer + 1) % buffers)
        if not plan.buffered_loads:  # which has waited for them all
            with group.leader():
                tma.await_stores(ptx, buffers - 1)
        group.sync_warpgroup()
        self._fragment.write(tensor, start := self._buffer(buffer), words)
        ptx.emit("fence.proxy.async.shared::cta")
        group.sync_warpgroup()
        with group.leader():
            tma.Tiles(ptx, plan, tensor, plan.chunk_layout(tensor)).store(corner, start)
