"""The warpgroup that fills a chain's rings.

One thread does it all by TMA where it can. Otherwise each thread copies its share, and signals the
stage. Pages that lie wholly before the loop's limit still come by TMA, since no slot in them needs
to be cleared.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext

from rocroller import expr
from rocroller.compute.indices import Indices
from rocroller.contract import TensorMap
from rocroller.expr import Int
from rocroller.hopper import tma
from rocroller.hopper.chain.copies import Copies, page_of
from rocroller.hopper.chain.plan import HopperChainPlan, Staged
from rocroller.hopper.chain.rings import ChainItem, Items, Rings, TileRing
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.mbarriers import arrive, expect
from rocroller.hopper.ptx import vector
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.workgroup import Warpgroups

_WARPS = 4


class ChainProducer:
    def __init__(
        self,
        machine: PtxMachine,
        plan: HopperChainPlan,
        group: Warpgroups,
        rings: Rings,
        items: Items,
    ) -> None:
        self._machine, self._ptx, self._plan, self._group = machine, machine.ptx, plan, group
        self._rings, self._items = rings, items
        self._streams = rings.keys, rings.values
        # The same rings, at the place where stages are widened and handed over.
        self._behind = [
            TileRing(machine, plan, group, ring.staged) for ring in self._streams if plan.widens
        ]

    def prefetch_maps(self) -> None:
        plan = self._plan
        for staged in plan.staged if plan.by_tma else plan.staged[1:] if plan.pages_by_tma else ():
            self._ptx.emit("prefetch.tensormap", f"[{self._map(staged)}]")

    def run(self) -> None:
        machine, plan, rings = self._machine, self._plan, self._rings
        with self._group.leader() if plan.by_tma else nullcontext():
            machine.await_earlier_kernels(plan.solution)
            number = machine.variable(machine.workgroup)
            with self._items.until_done():
                stage = rings.held.next_empty()
                if plan.draws_items:
                    self._announce(number, stage)
                item = self._items.item(number)
                self._fill(rings.held, item.indices, stage)
                self._stream(item)
                if plan.draws_items:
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
        ptx, plan, trips = self._ptx, self._plan, item.trips
        if plan.widens:
            self._stream_and_widen(item)
            return
        with ptx.loop("load", trips.edge if plan.pages_by_tma else trips.count) as turn:
            indices = self._trip(item, turn)
            pages = () if plan.pages_by_tma and plan.consumers > 1 else self._pages(indices)
            for ring in self._streams:
                self._fill(ring, indices, ring.next_empty(), pages)
        if plan.pages_by_tma:
            with ptx.loop("pages", trips.plain) as turn:
                self._load_pages(self._trip(item, turn + trips.edge))

    def _stream_and_widen(self, item: ChainItem) -> None:
        """The consumers hold two trips' stages, and the others are on their way."""
        ptx, machine, lag = self._ptx, self._machine, self._plan.solution.stages - 2
        with ptx.repeat("load", item.trips.count + lag) as turn:
            indices = self._trip(item, turn)
            pages = self._pages(indices)
            with ptx.when(expr.at_most(lag, turn)):
                ptx.emit("cp.async.wait_group", lag - 1)
                for ring in self._behind:
                    stage = ring.next_stage()
                    Copies(machine, ring.staged).widen(ring.start(stage))
                    ptx.emit("fence.proxy.async.shared::cta")
                    arrive(ptx, ring.full(stage))
            with ptx.when(expr.less(turn, item.trips.count)):
                for ring in self._streams:
                    Copies(machine, ring.staged).start(
                        indices, ring.start(ring.next_empty()), pages
                    )
            ptx.emit("cp.async.commit_group")

    def _trip(self, item: ChainItem, turn: Int) -> Indices:
        start = self._machine.materialize(item.trips.start(turn))
        return item.indices.inner({self._plan.chain.loop.span.axis: start})

    def _pages(self, indices: Indices) -> Sequence[Int]:
        """They are on their way while the thread waits for a stage."""
        return Copies(self._machine, self._plan.keys).pages(indices)

    def _fill(
        self, ring: TileRing, indices: Indices, stage: Int, pages: Sequence[Int] = ()
    ) -> None:
        ptx, staged, start = self._ptx, ring.staged, ring.start(stage)
        if self._plan.by_tma:
            ring.expect(stage, staged.layout.size)
            corner = [*(span.start for span in staged.lines), *staged.window.points.values()]
            self._load_boxes(staged, [*map(indices.bind, corner)], start, ring.full(stage))
            return
        if staged.is_aligned and not staged.is_narrow:
            Copies(self._machine, staged).start(indices, start, pages)
            ptx.emit("cp.async.mbarrier.arrive.shared::cta.b64", ring.full(stage))
        else:
            Copies(self._machine, staged).move(indices, start)
            ptx.emit("fence.proxy.async.shared::cta")
        arrive(ptx, ring.full(stage))

    def _load_pages(self, indices: Indices) -> None:
        """The warps take the tile's boxes in turn. TMA gives zeros for a page that is not there."""
        ptx, group, keys = self._ptx, self._group, self._plan.keys
        assert keys.paging
        (height,), (span,) = _box(keys), keys.lines
        lines = [(group.warp + n) * height for n in range(0, span.extent // height, _WARPS)]
        pages = [page_of(self._machine, keys, indices, line) for line in lines]
        for ring in self._streams:
            stage, staged = ring.next_empty(), ring.staged
            points = [*map(indices.bind, staged.window.points.values())]
            for line, page in zip(lines, pages, strict=True):
                slot = (indices.bind(span.start) + line) % keys.paging.slots
                with self._machine.when(expr.less(line, span.extent)), ptx.one_lane():
                    start = ring.start(stage) + line * staged.layout.span
                    self._load_boxes(staged, [slot, *points, page], start, ring.full(stage))
            expect(ptx, ring.full(stage), expr.select(group.thread, 0, staged.layout.size))

    def _load_boxes(self, staged: Staged, corner: Sequence[Int], start: Int, barrier: str) -> None:
        """One for each panel. `corner` has a position for each of the map's other dimensions."""
        ptx, layout = self._ptx, staged.layout
        outer = [*map(ptx.operand, corner)]
        for panel in range(layout.panels):
            box = f"[{self._map(staged)}, {vector([str(panel * layout.width), *outer])}]"
            destination = ptx.at(start + panel * layout.lines * layout.span)
            ptx.emit(tma.LOAD.format(len(outer) + 1), destination, box, barrier)

    def _map(self, staged: Staged) -> str:
        window, tensor = staged.window, staged.window.tensor
        dimensions = [window.dimension(span.axis) for span in (staged.across, *staged.lines)]
        dimensions += [*window.points, *window.gathered]
        output, is_empty = self._plan.chain.stores[0].window.tensor, expr.less(tensor.address, 1)
        fields, box = tma.map_fields(tensor, dimensions, is_empty, output), _box(staged)
        tensor_map = TensorMap(tensor.name, 2, (staged.layout.width, *box), (*fields, box[0]))
        return self._ptx.tensor_map(tensor_map)


def _box(staged: Staged) -> list[int]:
    """Along the axes of its lines. None lies in two pages."""
    return [math.gcd(x.extent, staged.paging.slots if staged.paging else 0) for x in staged.lines]
