"""From a consumer's accumulators to the outputs, a chunk of 64 rows at a time.

Matrices that TMA can move pass through shared memory. Other tensors are read and written in place.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext

from rocroller import expr
from rocroller.command import Node
from rocroller.compute.arithmetic import for_memory
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.indices import Indices
from rocroller.compute.machine import Elements
from rocroller.compute.stores import store_all
from rocroller.expr import Int
from rocroller.hopper import arithmetic, tma
from rocroller.hopper.fragment import Fragment, wgmma_layout
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.mbarriers import expect, wait
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ring import Ring
from rocroller.hopper.tiling import ROWS
from rocroller.hopper.vectors import Vectors
from rocroller.hopper.work import WorkgroupItem, end_of
from rocroller.hopper.workgroup import Workgroup
from rocroller.layout import REGISTER, WAVE, Digit, Layout
from rocroller.program.runs import moved, runs_of
from rocroller.program.values import Place, Window


class Epilogue:
    def __init__(self, machine: PtxMachine, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        ptx = self._ptx = machine.ptx
        self._machine, self._plan, self._group, self._ring = machine, plan, group, ring
        self._fragment = Fragment(ptx, plan, group)
        self._next_buffer, self._parity = ptx.op("mov.b32", 0), ptx.op("mov.b32", 0)

    def prepare(self, indices: Indices, corner: Place) -> tuple[Evaluator, Vectors]:
        """Before the main loop, start those of a consumer's loads that have room to wait."""
        ptx, plan, group = self._ptx, self._plan, self._group
        if plan.buffered_loads:
            with group.leader():
                tma.await_stores(ptx, 0)
                sizes = sum(plan.chunk_layout(load.source).size for load in plan.buffered_loads)
                expect(ptx, group.mbarrier(), sizes * plan.chunks)
                with ptx.repeat("chunk", plan.chunks) as chunk:
                    for i, load in enumerate(plan.buffered_loads):
                        place = moved(corner, plan.chunk_corner(chunk))
                        start = self._buffer(chunk * plan.buffers_per_chunk + i)
                        tiles = tma.TmaTiles(ptx, plan, load.source, plan.chunk_layout(load.source))
                        tiles.load(tma.gated(load, indices, place), start, group.mbarrier())
        # Places here are whole positions, so no layout adds a thread's own to them.
        values = Evaluator(self._machine, Layout(dict.fromkeys(plan.axes, ())), indices)
        return values, Vectors(ptx, plan, group, values, corner)

    def await_buffers(self) -> None:
        if self._plan.buffered_loads:
            parity = self._ptx.index("mov.b32", self._parity, high=1)
            wait(self._ptx, self._group.mbarrier(), parity)
            self._ptx.emit("xor.b32", self._parity, self._parity, 1)

    def start_loads(self, values: Evaluator, corner: Place) -> None:
        """Ask for the inputs of the chunk at `corner` that threads read in place."""
        for load in self._plan.direct_loads:
            for pair in self._fragment.pairs(corner):
                values.load(load, pair)

    def finish_tile(
        self, values: Evaluator, corner: Place, sums: Sequence[str], vectors: Vectors
    ) -> None:
        """All of a consumer's chunks. Each one's inputs are asked for a chunk ahead."""
        plan, ptx = self._plan, self._ptx
        corners = [moved(corner, plan.chunk_corner(chunk)) for chunk in range(plan.chunks)]
        count, stage = plan.chunk_accumulators, None
        for chunk, chunk_corner in enumerate(corners):
            ptx.comment(f"epilogue, chunk {chunk}")
            for ahead in corners[chunk : chunk + 2]:
                self.start_loads(values, ahead)
            vectors.share_out(values, chunk)
            if plan.buffered_loads:  # the results take the inputs' place
                ptx.emit("mov.b32", self._next_buffer, first := chunk * plan.buffers_per_chunk)
                for i, load in enumerate(plan.buffered_loads):
                    self._read(values, load, self._buffer(first + i), chunk_corner)
            if plan.staged_loads:
                stage = self._ring.next_full() if stage is None else stage
                for load in plan.staged_loads:
                    offset = plan.staged_offset(load, chunk, self._group.index_in_tile)
                    self._read(values, load, self._ring.start(stage) + offset, chunk_corner)
                if (chunk + 1) % plan.chunks_per_stage == 0 or chunk + 1 == plan.chunks:
                    self._ring.release_after_reads(stage)
                    stage = None
            # The branch also keeps ptxas from starting on every chunk at once, and spilling.
            inside = (expr.less(chunk_corner[a], end_of(a, corner)) for a in plan.axes)
            with ptx.when(ptx.all_of(*inside)) if chunk else nullcontext():
                own = sums[chunk * count : (chunk + 1) * count]
                self.finish_chunk(values.inner(), chunk_corner, own)

    def quantise_tile(self, item: WorkgroupItem, sums: Sequence[str]) -> None:
        """A block is wider than a chunk, so the results stay where wgmma left them."""
        plan, (m, n), count = self._plan, self._plan.axes, self._plan.chunk_columns // 2
        own = wgmma_layout(m, n, plan.warpgroup_tile[n]).digits
        blocks = Digit(REGISTER, plan.warpgroup_tile[m] // ROWS, plan.warpgroup_tile[n] // 2)
        across, down = Digit(WAVE, plan.waves[n], 4), Digit(WAVE, plan.waves[m], 4 * plan.waves[n])
        layout = Layout({n: (*own[n], across), m: (*own[m], blocks, down)})
        values = Evaluator(self._machine, layout, item.indices.inner(item.corner))
        in_chunk = [{a: layout.position(a, register=i) for a in plan.axes} for i in range(count)]
        parts = itertools.product(range(plan.chunks), plan.dots.results)
        for i, (chunk, result) in enumerate(parts):
            places = [moved(place, plan.chunk_corner(chunk)) for place in in_chunk]
            values.define(result, places, sums[i * count : (i + 1) * count])
        store_all(values, plan.dots.program, plan.dots.stores, runs_of(layout, plan.axes))

    def finish_chunk(self, values: Evaluator, corner: Place, sums: Sequence[str]) -> None:
        """`sums` has a chunk of each of the loop's results in turn."""
        dots, pairs = self._plan.dots, self._fragment.pairs(corner)
        places = [place for pair in pairs for place in pair.places()]
        for i, result in enumerate(dots.results):
            values.define(result, places, sums[i * len(places) : (i + 1) * len(places)])
        outputs = values.evaluate([store.value for store in dots.stores], pairs)
        for (window, _), elements in zip(dots.stores, outputs, strict=True):
            if window in self._plan.staged_outputs:
                self._store_staged(window, corner, elements)
            else:
                for i, pair in enumerate(pairs):
                    values.store(window, pair, elements[2 * i : 2 * i + 2])

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self._plan.staged_outputs:
            with self._group.leader():
                tma.await_stores(self._ptx, 0)

    def _buffer(self, index: Int) -> Int:
        plan, group = self._plan, self._group
        chunk = group.warpgroup * plan.store_buffers + index
        return group.shared + chunk * plan.chunk_bytes + plan.ring_bytes

    def _read(self, values: Evaluator, load: Node, start: Int, corner: Place) -> None:
        runs = self._fragment.runs(load.source, corner)
        for run, words in zip(runs, self._fragment.read(load.source, start), strict=True):
            values.define(load, run.places(), arithmetic.unpack(words, load.dtype, run.length))

    def _store_staged(self, window: Window, corner: Place, elements: Elements) -> None:
        ptx, plan, group, dtype = self._ptx, self._plan, self._group, window.tensor.dtype
        stored = for_memory(self._machine.alu, dtype, elements)
        length = self._fragment.runs(window, corner)[0].length
        runs = (stored[i : i + length] for i in range(0, len(stored), length))
        words = [arithmetic.pack(ptx, run, dtype) for run in runs]
        buffers = plan.store_buffers
        buffer = ptx.index("mov.b32", self._next_buffer, high=buffers - 1)
        ptx.emit("mov.b32", self._next_buffer, (buffer + 1) % buffers)
        if not plan.buffered_loads:  # which has waited for them all
            with group.leader():
                tma.await_stores(ptx, buffers - 1)
        group.sync_warpgroup()
        self._fragment.write(window, start := self._buffer(buffer), words)
        ptx.emit("fence.proxy.async.shared::cta")
        group.sync_warpgroup()
        with group.leader():
            tma.TmaTiles(ptx, plan, window, plan.chunk_layout(window)).store(corner, start)
