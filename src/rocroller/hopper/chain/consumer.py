"""A warpgroup's loop over the keys: the two dots, and the weights between them.

With `interleave`, a trip's scores are started together with the last trip's second dot, which then
runs while the weights are computed. With `ping_pong`, warpgroups take turns to start those two, so
that the tensor cores work for one while the others compute.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from rocroller import expr
from rocroller.command import Node
from rocroller.compute.chain import ChainState
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Elements
from rocroller.compute.merge import places_of
from rocroller.expr import Int
from rocroller.hopper import arithmetic, wgmma
from rocroller.hopper.chain.plan import DEPTH, LINE, HopperChainPlan
from rocroller.hopper.chain.results import Results
from rocroller.hopper.chain.rings import ChainItem, Items, Rings, TileRing
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.ptx import vector
from rocroller.hopper.tiling import ROWS, WARPGROUP
from rocroller.hopper.workgroup import Warpgroups
from rocroller.layout import REGISTER
from rocroller.program.chains import Link
from rocroller.program.runs import Run

_FIRST_TURN_BARRIER = 8
_FRAGMENT_WORDS = 4  # of wgmma's first operand


class ChainConsumer:
    def __init__(
        self,
        machine: PtxMachine,
        plan: HopperChainPlan,
        group: Warpgroups,
        rings: Rings,
        items: Items,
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
        machine.registers = plan.registers[0]
        if plan.solution.ping_pong:
            with ptx.when(expr.equal(self._group.warpgroup, plan.consumers - 1)):
                self._pass_turn()
        with items.until_done():
            if plan.draws_items:
                stage = self._rings.held.next_full()
                number = self._group.common(ptx.index("ld.shared.b32", items.number_address(stage)))
                ptx.emit("ret", when=expr.at_most(items.count, number))
                item = items.item(number)
            else:
                item, stage = items.item(machine.workgroup), self._rings.held.next_full()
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
            with self._ptx.loop("trip", item.trips.count) as turn:
                weigh, rings = self._weigher(item, turn, None, values, state), self._rings
                self._await(0, rings.keys, self._start_scores(held, rings.keys.next_full()))
                self._take(state, *weigh())
                self._await(0, rings.values, self._start_sums(rings.values.next_full()))
            self._release_held(held)
        state.finish_sums()
        Results(machine, plan, self._group, self._items, item).store(state)

    def _interleaved(
        self, item: ChainItem, held: Int, values: Evaluator, state: ChainState
    ) -> None:
        ptx, rings = self._ptx, self._rings

        def trip(turn: Int, link: Link | None, follows: Int) -> None:
            weigh, keys = self._weigher(item, turn, link, values, state), rings.keys.next_full()
            # Both ways wait before they join, or ptxas could not tell what is still in flight.
            later, first = (partial(self._start_dots, held, keys, x) for x in (True, False))
            (word,) = later() if follows == 1 else ptx.either(ptx.predicate(follows), later, first)
            weights, fade = weigh()
            ptx.emit("wgmma.wait_group.sync.aligned", 0)
            rings.values.release(expr.symbol(word, rings.values.staged.stages), follows)
            self._take(state, weights, fade)

        count, is_split = item.trips.count, self._plan.has_plain_loop
        early = expr.minimum(expr.maximum(item.trips.edge, 1), count) if is_split else count
        with ptx.loop("trip", early) as turn:
            trip(turn, self._chain.edge if is_split else None, expr.less(0, turn))
        if is_split:
            with ptx.loop("plain", count - early) as turn:
                trip(turn + early, self._chain.plain, 1)
        self._release_held(held)
        with ptx.when(expr.less(0, item.trips.count)):
            stage = rings.values.next_full()
            with self._own_turn():
                self._start_sums(stage)
            self._await(0, rings.values, stage)

    def _start_dots(self, held: Int, keys: Int, follows_a_trip: bool) -> list[str]:
        """Returns once the scores are there. Gives the stage of the values that are then in use."""
        stage: Int = 0
        with self._own_turn():
            self._start_scores(held, keys)
            if follows_a_trip:
                stage = self._start_sums(self._rings.values.next_full())
        self._await(int(follows_a_trip), self._rings.keys, keys)
        return [self._ptx.operand(stage)]

    def _weigher(
        self, item: ChainItem, turn: Int, given: Link | None, values: Evaluator, state: ChainState
    ) -> Callable[[], tuple[Elements, Elements]]:
        """Starts a trip's loads. Gives what computes its weights and its fade from its scores.

        Unless a link is given, the code serves both kinds of trip.
        """
        link = given or self._chain.plain
        trip = values.inner({self._chain.loop.span.axis: item.trips.start(turn)})
        scores, layout = self._by_places(link.scores, self._scores), self._plan.layout
        state.start_loads(trip, link, scores)
        weights = [*self._scores]

        def take(run: Run, elements: Elements) -> None:
            for place, element in zip(run.places(), elements, strict=True):
                weights[layout.number(REGISTER, **place)] = element

        def weigh() -> tuple[Elements, Elements]:
            if not given:
                state.mask(trip, expr.less(turn, item.trips.edge))
            return weights, state.weigh(trip, link, scores, take)

        return weigh

    def _take(self, state: ChainState, weights: Elements, fade: Elements) -> None:
        """Readies the second dot's registers. Scores lie just as its first operand wants them."""
        ptx = self._ptx
        words = arithmetic.pack(ptx, weights, self._chain.dtype)
        for register, word in zip(self._weights, words, strict=True):
            ptx.emit("mov.b32", register, word)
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

    def _start_sums(self, stage: Int) -> Int:
        ring = self._rings.values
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

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        is_taken = self._plan.solution.ping_pong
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
