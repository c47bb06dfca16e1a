"""A warpgroup's loop over the keys: the two dots, and the weights between them.

With `interleave`, a trip's scores are started together with the last trip's second dot, which then
runs while the weights are computed. With `ping_pong`, warpgroups take turns to start those two, so
that the tensor cores work for one while the others compute.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rocroller import expr
from rocroller.command import Node
from rocroller.compute.chain import ChainState
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Elements
from rocroller.compute.merge import places_of
from rocroller.expr import Int
from rocroller.hopper import arithmetic, wgmma
from rocroller.hopper.chain.plan import DEPTH, LINE, ChainPlan
from rocroller.hopper.chain.producer import LINE_THREADS, widened
from rocroller.hopper.chain.results import Results
from rocroller.hopper.chain.rings import ChainItem, Items, Rings, TileRing
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.ptx import vector
from rocroller.hopper.tiling import PIECE, ROWS, WARPGROUP
from rocroller.hopper.workgroup import Warpgroups
from rocroller.layout import REGISTER
from rocroller.program.chains import Link

KNOBS: dict = {}
_FIRST_TURN_BARRIER = 8
_FRAGMENT_WORDS = 4  # of wgmma's first operand


class Consumer:
    def __init__(
        self, machine: PtxMachine, plan: ChainPlan, group: Warpgroups, rings: Rings, items: Items
    ) -> None:
        self._machine, self._ptx, self._plan, self._group = machine, machine.ptx, plan, group
        self._rings, self._items, self._chain = rings, items, plan.chain
        keys = plan.chain.loop.span.extent
        self._scores, self._weights = self._registers(keys // 2), self._registers(keys // 4)
        self._sums = self._registers(plan.values.across.extent // 2)
        self._held = self._registers(plan.held.across.extent // 4 if plan.holds_in_registers else 0)

    def run(self) -> None:
        machine, ptx, plan, items = self._machine, self._ptx, self._plan, self._items
        machine.await_earlier_kernels(plan.solution)
        if plan.solution.ping_pong:
            with ptx.when(expr.equal(self._group.warpgroup, plan.consumers - 1)):
                self._pass_turn()
        with items.until_done():
            if plan.solution.persistent:
                stage = self._next(self._rings.held)
                loaded = ptx.op("ld.shared.b32", items.number_address(stage))
                number = ptx.index("shfl.sync.idx.b32", loaded, 0, 31, -1)
                ptx.emit("ret", when=expr.at_most(items.count, number))
                item = items.item(number)
            else:
                item, stage = items.item(machine.workgroup), self._next(self._rings.held)
            self._work(item, stage)

    def _work(self, item: ChainItem, held: Int) -> None:
        machine, plan, chain = self._machine, self._plan, self._chain
        if plan.holds_in_registers:
            self._read_held(held)
        values = Evaluator(machine, plan.layout, item.indices)
        state = ChainState(values, chain, self._by_places(chain.accumulator, self._sums))
        state.keep_invariants()
        state.clear()
        if plan.solution.interleave:
            self._interleaved(item, held, values, state)
        else:
            for link, turn in self._trips(item, 0):
                keys = self._start_scores(held, self._next(self._rings.keys))
                self._await(0, self._rings.keys, keys)
                weights, fade = self._weigh(item, turn, link, values, state)
                self._take(state, weights, fade)
                self._await(0, self._rings.values, self._start_sums())
            self._release_held(held)
        state.finish_sums()
        Results(machine, plan, self._group, self._items, item).store(state)

    def _interleaved(
        self, item: ChainItem, held: Int, values: Evaluator, state: ChainState
    ) -> None:
        ptx, rings = self._ptx, self._rings
        with ptx.when(expr.less(item.trips.count, 1)):
            self._release_held(held)
        with ptx.when(expr.less(0, item.trips.count)):
            keys = self._next(rings.keys)
            with self._own_turn(KNOBS.get("first_turn", True)):
                self._start_scores(held, keys)
            self._await(0, rings.keys, keys)
            weights, _ = self._weigh(item, 0, self._chain.edge, values, state)
            self._take(state, weights, None)
            for link, turn in self._trips(item, 1):
                keys = self._next(rings.keys)
                early = (
                    self._next(rings.values)
                    if KNOBS.get("early_v") or rings.values.staged.is_narrow
                    else None
                )
                with self._own_turn():
                    self._start_scores(held, keys)
                    stage = self._start_sums(early)
                self._await(1, rings.keys, keys)
                weights, fade = self._weigh(item, turn, link, values, state)
                self._await(0, rings.values, stage)
                self._take(state, weights, fade)
            self._release_held(held)
            stage = self._next(rings.values)
            with self._own_turn(KNOBS.get("last_turn", True)):
                self._start_sums(stage)
            self._await(0, rings.values, stage)

    def _trips(self, item: ChainItem, first: int) -> Iterator[tuple[Link, Int]]:
        """A loop's body for the edge trips from the turn `first` on, and one for the plain."""
        ptx, trips = self._ptx, item.trips
        edge = self._machine.materialize(expr.maximum(trips.edge, first))
        with ptx.loop("edge", edge - first) as turn:
            yield self._chain.edge, turn + first
        with ptx.loop("plain", trips.count - edge) as turn:
            yield self._chain.plain, turn + edge

    def _weigh(
        self, item: ChainItem, turn: Int, link: Link, values: Evaluator, state: ChainState
    ) -> tuple[Elements, Elements]:
        trip = values.inner({self._chain.loop.span.axis: item.trips.start(turn)})
        return state.weigh(trip, link, self._by_places(link.scores, self._scores))

    def _take(self, state: ChainState, weights: Elements, fade: Elements | None) -> None:
        """Readies the second dot's registers. Scores lie just as its first operand wants them."""
        ptx = self._ptx
        numbers = self._by_places(self._chain.plain.scores, range(len(weights)))
        in_order = [weight for _, weight in sorted(zip(numbers, weights, strict=True))]
        words = arithmetic.pack(ptx, in_order, self._chain.dtype)
        for register, word in zip(self._weights, words, strict=True):
            ptx.emit("mov.b32", register, word)
        if fade and KNOBS.get("lazy"):
            tests = [ptx.op("setp.neu.f32", x, "0f3F800000", kind="pred") for x in fade]
            either = ptx.op("or.pred", *tests, kind="pred")
            with ptx.when(ptx.op("vote.sync.any.pred", either, -1, kind="pred")):
                state.fade(fade)
        elif fade:
            state.fade(fade)

    def _start_scores(self, held: Int, stage: Int) -> Int:
        plan, axis = self._plan, self._plan.held.across.axis
        with self._group_of_products():
            for depth in range(0, plan.held.across.extent, DEPTH):
                place = {LINE: 0, axis: depth}
                if plan.holds_in_registers:
                    rows = self._fragment(self._held, depth)
                else:
                    rows = self._matrix(self._rings.held, held, axis, place, self._first_row)
                keys = self._matrix(self._rings.keys, stage, axis, place)
                wgmma.multiply(self._ptx, self._scores, rows, keys, keeps=depth > 0)
        return stage

    def _start_sums(self, stage: Int | None = None) -> Int:
        ring = self._rings.values
        stage = self._next(ring) if stage is None else stage
        with self._group_of_products():
            for key in range(0, ring.staged.layout.lines, DEPTH):
                values = self._matrix(ring, stage, LINE, {LINE: key, ring.staged.across.axis: 0})
                wgmma.multiply(self._ptx, self._sums, self._fragment(self._weights, key), values)
        return stage

    @contextmanager
    def _group_of_products(self) -> Iterator[None]:
        self._ptx.emit("wgmma.fence.sync.aligned")
        yield
        self._ptx.emit("wgmma.commit_group.sync.aligned")

    def _await(self, pending: int, ring: TileRing, stage: Int) -> None:
        self._ptx.emit("wgmma.wait_group.sync.aligned", pending)
        ring.release(stage)

    def _matrix(
        self, ring: TileRing, stage: Int, k: str, place: dict[str, int], line: Int = 0
    ) -> wgmma.Matrix:
        layout, shared = ring.staged.layout, wgmma.in_units(self._group.shared)
        start = shared + stage * (layout.size // wgmma.UNIT) + line * (layout.span // wgmma.UNIT)
        offset = ring.staged.start + layout.offset(place)
        return wgmma.in_shared(self._ptx, self._chain.dtype, layout, k, start, offset)

    def _fragment(self, words: Sequence[str], k: int) -> wgmma.Matrix:
        first = k // DEPTH * _FRAGMENT_WORDS
        return wgmma.Matrix(vector(words[first : first + _FRAGMENT_WORDS]), self._chain.dtype)

    @property
    def _first_row(self) -> Int:
        return self._group.warpgroup * ROWS

    def _read_held(self, stage: Int) -> None:
        ptx, ring, group = self._ptx, self._rings.held, self._group
        layout = ring.staged.layout
        line = self._first_row + group.warp * 16 + group.lane % 16
        own = {LINE: line, layout.inner: group.lane // 16 * 8}
        for depth in range(0, ring.staged.across.extent, DEPTH):
            at = ring.start(stage) + layout.swizzled_from(own, {LINE: 0, layout.inner: depth})
            registers = self._fragment(self._held, depth).operand
            ptx.emit("ldmatrix.sync.aligned.m8n8.x4.shared.b16", registers, ptx.at(at))
        ptx.emit("fence.proxy.async.shared::cta")
        ptx.emit("bar.warp.sync", -1)
        ring.release(stage)

    def _release_held(self, stage: Int) -> None:
        if not self._plan.holds_in_registers:
            self._rings.held.release(stage)

    def _next(self, ring: TileRing) -> Int:
        """The ring's next stage, once wgmma can read it."""
        stage = ring.next_full()
        if ring.staged.is_narrow and ring.staged.is_aligned:
            self._widen(ring, stage)
        return stage

    def _widen(self, ring: TileRing, stage: Int) -> None:
        """Each 16 bytes become 32, in place. All the consumers share the work."""
        machine, ptx, staged = self._machine, self._ptx, ring.staged
        layout, axis, dtype = staged.layout, staged.across.axis, staged.window.tensor.dtype
        # A quarter of a warp takes one piece of each of 8 lines, which lie in different banks.
        own = {LINE: machine.thread % LINE_THREADS, axis: 0}
        pieces, threads = staged.across.extent // PIECE, self._plan.consumers * WARPGROUP
        count = layout.lines * pieces
        for first in range(0, count, threads):
            number = (machine.thread % threads + first) // LINE_THREADS
            place = {LINE: own[LINE] + number // pieces * 8, axis: number % pieces * PIECE}
            address, words = ring.start(stage) + layout.swizzled(place), self._registers(4)
            with machine.when(expr.less(number, count // LINE_THREADS)):
                ptx.emit("ld.shared.v4.b32", vector(words), ptx.at(address))
                wide = widened(machine, self._plan, staged, arithmetic.unpack(words, dtype, PIECE))
                ptx.emit("st.shared.v4.b32", ptx.at(address), vector(wide[:4]))
                ptx.emit("st.shared.v4.b32", ptx.at(address ^ PIECE), vector(wide[4:]))
        ptx.emit("fence.proxy.async.shared::cta")
        self._group.sync_consumers()

    @contextmanager
    def _own_turn(self, is_taken: bool = True) -> Iterator[None]:
        is_taken = is_taken and self._plan.solution.ping_pong
        if is_taken:
            self._ptx.emit("bar.sync", self._group.warpgroup + _FIRST_TURN_BARRIER, 2 * WARPGROUP)
        yield
        if is_taken:
            self._pass_turn()

    def _pass_turn(self) -> None:
        own, last = self._group.warpgroup, self._plan.consumers - 1
        following = expr.select(expr.less(own, last), own + 1, 0)
        self._ptx.emit("bar.arrive", following + _FIRST_TURN_BARRIER, 2 * WARPGROUP)

    def _by_places(self, value: Node, registers: Sequence[object]) -> Elements:
        """wgmma's registers, in the order that ChainState has a value's elements."""
        layout = self._plan.layout
        return [registers[layout.number(REGISTER, **x)] for x in places_of(layout, value)]

    def _registers(self, count: int) -> list[str]:
        return [self._ptx.register() for _ in range(count)]
