"""The warpgroup that fills a chain's rings: one thread by TMA, or else all by their own copies."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from rocroller import expr
from rocroller.compute.indices import Indices
from rocroller.contract import TensorMap
from rocroller.dtypes import f32
from rocroller.expr import Int
from rocroller.hopper import arithmetic, tma
from rocroller.hopper.chain.plan import LINE, LINE_BYTES, ChainPlan, Staged
from rocroller.hopper.chain.rings import ChainItem, Items, Rings, TileRing
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.mbarriers import arrive
from rocroller.hopper.memory import GlobalAccess
from rocroller.hopper.ptx import vector
from rocroller.hopper.tiling import PIECE, WARPGROUP
from rocroller.hopper.workgroup import Warpgroups
from rocroller.program.ir import Window
from rocroller.program.runs import Run

LINE_THREADS = LINE_BYTES // PIECE  # that copy adjacent pieces of one line
_LINES_AT_ONCE = WARPGROUP // LINE_THREADS
_PIECE_ELEMENTS = PIECE // 2


class Producer:
    def __init__(
        self, machine: PtxMachine, plan: ChainPlan, group: Warpgroups, rings: Rings, items: Items
    ) -> None:
        self._machine, self._ptx, self._plan, self._group = machine, machine.ptx, plan, group
        self._rings, self._items = rings, items

    def prefetch_maps(self) -> None:
        for staged in self._plan.staged if self._plan.by_tma else ():
            self._ptx.emit("prefetch.tensormap", f"[{self._map(staged)}]")

    def run(self) -> None:
        machine, plan, rings = self._machine, self._plan, self._rings
        with self._group.leader() if plan.by_tma else nullcontext():
            machine.await_earlier_kernels(plan.solution)
            number = machine.variable(machine.workgroup)
            with self._items.until_done():
                stage = rings.held.next_empty()
                if plan.solution.persistent:
                    self._announce(number, stage)
                item = self._items.item(number)
                self._fill(rings.held, item.indices, stage)
                self._stream(item)
                if plan.solution.persistent:
                    with nullcontext() if plan.by_tma else self._group.leader():
                        machine.assign(number, self._items.draw())
            self._finish()

    def _announce(self, number: Int, stage: Int) -> None:
        """Passes the leader's number on to all. One past the last item ends the workgroup."""
        ptx, group, address = self._ptx, self._group, self._items.number_address(stage)
        with nullcontext() if self._plan.by_tma else group.leader():
            ptx.emit("st.shared.b32", address, number)
        if not self._plan.by_tma:
            ptx.emit("bar.sync", 0, WARPGROUP)
            ptx.emit("ld.shared.b32", number, address)
        with ptx.when(expr.at_most(self._items.count, number)):
            arrive(ptx, self._rings.held.full(stage))
            self._finish()
            ptx.emit("ret")

    def _finish(self) -> None:
        if not self._plan.by_tma:
            self._ptx.emit("cp.async.wait_all")

    def _stream(self, item: ChainItem) -> None:
        machine, axis = self._machine, self._plan.chain.loop.span.axis
        with self._ptx.loop("load", item.trips.count) as turn:
            indices = item.indices.inner({axis: machine.materialize(item.trips.start(turn))})
            # Page numbers are on their way while the thread waits for a stage.
            pages = self._pages(self._plan.keys, indices)
            for ring in self._rings[1:]:
                self._fill(ring, indices, ring.next_empty(), pages)

    def _pages(self, staged: Staged, indices: Indices) -> Sequence[Int]:
        """The page of each line that the thread copies, if it keeps them all."""
        if not staged.paging or not all(x.is_aligned for x in self._plan.staged[1:]):
            return ()
        steps = range(staged.layout.lines // _LINES_AT_ONCE)
        return [self._page(staged, indices, self._line(step)) for step in steps]

    def _page(self, staged: Staged, indices: Indices, line: Int) -> Int:
        assert staged.paging
        table, (span,) = staged.paging.table, staged.lines
        position = indices.bind(span.start) + line
        (dimension,) = table.spans
        points = {axis: indices.bind(point) for axis, point in table.points.items()}
        entry = _with_points(table, points | {dimension: position // staged.paging.slots})
        exists = expr.less(position, indices.bind(span.limit))
        return self._machine.load_index(entry, lambda x: x, exists)

    def _fill(
        self, ring: TileRing, indices: Indices, stage: Int, pages: Sequence[Int] = ()
    ) -> None:
        ptx, staged, start = self._ptx, ring.staged, ring.start(stage)
        if self._plan.by_tma:
            ring.expect(stage, staged.layout.size)
            self._load_boxes(staged, indices, start, ring.full(stage))
            return
        steps = staged.layout.lines // _LINES_AT_ONCE
        if staged.is_aligned:
            for step in range(steps):
                self._copy_line(staged, indices, start, step, pages[step] if pages else None)
            ptx.emit("cp.async.mbarrier.arrive.shared::cta.b64", ring.full(stage))
        else:
            with ptx.repeat("line", steps) as turn:
                self._copy_line(staged, indices, start, turn, None)
            ptx.emit("fence.proxy.async.shared::cta")
        arrive(ptx, ring.full(stage))

    def _load_boxes(self, staged: Staged, indices: Indices, start: Int, barrier: str) -> None:
        ptx, layout = self._ptx, staged.layout
        corner = [*(span.start for span in staged.lines), *staged.window.points.values()]
        outer = [ptx.operand(indices.bind(x)) for x in corner]
        for panel in range(layout.panels):
            box = f"[{self._map(staged)}, {vector([str(panel * layout.width), *outer])}]"
            destination = ptx.at(start + panel * layout.lines * layout.span)
            ptx.emit(tma.LOAD.format(len(outer) + 1), destination, box, barrier)

    def _map(self, staged: Staged) -> str:
        window, tensor = staged.window, staged.window.tensor
        dimensions = [window.dimension(span.axis) for span in (staged.across, *staged.lines)]
        output, is_empty = self._plan.chain.stores[0].window.tensor, expr.less(tensor.address, 1)
        fields = tma.map_fields(tensor, [*dimensions, *window.points], is_empty, output)
        box = (staged.layout.width, *(span.extent for span in staged.lines))
        return self._ptx.tensor_map(TensorMap(tensor.name, 2, box, (*fields, box[1])))

    def _line(self, step: Int) -> Int:
        return self._group.thread // LINE_THREADS + step * _LINES_AT_ONCE

    def _copy_line(
        self, staged: Staged, indices: Indices, start: Int, step: Int, page: Int | None
    ) -> None:
        """An aligned line's bytes go as they are. Narrow ones leave room to be widened."""
        ptx, across, layout = self._ptx, staged.across, staged.layout
        length = PIECE * 8 // staged.window.tensor.dtype.bits
        length = length if staged.is_aligned else _PIECE_ELEMENTS
        own = {LINE: self._line(0), across.axis: self._group.thread % LINE_THREADS * length}
        source = self._source(staged, indices, self._line(step), page, own[across.axis])
        first = start + layout.swizzled(own) + step * (_LINES_AT_ONCE * layout.span)
        for column in range(0, across.extent, LINE_THREADS * length):
            run = Run({across.axis: column}, across.axis, length)
            destination = ptx.at(first + layout.offset({LINE: 0, across.axis: column}))
            is_used = expr.less(own[across.axis], across.extent - column)
            if staged.is_aligned:
                source.start_copy(run, destination, is_used, cache="cg")
            else:
                words = widened(self._machine, self._plan, staged, source.load(run))
                ptx.emit("st.shared.v4.b32", destination, vector(words), when=is_used)

    def _source(
        self, staged: Staged, indices: Indices, line: Int, page: Int | None, column: Int
    ) -> GlobalAccess:
        """A line of the tile, which is zeros where its row or its page does not exist."""
        window, paging, bind = staged.window, staged.paging, indices.bind
        points = {axis: bind(point) for axis, point in window.points.items()}
        tests, rest = [], line
        for span in staged.lines:
            offset = rest if span is staged.lines[-1] else rest % span.extent
            position, rest = bind(span.start) + offset, rest // span.extent
            points[window.dimension(span.axis)] = position
            tests.append(expr.less(position, bind(span.limit)))
        if paging:
            page = self._page(staged, indices, line) if page is None else page
            points |= {paging.page_axis: page, paging.slot_axis: position % paging.slots}
            tests += [expr.less(-1, page), expr.less(page, window.tensor.size(paging.page_axis))]
        first = {staged.across.axis: column}
        return GlobalAccess(self._ptx, _with_points(window, points), first, lambda x: x, tests)


def widened(
    machine: PtxMachine, plan: ChainPlan, staged: Staged, elements: Sequence[object]
) -> list[str]:
    """The words that hold a tensor's elements in the dots' type."""
    alu, dtype = machine.alu, plan.chain.dtype
    if staged.is_narrow:
        assert staged.window.tensor.dtype.wide is f32
        elements = alu.narrow(dtype, alu.widen(staged.window.tensor.dtype, elements))
    return arithmetic.pack(machine.ptx, elements, dtype)


def _with_points(window: Window, points: dict[str, Int]) -> Window:
    own = zip(window.tensor.axes, window.subscripts, strict=True)
    return Window(window.tensor, tuple(points.get(axis, x) for axis, x in own))
