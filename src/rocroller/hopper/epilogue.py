"""From a consumer's sums to the outputs, a chunk of 64 rows at a time.

In each 8 columns, lane l of warp w holds row 16w + l // 4 and the row 8 below it, at column
2 (l % 4) and the next. 16-bit matrices pass through shared memory, where ldmatrix and stmatrix
convert that layout to TMA's. Other tensors are read and written in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocroller.command import Tensor
from rocroller.expr import Int
from rocroller.hopper import arithmetic, tma
from rocroller.hopper.elements import Elements
from rocroller.hopper.memory import Place, Run, moved
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.ring import Ring
from rocroller.hopper.workgroup import Workgroup
from rocroller.solution.hopper_plan import Plan


class Epilogue:
    def __init__(self, ptx: Ptx, plan: Plan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._group, self._ring = ptx, plan, group, ring
        self._elements = Elements(ptx, plan.command)
        self._product = next(node for node in plan.command.nodes if node.op == "product")
        self._next_buffer = ptx.op("mov.b32", 0)

    def start_loads(self, corner: Place) -> None:
        """Ask for the inputs of the chunk at `corner` that do not come through the ring."""
        for node in self._plan.command.nodes:
            if node.op == "load" and node not in self._plan.staged_loads:
                for pair in self._pairs(corner):
                    self._elements.load(node, pair)

    def finish_share(self, corner: Place, sums: Sequence[str]) -> None:
        """All of a consumer's chunks. Each one's inputs are asked for a chunk ahead."""
        plan, ptx = self._plan, self._ptx
        corners = [moved(corner, chunk) for chunk in plan.chunks]
        count, stage = plan.chunk_columns // 2, None
        for chunk, chunk_corner in enumerate(corners):
            ptx.comment(f"epilogue, chunk {chunk}")
            for ahead in corners[chunk : chunk + 2]:
                self.start_loads(ahead)
            if plan.staged_loads:
                stage = self._ring.next_full() if stage is None else stage
                self._read_stage(stage, chunk, chunk_corner)
                if (chunk + 1) % plan.chunks_per_stage == 0 or chunk + 1 == len(corners):
                    ptx.emit("fence.proxy.async.shared::cta")
                    ptx.emit("bar.warp.sync", -1)
                    self._ring.release(stage)
                    stage = None
            self.finish_chunk(chunk_corner, sums[chunk * count : (chunk + 1) * count])

    def finish_chunk(self, corner: Place, sums: Sequence[str]) -> None:
        pairs = self._pairs(corner)
        for i, pair in enumerate(pairs):
            self._elements.define(self._product, pair, sums[2 * i : 2 * i + 2])
        for tensor, value in self._plan.command.outputs:
            if tensor in self._plan.staged_outputs:
                words = [self._elements.words(value, pair)[0] for pair in pairs]
                self._store_staged(tensor, corner, words)
            else:
                self._elements.store(tensor, value, pairs)

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self._plan.staged_outputs:
            with self._group.leader():
                tma.await_stores(self._ptx, 0)

    def _pairs(self, corner: Place) -> list[Run]:
        """This thread's elements of a chunk, in the order of its registers."""
        plan, warp, lane = self._plan, self._group.warp, self._group.lane
        rows, columns = plan.row_axis, plan.column_axis
        first = moved(corner, {rows: warp * 16 + lane // 4, columns: lane % 4 * 2})
        return [
            Run(moved(first, {rows: row, columns: column}), columns, 2)
            for column in range(0, plan.chunk_columns, 8)
            for row in (0, 8)
        ]

    def _read_stage(self, stage: Int, chunk: int, corner: Place) -> None:
        ptx, plan = self._ptx, self._plan
        for load in plan.staged_loads:
            start = self._ring.start(stage) + plan.staged_offset(load, chunk, self._group.member)
            pairs = self._pairs(corner)
            words = [ptx.register() for _ in pairs]
            for form, registers, address in self._matrices(load.source, start, words):
                ptx.emit(f"ldmatrix{form}", registers, address)
            for pair, word in zip(pairs, words, strict=True):
                self._elements.define(load, pair, arithmetic.unpack(ptx, [word], load.dtype, 2))

    def _store_staged(self, tensor: Tensor, corner: Place, words: Sequence[str]) -> None:
        ptx, plan, group = self._ptx, self._plan, self._group
        buffers = plan.store_buffers
        buffer = ptx.index("mov.b32", self._next_buffer, high=buffers - 1)
        ptx.emit("mov.b32", self._next_buffer, (buffer + 1) % buffers)
        start = (
            group.shared + (group.warpgroup * buffers + buffer) * plan.chunk_bytes + plan.ring_bytes
        )
        with group.leader():
            tma.await_stores(ptx, buffers - 1)
        group.sync_warpgroup()
        for form, registers, address in self._matrices(tensor, start, words):
            ptx.emit(f"stmatrix{form}", address, registers)
        ptx.emit("fence.proxy.async.shared::cta")
        group.sync_warpgroup()
        layout = plan.chunk_layout(tensor)
        with group.leader():
            tma.Boxes(ptx, tensor, layout, layout.lines).store(corner, start)

    def _matrices(
        self, tensor: Tensor, start: Int, words: Sequence[str]
    ) -> Iterator[tuple[str, str, str]]:
        """The suffix, registers and address of each instruction that moves a chunk's 8×8 blocks.

        Lanes 8i to 8i + 7 give the lines of the i-th block.
        """
        plan, warp, lane = self._plan, self._group.warp, self._group.lane
        layout, count = plan.chunk_layout(tensor), min(len(words), 4)
        transpose = ".trans" if layout.inner == plan.row_axis else ""
        for first in range(0, len(words), count):
            block = {
                plan.row_axis: warp * 16 + lane // 8 % 2 * 8,
                plan.column_axis: lane % (8 * count) // 16 * 8 + first * 4,
            }
            address = start + layout.swizzled(moved(block, {layout.outer: lane % 8}))
            form = f".sync.aligned.m8n8.x{count}{transpose}.shared.b16"
            yield form, vector(words[first : first + count]), self._ptx.at(address)
